"""How often each feature fires on the training text, and where most strongly. It is stored beside the weights."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from koja.errors import InputError
from koja.recipes.text.autoencoder import SparseAutoencoder
from koja.system.display import printable
from koja.views import Span

FILE = "features.safetensors"
EXAMPLES = 10
_BEFORE, _AFTER = 12, 5
_NO_TOKEN = -1
_PART_OF_A_CHARACTER = "\ufffd"


class Example(NamedTuple):
    activation: float
    before: str
    token: str
    after: str

    def __str__(self) -> str:
        return f"{self.before}«{self.token}»{self.after}"

    def spans(self) -> list[Span]:
        return [
            Span(printable(self.before.lstrip())),
            Span(printable(self.token), "strong"),
            Span(printable(self.after)),
        ]


class FeatureIndex(NamedTuple):
    frequencies: Tensor
    activations: Tensor
    """[latents, EXAMPLES], strongest first, and each from another window."""
    contexts: Tensor
    """The token ids around each."""

    @classmethod
    @torch.no_grad()
    def of(cls, autoencoder: SparseAutoencoder, batches: Iterable[tuple[list[np.ndarray], Tensor]]) -> "FeatureIndex":
        counts, total = torch.zeros(autoencoder.latents, dtype=torch.int64), 0
        best = torch.zeros(autoencoder.latents, EXAMPLES)
        places, stream = torch.zeros_like(best, dtype=torch.int64), [np.full(_BEFORE + 1, _NO_TOKEN)]
        end = len(stream[0])
        for windows, states in batches:
            latents = autoencoder.encode(states.to(autoencoder.mean.device)).cpu()
            counts, total = counts + latents.count_nonzero(0), total + len(latents)
            peaks, positions = [best], [places]
            for window, own in zip(windows, latents.split([len(window) for window in windows]), strict=True):
                peak, position = own.max(0)
                peaks.append(peak[:, None])
                positions.append(end + position[:, None])
                stream += [window, np.full(_BEFORE, _NO_TOKEN)]  # so that no context reaches into another window
                end += len(window) + _BEFORE
            best, kept = torch.cat(peaks, 1).topk(EXAMPLES)
            places = torch.cat(positions, 1).gather(1, kept)
        tokens = torch.from_numpy(np.concatenate(stream)).int()
        return cls(counts / total, best, tokens[places[..., None] + torch.arange(-_BEFORE, _AFTER + 1)])

    @classmethod
    def read(cls, folder: Path) -> "FeatureIndex":
        try:
            return cls(**load_file(folder / FILE))
        except (OSError, SafetensorError, TypeError) as error:
            raise InputError(f"Cannot load {folder / FILE}: {error}") from error

    def write(self, folder: Path) -> None:
        (folder / FILE).write_bytes(save(self._asdict()))

    def marks(self, tokens: Sequence[int]) -> Tensor:
        """For each feature, how many of its examples mark one of `tokens`."""
        return (torch.isin(self.contexts[..., _BEFORE], torch.tensor(tokens)) & (self.activations > 0)).sum(1)

    def examples(self, feature: int, count: int, decode: Callable[[Sequence[int]], str]) -> list[Example]:
        found = zip(self.activations[feature, :count].tolist(), self.contexts[feature].tolist(), strict=False)
        return [_example(activation, context, decode) for activation, context in found if activation > 0]


def _example(activation: float, context: list[int], decode: Callable[[Sequence[int]], str]) -> Example:
    """A token may be some bytes of a character. The mark then grows to the whole of it."""
    ids = [token for token in context if token != _NO_TOKEN]
    start = sum(token != _NO_TOKEN for token in context[:_BEFORE])
    end = start + 1
    while start > 0 and decode(ids[:start]).endswith(_PART_OF_A_CHARACTER):
        start -= 1
    while end < len(ids) and decode(ids[:end]).endswith(_PART_OF_A_CHARACTER):
        end += 1
    text, first, last = decode(ids), len(decode(ids[:start])), len(decode(ids[:end]))
    before, after = text[:first].lstrip(_PART_OF_A_CHARACTER), text[last:].rstrip(_PART_OF_A_CHARACTER)
    return Example(activation, before, text[first:last], after)
