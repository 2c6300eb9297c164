"""Checks torch's learning-rate schedulers against the budget, and has them follow a budget that was raised."""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch.optim.lr_scheduler import OneCycleLR

from koja.errors import InputError
from koja.training.stage import Stage

_LENGTHS = ("total_steps", "_schedule_phases", "T_max", "total_iters")


class SchedulerCallback(Callback):
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._lengths: list[tuple[Any, dict[str, Any]]] = []

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Check the schedulers, which are built by now but not yet restored from the checkpoint."""
        for config in trainer.lr_scheduler_configs:
            scheduler, interval = config.scheduler, config.interval if module.automatic_optimization else None
            self._lengths.append(
                (scheduler, {name: value for name, value in vars(scheduler).items() if name in _LENGTHS})
            )
            if interval == "epoch" and self.stage.schedule.steps_per_epoch is None:
                raise InputError("This data has no epochs. Give the scheduler interval='step'.")
            steps = self.stage.steps // config.frequency
            if interval == "step" and isinstance(scheduler, OneCycleLR) and scheduler.total_steps < steps:
                raise InputError(
                    f"OneCycleLR ends after {scheduler.total_steps:,} steps, and the budget has {steps:,}. Give it "
                    "total_steps=self.trainer.estimated_stepping_batches."
                )

    def follow_budget(self) -> None:
        """Give back the lengths that the schedulers were built with. A checkpoint has those of its own budget."""
        for scheduler, lengths in self._lengths:
            if any(vars(scheduler)[name] != length for name, length in lengths.items()):
                vars(scheduler).update(lengths)
                # These schedulers derive each rate from the one before, which the shorter budget took down to zero.
                if hasattr(scheduler, "_get_closed_form_lr"):
                    for group, rate in zip(
                        scheduler.optimizer.param_groups, scheduler._get_closed_form_lr(), strict=False
                    ):
                        group["lr"] = rate
