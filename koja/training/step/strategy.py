"""The Lightning strategies that run a step: micro-batches, forward, backward, the sum over ranks, and the optimiser."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor
from torch.optim import Optimizer

from koja.data.step import Step
from koja.distributed.blocks import is_slice
from koja.errors import InputError
from koja.training.step.gradients import Gradients, give_gradients, separate_gradients, take_gradients
from koja.training.step.micro_batches import MicroBatchRunner

log = logging.getLogger(__name__)
_Base = Strategy if TYPE_CHECKING else object


class _Stepping(_Base):  # type: ignore[misc, valid-type]
    """A mixin under which each of Lightning's batches is one whole `Step`."""

    runner: MicroBatchRunner
    _summed: Gradients | None = None
    _has_warned = _keeps_slices = False

    def training_step(self, step: Step, *rest: Any) -> Any:
        runner = self.runner
        runner.begin_training_step()
        if not self.lightning_module.automatic_optimization:
            return self._manual_training_step(step, *rest)
        previous = take_gradients(runner.parameters)
        if not runner.keeps_gradients:
            previous.clear()  # Lightning would zero them in a moment, and the memory is better used now.
        outputs: list[Any] = []
        # 1. Take this rank's micro-batches one by one.
        for batch in step.micro_batches():
            # 2. Run the forward pass. As in Lightning, gradients that it leaves behind are dropped.
            summed = {} if runner.keeps_gradients or not outputs else take_gradients(runner.parameters)
            outputs.append(output := super().training_step(batch, *rest))
            if not runner.keeps_gradients:
                take_gradients(runner.parameters)
                give_gradients(runner.parameters, summed)
            loss, weight = self._loss_and_weight(output)
            # 3. Run the backward pass.
            if loss is not None and not self.lightning_module.trainer.fit_loop._skip_backward:
                self._backward_micro_batch(loss, weight, self.optimizers[0])
        # 4. The end of that loop has summed the gradients over all ranks, in `MicroBatchRunner._sum_over_ranks`.
        runner.metrics.log_loss(runner.losses.mean)
        # 5. Lightning now zeroes the gradients, calls `backward` to get these back, clips, and steps the optimiser.
        self._summed = take_gradients(runner.parameters)
        give_gradients(runner.parameters, previous)
        return _joined(outputs) | {"loss": runner.losses.mean.float()}

    def _manual_training_step(self, step: Step, *rest: Any) -> Any:
        if self.runner.is_stock_manual:
            with self.runner.whole_step(step) as batch:
                return super().training_step(batch, *rest)
        output = super().training_step(step, *rest)  # The module writes the loop over the micro-batches itself.
        self.runner.refuse_inside_loop("training_step returned")
        return output

    def _loss_and_weight(self, output: Any) -> tuple[Tensor | None, Any]:
        loss, weight = (output.get("loss"), output.get("weight")) if isinstance(output, Mapping) else (output, None)
        if not isinstance(loss, Tensor) and (output is not None or self.runner.is_sharded):
            raise InputError(
                "training_step must return a loss, a dict with 'loss' and perhaps 'weight', or, but not under "
                "fsdp, None."
            )
        if loss is None and not self._has_warned:
            self._has_warned = True
            log.warning("training_step returned None, so nothing is learnt from that micro-batch.")
        return loss, weight

    def _backward_micro_batch(self, loss: Tensor, weight: Any, *args: Any, **kwargs: Any) -> None:
        if (weighted := self.runner.weigh(loss, weight)) is not None:
            weighted = self.precision_plugin.pre_backward(weighted, self.lightning_module)
            with self.runner.around_backward():
                self.precision_plugin.backward(weighted, self.lightning_module, *args, **kwargs)
            if not self.runner.is_sharded:  # FSDP has copied the gradients already.
                separate_gradients(self.runner.parameters)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        """Lightning calls this after an automatic `training_step`, and for each `manual_backward`."""
        weight = kwargs.pop("weight", None)
        if self._summed is not None:
            give_gradients(self.runner.parameters, self._summed)
            self._summed = None
            self.runner.call_after_backward()
        elif self.runner.in_micro_batch:
            with self.runner.summing_at_once() if self.runner.is_stock_manual else nullcontext():
                self._backward_micro_batch(closure_loss, weight, optimizer, *args, **kwargs)
        else:
            super().backward(closure_loss, optimizer, *args, **kwargs)
        return closure_loss.detach()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        self.runner.refuse_inside_loop("An optimiser stepped")
        return super().optimizer_step(*args, **kwargs)

    @contextmanager
    def saving(self, *, keeps_slices: bool) -> Iterator[None]:
        """Wrap the making of a run's checkpoint in this. One that the user's code saves always has whole tensors."""
        self._keeps_slices = keeps_slices
        try:
            yield
        finally:
            self._keeps_slices = False

    def guarding(self) -> AbstractContextManager[Any]:
        """Wrap the user's hooks in this, which under FSDP refuses what would go wrong on a slice of a weight."""
        return nullcontext()

    def help_other_ranks(self) -> None:
        """Call this in a validation before waiting for the other ranks, which may need this rank's slices."""

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self.runner.attach()
        # A float16 scaler sets itself up at its first loss, which a rank without micro-batches never has.
        if (scaler := getattr(self.precision_plugin, "scaler", None)) is not None:
            scaler.scale(torch.zeros((), device=self.root_device))


def _joined(outputs: list[Any]) -> dict[str, Any]:
    """Join what the micro-batches returned beside their losses, as far as it can be joined, for on_train_batch_end."""
    extras = [output for output in outputs if isinstance(output, Mapping)]
    if len(extras) <= 1:
        return dict(*extras)
    joined: dict[str, Any] = {}
    for name in extras[0].keys() - {"loss", "weight"}:
        parts = [extra[name] for extra in extras if name in extra]
        if all(isinstance(part, list) for part in parts):
            joined[name] = [item for part in parts for item in part]
        elif all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts):
            parts = [part.detach() for part in parts]
            joined[name] = torch.cat(parts) if parts[0].ndim else torch.stack(parts).float().mean()
    return joined


class SingleStepping(_Stepping, SingleDeviceStrategy):
    pass


class DistributedStepping(_Stepping, DDPStrategy):
    def _configure_launcher(self) -> None:
        """Do nothing. The ranks are running already, and Lightning's launcher would change their thread count."""

    def configure_ddp(self) -> None:
        """Start every rank from rank 0's weights, in place of wrapping the module in DistributedDataParallel."""
        assert self.lightning_module is not None
        for tensor in self.lightning_module.state_dict().values():
            if isinstance(tensor, Tensor) and not is_slice(tensor):
                dist.broadcast(shared := tensor.to(self.root_device).contiguous(), src=0)
                tensor.copy_(shared)
