"""Pictures decoded once into the cache: one memory-mapped uint8 array for each resolution."""

import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from koja.data.cache import Arrays, cached_arrays, cached_folder, digest
from koja.data.rejects import Rejects
from koja.data.row_cache import in_parallel, progress
from koja.errors import InputError
from koja.recipes.images.decoding import Colour, decode
from koja.recipes.images.sources import Entry, classes_of, content_digest, open_entries, stamp

_VERSION = 2


class Decoding(NamedTuple):
    resolutions: Sequence[int]
    background: Colour
    max_pixels: int
    encoding: str | None


class Store:
    """Pictures are numbered in the order of their names, whatever order they were read in."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        facts = json.loads((folder / "facts.json").read_text())
        self.names: list[str] = facts["names"]
        self.fingerprint: str = facts["fingerprint"]
        self.other_files: dict[str, int] = facts["other_files"]
        """Counts by suffix."""
        self.rejects = Rejects(**facts["rejects"])
        classes, self.labels = np.unique(classes_of(self.names), return_inverse=True)
        self.classes: list[str] = classes.tolist()
        self._rows = np.array(facts["rows"], np.int64)
        self._arrays: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.names)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Store, (self.folder,)

    def gather(self, indices: np.ndarray, resolution: int) -> np.ndarray:
        """uint8 [pictures, 3, resolution, resolution]"""
        if resolution not in self._arrays:
            mapped = np.memmap(self.folder / f"{resolution}.bin", mode="r")
            self._arrays[resolution] = np.asarray(mapped).reshape(-1, 3, resolution, resolution)
        return self._arrays[resolution][self._rows[indices]]


def open_store(path: Path, decoding: Decoding) -> Store:
    """Files that were only touched, moved or copied are read again, but neither decoded nor stored again."""
    with open_entries(path, decoding.encoding):  # which says what is wrong with a path
        content = cached_arrays(
            "image-digests", stamp(path), lambda: Arrays({}, {"digest": content_digest(path)})
        ).facts
    store = Store(cached_folder("images", [_VERSION, content, decoding], partial(_build, path, decoding)))
    store.rejects.source = str(path)
    return store


def _build(path: Path, decoding: Decoding, folder: Path) -> None:
    kept: list[tuple[str, str, int]] = []
    failed: list[tuple[str, str]] = []
    other_files: Counter[str] = Counter()
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # of odd metadata, and of Pillow's own limit
        entries = stack.enter_context(open_entries(path, decoding.encoding))
        files = [stack.enter_context((folder / f"{size}.bin").open("wb")) for size in decoding.resolutions]
        advance_to = stack.enter_context(progress("Decoding", None))
        for name, result in _decode_all(entries, decoding):
            if result is None:
                other_files[Path(name).suffix.lower()] += 1
            elif isinstance(result, str):
                failed.append((name, result))
            else:
                kept.append((name, digest(result[-1]), len(kept)))
                for file, array in zip(files, result, strict=True):
                    file.write(array.data)
                advance_to(len(kept))
    if not kept and not failed:
        raise InputError(f"data.path: {path} holds no picture, such as a JPEG, PNG or WebP file.")
    rejects = Rejects(str(path), len(kept) + len(failed))
    for name, cause in sorted(failed):
        rejects.add(cause, "file", name, whole=True)
    kept.sort()
    names, contents, rows = ([picture[column] for picture in kept] for column in range(3))
    facts = {
        "names": names,
        "rows": rows,
        "fingerprint": digest(contents, classes_of([name for name, _, _ in kept])),
        "other_files": dict(other_files.most_common()),
        "rejects": asdict(rejects),
    }
    (folder / "facts.json").write_text(json.dumps(facts))


def _decode_all(entries: Iterable[Entry], decoding: Decoding) -> Iterator[tuple[str, list[np.ndarray] | str | None]]:
    def work(entry: Entry) -> tuple[str, list[np.ndarray] | str | None]:
        if not isinstance(content := entry.read and entry.read(), bytes):
            return entry.name, content
        return entry.name, decode(content, decoding.resolutions, decoding.background, decoding.max_pixels)

    return in_parallel(work, entries)
