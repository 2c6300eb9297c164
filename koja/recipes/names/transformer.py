"""The reference networks: Transformers, for a GPU."""

from typing import Any

import torch
from torch import Tensor, nn

from koja.errors import InputError, check_counts, check_number
from koja.recipes.names.autoencoders import Autoencoder, choose_tokens, on_sphere, positions
from koja.recipes.names.diffusion import Bridge, level_features
from koja.recipes.names.spelling import AGE_GROUPS
from koja.recipes.names.tokens import END, PAD, SEPARATOR
from koja.system.devices import is_free_to_read

_LEVEL_FEATURES = 16


def _layer_options(width: int, heads: int, dropout: float) -> dict[str, Any]:
    check_counts("network", width=width, heads=heads)
    check_number("A network's dropout", dropout, at_least=0, below=1)
    if width % heads:
        raise InputError(f"The network's width, {width}, must be a multiple of its heads, {heads}.")
    return {
        "dim_feedforward": 4 * width,
        "dropout": dropout,
        "activation": "gelu",
        "batch_first": True,
        "norm_first": True,
    }


def _decoder(width: int, heads: int, layers: int, dropout: float) -> nn.ModuleList:
    """Built layer by layer: nn.TransformerDecoder would start them all from the same weights."""
    options = _layer_options(width, heads, dropout)
    return nn.ModuleList(nn.TransformerDecoderLayer(width, heads, **options) for _ in range(layers))


def _places(count: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(count, width) * 0.5)


class TransformerAutoencoder(Autoencoder):
    """Learned queries read the name into latent vectors; a causal decoder attends to them and to the age."""

    def __init__(
        self,
        language: str,
        spec: dict[str, Any],
        latent_vectors: int,
        latent_width: int = 128,
        width: int = 128,
        heads: int = 8,
        encoder_layers: int = 6,
        decoder_layers: int = 6,
        dropout: float = 0.1,
    ) -> None:
        super().__init__(language, spec, latent_vectors, latent_width)
        check_counts(f"network.{language}", encoder_layers=encoder_layers, decoder_layers=decoder_layers)
        options = _layer_options(width, heads, dropout)
        self.tokens = nn.Embedding(len(self.vocabulary), width)
        self.ages = nn.Embedding(AGE_GROUPS, width)
        self.positions = _places(self.max_tokens + 1, width)
        self.queries = _places(latent_vectors, width)
        self.encoder = nn.ModuleList(nn.TransformerEncoderLayer(width, heads, **options) for _ in range(encoder_layers))
        self.to_latent = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, latent_width))
        self.from_latent = nn.Linear(latent_width, width)
        self.decoder = _decoder(width, heads, decoder_layers, dropout)
        self.to_logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(self.vocabulary)))

    def encode(self, tokens: Tensor, ages: Tensor) -> Tensor:
        spelt = self.tokens(tokens) + self.positions[: tokens.shape[1]]
        hidden = torch.cat([self.queries + self.ages(ages)[:, None], spelt], dim=1)
        ignored = nn.functional.pad(tokens == PAD, (self.latent_vectors, 0))
        for layer in self.encoder:
            hidden = layer(hidden, src_key_padding_mask=ignored)
        return on_sphere(self.to_latent(hidden[:, : self.latent_vectors]))

    def logits(self, latents: Tensor, ages: Tensor, tokens: Tensor) -> Tensor:
        return self.to_logits(self._read(latents, ages, tokens[:, :-1])[positions(tokens)])

    @torch.no_grad()
    def decode(self, latents: Tensor, ages: Tensor) -> Tensor:
        tokens = ages.new_empty(len(ages), 0)
        ended = torch.zeros_like(ages, dtype=torch.bool)
        chosen = torch.full_like(ages, SEPARATOR)
        while tokens.shape[1] < self.max_tokens and not (is_free_to_read(ended) and ended.all()):
            logits = self.to_logits(self._read(latents, ages, tokens)[:, -1])
            chosen = choose_tokens(logits, chosen).masked_fill(ended, PAD)
            tokens = torch.cat([tokens, chosen[:, None]], dim=1)
            ended |= chosen == END
        return torch.cat([tokens, torch.where(ended, PAD, END)[:, None]], dim=1)

    def _read(self, latents: Tensor, ages: Tensor, written: Tensor) -> Tensor:
        """[B, L + 1, width]. The age stands in for a start token."""
        hidden = torch.cat([self.ages(ages)[:, None], self.tokens(written)], dim=1)
        hidden = hidden + self.positions[: hidden.shape[1]]
        memory = self.from_latent(latents) + self.queries
        causal = nn.Transformer.generate_square_subsequent_mask(hidden.shape[1], device=hidden.device)
        for layer in self.decoder:
            hidden = layer(hidden, memory, tgt_mask=causal, tgt_is_causal=True)
        return hidden


class TransformerBridge(Bridge):
    """A decoder over the noisy latent vectors that attends to the guide's, and to the age."""

    def __init__(
        self,
        source: Autoencoder,
        target: Autoencoder,
        width: int = 128,
        heads: int = 8,
        layers: int = 6,
        dropout: float = 0.1,
        time_steps: int = 1000,
        sampling_steps: int = 6,
    ) -> None:
        super().__init__(target, time_steps, sampling_steps)
        check_counts("model.network.bridge", layers=layers)
        self.decoder = _decoder(width, heads, layers, dropout)
        self.from_guide = nn.Linear(source.latent_width, width)
        self.guide_places = _places(source.latent_vectors, width)
        self.ages = nn.Embedding(AGE_GROUPS, width)
        self.from_noisy = nn.Linear(target.latent_width, width)
        self.noisy_places = _places(target.latent_vectors, width)
        self.from_level = nn.Sequential(nn.Linear(_LEVEL_FEATURES, width), nn.GELU(), nn.Linear(width, width))
        self.to_clean = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, target.latent_width))

    def condition(self, guides: Tensor, ages: Tensor) -> Tensor:
        return torch.cat([self.ages(ages)[:, None], self.from_guide(guides) + self.guide_places], dim=1)

    def denoise(self, noisy: Tensor, levels: Tensor, context: Tensor) -> Tensor:
        level = self.from_level(level_features(levels, _LEVEL_FEATURES))[:, None]
        hidden = self.from_noisy(noisy) + self.noisy_places + level + context[:, :1]
        for layer in self.decoder:
            hidden = layer(hidden, context)
        return self.to_clean(hidden)
