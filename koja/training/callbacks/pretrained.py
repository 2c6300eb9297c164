"""Keeps frozen pretrained weights out of checkpoints, since the network's constructor loads them at every start."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from koja.distributed.blocks import local_shard, whole
from koja.runs.checkpoint_format import is_kojas, leave_out_weights, weights
from koja.runs.pretrained import digest_of, frozen_weights

_SAMPLED_VALUES = 1024


class LeaveOutPretrained(Callback):
    """A checkpoint keeps a digest in place of these weights, and is refused if those that are loaded later differ."""

    def __init__(self, module: LightningModule, stored_digest: str | None) -> None:
        self.weights: dict[str, Tensor] = {**frozen_weights(module)}
        self.left_out = set(self.weights)
        """The names of those weights that the checkpoint, if one is loaded, does not hold."""
        self._samples = {name: _sample(whole(weight.detach())) for name, weight in self.weights.items()}
        self.digest = digest_of(self.weights, stored_digest)
        if stored_digest is not None:
            module.register_load_state_dict_pre_hook(self._supply)

    def _supply(self, module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        self.left_out = self.weights.keys() - state.keys()
        state |= {name: self.weights[name] for name in self.left_out}
        # WeightAveraging loads the average of every weight first, and only then the trained ones.
        self.weights |= {name: weight.clone() for name, weight in self.weights.items() if name not in self.left_out}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Under FSDP these are other objects by now, and the first ones would keep whole copies alive.
        self.weights = {name: weight for name, weight in frozen_weights(module).items() if name in self.left_out}
        self._samples_of_slices = {name: _sample(local_shard(weight)) for name, weight in self.weights.items()}

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Optimizer) -> None:
        """Never again leave out a weight that has been trained, even if it is frozen again later."""
        self.weights = {name: weight for name, weight in self.weights.items() if not weight.requires_grad}

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if is_kojas(checkpoint) and trainer.is_global_zero:
            saved, frozen = weights(checkpoint), self.weights.keys() & frozen_weights(module).keys()
            leave_out_weights(checkpoint, [name for name in frozen if self._is_unchanged(name, saved[name])])

    def _is_unchanged(self, name: str, weight: Tensor) -> bool:
        """Notice a change that no optimiser made, as in a momentum teacher. Comparing all values would be slow."""
        samples = self._samples if (own := local_shard(weight)) is weight else self._samples_of_slices
        return torch.equal(_sample(own), samples[name].to(weight.dtype))


def _sample(weight: Tensor) -> Tensor:
    stride = weight.numel() // _SAMPLED_VALUES | 1  # An odd stride does not stay in one column of a usual matrix.
    return weight.detach().reshape(-1)[::stride].to("cpu", copy=True)
