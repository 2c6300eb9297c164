"""The frozen pretrained weights, which checkpoints leave out because the network's constructor loads them."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from koja.contract import LayerOffer
from koja.data.cache import Pieces, digest
from koja.distributed.blocks import whole
from koja.errors import InputError


def frozen_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights without `requires_grad` that lie within any layer that sets `is_pretrained = True`."""
    return {
        name: parameter
        for prefix, layer in module.named_modules()
        if LayerOffer.of(layer).is_pretrained is True
        for name, parameter in layer.named_parameters(prefix, remove_duplicate=False)
        if not parameter.requires_grad
    }


def digest_of(weights: Mapping[str, Tensor], stored: str | None = None) -> str | None:
    """Return the digest of some weights, if there are any, and refuse them if a `stored` one differs."""
    raw = [
        Pieces((weight.numel() * weight.element_size(),), np.dtype(np.uint8), partial(_bytes_of, weight))
        for weight in weights.values()
    ]
    present = digest(*raw) if raw else None
    if stored not in (None, present):
        raise InputError("The frozen pretrained weights are not those that this run began with.")
    return present


def _bytes_of(weight: Tensor) -> list[np.ndarray]:
    return [whole(weight.detach()).cpu().reshape(-1).view(torch.uint8).numpy()]
