"""Adds a step's micro-batch gradients over all ranks.

DistributedDataParallel is not used for this. It averages over ranks rather than records, needs every rank to run a
backward pass, and re-lays its buckets after a process's first step, so that with three ranks or more a resumed run
adds in another order than the unbroken one. Here the layout depends only on which parameters have gradients.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from koja.errors import InputError
from koja.training.ranks import Ranks

Gradients = dict[int, Tensor]
"""By the parameter's place in the module. A parameter that took no part is absent, and its `.grad` stays None."""
_BUCKET_ELEMENTS = 2**23


class Note(NamedTuple):
    micro_batches: int
    used: list[int]


def take_gradients(parameters: Sequence[Parameter]) -> Gradients:
    taken = {place: parameter.grad for place, parameter in enumerate(parameters) if parameter.grad is not None}
    for place in taken:
        parameters[place].grad = None
    return taken


def give_gradients(parameters: Sequence[Parameter], gradients: Gradients) -> None:
    for place, gradient in gradients.items():
        present = parameters[place].grad
        parameters[place].grad = gradient if present is None else present.add_(gradient)


class GradientSum:
    """Autograd adds up each rank's micro-batches, and one all-reduce adds up the ranks."""

    def __init__(self, parameters: Sequence[Parameter], ranks: Ranks) -> None:
        self.parameters = parameters
        self.ranks = ranks
        self._own: Gradients = {}

    def end_micro_batch(self) -> None:
        pass

    def note(self) -> Note:
        """What the other ranks need to know for `total`."""
        self._own = take_gradients(self.parameters)
        return Note(1, list(self._own))

    def total(self, notes: Sequence[Note]) -> Gradients:
        if self.ranks.size == 1:
            return self._own
        total: Gradients = {}
        for bucket in self._buckets(notes):
            flat = self._flatten(self._own, bucket)
            dist.all_reduce(flat)
            total |= self._unflatten(flat, bucket)
        return total

    def _buckets(self, notes: Iterable[Note]) -> list[list[int]]:
        """Parameters of one type that travel together, few enough for the copy to stay small."""
        buckets: list[list[int]] = []
        elements = 0
        for place in sorted({place for note in notes for place in note.used}):
            parameter = self.parameters[place]
            if not buckets or elements >= _BUCKET_ELEMENTS or parameter.dtype != self.parameters[buckets[-1][0]].dtype:
                buckets.append([])
                elements = 0
            buckets[-1].append(place)
            elements += parameter.numel()
        return buckets

    def _flatten(self, gradients: Gradients, bucket: list[int]) -> Tensor:
        """Moves the bucket's gradients out of `gradients`."""
        pieces = [
            _dense(gradients.pop(place)) if place in gradients else torch.zeros_like(self.parameters[place])
            for place in bucket
        ]
        return torch.cat([piece.reshape(-1) for piece in pieces])

    def _unflatten(self, flat: Tensor, bucket: list[int]) -> Gradients:
        # Copies with the strides and alignment that autograd would give, so that a norm over them is the same too.
        parameters = [self.parameters[place] for place in bucket]
        pieces = flat.split([parameter.numel() for parameter in parameters])
        return {
            place: torch.empty_like(parameter).copy_(piece.view(parameter.shape))
            for place, parameter, piece in zip(bucket, parameters, pieces, strict=True)
        }


class ShardedGradientSum(GradientSum):
    """Each backward pass has added up the ranks already, and left each its slice."""

    def total(self, notes: Sequence[Note]) -> Gradients:
        return self._own


class OrderedGradientSum(GradientSum):
    """((0 + g0) + g1) + ... in micro-batch order, whichever ranks computed them.

    Each rank receives one slice of every micro-batch's gradient, adds those in order, and shares the result. A rank
    therefore holds one copy of the gradient for each of its micro-batches; a lone process holds two in all.
    """

    def __init__(self, parameters: Sequence[Parameter], ranks: Ranks) -> None:
        super().__init__(parameters, ranks)
        self._kept: list[Gradients] = []
        self._running: Gradients = {}

    def end_micro_batch(self) -> None:
        gradients = take_gradients(self.parameters)
        if self.ranks.size > 1:
            self._kept.append(gradients)
            return
        for place, gradient in gradients.items():
            # Adding to zero turns -0.0 into 0.0, as it does between ranks.
            self._running[place] = _dense(gradient).add_(self._running.get(place, 0.0))

    def note(self) -> Note:
        return Note(len(self._kept), [*{place for gradients in self._kept for place in gradients}])

    def total(self, notes: Sequence[Note]) -> Gradients:
        if self.ranks.size == 1:
            return self._running
        counts = [note.micro_batches for note in notes]
        total: Gradients = {}
        for bucket in self._buckets(notes):
            total |= self._unflatten(self._add_in_order(bucket, counts), bucket)
        return total

    def _add_in_order(self, bucket: list[int], counts: list[int]) -> Tensor:
        ranks, like = self.ranks.size, self.parameters[bucket[0]]
        elements = sum(self.parameters[place].numel() for place in bucket)
        width = -(-elements // ranks)
        own = like.new_zeros(ranks, len(self._kept), width)
        for slot, gradients in enumerate(self._kept):
            for rank, piece in enumerate(self._flatten(gradients, bucket).split(width)):
                own[rank, slot, : len(piece)] = piece
        slices = like.new_empty(sum(counts), width)
        dist.all_to_all_single(slices, own.flatten(0, 1), counts, [len(self._kept)] * ranks)
        running = like.new_zeros(width)
        for piece in slices:
            running += piece
        whole = like.new_empty(ranks, width)
        dist.all_gather(list(whole), running)
        return whole.flatten()[:elements]


def _dense(gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        raise InputError("Sparse gradients cannot be added across ranks or under bitwise. Use sparse=False.")
    return gradient
