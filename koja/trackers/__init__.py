"""Copies of `metrics.jsonl` for TensorBoard, Weights & Biases and MLflow, on the tick axis.

The file is the truth. On every start a tracker says how far its copy goes, and is given the rows after that, so a kill
neither loses nor repeats one.
"""

import logging
import shlex
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

from koja.errors import InputError
from koja.runs.folder import Run

log = logging.getLogger(__name__)
REQUIREMENTS = {"tensorboard": "tensorboard>=2.19", "wandb": "wandb>=0.21", "mlflow": "mlflow-skinny>=3"}
"""The extras of pyproject.toml."""
SERVICES = tuple(REQUIREMENTS)


class Tracker(Protocol):
    last_tick: int

    def log(self, tick: int, values: dict[str, float]) -> None: ...
    def close(self, status: str) -> None: ...


def check_installed(settings: dict[str, Any]) -> None:
    if missing := [service for service in SERVICES if settings.get(service) and not _is_installed(service)]:
        # Never `koja-train[extra]`: pip would look that name up in an index, where it is not ours.
        requirements = shlex.join(REQUIREMENTS[service] for service in missing)
        raise InputError(
            f"A logger needs an extra ({', '.join(missing)}). Install it with:\n  {_installer()} {requirements}"
        )


def _is_installed(module: str) -> bool:
    """A mere folder of that name, such as the `wandb/` of some logs, has a spec but no origin."""
    spec = find_spec(module)
    return spec is not None and spec.origin is not None


def _installer() -> str:
    """For this very environment, active or not. One that uv made has no pip."""
    python = shlex.quote(sys.executable)
    if _is_installed("pip"):
        return f"{python} -m pip install"
    if shutil.which("uv"):
        return f"uv pip install --python {python}"
    return f"{python} -m ensurepip && {python} -m pip install"


class Trackers:
    """One that fails is dropped with a warning, and catches up at the next start."""

    def __init__(self, run: Run, config: dict[str, Any]) -> None:
        self._open: dict[str, Tracker] = {}
        if not (services := [service for service in SERVICES if config["logger"].get(service)]):
            return
        run.update_summary(id=(id := str(run.summary().get("id") or uuid.uuid4().hex)))
        for service in services:
            with self._forgiving(service):
                self._open[service] = import_module(f"{__name__}.{service}").Tracker(run, id, config)
        for row in run.metrics():
            self.log(row)

    def log(self, row: dict[str, Any]) -> None:
        for service, tracker in [*self._open.items()]:
            if row["tick"] > tracker.last_tick:
                with self._forgiving(service):
                    tracker.log(
                        row["tick"], {key: own for key, own in row.items() if key != "tick" and own is not None}
                    )

    def close(self, status: str) -> None:
        for service, tracker in [*self._open.items()]:
            with self._forgiving(service):
                tracker.close(status)

    @contextmanager
    def _forgiving(self, service: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each service has errors of its own, and a network
            self._open.pop(service, None)
            log.warning("Logging to %s has stopped, and training goes on: %s: %s", service, type(error).__name__, error)
