"""One pass over a step's micro-batches, which leaves the gradient of the whole global batch on every rank."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor

from koja.config.stages import Config
from koja.data.step import MicroBatch, Step
from koja.distributed.collectives import gather
from koja.distributed.ranks import Ranks
from koja.errors import InputError
from koja.seeding import reseed
from koja.training.stage import Stage
from koja.training.step.buffers import BufferMerge
from koja.training.step.gradients import GradientSum, OrderedGradientSum, give_gradients, take_gradients
from koja.training.step.loss_reduction import LossReducer
from koja.training.step.metrics import MetricReducer
from koja.training.step.side_effects import SideEffectWatch


def is_sharded(config: Config, ranks: Ranks) -> bool:
    """Say whether each rank holds only a slice of the weights, and so of the gradient."""
    return config["trainer"]["strategy"] == "fsdp" and ranks.size > 1


class MicroBatchRunner:
    """If the micro-batches have mean losses l and weights w, a pass leaves the gradient of Σ w·l / Σ w in `.grad`."""

    def __init__(self, config: Config, stage: Stage, ranks: Ranks) -> None:
        self.stage, self.ranks = stage, ranks
        self.bitwise, self.is_sharded = config["bitwise"], is_sharded(config, ranks)
        self.metrics = MetricReducer()
        self._passes = 0
        self._current: tuple[Step, MicroBatch] | None = None

    def attach(self, module: LightningModule) -> None:
        """Take hold of the module, once it is on its device."""
        self.module = module
        self.parameters = list(module.parameters())
        kind = OrderedGradientSum if self.bitwise else GradientSum
        self._gradients = kind(self.parameters, self.ranks, is_sharded=self.is_sharded)
        self._transfers = module.device.type != "cpu" or any(
            is_overridden(hook, owner)
            for owner in (module, self.stage.data)
            for hook in ("transfer_batch_to_device", "on_after_batch_transfer")
        )
        self.losses = LossReducer(self.stage.describe_micro_batch, module.device)
        self._buffers = BufferMerge(module, bitwise=self.bitwise)
        self._watch = SideEffectWatch(module, strict=self.bitwise or self.ranks.size > 1)

    def begin_step(self, step: Step) -> None:
        step.runner = self._run_pass
        self._passes = 0

    def _run_pass(self, step: Step) -> Iterator[Any]:
        """Yield each micro-batch for its forward and backward pass, and then sum. This is `step.micro_batches()`."""
        self.refuse_inside_loop("Another loop began")
        self._passes += 1
        earlier = take_gradients(self.parameters)
        self._watch.begin()
        with self._buffers.diverted():
            for micro in step.share:
                self._current = step, micro
                with self.prepared(micro, "train", step.index, self._passes) as batch:
                    yield batch
                self._current = None
                self._gradients.end_micro_batch()
                self._buffers.end_micro_batch(counts=micro.records > 0)
        self._watch.end()
        self._sum_over_ranks(step)
        give_gradients(self.parameters, earlier)
        # Ranks ran different micro-batches, but the code after the loop must draw the same numbers on all of them.
        reseed(self.stage.seed, "after", step.index, self._passes, device=self.module.device)
        # This calls on_after_backward, which should see the whole gradient.
        self.module.trainer.precision_plugin.post_backward(self.losses.mean, self.module)

    @contextmanager
    def prepared(self, micro: MicroBatch, *key: int | str) -> Iterator[Any]:
        """Yield a micro-batch on the device, with the global generators seeded by `key` and its slot."""
        reseed(self.stage.seed, *key, micro.slot, device=self.module.device)
        self.metrics.records = micro.records
        with self.ranks.hide_process_group(), nullcontext() if micro.records else self.metrics.muted():
            batch = self.module.trainer.precision_plugin.convert_input(micro.batch)
            yield self.module._apply_batch_transfer_handler(batch) if self._transfers else batch
        self.metrics.records = None

    def weigh(self, loss: Tensor, weight: Any) -> Tensor | None:
        """Scale the current micro-batch's loss for its backward pass, or return None if it counts for nothing."""
        assert self._current is not None
        step, micro = self._current
        weight = float(micro.records if weight is None or not micro.records else weight)
        if not 0 <= weight < math.inf:
            place = self.stage.describe_micro_batch(step.index, micro.slot)
            raise InputError(f"A loss's weight must be zero or more; got {weight} {place}.")
        if weight == 0:  # A mean over no tokens is NaN, so it is skipped. FSDP needs every backward pass, though.
            return loss * 0 if self.is_sharded else None
        self.losses.add(micro.slot, weight, loss)
        # The total weight is known only after the loop. The record count stands in, and keeps half precision in range.
        return loss if weight == step.records else loss * (weight / step.records)

    def _sum_over_ranks(self, step: Step) -> None:
        # All three go in one message, since each round trip keeps every rank waiting.
        local = self.losses.local_state(), self._gradients.local_state(), self._buffers.local_state()
        losses, gradients, buffers = zip(*gather([local]), strict=True)
        self._buffers.reduce(buffers, self.module.device)
        weight = self.losses.reduce(step.index, losses)
        total = self._gradients.reduce(gradients)
        if total and weight not in (0, step.records):
            torch._foreach_mul_(list(total.values()), step.records / weight)
        give_gradients(self.parameters, total)

    @property
    def in_micro_batch(self) -> bool:
        return self._current is not None

    def refuse_inside_loop(self, what: str) -> None:
        if self.in_micro_batch:
            raise InputError(f"{what} before `for batch in step.micro_batches():` had run to its end.")
