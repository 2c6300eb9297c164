"""The callback that runs a stage by ticks: when to validate, log, save and stop.

All of it happens between steps, just before the next one begins. Only then have the module's own end-of-batch hook
and the step's validation run, so a checkpoint never catches a step half done.
"""

import math
import time
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from koja.config.compose import Config
from koja.data.step import Step
from koja.distributed.collectives import gather
from koja.seeding import reseed
from koja.system.signals import Stopped, StopSignals
from koja.training.callbacks.checkpoint import Saver
from koja.training.callbacks.metrics_writer import Journal
from koja.training.stages import Stage
from koja.training.step.micro_batches import MicroBatchRunner

_DEFAULT_VALIDATIONS = 10
_DEFAULT_LOG_ROWS = 200


class TickClock(Callback):
    def __init__(
        self,
        stage: Stage,
        config: Config,
        *,
        runner: MicroBatchRunner,
        journal: Journal,
        saver: Saver,
        signals: StopSignals,
        deadline: float | None,
    ) -> None:
        self.stage = stage
        self.runner = runner
        self.recorder = runner.recorder
        self.journal = journal
        self.saver = saver
        self.signals = signals
        self.deadline = deadline
        budget = stage.last_tick - stage.first_tick
        self.validate_every = config["validation"]["every_ticks"]
        self.log_every = config["logger"]["every_ticks"]
        self._default_validate_every = math.ceil(budget / _DEFAULT_VALIDATIONS)
        self._default_log_every = math.ceil(budget / _DEFAULT_LOG_ROWS)
        self._settled = stage.data.position
        self._validated: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.signals.defer()
        self.journal.begin_stage(self.stage)
        trainer.val_check_batch = math.inf
        trainer.should_stop = self.stage.data.position >= self.stage.steps
        reseed(self.stage.config["seed"], "start", device=module.device)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Step, batch_idx: int) -> None:
        self._between_steps(trainer)
        reseed(self.stage.config["seed"], "step", batch.index, device=module.device)
        self._step_began = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Step, batch_idx: int
    ) -> None:
        self.stage.data.position = batch.index + 1
        self.journal.stepped(batch.waited_seconds, time.perf_counter() - self._step_began)
        trainer.val_check_batch = 1 if self._is_due(self.validate_every, self._default_validate_every) else math.inf
        trainer.should_stop |= self.stage.data.position >= self.stage.steps  # which also makes Lightning validate

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.runner.losses.check()
        reseed(self.stage.config["seed"], "validation start", device=module.device)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        reseed(self.stage.config["seed"], "validation end", device=module.device)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        values = self.recorder.collect(validation=True)
        if not trainer.sanity_checking:
            self._validated = values
            self.journal.publish(trainer, values)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._between_steps(trainer, is_last=True)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.journal.end_stage()

    def _between_steps(self, trainer: Trainer, *, is_last: bool = False) -> None:
        step = self.stage.data.position
        tick = self.stage.tick(step)
        has_stepped, self._settled = step > self._settled, step
        is_late = self.deadline is not None and time.monotonic() >= self.deadline
        by_rank = gather([(self.signals.received, is_late, self.saver.is_overdue())])
        signal_number, is_late, is_time_to_save = map(max, zip(*by_rank, strict=True))
        # A time limit waits for one step, so that repeating a command always gets somewhere.
        must_stop = (signal_number or (is_late and has_stepped)) and not (is_last and self.stage.name == "main")
        if has_stepped:
            validated, self._validated = self._validated, {}
            if is_last or validated or self._is_due(self.log_every, self._default_log_every):
                self.runner.losses.check()
                values = self.recorder.collect(validation=False)
                self.journal.record(trainer, tick, values, validated, self.recorder.on_bar)
            self.recorder.discard(validation=False)
            is_best = self.saver.consider(tick, validated)
            if is_last or is_best or must_stop or is_time_to_save or self._is_due(self.saver.every_ticks, None):
                self.runner.losses.check()
                self.saver.save(trainer, is_last=is_last)
            self.journal.advance(tick)
        if must_stop:
            raise Stopped(signal_number or None, tick)

    def _is_due(self, every: int | None, default: int | None) -> bool:
        """Whether the latest step reached or passed a multiple of `every` on the run's clock.

        The default, a share of the stage's budget, counts from the stage's start instead.
        """
        step = self.stage.data.position
        if every is not None:
            return self.stage.tick(step) // every > self.stage.tick(step - 1) // every
        ticks = self.stage.schedule.ticks_before
        return default is not None and ticks(step) // default > ticks(step - 1) // default
