"""Checks torch's learning-rate schedulers against the budget, and has them follow a budget that was raised."""

import copy
import warnings
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch.optim.lr_scheduler import OneCycleLR, SequentialLR

from koja.errors import InputError
from koja.training.stage import Stage

_LENGTHS = ("total_steps", "_schedule_phases", "T_max", "total_iters", "_milestones")


class SchedulerCallback(Callback):
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._as_built: list[tuple[Any, dict[str, Any], list[Any]]] = []
        """Each scheduler that has a length, with its state and its learning rates from before any step."""

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Check the schedulers, which are built by now but not yet restored from the checkpoint."""
        for config in trainer.lr_scheduler_configs:
            scheduler, interval = config.scheduler, config.interval if module.automatic_optimization else None
            if vars(scheduler).keys() & _LENGTHS:
                rates = [copy.copy(group["lr"]) for group in scheduler.optimizer.param_groups]
                self._as_built.append((scheduler, copy.deepcopy(scheduler.state_dict()), rates))
            if interval == "epoch" and self.stage.schedule.steps_per_epoch is None:
                raise InputError("This data has no epochs. Give the scheduler interval='step'.")
            steps = self.stage.steps // config.frequency
            if interval == "step" and isinstance(scheduler, OneCycleLR) and scheduler.total_steps < steps:
                raise InputError(
                    f"OneCycleLR ends after {scheduler.total_steps:,} steps, and the budget has {steps:,}. Give it "
                    "total_steps=self.trainer.estimated_stepping_batches."
                )

    def follow_budget(self) -> None:
        """Give the schedulers the lengths that they were built with. A checkpoint has those of its own budget."""
        for scheduler, state, rates in self._as_built:
            if _lengths(scheduler.state_dict()) == _lengths(state):
                continue
            # Many schedulers derive each rate from the one before, which the shorter budget took down to zero.
            if isinstance(scheduler, SequentialLR):
                _replay(scheduler, state, rates)
                continue
            vars(scheduler).update({name: state[name] for name in _LENGTHS if name in state})
            if hasattr(scheduler, "_get_closed_form_lr"):
                for group, rate in zip(scheduler.optimizer.param_groups, scheduler._get_closed_form_lr(), strict=False):
                    group["lr"] = rate


def _lengths(state: dict[str, Any]) -> list[Any]:
    return [*map(state.get, _LENGTHS), *map(_lengths, state.get("_schedulers", ()))]


def _replay(scheduler: SequentialLR, state: dict[str, Any], rates: list[Any]) -> None:
    """Take a sequence of schedulers back to its start, and step it as often as it has been stepped."""
    steps = scheduler.last_epoch
    scheduler.load_state_dict(state)
    for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=False):
        group["lr"] = rate
    with warnings.catch_warnings(action="ignore"):  # torch would warn that the optimiser has not stepped.
        for _ in range(steps):
            scheduler.step()
