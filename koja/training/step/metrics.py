"""Stands in for `self.log`, so that a logged value is a mean over the global batch, however the ranks share it."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pytorch_lightning import LightningModule
from torch import Tensor
from torchmetrics import Metric

from koja.distributed.collectives import gather
from koja.errors import InputError

_UNWEIGHTED: dict[str, Any] = {"sum": math.fsum, "max": max, "min": min}
_REDUCTIONS = ("mean", *_UNWEIGHTED)


class _Entry(NamedTuple):
    name: str
    value: Any
    """A number, or the name that a torchmetrics object has in the module."""
    weight: float | None
    """This is None outside a micro-batch, where every rank logs the same thing."""
    reduction: str
    on_bar: bool


class MetricReducer:
    """Lightning's own `log` keeps only a step's last micro-batch, and hangs unless all ranks synchronise."""

    def __init__(self) -> None:
        self.records: int | None = None
        """The number of records in the micro-batch that is running, if one is."""
        self.on_bar: dict[str, None] = {}
        self._entries: dict[bool, list[_Entry]] = {False: [], True: []}

    def attach(self, module: LightningModule) -> None:
        self._module = module
        self._metrics = {name: child for name, child in module.named_modules() if isinstance(child, Metric)}
        for metric in self._metrics.values():
            metric.dist_sync_fn = metric.dist_sync_fn or _gather_state
            # A rank that had no batch would answer from the cache, and not take part.
            metric.compute_with_cache = False
        module.log = self.log  # type: ignore[method-assign]

    def __deepcopy__(self, memo: dict[int, Any]) -> "MetricReducer":
        return self  # A moving average copies the module, and must not copy this along.

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        *_: Any,
        reduce_fx: Any = "mean",
        batch_size: float | None = None,
        **__: Any,
    ) -> None:
        reduction = getattr(reduce_fx, "__name__", reduce_fx)
        if reduction not in _REDUCTIONS:
            raise InputError(f"self.log({name!r}): reduce_fx must be one of {', '.join(_REDUCTIONS)}.")
        if name == "tick":
            raise InputError("self.log('tick'): that name is the run's own clock.")
        if isinstance(value, Metric):
            value = next((place for place, metric in self._metrics.items() if metric is value), None)
            if value is None:
                raise InputError(f"self.log({name!r}): a torchmetrics object must be an attribute of the module.")
        elif isinstance(value, Tensor):
            value = value.detach().clone()  # It is read only if this step is logged, which spares a GPU the wait.
        else:
            value = float(value)
        weight = None if self.records is None else self.records if batch_size is None else batch_size
        is_validating = self._module.trainer.evaluating or self._module.trainer.sanity_checking
        self._entries[is_validating].append(_Entry(name, value, weight, reduction, prog_bar))

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Forget what a training micro-batch logs, and what it adds to torchmetrics objects."""
        logged = len(self._entries[False])
        states = [(metric, copy.deepcopy(metric.metric_state)) for metric in self._metrics.values()]
        yield
        # Every rank must know that a torchmetrics object was logged, so that each resets it.
        self._entries[False][logged:] = [new for new in self._entries[False][logged:] if isinstance(new.value, str)]
        for metric, state in states:
            for name, value in state.items():
                setattr(metric, name, value)

    def collect(self, *, validation: bool) -> dict[str, float]:
        """Reduce what was logged since the last `collect` or `discard`. All ranks must call this."""
        local = [
            entry._replace(
                value=entry.value if isinstance(entry.value, str) else float(entry.value),
                weight=None if entry.weight is None else float(entry.weight),
            )
            for entry in self._entries[validation]
        ]
        by_name = defaultdict(list)
        shared = {entry.name: entry for entry in local if entry.weight is None}  # The latest of each name wins.
        for entry in gather([*(entry for entry in local if entry.weight is not None), *shared.values()]):
            by_name[entry.name].append(entry)
        self.on_bar |= dict.fromkeys(name for name, entries in by_name.items() if entries[0].on_bar)
        values = {name: self._reduce(by_name[name], validation) for name in sorted(by_name)}
        self.discard(validation=validation)
        return values

    def discard(self, *, validation: bool) -> None:
        for place in {entry.value for entry in self._entries[validation] if isinstance(entry.value, str)}:
            self._metrics[place].reset()
        self._entries[validation].clear()

    def _reduce(self, entries: list[_Entry], validation: bool) -> float:
        first = entries[0]
        if isinstance(first.value, str):
            value = float(self._metrics[first.value].compute())
            self._metrics[first.value].reset()
            return value
        if shared := [entry.value for entry in entries if entry.weight is None]:
            if validation and len(set(map(repr, shared))) > 1:
                raise InputError(
                    f"The ranks log different values of {first.name!r}, each from its own share of the records. "
                    "Log it in validation_step, or compute it from koja.gather(results)."
                )
            return shared[0]
        counted = [(entry.value, entry.weight) for entry in entries if entry.weight]
        values = [value for value, _ in counted]
        if not values or not all(map(math.isfinite, values)):
            return math.nan
        if first.reduction == "mean":  # fsum is exact, so the order of the terms does not matter.
            return math.fsum(value * weight for value, weight in counted) / math.fsum(weight for _, weight in counted)
        return _UNWEIGHTED[first.reduction](values)


def _gather_state(state: Tensor, group: Any = None) -> list[Tensor]:
    """Gather a metric's state. torchmetrics' own function crashes on the empty state of a rank that had no batch."""
    return [other.to(state.device) for other in gather([state.cpu()]) if other.numel()] or [state]
