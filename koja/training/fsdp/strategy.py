"""The strategy for FSDP, which goes back to a plain module for validating and exporting."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from koja.errors import InputError
from koja.runs.background import spare_copy
from koja.runs.checkpoint_format import large_tensors, optimizer_states, read_parts_of
from koja.training.fsdp.cutting import slice_like
from koja.training.fsdp.forms import Shards
from koja.training.fsdp.guard import SliceGuard
from koja.training.step.strategy import DistributedStepping


class ShardedStepping(DistributedStepping):
    """The strategy for FSDP. Unless they are sharded, its checkpoints hold whole tensors."""

    shards: Shards | None = None

    def model_to_device(self) -> None:
        """Do nothing. Each block moves as it is cut, so that the device never holds all of them."""

    def configure_ddp(self) -> None:
        super().configure_ddp()
        assert self.lightning_module is not None
        self.shards = Shards(self.lightning_module, self.world_size, self.root_device)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._for_saving(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        stored: dict[str, Any] = super().optimizer_state(optimizer)
        return stored | {"state": {place: self._for_saving(state) for place, state in stored["state"].items()}}

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        assert self.lightning_module is not None
        unread = [key for key, (table, name) in large_tensors(checkpoint).items() if table[name].is_meta]
        for optimizer, stored in zip(self.optimizers, optimizer_states(checkpoint), strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for place, state in stored["state"].items():
                state.update({name: _state_like(weights[place], value) for name, value in state.items()})
        read_parts_of(checkpoint, Path(str(self.lightning_module.trainer.ckpt_path)), unread)
        for optimizer, stored in zip(self.optimizers, optimizer_states(checkpoint), strict=True):
            optimizer.load_state_dict(stored)

    def unshard(self) -> None:
        assert self.shards is not None
        self.shards.unshard()

    def on_validation_end(self) -> None:
        """Shard the module again. Lightning calls this after the module's and the callbacks' hooks of this name."""
        assert self.shards is not None
        self.shards.reshard(self.runner.stage.tick)

    def help_other_ranks(self) -> None:
        assert self.shards is not None
        self.shards.lend()

    def guarding(self) -> AbstractContextManager[Any]:
        return SliceGuard()

    def training_step(self, *args: Any) -> Any:
        assert self.shards is not None
        self.shards.is_in_step = True
        output = super().training_step(*args)
        self.shards.is_in_step = False
        self.shards.compare_ranks()
        return output

    def teardown(self) -> None:
        self.optimizers = []  # Their sharded state cannot move to the CPU.
        if self.shards is None or (self.shards.is_plain and self.shards.has_whole_model):
            super().teardown()

    def _for_saving(self, state: dict[str, Any]) -> dict[str, Any]:
        """Gather the sharded tensors one at a time. Only rank 0 keeps them."""
        saved = state.copy()
        for name, value in state.items():
            if isinstance(value, DTensor) and not self._keeps_slices:
                whole = value.full_tensor()
                saved[name] = spare_copy(whole) if self.is_global_zero else None
        if hasattr(state, "_metadata"):  # This holds the layers' versions.
            saved._metadata = state._metadata  # type: ignore[attr-defined]
        return saved


class UnshardCallback(Callback):
    """Ranks validate different numbers of batches, and rank 0 exports alone, so both need the plain module."""

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                raise InputError(f"{type(callback).__name__} keeps a whole copy of the model. Use trainer=ddp for it.")

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.strategy.unshard()  # type: ignore[attr-defined]

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.strategy.shards.end()  # type: ignore[attr-defined]


def _state_like(weight: Any, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.is_meta:  # It is still to be read from a sharded checkpoint's parts.
        is_cut = value.shape == weight.shape
        return torch.empty_like(weight, dtype=value.dtype) if is_cut else torch.empty_like(value, device="cpu")
    return slice_like(weight, value) if value.shape == weight.shape else value
