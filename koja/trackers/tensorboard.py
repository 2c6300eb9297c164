"""Log to TensorBoard. Each start writes all events anew, which is simpler than finding where a kill cut them off."""

from functools import cached_property
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from koja.errors import InputError
from koja.runs.folder import Run


def open_experiment(run_dir: Path) -> SummaryWriter:
    """Open the writer behind `self.logger.experiment`. It has a folder of its own, whose events no start deletes."""
    folder = _refuse_link(_refuse_link(run_dir / "tensorboard") / "experiment")
    return SummaryWriter(str(folder), flush_secs=10)


def _refuse_link(folder: Path) -> Path:
    if folder.is_symlink():
        raise InputError(f"{folder} is a link.")
    return folder


class Tracker:
    last_tick = -1

    def __init__(self, run: Run, id: str, config: dict[str, Any]) -> None:
        self._run_dir, folder = run.path, _refuse_link(run.path / "tensorboard")
        for file in folder.glob("events.out.tfevents.*"):
            file.unlink()
        self._writer = SummaryWriter(str(folder), purge_step=0, flush_secs=10)  # an open viewer drops the old events

    @cached_property
    def experiment(self) -> SummaryWriter:
        return open_experiment(self._run_dir)

    def log(self, tick: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, tick)

    def close(self, status: str) -> None:
        self._writer.close()
        if "experiment" in vars(self):
            self.experiment.close()
