"""A search with Optuna's TPE. The study lies in the sweep's folder, and only the sweep's own process opens it."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from koja.config.overrides import Interval, Override, key_of, parse_interval
from koja.config.schema import may_change
from koja.errors import InputError, KojaError
from koja.reports.pages import refresh_run_report
from koja.runs.folder import Run
from koja.runs.listing import PRUNED, Listed
from koja.runs.targets import locate
from koja.seeding import derive
from koja.sweeps.definition import Definition, Ledger
from koja.sweeps.jobs import Job, JobRequest
from koja.system.signals import TIME_LIMIT_EXIT_CODE

log = logging.getLogger(__name__)
STUDY = "study.db"
_DEFAULT_TRIALS = 20
_RANDOM_TRIALS = 6
_MAX_DRAWS = 200
_CHANGE_THE_METRIC = ("max_ticks", "max_epochs", "trainer.limit_val_batches", "data.validation_images")
_RIVALS_TO_PRUNE = 3
_PRUNED_BETWEEN = (0.25, 0.8)
"""Shares of the budget. Before, a slow start says little; after, little is saved."""
_SECONDS_BETWEEN_LOOKS = 0.2


class Search:
    def __init__(self, definition: Definition) -> None:
        self._definition, self._settings = definition, definition.settings
        self._space = {text: parse_interval(text) or definition.values(text) for text in definition.arguments}
        self._swept = [key_of(text) for text, own in self._space.items() if isinstance(own, Interval) or len(own) > 1]
        self.total = self._settings.trials or _DEFAULT_TRIALS
        self._trials: dict[Job, optuna.Trial] = {}
        self._looked: dict[Job, float] = {}
        self._doomed: dict[Job, int] = {}

    def requests(self) -> Iterator[JobRequest]:
        """Two corners of the space, to refuse what no trial could run."""
        for end in (0, -1):
            corner = [
                own[end] if isinstance(own, list) else own.at((own.low, own.high)[end]) for own in self._space.values()
            ]
            yield self._request(corner)

    def jobs(self, folder: Path, ledger: Ledger) -> Iterator[Job]:
        if (trials := [*map(Run, folder.glob("trial-*"))]) and not any(own.has_started() for own in trials):
            # All were refused, as for a mistyped path, and say nothing of their values.
            (folder / STUDY).unlink(missing_ok=True)
            ledger.content.pop("space", None)
        self._refuse_another_space(folder, ledger)
        self._open_study(folder)
        shared: dict[Path, Job] = {}
        earlier = self._study.get_trials()
        unfinished = [own.number for own in earlier if own.state == TrialState.RUNNING]
        for number in [*unfinished, *range(len(earlier), self.total)]:
            if (drawn := self._draw(number)) is None:
                log.info("No untried values were found, so the search ends after %d trials.", number)
                return
            self._study.sampler = optuna.samplers.PartialFixedSampler(drawn, optuna.samplers.RandomSampler())
            trial = self._study.ask() if number >= len(earlier) else self._reopen(number)
            overrides = [_suggest(trial, values) for values in self._space.values()]
            job = Job(self._request(overrides), folder / f"trial-{number:03}")
            job = job.sharing_stage1(shared, self._swept) if self._settings.share_stage1 else job
            self._trials[job] = trial
            yield job

    def should_stop(self, job: Job) -> bool:
        if job in self._trials and time.monotonic() - self._looked.get(job, 0) > _SECONDS_BETWEEN_LOOKS:
            self._looked[job] = time.monotonic()
            self._judge(job)
        return job in self._doomed

    def ended(self, job: Job, code: int) -> bool:
        """Whether it ended as it should. The verdict does not depend on how far a pruned job got before it heard."""
        if job not in self._trials or code == TIME_LIMIT_EXIT_CODE or (code > 128 and job not in self._doomed):
            return code == 0
        self._judge(job)
        number, listed = self._trials[job].number, Listed(job.run, job.run.summary() if job.run.exists() else {}, {})
        if job in self._doomed:
            if not listed.is_finished:
                job.run.update_summary(status="interrupted", reason=f"{PRUNED} at tick {self._doomed[job]:,}.")
                refresh_run_report(job.run)
            self._study.tell(number, state=TrialState.PRUNED)
        elif code == 0 and listed.value is not None:
            self._study.tell(number, listed.value)
        else:
            if code == 0:
                log.error("%s has no %s, so the search learns nothing from it.", job.folder.name, self._metric)
            self._study.tell(number, state=TrialState.FAIL)
            return False
        return True

    def _draw(self, number: int) -> dict[str, Any] | None:
        """In a copy of the study where failures count as the worst: TPE would take them for unexplored, and go back.

        The seed is the trial's number, so that a kill does not change what is tried next.
        """
        seed = derive("trial", number) % 2**32
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS, constant_liar=True)
        copy = optuna.create_study(direction=self._study.direction, sampler=sampler)
        for earlier in self._study.get_trials()[:number]:
            if earlier.state == TrialState.FAIL:
                earlier.state, earlier.intermediate_values = TrialState.PRUNED, {}
            copy.add_trial(earlier)
        tried = [own.params for own in copy.trials]
        for attempt in range(_MAX_DRAWS):
            trial = copy.ask()
            for values in self._space.values():
                _suggest(trial, values)
            if trial.params not in tried:  # the same values would give the same bytes
                return trial.params
            copy.sampler = optuna.samplers.RandomSampler(derive(seed, attempt) % 2**32)
        return None

    def _judge(self, job: Job) -> None:
        """Against the median of the finished trials at the very same tick, between their validations if need be."""
        if job in self._doomed or not job.run.has_started():
            return
        self._refuse_incomparable(job)
        trial, budget, trials = (
            self._trials[job],
            job.run.summary()["max_ticks"],
            self._study.get_trials(deepcopy=False),
        )
        curves = [
            np.array(sorted(own.intermediate_values.items())) for own in trials if own.state == TrialState.COMPLETE
        ]
        sign = -1 if self._study.direction == optuna.study.StudyDirection.MAXIMIZE else 1
        for row in (row for row in job.run.metrics() if row.get(self._metric) is not None):
            tick, value = row["tick"], row[self._metric]
            if tick not in trials[trial.number].intermediate_values:
                trial.report(value, tick)
            rivals = [
                np.interp(tick, own[:, 0], own[:, 1]) for own in curves if len(own) and own[0, 0] <= tick <= own[-1, 0]
            ]
            may_prune = self._settings.prune and _PRUNED_BETWEEN[0] <= tick / budget <= _PRUNED_BETWEEN[1]
            if may_prune and len(rivals) >= _RIVALS_TO_PRUNE and sign * value > sign * np.median(rivals):
                self._doomed[job] = tick
                return

    def _refuse_incomparable(self, job: Job) -> None:
        listed, path = Listed(job.run, job.run.summary(), {}), (job.config or {}).get("data", {}).get("path")
        is_maximised = self._study.direction == optuna.study.StudyDirection.MAXIMIZE
        if (listed.metric, listed.higher_is_better) != (self._metric, is_maximised):
            raise InputError(
                f"{job.folder.name} is judged by {listed.metric}, and the search by {self._metric}. Trials need the "
                "same main_metric and higher_is_better, as attributes of the module's class."
            )
        if "data" not in self._study.user_attrs:
            self._study.set_user_attr("data", [path, listed.summary["fingerprint"]])
        first_path, fingerprint = self._study.user_attrs["data"]
        if "data.path" not in self._swept and path != first_path and listed.summary["fingerprint"] != fingerprint:
            raise InputError(
                f"{path} holds other data than this search began with, so their trials cannot be compared."
            )

    def _request(self, overrides: list[Override]) -> JobRequest:
        return JobRequest(overrides, self._definition.config_dir, is_stored=self._definition.is_stored)

    def _refuse_another_space(self, folder: Path, ledger: Ledger) -> None:
        fixed = [key for key in map(key_of, self._space) if not may_change(key) or key in _CHANGE_THE_METRIC]
        space = sorted(text for text in self._space if key_of(text) in (*self._swept, *fixed))
        if changed := set(space) ^ set(ledger.content.get("space", space)):
            raise InputError(
                f"{folder} holds a search with other arguments, whose trials cannot be compared: "
                f"{', '.join(sorted(changed))}. Only sweep.trials may grow; for a new search, choose a new folder."
            )
        ledger.update(space=space)

    def _open_study(self, folder: Path) -> None:
        config = next(filter(None, (Job(request, folder).config for request in self.requests())), None)
        module: Any = None if config is None else locate(config["model"]["_target_"], "model")
        self._metric = getattr(module, "main_metric", "val/loss")
        direction = "maximize" if getattr(module, "higher_is_better", False) else "minimize"
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            self._storage = _storage_in(folder)
            self._study = optuna.create_study(
                storage=self._storage, study_name="koja", direction=direction, load_if_exists=True
            )
        except (SQLAlchemyError, optuna.exceptions.OptunaError, RuntimeError) as error:
            raise KojaError(f"Cannot open {folder / STUDY}: {str(error).splitlines()[0]}") from error

    def _reopen(self, number: int) -> optuna.Trial:
        study = self._storage.get_study_id_from_name("koja")
        return optuna.Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(study, number))


def _storage_in(folder: Path) -> Any:
    """Its tables are made under another name, since a kill among them would leave a study that never opens."""

    def at(file: Path) -> Any:
        return optuna.storages.RDBStorage(URL.create("sqlite", database=str(file)).render_as_string())

    if not (folder / STUDY).exists():
        for leftover in folder.glob(f".{STUDY}.partial*"):
            with suppress(OSError):
                leftover.unlink()
        at(partial := folder / f".{STUDY}.partial").engine.dispose()
        partial.rename(folder / STUDY)
    return at(folder / STUDY)


def _suggest(trial: optuna.Trial, values: Interval | list[Override]) -> Override:
    if isinstance(values, Interval):
        suggest = trial.suggest_int if isinstance(values.low, int) else trial.suggest_float
        drawn = suggest(values.override.key, values.low, values.high, log=values.is_log)
        return values.at(drawn if isinstance(drawn, int) else min(max(float(f"{drawn:.4g}"), values.low), values.high))
    if len(values) == 1:
        return values[0]
    by_text = {own.quoted_value().strip("'"): own for own in values}
    return by_text[trial.suggest_categorical(values[0].key, sorted(by_text))]
