"""Submits a sweep's jobs to Slurm, through submitit, and follows each until it ends."""

import logging
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import submitit

from koja.data.cache import digest
from koja.errors import InputError, KojaError, check_number
from koja.runs.places import lasting_folder
from koja.sweeps.jobs import Job
from koja.sweeps.slurm_queue import FORGOTTEN, LOST, Entry, SlurmQueue
from koja.sweeps.task import Task
from koja.system.files import write_text
from koja.system.signals import TIME_LIMIT_EXIT_CODE

log = logging.getLogger(__name__)
_DEFAULTS = {"time": 240, "signal_delay_s": 120, "cpus_per_task": 2, "stderr_to_stdout": True}
_MAX_TIMEOUTS = 100
_MOST_VAIN_STARTS = 3
"""A job is given up once so many starts in a row have got no further than an earlier one."""
_REFUSAL_SECONDS = 120
_FILE_DELAY_SECONDS = 90
"""A network filesystem may take this long to show what another machine has written."""
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")


class ClusterJob:
    def __init__(self, cluster: "Cluster", job: Job) -> None:
        self._cluster, self._job, self._is_stopping = cluster, job, False
        self._submitted = cluster.find(job)
        self._is_outdated = self._submitted is not None and cluster.has_other_arguments(job)
        """Whether an earlier start of the sweep submitted it, with other arguments. It is then submitted again."""
        if self._is_outdated and not job.run.has_started():
            self._submitted.cancel(check=False)
        self._news, self._active_at = "", time.monotonic()
        self._furthest, self._vain_starts = self._summary().get("ticks", 0), 0
        self.exit_code()

    def exit_code(self) -> int | None:
        job, submitted = self._job, self._submitted
        entry = Entry(FORGOTTEN) if submitted is None else self._cluster.entry_of(job, submitted)
        code = None if submitted is None else self._cluster.exit_code_of(job)
        self._tell(entry)
        job.glance()
        # The lock may also be held by a job of an earlier start of the sweep.
        if job.run.is_locked() or not (entry.has_ended or code == 0 or self._is_stopping):
            self._active_at = time.monotonic()
            return None
        job.refresh()
        if job.is_finished():
            return 0
        if self._is_stopping:
            return 128 + signal.SIGTERM
        if self._is_outdated:
            submitted, self._is_outdated = None, False
        lacks_files = submitted is not None and (code == 0 or (code is None and entry.state == "COMPLETED"))
        if lacks_files and time.monotonic() - self._active_at < _FILE_DELAY_SECONDS:
            return None
        if submitted is not None and (code := self._judge(entry, code)) is not None:
            return code
        self._submitted = self._cluster.submit(job)
        return None

    def stop(self) -> None:
        self._is_stopping = True
        if self._submitted is not None:
            self._submitted.cancel(check=False)

    def _judge(self, entry: Entry, code: int | None) -> int | None:
        """Return the exit code of a job that has ended before its run finished, or None to submit it again."""
        summary, output = self._summary(), f"See {self._submitted.paths.stdout}."
        if code == TIME_LIMIT_EXIT_CODE:
            if str(summary.get("reason")).startswith("Stopped by trainer.max_time"):
                return code
            return self._try_again("stalled", output)
        if code is None and entry.state in LOST:
            cause = "left Slurm's queue" if entry.state == FORGOTTEN else f"ended as {entry.state}"
            return self._try_again(cause, output, counts=entry.state != "PREEMPTED")
        status = summary.get("status")
        if code is None and (status == "interrupted" or (entry.state == "CANCELLED" and status in ("running", None))):
            log.warning("%s ended as %s%s", self._name, entry.state, f". {output}" if summary else " before it began.")
            return TIME_LIMIT_EXIT_CODE
        if code is None:
            return self._fail(f"ended as {entry.state}{'' if summary else ' before its run began'}. {output}")
        log.error("%s has failed. %s", self._name, output)
        return 1

    def _try_again(self, cause: str, output: str, *, counts: bool = True) -> int | None:
        ticks = self._summary().get("ticks", 0)
        self._vain_starts = 0 if ticks > self._furthest else self._vain_starts + counts
        self._furthest = max(ticks, self._furthest)
        if self._vain_starts >= _MOST_VAIN_STARTS:
            return self._fail(f"{cause}, and its last {_MOST_VAIN_STARTS} starts made no progress. {output}")
        log.warning("%s %s, and is submitted again. %s", self._name, cause, output)
        return None

    def _fail(self, what_happened: str) -> int:
        log.error("%s %s", self._name, what_happened)
        self._job.record_failure(f"It {what_happened}")
        self._job.refresh()
        return 1

    def _tell(self, entry: Entry) -> None:
        """Say once why a job stands still, if that is not the usual wait for its turn."""
        news = ""
        if entry.is_held:
            news = f"is held ({entry.reason}). The sweep waits for: scontrol release {self._submitted.job_id}"
        elif entry.state in ("SUSPENDED", "STOPPED"):
            news = "is suspended. The sweep waits for it."
        elif entry.state == "PENDING" and entry.reason.startswith(("Partition", "Bad", "Invalid", "DependencyNever")):
            news = f"cannot start ({entry.reason}). The sweep waits for it."
        if news and news != self._news:
            log.warning("%s %s", self._name, news)
        self._news = news

    @property
    def _name(self) -> str:
        return f"{self._job.folder.name} (job {self._submitted.job_id})"

    def _summary(self) -> dict[str, Any]:
        with suppress(InputError):  # The job itself reports a summary that it cannot read.
            return self._job.run.summary() if self._job.run.has_started() else {}
        return {}


class Cluster:
    """Submits jobs. `options` are those of submitit's SlurmExecutor, such as `partition` and `time` in minutes."""

    poll_seconds = 1.0

    def __init__(self, folder: Path, slots: int, options: dict[str, Any], *, is_slurm: bool) -> None:
        self.slots, self._logs = slots, lasting_folder(folder) / ".submitit"
        self._queue: SlurmQueue | None = None
        self._submitted: dict[Job, Any] = {}
        self._refused_at = -math.inf
        options = _DEFAULTS | options
        check_number("sweep.slurm.time, in minutes,", options["time"], whole=True, at_least=1)
        if isinstance(options.get("setup"), str):
            options["setup"] = [options["setup"]]
        try:
            if is_slurm:
                flags = dict(options.get("additional_parameters") or {})
                if not flags.keys() & {"no_requeue", "no-requeue"}:
                    flags["requeue"] = True  # Some clusters requeue only the jobs that ask for it.
                self._executor = submitit.SlurmExecutor(self._logs, max_num_timeout=_MAX_TIMEOUTS)
                self._executor.update_parameters(**options | {"additional_parameters": flags})
                self._queue = SlurmQueue(flags.get("clusters"))
            else:
                self._executor = submitit.LocalExecutor(self._logs, max_num_timeout=_MAX_TIMEOUTS)
                self._executor.update_parameters(timeout_min=options["time"], signal_delay_s=options["signal_delay_s"])
        except (RuntimeError, ValueError, TypeError) as error:
            raise InputError(f"sweep.launcher and sweep.slurm: {error}") from error
        if self._queue is not None:
            self._queue.ask()
            if self._queue.failure is not None:  # Jobs of an earlier start would be submitted twice.
                raise KojaError(f"The sweep follows its jobs with squeue, which has failed: {self._queue.failure}")

    def start(self, job: Job, slot: int) -> ClusterJob:
        return ClusterJob(self, job)

    def submit(self, job: Job) -> Any:
        """Submit a job, or return None if it must wait, as it must at a limit on a user's queued jobs."""
        self._submitted.pop(job, None)
        if time.monotonic() - self._refused_at < _REFUSAL_SECONDS:
            return None
        self._file(job, "exit").unlink(missing_ok=True)
        try:
            with _outside_any_job():
                submitted = self._executor.submit(Task(job, self._file(job, "exit").absolute()))
        except RuntimeError as error:
            if all(self.entry_of(*other).has_ended for other in self._submitted.items()):
                raise KojaError(f"Slurm refuses the job: {error}") from error
            log.warning("Slurm refuses another job for now: %s", error)
            self._refused_at = time.monotonic()
            return None
        write_text(self._file(job, "arguments"), digest(repr(job.config)))
        write_text(self._file(job, "id"), submitted.job_id)
        if self._queue is not None:
            self._queue.add(submitted.job_id)
        self._submitted[job] = submitted
        return submitted

    def entry_of(self, job: Job, submitted: Any) -> Entry:
        if self._queue is None:  # How a local job has ended is told by its exit file alone.
            return Entry("RUNNING" if submitted.state in ("RUNNING", "UNKNOWN") else "FAILED")
        entry = self._queue.entry(submitted.job_id)
        is_ending = not entry.has_ended and self._file(job, "exit").exists()
        return self._queue.entry(submitted.job_id, hurry=is_ending)

    def exit_code_of(self, job: Job) -> int | None:
        """Return the code that the job's last start has left, if it came to an end of its own."""
        with suppress(OSError, ValueError):
            return int(self._file(job, "exit").read_text())
        return None

    def find(self, job: Job) -> Any:
        """Return the submitted job, if an earlier start of the sweep left it in Slurm's queue."""
        file = self._file(job, "id")
        if self._queue is None or not file.is_file() or not (id := file.read_text()).isdecimal():
            return None
        entry = self._queue.entry(id)
        script = Path(entry.script)  # In a folder that was copied, the number may be that of another job.
        if entry.has_ended or (script.is_absolute() and script.parent.resolve() != self._logs.resolve()):
            return None
        self._submitted[job] = submitit.SlurmJob(self._logs, id)
        return self._submitted[job]

    def has_other_arguments(self, job: Job) -> bool:
        file = self._file(job, "arguments")
        return file.is_file() and file.read_text() != digest(repr(job.config))

    def _file(self, job: Job, kind: str) -> Path:
        return self._logs / f"{job.folder.name}.{kind}"


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide the job that the sweep itself may run in. New jobs would inherit its number of tasks, and fail on that."""
    names = [name for name in os.environ if name.startswith("SLURM_") and name not in _CLUSTER_VARIABLES]
    hidden = {name: os.environ.pop(name) for name in names} if "SLURM_JOB_ID" in names else {}
    try:
        yield
    finally:
        os.environ.update(hidden)
