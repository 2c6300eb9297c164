"""One pass over a step's micro-batches: keyed randomness going in, the global batch's gradient coming out."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor

from koja.data.step import MicroBatch, Step
from koja.distributed.collectives import gather
from koja.distributed.ranks import Ranks
from koja.errors import InputError
from koja.seeding import reseed
from koja.training.step.buffers import BufferMerge
from koja.training.step.gradients import (
    GradientSum,
    OrderedGradientSum,
    ShardedGradientSum,
    give_gradients,
    take_gradients,
)
from koja.training.step.loss_reduction import Losses
from koja.training.step.metrics import Recorder
from koja.training.step.side_effects import SideEffectWatch


class MicroBatchRunner:
    """With mean losses l and weights w, a pass leaves the gradient of Σ w·l / Σ w in `.grad` on every rank.

    Args:
        locate: Given a step and a slot, the words for its tick and records, for an error.
        is_sharded: Whether each rank holds only a slice of the weights, and so of the gradient.
    """

    def __init__(
        self, ranks: Ranks, *, seed: int, bitwise: bool, locate: Callable[[int, int], str], is_sharded: bool = False
    ) -> None:
        self.ranks = ranks
        self.seed = seed
        self.bitwise = bitwise
        self.locate = locate
        self.is_sharded = is_sharded
        self.recorder = Recorder()
        self._passes = 0
        self._current: tuple[Step, MicroBatch] | None = None

    def attach(self, module: LightningModule) -> None:
        self.module = module
        self.parameters = list(module.parameters())
        kind = ShardedGradientSum if self.is_sharded else OrderedGradientSum if self.bitwise else GradientSum
        self._gradients = kind(self.parameters, self.ranks)
        self._transfers = module.device.type != "cpu" or any(
            is_overridden(hook, owner)
            for owner in (module, module.trainer.datamodule)  # type: ignore[attr-defined]
            for hook in ("transfer_batch_to_device", "on_after_batch_transfer")
        )
        self.losses = Losses(self.locate, module.device)
        self._buffers = BufferMerge(module, bitwise=self.bitwise)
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
        earlier, gradients = take_gradients(self.parameters), self._gradients
        self._watch.begin()
        with self._buffers.diverted():
            for micro in step.share:
                self._current = step, micro
                with self.entering(micro, "train", step.index, self._passes) as batch:
                    yield batch
                self._current = None
                gradients.end_micro_batch()
                self._buffers.end_micro_batch(counts=micro.records > 0)
        self._watch.end()
        # One message for all three, since each round trip keeps every rank waiting.
        losses, used, changes = zip(
            *gather([(self.losses.note(), gradients.note(), self._buffers.note())]), strict=True
        )
        self._buffers.merge(changes, self.module.device)
        weight = self.losses.settle(step.index, losses)
        total = gradients.total(used)
        if total and weight not in (0, step.records):
            torch._foreach_mul_(list(total.values()), step.records / weight)
        give_gradients(self.parameters, total)
        give_gradients(self.parameters, earlier)
        # Ranks ran different micro-batches, but what follows the loop must draw alike on all of them.
        reseed(self.seed, "after", step.index, self._passes, device=self.module.device)
        # Calls on_after_backward, which should see the whole gradient.
        self.module.trainer.precision_plugin.post_backward(self.losses.mean, self.module)

    @contextmanager
    def entering(self, micro: MicroBatch, *key: int | str) -> Iterator[Any]:
        reseed(self.seed, *key, micro.slot, device=self.module.device)
        self.recorder.records = micro.records
        with self.ranks.out_of_sight(), nullcontext() if micro.records else self.recorder.muted():
            batch = self.module.trainer.precision_plugin.convert_input(micro.batch)
            yield self.module._apply_batch_transfer_handler(batch) if self._transfers else batch
        self.recorder.records = None

    def weigh(self, loss: Tensor, weight: Any) -> Tensor | None:
        """The loss to differentiate for the current micro-batch, or None if it has nothing to count."""
        assert self._current is not None
        step, micro = self._current
        weight = float(micro.records if weight is None or not micro.records else weight)
        if not 0 <= weight < math.inf:
            raise InputError(
                f"A loss's weight must be zero or more; got {weight} {self.locate(step.index, micro.slot)}."
            )
        if weight == 0:  # a mean over no tokens is NaN; but shards are exchanged in every backward pass
            return loss * 0 if self.is_sharded else None
        self.losses.add(micro.slot, weight, loss)
        # The true total is known only after the loop. The record count stands in, and keeps half precision in range.
        return loss if weight == step.records else loss * (weight / step.records)

    def refuse_inside_loop(self, what: str) -> None:
        if self.in_micro_batch:
            raise InputError(f"{what} before `for batch in step.micro_batches():` had run to its end.")
