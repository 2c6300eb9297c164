"""The order of tokens for a corpus whose activations are too many to store."""

from typing import NamedTuple

import numpy as np

from koja.data.schedule import Indices, Schedule, cut
from koja.seeding import numpy_generator


class _Epoch(NamedTuple):
    blocks: list[Indices]
    first_tokens: Indices


class BlockSchedule(Schedule):
    """Each epoch deals the windows at random into blocks, and shuffles each block's tokens.

    A step's rows are (epoch, block, token within the block). A resumed run recomputes only the block that it is in.
    """

    steps_per_epoch: int

    def __init__(self, lengths: np.ndarray, batch_size: int, *, block_tokens: int, seed: int) -> None:
        self.lengths, self.batch_size, self.seed = lengths, batch_size, seed
        self.tokens = int(lengths.sum())
        self.steps_per_epoch = -(-self.tokens // batch_size)
        self._windows_per_block = max(1, block_tokens * len(lengths) // self.tokens)
        self._latest_epoch: dict[int, _Epoch] = {}
        self._latest_order: dict[tuple[int, int], Indices] = {}

    def __getitem__(self, step: int) -> Indices:
        if step < 0:
            raise IndexError(f"step {step} is negative")
        epoch, start = divmod(self.ticks_before(step), self.tokens)
        end, first_tokens = min(start + self.batch_size, self.tokens), self._epoch(epoch).first_tokens
        rows = []
        while start < end:
            block = int(np.searchsorted(first_tokens, start, "right")) - 1
            places = self._order(epoch, block)[start - first_tokens[block] : end - first_tokens[block]]
            rows.append(np.stack([np.full_like(places, epoch), np.full_like(places, block), places], 1))
            start += len(places)
        return np.concatenate(rows)

    def ticks_before(self, step: int) -> int:
        epoch, batch = divmod(step, self.steps_per_epoch)
        return epoch * self.tokens + batch * self.batch_size

    def windows_of(self, epoch: int, block: int) -> Indices:
        return self._epoch(epoch).blocks[block]

    def _epoch(self, epoch: int) -> _Epoch:
        if epoch not in self._latest_epoch:
            order = numpy_generator(self.seed, "blocks", epoch).permutation(len(self.lengths))
            blocks = cut(order, self._windows_per_block)
            self._latest_epoch = {epoch: _Epoch(blocks, np.cumsum([0, *(self.lengths[own].sum() for own in blocks)]))}
        return self._latest_epoch[epoch]

    def _order(self, epoch: int, block: int) -> Indices:
        if (epoch, block) not in self._latest_order:
            tokens = self.lengths[self.windows_of(epoch, block)].sum()
            self._latest_order = {(epoch, block): numpy_generator(self.seed, "block", epoch, block).permutation(tokens)}
        return self._latest_order[epoch, block]
