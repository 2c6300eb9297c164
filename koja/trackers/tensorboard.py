"""Log to TensorBoard. Each start writes all events anew, which is simpler than finding where a kill cut them off."""

from typing import Any

from torch.utils.tensorboard import SummaryWriter

from koja.errors import InputError
from koja.runs.folder import Run


class Tracker:
    last_tick = -1

    def __init__(self, run: Run, id: str, config: dict[str, Any]) -> None:
        if (folder := run.path / "tensorboard").is_symlink():
            raise InputError(f"{folder} is a link.")
        for file in folder.glob("events.out.tfevents.*"):
            file.unlink()
        self._writer = SummaryWriter(str(folder), purge_step=0, flush_secs=10)  # an open viewer drops the old events

    def log(self, tick: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, tick)

    def close(self, status: str) -> None:
        self._writer.close()
