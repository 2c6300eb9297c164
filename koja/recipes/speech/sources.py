"""Recognise a corpus by its content, and list what is in it."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from koja.data.rejects import Rejects
from koja.data.splits import SPLITS, Splits, split_of
from koja.data.tables import is_table
from koja.errors import InputError
from koja.recipes.speech import manifests
from koja.recipes.speech.audio import SUFFIXES
from koja.recipes.speech.clips import Clip
from koja.recipes.speech.manifests import TableOptions
from koja.recipes.speech.tf_examples import Record, container_of, find_records

_COMMON_VOICE_LISTS = ("validated.tsv", "invalidated.tsv", "other.tsv", "reported.tsv")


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
    if not path.is_dir() or (path / "wav.scp").is_file():
        return {"train": matching(path, setting)}
    children = [
        child for child in sorted(path.iterdir()) if child.name[0] != "." and child.suffix.lower() not in SUFFIXES
    ]
    named = [child for child in children if split_of(child) and _sources_in(child, options)]
    splits = {
        split: [own for child in named if split_of(child) == split for own in _sources_in(child, options)]
        for split in SPLITS
    }
    if not splits["train"] and not splits["dev"] and not splits["test"]:
        splits["train"] = _sources_in(path, options)
    elif not splits["train"]:
        splits["train"] = [
            own for own in _files_in(path, options) if own not in named and own.name not in _COMMON_VOICE_LISTS
        ]
    if not any(splits.values()):
        raise InputError(
            f"{setting}: {path} holds no corpus. It should be a CSV or TSV of path and text, a NeMo manifest, "
            "tf.Example records, a folder with some of those, or a Common Voice, Kaldi or LibriSpeech folder."
        )
    return {split: sources for split, sources in splits.items() if sources}


def _sources_in(path: Path, options: TableOptions) -> list[Path]:
    if not path.is_dir():
        return [path] if _is_source(path, options) else []
    if (path / "wav.scp").is_file():
        return [path]
    files = _files_in(path, options)
    files = [file for file in files if file.name == "validated.tsv"] or files
    return files or ([path] if any(manifests.librispeech_transcripts(path)) else [])


def _files_in(folder: Path, options: TableOptions) -> list[Path]:
    return [file for file in sorted(folder.iterdir()) if _is_source(file, options)]


def _is_source(file: Path, options: TableOptions) -> bool:
    if file.name[0] == "." or file.suffix.lower() in SUFFIXES or not file.is_file():
        return False
    if is_table(file) or file.name.lower().removesuffix(".gz").endswith(".json"):
        return options.columns_of(file) is not None
    return container_of(file) is not None


def list_sources(sources: Sequence[Path], options: TableOptions) -> Listing:
    more = f" and {len(sources) - 1:,} more" if len(sources) > 1 else ""
    listing = Listing([], [], Rejects(f"{sources[0]}{more}"))
    for source in sources:
        if (source / "wav.scp").is_file():
            listing.clips.extend(manifests.kaldi_clips(source, options.encoding, listing.rejects))
        elif source.name == "wav.scp":
            listing.clips.extend(manifests.kaldi_clips(source.parent, options.encoding, listing.rejects))
        elif source.is_dir():
            listing.clips.extend(manifests.librispeech_clips(source, options.encoding, listing.rejects))
        elif container_of(source):
            listing.records.extend(find_records(source, listing.rejects))
        elif source.stat().st_size:  # a sharded set may have empty shards
            listing.clips.extend(manifests.table_clips(source, options, listing.rejects))
    if listing.clips and listing.records:
        raise InputError(f"{listing.rejects.source}: recordings and tf.Example records cannot be mixed.")
    return listing
