"""Compose a command line into one plain, resolved config. Nothing here imports torch."""

import copy
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from koja.config.overrides import PATH_KEYS, SPLIT_KEYS, Override, apply
from koja.config.schema import check_settings, may_change, refuse_replaced_key, refuse_template_key
from koja.config.stray_keys import refuse_stray_keys
from koja.errors import InputError, suggest
from koja.runs.folder import check_resolved, find_run
from koja.system.display import expand

Config = dict[str, Any]

_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
BUDGET_KEYS = ("max_ticks", "max_epochs")
_GROUPS_THAT_MAY_CHANGE = ("trainer", "logger")


@dataclass(frozen=True)
class Request:
    """What the user typed."""

    overrides: Sequence[Override] = ()
    config_dir: Path | None = None

    def value(self, key: str) -> Any:
        return next((override.value for override in reversed(self.overrides) if override.key == key), None)

    def options(self, group: str) -> list[str]:
        return sorted({path.stem for folder in self.folders() for path in (folder / group).glob("*.yaml")})

    def make_recipe_importable(self) -> None:
        """A user's recipe may lie in `--config-dir`, beside it, or in the current folder."""
        if self.config_dir is None:
            return
        if not self.config_dir.is_dir():
            raise InputError(f"--config-dir: {self.config_dir} is not a folder.")
        folders = map(str, (self.config_dir, self.config_dir.parent, Path.cwd()))
        sys.path += [folder for folder in folders if folder not in sys.path]

    def compose(self) -> Config:
        return self._finish(self.compose_groups())

    def amend(self, stored: Config) -> Config:
        """A stored run's config with what the user typed on top. Choices that it already made change nothing."""
        config = copy.deepcopy(stored)
        for choice in self._choices():
            if stored["choices"].get(choice.key) == choice.value:
                continue
            if choice.key not in _GROUPS_THAT_MAY_CHANGE:
                raise InputError(
                    f"The run was started with {choice.key}={stored['choices'].get(choice.key) or 'null'}, "
                    f"and cannot be resumed with {choice.key}={choice.value}."
                )
            group = Request([choice], self.config_dir).compose_groups()[choice.key]
            if choice.key == "trainer":  # a run moves to other devices with its precision and clipping
                group = config["trainer"] | {key: own for key, own in group.items() if may_change(f"trainer.{key}")}
            config[choice.key] = group
            config["choices"][choice.key] = choice.value
        return self._finish(config)

    def folders(self) -> list[Path]:
        return [CONF] if self.config_dir is None else [CONF, self.config_dir]

    def _choices(self) -> list[Override]:
        """The overrides that pick a file from a group, such as `data=stage2`."""
        return [
            override
            for override in self.overrides
            if not isinstance(override.value, dict) and self.options(override.key.partition("@")[0])
        ]

    def compose_groups(self) -> Config:
        """The chosen files alone: no typed value is applied, and nothing is resolved."""
        arguments = []
        for choice in self._choices():
            options = self.options(choice.key.partition("@")[0])
            if choice.action == "delete" or choice.value is None:
                arguments.append(f"~{choice.key}" if choice.key != "experiment" else "")
            elif not all(str(name) in options for name in _as_list(choice.value)):
                advice = suggest(str(choice.value), options) + " For your own files, give --config-dir." * (
                    self.config_dir is None
                )
                raise InputError(f"There is no {choice.key}={choice.value}.{advice}")
            else:
                is_new = choice.action == "add" and not (CONF / choice.key).is_dir()
                arguments.append(f"{'+' * is_new}{choice.key}={choice.value!r}")
        if self.config_dir is not None:
            escaped = str(self.config_dir).replace("'", "\\'")
            arguments.append(f"hydra.searchpath=['file://{escaped}']")
        try:
            with initialize_config_dir(str(CONF), version_base="1.3"):
                composed = compose("train", list(filter(None, arguments)), return_hydra_config=True)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            advice = " koja has no such group: delete that line." * ("No match in the defaults list" in str(error))
            raise InputError(f"Cannot compose the config: {error}{advice}") from error
        config: Any = OmegaConf.to_container(composed)
        made = config.pop("hydra")["runtime"]["choices"]
        config["choices"] = {group: name for group, name in sorted(made.items()) if group.isidentifier()}
        refuse_stray_keys(config)
        return config

    def _finish(self, config: Config) -> Config:
        choices = self._choices()
        values = [override for override in self.overrides if override not in choices]
        for override in values:
            refuse_replaced_key(override.key)
            if override.action == "set" and override.key not in config:
                refuse_template_key(override.key)
        for override in values:
            if override.key != "hydra.sweep.dir":
                apply(config, override)
        _let_typed_budget_win(config, {override.key for override in values if override.value is not None})
        try:
            resolved = OmegaConf.to_container(OmegaConf.create(config), resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            raise InputError(
                f"Cannot resolve {error.full_key or 'the config'}: {str(error).splitlines()[0]}"
            ) from error
        config = check_resolved(resolved, "The config")
        config["recipe"] = config.get("recipe") or config["choices"].get("data")
        _anchor_paths(config)
        check_settings(config)
        return config


def first_stage(config: Config) -> Config:
    """Stage 1 reads the same data as the main stage unless told otherwise."""
    return {**config["stage1"], "data": config["data"] | config["stage1"]["data"]}


def default_threads(config: Config, ranks_here: int, cores: int) -> int:
    return 1 if config["bitwise"] else max(1, cores // max(1, ranks_here))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _let_typed_budget_win(config: Config, typed: set[str]) -> None:
    """A run stops at the first limit that it meets, so a preset's other limit would override the user's."""
    for prefix, stage in (("", config), ("stage1.", config.get("stage1"))):
        given = [key for key in BUDGET_KEYS if prefix + key in typed]
        if given and isinstance(stage, dict):
            stage.update({key: None for key in BUDGET_KEYS if key not in given})


def _anchor_paths(config: Config) -> None:
    """Make paths absolute, so that a run resumes from any working folder."""
    for key in PATH_KEYS:
        *parents, last = key.split(".")
        node: Any = config
        for name in parents:
            node = node.get(name) if isinstance(node, dict) else None
        value = node.get(last) if isinstance(node, dict) else None
        if value == "":
            raise InputError(f"{key} is empty. Give a path, or leave the key out.")
        if value == "last" and key == "stage1.run":  # this run will be the last soon
            value = str(find_run(value).path)
        is_url = key in SPLIT_KEYS and "://" in str(value)
        if isinstance(value, str) and (value, key) != ("last", "resume") and not is_url:
            node[last] = os.path.abspath(expand(value))  # noqa: PTH100 (keeps links as typed)
