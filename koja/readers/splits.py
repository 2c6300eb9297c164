"""Decide which of a user's files are for training, for validation and for testing."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from koja.errors import InputError
from koja.system.display import expand

log = logging.getLogger(__name__)
SPLITS = ("train", "dev", "test")
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "development", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
Splits = dict[str, list[Path]]


def split_of(file: Path) -> str | None:
    """Find a file's split by the last split word in its name, as in `ud-train-a.conllu`, `myTest` or `trainset`."""
    words = [re.sub("(set|data|split)$", "", word.lower()) for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", file.name)]
    return next((_SPLIT_OF_WORD[word] for word in reversed(words) if word in _SPLIT_OF_WORD), None)


def named_split(found: Splits, split: str, path: Path) -> list[Path]:
    """Return the files that `data.<split>_path=path` means. In a folder of several splits, only that split counts."""
    files = [file for group in found.values() for file in group]
    if not path.is_dir() or files == [path]:
        return files
    unnamed = [file for file in files if split_of(Path(file.relative_to(path).parts[0])) is None]
    if not (chosen := found.get(split) or unnamed):
        raise InputError(f"data.{split}_path: {path} holds only other splits. Name the file that you mean.")
    return chosen


def find_split_files(
    path: str | Path | None, named_paths: Mapping[str, str | None], find: Callable[[Path, str], Splits]
) -> Splits:
    """Find each split's files. Those of `data.<split>_path` win over those under `data.path`, and none is used twice.

    `find` is given a path, and the setting to name in an error.
    """
    paths = {split: expand(given) for split, given in named_paths.items() if given}
    named = {split: named_split(find(given, f"data.{split}_path"), split, given) for split, given in paths.items()}
    found = {} if path is None else find(expand(path), "data.path")
    taken = [file.resolve() for files in named.values() for file in files]
    if len(set(taken)) < len(taken):
        raise InputError("data.train_path, data.dev_path and data.test_path must not name the same file twice.")
    left = {split: [file for file in files if file.resolve() not in taken] for split, files in found.items()}
    return {split: files for split, files in (left | named).items() if files}


def seen_splits(splits: Splits) -> list[str]:
    """Return the splits that a run reads. It trains on the first, and never opens the test split."""
    return [split for split in ("train", "dev") if split in splits]


def check_training_split(splits: Splits) -> None:
    if not seen_splits(splits):
        raise InputError("There is no training split, and a test split is never trained on. Give data.train_path=FILE.")
    if "train" not in splits:
        log.warning("There is no training split, so the run trains on the dev split.")


def scored_split(splits: Splits) -> str:
    return next(split for split in reversed(SPLITS) if split in splits)
