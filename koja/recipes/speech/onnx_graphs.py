"""The two graphs of an exported recogniser: from a clip's samples to its features, and from features to logits."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from koja.contract import OnnxGraph
from koja.recipes.speech.alphabet import BLANK
from koja.recipes.speech.features import FRAMES_PER_SECOND, Features


class _Lstm(nn.Module):
    """Exports one layer as ONNX's own operator. torch would trace it as a loop, which takes a minute."""

    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__()
        self.lstm = lstm
        # ONNX has the gates in another order.
        inputs, recurrent, *biases = (own.detach().unflatten(0, (4, -1))[[0, 3, 1, 2]] for own in lstm.parameters())
        self.inputs, self.recurrent = nn.Buffer(inputs.flatten(0, 1)[None]), nn.Buffer(recurrent.flatten(0, 1)[None])
        self.biases = nn.Buffer(torch.cat(biases).view(1, -1))

    def forward(self, states: Tensor) -> Any:
        if not torch.onnx.is_in_onnx_export():
            return self.lstm(states)
        inputs, width = (states.transpose(0, 1), self.inputs, self.recurrent, self.biases), self.lstm.hidden_size
        shape = states.shape[1], 1, states.shape[0], width
        outputs = torch.onnx.ops.symbolic("LSTM", inputs, {"hidden_size": width}, dtype=states.dtype, shape=shape)
        return outputs[:, 0].transpose(0, 1), None


class _Logits(nn.Module):
    def __init__(self, recogniser: Any) -> None:
        super().__init__()
        self.recogniser = copy.deepcopy(recogniser)
        for name, layer in recogniser.named_modules():
            if isinstance(layer, nn.LSTM):
                self.recogniser.set_submodule(name, _Lstm(layer))

    def forward(self, features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        return self.recogniser(features, frames), self.recogniser.outputs(frames)


class _Features(nn.Module):
    def __init__(self, features: Features) -> None:
        super().__init__()
        self.features = features

    def forward(self, samples: Tensor) -> Tensor:
        return self.features.of_samples(samples)


def graphs_of(recogniser: Any) -> dict[str, OnnxGraph]:
    features: Features = recogniser.features
    labels = [*recogniser.alphabet.letters]
    labels.insert(BLANK, "")
    clips = [
        (recogniser.mean + recogniser.deviation * torch.randn(len(own), max(own), features.width), torch.tensor(own))
        for own in ([100, 47], [1], [5, 302, 301], [6000])
    ]
    facts = {"labels": labels, "steps_per_second": FRAMES_PER_SECOND / recogniser.frames_per_output}
    inputs = {"features": ["clips", "frames"], "frames": ["clips"]}
    graphs = {"model": OnnxGraph(_Logits(recogniser), inputs, ["logits", "steps"], clips, facts)}
    if not recogniser.from_records:
        waves = [(torch.randn(features.sample_rate + 7),), (torch.randn(3 * features.hop),), (torch.zeros(800),)]
        features.of_samples(*waves[0])  # Its tables are made now, so that they are constants of the graph.
        rate = {"sample_rate": features.sample_rate}
        graphs["features"] = OnnxGraph(_Features(features), {"samples": ["samples"]}, ["features"], waves, rate)
    return graphs
