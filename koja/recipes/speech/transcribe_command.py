import json
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import koja
from koja.errors import InputError
from koja.recipes.speech.audio import SUFFIXES
from koja.system.display import expand, short
from koja.system.files import write_text, writing
from koja.verbs import add_run_arguments

if TYPE_CHECKING:
    from koja.recipes.speech.transcript import Transcript

log = logging.getLogger(__name__)
_SUBTITLES = ("srt", "vtt")
_OTHER_FORMATS = (".ac3", ".ape", ".avi", ".flv", ".mpg", ".mts", ".pcm", ".raw", ".shn")


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="a recording, or a folder to search for them")
    parser.add_argument("--greedy", action="store_true", help="leave out the language model of the training texts")
    parser.add_argument(
        "--format", choices=["text", "json", *_SUBTITLES], default="text", help="json has each word's times"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="write each recording's subtitles to a file there")


def run(arguments: Namespace) -> int:
    paths = [path for name in arguments.audio for path in _recordings(name)]
    files = _subtitle_files(paths, arguments.format, arguments.out)
    from koja.recipes.speech.recogniser import Recogniser

    recogniser = koja.load(arguments.run, checkpoint=arguments.checkpoint, device=arguments.device)
    if not isinstance(recogniser, Recogniser):
        raise InputError(f"{arguments.run} holds {type(recogniser).__name__}. Transcribing needs a run of data=speech.")
    recogniser.warn_of_foreign_features()
    failures = 0
    for path in paths:
        try:
            transcript = recogniser.listen(path, language_model=not arguments.greedy)
        except InputError as error:
            log.warning("%s", error)
            failures += 1
            continue
        if path in files:
            with writing(files[path].parent):
                files[path].parent.mkdir(parents=True, exist_ok=True)
            write_text(files[path], _formatted(path, transcript, arguments.format).decode())
            log.info("Wrote %s.", short(files[path]))
        else:
            sys.stdout.buffer.write(_formatted(path, transcript, arguments.format))
            sys.stdout.buffer.flush()
    if failures:
        raise InputError(f"{failures:,} of {len(paths):,} recordings could not be read.")
    return 0


def _formatted(path: str, transcript: "Transcript", kind: str) -> bytes:
    """This is UTF-8 in any locale."""
    if kind in _SUBTITLES:
        return (transcript.srt() if kind == "srt" else transcript.vtt()).encode()
    if kind == "json":
        record = {"path": path, "text": transcript.text, "words": [word._asdict() for word in transcript.words]}
        return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    shown = path.replace("\t", r"\t").replace("\n", r"\n").replace("\r", r"\r")
    return os.fsencode(shown) + f"\t{transcript.text}\n".encode()


def _subtitle_files(paths: list[str], kind: str, folder: Path | None) -> dict[str, Path]:
    """Give each recording a file under `folder`, in the subfolders that tell it from the others."""
    if folder is None:
        if kind in _SUBTITLES and len(paths) > 1:
            raise InputError(f"Subtitles are for one recording, and there are {len(paths):,}. Add --out DIR.")
        return {}
    if kind not in _SUBTITLES:
        raise InputError("--out is for --format srt or vtt. For text or JSON, redirect the output with >.")
    if not expand(folder).is_dir() and (os.path.lexists(expand(folder)) or folder.suffix.lower() == f".{kind}"):
        raise InputError(
            f"--out takes a folder, and {folder} is a file's name. For one file, redirect the output with >."
        )
    whole = {path: Path(os.path.abspath(expand(path))) for path in paths}  # noqa: PTH100 (links keep their names)
    top = os.path.commonpath([own.parent for own in whole.values()])
    owners: dict[Path, str] = {}
    for path, own in whole.items():
        file = expand(folder) / own.relative_to(top).with_suffix(f".{kind}")
        if os.path.lexists(file):
            raise InputError(f"{file} exists already. Delete it, or choose another folder for --out.")
        if owners.setdefault(file, path) != path:
            raise InputError(f"{owners[file]} and {path} would both be written to {file}. Leave one of them out.")
    return {path: file for file, path in owners.items()}


def _recordings(name: str) -> list[str]:
    if not expand(name).is_dir():
        return [name]
    if not (found := list(_search(os.path.expanduser(name)))):  # noqa: PTH111 (keeps the path as typed)
        raise InputError(f"{name} holds no recording. These are looked for: {' '.join(SUFFIXES)}.")
    return found


def _search(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(own for own in folders if own[0] != ".")
        for own in sorted(names):
            if own.lower().endswith(SUFFIXES) and own[0] != ".":
                yield os.path.join(parent, own)  # noqa: PTH118
            elif own.lower().endswith(_OTHER_FORMATS) and own[0] != ".":
                log.warning("%r is passed over: convert its sound to WAV or FLAC.", own)
