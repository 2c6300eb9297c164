"""A user's files as splits of texts."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from koja.data.cache import Arrays, cached_arrays
from koja.data.splits import SPLITS, Splits, split_of
from koja.data.table_stream import suffix_of
from koja.data.texts import arrow
from koja.data.texts.dataset import TextDataset
from koja.data.texts.sources import KINDS, text_files
from koja.errors import InputError

_NOT_DATA = ("readme", "licen", "notice", "dataset_info", ".", "~$")


class Texts(NamedTuple):
    dataset: TextDataset
    fingerprint: str

    @classmethod
    def of(cls, dataset: TextDataset, max_unusable_share: float) -> "Texts":
        arrow.check(dataset.left_out, max_unusable_share, "data.max_unusable_share")
        if not len(dataset):
            raise InputError(f"{dataset.left_out.source} holds no text, or data.filters matches none.")
        facts = cached_arrays("text-digests", dataset.dataset.cache_files, lambda: Arrays({}, _digest(dataset))).facts
        return cls(dataset, facts["digest"])


def find_splits(path: Path, setting: str = "data.path") -> Splits:
    """A folder has splits if all of its files and subfolders are named as one. Otherwise all is training."""
    if not path.is_dir():
        if not path.is_file():
            raise InputError(f"{setting}: there is no file or folder {path}.")
        return {"train": [path]}
    children = [own for own in sorted(path.iterdir()) if not own.name.lower().startswith(_NOT_DATA)]
    children = [own for own in children if own.is_dir() or suffix_of(own) in KINDS]
    if children and all(map(split_of, children)):
        found = {split: [own for own in children if split_of(own) == split] for split in SPLITS}
        return {split: [file for own in named for file in _files_in(own)] for split, named in found.items() if named}
    return {"train": _files_in(path)}


def _files_in(path: Path) -> list[Path]:
    """A folder's tables, or else the `.txt` files below it."""
    if not path.is_dir():
        return [path]
    tables = [
        own
        for own in sorted(path.iterdir())
        if KINDS.get(suffix_of(own), "txt") != "txt" and own.is_file() and not own.name.lower().startswith(_NOT_DATA)
    ]
    is_plain = any(suffix_of(own) == ".txt" and not own.name.lower().startswith(_NOT_DATA) for own in path.rglob("*"))
    return tables if tables and not is_plain else text_files(path)


def _digest(dataset: TextDataset) -> dict[str, Any]:
    hasher = hashlib.sha256()
    for text in dataset:
        hasher.update(text.encode() + b"\xff")
    return {"digest": hasher.hexdigest()[:32]}
