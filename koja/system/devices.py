"""Reading a GPU's tensor makes the host wait for every queued kernel, so a step takes routes that need not read."""

from collections.abc import Sequence

import torch
from torch import Tensor

_READ_FREELY = ("cpu",)


def is_free_to_read(place: Tensor | torch.device) -> bool:
    """Whether values there can be read without waiting. If so, work may follow them, as by skipping padding."""
    return (place.device if isinstance(place, Tensor) else place).type in _READ_FREELY


def send(values: Tensor | Sequence[float], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """From the host, without waiting. `torch.tensor(values, device=device)` would wait."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))
