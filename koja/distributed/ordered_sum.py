"""((0 + a) + b) + ... over rows that lie on several ranks. Each rank adds up one slice, and all get the whole.

CPU ranks of one machine do it in shared memory, to the same bytes as by messages.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from koja.distributed.collectives import gather
from koja.distributed.ranks import Ranks
from koja.distributed.shared_memory import share_memory

Row = Sequence[Tensor]
"""Pieces of one type, to be laid end to end."""


class OrderedSum:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._may_share = ranks.share_a_machine
        self._regions: dict[str, Tensor] = {}

    def __call__(self, rows: Sequence[Row], counts: Sequence[int], out: Row) -> None:
        """Of this rank's `rows` and the others', of which there are `counts`. `out` may be one of the rows."""
        like, elements = out[0], sum(piece.numel() for piece in out)
        if not elements:
            return
        if like.is_cpu and self._may_share:
            table, total = self._shared("rows", sum(counts) * elements, like), self._shared("total", elements, like)
            if table is not None and total is not None:
                self._in_place(rows, counts, table.view(-1, elements), total, out)
                return
        unpack(self._by_messages(rows, counts, elements, like), out)

    def _in_place(self, rows: Sequence[Row], counts: Sequence[int], table: Tensor, total: Tensor, out: Row) -> None:
        for place, row in enumerate(rows, sum(counts[: self.ranks.rank])):
            for piece, room in zip(row, _cut(table[place], out), strict=True):
                torch.add(piece, 0.0, out=room)  # a copy that does the "0 +" on its way
        gather(())  # only to wait for the others
        if len(table) == 2:  # adding all of it costs no more than copying the total would
            for first, second, piece in zip(_cut(table[0], out), _cut(table[1], out), out, strict=True):
                torch.add(first, second, out=piece)
            gather(())
            return
        width = -(-len(total) // self.ranks.size)
        own = slice(self.ranks.rank * width, (self.ranks.rank + 1) * width)
        _add_up(table[:, own], total[own])
        gather(())
        unpack(total, out)

    def _by_messages(self, rows: Sequence[Row], counts: Sequence[int], elements: int, like: Tensor) -> Tensor:
        ranks = self.ranks.size
        width = -(-elements // ranks)
        own = like.new_zeros(ranks, len(rows), width)
        for place, row in enumerate(rows):
            for rank, piece in enumerate(pack(row).split(width)):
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


def pack(row: Row) -> Tensor:
    return torch.cat([piece.reshape(-1) for piece in row])


def unpack(flat: Tensor, out: Row) -> None:
    torch._foreach_copy_(list(out), _cut(flat, out))


def _cut(flat: Tensor, like: Row) -> list[Tensor]:
    return [*map(Tensor.view_as, flat.split([piece.numel() for piece in like]), like)]


def _add_up(rows: Tensor, total: Tensor) -> Tensor:
    torch.add(rows[0], 0.0, out=total)  # which turns -0.0 into 0.0, as a lone process does
    for row in rows[1:]:
        total += row
    return total
