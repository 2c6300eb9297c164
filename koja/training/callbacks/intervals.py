"""The callback that decides, by the run's ticks, when to validate, log, save and stop.

It acts between steps, just before the next one begins. Only then have the module's own end-of-batch hook and the
step's validation run, so a checkpoint never catches a step half done.
"""

import math
import time
from typing import Any, NamedTuple

from pytorch_lightning import Callback, LightningModule, Trainer

from koja.config.stages import Config
from koja.data.step import Step
from koja.distributed.collectives import gather
from koja.seeding import reseed
from koja.system.signals import Stopped, StopSignals
from koja.training.callbacks.checkpoint import CheckpointCallback
from koja.training.callbacks.metrics_writer import MetricsWriter
from koja.training.stage import Stage
from koja.training.step.micro_batches import MicroBatchRunner

_DEFAULT_VALIDATIONS = 10
_DEFAULT_LOG_ROWS = 200


class Stops(NamedTuple):
    """Everything that can end a fit."""

    last_step: int
    next_segment_tick: int | None
    """The tick at which the next segment begins, or None in the run's last segment."""
    signals: StopSignals
    deadline: float | None


class SegmentEnded(BaseException):
    """Leaves Lightning's loop, after a save, when the next segment begins before this one's budget is spent."""


class IntervalCallback(Callback):
    def __init__(
        self,
        stage: Stage,
        config: Config,
        stops: Stops,
        runner: MicroBatchRunner,
        writer: MetricsWriter,
        saver: CheckpointCallback,
    ) -> None:
        self.stage, self.stops, self.runner, self.writer, self.saver = stage, stops, runner, writer, saver
        self._validate_every = config["validation"]["every_ticks"]
        self._log_every = config["logger"]["every_ticks"]
        self._save_every = config["checkpoint"]["every_ticks"]
        self._budget_ticks = stage.last_tick - stage.first_tick
        self._handled_step = stage.step
        self._validated: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.stops.signals.defer()
        self.writer.begin_stage(self.stage)
        trainer.val_check_batch = math.inf
        trainer.should_stop = self.stage.step >= self.stops.last_step
        reseed(self.stage.seed, "start", device=module.device)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Step, batch_idx: int) -> None:
        self._between_steps(trainer)
        reseed(self.stage.seed, "step", batch.index, device=module.device)
        self._step_began = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Step, batch_idx: int
    ) -> None:
        self.stage.step = batch.index + 1
        self.writer.count_step(batch.waited_seconds, time.perf_counter() - self._step_began)
        trainer.val_check_batch = 1 if self._is_due(self._validate_every, _DEFAULT_VALIDATIONS) else math.inf
        trainer.should_stop |= self.stage.step >= self.stops.last_step  # This also makes Lightning validate.

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.runner.losses.check()
        reseed(self.stage.seed, "validation start", device=module.device)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        reseed(self.stage.seed, "validation end", device=module.device)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        values = self.runner.metrics.collect(validation=True)
        if not trainer.sanity_checking:
            self._validated = values
            self.writer.publish(trainer, values)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._between_steps(trainer, is_last=True)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.writer.end_stage()

    def _between_steps(self, trainer: Trainer, *, is_last: bool = False) -> None:
        stops, tick = self.stops, self.stage.tick
        has_stepped, self._handled_step = self.stage.step > self._handled_step, self.stage.step
        # Ranks hear of signals and read their clocks at different moments, so they must agree on what to do.
        is_late = stops.deadline is not None and time.monotonic() >= stops.deadline
        by_rank = gather([(stops.signals.received, is_late, self.saver.is_overdue())])
        signal_number, is_late, is_save_overdue = map(max, zip(*by_rank, strict=True))
        # A time limit waits for one step, so that repeating a command always gets somewhere.
        is_run_over = is_last and stops.next_segment_tick is None
        must_stop = (signal_number or (is_late and has_stepped)) and not is_run_over
        is_handover = not is_last and stops.next_segment_tick is not None and tick >= stops.next_segment_tick
        if has_stepped:
            self._log_and_save(trainer, is_last=is_last, must_save=must_stop or is_handover or is_save_overdue)
        if must_stop:
            raise Stopped(signal_number or None, tick)
        if is_handover:
            raise SegmentEnded

    def _log_and_save(self, trainer: Trainer, *, is_last: bool, must_save: bool) -> None:
        tick, metrics = self.stage.tick, self.runner.metrics
        validated, self._validated = self._validated, {}
        if is_last or validated or self._is_due(self._log_every, _DEFAULT_LOG_ROWS):
            self.runner.losses.check()
            self.writer.write_row(trainer, tick, metrics.collect(validation=False), validated, metrics.on_bar)
        metrics.discard(validation=False)
        is_best = self.saver.update_best(validated)
        if is_last or is_best or must_save or self._is_due(self._save_every):
            self.runner.losses.check()
            self.saver.save(trainer, is_last=is_last)
        self.writer.advance(tick)

    def _is_due(self, every_ticks: int | None, default_times: int | None = None) -> bool:
        """Say whether the latest step reached or passed a multiple of `every_ticks` on the run's clock.

        Without `every_ticks`, the stage's budget is divided into `default_times` intervals from the stage's start.
        """
        before, after = self.stage.tick_before(self.stage.step - 1), self.stage.tick
        if every_ticks is not None:
            return after // every_ticks > before // every_ticks
        if default_times is None:
            return False
        interval, start = math.ceil(self._budget_ticks / default_times), self.stage.first_tick
        return (after - start) // interval > (before - start) // interval
