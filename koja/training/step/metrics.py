"""Stands in for `self.log`, so that a value is reduced over a step or an epoch, however the ranks share the records.

Lightning's own `log` keeps only a step's last micro-batch, forgets an epoch at a kill, and hangs unless all ranks log.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.trainer.connectors.logger_connector.fx_validator import _FxValidator
from pytorch_lightning.trainer.states import RunningStage
from torch import Tensor
from torchmetrics import Metric

from koja.distributed.collectives import Layout, gather, gather_tensors, layout_of
from koja.errors import InputError
from koja.system.devices import is_free_to_read
from koja.training.step.aggregates import REDUCTIONS, Entry, Period, VisibleMetrics, reduce_entries

_EVALUATING = (RunningStage.SANITY_CHECKING, RunningStage.VALIDATING, RunningStage.TESTING)
_STEP_HOOKS = {name for name, rules in _FxValidator.functions.items() if rules and rules["default_on_step"]}


class MetricReducer:
    def __init__(self) -> None:
        self.records: int | None = None
        """The number of records in the micro-batch that is running, if one is."""
        self.step_records = 1
        self.dataloader_idx: int | None = None
        self.on_bar: dict[str, None] = {}
        self.visible = VisibleMetrics()
        self.epoch, self.validation = Period(), Period()
        self._unshared: list[Entry] = []
        self._step: dict[str, list[Entry]] = {}
        self._updates: list[tuple[Metric, tuple[Any, ...], dict[str, Any]]] = []

    def attach(self, module: LightningModule) -> None:
        self._module = module
        self._metrics = {name: child for name, child in module.named_modules() if isinstance(child, Metric)}
        for metric in self._metrics.values():
            metric.dist_sync_fn = metric.dist_sync_fn or _gather_state
            # A rank that had no batch would answer from the cache, and not take part.
            metric.compute_with_cache = False
            self._record_updates(metric)
        module.log = self.log  # type: ignore[method-assign, assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> "MetricReducer":
        return self  # A moving average copies the module, and must not copy this along.

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: float | None = None,
        **_: Any,
    ) -> None:
        reduction = getattr(reduce_fx, "__name__", reduce_fx).replace("avg", "mean")
        if reduction not in REDUCTIONS:
            raise InputError(f"self.log({name!r}): reduce_fx must be one of {', '.join(REDUCTIONS)}.")
        if name == "tick":
            raise InputError("self.log('tick'): that name is the run's own clock.")
        if self.dataloader_idx is not None and add_dataloader_idx:
            name = f"{name}/dataloader_idx_{self.dataloader_idx}"
        is_validating = self._is_validating()
        in_step = not is_validating and (self.records is not None or self._module._current_fx_name in _STEP_HOOKS)
        on_step, on_epoch = in_step and on_step is not False, not in_step or bool(on_epoch)
        metric = self._name_of(value, name) if isinstance(value, Metric) else None
        if metric is not None:
            value = value._forward_cache if on_step else None
        # Outside a step and a validation batch, a value has no weight, and the latest one counts.
        records = self.records if self.records is not None else self.step_records if in_step else None
        weight = records if batch_size is None or records is None else batch_size
        entry = Entry(name, _as_scalar(value, name), weight, reduction, on_step, on_epoch, prog_bar, sync_dist, metric)
        if self.records is None:
            self._file(entry, replaces=True)
        else:
            self._unshared.append(entry)

    def log_loss(self, loss: Tensor) -> None:
        """Log the step's loss under the name "loss", unless the module uses that name itself."""
        if "loss" not in self._step and "loss" not in self.epoch.totals:
            self._file(
                Entry("loss", _as_scalar(loss, "loss"), 1, "mean", True, False, True, False, None), replaces=True
            )

    def log_from_logger(self, values: Mapping[str, float]) -> None:
        """Take what a callback or the module gives to `logger.log_metrics`."""
        for name, value in values.items():
            if name not in ("tick", "epoch", "step"):
                self.log(name, value, add_dataloader_idx=False)

    def begin_step(self, records: int) -> None:
        self.step_records = records
        self._step, self._updates = {}, []

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Forget what a training micro-batch logs, and what it adds to torchmetrics objects."""
        logged, updated = len(self._unshared), len(self._updates)
        states = [(metric, copy.deepcopy(metric.metric_state)) for metric in self._metrics.values()]
        yield
        del self._unshared[logged:], self._updates[updated:]
        for metric, state in states:
            vars(metric).update(state)

    def local_state(self) -> tuple[list[Entry], Layout]:
        """Return what this rank's micro-batches logged, for the other ranks. Tensors stay on their device."""
        self._on_device = [entry.value for entry in self._unshared if isinstance(entry.value, Tensor)]
        entries = [entry._replace(value=...) if isinstance(entry.value, Tensor) else entry for entry in self._unshared]
        self._unshared = []
        return entries, layout_of(self._on_device)

    def reduce(self, states: Sequence[tuple[list[Entry], Layout]]) -> None:
        """Take every rank's `local_state`. All ranks then know all values, in the order of the micro-batches."""
        tensors = iter(gather_tensors(self._on_device, [layout for _, layout in states], self._module.device))
        for entries, _ in states:
            for entry in entries:
                self._file(entry._replace(value=next(tensors)) if entry.value is ... else entry, replaces=False)

    def step_values(self) -> dict[str, float]:
        """Return the values of the latest step. All ranks must call this."""
        return {
            name: reduce_entries(entries) if entries[0].metric is None else self._step_value(entries[0].metric)
            for name, entries in sorted(self._step.items())
        }

    def collect(self, period: Period) -> None:
        """Reduce what an epoch or a validation has logged so far, for callbacks to see. All ranks must call this."""
        if period is self.validation:
            self.reduce(gather([self.local_state()]))
        values = period.collect(
            lambda name: _compute(self._metrics[name], name), ranks_must_agree=period is self.validation
        )
        self.visible.show(
            values | {name.removesuffix("_epoch"): values[name] for name in values.keys() & period.forked},
            is_validation=period is self.validation,
        )

    def close(self, period: Period) -> dict[str, float]:
        """End an epoch or a validation: return its values, and reset the torchmetrics objects that were logged."""
        for name in period.logged_metrics:
            self._metrics[name].reset()
        values = dict(sorted(period.values.items()))
        period.clear()
        return values

    def state(self) -> dict[str, Any]:
        return {"epoch": self.epoch.state(), "visible": self.visible.state(), "on_bar": [*self.on_bar]}

    def load_state(self, state: dict[str, Any]) -> None:
        self.epoch.load_state(state["epoch"])
        self.visible.load_state(state["visible"])
        self.on_bar = dict.fromkeys(state["on_bar"])

    def _file(self, entry: Entry, *, replaces: bool) -> None:
        is_forked = entry.on_step and entry.on_epoch
        if entry.on_bar:
            self.on_bar[f"{entry.name}_step" if is_forked else entry.name] = None
        period = self.validation if self._is_validating() else self.epoch
        if entry.metric is not None:
            period.logged_metrics.add(entry.metric)
        if entry.on_epoch:
            period.add(entry._replace(name=f"{entry.name}_epoch") if is_forked else entry, is_forked=is_forked)
        if entry.on_step:
            name = f"{entry.name}_step" if is_forked else entry.name
            entries = self._step[name] = [entry] if replaces else [*self._step.get(name, ()), entry]
            self.visible.unread[name] = self.visible.unread[entry.name] = entries

    def _record_updates(self, metric: Metric) -> None:
        update = metric.update

        def recording(*args: Any, **kwargs: Any) -> None:
            # `forward` updates such a metric twice, the second time with gradients, for the batch's own value.
            is_repeat = metric._enable_grad and (metric.full_state_update is not False or metric.dist_sync_on_step)
            if not is_repeat and not self._is_validating():
                self._updates.append((metric, args, kwargs))
            update(*args, **kwargs)

        metric.update = recording  # type: ignore[method-assign]

    def _step_value(self, name: str) -> float:
        """Compute a torchmetrics object on this step's records alone, while it goes on adding up the epoch."""
        (scratch := copy.deepcopy(self._metrics[name])).reset()
        with torch.no_grad():
            for metric, args, kwargs in self._updates:
                if metric is self._metrics[name]:
                    scratch.update(*args, **kwargs)
        return _compute(scratch, name)

    def _name_of(self, metric: Metric, logged_as: str) -> str:
        for name, known in self._metrics.items():
            if known is metric:
                return name
        raise InputError(f"self.log({logged_as!r}): a torchmetrics object must be an attribute of the module.")

    def _is_validating(self) -> bool:
        return self._module.trainer.state.stage in _EVALUATING


def _as_scalar(value: Any, name: str) -> Tensor | float | None:
    """Return a number, or a tensor if reading it would wait for a GPU."""
    if isinstance(value, Mapping) or (isinstance(value, Tensor) and value.numel() != 1):
        raise InputError(f"self.log({name!r}) takes one number. Log each of several under a name of its own.")
    if isinstance(value, Tensor):
        return value.item() if is_free_to_read(value) else value.detach().reshape(()).clone()
    return None if value is None else float(value)


def _compute(metric: Metric, name: str) -> float:
    value = _as_scalar(metric.compute(), name)
    return math.nan if value is None else float(value)


def _gather_state(state: Tensor, group: Any = None) -> list[Tensor]:
    """Gather a metric's state. torchmetrics' own function crashes on the empty state of a rank that had no batch."""
    return [other.to(state.device) for other in gather([state.cpu()]) if other.numel()] or [state]
