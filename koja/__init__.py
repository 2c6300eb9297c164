"""Kill a run at any moment, resume it on any number of devices, get the same model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from koja.contract import Field as Field
    from koja.contract import OnnxGraph as OnnxGraph
    from koja.contract import RunContext as RunContext
    from koja.contract import Service as Service
    from koja.data.adapters import FromDataModule as FromDataModule
    from koja.data.adapters import FromDatasets as FromDatasets
    from koja.data.module import DataReport as DataReport
    from koja.data.module import ScheduledDataModule as ScheduledDataModule
    from koja.data.schedule import EpochSchedule as EpochSchedule
    from koja.data.schedule import Schedule as Schedule
    from koja.data.schedule import ShuffledSchedule as ShuffledSchedule
    from koja.data.step import Step as Step
    from koja.data.step import gather as gather
    from koja.distributed.blocks import shard_block as shard_block
    from koja.errors import InputError as InputError
    from koja.models.optim import ScheduledAdamW as ScheduledAdamW
    from koja.readers.texts.dataset import TextDataset as TextDataset
    from koja.runs.loading import load as load
    from koja.shards.module import FromShards as FromShards

__version__ = "0.2.0"

# A name is imported when it is first used, so that `koja --help` and inference need not wait for Lightning.
_NAMES_BY_MODULE = {
    "koja.contract": ["Field", "OnnxGraph", "RunContext", "Service"],
    "koja.data.adapters": ["FromDataModule", "FromDatasets"],
    "koja.data.module": ["DataReport", "ScheduledDataModule"],
    "koja.data.schedule": ["EpochSchedule", "Schedule", "ShuffledSchedule"],
    "koja.data.step": ["Step", "gather"],
    "koja.distributed.blocks": ["shard_block"],
    "koja.errors": ["InputError"],
    "koja.models.optim": ["ScheduledAdamW"],
    "koja.readers.texts.dataset": ["TextDataset"],
    "koja.runs.loading": ["load"],
    "koja.shards.module": ["FromShards"],
}
__all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'koja' has no attribute {name!r}")
