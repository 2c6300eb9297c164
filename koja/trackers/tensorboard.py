from typing import Any

from torch.utils.tensorboard import SummaryWriter

from koja.errors import InputError
from koja.runs.folder import Run


class Tracker:
    """Writes its events anew on each start, which is simpler than to find where a kill cut them."""

    last_tick = -1

    def __init__(self, run: Run, id: str, config: dict[str, Any]) -> None:
        if (folder := run.path / "tensorboard").is_symlink():
            raise InputError(f"{folder} is a link.")
        for file in folder.glob("events.out.tfevents.*"):
            file.unlink()
        self._writer = SummaryWriter(str(folder), purge_step=0, flush_secs=10)  # the purge is for a running viewer

    def log(self, tick: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, tick)

    def close(self, status: str) -> None:
        self._writer.close()
