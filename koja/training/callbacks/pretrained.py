"""Keeps frozen pretrained weights out of checkpoints: the network's constructor loads them again on every start."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import nn

from koja.data.cache import digest
from koja.errors import InputError


def frozen_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Those without `requires_grad`, within any layer that sets `is_pretrained = True`."""
    return {
        name: parameter
        for prefix, layer in module.named_modules()
        if getattr(layer, "is_pretrained", False) is True
        for name, parameter in layer.named_parameters(prefix, remove_duplicate=False)
        if not parameter.requires_grad
    }


class LeaveOutPretrained(Callback):
    """A checkpoint keeps a digest in their place, and is refused if the weights that are loaded later differ."""

    def __init__(self, module: LightningModule, stored_digest: str | None) -> None:
        self.weights = frozen_weights(module)
        self.names = set(self.weights)
        raw = [weight.detach().cpu().reshape(-1).view(torch.uint8).numpy() for weight in self.weights.values()]
        self.digest = digest(*raw)
        if stored_digest not in (None, self.digest):
            raise InputError("The frozen pretrained weights are not those that this run began with.")
        if stored_digest is not None:
            module.register_load_state_dict_pre_hook(self._supply)

    def _supply(self, module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        state |= {name: weight for name, weight in self.weights.items() if name not in state}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.weights = {}  # a checkpoint is loaded by now, and under fsdp these would keep whole copies alive

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.names:
            checkpoint["koja"]["pretrained"] = self.digest
        for name in self.names & frozen_weights(module).keys():
            del checkpoint["state_dict"][name]
