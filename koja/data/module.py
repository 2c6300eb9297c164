"""The base of every data module: a recipe gives a schedule and `load`; the base owns ranks, workers and position."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pytorch_lightning import LightningDataModule

from koja.data.loader import TrainingLoader, TrainingSteps, ValidationSteps
from koja.data.rejects import Rejects
from koja.data.schedule import Indices, Schedule, cut
from koja.errors import check_counts, check_number


@dataclass
class DataReport:
    """What `koja inspect` prints."""

    facts: dict[str, Any] = field(default_factory=dict)
    """Counts and the like, by label. A value may be a dict of them."""
    left_out: list[Rejects] = field(default_factory=list)
    first_records: list[str] = field(default_factory=list)


class ScheduledDataModule(LightningDataModule, ABC):
    """Data whose every batch is a function of the seed and the step.

    Args:
        batch_size: Records in a step, over all devices.
        micro_batch_size: Records in one forward pass; by default the whole batch. A run can keep as many devices
            busy as it has micro-batches in a step.
        num_workers: Loader processes per rank.
    """

    provides: ClassVar[str | None] = None
    """What a batch holds, in words. A module whose `expects` differs is refused before any work."""
    loads_without_sums: ClassVar[bool] = False
    """True if threads cannot change what `load` makes. Else it runs on one, and each switch empties torch's caches."""

    def __init__(self, *, batch_size: int, micro_batch_size: int | None = None, num_workers: int = 0) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.micro_batch_size = batch_size if micro_batch_size is None else micro_batch_size
        self.num_workers = num_workers
        check_counts("data", batch_size=batch_size, micro_batch_size=self.micro_batch_size)
        check_number("data.num_workers", num_workers, whole=True, at_least=0)
        self.seed = 0
        self.budget_steps = 2**40
        self.position = 0
        """Steps finished: all the state there is."""
        self.validation_limit: int | None = None
        self.evens_out_ranks = False

    @abstractmethod
    def schedule(self, seed: int) -> Schedule:
        """The order of the training records."""

    @abstractmethod
    def load(self, indices: Indices) -> Any:
        """Make one micro-batch. The global generators are keyed, so ordinary random augmentation resumes exactly."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of the records, wherever they are stored. A resumed run refuses data with another one."""

    def spec(self) -> dict[str, Any]:
        """What the model needs to know about the data (vocabulary, labels, sizes), as plain JSON values."""
        return {}

    def validation_batches(self) -> Sequence[Indices]:
        """The held-out records, cut into batches for `load_validation`. Without any, the run does not validate."""
        return []

    def load_validation(self, indices: Indices) -> Any:
        return self.load(indices)

    def test_batches(self) -> Sequence[Indices]:
        """For `load_test`. With any, and a `test_step`, `koja evaluate` scores these instead of validation's."""
        return []

    def load_test(self, indices: Indices) -> Any:
        return self.load_validation(indices)

    def micro_batches(self, indices: Indices, step: int) -> list[Indices]:
        """Cut a step's global batch. The cut must not depend on the number of ranks."""
        return cut(indices, self.micro_batch_size)

    def workers_from_step(self) -> Mapping[int, int]:
        """The number of loader processes, under each step at which it is set."""
        return {0: self.num_workers}

    def name_records(self, indices: Indices) -> list[str]:
        """How an error should refer to these training records."""
        return [str(index) for index in indices.tolist()]

    def has_test_split(self) -> bool:
        """If so, `koja evaluate --data` need not prepare the other splits to learn whether it has seen them."""
        return False

    def pins(self) -> dict[str, Any]:
        """The versions that were read of sources that have versions. A resumed run gets them back by `repin`."""
        return {}

    def repin(self, pins: dict[str, Any]) -> None:
        """Called before any data is read."""

    def report(self) -> DataReport:
        schedule = self.schedule(self.seed)
        facts = {"validation records": sum(len(batch) for batch in self.validation_batches())}
        if schedule.steps_per_epoch is not None:
            facts = {"training records": schedule.ticks_before(schedule.steps_per_epoch), **facts}
        return DataReport(facts, first_records=self.name_records(schedule[0][:5]))

    def train_dataloader(self) -> TrainingLoader:
        steps = TrainingSteps(self, self.schedule(self.seed), self.seed, self.budget_steps, *self._place())
        steps.evens_out = self.evens_out_ranks
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return TrainingLoader(steps, self.position, self.workers_from_step(), pin_memory=on_gpu)

    def val_dataloader(self) -> ValidationSteps:
        batches = self.validation_batches()[: self.validation_limit]
        return ValidationSteps(self.load_validation, batches, self.seed, *self._place())

    def test_dataloader(self) -> ValidationSteps:
        return ValidationSteps(self.load_test, self.test_batches(), self.seed, *self._place())

    def _place(self) -> tuple[int, int]:
        return (0, 1) if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)

    def __getstate__(self) -> dict[str, Any]:
        """Workers that are spawned, not forked, get the data module without the trainer."""
        return {**self.__dict__, "trainer": None}
