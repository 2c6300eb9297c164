"""Merges the buffers that forward passes change, so that the result does not depend on the number of ranks.

Every micro-batch starts from the buffers as the step found them. Afterwards each rank applies all the changes, in
micro-batch order: a normalisation layer's statistics exactly as it would have applied them itself, and any other
buffer by the rule that its layer declares, as in `merged_buffers = {"times_fired": "sum"}`.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm

from koja.contract import LayerOffer
from koja.distributed.collectives import Layout, gather_tensors, layout_of
from koja.errors import InputError, suggest
from koja.system.devices import is_free_to_read
from koja.training.step.side_effects import same_bytes

log = logging.getLogger(__name__)
Key = tuple[str, str]
"""The name of a layer and the name of its buffer."""

_RULES: dict[str, Callable[[Tensor, list[Tensor]], Tensor]] = {
    "sum": lambda start, results: functools.reduce(lambda total, result: total + (result - start), results, start),
    "mean": lambda start, results: (functools.reduce(torch.add, results) / len(results)).to(start.dtype),
    "max": lambda start, results: functools.reduce(torch.maximum, results),
    "min": lambda start, results: functools.reduce(torch.minimum, results),
    "last": lambda start, results: results[-1],
}
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class BufferMerge:
    def __init__(self, module: nn.Module, *, bitwise: bool) -> None:
        self.bitwise = bitwise
        self.module = module
        self.rules: dict[Key, str | None] = {}
        self.find_buffers()
        self._start: dict[Key, Tensor] = {}
        self._versions: dict[Key, tuple[Tensor, int]] = {}
        self._changes: list[tuple[Key, Tensor]] = []
        self._statistics: list[tuple[Key, Tensor]] = []
        self._is_first = True

    def find_buffers(self) -> None:
        self.layers = dict(self.module.named_modules())
        known, self.rules = self.rules, {}
        self.norms: dict[str, Any] = {}
        for name, layer in self.layers.items():
            if isinstance(layer, nn.SyncBatchNorm):
                raise InputError(f"{self._describe(name)} mixes the micro-batches of several ranks. Use BatchNorm.")
            buffers = layer._buffers.keys() - layer._non_persistent_buffers_set
            if isinstance(layer, _NormBase) and layer.running_mean is not None:
                self.norms[name] = layer
                buffers -= set(_STATISTICS)
            for buffer in buffers:
                self.rules[name, buffer] = known.get((name, buffer)) or self._declared_rule(name, buffer)

    @contextmanager
    def diverted(self, *, is_needed: bool) -> Iterator[None]:
        """Wrap a step's micro-batches in this, to keep their changes apart until `reduce` merges them."""
        if not is_needed:  # A lone micro-batch changes the buffers itself, as it does in stock Lightning.
            self._start, self._changes = {}, []
            yield
            return
        self._start = {key: self._get(key).detach().clone() for key in sorted(self.rules) if self._get(key) is not None}
        self._versions = {key: (self._get(key), self._get(key)._version) for key in self._start}
        self._changes = []
        with ExitStack() as hooks:
            for name, layer in self.norms.items():
                self._divert_statistics(name, layer, hooks)
            yield
        self._is_first = False

    def end_micro_batch(self, *, counts: bool) -> None:
        changes, self._statistics = self._statistics, []
        for key, start in self._start.items():
            if self._has_changed(key):
                changes.append((key, self._get(key).detach().clone()))
                self._set(key, start)
                self._versions[key] = self._get(key), self._get(key)._version
        if counts:
            self._changes += changes

    def _has_changed(self, key: Key) -> bool:
        """A change made through `.data` shows only in the values. On a GPU, only the first step waits to read them."""
        now, (before, version) = self._get(key), self._versions[key]
        if is_free_to_read(now) or (self._is_first and self.rules[key] is None):
            return not same_bytes(now, self._start[key])
        return self.rules[key] is not None or now is not before or now._version != version

    def _divert_statistics(self, name: str, layer: Any, hooks: ExitStack) -> None:
        """With blank buffers and a momentum of one, a forward pass leaves exactly its own statistics behind."""
        kept: dict[str, Any] = {}

        def before(*_: Any) -> None:
            if layer.training and layer.track_running_stats:
                kept.update({key: getattr(layer, key) for key in (*_STATISTICS, "momentum")})
                layer._buffers.update({key: torch.zeros_like(kept[key]) for key in _STATISTICS})
                layer.momentum = 1.0

        def after(*_: Any) -> None:
            if kept:
                self._statistics += [((name, key), getattr(layer, key)) for key in ("running_mean", "running_var")]
                layer.momentum = kept.pop("momentum")
                layer._buffers.update(kept)
                kept.clear()

        hooks.enter_context(layer.register_forward_pre_hook(before))
        hooks.enter_context(layer.register_forward_hook(after, always_call=True))

    def local_state(self) -> tuple[list[Key], Layout]:
        """Return what the other ranks need to know for `reduce`."""
        return [key for key, _ in self._changes], layout_of(tensor for _, tensor in self._changes)

    @torch.no_grad()
    def reduce(self, states: Sequence[tuple[list[Key], Layout]], device: torch.device) -> None:
        tensors = gather_tensors([tensor for _, tensor in self._changes], [layout for _, layout in states], device)
        results = defaultdict(list)
        for (name, buffer), tensor in zip((key for keys, _ in states for key in keys), tensors, strict=True):
            if (name, buffer) in self.rules:
                results[name, buffer].append(tensor)
            else:
                self._follow_statistic(self.norms[name], buffer, tensor)
        for key, changed in results.items():
            self._set(key, _RULES[self._rule(key)](self._start[key], changed))

    @staticmethod
    def _follow_statistic(layer: Any, buffer: str, new: Tensor) -> None:
        running, momentum = getattr(layer, buffer), layer.momentum or 0.0
        if issubclass(type(layer), _BatchNorm):
            if buffer == "running_mean":
                layer.num_batches_tracked += 1
            if layer.momentum is None:
                momentum = layer.num_batches_tracked.to(running.dtype).reciprocal()
        running.lerp_(new.to(running), momentum)

    def _declared_rule(self, name: str, buffer: str) -> str | None:
        layer = self.layers[name]
        # Spectral norm's vectors follow from the weights alone, so every micro-batch finds the same ones.
        if isinstance(layer, _SpectralNorm) or (buffer[-2:] in ("_u", "_v") and hasattr(layer, f"{buffer[:-2]}_orig")):
            return "last"
        rule = LayerOffer.of(layer).merged_buffers.get(buffer)
        if rule is not None and rule not in _RULES:
            raise InputError(f"{self._describe(name)} declares the unknown rule {rule!r}.{suggest(rule, _RULES)}")
        return rule

    def _rule(self, key: Key) -> str:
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

    def _get(self, key: Key) -> Any:
        return self.layers[key[0]]._buffers[key[1]]

    def _set(self, key: Key, value: Tensor) -> None:
        if self._get(key).shape == value.shape:
            self._get(key).data.copy_(value)
        else:
            self.layers[key[0]]._buffers[key[1]] = value.clone()
