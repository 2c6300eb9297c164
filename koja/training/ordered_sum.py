"""((0 + a) + b) + ... over rows that lie on several ranks. Each rank adds up one slice, and all get the whole.

CPU ranks of one machine do it in shared memory, to the same bytes as by messages.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from koja.exchange import gather
from koja.training.ranks import Ranks
from koja.training.same_machine import share_memory

Row = Sequence[Tensor]
"""Flat pieces, to be laid end to end."""


class OrderedSum:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._may_share = ranks.share_a_machine
        self._regions: dict[str, Tensor] = {}

    def __call__(self, rows: Sequence[Row], counts: Sequence[int], elements: int, like: Tensor) -> Tensor:
        """Of this rank's `rows` and the others', of which there are `counts`. The result holds until the next call."""
        if like.is_cpu and self._may_share:
            table, total = self._shared("rows", sum(counts) * elements, like), self._shared("total", elements, like)
            if table is not None and total is not None:
                return self._in_place(rows, counts, table.view(-1, elements), total)
        return self._by_messages(rows, counts, elements, like)

    def _in_place(self, rows: Sequence[Row], counts: Sequence[int], table: Tensor, total: Tensor) -> Tensor:
        for place, row in enumerate(rows, sum(counts[: self.ranks.rank])):
            torch.cat(list(row), out=table[place])
        gather(())  # only to wait for the others
        width = -(-len(total) // self.ranks.size)
        own = slice(self.ranks.rank * width, (self.ranks.rank + 1) * width)
        _add_up(table[:, own], total[own])
        gather(())
        return total

    def _by_messages(self, rows: Sequence[Row], counts: Sequence[int], elements: int, like: Tensor) -> Tensor:
        ranks = self.ranks.size
        width = -(-elements // ranks)
        own = like.new_zeros(ranks, len(rows), width)
        for place, row in enumerate(rows):
            for rank, piece in enumerate(torch.cat(list(row)).split(width)):
                own[rank, place, : len(piece)] = piece
        slices, whole = like.new_empty(sum(counts), width), like.new_empty(ranks, width)
        dist.all_to_all_single(slices, own.flatten(0, 1), list(counts), [len(rows)] * ranks)
        dist.all_gather(list(whole), _add_up(slices, like.new_empty(width)))
        return whole.flatten()[:elements]

    def _shared(self, name: str, elements: int, like: Tensor) -> Tensor | None:
        size = elements * like.element_size()
        if self._may_share and len(self._regions.get(name, ())) < size:
            if (region := share_memory(self.ranks.rank, size)) is None:
                self._may_share = False
            else:
                self._regions[name] = region
        return self._regions[name][:size].view(like.dtype) if self._may_share else None


def _add_up(rows: Tensor, total: Tensor) -> Tensor:
    torch.add(rows[0], 0.0, out=total)  # which turns -0.0 into 0.0, as a lone process does
    for row in rows[1:]:
        total += row
    return total
