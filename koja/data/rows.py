"""A row is a record as named arrays of any length. `Padded` is a batch of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from koja.system.devices import send

Row = dict[str, np.ndarray]


@dataclass
class Padded:
    """Rows stacked by name and padded with zeros. Zero may be a real value, so only `lengths` tells where one ends."""

    values: dict[str, Tensor]
    lengths: dict[str, Tensor]
    totals: dict[str, int] = field(default_factory=dict)  # the sums of `lengths`, which stay on the host

    @classmethod
    def stack(cls, rows: Sequence[Row]) -> "Padded":
        """Pad and stack rows. Integers become int64, and other numbers float32."""
        values, lengths, totals = {}, {}, {}
        for name, first in rows[0].items():
            sizes = [len(row[name]) for row in rows]
            dtype = np.int64 if first.dtype.kind in "iu" else first.dtype
            padded = np.zeros((len(rows), max(sizes), *first.shape[1:]), dtype)
            for place, row in enumerate(rows):
                padded[place, : sizes[place]] = row[name]
            tensor = torch.from_numpy(padded)  # torch widens half precision several times faster than NumPy
            values[name], lengths[name] = tensor.float() if tensor.is_floating_point() else tensor, torch.tensor(sizes)
            totals[name] = sum(sizes)
        return cls(values, lengths, totals)

    def __getitem__(self, name: str) -> Tensor:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def mask(self, name: str) -> Tensor:
        return length_mask(self.lengths[name], self.values[name].shape[1])

    def to(self, device: torch.device, non_blocking: bool = True) -> "Padded":
        device = torch.device(device)
        return self._map_tensors(lambda tensor: send(tensor, device) if non_blocking else tensor.to(device))

    def pin_memory(self) -> "Padded":
        return self._map_tensors(Tensor.pin_memory)

    def _map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Padded":
        values = {name: change(tensor) for name, tensor in self.values.items()}
        return Padded(values, {name: change(tensor) for name, tensor in self.lengths.items()}, self.totals)


def length_mask(lengths: Tensor, steps: int) -> Tensor:
    """Return a mask of shape [sequences, steps] that is true within each sequence and false on its padding."""
    return torch.arange(steps, device=lengths.device) < lengths[:, None]
