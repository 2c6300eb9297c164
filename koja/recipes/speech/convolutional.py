"""A small convolutional-recurrent recogniser, to train from scratch.

No layer mixes clips or sees padding: it normalises within a step, convolves over zeros, and reverses within a length.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from koja.contract import OnnxGraph
from koja.data.rows import length_mask
from koja.errors import check_counts, check_number
from koja.models.layers import BidirectionalLSTM, SequenceDropout
from koja.recipes.speech.alphabet import BLANK
from koja.recipes.speech.onnx_graphs import graphs_of
from koja.recipes.speech.recogniser import Mask, Recogniser
from koja.system.devices import send

_CHANNEL_FRAMES = 100
"""A clip's own mean counts in full only when it is well longer than this. One word's mean is mostly the word."""


class ConvolutionBlock(nn.Module):
    """Conformer's convolution module (Gulati and others, 2020), with LayerNorm for its BatchNorm."""

    def __init__(self, width: int, kernel: int, dropout: float) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU())
        self.convolve = nn.Conv2d(width, width, (1, kernel), padding=(0, kernel // 2), groups=width)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width), SequenceDropout(dropout))

    def forward(self, states: Tensor, steps: Tensor) -> Tensor:
        gated = self.gate(states) * length_mask(steps, states.shape[1])[..., None]
        # As a picture one step high with its channels last, which needs no copy and has the fast kernel.
        return states + self.project(self.convolve(gated[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0])


class RecurrentBlock(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.prepare = nn.Sequential(nn.LayerNorm(width), SequenceDropout(dropout))
        self.lstm = BidirectionalLSTM(width, width // 2)
        self.project = nn.Sequential(nn.Linear(width // 2 * 2, width), SequenceDropout(dropout))

    def forward(self, states: Tensor, steps: Tensor) -> Tensor:
        return states + self.project(self.lstm(self.prepare(states), steps))


class ConvolutionalRecogniser(Recogniser):
    def __init__(
        self,
        spec: dict[str, Any],
        *,
        channels: int,
        width: int,
        convolutions: int,
        kernel: int,
        lstms: int,
        dropout: float,
        **decoding: Any,
    ) -> None:
        super().__init__(spec, **decoding)
        check_counts("model.network", channels=channels, kernel=kernel)
        check_number("model.network.width", width, whole=True, at_least=2)
        check_number("model.network.convolutions", convolutions, whole=True, at_least=0)
        check_number("model.network.lstms", lstms, whole=True, at_least=0)
        check_number("model.network.dropout", dropout, at_least=0, below=1)
        self.mean = nn.Buffer(torch.tensor(spec["mean"]))
        self.deviation = nn.Buffer(torch.tensor(spec["deviation"]))
        stride = self.frames_per_output
        self.first = nn.Conv2d(1, channels, (2 * stride + 1, 5), (stride, 2), (stride, 2))
        self.second = nn.Conv2d(channels, channels, 3, (1, 2), 1)
        bands = -(-len(spec["mean"]) // 4)
        self.project = nn.Sequential(nn.Linear(bands * channels, width), nn.LayerNorm(width), SequenceDropout(dropout))
        self.blocks = nn.ModuleList(
            [
                *(ConvolutionBlock(width, kernel | 1, dropout) for _ in range(convolutions)),
                *(RecurrentBlock(width, dropout) for _ in range(lstms)),
            ]
        )
        letters = nn.Linear(width, len(self.alphabet))
        # Most steps are blank. A network that starts without knowing so learns to spell through silence.
        letters.bias.data[BLANK] = math.log(4 * len(self.alphabet))
        self.head = nn.Sequential(nn.LayerNorm(width), letters)

    def forward(self, features: Tensor, frames: Tensor, mask: Mask | None = None) -> Tensor:
        frames = send(frames, features.device)
        present, steps = length_mask(frames, features.shape[1])[..., None], self.outputs(frames)
        states = (features - self.mean) / self.deviation * present
        # onnxruntime adds the frames one by one, which in float32 drifts over a long clip.
        sums = (states.double() if torch.onnx.is_in_onnx_export() else states).sum(1, keepdim=True).to(states.dtype)
        states = (states - sums / (frames[:, None, None] + _CHANNEL_FRAMES)) * present
        if mask is not None:
            states = mask(states, frames, 1)
        picture = self.first(states[:, None]).contiguous(memory_format=torch.channels_last).relu()
        picture = self.second(picture * length_mask(steps, picture.shape[2])[:, None, :, None]).relu()
        states = self.project(picture.permute(0, 2, 3, 1).flatten(2))
        for block in self.blocks:
            states = block(states, steps)
        return self.head(states)

    def onnx_graphs(self) -> dict[str, OnnxGraph]:
        return graphs_of(self)
