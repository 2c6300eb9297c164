"""One job of a sweep: its config, its folder, and its life in a process of its own."""

import copy
import json
import logging
import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from koja.config.compose import Config, Request, first_stage
from koja.config.overrides import Override
from koja.config.plan import make_plan
from koja.config.schema import comparable, may_change
from koja.data.cache import digest
from koja.errors import InputError, KojaError
from koja.launch.train import train
from koja.reports.pages import refresh_run_report
from koja.runs.folder import SHARED_STAGE1, Run
from koja.runs.targets import check_trust
from koja.system import logs
from koja.system.processes import die_with_parent

log = logging.getLogger(__name__)
_composed: dict[str, Config] = {}


@dataclass(frozen=True)
class JobRequest(Request):
    only_stage1: bool = False
    is_stored: bool = False

    def compose(self) -> Config:
        config = super().compose()
        if self.is_stored:
            check_trust(config, Path("The sweep"))
        if not self.only_stage1:
            return config
        return {key: value for key, value in (config | first_stage(config)).items() if key not in ("stage1", "run")}

    def compose_groups(self) -> Config:
        """Hydra takes a fifth of a second, and most jobs differ only in their values."""
        if (key := repr((self._choices(), self.config_dir))) not in _composed:
            _composed[key] = super().compose_groups()
        return copy.deepcopy(_composed[key])

    def plus(self, **values: Any) -> "JobRequest":
        return replace(self, overrides=[*self.overrides, *(Override(*item) for item in values.items())])


@dataclass(eq=False)
class Job:
    request: JobRequest
    """Without its `run_dir`."""
    folder: Path
    needs: "Job | None" = None

    @property
    def run(self) -> Run:
        return Run(self.folder)

    @cached_property
    def config(self) -> Config | None:
        """None if it cannot be composed, which its own process will put on record."""
        with suppress(InputError):
            return self.request.compose()
        return None

    def is_finished(self) -> bool:
        with suppress(InputError):
            return self.run.exists() and make_plan(self.request.plus(run_dir=str(self.folder))).is_finished
        return False

    def sharing_stage1(self, shared: dict[Path, "Job"], swept: list[str]) -> "Job":
        """This job, after another that trains its stage 1 for all that have the same."""
        if self.config is None or not self.config.get("stage1") or self.config["stage1"].get("run") is not None:
            return self
        first = replace(self.request, only_stage1=True)
        sources = [key.removeprefix("stage1.") for key in swept if "data." in key or key == "experiment"]
        name = identity(first.compose(), ["max_ticks", "max_epochs", *sources])[:8]
        folder = self.folder.parent / SHARED_STAGE1 / name
        needed = shared.setdefault(folder, Job(first, folder))
        return Job(self.request.plus(**{"stage1.run": str(folder)}), self.folder, needed)

    def record_failure(self, reason: str) -> None:
        """A run that has started keeps its own record, unless it was killed before it could write one."""
        run = self.run
        with suppress(KojaError):
            run.lock()
            if not run.has_started():
                refusal = {"was_refused": True, "status": "failed", "reason": reason, "ticks": 0, "metrics": {}}
                if run.exists() or not any(own.name != ".lock" for own in run.path.iterdir()):
                    run.update_summary(**refusal)
                    run.write_config(self.config or _typed(self.request))
                    refresh_run_report(run)
            elif run.summary()["status"] == "running":
                run.update_summary(status="failed", reason=reason)
                refresh_run_report(run)
        run.unlock()


def identity(config: Config, also: list[str]) -> str:
    """The same for two configs of one job: they differ only in keys that a resume may change, `also` aside."""
    prefixes = tuple(f"{group}{key}." for key in also for group in ("", "choices."))
    values = comparable(config).items()
    kept = {
        key: own for key, own in values if f"{key}.".startswith(prefixes) or not (may_change(key) or key == "threads")
    }
    return digest(json.dumps(kept, sort_keys=True))


def run_job(job: Job, cores: int | None, env: dict[str, str], *, is_alone: bool) -> None:
    """The whole of a job's process."""
    die_with_parent()
    os.environ.update(env)
    sys.stdout.flush()
    os.dup2(2, 1)  # standard output is for the ranking
    logs.start()
    logs.start_afresh(label="" if is_alone else job.folder.name)
    logging.getLogger("koja").addHandler(last := _LastError())
    request = job.request.plus(run_dir=str(job.folder), **{} if is_alone else {"trainer.enable_progress_bar": False})
    try:
        code = train(request, cores)
    except KojaError as error:
        log.error("Error: %s", error)
        code = error.exit_code
    if code in (1, 2):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        job.record_failure(last.reason)
    sys.exit(code)


class _LastError(logging.Handler):
    reason = "It failed."

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            self.reason = record.getMessage().removeprefix("Error: ")


def _typed(request: Request) -> Config:
    choices = request._choices()
    values = {own.key: own.value for own in request.overrides if own not in choices and "${" not in str(own.value)}
    return values | {f"choices.{own.key}": own.value for own in choices}
