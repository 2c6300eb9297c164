"""The sparse autoencoder: top-k (Gao and others, 2024) or ReLU under an L1 penalty (Bricken and others, 2023)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from koja.errors import InputError, check_counts, check_number, suggest

_KINDS = ("top_k", "l1")


class Coded(NamedTuple):
    """All in standardised units."""

    reconstruction: Tensor
    values: Tensor
    """[tokens, k] for top-k, and otherwise [tokens, latents]."""
    indices: Tensor | None
    """The latent of each value, for top-k."""
    scores: Tensor
    """Every latent's value before the ReLU and the choice. It has no gradient."""


class SparseAutoencoder(nn.Module):
    """`encode` and `decode` work in the language model's own units. Inside, activations are standardised.

    Args:
        mean: Taken from the activations first. Its length is their width.
        scale: They are then divided by this one number, so directions stay as they are.
    """

    def __init__(
        self, mean: Sequence[float], scale: float = 1.0, *, latents: int, kind: str = "top_k", k: int = 10
    ) -> None:
        super().__init__()
        if kind not in _KINDS:
            raise InputError(f"There is no model.network.kind={kind}.{suggest(kind, _KINDS)}")
        check_counts("model.network", latents=latents)
        check_number("model.network.k", k, whole=True, at_least=1, at_most=latents if kind == "top_k" else None)
        self.kind, self.k, self.scale, self.latents = kind, k, scale, latents
        self.mean = nn.Buffer(torch.tensor(mean, dtype=torch.float32), persistent=False)
        self.directions = nn.Parameter(functional.normalize(torch.randn(latents, len(mean))))
        """The decoder: one unit vector for each latent."""
        self.decoder_bias = nn.Parameter(torch.zeros(len(mean)))
        self.encoder = nn.Linear(len(mean), latents)
        with torch.no_grad():
            self.encoder.weight.copy_(self.directions * (1 if kind == "top_k" else min(1, len(mean) / latents)))
            self.encoder.bias.zero_()

    def standardise(self, activations: Tensor) -> Tensor:
        return (activations.float() - self.mean) / self.scale

    def forward(self, inputs: Tensor) -> Coded:
        """From standardised [tokens, width]."""
        if self.kind == "l1":
            values = (scores := self.encoder(inputs)).relu()
            return Coded(values @ self.directions + self.decoder_bias, values, None, scores.detach())
        with torch.no_grad():
            scores = self.encoder(inputs).float()
            chosen, indices = scores.topk(self.k, sorted=False)
        values = self.differentiable(inputs, chosen, indices).relu()
        return Coded(self.combine(values, indices) + self.decoder_bias, values, indices, scores)

    def differentiable(self, inputs: Tensor, scores: Tensor, indices: Tensor) -> Tensor:
        """A few scores for each token, joined to the encoder by a backward pass that touches only their rows."""
        return _ChosenScores.apply(self.encoder.weight, self.encoder.bias, inputs, scores, indices)

    def combine(self, values: Tensor, indices: Tensor) -> Tensor:
        return functional.embedding_bag(indices, self.directions, mode="sum", per_sample_weights=values)

    def encode(self, activations: Tensor) -> Tensor:
        """[..., width] to [..., latents]."""
        scores = self.encoder(self.standardise(activations))
        if self.kind == "top_k":
            chosen, indices = scores.topk(self.k, sorted=False)
            scores = torch.zeros_like(scores).scatter_(-1, indices, chosen)
        return scores.relu() * self.scale

    def decode(self, latents: Tensor) -> Tensor:
        return latents @ self.directions + self.decoder_bias * self.scale + self.mean

    def firings(self, coded: Coded) -> Tensor:
        """For each latent, on how many tokens it is above zero."""
        if coded.indices is None:
            return (coded.values > 0).sum(0)
        counts = coded.indices.new_zeros(self.latents)
        return counts.index_add_(0, coded.indices.flatten(), (coded.values > 0).flatten().long())

    @torch.no_grad()
    def keep_gradient_tangent(self) -> None:
        """Or Adam would count a change of length that `renormalise` then undoes."""
        if (gradient := self.directions.grad) is not None:
            gradient.addcmul_(self.directions, torch.linalg.vecdot(gradient, self.directions)[:, None], value=-1)

    @torch.no_grad()
    def renormalise(self) -> None:
        self.directions.div_(self.directions.norm(dim=1, keepdim=True))


class _ChosenScores(torch.autograd.Function):
    """The dense backward pass would multiply by zeros for all but k in thousands. Inputs get no gradient."""

    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor, inputs: Tensor, scores: Tensor, indices: Tensor) -> Tensor:
        context.save_for_backward(inputs, indices)
        context.latents = len(weight)
        return scores.to(weight.dtype, copy=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, indices = context.saved_tensors
        latents, order = indices.flatten().sort(stable=True)
        offsets = torch.searchsorted(latents, torch.arange(context.latents, device=latents.device))
        tokens, weights = order // indices.shape[1], gradient.flatten()[order]
        of_weight, of_bias = (
            functional.embedding_bag(tokens, own, offsets, mode="sum", per_sample_weights=weights)
            for own in (inputs, inputs.new_ones(len(inputs), 1))
        )
        return of_weight, of_bias[:, 0], None, None, None
