"""Progress and warnings go to standard error and, once a run has a folder, to its train.log."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

from koja.system.files import open_without_links


class _Console(logging.Handler):
    label = ""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        with suppress(OSError):  # a closed terminal or pipe must not stop a run
            # sys.stderr is looked up each time, because the progress bar replaces it to stay at the bottom.
            print(f"{self.label}{prefix}{self.format(record)}\n", end="", file=sys.stderr, flush=True)


class _RunLog(logging.Handler):
    """Writes to train.log. It holds lines back until the run has a folder, because a refused config creates none."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.descriptor: int | None = None
        self.pending: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.pending.append(self.format(record) + "\n")
        self.flush()

    def flush(self) -> None:
        if self.descriptor is not None and self.pending:
            lines, self.pending = self.pending, []
            with suppress(OSError):  # on a full disk, the save that follows reports it
                os.write(self.descriptor, "".join(lines).encode(errors="backslashreplace"))


_console = _Console(logging.INFO)
_run_log = _RunLog()


def start() -> None:
    logging.getLogger().addHandler(_console)
    logging.getLogger().addHandler(_run_log)
    logging.getLogger("koja").setLevel(logging.DEBUG)


def start_job_log(label: str) -> None:
    """Begin a sweep job's log without the sweep's lines. `label` tells its output from that of other jobs."""
    _run_log.pending.clear()
    _console.label = f"[{label}] " if label else ""


def show_only_errors() -> None:
    """Show only errors. This is for ranks other than 0, which would repeat what rank 0 says."""
    _console.setLevel(logging.ERROR)
    logging.getLogger().removeHandler(_run_log)


def write_to(path: Path, *, backlog: bool = True) -> None:
    if _run_log.descriptor is None:
        _run_log.descriptor = open_without_links(path, os.O_WRONLY | os.O_APPEND)
        if not backlog:
            _run_log.pending.clear()
        _run_log.flush()
