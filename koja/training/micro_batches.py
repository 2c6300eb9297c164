"""One pass over a step's micro-batches: keyed randomness going in, the global batch's gradient coming out."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from koja.data.step import MicroBatch, Step, gather
from koja.errors import InputError, NonFiniteError
from koja.keyed import reseed
from koja.training.buffers import BufferMerge
from koja.training.gradients import GradientSum, OrderedGradientSum, give_gradients, take_gradients
from koja.training.ranks import Ranks
from koja.training.recorder import Recorder
from koja.training.side_effects import SideEffectWatch


class MicroBatchRunner:
    """With mean losses l and weights w, a pass leaves the gradient of Σ w·l / Σ w in `.grad` on every rank.

    Args:
        locate: Given a step and a slot, the words for its tick and records, for an error.
    """

    def __init__(self, ranks: Ranks, *, seed: int, bitwise: bool, locate: Callable[[int, int], str]) -> None:
        self.ranks = ranks
        self.seed = seed
        self.bitwise = bitwise
        self.locate = locate
        self.recorder = Recorder()
        self.mean_loss = 0.0
        """Of the latest pass."""
        self._passes = 0
        self._current: tuple[Step, MicroBatch] | None = None
        self._losses: list[tuple[int, Tensor, Any]] = []

    def attach(self, module: LightningModule) -> None:
        self.module = module
        self.parameters = list(module.parameters())
        self._buffers = BufferMerge(module, bitwise=self.bitwise, ranks=self.ranks.size)
        self._watch = SideEffectWatch(module, strict=self.bitwise or self.ranks.size > 1)

    @property
    def in_micro_batch(self) -> bool:
        return self._current is not None

    def begin(self, step: Step) -> None:
        step.runner = self.run
        self._passes = 0

    def run(self, step: Step) -> Iterator[Any]:
        self.refuse_inside_loop("Another loop began")
        self._passes += 1
        self._losses = []
        earlier = take_gradients(self.parameters)
        gradients = (OrderedGradientSum if self.bitwise else GradientSum)(self.parameters, self.ranks)
        self._watch.begin()
        with self._buffers.step():
            for micro in step.share:
                self._current = step, micro
                with self.entering(micro, "train", step.index, self._passes) as batch:
                    yield batch
                self._current = None
                gradients.end_micro_batch()
                self._buffers.end_micro_batch()
        self._watch.end()
        weight = self._settle_losses(step)
        total = gradients.total()
        if total and weight != step.records:
            torch._foreach_mul_(list(total.values()), step.records / weight)
        give_gradients(self.parameters, total)
        give_gradients(self.parameters, earlier)
        # Ranks ran different micro-batches, but what follows the loop must draw alike on all of them.
        reseed(self.seed, "after", step.index, self._passes, device=self.module.device)
        # Calls on_after_backward, which should see the whole gradient.
        self.module.trainer.precision_plugin.post_backward(torch.tensor(self.mean_loss), self.module)

    @contextmanager
    def entering(self, micro: MicroBatch, *key: int | str) -> Iterator[Any]:
        trainer = self.module.trainer
        reseed(self.seed, *key, micro.slot, device=self.module.device)
        self.recorder.records = micro.records
        with self.ranks.out_of_sight():
            yield self.module._apply_batch_transfer_handler(trainer.precision_plugin.convert_input(micro.batch))
        self.recorder.records = None

    def weigh(self, loss: Tensor, weight: Any) -> Tensor | None:
        """The loss to differentiate for the current micro-batch, or None if it has nothing to count."""
        assert self._current is not None
        step, micro = self._current
        weight = float(micro.records if weight is None else weight)
        if not 0 <= weight < math.inf:
            raise InputError(
                f"A loss's weight must be zero or more; got {weight} {self.locate(step.index, micro.slot)}."
            )
        if weight == 0:  # a mean over no tokens is NaN
            return None
        self._losses.append((micro.slot, loss.detach(), weight))
        # The true total is known only after the loop. The record count stands in, and keeps half precision in range.
        return loss * (weight / step.records)

    def refuse_inside_loop(self, what: str) -> None:
        if self.in_micro_batch:
            raise InputError(f"{what} before `for batch in step.micro_batches():` had run to its end.")

    def _settle_losses(self, step: Step) -> float:
        losses = gather((slot, float(loss), weight) for slot, loss, weight in self._losses)
        weights: dict[int, float] = {}
        for slot, loss, weight in losses:
            if not math.isfinite(loss):
                raise NonFiniteError(f"The loss is {loss} {self.locate(step.index, slot)}.")
            if weights.setdefault(slot, weight) != weight:
                raise InputError("The losses of one micro-batch have different weights. Give each a loop of its own.")
        total = math.fsum(weights.values())
        self.mean_loss = math.fsum(loss * weight for _, loss, weight in losses) / (total or 1)
        return total
