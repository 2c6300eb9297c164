"""Kill a run at any moment, resume it on any number of devices, get the same model."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from koja.data.adapters import FromDataModule, FromDatasets
    from koja.data.module import DataReport, ScheduledDataModule
    from koja.data.schedule import EpochSchedule, Schedule, ShuffledSchedule
    from koja.data.step import Step, gather
    from koja.errors import InputError
    from koja.models.optim import ScheduledAdamW
    from koja.readers.texts.dataset import TextDataset
    from koja.runs.model import load

__version__ = "0.1.0"
__all__ = [
    "DataReport",
    "EpochSchedule",
    "FromDataModule",
    "FromDatasets",
    "InputError",
    "Schedule",
    "ScheduledAdamW",
    "ScheduledDataModule",
    "ShuffledSchedule",
    "Step",
    "TextDataset",
    "gather",
    "load",
]

# Imported on first use, so that `koja --help` and inference do not pay for Lightning.
_HOMES = {
    "DataReport": "koja.data.module",
    "EpochSchedule": "koja.data.schedule",
    "FromDataModule": "koja.data.adapters",
    "FromDatasets": "koja.data.adapters",
    "InputError": "koja.errors",
    "Schedule": "koja.data.schedule",
    "ScheduledAdamW": "koja.models.optim",
    "ScheduledDataModule": "koja.data.module",
    "ShuffledSchedule": "koja.data.schedule",
    "Step": "koja.data.step",
    "TextDataset": "koja.readers.texts.dataset",
    "gather": "koja.data.step",
    "load": "koja.runs.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'koja' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
