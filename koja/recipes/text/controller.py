"""A sparse autoencoder as a hook."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from koja.errors import check_number
from koja.hooks import Controller
from koja.recipes.text.autoencoder import SparseAutoencoder


class SaeController(Controller):
    """Encodes the activation, scales and shifts the latents that are named, and decodes.

    Args:
        keep_error: Add back what the autoencoder fails to reconstruct, so that without a change nothing changes.
        skip_first: Leave each sequence's first position, which it was not trained on, as it is. This is for whole
            sequences: with a cache, every new token is a first position.
    """

    def __init__(
        self,
        autoencoder: SparseAutoencoder,
        layer: str | int,
        *,
        scales: Mapping[int, float] | None = None,
        shifts: Mapping[int, float] | None = None,
        keep_error: bool = True,
        skip_first: bool = False,
        **hook: Any,
    ) -> None:
        super().__init__(layer, **hook)
        self.autoencoder, self.keep_error, self.skip_first = autoencoder, keep_error, skip_first
        self.scales, self.shifts = dict(scales or {}), dict(shifts or {})
        for feature, amount in [*self.scales.items(), *self.shifts.items()]:
            check_number("feature", feature, whole=True, at_least=0, below=autoencoder.latents)
            check_number(f"The change to feature {feature}", amount)

    def modify_activations(self, module: nn.Module, inputs: Any, output: Any) -> Tensor:
        activation = output if self.moment == "forward" else inputs
        autoencoder, result = self.autoencoder, activation
        if self.scales or not self.keep_error:
            latents = autoencoder.encode(activation)
            result = activation if self.keep_error else autoencoder.decode(latents)
            for feature, scale in self.scales.items():
                result = result + (scale - 1) * latents[..., feature, None] * autoencoder.directions[feature]
        # Decoding is linear, so a change to a latent is a step along its direction, and no change is exactly none.
        for feature, shift in self.shifts.items():
            result = result + shift * autoencoder.directions[feature]
        result = result.to(activation.dtype)
        return torch.cat([activation[..., :1, :], result[..., 1:, :]], -2) if self.skip_first else result
