"""Adapters that give exact resume to map-style Datasets, and to a LightningDataModule that has such Datasets."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, default_collate

from koja.data.module import DataReport, ScheduledDataModule
from koja.data.probes import check_repeats, describe, fingerprint_of
from koja.data.schedule import EpochSchedule, Indices, Schedule, ShuffledSchedule, cut
from koja.errors import InputError
from koja.seeding import reseed
from koja.system.display import expand

_FIRST_RECORDS = 3


class Split(NamedTuple):
    dataset: Any
    collate: Callable[[list[Any]], Any] = default_collate
    sampler: Any = None
    """Without a sampler, each record comes once an epoch."""
    shuffle: bool = False
    drop_last: bool = False

    def load(self, indices: Indices) -> Any:
        if (many := getattr(self.dataset, "__getitems__", None)) is not None:
            return self.collate(many(indices.tolist()))
        return self.collate([self.dataset[index] for index in indices.tolist()])


class Splits(NamedTuple):
    train: Split
    validation: Split | None
    test: Split | None


class SampledSchedule(EpochSchedule):
    """Follows the order that a torch Sampler gives when the global generators are seeded for the epoch."""

    def __init__(self, sampler: Any, batch_size: int, *, seed: int) -> None:
        super().__init__(len(sampler), batch_size)
        self.sampler, self.seed = sampler, seed

    def order(self, epoch: int) -> Indices:
        reseed(self.seed, "sampler", epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        return np.fromiter(self.sampler, np.int64)


class Adapter(ScheduledDataModule):
    def __init__(self, *, path: str | None = None, **batching: Any) -> None:
        super().__init__(**batching)
        self.path = None if path is None else expand(path)

    @abstractmethod
    def find_splits(self) -> Splits: ...

    def setup(self, stage: str) -> None:
        _ = self._held_out

    @cached_property
    def splits(self) -> Splits:
        splits = self.find_splits()
        for name, split in splits._asdict().items():
            if split and (isinstance(split.dataset, IterableDataset) or not hasattr(split.dataset, "__len__")):
                raise InputError(
                    f"The {name} data is a {type(split.dataset).__name__}. It must be a map-style Dataset, with "
                    "__len__ and __getitem__, so that a resumed run can go straight to any record."
                )
        check_repeats(splits.train.load, len(splits.train.dataset))
        if splits.train.sampler is not None:
            schedule = SampledSchedule(splits.train.sampler, self.batch_size, seed=0)
            if not np.array_equal(schedule.order(0), schedule.order(0)):
                raise InputError(
                    f"{type(splits.train.sampler).__name__} gives two orders for one seed, so it has a generator of "
                    "its own. Leave out generator=, and it will draw from the global one, which koja keys."
                )
        return splits

    def instantiate(self, value: Any) -> Any:
        """Call a `_partial_` target, with data.path as its first argument if that is set."""
        if not isinstance(value, partial | type):
            return value
        if self.path is not None and not self.path.exists():
            raise InputError(f"data.path: there is no file or folder {self.path}.")
        arguments = [] if self.path is None else [str(self.path)]
        try:
            inspect.signature(value).bind(*arguments)
        except TypeError as error:
            advice = "Set data.path" if self.path is None else "Its first argument comes from data.path"
            name = getattr(getattr(value, "func", value), "__name__", "it")
            raise InputError(f"Cannot call {name}: {error}. {advice}, and any others beside its _target_.") from None
        return value(*arguments)

    def schedule(self, seed: int) -> Schedule:
        train = self.splits.train
        schedule: EpochSchedule
        if train.sampler is None:
            schedule = ShuffledSchedule(len(train.dataset), self.batch_size, seed=seed, shuffle=train.shuffle)
        else:
            schedule = SampledSchedule(train.sampler, self.batch_size, seed=seed)
        return schedule.without_short_batch() if train.drop_last else schedule

    def load(self, indices: Indices) -> Any:
        return self.splits.train.load(indices)

    def validation_batches(self) -> Sequence[Indices]:
        return self._held_out["validation"]

    def load_validation(self, indices: Indices) -> Any:
        assert self.splits.validation is not None
        return self.splits.validation.load(indices)

    def test_batches(self) -> Sequence[Indices]:
        return self._held_out["test"]

    def load_test(self, indices: Indices) -> Any:
        assert self.splits.test is not None
        return self.splits.test.load(indices)

    @cached_property
    def _held_out(self) -> dict[str, Sequence[Indices]]:
        return {"validation": self._in_order(self.splits.validation), "test": self._in_order(self.splits.test)}

    def _in_order(self, split: Split | None) -> Sequence[Indices]:
        if split is None:
            return []
        reseed(self.seed, "held out")  # A sampler may draw a part of the dataset, and all ranks need the same part.
        records = np.arange(len(split.dataset)) if split.sampler is None else np.sort(np.fromiter(split.sampler, int))
        return cut(records, self.micro_batch_size)

    def fingerprint(self) -> str:
        return fingerprint_of(self.splits.train.dataset)

    def report(self) -> DataReport:
        report, dataset = super().report(), self.splits.train.dataset
        report.facts["test records"] = sum(map(len, self.test_batches()))
        report.first_records = [describe(dataset[index]) for index in range(min(_FIRST_RECORDS, len(dataset)))]
        return report


class FromDatasets(Adapter):
    """Trains on map-style Datasets. Random augmentation resumes exactly if it draws from the global generators.

    Args:
        train, validation, test: Each is a Dataset, or a `_partial_` target that makes one from `path`.
        drop_last: Leave out an epoch's short last batch.
    """

    def __init__(
        self,
        train: Any,
        validation: Any = None,
        test: Any = None,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        if self.path is not None and not isinstance(train, partial | type):
            raise InputError("data.path is set, but data.train would not get it. Give data.train `_partial_: true`.")
        self.datasets = train, validation, test
        self.collate, self.shuffle, self.drop_last = collate_fn or default_collate, shuffle, drop_last

    def find_splits(self) -> Splits:
        train, *others = map(self.instantiate, self.datasets)
        held_out = (None if dataset is None else Split(dataset, self.collate) for dataset in others)
        return Splits(Split(train, self.collate, shuffle=self.shuffle, drop_last=self.drop_last), *held_out)


class FromDataModule(Adapter):
    """Takes the dataset, collate_fn, sampler and drop_last of each loader. Batch sizes and workers are koja's.

    Args:
        datamodule: A LightningDataModule, or a `_partial_` target that makes one from `path`.
    """

    def __init__(self, datamodule: Any, **settings: Any) -> None:
        super().__init__(**settings)
        if self.path is not None and not isinstance(datamodule, partial | type):
            raise InputError("data.path is set, but data.datamodule would not get it. Give it `_partial_: true`.")
        self.inner = self.instantiate(datamodule)
        if self._defines("on_before_batch_transfer"):
            raise InputError(
                f"{type(self.inner).__name__}.on_before_batch_transfer would not be called. Do its work in the "
                "loader's collate_fn, or in on_after_batch_transfer."
            )
        # Forward only the hooks that it defines, since a data module's hook takes the place of the model's.
        for hook in filter(self._defines, ("transfer_batch_to_device", "on_after_batch_transfer")):
            setattr(self, hook, partial(self._call_inner, hook))

    def prepare_data(self) -> None:
        self.inner.prepare_data()

    def _call_inner(self, hook: str, *arguments: Any) -> Any:
        self.inner.trainer = self.trainer  # Such a hook often asks the trainer whether it is training.
        return getattr(self.inner, hook)(*arguments)

    def find_splits(self) -> Splits:
        self.inner.setup("fit")
        if (train := self._split("train_dataloader")) is None:
            raise InputError(f"{type(self.inner).__name__} has no train_dataloader.")
        validation = self._split("val_dataloader")
        if self._defines("test_dataloader"):
            self.inner.setup("test")
        return Splits(train, validation, self._split("test_dataloader"))

    def _defines(self, method: str) -> bool:
        """Say whether the user overrode `method`. Lightning has two package names, so this compares class names."""
        function = getattr(self.inner, method, None)
        return function is not None and not function.__qualname__.startswith("DataHooks.")

    def _split(self, method: str) -> Split | None:
        if not self._defines(method) or (loader := getattr(self.inner, method)()) is None:
            return None
        name = f"{type(self.inner).__name__}.{method}"
        if not isinstance(loader, DataLoader):
            raise InputError(f"{name} must return one DataLoader, not a {type(loader).__name__}.")
        if loader.batch_size is None:
            raise InputError(
                f"{name} makes its own batches. Give that order as a koja.Schedule, in a recipe's data module."
            )
        sampler = loader.sampler
        is_shuffle = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
        is_plain = is_shuffle or type(sampler) is SequentialSampler
        return Split(loader.dataset, loader.collate_fn, None if is_plain else sampler, is_shuffle, loader.drop_last)
