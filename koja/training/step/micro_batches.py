"""One pass over a step's micro-batches, which leaves the gradient of the whole global batch on every rank."""

import inspect
import math
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from lightning_fabric.utilities.seed import _collect_rng_states, _set_rng_states
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.model_helpers import is_overridden
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor
from torch.optim import Optimizer

from koja.config.stages import Config
from koja.data.step import MicroBatch, Step
from koja.distributed.collectives import gather
from koja.distributed.ranks import Ranks
from koja.errors import InputError
from koja.seeding import reseed
from koja.system.pulse import pulse
from koja.training.hooks import call_hook, has_user_hook
from koja.training.stage import Stage
from koja.training.step.buffers import BufferMerge
from koja.training.step.gradients import GradientSum, OrderedGradientSum, give_gradients, take_gradients
from koja.training.step.loss_reduction import LossReducer
from koja.training.step.metrics import MetricReducer
from koja.training.step.side_effects import SideEffectWatch

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def is_sharded(config: Config, ranks: Ranks) -> bool:
    """Say whether each rank holds only a slice of the weights, and so of the gradient."""
    return config["trainer"]["strategy"] == "fsdp" and ranks.size > 1


def takes_a_step(training_step: Callable[..., Any]) -> bool:
    """Say whether a manually optimised `training_step` is written for a `koja.Step`, rather than for a batch."""
    first, *others = inspect.signature(training_step).parameters.values()
    return not others or first.name == "step" or "Step" in re.findall(r"\w+", str(first.annotation))


def _refuse_stock_manual(module: LightningModule, records: int, ranks: int) -> NoReturn:
    raise InputError(
        f"{type(module).__name__}.training_step(batch, batch_idx) steps its own optimiser, so each rank can give it "
        f"only one micro-batch. Set data.micro_batch_size={math.ceil(records / ranks)}, or write it for a whole step:\n"
        "    def training_step(self, step: koja.Step):\n"
        "        optimizer = self.optimizers()\n"
        "        optimizer.zero_grad()\n"
        "        for batch in step.micro_batches():\n"
        "            self.manual_backward(self.loss(batch))\n"
        "        optimizer.step()"
    )


class MicroBatchRunner:
    """If the micro-batches have mean losses l and weights w, a pass leaves the gradient of Σ w·l / Σ w in `.grad`."""

    def __init__(self, config: Config, stage: Stage, ranks: Ranks, module: LightningModule) -> None:
        self.stage, self.ranks, self.module = stage, ranks, module
        self.bitwise, self.is_sharded = config["bitwise"], is_sharded(config, ranks)
        self.is_stock_manual = not module.automatic_optimization and not takes_a_step(module.training_step)
        if self.is_stock_manual and stage.count_micro_batches(stage.step) > ranks.size:
            _refuse_stock_manual(module, len(stage.schedule[stage.step]), ranks.size)
        self.metrics = MetricReducer()
        self.watch_first_pass: Callable[[], AbstractContextManager[None]] = nullcontext
        self._passes = 0
        self._current: tuple[Step, MicroBatch] | None = None
        self._draws_after_transfer: dict[str, Any] | None = None
        self._logs_optimizers = False
        self._optimizer_values: dict[str, Any] = {}
        self.measures_gradients = False
        self.gradient_norms: dict[int, Tensor] = {}
        """If `measures_gradients` is set, the norm of each optimiser's gradient in this step, before clipping."""

    def attach(self) -> None:
        """Take hold of the module, once it is on its device."""
        module, trainer = self.module, self.module.trainer
        self.parameters = list(module.parameters())
        kind = OrderedGradientSum if self.bitwise else GradientSum
        self._gradients = kind(self.parameters, self.ranks, is_sharded=self.is_sharded)
        if module.automatic_optimization and not self.bitwise and not is_overridden("backward", module):
            self._gradients.overlap_with_backward(module.device)
        self._transfers = module.device.type != "cpu" or any(
            is_overridden(hook, owner) for owner in (module, self.stage.data) for hook in _TRANSFER_HOOKS
        )
        zeroes_itself = has_user_hook(trainer, "optimizer_zero_grad", "on_before_zero_grad") and not self.is_sharded
        self.keeps_gradients = self.is_stock_manual or (module.automatic_optimization and zeroes_itself)
        """Whether the user's code may look at, or add to, the gradients of an earlier step."""
        self.losses = LossReducer(self.stage.describe_micro_batch, module.device)
        self._buffers = BufferMerge(module, bitwise=self.bitwise)
        self._watch = SideEffectWatch(module, strict=self.bitwise or self.ranks.size > 1)

    def follow_module(self) -> None:
        """Look at the layers and the optimisers again, after hooks that may have frozen, pruned or replaced some."""
        known = set(self.parameters)
        for optimizer in self.module.trainer.optimizers:
            for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
                if weight not in known and self.is_sharded:
                    raise InputError(
                        "Under fsdp, every tensor of an optimiser must be a parameter of the module. Collect them in "
                        "configure_optimizers, since cutting replaces them."
                    )
                if weight not in known:  # An optimiser may train a tensor that the module does not list.
                    known.add(weight)
                    self.parameters.append(weight)
        self._buffers.find_buffers()
        self._watch.find_tensors()

    def begin_step(self, step: Step, *, logs_optimizers: bool) -> None:
        step.runner, step.transfer = self._begin_pass, self._transfer_for_a_hook
        self.metrics.begin_step(step.records)
        self._logs_optimizers, self._optimizer_values = logs_optimizers, {}
        self.gradient_norms, self.losses.means = {}, []

    def begin_training_step(self) -> None:
        self._passes = 0

    def _begin_pass(self, step: Step) -> Iterator[Any]:
        self._pass = self._run_pass(step)
        return self._pass

    def abandon_pass(self) -> tuple[int, int]:
        """Leave a pass that an error has broken off, and return the step and the slot that it was in."""
        assert self._current is not None
        step, micro = self._current
        self._pass.close()
        if self._gradients.early is not None:  # The other ranks are sending their buckets.
            self._gradients.early.send_the_rest()
        return step.index, micro.slot

    def _run_pass(self, step: Step) -> Generator[Any, None, None]:
        """Yield each micro-batch for its forward and backward pass, and then sum. This is `step.micro_batches()`."""
        self.refuse_inside_loop("Another loop began")
        self._passes += 1
        earlier = take_gradients(self.parameters)
        watching, self.watch_first_pass = self.watch_first_pass, nullcontext
        self._watch.begin()
        with watching(), self._merging_buffers(step):
            for micro in step.share:
                pulse.beat()
                self._current = step, micro
                with self.prepared(step, micro, "train", step.index, self._passes) as batch:
                    yield batch
                self._current = None
                self._gradients.end_micro_batch()
                self._buffers.end_micro_batch(counts=micro.records > 0)
        self._watch.end()
        self._sum_over_ranks(step)
        give_gradients(self.parameters, earlier)
        # Ranks ran different micro-batches, but the code after the loop must draw the same numbers on all of them.
        reseed(self.stage.seed, "after", step.index, self._passes, device=self.module.device)
        if not self.module.automatic_optimization:
            self.call_after_backward()

    @contextmanager
    def whole_step(self, step: Step) -> Iterator[Any]:
        """Yield the rank's only micro-batch to a stock, manually optimised `training_step`."""
        if len(step.share) != 1:
            _refuse_stock_manual(self.module, step.records, self.ranks.size)
        self._passes, self._current = 1, (step, micro := step.share[0])
        watching, self.watch_first_pass = self.watch_first_pass, nullcontext
        with watching(), self._merging_buffers(step):
            with self.prepared(step, micro, "train", step.index, self._passes) as batch:
                yield batch
            self._buffers.end_micro_batch(counts=micro.records > 0)
        self._current = None
        buffers, logged = zip(*gather([(self._buffers.local_state(), self.metrics.local_state())]), strict=True)
        self._buffers.reduce(buffers, self.module.device)
        self.metrics.reduce(logged)
        reseed(self.stage.seed, "after", step.index, self._passes, device=self.module.device)

    def _merging_buffers(self, step: Step) -> AbstractContextManager[None]:
        return self._buffers.diverted(is_needed=self.bitwise or self.ranks.size > 1 or len(step.share) > 1)

    @contextmanager
    def summing_at_once(self) -> Iterator[None]:
        """Wrap a backward pass within `whole_step` in this, so that the optimiser can step right after it."""
        assert self._current is not None
        earlier = take_gradients(self.parameters)
        yield
        self._gradients.end_micro_batch()
        with self.ranks.reveal_process_group():
            losses, gradients = zip(*gather([(self.losses.local_state(), self._gradients.local_state())]), strict=True)
            self._give_sum(self._current[0], losses, gradients)
        give_gradients(self.parameters, earlier)
        self.call_after_backward()

    def around_backward(self) -> AbstractContextManager[None]:
        """Wrap a micro-batch's backward pass in this. That of the rank's last one makes the gradients final."""
        assert self._current is not None
        (step, micro), early = self._current, self._gradients.early
        return early.during_backward() if early is not None and micro is step.share[-1] else nullcontext()

    def call_after_backward(self) -> None:
        """Call on_after_backward, which should see the whole gradient."""
        call_hook(self.module.trainer, "on_after_backward")

    @contextmanager
    def prepared(self, step: Step, micro: MicroBatch, *key: int | str, dataloader_idx: int = 0) -> Iterator[Any]:
        """Yield a micro-batch on the device, with the global generators seeded by `key` and its slot."""
        reseed(self.stage.seed, *key, micro.slot, device=self.module.device)
        self.metrics.records = micro.records
        with self.ranks.hide_process_group(), nullcontext() if micro.records else self.metrics.muted():
            is_transferred = step.transferred is not None and len(step.share) == 1 and self._passes == 1
            if is_transferred and self._draws_after_transfer is not None:
                _set_rng_states(self._draws_after_transfer)
            batch = step.transferred if is_transferred else self._transfer(micro.batch, dataloader_idx)
            if len(step.share) == 1:
                step.transferred = batch
            yield batch
        self.metrics.records = None

    def _transfer(self, batch: Any, dataloader_idx: int) -> Any:
        batch = self.module.trainer.precision_plugin.convert_input(batch)
        if not self._transfers:
            return batch
        batch = self.module._on_before_batch_transfer(batch, dataloader_idx)
        return self.module._apply_batch_transfer_handler(batch, dataloader_idx=dataloader_idx)

    def _transfer_for_a_hook(self, step: Step) -> Any:
        """Transfer the batch that on_train_batch_start asks for, with the draws that it would have had later."""
        if not self._transfers:
            return self._transfer(step.share[0].batch, 0)
        with isolate_rng(include_cuda := self.module.device.type == "cuda"):
            reseed(self.stage.seed, "train", step.index, 1, step.share[0].slot, device=self.module.device)
            batch = self._transfer(step.share[0].batch, 0)
            self._draws_after_transfer = _collect_rng_states(include_cuda)
        return batch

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
        # All four go in one message, since each round trip keeps every rank waiting.
        local = [part.local_state() for part in (self.losses, self._gradients, self._buffers, self.metrics)]
        losses, gradients, buffers, logged = zip(*gather([local]), strict=True)
        self._buffers.reduce(buffers, self.module.device)
        self.metrics.reduce(logged)
        self._give_sum(step, losses, gradients)

    def _give_sum(self, step: Step, losses: Sequence[Any], gradients: Sequence[Any]) -> None:
        weight = self.losses.reduce(step.index, losses)
        total = self._gradients.reduce(gradients)
        if total and weight not in (0, step.records):
            torch._foreach_mul_(list(total.values()), step.records / weight)
        give_gradients(self.parameters, total)

    def measure_optimizer(self, optimizer: Optimizer) -> None:
        """Note the learning rate and, in a step that may be logged, the norm of the gradient before it is clipped."""
        optimizers = self.module.trainer.optimizers
        number = optimizers.index(optimizer) if optimizer in optimizers else 0
        suffix = f"/{number}" if len(optimizers) > 1 and optimizer in optimizers else ""
        if "lr" in optimizer.param_groups[0]:
            self._optimizer_values[f"lr{suffix}"] = optimizer.param_groups[0]["lr"]
        if self._logs_optimizers or self.measures_gradients:
            gradients = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
            dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in gradients if grad is not None]
            norm = torch.nn.utils.get_total_norm(dense)
            scaler = self.module.trainer.scaler
            if scaler is not None and scaler.is_enabled() and getattr(optimizer, "_step_supports_amp_scaling", False):
                norm = norm / scaler._scale  # A fused optimiser unscales the gradient itself.
            self.gradient_norms[number] = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
            if self._logs_optimizers:
                self._optimizer_values[f"grad_norm{suffix}"] = self.gradient_norms[number]

    def optimizer_values(self) -> dict[str, float]:
        return {name: float(value) for name, value in self._optimizer_values.items()}

    @property
    def in_micro_batch(self) -> bool:
        return self._current is not None

    def refuse_inside_loop(self, what: str) -> None:
        if self.in_micro_batch and not self.is_stock_manual:
            raise InputError(f"{what} before `for batch in step.micro_batches():` had run to its end.")
