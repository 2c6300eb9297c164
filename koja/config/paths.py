"""Makes the paths in a config absolute, so that a run resumes from any working folder."""

import functools
import operator
import os

from koja.config.changes import data_offer
from koja.config.stages import BASE_RUN_KEY, FIRST, Config, sections
from koja.contract import DataOffer
from koja.errors import InputError
from koja.runs.folder import find_run, flatten
from koja.system.display import expand

SPLIT_KEYS = tuple(f"data.{key}" for key in DataOffer.path_keys if key != "path")
_LOCAL_PATH_KEYS = ("data.path", f"{FIRST}.data.path", BASE_RUN_KEY, "run_dir", "resume", "hydra.sweep.dir")
PATH_KEYS = (*_LOCAL_PATH_KEYS, *SPLIT_KEYS)
"""The keys that are paths in every config. A data module may declare more."""


def absolute(path: str) -> str:
    return os.path.abspath(expand(path))  # noqa: PTH100 (Path.resolve would follow links)


def path_keys(config: Config, *, is_stored: bool) -> list[str]:
    """List the keys that are paths. A data module is imported only if another of its values names an existing file."""
    keys = [*PATH_KEYS]
    for stage in sections(config):
        values = flatten(stage.values["data"], stage.key("data."))
        others = [value for key, value in values.items() if key not in keys and isinstance(value, str) and value]
        if any(os.path.lexists(expand(value)) for value in others):
            keys += [stage.key(f"data.{key}") for key in data_offer(stage, config, is_stored=is_stored).path_keys]
    return keys


def anchor_paths(config: Config, *, is_stored: bool) -> None:
    values = flatten(config)
    for key in path_keys(config, is_stored=is_stored):
        if not isinstance(value := values.get(key), str) or (key, value) == ("resume", "last"):
            continue
        if not value:
            raise InputError(f"{key} is empty. Give a path, or leave the key out.")
        if (key, value) == (BASE_RUN_KEY, "last"):  # This very run is about to become the last one.
            value = str(find_run(value).path)
        if key in _LOCAL_PATH_KEYS or "://" not in value:
            *parents, last = key.split(".")
            functools.reduce(operator.getitem, parents, config)[last] = absolute(value)
