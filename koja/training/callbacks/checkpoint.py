"""koja's checkpoint callback: what goes into a checkpoint, and which ones are kept."""

import logging
import math
import time
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from koja.distributed.collectives import gather
from koja.errors import NonFiniteError
from koja.runs import checkpoints
from koja.runs.folder import FORMAT
from koja.training.callbacks.metrics_writer import Journal
from koja.training.callbacks.pretrained import frozen_weights
from koja.training.stages import Stage
from koja.training.step.side_effects import own_slice

log = logging.getLogger(__name__)


def main_metric(module: LightningModule) -> dict[str, Any]:
    return {
        "name": getattr(module, "main_metric", "val/loss"),
        "higher_is_better": getattr(module, "higher_is_better", False),
    }


class Saver(Callback):
    """Keeps the last few checkpoints, and the stage's best by its main metric.

    Args:
        identity: What a resume checks and rebuilds from: `identify`'s result, and the blueprint.
        best: From the checkpoint being resumed.
    """

    def __init__(
        self,
        stage: Stage,
        journal: Journal,
        identity: dict[str, Any],
        metric: dict[str, Any],
        best: dict[str, Any] | None,
    ) -> None:
        settings = identity["config"]["checkpoint"]
        self.every_ticks: int | None = settings["every_ticks"]
        self.every_seconds: float | None = settings["every_seconds"]
        self.keep: int = settings["keep"]
        self.stage = stage
        self.journal = journal
        self.identity = identity
        self.metric = metric
        self.best = best
        self._saved_at = time.monotonic()
        self._is_last = False
        self._has_warned = False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._never_finite = _not_finite(module)  # masks, and the like

    def is_overdue(self) -> bool:
        return self.every_seconds is not None and time.monotonic() - self._saved_at >= self.every_seconds

    def consider(self, tick: int, validated: dict[str, float]) -> bool:
        """Note a validation's result, and say whether it is the best so far."""
        if validated and self.metric["name"] not in validated and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Validation logs no %s, so no checkpoint is kept as the best, and runs are not ranked. Set the "
                "module's main_metric to one of %s, and higher_is_better.",
                self.metric["name"],
                ", ".join(validated),
            )
        value = validated.get(self.metric["name"], math.nan)
        sign = 1 if self.metric["higher_is_better"] else -1
        if not math.isfinite(value) or (self.best is not None and sign * value <= sign * self.best["value"]):
            return False
        self.best = {"tick": tick, "value": value, "checkpoint": f"checkpoints/{checkpoints.checkpoint_name(tick)}"}
        return True

    def save(self, trainer: Trainer, *, is_last: bool) -> None:
        started, run = time.monotonic(), self.journal.run
        tick = self.stage.tick(self.stage.data.position)
        # A finite loss can still come with an infinite gradient or statistic.
        for name in sorted(_not_finite(trainer.lightning_module) - self._never_finite):
            raise NonFiniteError(f"At tick {tick}, {name} is not finite, so no checkpoint was written.")
        self._is_last = is_last
        if trainer.is_global_zero:
            run.sync_metrics()
        trainer.save_checkpoint(run.checkpoints / checkpoints.checkpoint_name(tick), weights_only=False)
        if trainer.is_global_zero:
            checkpoints.prune(run, self.keep, spare=[] if self.best is None else [self.best["tick"]])
            log.debug("Saved tick %d.", tick)
        self._saved_at = time.monotonic()
        self.journal.saved(tick, self.best, self._saved_at - started)

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        step = self.stage.data.position
        checkpoint["koja"] = {
            "format": FORMAT,
            "tick": self.stage.tick(step),
            "stage": self.stage.name,
            "step": step,
            "stopped_early": self._is_last and step < self.stage.steps,
            "best": self.best,
            "metrics": self.journal.latest,
            **self.identity,
        }
        checkpoint["epoch"] = 0
        _set_loop_counters(checkpoint["loops"]["fit_loop"], step)


def _not_finite(module: LightningModule) -> set[str]:
    tensors = [*module.named_parameters(), *module.named_buffers()]
    frozen = frozen_weights(module)
    return {*gather(name for name, own in tensors if name not in frozen and not own_slice(own).isfinite().all())}


def _set_loop_counters(loop: dict[str, Any], step: int) -> None:
    """Say "`step` batches are done, and the one epoch is about to start", from whichever hook the save was made.

    Lightning guesses from these counters whether to repeat a validation, and whether to call on_train_epoch_start,
    where modules freeze their layers.
    """
    for span in ("total", "current"):
        loop["epoch_loop.batch_progress"][span] = dict.fromkeys(("ready", "started", "processed", "completed"), step)
        loop["epoch_progress"][span] = {"ready": 1, "started": 0, "processed": 0, "completed": 0}
