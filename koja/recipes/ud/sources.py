"""Find a treebank's splits among a user's files, and read them."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from koja.data.rejects import Rejects
from koja.errors import InputError
from koja.readers.folders import entries
from koja.readers.splits import SPLITS, split_of
from koja.readers.text_files import read_lines
from koja.recipes.ud.conllu import BrokenSentenceError, blocks, read_sentence
from koja.recipes.ud.sentences import Sentence

log = logging.getLogger(__name__)
SAMPLE = Path(__file__).with_name("sample.conllu")
_WITHHELD = "its words are withheld"


def conllu_files(path: Path, setting: str) -> list[Path]:
    """The file itself, or those in a folder. Of a file and its gzip copy, the first."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{setting}: there is no file or folder {path}.")
    files: dict[str, Path] = {}
    for file in entries(path):
        if (name := file.name.lower().removesuffix(".gz")).endswith((".conllu", ".conll")) and name[0] != ".":
            files.setdefault(name, file)
    if not files:
        below = sorted({file.parent for file in path.glob("*/*.conllu*")})
        hint = f" Choose one treebank, such as {setting}={below[0]}." if below else ""
        raise InputError(f"{setting}: {path} holds no .conllu file.{hint}")
    return list(files.values())


def find_splits(path: Path, setting: str = "data.path") -> dict[str, list[Path]]:
    """A lone file is the training split, and so are a folder's files that name no split, if none names that one."""
    files = conllu_files(path, setting)
    if path.is_file():
        return {"train": files}
    splits = {split: [file for file in files if split_of(file) == split] for split in SPLITS}
    unnamed = [file for file in files if split_of(file) is None]
    if unnamed and splits["train"]:
        log.warning("Not used, since their names give no split: %s", ", ".join(file.name for file in unnamed))
    splits["train"] = splits["train"] or unnamed
    return {split: found for split, found in splits.items() if found}


def read_files(files: Sequence[Path], encoding: str | None) -> tuple[dict[str, Sentence], Rejects]:
    """The usable sentences, each under its file's name and line."""
    rejects = Rejects(", ".join(map(str, files)))
    return dict(stream_files(files, encoding, rejects)), rejects


def stream_files(files: Sequence[Path], encoding: str | None, rejects: Rejects) -> Iterator[tuple[str, Sentence]]:
    for file in files:
        yield from _read_file(file, encoding, rejects)
    if rejects.counts.get(_WITHHELD, 0) > rejects.total - rejects.count:
        raise InputError(
            f"The words of {rejects.source} are withheld: its forms are only underscores. Some treebanks are "
            "published so for reasons of licence, and their README says how to merge the text back in."
        )


def _read_file(file: Path, encoding: str | None, rejects: Rejects) -> Iterator[tuple[str, Sentence]]:
    for block in blocks(read_lines(file, encoding)):
        rejects.total += 1
        place = f"{file.name}, line {block.first_line}"
        try:
            sentence = read_sentence(block)
        except BrokenSentenceError as error:
            rejects.add(error.cause, f"{file.name}, line {error.line}", error.text)
            continue
        if len(sentence.words) > 1 and not any(word.form.strip("_") for word in sentence.words):
            rejects.add(_WITHHELD, place, sentence.text)
        else:
            yield place, sentence
