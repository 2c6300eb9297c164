"""Lightning strategies under which one batch is one whole step, run as micro-batches."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import CheckpointIO
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor
from torch.optim import Optimizer

from koja.data.step import Step
from koja.distributed.ranks import Ranks
from koja.errors import InputError
from koja.runs import checkpoints
from koja.training.step.gradients import Gradients, give_gradients, separate_gradients, take_gradients
from koja.training.step.micro_batches import MicroBatchRunner

log = logging.getLogger(__name__)
_Base = Strategy if TYPE_CHECKING else object


class _Stepping(_Base):  # type: ignore[misc, valid-type]
    runner: MicroBatchRunner
    _summed: Gradients | None = None
    _has_skipped = False

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self.runner.attach(self.lightning_module)
        # A float16 scaler sets itself up at its first loss, which a rank without micro-batches never has.
        if (scaler := getattr(self.precision_plugin, "scaler", None)) is not None:
            scaler.scale(torch.zeros((), device=self.root_device))

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        # Micro-batches move one by one, inside their keyed randomness.
        return batch if isinstance(batch, Step) else super().batch_to_device(batch, device, dataloader_idx)

    def training_step(self, step: Step, *rest: Any) -> Any:
        module = self.lightning_module
        self.runner.begin(step)
        if not module.automatic_optimization:
            output = super().training_step(step, *rest)
            self.runner.refuse_inside_loop("training_step returned")
            return output
        take_gradients(self.runner.parameters)  # the previous step's
        for batch in step.micro_batches():
            output = super().training_step(batch, *rest)
            loss, weight = (output.get("loss"), output.get("weight")) if isinstance(output, Mapping) else (output, None)
            if isinstance(loss, Tensor):
                self.backward(loss, self.optimizers[0], weight=weight)
            elif output is not None or self.runner.is_sharded:
                raise InputError(
                    "training_step must return a loss, a dict with 'loss' and perhaps 'weight', or, but not under "
                    "fsdp, None."
                )
            elif not self._has_skipped:
                self._has_skipped = True
                log.warning("training_step returned None, so nothing is learnt from that micro-batch.")
        module.log("loss", self.runner.losses.mean, prog_bar=True)
        # Lightning zeroes the gradients next and then calls `backward`, which is when these are handed back.
        self._summed = take_gradients(self.runner.parameters)
        return self.runner.losses.mean.float()

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        weight = kwargs.pop("weight", None)
        if self._summed is not None:
            give_gradients(self.runner.parameters, self._summed)
            self._summed = None
        elif not self.runner.in_micro_batch:
            super().backward(closure_loss, optimizer, *args, **kwargs)
        elif (weighted := self.runner.weigh(closure_loss, weight)) is not None:
            weighted = self.precision_plugin.pre_backward(weighted, self.lightning_module)
            self.precision_plugin.backward(weighted, self.lightning_module, optimizer, *args, **kwargs)
            if not self.runner.is_sharded:  # FSDP has copied them
                separate_gradients(self.runner.parameters)
        return closure_loss.detach()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        self.runner.refuse_inside_loop("An optimiser stepped")
        return super().optimizer_step(*args, **kwargs)

    def validation_step(self, step: Step, *rest: Any) -> Any:
        return self._judge(super().validation_step, step, rest)

    def test_step(self, step: Step, *rest: Any) -> Any:
        return self._judge(super().test_step, step, rest)

    def _judge(self, judge: Callable[..., Any], step: Step, rest: tuple[Any, ...]) -> Any:
        output = None
        for micro in step.share:
            with self.runner.entering(micro, "validation") as batch:
                output = judge(batch, *([micro.slot] if rest else []))
        return output


class SingleStepping(_Stepping, SingleDeviceStrategy):
    pass


class DistributedStepping(_Stepping, DDPStrategy):
    def _configure_launcher(self) -> None:
        """The ranks are running already, and Lightning's launcher would change their thread count."""

    def configure_ddp(self) -> None:
        """Start every rank from rank 0's weights, as the wrapper that this replaces would."""
        assert self.lightning_module is not None
        for tensor in self.lightning_module.state_dict().values():
            if isinstance(tensor, Tensor):
                dist.broadcast(shared := tensor.contiguous(), src=0)
                tensor.copy_(shared)


class AtomicCheckpointIO(CheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # `save_hyperparameters` keeps whatever a module was built with. The run's config has all of it anyway.
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            if key in checkpoint:
                checkpoint[key] = {name: value for name, value in checkpoint[key].items() if _is_plain(value)}
                checkpoint.pop(f"{key.removesuffix('hyper_parameters')}hparams_type", None)
        checkpoints.write(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return checkpoints.read(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class StartedRanks(LightningEnvironment):
    """Tells Lightning that the ranks exist, so that it neither starts processes nor requeues jobs."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self.ranks.size

    def global_rank(self) -> int:
        return self.ranks.rank

    def local_rank(self) -> int:
        return self.ranks.local_rank

    def node_rank(self) -> int:
        return self.ranks.rank // self.ranks.local_size

    def teardown(self) -> None:
        pass


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, [*value, *value.values()]))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str)
