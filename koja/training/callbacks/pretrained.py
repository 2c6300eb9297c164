"""Keeps frozen pretrained weights out of checkpoints, since the network's constructor loads them at every start."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import nn

from koja.contract import LayerOffer
from koja.data.cache import digest
from koja.errors import InputError
from koja.runs.checkpoint_format import leave_out_weights


def frozen_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights without `requires_grad` that lie within any layer that sets `is_pretrained = True`."""
    return {
        name: parameter
        for prefix, layer in module.named_modules()
        if LayerOffer.of(layer).is_pretrained is True
        for name, parameter in layer.named_parameters(prefix, remove_duplicate=False)
        if not parameter.requires_grad
    }


class LeaveOutPretrained(Callback):
    """A checkpoint keeps a digest in place of these weights, and is refused if those that are loaded later differ."""

    def __init__(self, module: LightningModule, stored_digest: str | None) -> None:
        self.weights = frozen_weights(module)
        self.names = set(self.weights)
        raw = [weight.detach().cpu().reshape(-1).view(torch.uint8).numpy() for weight in self.weights.values()]
        self.digest = digest(*raw) if raw else None
        if stored_digest not in (None, self.digest):
            raise InputError("The frozen pretrained weights are not those that this run began with.")
        if stored_digest is not None:
            module.register_load_state_dict_pre_hook(self._supply)

    def _supply(self, module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        state |= {name: weight for name, weight in self.weights.items() if name not in state}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.weights = {}  # They have been supplied by now, and under FSDP they would keep whole copies alive.

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        leave_out_weights(checkpoint, self.names & frozen_weights(module).keys())
