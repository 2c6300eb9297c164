"""Which of a user's files are for training, for validation and for testing."""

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
    """By the last such word in its name, as in `cs_pdt-ud-train-a.conllu`, `dev-clean`, `myTest` or `trainset`."""
    words = [re.sub("(set|data|split)$", "", word.lower()) for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", file.name)]
    return next((_SPLIT_OF_WORD[word] for word in reversed(words) if word in _SPLIT_OF_WORD), None)


def named_split(found: Splits, split: str, path: Path) -> list[Path]:
    """What `data.<split>_path` means by `path`. Of a folder that holds several splits, that is only its own."""
    files = [file for own in found.values() for file in own]
    if not path.is_dir() or files == [path]:
        return files
    unnamed = [file for file in files if split_of(Path(file.relative_to(path).parts[0])) is None]
    if not (own := found.get(split) or unnamed):
        raise InputError(f"data.{split}_path: {path} holds only other splits. Name the file that you mean.")
    return own


def with_named_splits(found: Splits, named: Splits) -> Splits:
    """Splits that the user named win over those found under `data.path`, and a file serves only one."""
    taken = [file.resolve() for files in named.values() for file in files]
    if len(set(taken)) < len(taken):
        raise InputError("data.train_path, data.dev_path and data.test_path must not name the same file twice.")
    left = {split: [file for file in files if file.resolve() not in taken] for split, files in found.items()}
    return {split: files for split, files in (left | named).items() if files}


def find_split_files(
    path: str | Path | None, named_paths: Mapping[str, str | None], find: Callable[[Path, str], Splits]
) -> Splits:
    """From `data.path` and `data.<split>_path`. `find` is given a path, and the setting to name in an error."""
    named = {
        split: named_split(find(expand(own), f"data.{split}_path"), split, expand(own))
        for split, own in named_paths.items()
        if own
    }
    return with_named_splits({} if path is None else find(expand(path), "data.path"), named)


def seen_splits(splits: Splits) -> list[str]:
    """Those that a run reads. The first is trained on, and the test split is not even opened."""
    return [split for split in ("train", "dev") if split in splits]


def check_training_split(splits: Splits) -> None:
    if not seen_splits(splits):
        raise InputError("There is no training split, and a test split is never trained on. Give data.train_path=FILE.")
    if "train" not in splits:
        log.warning("There is no training split, so the run trains on the dev split.")


def scored_split(splits: Splits) -> str:
    return next(split for split in reversed(SPLITS) if split in splits)
