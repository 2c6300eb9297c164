"""List the files below a user's folder, in an order that is the same on every system."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from koja.data.cache import is_cache_or_run
from koja.errors import InputError

log = logging.getLogger(__name__)
MAX_FOLDER_DEPTH = 100
MAX_WAYS_TO_A_FOLDER = 1000  # Without it, twenty folders with two links each to the next are read a million times.


def walk(
    root: Path,
    *,
    is_litter: Callable[[str], bool] = lambda name: False,
    recursive: bool = True,
    files_first: bool = False,
    once: bool = False,
    skip_unreadable: bool = False,
) -> Iterator[Path]:
    """Yield the files in name order, following links. Hidden names, `is_litter` names and koja's folders are skipped.

    `files_first` puts a folder's files before its subfolders, and `once` reads a folder once however many links lead to
    it. The order numbers a run's records, so a caller that changes these options changes its fingerprints.
    """
    visits: Counter[Path] = Counter()

    def below(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if (real := folder.resolve()) in above or (once and real in visits) or (above and is_cache_or_run(folder)):
            return
        visits[real] += 1
        if visits[real] > MAX_WAYS_TO_A_FOLDER:
            raise InputError(f"{root}: links lead to {real} in over {MAX_WAYS_TO_A_FOLDER:,} ways.")
        if len(above) > MAX_FOLDER_DEPTH:
            raise InputError(f"{root}: folders are nested over {MAX_FOLDER_DEPTH} deep.")
        children = _children(folder, skip_unreadable)
        for name, is_folder in sorted(children, key=lambda child: (files_first and child[1], child[0])):
            if name.startswith(".") or is_litter(name):
                continue
            if not is_folder:
                yield folder / name
            elif recursive:
                yield from below(folder / name, (*above, real))

    return below(root, ())


def entries(folder: Path) -> list[Path]:
    """List everything that lies directly in a folder, in name order."""
    return [folder / name for name, _ in sorted(_children(folder, skip_unreadable=False))]


def _children(folder: Path, skip_unreadable: bool) -> list[tuple[str, bool]]:
    """List (name, is a folder) pairs. Links go through `os.path.isdir`, since `DirEntry.is_dir` raises on a loop."""
    try:
        with os.scandir(folder) as found:
            return [(entry.name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()) for entry in found]  # noqa: PTH112
    except OSError as error:
        if not skip_unreadable:
            raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
        log.warning("%s is passed over: %s.", folder, error.strerror)
        return []
