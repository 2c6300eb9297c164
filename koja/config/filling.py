"""Chooses micro-batches that keep all of a new run's devices busy, where the user has left their size to koja."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from koja.config.compose import Request
from koja.config.stages import Config, StageConfig, sections, stages_to_train

_NAME = "micro_batch_size"
_SMALLEST = 2
"""BatchNorm, and a GAN's discriminator, compare the records of a micro-batch with each other."""


def choose_micro_batches(request: Request, config: Config, ranks: int) -> dict[str, Any]:
    """Return the sizes that fill `ranks` better than the config's do, by their keys."""
    chosen = {}
    for stage in _left_to_koja(request, config, _files_of(request)):
        batch, present = (stage.values["data"].get(name) for name in ("batch_size", _NAME))
        present = batch if present is None else present
        if (smaller := _filling(batch, present, ranks)) != present:
            chosen[stage.key(f"data.{_NAME}")] = smaller
    return {} if config["bitwise"] or ranks == 1 else chosen


def take_micro_batches(request: Request, config: Config, chosen: Mapping[str, Any]) -> None:
    """Put sizes that were chosen into a config, unless the command has since come to set its own."""
    used = [file for file in _files_of(request) if file.stem in config["choices"].values()]
    keys = {stage.key(f"data.{_NAME}") for stage in _left_to_koja(request, config, used)}
    for section in sections(config):
        if (key := section.key(f"data.{_NAME}")) in keys and key in chosen:
            section.values["data"][_NAME] = chosen[key]


def _files_of(request: Request) -> list[Path]:
    walk = () if request.config_dir is None else os.walk(request.config_dir, followlinks=True)
    return [Path(folder, name) for folder, _, names in walk for name in names if name.endswith(".yaml")]


def _left_to_koja(request: Request, config: Config, files: list[Path]) -> Iterator[StageConfig]:
    """A size may be the user's if any of these files of theirs names the key."""
    is_in_a_file = any(_NAME.encode() in file.read_bytes() for file in files if file.is_file())
    for stage in stages_to_train(config):
        data, section = stage.values["data"], stage.key("data")
        is_typed = any(_NAME in f"{own.key}={own.value}" for own in request.overrides if own.key.startswith(section))
        if str(data["_target_"]).startswith("koja.") and not is_typed and not (is_in_a_file and _NAME in data):
            yield stage


def _filling(batch: Any, present: Any, ranks: int) -> Any:
    """Either may be a table by resolution. A value that is no size is left for the data module to refuse."""
    if isinstance(batch, dict):
        sizes = present if isinstance(present, dict) else dict.fromkeys(batch, present)
        smaller = {key: _filling(batch.get(key), size, ranks) for key, size in sizes.items()}
        return present if smaller == sizes else smaller
    if isinstance(present, dict):
        return {key: _filling(batch, size, ranks) for key, size in present.items()}
    if type(batch) is not int or type(present) is not int:
        return present
    fitting = range(max(_SMALLEST, -(-batch // ranks)), present)
    return next((size for size in fitting if batch % size != 1), present)
