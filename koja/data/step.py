"""A `Step` is what a loader delivers: one rank's share of one global batch."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from torch.utils.data._utils.pin_memory import pin_memory

from koja.distributed.collectives import gather
from koja.errors import InputError

__all__ = ["MicroBatch", "Step", "gather"]


class MicroBatch(NamedTuple):
    slot: int
    """The micro-batch's place in the global batch. Random draws are keyed by this, never by the rank."""
    records: int
    """The number of records, or zero for a repeat that only keeps this rank in step with the others."""
    batch: Any


class Step:
    """The `batch` that Lightning's hooks and a manually optimised `training_step` receive under koja.

    One Lightning batch is one optimiser step on any number of devices, so Lightning's own counters never depend
    on the device count. Ticks here count from the start of the stage, as budgets do.
    """

    def __init__(self, index: int, tick: int, records: int, max_ticks: int, share: list[MicroBatch]) -> None:
        self.index = index
        self.tick = tick
        """The number of records that were consumed before this step."""
        self.records = records
        """The size of the global batch."""
        self.max_ticks = max_ticks
        self.share = share
        """This rank's micro-batches; there may be none."""
        self.waited_seconds = 0.0
        """How long training waited for the loader to deliver this step."""
        self.runner: Callable[[Step], Iterator[Any]] | None = None

    @property
    def progress(self) -> float:
        """The share of the budget spent at the middle of this step."""
        return min(1.0, (self.tick + self.records / 2) / self.max_ticks)

    def micro_batches(self) -> Iterator[Any]:
        """Yield this rank's micro-batches, on the device and with the global generators seeded for each.

        Call `manual_backward` inside the loop. When it ends, every rank holds the global batch's gradient.
        """
        if self.runner is None:
            raise InputError("Step.micro_batches() can be used only in a training_step that koja runs.")
        return self.runner(self)

    def pin_memory(self) -> "Step":
        self.share = [micro._replace(batch=pin_memory(micro.batch)) for micro in self.share]
        return self

    def __getitem__(self, key: Any) -> NoReturn:
        raise InputError(
            "Hooks and a manually optimised training_step receive a koja.Step, not a batch. "
            "In training_step, loop with `for batch in step.micro_batches():` and step the optimiser after the loop."
        )
