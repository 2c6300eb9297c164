"""A run is one stage, or two if its config has `stage1`. Both share one clock and one folder of checkpoints."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from statistics import median_high
from typing import Any

from filelock import FileLock
from pytorch_lightning import LightningModule
from torch import nn

from koja.config.compose import Config, Request, first_stage
from koja.config.overrides import Override
from koja.data.cache import cache_root
from koja.data.module import ScheduledDataModule
from koja.data.schedule import Schedule
from koja.errors import InputError
from koja.runs.model import Blueprint, build_network
from koja.runs.targets import build, check_arguments, locate
from koja.seeding import reseed
from koja.system.files import writing

_PROBED_STEPS = 15
_ADVICE_BY_BASE = {
    "lightning.LightningModule": " Import LightningModule from pytorch_lightning, not from lightning.",
    "lightning.LightningDataModule": " Wrap it in koja.FromDataModule.",
    "pytorch_lightning.LightningDataModule": " Wrap it in koja.FromDataModule.",
    "torch.Dataset": " Wrap it in koja.FromDatasets.",
}


@dataclass
class Stage:
    name: str
    """"stage1" or "main"."""
    config: Config
    """Its seed, budget, data and model."""
    data: ScheduledDataModule
    first_tick: int = 0

    def key(self, name: str) -> str:
        return name if self.name == "main" else f"{self.name}.{name}"

    @cached_property
    def schedule(self) -> Schedule:
        return self.data.schedule(self.config["seed"])

    @cached_property
    def steps(self) -> int:
        """The budget: the first step boundary at or past the nearer of `max_ticks` and `max_epochs`."""
        limits = []
        if self.config.get("max_ticks") is not None:
            limits.append(self.schedule.steps_to_reach(self.config["max_ticks"]))
        if self.config.get("max_epochs") is not None:
            if self.schedule.steps_per_epoch is None:
                raise InputError(f"This data has no epochs. Give the budget as {self.key('max_ticks')}.")
            limits.append(math.ceil(self.config["max_epochs"] * self.schedule.steps_per_epoch))
        if limits:
            return min(limits)
        if self.schedule.steps_in_all is None:
            raise InputError(f"The run has no budget. Set {self.key('max_ticks')} or {self.key('max_epochs')}.")
        return self.schedule.steps_in_all

    def tick(self, step: int) -> int:
        """The run's clock before `step` of this stage."""
        return self.first_tick + self.schedule.ticks_before(step)

    @property
    def last_tick(self) -> int:
        return self.tick(self.steps)

    def usual_micro_batches(self) -> int:
        """In a step: the median at the start or at the end, whichever is less."""
        ends = range(self.steps)[:_PROBED_STEPS], range(self.steps)[-_PROBED_STEPS:]
        return min(median_high(len(self.data.micro_batches(self.schedule[own], own)) for own in end) for end in ends)

    def locate(self, step: int, slot: int) -> str:
        indices = self.data.micro_batches(self.schedule[step], step)[slot]
        names = self.data.name_records(indices)
        return f"in the step from tick {self.tick(step)} to {self.tick(step + 1)}, on the records {', '.join(names)}"

    def blueprint(self, stage1: Blueprint | None) -> Blueprint:
        model = self.config["model"]
        try:  # through JSON now, so that training sees the very spec that loading will
            spec = json.loads(json.dumps(self.data.spec()))
        except TypeError as error:
            raise InputError(f"{type(self.data).__name__}.spec() must hold only plain JSON values: {error}.") from error
        blueprint = Blueprint(network=model["network"] if _has_network(model) else model, spec=spec)
        if stage1 is not None:
            blueprint["stage1"] = stage1
        return blueprint

    def build(self, blueprint: Blueprint, stage1: nn.Module | None) -> tuple[LightningModule, nn.Module]:
        """The module to train, and the network within it that will be exported."""
        reseed(self.config["seed"], "weights")
        model = self.config["model"]
        network = build_network(blueprint, stage1, self.key("model.network" if _has_network(model) else "model"))
        return self.wrap(network, blueprint), network

    def wrap(self, network: Any, blueprint: Blueprint) -> LightningModule:
        model = self.config["model"]
        return (
            build(model, self.key("model"), spec=blueprint["spec"], network=network) if _has_network(model) else network
        )


def stage_configs(config: Config) -> dict[str, Config]:
    """The stages that this run trains itself."""
    first = config.get("stage1")
    if first is None or first.get("run") is not None:
        return {"main": config}
    return {"stage1": first_stage(config), "main": config}


def check_stages(config: Config) -> None:
    """All that can be refused without reading any data."""
    # The main stage first: stage 1 inherits its data keys, and their mistakes.
    for name, stage in reversed(stage_configs(config).items()):
        prefix = "" if name == "main" else f"{name}."
        data = _locate_class(stage["data"], f"{prefix}data", ScheduledDataModule)
        model = _locate_class(stage["model"], f"{prefix}model", LightningModule)
        expects = getattr(model, "expects", None)
        if expects is not None and data.provides != expects:
            raise InputError(_mismatch(config, data, model))
        if model.on_before_batch_transfer is not LightningModule.on_before_batch_transfer or (
            data.on_before_batch_transfer is not ScheduledDataModule.on_before_batch_transfer
        ):
            raise InputError("on_before_batch_transfer would see whole steps. Do its work in the data module's load.")
        check_arguments(stage["data"], f"{prefix}data")
        check_arguments(stage["model"], f"{prefix}model")
    check_arguments(config["callbacks"], "callbacks")


def open_stages(config: Config, pins: dict[str, Any] | None = None) -> list[Stage]:
    """Read the data, or find it in the cache, and lay the stages end to end."""
    stages: list[Stage] = []
    pins = dict(pins or {})
    for name, stage in stage_configs(config).items():
        stages.append(open_stage(name, stage, pins, first_tick=stages[-1].last_tick if stages else 0))
        stages[-1].data.budget_steps = stages[-1].steps
    return stages


def open_stage(name: str, config: Config, pins: dict[str, Any], first_tick: int = 0) -> Stage:
    reseed(config["seed"], "data")
    data: ScheduledDataModule = build(config["data"], "data" if name == "main" else f"{name}.data")
    data.seed = config["seed"]
    data.repin(pins.get(name, {}))
    if type(data).prepare_data is not ScheduledDataModule.prepare_data:
        with writing(cache_root()):
            cache_root().mkdir(parents=True, exist_ok=True)
        with FileLock(cache_root() / f".{type(data).__name__}.lock"):  # a node's ranks take turns
            data.prepare_data()
    reseed(config["seed"], "setup")
    data.setup("fit")
    # The model's spec needed these before the Trainer existed. A second call could split the data another way.
    data.prepare_data = data.setup = _done_already  # type: ignore[method-assign]
    return Stage(name, config, data, first_tick)


def _done_already(*_: Any, **__: Any) -> None:
    pass


def _has_network(model: Config) -> bool:
    return (
        isinstance(model.get("network"), dict)
        and "_target_" in model["network"]
        and not model["network"].get("_partial_")
    )


def _locate_class(node: Config, key: str, base: type) -> Any:
    target = locate(node["_target_"], key)
    if not (isinstance(target, type) and issubclass(target, base)):
        bases = {f"{own.__module__.split('.')[0]}.{own.__name__}" for own in getattr(target, "__mro__", ())}
        advice = "".join(words for name, words in _ADVICE_BY_BASE.items() if name in bases)
        raise InputError(
            f"{key}._target_ must be a subclass of {base.__name__}, and {node['_target_']} is not.{advice}"
        )
    return target


def _mismatch(config: Config, data: Any, model: Any) -> str:
    choices = config["choices"]
    message = (
        f"data={choices.get('data')} gives {data.provides or 'batches of its own kind'}, "
        f"but model={choices.get('model')} trains on {model.expects}."
    )
    if choices.get("data") not in Request().options("data"):
        return f"{message} Choose your own model with model=."
    return f"{message} Did you mean model={Request([Override('data', choices['data'])]).compose()['choices']['model']}?"
