"""Adds up logged values. The sums are exact, so they depend neither on the order of the ranks nor on a kill."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from koja.distributed.collectives import gather
from koja.errors import InputError

REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {"mean": operator.add, "sum": operator.add, "max": max, "min": min}


class Entry(NamedTuple):
    """One call of `self.log`."""

    name: str
    value: Any
    weight: Any
    """The number of records behind the value, or None for a value from an epoch's or a validation's own hooks."""
    reduction: str
    on_step: bool
    on_epoch: bool
    on_bar: bool
    sync_dist: bool
    metric: str | None
    """If a torchmetrics object was logged, this is its name in the module."""


@dataclass
class Total:
    reduction: str
    value: Fraction | None = None
    weight: Fraction = Fraction(0)
    is_finite: bool = True

    def add(self, value: Any, weight: Any) -> None:
        if value is None or not (weight := float(weight)):
            return
        term = float(value) * (weight if self.reduction == "mean" else 1)
        if not math.isfinite(term):
            self.is_finite = False
            return
        self.value = Fraction(term) if self.value is None else REDUCTIONS[self.reduction](self.value, Fraction(term))
        self.weight += Fraction(weight)

    def result(self) -> float:
        if self.value is None or not self.is_finite:
            return math.nan
        return float(self.value) / (float(self.weight) if self.reduction == "mean" else 1)


def reduce_entries(entries: list[Entry]) -> float:
    if len(entries) == 1 and entries[0].value is not None and entries[0].weight:
        return float(entries[0].value)
    total = Total(entries[0].reduction)
    for entry in entries:
        total.add(entry.value, entry.weight)
    return total.result()


class Period:
    """What has been logged for the training epoch, or for the validation, that is under way."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.totals: dict[str, Total] = {}
        self.logged_metrics: set[str] = set()
        self.forked: set[str] = set()
        """The names that got the suffix `_epoch`, because they are logged for each step as well."""
        self.values: dict[str, float] = {}
        self._metrics: dict[str, str] = {}
        self._from_hooks: dict[str, tuple[float, str | None]] = {}
        self._on_device: list[Entry] = []

    def add(self, entry: Entry, *, is_forked: bool) -> None:
        if is_forked:
            self.forked.add(entry.name)
        if entry.metric is not None:
            self._metrics[entry.name] = entry.metric
        elif entry.weight is None:
            self._from_hooks[entry.name] = float(entry.value), entry.reduction if entry.sync_dist else None
        else:
            self.totals.setdefault(entry.name, Total(entry.reduction))
            self._on_device.append(entry)
            if not isinstance(entry.value, Tensor):
                self.read_devices()

    def read_devices(self) -> None:
        """Add the values that were left on a GPU, so that no step had to wait for them."""
        for entry in self._on_device:
            self.totals[entry.name].add(entry.value, entry.weight)
        self._on_device = []

    def collect(self, compute: Callable[[str], float], *, ranks_must_agree: bool) -> dict[str, float]:
        """Move what has been logged into `values`, and return that part of them. All ranks must call this."""
        self.read_devices()
        local = {name: total.result() for name, total in self.totals.items()}, self._metrics, self._from_hooks
        totals, metrics, from_hooks = zip(*gather([local]), strict=True)
        self.totals, self._metrics, self._from_hooks = {}, {}, {}
        values = _first_of_each(totals) | {
            name: compute(place) for name, place in sorted(_first_of_each(metrics).items())
        }
        for name, (value, reduction) in _first_of_each(from_hooks).items():
            by_rank = [logged[name][0] for logged in from_hooks if name in logged]
            if len(set(map(repr, by_rank))) > 1 and reduction is not None:
                value = reduce_entries(
                    [Entry(name, part, 1, reduction, False, True, False, True, None) for part in by_rank]
                )
            elif len(set(map(repr, by_rank))) > 1 and ranks_must_agree:
                raise InputError(
                    f"The ranks log different values of {name!r}, each from its own share of the records. "
                    "Log it in validation_step, or compute it from koja.gather(results)."
                )
            values[name] = value
        self.values |= values
        return values

    def state(self) -> dict[str, Any]:
        self.read_devices()
        return {
            "totals": {
                name: (
                    total.reduction,
                    None if total.value is None else str(total.value),
                    str(total.weight),
                    total.is_finite,
                )
                for name, total in self.totals.items()
            },
            "logged_metrics": sorted(self.logged_metrics),
            "forked": sorted(self.forked),
            "metrics": dict(self._metrics),
            "from_hooks": dict(self._from_hooks),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.clear()
        for name, (reduction, value, weight, is_finite) in state["totals"].items():
            self.totals[name] = Total(
                reduction, None if value is None else Fraction(value), Fraction(weight), is_finite
            )
        self.logged_metrics, self.forked = set(state["logged_metrics"]), set(state["forked"])
        self._metrics, self._from_hooks = dict(state["metrics"]), dict(state["from_hooks"])


class VisibleMetrics(dict[str, Tensor]):
    """The trainer's `callback_metrics`. It notes whether anyone has asked it for a result of validation."""

    def __init__(self) -> None:
        super().__init__()
        self.unread: dict[str, list[Entry]] = {}
        """Values of steps, which are reduced only if someone looks."""
        self.has_shown_validation = False
        self._validated: set[str] = set()

    def refreshed(self) -> "VisibleMetrics":
        for name, entries in self.unread.items():
            if any(entry.value is not None for entry in entries):
                self[name] = torch.tensor(reduce_entries(entries))
        self.unread.clear()
        return self

    def show(self, values: Mapping[str, float], *, is_validation: bool) -> None:
        self.refreshed().update({name: torch.tensor(value) for name, value in values.items()})
        if is_validation:
            self._validated |= values.keys()

    def __getitem__(self, name: str) -> Tensor:
        self.has_shown_validation |= name in self._validated
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def state(self) -> dict[str, Any]:
        values = {name: value.cpu() for name, value in self.refreshed().items() if isinstance(value, Tensor)}
        return {"values": values, "validated": sorted(self._validated)}

    def load_state(self, state: dict[str, Any]) -> None:
        self.refreshed().update({name: value.clone() for name, value in state["values"].items()})
        self._validated = set(state["validated"])


def _first_of_each(by_rank: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the ranks' mappings. Where several have a name, the lowest rank's value counts."""
    return {name: value for mapping in reversed([*by_rank]) for name, value in mapping.items()}
