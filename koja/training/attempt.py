"""One rank's part in one attempt at a run: check everything, claim the folder, fit each stage, export."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import LightningModule
from torch import nn

from koja.config.plan import Plan, choose_checkpoint, default_folder, say_finished
from koja.distributed.ranks import Ranks
from koja.errors import InputError
from koja.reports.pages import refresh_run_report
from koja.runs import checkpoints
from koja.runs.checkpoints import Checkpoint
from koja.runs.folder import Run
from koja.runs.model import Blueprint, check_blueprint, export, load_with_blueprint
from koja.runs.targets import foreign_packages
from koja.system import logs
from koja.system.display import short
from koja.system.processes import keep_freed_memory
from koja.system.signals import StopSignals
from koja.trackers import Trackers, check_installed
from koja.training.callbacks.checkpoint import Saver, main_metric
from koja.training.callbacks.export_check import ExportCheck
from koja.training.callbacks.intervals import TickClock
from koja.training.callbacks.lr_schedulers import Schedulers
from koja.training.callbacks.metrics_writer import Journal
from koja.training.callbacks.pretrained import LeaveOutPretrained
from koja.training.callbacks.report import Reporter
from koja.training.identity import check_continuation, check_ranks_agree, identify
from koja.training.outcome import Outcome
from koja.training.stages import Stage, check_stages, open_stages
from koja.training.step.micro_batches import MicroBatchRunner
from koja.training.trainer import make_trainer, quieten_lightning

log = logging.getLogger(__name__)
Trained = tuple[nn.Module | None, Blueprint]
"""A stage-1 network and its blueprint. The network is None where a checkpoint will supply its weights."""


class Attempt:
    def __init__(self, plan: Plan, ranks: Ranks, signals: StopSignals, deadline: float | None) -> None:
        self.plan = plan
        self.config = plan.config
        self.ranks = ranks
        self.signals = signals
        self.deadline = deadline
        self._run = None if plan.run_dir is None else Run(plan.run_dir)
        self._existed = False
        self._is_sharded = self.config["trainer"]["strategy"] == "fsdp" and ranks.size > 1

    def train(self, on_open: Callable[[Run], None]) -> str:
        """Returns what to print. `on_open` is called once the folder is this attempt's to write in."""
        quieten_lightning()
        torch.set_num_threads(self.config["threads"])
        self.plan.check_trust()
        check_stages(self.config)
        check_installed(self.config["logger"])
        checkpoint = self.ranks.from_leader(self._claim)
        # Any rank may be the one that fills a cache, and libraries that see the others save only on rank 0.
        with self.ranks.out_of_sight():
            stages = open_stages(self.config, None if checkpoint is None else checkpoint.state["pins"])
            self.identity = identify(self.config, stages)
        check_ranks_agree(self.identity)
        if not self.ranks.from_leader(lambda: self._has_work(checkpoint)):
            return ""
        stage1 = self._borrowed_stage1(checkpoint)
        remaining = stages if stage1 is None else stages[-1:]
        with self.ranks.out_of_sight():
            metric = self._rehearse(remaining, stage1)

        run = Run(self.ranks.from_leader(lambda: self._open_folder(stages, checkpoint, metric).path))
        self.config["run_dir"] = str(run.path)
        on_open(run)
        keep_freed_memory()
        trackers = Trackers(run, self.config if self.ranks.is_leader else {"logger": {}})
        try:
            words = self._fit_and_export(run, remaining, stage1, checkpoint, trackers)
        except BaseException as error:
            trackers.close(Outcome.of(error).status)
            raise
        trackers.close("finished")
        return words

    def _fit_and_export(
        self, run: Run, stages: list[Stage], stage1: Trained | None, checkpoint: Checkpoint | None, trackers: Trackers
    ) -> str:
        journal = Journal(
            run,
            writes=self.ranks.is_leader,
            shows_progress=self.config["trainer"].get("enable_progress_bar") is not False,
            latest={} if checkpoint is None else checkpoint.state["metrics"],
            on_row=trackers.log,
        )
        reporter = Reporter(journal, self.ranks, has_whole_model=not self._is_sharded)
        for stage in stages:
            resumed = checkpoint if checkpoint is not None and checkpoint.state["stage"] == stage.name else None
            module, network, blueprint = self._fit(stage, stage1, resumed, journal, reporter)
            stage1 = network, blueprint

        def finish() -> str:
            export(network, blueprint, run.model)
            reporter.store_view(module, stage.data)
            journal.summarise(status="finished", reason=None, ticks=stage.tick(stage.data.position))
            refresh_run_report(run)
            log.info("%s", journal.describe_waiting())
            log.info("Finished. The model is in %s, and report.html beside it.", short(run.model))
            return _closing_words(module, stage, run)

        return self.ranks.from_leader(finish)

    def _claim(self) -> Checkpoint | None:
        if self._run is not None and self._run.has_started():
            self._run.lock()
            self._existed = True
        return choose_checkpoint(self.plan)

    def _has_work(self, checkpoint: Checkpoint | None) -> bool:
        """Refuses to go on with other data or a smaller budget."""
        if checkpoint is not None:
            check_continuation(checkpoint.state, self.identity, checkpoint.path)
        if self._run is None or not self._existed:
            return True
        summary = self._run.summary()
        if checkpoint is None:
            check_continuation(summary, self.identity, self._run.path)
        if self._run.is_finished() and summary["max_ticks"] == self.identity["max_ticks"]:
            say_finished(self._run.path)
            return False
        return True

    def _borrowed_stage1(self, checkpoint: Checkpoint | None) -> Trained | None:
        """Stage 1, where this attempt does not have to train it."""
        trusted = () if self.plan.config_is_stored else foreign_packages(self.config)
        if self.config.get("stage1") is None:
            return None
        if checkpoint is not None and checkpoint.state["stage"] == "main":
            return None, check_blueprint(checkpoint.state["blueprint"].get("stage1"), checkpoint.path, trusted)
        if self.config["stage1"].get("run") is not None:
            return load_with_blueprint(self.config["stage1"]["run"], trusted)
        return None

    def _rehearse(self, stages: list[Stage], stage1: Trained | None) -> dict[str, Any]:
        """Build every stage once, so that a bad value in the last is refused before the first has trained."""
        for stage in stages:
            blueprint = stage.blueprint(None if stage1 is None else stage1[1])
            module, network = stage.build(blueprint, None if stage1 is None else stage1[0])
            make_trainer(self.config, stage, self._runner(stage), [])
            stage1 = network, blueprint
        # A run of one stage need not build its model twice.
        self._built = (module, network) if len(stages) == 1 else None
        return main_metric(module)

    def _open_folder(self, stages: list[Stage], checkpoint: Checkpoint | None, metric: dict[str, Any]) -> Run:
        run = self._run = self._run or Run(default_folder(self.config))
        run.lock()
        if run.has_started() and not self._existed:
            raise InputError(
                f"Another process started a run in {run.path} meanwhile. Repeat the command to go on with it."
            )
        self.config["run_dir"] = str(run.path)
        tick = 0 if checkpoint is None else checkpoint.state["tick"]
        earlier = run.summary() if self._existed else {}
        report = stages[-1].data.report()
        run.update_summary(
            **{"was_refused": False} if run.exists() and not self._existed else {},
            status="running",
            reason=None,
            recipe=self.config["recipe"],
            ticks=tick,
            metrics={} if checkpoint is None else checkpoint.state["metrics"],
            main_metric=metric,
            best=None if checkpoint is None else checkpoint.state["best"],
            started=earlier.get("started", datetime.now(UTC).isoformat(timespec="seconds")),
            resumed_at=[*earlier.get("resumed_at", []), tick] if earlier or checkpoint else [],
            devices=self.ranks.size,
            threads=self.config["threads"],
            **{key: value for key, value in self.identity.items() if key != "config"},
            left_out=[asdict(rejects) for rejects in report.left_out if rejects.count],
        )
        run.write_config(self.config)
        logs.write_to(run.log_file)
        checkpoints.set_aside_after(run, tick)
        run.rewind_metrics(tick, run if self.plan.source_dir is None else Run(self.plan.source_dir))
        if checkpoint is not None:
            checkpoints.adopt(checkpoint, run)
        refresh_run_report(run)
        for rejects in report.left_out:
            if rejects.count:
                log.warning("%s", rejects)
        if checkpoint is not None:
            log.info("Resuming %s at tick %s, from %s.", short(run.path), f"{tick:,}", checkpoint.path.name)
        elif self._existed:
            log.info("%s has no checkpoint yet: starting at tick 0.", short(run.path))
        else:
            log.info("Training in %s, up to tick %s.", short(run.path), f"{stages[-1].last_tick:,}")
        return run

    def _runner(self, stage: Stage) -> MicroBatchRunner:
        return MicroBatchRunner(
            self.ranks,
            seed=stage.config["seed"],
            bitwise=self.config["bitwise"],
            locate=stage.locate,
            is_sharded=self._is_sharded,
        )

    def _fit(
        self, stage: Stage, stage1: Trained | None, checkpoint: Checkpoint | None, journal: Journal, reporter: Reporter
    ) -> tuple[LightningModule, nn.Module, Blueprint]:
        blueprint = stage.blueprint(None if stage1 is None else stage1[1])
        module, network = self._built or stage.build(blueprint, None if stage1 is None else stage1[0])
        state = {} if checkpoint is None else checkpoint.state
        stage.data.position = state.get("step", 0)
        if state.get("stopped_early") and (stage.name == "stage1" or stage.last_tick == state["max_ticks"]):
            stage.steps = stage.data.position
        if self.ranks.size > 1 and (idle := self.ranks.size - stage.usual_micro_batches()) > 0:
            advice = f"Lower {stage.key('data.micro_batch_size')}, or enlarge the batch"
            log.warning("%d of %d ranks are idle: steps have too few micro-batches. %s.", idle, self.ranks.size, advice)
        runner = self._runner(stage)
        runner.recorder.attach(module)
        saver = Saver(stage, journal, {**self.identity, "blueprint": blueprint}, main_metric(module), state.get("best"))
        clock = TickClock(
            stage,
            self.config,
            runner=runner,
            journal=journal,
            saver=saver,
            signals=self.signals,
            deadline=self.deadline,
        )
        pretrained = LeaveOutPretrained(module, state.get("pretrained"))
        callbacks = [ExportCheck(network), Schedulers(stage), reporter, clock, saver, pretrained]
        trainer = make_trainer(self.config, stage, runner, callbacks)
        try:
            trainer.fit(module, datamodule=stage.data, ckpt_path=checkpoint and checkpoint.path, weights_only=True)
        except MisconfigurationException as error:
            raise InputError(f"Lightning refuses this set-up: {error}") from error
        finally:
            journal.end_stage()
        return module, network, blueprint


def _closing_words(module: LightningModule, stage: Stage, run: Run) -> str:
    showcase = getattr(module.eval(), "showcase", None)
    with torch.no_grad():
        return "" if showcase is None else showcase(stage.data, str(short(run.path)))
