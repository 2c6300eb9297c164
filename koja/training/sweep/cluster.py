"""Jobs on Slurm, through submitit. A preempted one saves and is requeued, and its run folder does the rest."""

import multiprocessing
import os
import signal
from pathlib import Path
from typing import Any

import submitit

from koja.errors import InputError, KojaError
from koja.files import write_text
from koja.runs.listing import current_summary
from koja.training.signals import TIME_LIMIT_EXIT_CODE
from koja.training.sweep.jobs import Job, run_job

_DEFAULTS = {"time": 240, "signal_delay_s": 120, "cpus_per_task": 2, "stderr_to_stdout": True}
_MAX_TIMEOUTS = 100
_LOST = ("PREEMPTED", "NODE_FAIL", "TIMEOUT")
"""States in which Slurm has ended a job and will not requeue it."""


class Task:
    """What submitit runs. The job is a child, so that submitit keeps this process's signals and koja the child's."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def __call__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._child = context.Process(target=_enter, args=(self.job,))
        self._child.start()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._child.terminate())
        self._child.join()
        if (code := self._child.exitcode or 0) > 128:
            os._exit(code)  # a result would tell the sweep that the job is over, while Slurm may be requeueing it
        if code < 0:
            self.job.record_failure(f"Killed by {signal.Signals(-code).name}.")

    def checkpoint(self) -> Any:
        """submitit calls this on the warning of a preemption or a time limit, and then requeues."""
        if hasattr(self, "_child"):
            self._child.terminate()
            self._child.join()
        return submitit.helpers.DelayedSubmission(Task(self.job))


def _enter(job: Job) -> None:
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's warning goes to every process of the step
    run_job(job, None, {}, is_alone=True)


class ClusterJob:
    def __init__(self, cluster: "Cluster", job: Job) -> None:
        self._cluster, self._job, self._is_stopping = cluster, job, False
        self._submitted = cluster.find(job)
        if self._submitted is None and not job.run.is_locked():  # else it outlived an earlier start of the sweep
            self._submitted = cluster.submit(job)

    def exit_code(self) -> int | None:
        if (self._submitted is not None and not self._submitted.done()) or self._job.run.is_locked():
            return None
        status = current_summary(self._job.run)["status"] if self._job.run.exists() else None
        if status in ("finished", "failed"):
            return int(status == "failed")
        if self._is_stopping:
            return 128 + signal.SIGTERM
        if self._submitted is None or self._submitted.state in _LOST:
            self._submitted = self._cluster.submit(self._job)
            return None
        if status is None:
            self._job.record_failure(f"It ended before its run began. See {self._submitted.paths.stdout}.")
        return 1 if status is None else TIME_LIMIT_EXIT_CODE

    def stop(self) -> None:
        self._is_stopping = True
        if self._submitted is not None:
            self._submitted.cancel(check=False)


class Cluster:
    """`options` are those of submitit's SlurmExecutor, such as `partition`, `time` in minutes and `gpus_per_node`."""

    def __init__(self, folder: Path, slots: int, options: dict[str, Any], *, is_slurm: bool) -> None:
        self.slots, self._logs, self._is_slurm = slots, folder / ".submitit", is_slurm
        options = _DEFAULTS | options
        try:
            if is_slurm:
                self._executor = submitit.SlurmExecutor(self._logs, max_num_timeout=_MAX_TIMEOUTS)
                self._executor.update_parameters(**options)
            else:
                self._executor = submitit.LocalExecutor(self._logs, max_num_timeout=_MAX_TIMEOUTS)
                self._executor.update_parameters(timeout_min=options["time"], signal_delay_s=options["signal_delay_s"])
        except (RuntimeError, ValueError) as error:
            raise InputError(f"sweep.launcher and sweep.slurm: {error}") from error

    def start(self, job: Job, slot: int) -> ClusterJob:
        return ClusterJob(self, job)

    def submit(self, job: Job) -> Any:
        try:
            submitted = self._executor.submit(Task(job))
        except RuntimeError as error:
            raise KojaError(f"Slurm refuses the job: {error}") from error
        write_text(self._logs / f"{job.folder.name}.id", submitted.job_id)
        return submitted

    def find(self, job: Job) -> Any:
        """The job, if an earlier start of the sweep left it in Slurm's queue."""
        file = self._logs / f"{job.folder.name}.id"
        if not self._is_slurm or not file.is_file() or not (id := file.read_text()).isdecimal():
            return None
        found = submitit.SlurmJob(self._logs, id)
        return (
            found if found.get_info("force").get("State") in ("PENDING", "RUNNING", "REQUEUED", "SUSPENDED") else None
        )
