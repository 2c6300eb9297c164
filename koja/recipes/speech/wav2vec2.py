"""A pretrained wav2vec2, or its kin HuBERT and WavLM, under a head for the data's own characters."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from koja.data.rows import length_mask
from koja.errors import InputError, check_number
from koja.models.backbones import Backbone, load_skeleton, save_skeleton
from koja.recipes.speech.alphabet import BLANK
from koja.recipes.speech.recogniser import Mask, Recogniser
from koja.system.devices import send

_SAMPLE_RATE = 16_000


class Wav2Vec2Recogniser(Recogniser):
    """The convolutions over the waveform stay frozen, and so do the lowest `frozen_layers` of the Transformer."""

    def __init__(
        self, spec: dict[str, Any], *, frozen_layers: int, saved_files: Path | None = None, **decoding: Any
    ) -> None:
        super().__init__(spec, **decoding)
        check_number("model.network.frozen_layers", frozen_layers, whole=True, at_least=0)
        if spec["backbone"] is None or (self.features.kind, self.features.sample_rate) != ("waveform", _SAMPLE_RATE):
            raise InputError(
                f"wav2vec2 needs data.backbone, data.features=waveform and data.sample_rate={_SAMPLE_RATE}."
            )
        source = Backbone(*spec["backbone"])
        config = None if saved_files else source.config()
        if config is not None and not hasattr(config, "conv_stride"):
            raise InputError(f"{source.name} is no wav2vec2, HuBERT or WavLM model.")
        pretrained = None if config is None else source.model(config, "AutoModelForCTC")
        self.backbone = (pretrained.base_model if pretrained else load_skeleton(saved_files or Path())).train()
        self.backbone.is_pretrained = True
        self._freeze(frozen_layers)
        config = self.backbone.config
        if (own := math.prod(config.conv_stride) / self.features.hop) != self.frames_per_output:
            raise InputError(f"This backbone needs data.frames_per_output={own:g}.")
        strides = [math.prod(config.conv_stride[:layer]) for layer in range(len(config.conv_stride))]
        self.window = 1 + sum((kernel - 1) * stride for kernel, stride in zip(config.conv_kernel, strides, strict=True))
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(config.hidden_size, len(self.alphabet)))
        if pretrained is not None and any(name.endswith("ForCTC") for name in config.architectures or ()):
            self._inherit_letters(pretrained.lm_head, source.tokenizer())

    def _freeze(self, layers: int) -> None:
        self.backbone.masked_spec_embed = None  # masks are zeros here, and checkpoints often lack it
        self.backbone.feature_extractor.requires_grad_(False)
        self.backbone.feature_extractor._requires_grad = False
        if layers:
            self.backbone.requires_grad_(False)
            self.backbone.encoder.layers[layers:].requires_grad_(True)

    @torch.no_grad()
    def _inherit_letters(self, pretrained: nn.Linear, tokenizer: Any) -> None:
        """Where the backbone already writes a letter, in either case, start from its row."""
        known = tokenizer.get_vocab()
        known[" "] = known.get(getattr(tokenizer, "word_delimiter_token", "|"))
        rows = {BLANK: tokenizer.pad_token_id}
        for letter, index in self.alphabet.ids.items():
            rows[index] = next((known[own] for own in (letter, letter.upper(), letter.lower()) if own in known), None)
        head: Any = self.head[1]
        head.weight.mul_(0.1)
        head.bias.fill_(-5)
        for index, row in rows.items():
            if row is not None:
                head.weight[index], head.bias[index] = pretrained.weight[row], pretrained.bias[row]

    def save_files(self, folder: Path) -> None:
        save_skeleton(folder, self.backbone.config)

    def forward(self, features: Tensor, frames: Tensor, mask: Mask | None = None) -> Tensor:
        steps, hop = self.outputs(frames), self.features.hop
        clips = []
        # One by one, since the first convolution normalises over time, and would count padding in.
        for own, count, outputs in zip(features, frames.tolist(), steps.tolist(), strict=True):
            missing = self.window + ((outputs - 1) * self.frames_per_output - count) * hop
            clips.append(
                self.backbone.feature_extractor(nn.functional.pad(own[:count].flatten(), (0, missing))[None])[0].T
            )
        projected = self.backbone.feature_projection(nn.utils.rnn.pad_sequence(clips, batch_first=True))
        states = projected[0] if isinstance(projected, tuple) else projected
        steps = send(steps, states.device)
        if mask is not None:
            states = mask(states, steps, self.frames_per_output)
        return self.head(self.backbone.encoder(states, attention_mask=length_mask(steps, states.shape[1]))[0])
