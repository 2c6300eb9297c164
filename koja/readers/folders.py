"""The files below a user's folder, in an order that is the same on every system."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from koja.data.cache import is_kojas_own
from koja.errors import InputError

log = logging.getLogger(__name__)
MAX_FOLDER_DEPTH = 100
MAX_WAYS_TO_A_FOLDER = 1000
"""Twenty folders that each have two links to the next would be read a million times."""


def walk(
    root: Path,
    *,
    is_litter: Callable[[str], bool] = lambda name: False,
    recursive: bool = True,
    files_first: bool = False,
    once: bool = False,
    skip_unreadable: bool = False,
) -> Iterator[Path]:
    """All but folders, by name and through links. Hidden names, koja's runs and its cache are passed over.

    The order numbers a run's records, so a caller cannot change its options without changing fingerprints.

    Args:
        is_litter: Other names to pass over.
        files_first: A folder's own files come before its subfolders, not among them.
        once: A folder that several links lead to is read only where it is first met.
        skip_unreadable: Warn of a folder that cannot be listed, where otherwise it is an error.
    """
    visits: Counter[Path] = Counter()

    def below(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if (real := folder.resolve()) in above or (once and real in visits) or (above and is_kojas_own(folder)):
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
    """All that lies directly in it, by name."""
    return [folder / name for name, _ in sorted(_children(folder, skip_unreadable=False))]


def _children(folder: Path, skip_unreadable: bool) -> list[tuple[str, bool]]:
    """Each name, and whether it is a folder. An entry's own `is_dir` raises for a link to itself."""
    try:
        with os.scandir(folder) as found:
            return [(own.name, os.path.isdir(own) if own.is_symlink() else own.is_dir()) for own in found]  # noqa: PTH112
    except OSError as error:
        if not skip_unreadable:
            raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
        log.warning("%s is passed over: %s.", folder, error.strerror)
        return []
