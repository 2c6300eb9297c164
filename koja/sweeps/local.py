"""Starts jobs as children of the sweep's process, each with its share of this machine."""

import multiprocessing
import os
import signal
import sys
from importlib import import_module
from typing import Any, NamedTuple

from koja.sweeps.jobs import Job, run_job
from koja.system.processes import STOP_SIGNALS


class LocalJob(NamedTuple):
    process: Any

    def exit_code(self) -> int | None:
        return self.process.exitcode

    def stop(self) -> None:
        """Send SIGTERM, whatever the sweep got. The job has had any Ctrl-C already, and a second would cut its save."""
        self.process.terminate()


class Local:
    """Runs `slots` jobs at a time. Each gets `cores` cores, or a run's usual threads if that is None."""

    poll_seconds = 0.02

    def __init__(self, slots: int, cores: int | None) -> None:
        self.slots, self._cores = slots, cores

    def start(self, job: Job, slot: int) -> LocalJob:
        # A fork need not import Lightning again. It is safe because this process computes nothing, on any device.
        import_module("koja.launch.supervisor")
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        arguments = job, self._cores, self._environment(job, slot)
        process = context.Process(target=run_job, args=arguments, kwargs={"is_alone": self.slots == 1})
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # The job unblocks them once it has its handlers.
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return LocalJob(process)

    def _environment(self, job: Job, slot: int) -> dict[str, str]:
        if self.slots == 1 or job.config is None or job.config["trainer"]["accelerator"] == "cpu":
            return {}
        import torch

        count = torch.cuda.device_count()  # This asks NVML, which leaves CUDA untouched for the forks.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
        return {"CUDA_VISIBLE_DEVICES": ",".join(share_of(visible, slot, self.slots))} if count else {}


def share_of(devices: list[str], slot: int, slots: int) -> list[str]:
    """Give each slot an equal share, so that a job's result does not depend on its slot. Too few devices are shared."""
    size = len(devices) // slots
    return devices[slot * size : (slot + 1) * size] if size else [devices[slot % len(devices)]]
