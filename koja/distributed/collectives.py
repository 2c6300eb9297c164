"""What ranks tell each other. Plain values travel between hosts, so they never wait for a GPU."""

import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
Layout = list[tuple[tuple[int, ...], torch.dtype]]
Carrier = Callable[[bytes], list[bytes]]
"""Given this rank's message, every rank's."""
_ENVELOPE_BYTES = 4096
_ALIGNMENT = 16


def gather(items: Iterable[T]) -> list[T]:
    """Every rank's `items`, in record order. All ranks must call it, as in `on_validation_epoch_end`.

    They are pickled, so a tensor arrives on the device that it left. Move it to the CPU first.
    """
    own = list(items)
    if not dist.is_initialized():
        return own
    return [item for message in _carrier(pickle.dumps(own)) for item in pickle.loads(message)]


def carry_by(carrier: Carrier | None) -> None:
    """From now on, in place of the process group."""
    global _carrier
    _carrier = carrier or _through_the_group


def _through_the_group(message: bytes) -> list[bytes]:
    """`all_gather_object` first asks for the sizes. Most messages are short, and need only one round trip."""
    fits = len(message) <= _ENVELOPE_BYTES
    envelope = bytearray((message if fits else b"").ljust(_ENVELOPE_BYTES, b"\0"))
    envelopes = torch.empty(dist.get_world_size(), _ENVELOPE_BYTES, dtype=torch.uint8)
    dist.all_gather(list(envelopes), torch.frombuffer(envelope, dtype=torch.uint8))
    messages = [own.tobytes() for own in envelopes.numpy()]  # pickle ignores the padding
    if not all(own[0] for own in messages):
        dist.all_gather_object(messages, message)
    return messages


_carrier: Carrier = _through_the_group


def layout_of(tensors: Iterable[Tensor]) -> Layout:
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def gather_tensors(own: Sequence[Tensor], layouts: Sequence[Layout], device: torch.device) -> list[Tensor]:
    """Every rank's tensors, in rank order and without leaving the devices. `layouts` has each rank's `layout_of`."""
    layout = [entry for entries in layouts for entry in entries]
    if len(layouts) == 1 or not layout:
        return list(own)
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layout]
    *starts, end = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    content = torch.zeros(end, dtype=torch.uint8, device=device)
    tensors = [
        content[start : start + size].view(dtype).view(shape)
        for start, size, (shape, dtype) in zip(starts, sizes, layout, strict=True)
    ]
    for place, tensor in enumerate(own, sum(map(len, layouts[: dist.get_rank()]))):
        tensors[place].copy_(tensor)
    dist.all_reduce(content)  # each byte is zero on all ranks but one
    return tensors
