"""Fits one segment of a run with Lightning's Trainer."""

import logging
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lightning_fabric.utilities.exceptions import MisconfigurationException

from koja.config.schema import recovery_settings
from koja.config.segments import Segment, is_amendment, place_before, stored_form, up_to_the_next_change
from koja.config.skipping import skipped_ranges
from koja.contract import ModuleOffer
from koja.distributed.ranks import Ranks
from koja.errors import InputError
from koja.runs.checkpoint_format import Checkpoint, Identity, RunState
from koja.runs.first_weights import FirstWeights, supply_dropped_weights
from koja.seeding import reseed
from koja.system.display import short
from koja.system.signals import StopSignals
from koja.training.amendment.effect import Amendment
from koja.training.callbacks.checkpoint import CheckpointCallback
from koja.training.callbacks.intervals import Intervals, SegmentEnded, Stops
from koja.training.callbacks.lr_schedulers import SchedulerCallback
from koja.training.callbacks.metrics_writer import MetricsWriter
from koja.training.callbacks.pretrained import LeaveOutPretrained
from koja.training.callbacks.report import ReportRefresher
from koja.training.checks import ExportCheck
from koja.training.hooks import Bundle
from koja.training.logger import RunLogger
from koja.training.loop.fit_loop import FitLoop
from koja.training.recovery.watch import TroubleWatch
from koja.training.stage import Model, Stage
from koja.training.state.keeper import StateKeeper
from koja.training.state.lightning_callbacks import CallbackPreparation
from koja.training.step.micro_batches import MicroBatchRunner
from koja.training.trainer import make_trainer

log = logging.getLogger(__name__)
_FROM_ONE_LONG_EPOCH = (
    "This checkpoint is from koja 0.1, under which hooks saw one endless epoch and plain attributes were not saved. "
    "From here on, current_epoch, batch_idx and the epoch hooks follow real epochs."
)


@dataclass(frozen=True)
class Attempt:
    """What all segments share, from one start of a run's command until its process ends."""

    ranks: Ranks
    signals: StopSignals
    deadline: float | None
    metrics: MetricsWriter
    report: ReportRefresher
    experiment: Callable[[], Any]
    """This returns the chosen tracker's own object, for `self.logger.experiment`."""
    replayed_ticks: Sequence[int] = ()


@dataclass(frozen=True)
class ReadySegment:
    """A segment with its data opened and its model built."""

    segments: list[Segment]
    place: int
    identity: Identity
    stage: Stage
    model: Model
    checkpoint: Checkpoint | None
    amendment: Amendment | None
    """This is set if the checkpoint was saved under another config."""

    @property
    def segment(self) -> Segment:
        return self.segments[self.place]

    @property
    def is_users_turn(self) -> bool:
        """Whether the user has amended the run, or its budget, right at the checkpoint."""
        if self.checkpoint is None:
            return False
        begun_here = self.segments[place_before(self.segments, self.checkpoint.state.tick) + 1 : self.place + 1]
        return any(segment.recovery is None for segment in begun_here)

    @property
    def has_new_budget(self) -> bool:
        """Whether values that were derived from the budget, or from the config, may now be others."""
        if self.checkpoint is None:
            return False
        earlier = self.segments[place_before(self.segments, self.checkpoint.state.tick)]
        return bool(self.amendment or earlier.max_ticks != self.segment.max_ticks or self.starts_an_epoch)

    @property
    def starts_an_epoch(self) -> bool:
        return any(own.new_epoch and own.from_tick == self.stage.tick for own in self.segments[: self.place + 1])


def fit(attempt: Attempt, ready: ReadySegment, *, is_thorough: bool) -> None:
    """Train from the checkpoint until the stage's budget is spent, or until the next segment begins.

    With `is_thorough`, every step is searched for weights and buffers that are not finite.
    """
    config, stage, model, checkpoint = ready.segment.config, ready.stage, ready.model, ready.checkpoint
    resumed, following = None if checkpoint is None else checkpoint.state, ready.segments[ready.place + 1 :]
    # An early stop is final, unless this segment begins there in order to train on.
    has_stopped = resumed is not None and resumed.stopped_early and not ready.is_users_turn
    stops = Stops(
        stage.step if has_stopped else stage.steps,
        following[0].from_tick if following else None,
        attempt.signals,
        attempt.deadline,
        attempt.replayed_ticks,
    )
    _warn_of_idle_ranks(stage, attempt.ranks.size, attempt.metrics.run.path)

    runner = MicroBatchRunner(config, stage, attempt.ranks, model.module)
    runner.metrics.attach(model.module)
    saved, amendment = None if resumed is None else resumed.training, ready.amendment
    if resumed is not None and saved is None and not type(model.module).__module__.startswith("koja."):
        log.warning("%s", _FROM_ONE_LONG_EPOCH)
    if saved is not None and amendment is not None:
        saved = amendment.revised_state(saved)
    if saved is not None and ready.starts_an_epoch:  # A stream then starts at its beginning.
        (saved := saved.copy()).pop("stream", None)
    pretrained = LeaveOutPretrained(model.module, None if resumed is None else resumed.pretrained)
    if checkpoint is not None:
        supply_dropped_weights(model.module, checkpoint)
    elif (init_digest := ready.identity.init_digest) is not None:
        pretrained.left_out -= FirstWeights.read(attempt.metrics.run.first_weights, init_digest).put_into(model.module)
    keeper = StateKeeper(config, runner, saved, lambda: pretrained.left_out, has_new_budget=ready.has_new_budget)
    recent = None if saved is None or amendment or ready.starts_an_epoch else saved.get("recent_steps")
    if recent is not None and ready.is_users_turn:  # A recovery never goes back behind what the user has changed.
        recent = recent | {"ticks": []}
    watch = TroubleWatch(runner, recovery_settings(config), recent, is_thorough=is_thorough)
    state = RunState(
        **asdict(ready.identity),
        config=config,
        segments=stored_form(up_to_the_next_change(ready.segments, ready.place)),
        blueprint=model.blueprint,
        pretrained=pretrained.digest,
        stage=stage.name,
        step=stage.step,
        tick=stage.tick,
        best=None if resumed is None else resumed.best,
        metrics=attempt.metrics.latest,
    )
    amended = [own.from_tick for place, own in enumerate(ready.segments) if is_amendment(ready.segments, place)]
    spared = [*attempt.replayed_ticks, *amended]
    saver = CheckpointCallback(stage, state, attempt.metrics, keeper, ModuleOffer.of(model.module), spared, watch)
    intervals = Intervals(config, stops, runner, saver, attempt.report)
    schedulers = SchedulerCallback(stage)
    callbacks = [
        Bundle(CallbackPreparation(), ExportCheck(model.network), schedulers, intervals, keeper, saver, pretrained)
    ]
    logger = RunLogger(attempt.metrics.run.path, runner.metrics.log_from_logger, attempt.experiment)
    trainer = make_trainer(config, runner, callbacks, logger, None if amendment is None else amendment.revise)
    has_new_clipping = amendment is not None and amendment.changes_clipping
    trainer.fit_loop = FitLoop(
        trainer, runner, intervals, schedulers, skipped_ranges(config), has_new_clipping=has_new_clipping
    )
    reseed(stage.seed, "fit")
    try:
        trainer.fit(model.module, datamodule=stage.data, ckpt_path=checkpoint and checkpoint.path, weights_only=True)
    except SegmentEnded:
        return
    except MisconfigurationException as error:
        raise InputError(f"Lightning refuses this set-up: {error}") from error
    finally:
        attempt.metrics.end_stage()


def _warn_of_idle_ranks(stage: Stage, ranks: int, run: Path) -> None:
    if ranks > 1 and (idle := ranks - stage.usual_micro_batches()) > 0:
        records = len(stage.schedule[min(stage.step, stage.steps - 1)])
        sizes = {"micro_batch_size": max(1, records // ranks)} | ({"batch_size": ranks} if records < ranks else {})
        keys = " ".join(
            f"{'' if name in stage.config.values['data'] else '+'}{stage.config.key(f'data.{name}')}={size}"
            for name, size in sizes.items()
        )
        advice = f"To use them, type {keys} for a new run, or add it to resume={shlex.quote(short(run))} amend=true"
        log.warning("%d of %d ranks are idle: steps have too few micro-batches. %s.", idle, ranks, advice)
