"""The geometry of a chart. `templates/parts.html` draws it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple, Self

from koja.system.display import printed

LEFT, RIGHT, TOP, BOTTOM = 46, 348, 8, 176
_MAX_POINTS = 300
_MAX_CATEGORY_CHARACTERS = 48
_LOG_SPAN = 30
"""Positive values get a logarithmic axis if the greatest is this many times the least, and most are small."""


class Series(NamedTuple):
    name: str
    points: Sequence[tuple[Any, float]]
    style: str = "c0"


@dataclass
class Axis:
    low: float
    high: float
    start: float
    end: float
    is_log: bool = False
    categories: Sequence[str] = ()

    @classmethod
    def over(cls, values: Sequence[Any], start: float, end: float, *, may_be_log: bool = True) -> Self:
        if not all(map(is_number, values)):
            names = [*dict.fromkeys(map(printed, values))]
            return cls(-0.5, len(names) - 0.5, start, end, categories=sorted(names))
        low, high = min(values), max(values)
        if is_log := may_be_log and low > 0 and high >= _LOG_SPAN * low and median(values) < high / 3:
            low, high = math.log10(low), math.log10(high)
        margin = 0.04 * (high - low) if high - low > 1e-9 * abs(high) else 0.1 * abs(high) or 1
        return cls(low - margin, high + margin, start, end, is_log)

    def place(self, value: Any) -> float:
        value = (
            self.categories.index(printed(value)) if self.categories else math.log10(value) if self.is_log else value
        )
        return round(self.start + (self.end - self.start) * (value - self.low) / (self.high - self.low), 1)

    def labels(self) -> list[tuple[float, str]]:
        if self.categories:
            room = max(2, _MAX_CATEGORY_CHARACTERS // len(self.categories))
            return [(self.place(own), own if len(own) <= room else f"…{own[1 - room :]}") for own in self.categories]
        if self.is_log:
            powers = range(math.floor(self.low), math.ceil(self.high), 1 + int(self.high - self.low) // 5)
            values = [own * 10.0**power for power in powers for own in ((1, 3) if len(powers) < 4 else (1,))]
            values = [own for own in values if self.low <= math.log10(own) <= self.high]
        else:
            unit = 10 ** math.floor(math.log10((self.high - self.low) / 5))
            step = next(unit * own for own in (1, 2, 5, 10) if (self.high - self.low) / (unit * own) <= 5.5)
            values = [step * own for own in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [(self.place(value), _short(value)) for value in values]


@dataclass
class Chart:
    title: str
    series: Sequence[Series]
    is_scatter: bool = False
    marks: Sequence[int] = ()
    """Ticks at which a run was resumed."""

    def __post_init__(self) -> None:
        xs, ys = zip(*(point for own in self.series for point in own.points), strict=True)
        self.x = Axis.over([*xs, *self.marks], LEFT, RIGHT, may_be_log=self.is_scatter)
        self.y = Axis.over(ys, BOTTOM, TOP)

    def placed(self, series: Series) -> list[tuple[float, float]]:
        """Return the coordinates at which a series is drawn."""
        points = series.points if self.is_scatter else _thinned(series.points)
        return [(self.x.place(x), self.y.place(y)) for x, y in points]


def curves(rows: Sequence[dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    """Of `metrics.jsonl`: each metric's defined values by tick."""
    found: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        for name, value in row.items():
            if name != "tick" and is_number(value):
                found.setdefault(name, []).append((row["tick"], value))
    return found


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def _thinned(points: Sequence[tuple[Any, float]]) -> Sequence[tuple[Any, float]]:
    """Keep a long curve's two ends, and the lowest and highest point of each stretch, so that no spike vanishes."""
    if len(points) <= _MAX_POINTS:
        return points
    heights, stretches = [y for _, y in points], (_MAX_POINTS - 2) // 2
    kept = {0, len(points) - 1}
    for start, end in pairwise(len(points) * edge // stretches for edge in range(stretches + 1)):
        kept |= {extreme(range(start, end), key=heights.__getitem__) for extreme in (min, max)}
    return [points[index] for index in sorted(kept)]


def _short(value: float) -> str:
    size, suffix = next((own for own in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if 1e12 > abs(value) >= own[0]), (1, ""))
    return f"{value / size:.4g}{suffix}".replace("e-0", "e-")
