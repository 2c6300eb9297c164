"""The sparse autoencoder.

It is top-k (Gao and others, 2024), BatchTopK (Bussmann, Leask and Nanda, 2024), or a ReLU under an L1 penalty
(Bricken and others, 2023).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from koja.errors import InputError, check_counts, check_number, suggest

_KINDS = ("top_k", "batch_top_k", "l1")


class Coded(NamedTuple):
    """All in standardised units."""

    reconstruction: Tensor
    values: Tensor
    """[tokens, k] for top-k, one flat list for BatchTopK, and [tokens, latents] under L1."""
    indices: Tensor | None
    """The latent of each value, unless under L1."""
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
        check_number("model.network.k", k, whole=True, at_least=1, at_most=None if kind == "l1" else latents)
        self.kind, self.k, self.scale, self.latents = kind, k, scale, latents
        self.mean = nn.Buffer(torch.tensor(mean, dtype=torch.float32), persistent=False)
        self.directions = nn.Parameter(functional.normalize(torch.randn(latents, len(mean))))
        """The decoder: one unit vector for each latent."""
        self.decoder_bias = nn.Parameter(torch.zeros(len(mean)))
        self.encoder = nn.Linear(len(mean), latents)
        with torch.no_grad():
            self.encoder.weight.copy_(self.directions * (min(1, len(mean) / latents) if kind == "l1" else 1))
            self.encoder.bias.zero_()
        if kind == "batch_top_k":
            self.threshold = nn.Buffer(torch.zeros(()))
            """Outside training, a latent fires if its score is above this."""

    def standardise(self, activations: Tensor) -> Tensor:
        return (activations.float() - self.mean) / self.scale

    def forward(self, inputs: Tensor) -> Coded:
        """From standardised [tokens, width]."""
        if self.kind == "l1":
            values = (scores := self.encoder(inputs)).relu()
            return Coded(values @ self.directions + self.decoder_bias, values, None, scores.detach())
        scores = self.scores(inputs)
        if self.kind == "batch_top_k":
            return self.code_above(inputs, scores, self.threshold)
        chosen, indices = scores.topk(self.k, sorted=False)
        values = self.differentiable(inputs, chosen, indices).relu()
        return Coded(self.combine(values, indices) + self.decoder_bias, values, indices, scores)

    @torch.no_grad()
    def scores(self, inputs: Tensor) -> Tensor:
        return self.encoder(inputs).float()

    def code_above(self, inputs: Tensor, scores: Tensor, threshold: Tensor) -> Coded:
        """Keep the scores above a threshold, however many of them a token has."""
        tokens, indices = (scores > threshold).nonzero(as_tuple=True)
        weights = self.encoder.weight, self.encoder.bias
        values = _ChosenScores.apply(*weights, inputs, scores[tokens, indices], indices, tokens)
        offsets = torch.searchsorted(tokens.contiguous(), torch.arange(len(inputs), device=tokens.device))
        return Coded(self.combine(values, indices, offsets) + self.decoder_bias, values, indices, scores)

    def differentiable(self, inputs: Tensor, scores: Tensor, indices: Tensor) -> Tensor:
        """A few scores for each token, joined to the encoder by a backward pass that touches only their rows."""
        tokens = torch.arange(len(inputs), device=inputs.device).repeat_interleave(indices.shape[1])
        return _ChosenScores.apply(self.encoder.weight, self.encoder.bias, inputs, scores, indices, tokens)

    def combine(self, values: Tensor, indices: Tensor, offsets: Tensor | None = None) -> Tensor:
        return functional.embedding_bag(indices, self.directions, offsets, mode="sum", per_sample_weights=values)

    def encode(self, activations: Tensor) -> Tensor:
        """[..., width] to [..., latents]."""
        scores = self.encoder(self.standardise(activations))
        if self.kind == "top_k":
            chosen, indices = scores.topk(self.k, sorted=False)
            scores = torch.zeros_like(scores).scatter_(-1, indices, chosen)
        if self.kind == "batch_top_k":
            scores = scores * (scores > self.threshold)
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
    def forward(
        context: Any, weight: Tensor, bias: Tensor, inputs: Tensor, scores: Tensor, indices: Tensor, tokens: Tensor
    ) -> Tensor:
        context.save_for_backward(inputs, indices, tokens)
        context.latents = len(weight)
        return scores.to(weight.dtype, copy=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, indices, tokens = context.saved_tensors
        latents, order = indices.flatten().sort(stable=True)
        offsets = torch.searchsorted(latents, torch.arange(context.latents, device=latents.device))
        tokens, weights = tokens[order], gradient.flatten()[order]
        of_weight, of_bias = (
            functional.embedding_bag(tokens, own, offsets, mode="sum", per_sample_weights=weights)
            for own in (inputs, inputs.new_ones(len(inputs), 1))
        )
        return of_weight, of_bias[:, 0], None, None, None, None
