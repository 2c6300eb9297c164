"""Takes one rank through a run: checks the set-up, opens the folder, fits each segment in turn, and exports."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from koja.config.plan import Plan
from koja.config.schema import watchdog_seconds
from koja.config.segments import place_before, place_of
from koja.config.stages import BASE_RUN_KEY, MAIN, Config, base_run, has_base
from koja.contract import ModuleOffer
from koja.distributed.ranks import Ranks
from koja.distributed.watchdog import Watchdog
from koja.errors import InputError, NonFiniteError
from koja.reports.pages import refresh_run_report
from koja.runs import checkpoints
from koja.runs.checkpoint_format import Checkpoint
from koja.runs.damage import seal_of
from koja.runs.folder import Run
from koja.runs.loading import load_source
from koja.runs.mirroring import upload_if_held
from koja.runs.model import BaseNetwork, base_of, export
from koja.runs.places import note_run
from koja.runs.sources import find_source
from koja.runs.trust import foreign_packages
from koja.storage.failures import LostLeaseError, StorageError
from koja.system.devices import is_out_of_memory
from koja.system.display import short
from koja.system.locations import location, url_of
from koja.system.processes import end_children, keep_freed_memory, return_freed_memory
from koja.system.signals import Stopped, StopSignals
from koja.trackers import Trackers, check_installed
from koja.training.agreement import compare_configs
from koja.training.amendment.effect import Amendment, needs_rehearsal
from koja.training.building import build_model
from koja.training.callbacks.metrics_writer import MetricsWriter
from koja.training.callbacks.report import ReportRefresher
from koja.training.checks import check_stages
from koja.training.claim import Claim, go_back
from koja.training.course import Course, CoursePlanner
from koja.training.first_weights import refuse_two_stages
from koja.training.fit import Attempt, ReadySegment, fit
from koja.training.history import read_history
from koja.training.node_files import checkpoint_here, report_stray_files, run_folder_here, send
from koja.training.outcome import Outcome
from koja.training.recovery.decisions import Decider
from koja.training.recovery.watch import Trouble, Troubled
from koja.training.stage import Model, Stage
from koja.training.step.micro_batches import MicroBatchRunner, is_sharded
from koja.training.trainer import choose_device, make_trainer, quieten_lightning

log = logging.getLogger(__name__)


def run_rank(plan: Plan, ranks: Ranks, signals: StopSignals, on_open: Callable[[Run], None]) -> Outcome:
    def work() -> str:
        if ranks.size > 1:
            compare_configs(plan.config)
        with _watched(plan.config, ranks, signals):
            return _train_segments(plan, ranks, signals, on_open)

    return live_as_rank(plan.config["trainer"], ranks, work)


@contextmanager
def _watched(config: Config, ranks: Ranks, signals: StopSignals) -> Iterator[None]:
    with ExitStack() as stack:
        if (seconds := watchdog_seconds(config)) is not None:
            ranks.wait_without_limit()
            stack.callback(Watchdog(seconds, ranks, signals.abandon).stop)
        yield


def live_as_rank(trainer: Config, ranks: Ranks, work: Callable[[], str]) -> Outcome:
    """Live the life of one rank, from joining the others to leaving no process behind."""
    try:
        ranks.join(on_gpu=choose_device(trainer, ranks).type == "cuda")
        outcome = Outcome("finished", 0, work())
    except (Exception, Stopped, SystemExit) as error:
        outcome = Outcome.of(error)
    end_children()
    if outcome.status != "failed":  # After a failure, the other ranks may never answer.
        ranks.leave()
    return outcome


def _train_segments(plan: Plan, ranks: Ranks, signals: StopSignals, on_open: Callable[[Run], None]) -> str:
    """Train a run to its end, and return the text to print. `on_open` is called once the folder may be written to."""
    config, claim = plan.config, Claim(plan)
    quieten_lightning()
    torch.set_num_threads(config["threads"])
    if is_sharded(config, ranks):
        return_freed_memory()
    plan.check_trust()
    check_stages(config)
    refuse_two_stages(config)
    check_installed(config["logger"])

    if (folder := ranks.from_leader(lambda: plan.run_dir)) is not None:
        note_run(run_folder_here(folder, ranks))
    checkpoint = checkpoint_here(ranks.from_leader(claim.choose_checkpoint), ranks)
    history = ranks.from_leader(ranks.hide_process_group()(lambda: read_history(plan, checkpoint)))
    course = CoursePlanner(plan, ranks, history, checkpoint, ranks.from_leader(claim.stored_identity)).lay_out()
    if not ranks.from_leader(lambda: claim.has_work(course, history)):
        return ""
    data_report = ranks.from_leader(lambda: course.stages[MAIN].data.report())
    sequencer = _Sequencer(plan, ranks, course, checkpoint)

    offer, init_digest = sequencer.dry_build(claim)
    course.identity = replace(course.identity, init_digest=init_digest)
    folder = ranks.from_leader(lambda: claim.open_folder(course, data_report, offer))
    run = Run(run_folder_here(folder, ranks))
    if init_digest is not None and url_of(folder) is not None:
        send(Run(folder).first_weights, ranks)
    for own in (config, *(segment.config for segment in course.segments)):
        own["run_dir"] = location(run.path)
    on_open(run)
    if not is_sharded(config, ranks):
        keep_freed_memory()
    trackers = Trackers(run, config if ranks.is_leader else {"logger": {}})
    try:
        resumed = None if checkpoint is None else checkpoint.state
        metrics = MetricsWriter(run, config, resumed, trackers.log, is_leader=ranks.is_leader)
        report = ReportRefresher(metrics, ranks, has_whole_model=not is_sharded(config, ranks))
        replayed_ticks = plan.replay.ticks if plan.replay else ()
        attempt = Attempt(ranks, signals, plan.deadline, metrics, report, trackers.experiment, replayed_ticks)
        last = sequencer.fit_all(attempt)
        closing_words = ranks.from_leader(lambda: _finish(attempt, last.stage, last.model))
    except BaseException as error:
        trackers.close(Outcome.of(error).status)
        if isinstance(error, Stopped) and url_of(folder) is not None:
            _await_upload(folder, ranks)
        raise
    if url_of(folder) is not None:
        report_stray_files(run.path, folder, ranks)
        _await_upload(folder, ranks)
    trackers.close("finished")
    return closing_words


def _await_upload(folder: Path, ranks: Ranks) -> None:
    """A launcher such as torchrun ends all ranks once one exits, so the others wait while rank 0 uploads."""
    if ranks.size > 1:
        with suppress(StorageError, LostLeaseError):  # Closing the mirror meets it again, and reports it.
            ranks.from_leader(lambda: upload_if_held(folder))


class _Sequencer:
    """Goes through the segments that are left, and hands each the checkpoint or the network that it starts from."""

    def __init__(self, plan: Plan, ranks: Ranks, course: Course, checkpoint: Checkpoint | None) -> None:
        self.plan, self.ranks, self.course = plan, ranks, course
        self._go_to(checkpoint)
        self._first: ReadySegment | None = None
        self._trained_base: BaseNetwork | None = None
        self._is_thorough = False

    def _go_to(self, checkpoint: Checkpoint | None) -> None:
        segments, self.checkpoint = self.course.segments, checkpoint
        stage, tick = (segments[0].stage, 0) if checkpoint is None else (checkpoint.state.stage, checkpoint.state.tick)
        self.place = place_of(segments, stage, tick)

    def dry_build(self, claim: Claim) -> tuple[ModuleOffer, str | None]:
        """Build each stage once, so that a bad value in the last one is refused before the first has trained.

        Return what the last one offers, and the digest of any weights that it starts from.
        """
        base = self._base()
        self._first = ready = self._prepare(base)
        config, model = ready.segment.config, ready.model
        with self.ranks.hide_process_group():
            make_trainer(config, MicroBatchRunner(config, ready.stage, self.ranks, model.module))
        if ready.segment.stage != MAIN:
            model = build_model(stage := self.course.stages[MAIN], model.as_base(), self.ranks)
            with self.ranks.hide_process_group():
                make_trainer(self.course.config, MicroBatchRunner(self.course.config, stage, self.ranks, model.module))
                # Building the main stage may have frozen the first one's network.
                self._first = replace(ready, model=ready.stage.build(None))
        settled = None if base is None else base.network
        return ModuleOffer.of(model.module), self.ranks.from_leader(lambda: claim.pin_first_weights(model, settled))

    def fit_all(self, attempt: Attempt) -> ReadySegment:
        while True:
            ready, self._first = self._first or self._prepare(self._base()), None
            ready = replace(ready, identity=self.course.identity_at(ready.place))
            try:
                fit(attempt, ready, is_thorough=self._is_thorough)
            except Troubled as troubled:
                self._recover(troubled.trouble, ready.stage, attempt.metrics)
            except (RuntimeError, MemoryError, ValueError) as error:
                if "Expected more than 1 value per channel" in str(error):
                    error.add_note(
                        "BatchNorm has met a micro-batch of one record. Set a data.micro_batch_size that leaves none "
                        "over, in an epoch's last batch too."
                    )
                if "mixed torch.Tensor and DTensor" in str(error):
                    error.add_note("Under fsdp, use a block's weights only within its forward method.")
                if is_out_of_memory(error):
                    amending = self.plan.resume_command(attempt.metrics.run.path, "amend=true")
                    error.add_note(
                        f"To go on, add a smaller data.micro_batch_size or data.batch_size to:\n  {amending}"
                    )
                raise
            else:
                if ready.place == len(ready.segments) - 1:
                    return ready
                self._hand_over(ready, attempt.metrics.run)
            # The next segment needs the memory, and this one's loader workers must end.
            del ready
            gc.collect()

    def _prepare(self, base: BaseNetwork | None) -> ReadySegment:
        course, place, checkpoint = self.course, self.place, self.checkpoint
        config, amendment = course.segments[place].config, None
        torch.set_num_threads(config["threads"])
        with self.ranks.hide_process_group():
            stage = course.take_stage(place, checkpoint)
        if checkpoint is not None:
            before = course.segments[place_before(course.segments, checkpoint.state.tick)]
            if needs_rehearsal(before.config, config):
                is_resized = before.max_ticks != stage.budget_ticks
                amendment = Amendment(
                    before.config, config, stage, self._base, checkpoint, self.ranks, has_new_budget=is_resized
                )
                with self.ranks.hide_process_group():
                    stage = course.take_stage(place, checkpoint)
        model = build_model(stage, base, self.ranks)
        return ReadySegment(course.segments, place, course.identity_at(place), stage, model, checkpoint, amendment)

    def _hand_over(self, ready: ReadySegment, run: Run) -> None:
        following = ready.segments[ready.place + 1]
        if following.stage == ready.segment.stage:
            self.checkpoint = checkpoint_here(self.ranks.from_leader(lambda: checkpoints.newest_whole(run)), self.ranks)
        else:
            self.checkpoint, self._trained_base = None, ready.model.as_base()
        self.place = place_of(ready.segments, following.stage, following.from_tick)

    def _recover(self, trouble: Trouble, stage: Stage, metrics: MetricsWriter) -> None:
        """Record what is to be done about the trouble, and go back to a checkpoint from before it."""
        course, run, tick = self.course, metrics.run, stage.tick
        command = partial(self.plan.resume_command, run.path)
        if trouble.kind != "weights":
            course.segments, tick = Decider(trouble, course.segments, self.place, stage, command).decide()
        elif course.config.get("recovery") is None or self._is_thorough:
            advice = f" To find the step at fault and get past it:\n  {command('recovery=auto')}"
            raise NonFiniteError(trouble.what + advice * (not self._is_thorough))
        else:
            log.warning("%s Training again from the last checkpoint, to find the step at fault.", trouble.what)
        self._is_thorough |= trouble.kind == "weights"
        self._go_to(checkpoint_here(self.ranks.from_leader(lambda: go_back(run, course.segments, tick)), self.ranks))
        metrics.go_back_to(None if self.checkpoint is None else self.checkpoint.state)

    def _base(self) -> BaseNetwork | None:
        """Return the network that the present segment builds on, if it has one."""
        config, checkpoint = self.plan.config, self.checkpoint
        trusted = () if self.plan.config_is_stored else foreign_packages(config)
        if not has_base(config) or self.course.segments[self.place].stage != MAIN:
            return None
        if checkpoint is not None:
            return base_of(checkpoint.state.blueprint, checkpoint.path, trusted)
        if base_run(config) is None:
            base, self._trained_base = self._trained_base, None
            return base
        source = find_source(name := str(base_run(config)))
        if source.checkpoint is not None and Path(name).name != source.path.name:  # A repeat might find a later one.
            raise InputError(
                f"{BASE_RUN_KEY} has not finished. Finish it with resume={name}, or name a checkpoint file."
            )
        return BaseNetwork(*load_source(source, trusted))


def _finish(attempt: Attempt, stage: Stage, model: Model) -> str:
    run = attempt.metrics.run
    export(model.network, model.blueprint, run.model)
    attempt.report.store_view(model.module, stage.data)
    early_stop = attempt.metrics.early_stop
    ending = {"reason": early_stop, "stopped_early": bool(early_stop), "metrics_seal": seal_of(run.metrics_file)}
    attempt.metrics.summarise(status="finished", **ending, ticks=stage.tick)
    if attempt.replayed_ticks:
        return ""
    refresh_run_report(run)
    log.info("%s", attempt.metrics.describe_waiting())
    if url_of(run.path) is None:  # Otherwise it is said once the model is in the bucket.
        run.announce_model()
    showcase = ModuleOffer.of(model.module.eval()).showcase
    with torch.no_grad():
        return "" if showcase is None else showcase(stage.data, short(run.path))
