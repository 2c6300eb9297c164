"""Notices a forward pass that changes what can be neither merged over ranks nor saved."""

import logging
import operator

import torch
from torch import Tensor, nn

from koja.distributed.blocks import local_shard
from koja.errors import InputError

log = logging.getLogger(__name__)
_VERSION = operator.attrgetter("_version")


class SideEffectWatch:
    """Watches the weights, which `nn.Embedding(max_norm=...)` changes, and the buffers that are not persistent.

    Args:
        strict: Whether such a change would break a guarantee that this run has asked for.
    """

    def __init__(self, module: nn.Module, *, strict: bool) -> None:
        self.module, self.strict = module, strict
        self._by_value, self._has_warned = strict, False
        self.find_tensors()

    def find_tensors(self) -> None:
        self._places = [
            (f"{name or '(the module itself)'} ({type(layer).__name__})", holder, key)
            for name, layer in self.module.named_modules()
            for holder, keys in (
                (layer._parameters, layer._parameters),
                (layer._buffers, layer._non_persistent_buffers_set),
            )
            for key in sorted(keys)
            if holder.get(key) is not None and not self._has_warned
        ]

    def begin(self) -> None:
        self._before = self._tensors()
        self._versions = [*map(_VERSION, self._before)]
        # A change through `.data` shows only in the values. Comparing them costs a copy, so it is done once.
        self._values = [tensor.detach().clone() for tensor in self._before] if self._by_value else []
        self._by_value = False

    def end(self) -> None:
        tensors = self._tensors()
        is_same = all(map(operator.is_, tensors, self._before)) and [*map(_VERSION, tensors)] == self._versions
        if is_same and not self._values:
            return
        for place, (now, before, version) in enumerate(zip(tensors, self._before, self._versions, strict=True)):
            if now is before:
                changed = now._version != version or (self._values and not same_bytes(now, self._values[place]))
            else:  # A new tensor of another shape is a cache that grew, as in rotary embeddings.
                changed = now.shape == before.shape and not same_bytes(now, before)
            if changed:
                self._report(place)
                break
        self._values = []

    def _tensors(self) -> list[Tensor]:
        return [holder[key] for _, holder, key in self._places]

    def _report(self, place: int) -> None:
        layer, _, key = self._places[place]
        problem = (
            f"The layer {layer} changes {key!r} in its forward pass. Keep such state in a persistent buffer with a "
            "merged_buffers rule, or change it in on_train_batch_end."
        )
        if self.strict:
            raise InputError(f"bitwise=true and several ranks are refused: {problem}")
        log.warning("%s Until then, this run may not resume exactly.", problem)
        self._places, self._has_warned = [], True


def same_bytes(first: Tensor, second: Tensor) -> bool:
    """Compare two tensors byte by byte. Unlike `torch.equal`, this takes a NaN to equal itself."""
    return _bytes(first) == _bytes(second)


def _bytes(tensor: Tensor) -> bytes:
    return local_shard(tensor.detach()).cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
