"""Stages of growing resolution on one clock. Resolution, stage tick, fade, order and flips all follow from the step."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from koja.data.schedule import Indices, Schedule
from koja.errors import InputError, check_number
from koja.seeding import numpy_generator

RESOLUTIONS = tuple(2**power for power in range(3, 11))
Table = int | Mapping[Any, int]
"""A value for each resolution, or one for all."""


class GrowthStage(NamedTuple):
    resolution: int
    batch_size: int
    images: int
    """Its budget."""

    @property
    def steps(self) -> int:
        return -(-self.images // self.batch_size)


class Place(NamedTuple):
    """Where a step stands."""

    resolution: int
    stage_tick: int
    """The images consumed at this resolution, the step's own included."""
    fade: float
    """From 0, when the new layers have no say, to 1."""


def by_resolution(key: str, table: Any, resolutions: Sequence[int], *, at_least: int = 1) -> dict[int, int]:
    """A whole table, so that no entry is found missing in mid-run."""
    if not isinstance(table, Mapping):
        return dict.fromkeys(resolutions, _whole(key, table, at_least))
    entries = {str(resolution): value for resolution, value in table.items()}
    for name in sorted(entries.keys() - set(map(str, RESOLUTIONS))):
        raise InputError(f"{key} has an entry for {name}, and resolutions are the powers of two from 8 to 1024.")
    for resolution in resolutions:
        if str(resolution) not in entries:
            raise InputError(f"{key} has no entry for {resolution} px. Add one, or lower data.max_resolution.")
    return {size: _whole(f"{key}.{size}", entries[str(size)], at_least) for size in resolutions}


def _whole(key: str, value: Any, at_least: int) -> int:
    value = int(value) if isinstance(value, float) and value.is_integer() else value  # as in 1e5
    check_number(key, value, whole=True, at_least=at_least)
    return value


class ProgressiveSchedule(Schedule):
    """A step's rows are (picture, whether to flip it, step). Past the last stage's budget, that stage goes on.

    Each pass over the pictures has an order and flips of its own, and drops its incomplete batch.
    """

    steps_in_all: int

    def __init__(self, pictures: int, stages: Sequence[GrowthStage], *, seed: int, fade_share: float = 0.5) -> None:
        for stage in stages:
            if pictures < stage.batch_size:
                raise InputError(
                    f"There are {pictures} pictures, fewer than the batch of {stage.batch_size} at "
                    f"{stage.resolution} px. Add pictures, or lower data.batch_size."
                )
        self.pictures = pictures
        self.stages = stages
        self.seed = seed
        self.fade_share = fade_share
        *self.first_steps, self.steps_in_all = accumulate((stage.steps for stage in stages), initial=0)
        self._first_ticks = [*accumulate((stage.steps * stage.batch_size for stage in stages), initial=0)]
        self._latest_pass: dict[tuple[int, int], Indices] = {}

    def __getitem__(self, step: int) -> Indices:
        number, stage, done = self._locate(step)
        pass_, batch = divmod(done, self.pictures // stage.batch_size)
        if (number, pass_) not in self._latest_pass:
            generator = numpy_generator(self.seed, "pass", stage.resolution, pass_)
            order, flips = generator.permutation(self.pictures), generator.integers(2, size=self.pictures)
            self._latest_pass = {(number, pass_): np.stack([order, flips, np.empty_like(order)], 1)}
        rows = self._latest_pass[number, pass_][batch * stage.batch_size : (batch + 1) * stage.batch_size].copy()
        rows[:, 2] = step
        return rows

    def ticks_before(self, step: int) -> int:
        number, stage, done = self._locate(step)
        return self._first_ticks[number] + done * stage.batch_size

    def place(self, step: int) -> Place:
        _, stage, done = self._locate(step)
        tick, fading = (done + 1) * stage.batch_size, self.fade_share * stage.images
        return Place(stage.resolution, tick, tick / fading if tick < fading else 1.0)

    def _locate(self, step: int) -> tuple[int, GrowthStage, int]:
        """The stage's number, the stage, and its steps before this one."""
        if step < 0:
            raise IndexError(f"step {step} is negative")
        number = bisect_right(self.first_steps, step) - 1
        return number, self.stages[number], step - self.first_steps[number]
