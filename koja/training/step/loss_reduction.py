"""A step's losses over all ranks: their weighted mean, and the refusal of one that is not finite."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from koja.distributed.collectives import gather_tensors
from koja.errors import InputError, NonFiniteError
from koja.system.devices import is_free_to_read, send


class Loss(NamedTuple):
    slot: int
    weight: float
    value: float | None
    """None while it is on a GPU."""


class _Unchecked(NamedTuple):
    step: int
    slots: list[int]
    values: Tensor
    arrival: Any


class Losses:
    """On a GPU a loss is checked one step late, when it has long been computed, or else by `check`.

    Args:
        locate: Given a step and a slot, the words for its tick and records, for an error.
    """

    def __init__(self, locate: Callable[[int, int], str], device: torch.device) -> None:
        self.locate = locate
        self.device = device
        self.mean = torch.zeros(())
        """Of the latest pass."""
        self._reads_at_once = is_free_to_read(device) or device.type == "mps"  # which has no float64 for the mean
        self._own: list[tuple[int, float, Tensor]] = []
        self._unchecked: deque[_Unchecked] = deque()

    def add(self, slot: int, weight: float, loss: Tensor) -> None:
        self._own.append((slot, weight, loss.detach()))

    def note(self) -> list[Loss]:
        return [Loss(slot, weight, float(loss) if self._reads_at_once else None) for slot, weight, loss in self._own]

    def settle(self, step: int, notes: Sequence[list[Loss]]) -> float:
        """Given every rank's note, ends the pass and returns the global batch's weight."""
        losses, own, self._own = [loss for note in notes for loss in note], self._own, []
        weights: dict[int, float] = {}
        for slot, weight, _ in losses:
            if weights.setdefault(slot, weight) != weight:
                raise InputError("The losses of one micro-batch have different weights. Give each a loop of its own.")
        total = math.fsum(weights.values())
        if self._reads_at_once or not losses:
            values = [loss.value or 0.0 for loss in losses]
            self._refuse_non_finite(step, [loss.slot for loss in losses], values)
            mean = math.fsum(value * loss.weight for value, loss in zip(values, losses, strict=True)) / (total or 1)
            self.mean = torch.tensor(mean, dtype=torch.float64)
        else:
            self._settle_on_device(step, notes, [loss.reshape(()).double() for _, _, loss in own], total)
        return total

    def check(self, before_step: float = math.inf) -> None:
        while self._unchecked and self._unchecked[0].step < before_step:
            step, slots, values, arrival = self._unchecked.popleft()
            arrival.synchronize()
            self._refuse_non_finite(step, slots, values.tolist())

    def _settle_on_device(self, step: int, notes: Sequence[list[Loss]], own: list[Tensor], total: float) -> None:
        losses = [loss for note in notes for loss in note]
        values = torch.stack(gather_tensors(own, [[((), torch.float64)] * len(note) for note in notes], self.device))
        self.mean = (values * send([loss.weight / total for loss in losses], self.device, torch.float64)).sum()
        self.check(before_step=step)
        on_host, arrival = values.to("cpu", non_blocking=True), torch.get_device_module(self.device).Event()
        arrival.record()
        self._unchecked.append(_Unchecked(step, [loss.slot for loss in losses], on_host, arrival))

    def _refuse_non_finite(self, step: int, slots: list[int], values: list[float]) -> None:
        for slot, value in zip(slots, values, strict=True):
            if not math.isfinite(value):
                raise NonFiniteError(f"The loss is {value} {self.locate(step, slot)}.")
