"""Records as named arrays of any length, and batches of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from koja.layers import length_mask

Row = dict[str, np.ndarray]


@dataclass
class Padded:
    """Rows stacked by name and padded with zeros. Zero may be a real value, so only `lengths` tells where one ends."""

    values: dict[str, Tensor]
    lengths: dict[str, Tensor]

    @classmethod
    def stack(cls, rows: Sequence[Row]) -> "Padded":
        """Integers come out as int64, and other numbers as float32."""
        values, lengths = {}, {}
        for name, first in rows[0].items():
            sizes = [len(row[name]) for row in rows]
            padded = np.zeros(
                (len(rows), max(sizes), *first.shape[1:]), np.int64 if first.dtype.kind in "iu" else first.dtype
            )
            for place, row in enumerate(rows):
                padded[place, : sizes[place]] = row[name]
            tensor = torch.from_numpy(padded)  # torch widens half precision several times faster than NumPy
            values[name], lengths[name] = tensor.float() if tensor.is_floating_point() else tensor, torch.tensor(sizes)
        return cls(values, lengths)

    def __getitem__(self, name: str) -> Tensor:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def mask(self, name: str) -> Tensor:
        return length_mask(self.lengths[name], self.values[name].shape[1])

    def to(self, device: torch.device, non_blocking: bool = False) -> "Padded":
        return Padded(
            *(
                {name: tensor.to(device, non_blocking=non_blocking) for name, tensor in part.items()}
                for part in (self.values, self.lengths)
            )
        )

    def pin_memory(self) -> "Padded":
        return Padded({name: tensor.pin_memory() for name, tensor in self.values.items()}, self.lengths)
