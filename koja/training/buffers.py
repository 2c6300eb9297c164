"""Buffers that forward passes change, merged so that the result does not depend on the number of ranks.

Every micro-batch starts from the buffers as the step found them. Afterwards each rank applies all the changes, in
micro-batch order: a normalisation layer's statistics exactly as it would have applied them itself, and any other
buffer by the rule that its layer declares, as in `merged_buffers = {"times_fired": "sum"}`.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm

from koja.data.step import gather
from koja.errors import InputError, suggest
from koja.training.side_effects import same_bytes

log = logging.getLogger(__name__)

_RULES: dict[str, Callable[[Tensor, list[Tensor]], Tensor]] = {
    "sum": lambda start, results: functools.reduce(lambda total, result: total + (result - start), results, start),
    "mean": lambda start, results: (functools.reduce(torch.add, results) / len(results)).to(start.dtype),
    "max": lambda start, results: functools.reduce(torch.maximum, results),
    "min": lambda start, results: functools.reduce(torch.minimum, results),
    "last": lambda start, results: results[-1],
}
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class BufferMerge:
    def __init__(self, module: nn.Module, *, bitwise: bool, ranks: int) -> None:
        self.bitwise = bitwise
        self.ranks = ranks
        self.layers = dict(module.named_modules())
        self.norms: dict[str, Any] = {}
        self.rules: dict[tuple[str, str], str | None] = {}
        for name, layer in self.layers.items():
            if isinstance(layer, nn.SyncBatchNorm):
                raise InputError(f"{self._describe(name)} mixes the micro-batches of several ranks. Use BatchNorm.")
            tracks = isinstance(layer, _NormBase) and layer.track_running_stats
            if tracks:
                self.norms[name] = layer
            for buffer in layer._buffers.keys() - layer._non_persistent_buffers_set - set(_STATISTICS * tracks):
                self.rules[name, buffer] = self._declared_rule(name, buffer)
        self._start: dict[tuple[str, str], Tensor] = {}
        self._statistics: list[tuple[str, Tensor, Tensor]] = []
        self._results: list[tuple[tuple[str, str], Tensor]] = []

    @contextmanager
    def step(self) -> Iterator[None]:
        if not self.norms and not self.rules:
            yield
            return
        self._start = {
            key: value.detach().clone() for key in sorted(self.rules) if (value := self._get(key)) is not None
        }
        self._statistics, self._results = [], []
        with ExitStack() as hooks:
            for name, layer in self.norms.items():
                self._divert_statistics(name, layer, hooks)
            yield
        self._merge()

    def end_micro_batch(self) -> None:
        for key, start in self._start.items():
            # By value, since a change made through `.data` leaves no other trace.
            if not same_bytes(result := self._get(key), start):
                self._results.append((key, result.detach().clone()))
                self._set(key, start)

    def _divert_statistics(self, name: str, layer: Any, hooks: ExitStack) -> None:
        """With blank buffers and a momentum of one, a forward pass leaves exactly its own statistics behind."""
        kept: dict[str, Any] = {}

        def before(*_: Any) -> None:
            if layer.training:
                kept.update({key: getattr(layer, key) for key in (*_STATISTICS, "momentum")})
                layer._buffers.update({key: torch.zeros_like(kept[key]) for key in _STATISTICS})
                layer.momentum = 1.0

        def after(*_: Any) -> None:
            if kept:
                self._statistics.append((name, layer.running_mean, layer.running_var))
                layer.momentum = kept.pop("momentum")
                layer._buffers.update(kept)
                kept.clear()

        hooks.enter_context(layer.register_forward_pre_hook(before))
        hooks.enter_context(layer.register_forward_hook(after, always_call=True))

    @torch.no_grad()
    def _merge(self) -> None:
        statistics, results = self._statistics, self._results
        if self.ranks > 1:  # a pickled GPU tensor would come back on its sender's device
            statistics = gather((name, mean.cpu(), variance.cpu()) for name, mean, variance in statistics)
            results = gather((key, result.cpu()) for key, result in results)
        for name, mean, variance in statistics:
            layer = self.norms[name]
            momentum = layer.momentum or 0.0
            if isinstance(self.layers[name], _BatchNorm):
                layer.num_batches_tracked += 1
                momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else momentum
            for running, new in ((layer.running_mean, mean), (layer.running_var, variance)):
                running.lerp_(new.to(running), momentum)
        for key in dict.fromkeys(key for key, _ in results):
            start = self._start[key]
            changed = [result.to(start.device) for other, result in results if other == key]
            self._set(key, _RULES[self._rule(key)](start, changed))

    def _declared_rule(self, name: str, buffer: str) -> str | None:
        layer = self.layers[name]
        # Spectral norm's vectors follow from the weights alone, so every micro-batch finds the same ones.
        if isinstance(layer, _SpectralNorm) or (buffer[-2:] in ("_u", "_v") and hasattr(layer, f"{buffer[:-2]}_orig")):
            return "last"
        rule = getattr(layer, "merged_buffers", {}).get(buffer)
        if rule is not None and rule not in _RULES:
            raise InputError(f"{self._describe(name)} declares the unknown rule {rule!r}.{suggest(rule, _RULES)}")
        return rule

    def _rule(self, key: tuple[str, str]) -> str:
        if (rule := self.rules[key]) is not None:
            return rule
        problem = (
            f"{self._describe(key[0])} changes its buffer {key[1]!r} in training, and does not say how to merge the "
            f"changes of several micro-batches. Give it merged_buffers = {{{key[1]!r}: RULE}}, with one of "
            f"{', '.join(_RULES)}."
        )
        if self.bitwise:
            raise InputError(f"bitwise=true is refused: {problem}")
        log.warning("%s Until then, only the last micro-batch's change is kept.", problem)
        self.rules[key] = "last"
        return "last"

    def _describe(self, name: str) -> str:
        return f"The layer {name or '(the module itself)'} ({type(self.layers[name]).__name__})"

    def _get(self, key: tuple[str, str]) -> Any:
        return self.layers[key[0]]._buffers[key[1]]

    def _set(self, key: tuple[str, str], value: Tensor) -> None:
        if self._get(key).shape == value.shape:
            self._get(key).data.copy_(value)
        else:
            self.layers[key[0]]._buffers[key[1]] = value.clone()
