"""A stage of a run with its data opened. It knows its budget and its ticks, and builds its model."""

import json
from dataclasses import dataclass, replace
from statistics import median_high
from typing import Any, NamedTuple

from pytorch_lightning import LightningModule
from torch import nn

from koja.config.amending import USE_INIT_FROM
from koja.config.stages import MAIN, Config, StageConfig, stage_named, stages_to_train
from koja.contract import RunContext
from koja.data.module import ScheduledDataModule
from koja.data.schedule import Indices, Schedule
from koja.errors import InputError
from koja.runs.data import open_data
from koja.runs.model import BaseNetwork, Blueprint, build_network, has_network, make_blueprint
from koja.runs.targets import build
from koja.seeding import reseed
from koja.system.display import some_of
from koja.training.unified_package import adopt

_PROBED_STEPS = 15


class Model(NamedTuple):
    module: LightningModule
    network: nn.Module
    """The part of the module that is exported, which may be all of it."""
    blueprint: Blueprint

    def as_base(self) -> BaseNetwork:
        return BaseNetwork(self.network, self.blueprint)


@dataclass
class Stage:
    config: StageConfig
    data: ScheduledDataModule
    first_tick: int
    step: int
    """The number of steps that are finished. This is the only field that changes during training."""

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def seed(self) -> int:
        return self.config.values["seed"]

    @property
    def schedule(self) -> Schedule:
        return self.data.run_schedule

    @property
    def steps(self) -> int:
        """The budget in steps."""
        return self.data.budget_steps

    @property
    def tick(self) -> int:
        return self.tick_before(self.step)

    @property
    def last_tick(self) -> int:
        return self.tick_before(self.steps)

    @property
    def budget_ticks(self) -> int:
        return self.last_tick - self.first_tick

    def tick_before(self, step: int) -> int:
        """Return the tick of the whole run at which this stage's `step` begins."""
        return self.first_tick + self.schedule.ticks_before(step)

    def has_a_step_in(self, ticks: range) -> bool:
        """Say whether one of the steps that are left begins at one of these ticks of the run."""
        step = max(self.step, self.schedule.steps_to_reach(ticks.start - self.first_tick))
        return step < self.steps and self.tick_before(step) in ticks

    def usual_micro_batches(self) -> int:
        """Return the typical number of micro-batches in a step, from here on or at the end, whichever has fewer."""
        left = range(min(self.step, self.steps - 1), self.steps)
        ends = left[:_PROBED_STEPS], left[-_PROBED_STEPS:]
        return min(median_high(map(self.count_micro_batches, end)) for end in ends)

    def micro_batches(self, step: int) -> list[Indices]:
        return self.data.micro_batches(self.schedule[step], step)

    def count_micro_batches(self, step: int) -> int:
        return len(self.micro_batches(step))

    def records_of(self, step: int, slot: int | None) -> list[str]:
        """Name the records of a step, or of one of its micro-batches."""
        return self.data.name_records(self.schedule[step] if slot is None else self.micro_batches(step)[slot])

    def describe_micro_batch(self, step: int, slot: int) -> str:
        """Name a micro-batch's ticks and records, for an error message."""
        names = ", ".join(self.records_of(step, slot))
        return f"in the step from tick {self.tick_before(step)} to {self.tick_before(step + 1)}, on the records {names}"

    def spec(self) -> dict[str, Any]:
        try:  # The spec goes through JSON now, so that training sees the same one as loading will.
            spec = json.loads(json.dumps(self.data.spec()))
        except TypeError as error:
            raise InputError(f"{type(self.data).__name__}.spec() must hold only plain JSON values: {error}.") from error
        if (kept := self.data.run_context.spec) is not None and spec != kept:
            differing = some_of([str(key) for key in {**kept, **spec} if kept.get(key) != spec.get(key)])
            raise InputError(
                f"The data cannot be amended so, because the model was built for its {differing}. {USE_INIT_FROM}"
            )
        return spec

    def build(self, base: BaseNetwork | None) -> Model:
        spec = self.spec()
        node = self.config.values["model"]
        node, key = (node["network"], "model.network") if has_network(node) else (node, "model")
        blueprint = make_blueprint(node, spec, base)
        reseed(self.seed, "weights")
        network = build_network(blueprint, None if base is None else base.network, self.config.key(key))
        return Model(self.build_module(network, blueprint), network, blueprint)

    def build_module(self, network: Any, blueprint: Blueprint) -> LightningModule:
        """Build the module that trains `network`. Without a `model.network` in the config, the two are one."""
        if not has_network(node := self.config.values["model"]):
            return adopt(network)
        return adopt(build(node, self.config.key("model"), spec=blueprint["spec"], network=network))


def open_stages(config: Config, pins: dict[str, dict[str, Any]] | None = None) -> list[Stage]:
    """Open every stage of a config, end to end on the run's clock. A run that is under way has `pins` by stage."""
    stages: list[Stage] = []
    for stage in stages_to_train(config):
        kept = {} if pins is None else {"pins": pins.get(stage.name, {}), "is_under_way": True}
        stages.append(open_stage_of(config, stage.name, stages[-1].last_tick if stages else 0, **kept))
    return stages


def open_stage_of(config: Config, name: str, first_tick: int = 0, **context_fields: Any) -> Stage:
    """Open one stage of a run. `context_fields` are the fields of `RunContext` that the config does not give."""
    own = stage_named(config, name)
    limits = config["trainer"] if name == MAIN else {}  # An earlier stage has only its own budget.
    context = RunContext(
        seed=own.values["seed"],
        max_ticks=own.values.get("max_ticks"),
        max_epochs=own.values.get("max_epochs"),
        limit_val_batches=config["trainer"].get("limit_val_batches"),
        max_steps=None if limits.get("max_steps") == -1 else limits.get("max_steps"),
        limit_train_batches=limits.get("limit_train_batches"),
    )
    stage = open_stage(own, context := replace(context, **context_fields), first_tick)
    if context.max_epochs is not None and stage.schedule.steps_per_epoch is None:
        raise InputError(f"This data has no epochs. Give the budget as {own.key('max_ticks')}.")
    if not (context.max_ticks or context.max_epochs or context.max_steps or stage.schedule.steps_in_all):
        keys = ("max_ticks", "max_epochs") if stage.schedule.steps_per_epoch else ("max_ticks",)
        raise InputError(f"The run has no budget. Set {' or '.join(map(own.key, keys))}.")
    return stage


def open_stage(config: StageConfig, context: RunContext, first_tick: int = 0) -> Stage:
    return Stage(config, open_data(config.values["data"], config.key("data"), context), first_tick, context.first_step)
