"""The pretrained encoder: its lower layers only, since syntax is clearest in the middle of one."""

from typing import Any, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from koja.data.rows import length_mask
from koja.errors import InputError
from koja.models.backbones import Backbone, position_limit
from koja.system.devices import send

_DEFAULT_POSITIONS = 512


def lower_layers(backbone: Backbone, layers: int) -> Any:
    config = backbone.config()
    if config.is_encoder_decoder:
        raise InputError(f"{backbone.name} is an encoder-decoder. ud_biaffine needs an encoder, such as XLM-RoBERTa.")
    config.num_hidden_layers = min(layers, config.num_hidden_layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    return backbone.model(config)


class Encoder(nn.Module):
    """The mean of a model's last `mixed_layers` layers for each piece of a text of any length."""

    is_pretrained = True

    def __init__(self, model: Any, tokenizer: Tokenizer, mixed_layers: int, *, fine_tune: bool = False) -> None:
        super().__init__()
        self.model = model.requires_grad_(fine_tune)
        model.get_input_embeddings().requires_grad_(False)  # a treebank meets few of them
        self.mixed_layers = mixed_layers
        self.fine_tune = fine_tune
        self.width: int = model.config.hidden_size
        wrapped = tokenizer.encode("a")
        own = [place for place, sequence in enumerate(wrapped.sequence_ids) if sequence is not None] or [0]
        self.opening, self.closing = wrapped.ids[: own[0]], wrapped.ids[own[-1] + 1 :]
        window = min(position_limit(model.config) or _DEFAULT_POSITIONS, _DEFAULT_POSITIONS)
        self.context = window // 8
        self.stride = window - len(self.opening) - len(self.closing) - 2 * self.context
        self.train()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.fine_tune)

    def forward(self, pieces: Tensor, lengths: Tensor) -> Tensor:
        """[sentences, pieces, width]. Long texts are read in windows that overlap."""
        parts = []
        for start in range(0, pieces.shape[1], self.stride):
            first = max(0, start - self.context)
            window = pieces[:, first : start + self.stride + self.context]
            states = self._read(window, (lengths - first).clamp(1, window.shape[1]))
            parts.append(states[:, start - first :][:, : self.stride])
        return torch.cat(parts, 1)

    def _read(self, pieces: Tensor, lengths: Tensor) -> Tensor:
        ids = nn.functional.pad(pieces, (len(self.opening), len(self.closing)))
        ids[:, : len(self.opening)] = send(self.opening, ids.device, ids.dtype)
        for offset, closing in enumerate(self.closing, len(self.opening)):
            ids.scatter_(1, lengths[:, None] + offset, closing)
        mask = length_mask(lengths + len(self.opening) + len(self.closing), ids.shape[1])
        layers = self.model(input_ids=ids, attention_mask=mask.long(), output_hidden_states=True).hidden_states
        mean = torch.stack(layers[-self.mixed_layers :]).mean(0)[:, len(self.opening) :][:, : pieces.shape[1]]
        return nn.functional.layer_norm(mean, mean.shape[-1:])
