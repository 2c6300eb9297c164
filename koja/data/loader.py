"""Loaders that turn a step's number into that step, so that workers and prefetching hold no state."""

from __future__ import annotations

import itertools
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, Dataset

from koja.data.schedule import Indices, Schedule, deal
from koja.data.step import MicroBatch, Step
from koja.keyed import reseed
from koja.processes import STOP_SIGNALS, die_with_parent

if TYPE_CHECKING:
    from koja.data.module import ScheduledDataModule


@dataclass
class TrainingSteps(Dataset[Step]):
    data: ScheduledDataModule
    schedule: Schedule
    seed: int
    steps: int
    rank: int = 0
    ranks: int = 1

    def __getitem__(self, index: int) -> Step:
        max_ticks = self.schedule.ticks_before(self.steps)
        if index >= self.steps:  # read ahead past the budget, and never trained on
            return Step(index, max_ticks, 0, max_ticks, [])
        indices = self.schedule[index]
        pieces = self.data.micro_batches(indices, index)
        share = []
        for slot in deal(len(pieces), self.rank, self.ranks):
            reseed(self.seed, "load", index, slot)
            with one_thread():
                share.append(MicroBatch(slot, len(pieces[slot]), self.data.load(pieces[slot])))
        return Step(index, self.schedule.ticks_before(index), len(indices), max_ticks, share)


class ValidationSteps:
    """A rank's validation batches, each as a step of its own. No batch is repeated to even out the ranks."""

    def __init__(self, data: ScheduledDataModule, batches: Sequence[Indices], seed: int, rank: int, ranks: int) -> None:
        self.data = data
        self.batches = batches
        self.seed = seed
        self.slots = deal(len(batches), rank, ranks)

    def __len__(self) -> int:
        return max(1, len(self.slots))

    def __iter__(self) -> Iterator[Step]:
        if not self.slots:  # Lightning would skip this rank's validation hooks, and the others would wait for it
            yield Step(0, 0, 0, 1, [])
        for slot in self.slots:
            reseed(self.seed, "load validation", slot)
            indices = self.batches[slot]
            yield Step(slot, 0, len(indices), 1, [MicroBatch(slot, len(indices), self.data.load_validation(indices))])


class TrainingLoader(Iterable[Step]):
    """Steps from `start` on. It has no length, since Lightning would measure one against its restored counter."""

    def __init__(
        self, steps: TrainingSteps, start: int, workers: int | Mapping[int, int], pin_memory: bool = False
    ) -> None:
        self.steps = steps
        self.start = start
        self.workers = workers
        self.pin_memory = pin_memory

    def __iter__(self) -> Iterator[Step]:
        table = self.workers if isinstance(self.workers, Mapping) else {0: self.workers}
        counts = {self.start: table[max(step for step in table if step <= self.start)]}
        for step, workers in sorted(table.items()):
            if step > self.start and workers != counts[max(counts)]:
                counts[step] = workers
        spans = [*itertools.starmap(range, itertools.pairwise(counts)), itertools.count(max(counts))]
        later = map(self._load, spans[1:], [*counts.values()][1:])  # each starts its workers when its turn comes
        return itertools.chain(self._load(spans[0], counts[self.start]), itertools.chain.from_iterable(later))

    def _load(self, numbers: Iterable[int], workers: int) -> Iterator[Step]:
        loader = DataLoader(
            self.steps,
            batch_size=None,
            sampler=numbers,
            collate_fn=_unchanged,
            num_workers=workers,
            worker_init_fn=_start_worker,
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # or starting it would draw from the global generator
        )
        # Workers inherit the mask, so a signal to the whole process group cannot kill them before the save.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def one_thread() -> Iterator[None]:
    """Workers have one thread, and threads change float sums, so loading without workers must have one too."""
    if (threads := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _unchanged(step: Any) -> Any:
    return step


def _start_worker(_: int) -> None:
    die_with_parent()
