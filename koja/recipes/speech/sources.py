"""Recognise a corpus by its content, and list what is in it."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from koja.data.rejects import Rejects
from koja.errors import InputError
from koja.readers.folders import entries
from koja.readers.splits import SPLITS, Splits, split_of
from koja.readers.tables import is_table
from koja.recipes.speech import manifests
from koja.recipes.speech.audio import SUFFIXES
from koja.recipes.speech.clips import Clip
from koja.recipes.speech.manifests import TableOptions
from koja.recipes.speech.tf_examples import Record, container_of, find_records

IN_OTHER_SPLIT = "listed in the dev or test split too"
_COMMON_VOICE_LEFTOVERS = ("invalidated.tsv", "other.tsv", "reported.tsv")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")


class Listing(NamedTuple):
    clips: list[Clip]
    records: list[Record]
    rejects: Rejects


def matching(path: Path, setting: str) -> list[Path]:
    """The path itself, or what it matches as a glob."""
    if path.exists():
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"{setting}: {path} is neither a file nor a folder.")
        return [path]
    base = next(parent for parent in path.absolute().parents if parent.is_dir())  # whose own name may hold brackets
    names = glob.glob(str(path.absolute().relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    if not names:
        raise InputError(f"{setting}: there is no file or folder {path}.")
    return [base / name for name in sorted(names)]


def find_splits(path: Path, options: TableOptions, setting: str = "data.path") -> Splits:
    """A folder may hold several sources, told apart by their names. Anything else is all for training."""
    if not path.is_dir() or _is_kaldi(path):
        found = matching(path, setting)
        return {
            "train": [own for match in found for own in (match.is_dir() and _sources_in(match, options)) or [match]]
        }
    children = [own for own in entries(path) if own.name[0] != "." and own.suffix.lower() not in SUFFIXES]
    files = _files_in(path, options)
    named = {file: [file] for file in files if split_of(file)}
    named |= {child: _sources_in(child, options) for child in children if split_of(child) and child.is_dir()}
    splits = {split: [own for child in named if split_of(child) == split for own in named[child]] for split in SPLITS}
    if not splits["train"]:
        unnamed = _usable([own for own in files if own not in named])
        if any(splits.values()):
            splits["train"] = unnamed or [own for own in children if own not in named and _is_kaldi(own)]
        elif not unnamed and len(folders := [*filter(Path.is_dir, children)]) == 1 and _holds_splits(folders[0]):
            return find_splits(folders[0], options, setting)
        else:
            splits["train"] = _sources_in(path, options)
    if not any(splits.values()):
        raise InputError(
            f"{setting}: {path} holds no corpus. It should be a CSV or TSV of path and text, a NeMo manifest, "
            "tf.Example records, a folder with some of those, or a Common Voice, Kaldi or LibriSpeech folder."
        )
    return {split: sources for split, sources in splits.items() if sources}


def _is_kaldi(folder: Path) -> bool:
    return os.path.isfile(folder / "wav.scp")  # noqa: PTH113 (never raises)


def _holds_splits(folder: Path) -> bool:
    return any(split_of(own) for own in entries(folder) if own.suffix.lower() not in SUFFIXES)


def _sources_in(path: Path, options: TableOptions) -> list[Path]:
    if _is_kaldi(path):
        return [path]
    return _usable(_files_in(path, options)) or ([path] if any(manifests.librispeech_transcripts(path)) else [])


def _files_in(folder: Path, options: TableOptions) -> list[Path]:
    """With every file that is numbered like one of them, so that a damaged shard is named and not passed over."""
    files = [file for file in entries(folder) if file.suffix.lower() not in SUFFIXES]
    patterns = {_unnumbered(file) for file in files if _is_source(file, options)}
    return [file for file in files if _unnumbered(file) in patterns and file.is_file()]


def _usable(files: list[Path]) -> list[Path]:
    """Of Common Voice's lists, only the validated one."""
    kept = [file for file in files if file.name not in _COMMON_VOICE_LEFTOVERS]
    return [file for file in kept if file.name == "validated.tsv"] or kept


def _unnumbered(file: Path) -> str:
    return re.sub(r"\d+", "", file.name)


def _is_source(file: Path, options: TableOptions) -> bool:
    """What a name promises is taken at its word: if it cannot be read, that is an error when it is wanted."""
    name = file.name.lower().removesuffix(".gz")
    if name.startswith((".", "~$")) or file.suffix.lower() in SUFFIXES or not file.is_file():
        return False
    if re.search(r"\.tfrec(ords?)?([-_]\d.*)?$", name) or (split_of(file) and name.endswith(_TABLE_SUFFIXES)):
        return True
    if is_table(file) or name.endswith(".json"):
        return options.columns_of(file) is not None or manifests.opens_with_audio_path(file)
    return container_of(file) is not None


def list_sources(sources: Sequence[Path], options: TableOptions) -> Listing:
    more = f" and {len(sources) - 1:,} more" if len(sources) > 1 else ""
    listing = Listing([], [], Rejects(f"{sources[0]}{more}"))
    containers = {source: container_of(source) for source in sources if source.is_file()}
    usual = next(filter(None, containers.values()), None)
    for source in sources:
        if _is_kaldi(source):
            listing.clips.extend(manifests.kaldi_clips(source, options.encoding, listing.rejects))
        elif source.name == "wav.scp":
            listing.clips.extend(manifests.kaldi_clips(source.parent, options.encoding, listing.rejects))
        elif source.is_dir():
            listing.clips.extend(manifests.librispeech_clips(source, options.encoding, listing.rejects))
        elif container := containers.get(source) or (None if is_table(source) else usual):
            listing.records.extend(find_records(source, listing.rejects, container))
        elif source.stat().st_size:  # a sharded set may have empty shards
            listing.clips.extend(manifests.table_clips(source, options, listing.rejects))
    if listing.clips and listing.records:
        raise InputError(f"{listing.rejects.source}: recordings and tf.Example records cannot be mixed.")
    return listing


def list_training(splits: Splits, options: TableOptions) -> Listing:
    """A list that is not named as training's may be of the whole corpus, and so loses what the other splits list."""
    listing = list_sources(splits["train"], options)
    if any("train" in (split_of(own), split_of(own.parent)) for own in splits["train"]):
        return listing
    others = (list_sources(sources, options) for name, sources in splits.items() if name != "train")
    taken, kept = {clip.span for other in others for clip in other.clips}, []
    for clip in listing.clips:
        if taken and clip.span in taken:
            listing.rejects.add(IN_OTHER_SPLIT, clip.place, clip.text)
        else:
            kept.append(clip)
    return listing._replace(clips=kept)
