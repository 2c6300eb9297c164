"""Records as named arrays of any length, and batches of them."""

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
    totals: dict[str, int] = field(default_factory=dict)
    """The sums of `lengths`, which stay on the host."""

    @classmethod
    def stack(cls, rows: Sequence[Row]) -> "Padded":
        """Integers come out as int64, and other numbers as float32."""
        values, lengths, totals = {}, {}, {}
        for name, first in rows[0].items():
            sizes = [len(row[name]) for row in rows]
            padded = np.zeros(
                (len(rows), max(sizes), *first.shape[1:]), np.int64 if first.dtype.kind in "iu" else first.dtype
            )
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
        return self._changed(lambda tensor: send(tensor, device) if non_blocking else tensor.to(device))

    def pin_memory(self) -> "Padded":
        return self._changed(Tensor.pin_memory)

    def _changed(self, change: Callable[[Tensor], Tensor]) -> "Padded":
        values, lengths = ({name: change(own) for name, own in part.items()} for part in (self.values, self.lengths))
        return Padded(values, lengths, self.totals)


def length_mask(lengths: Tensor, steps: int) -> Tensor:
    """[sequences, steps], true within each sequence."""
    return torch.arange(steps, device=lengths.device) < lengths[:, None]
