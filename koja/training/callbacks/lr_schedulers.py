"""Makes torch's learning-rate schedulers work in a run that Lightning sees as one epoch, and whose budget may grow."""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from koja.data.step import Step
from koja.errors import InputError
from koja.training.stage import Stage

_CYCLE_LENGTHS = ("total_steps", "_schedule_phases")


class SchedulerCallback(Callback):
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._cycles: list[tuple[OneCycleLR, dict[str, Any]]] = []

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Check the schedulers, which are built by now but not yet restored from the checkpoint."""
        for config in trainer.lr_scheduler_configs:
            if isinstance(scheduler := config.scheduler, ReduceLROnPlateau):
                raise InputError(
                    "ReduceLROnPlateau would make the weights depend on how often the run validates. Use a scheduler "
                    "that counts steps or epochs, such as CosineAnnealingLR."
                )
            if isinstance(scheduler, OneCycleLR):
                self._cycles.append((scheduler, {name: vars(scheduler)[name] for name in _CYCLE_LENGTHS}))
                is_stepped = module.automatic_optimization and config.interval == "step"
                if is_stepped and scheduler.total_steps < (steps := self.stage.steps // config.frequency):
                    raise InputError(
                        f"OneCycleLR ends after {scheduler.total_steps:,} steps, and the budget has {steps:,}. Give it "
                        "total_steps=self.trainer.estimated_stepping_batches."
                    )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        for scheduler, lengths in self._cycles:  # A checkpoint has the lengths of the budget that it was saved under.
            vars(scheduler).update(lengths)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Step, batch_idx: int
    ) -> None:
        for config in trainer.lr_scheduler_configs if module.automatic_optimization else ():
            if config.interval == "epoch":
                if self.stage.schedule.steps_per_epoch is None:
                    raise InputError("This data has no epochs. Give the scheduler interval='step'.")
                if (batch.index + 1) % (self.stage.schedule.steps_per_epoch * config.frequency) == 0:
                    module.lr_scheduler_step(config.scheduler, None)
