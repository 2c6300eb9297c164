"""The frozen causal language model, and the one layer of it that is studied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from koja.data.buckets import like_lengths
from koja.errors import InputError
from koja.hooks import Detector, Hooks, find_layer
from koja.hooks.activations import Call
from koja.models.backbones import Backbone, fuse_gelu

_POSITIONS_AT_ONCE = 1024


class LanguageModel:
    """No `nn.Module`, so that no state dict holds it. It is loaded when it is first needed.

    Every window follows a start token. A model parks huge values on its first position, whatever stands there, and
    that way they fall on no token of the text.

    Args:
        layer: A block's number, a module's name, or None for the block that ends the first half.
    """

    def __init__(self, source: Backbone, layer: int | str | None) -> None:
        self.source = source
        self.device = torch.device("cpu")
        self._layer = layer

    def move_to(self, device: torch.device) -> None:
        self.device = device
        if "model" in vars(self):
            self.model.to(device)

    @cached_property
    def model(self) -> Any:
        config = self.source.config()
        if config.is_encoder_decoder or any(name.endswith("ForMaskedLM") for name in config.architectures or ()):
            raise InputError(f"{self.source.name} is no causal language model, which this recipe needs.")
        with torch.random.fork_rng([]):  # it may be first needed in the middle of keyed draws
            model = self.source.model(config, "AutoModelForCausalLM", whole=True).eval().requires_grad_(False)
        first, second = model(input_ids=torch.tensor([[1, 2, 3], [1, 2, 4]]), use_cache=False).logits[:, :2]
        if (first - second).abs().max() > 1e-4 * first.abs().max():
            raise InputError(f"{self.source.name} looks ahead, and this recipe needs a causal language model.")
        fuse_gelu(model)
        return model.to(self.device)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.source.plain_tokenizer()

    @cached_property
    def start_token(self) -> int:
        marks = self.source.tokenizer()
        for token in (marks.bos_token_id, marks.eos_token_id, marks.cls_token_id):
            if token is not None:
                return token
        raise InputError(f"The tokenizer of {self.source.name} has no token that begins or ends a text.")

    @cached_property
    def layer(self) -> str:
        if isinstance(self._layer, str):
            return find_layer(self.model, self._layer)[0]
        count = self.model.config.get_text_config().num_hidden_layers
        number = max(0, count // 2 - 1) if self._layer is None else self._layer
        if not -count <= number < count:
            raise InputError(f"data.layer={number}, but {self.source.name} has the blocks 0 to {count - 1}.")
        if self._blocks is None:
            raise InputError(f"The blocks of {self.source.name} cannot be told apart. Give data.layer a module's name.")
        return f"{self._blocks}.{number % count}"

    @property
    def block(self) -> int | None:
        """The layer's number, if it is a whole block."""
        parent, _, name = self.layer.rpartition(".")
        return int(name) if parent == self._blocks else None

    @cached_property
    def _blocks(self) -> str | None:
        """The name of the list of blocks."""
        count = self.model.config.get_text_config().num_hidden_layers
        lists = (
            name for name, own in self.model.named_modules() if isinstance(own, nn.ModuleList) and len(own) == count
        )
        return next(lists, None)

    def batches(self, windows: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Indices, and their ids behind the start token. Padding comes last, where a causal model cannot see it."""
        for indices in like_lengths(np.array([1 + len(window) for window in windows]), _POSITIONS_AT_ONCE):
            ids = np.full((len(indices), 1 + len(windows[indices[0]])), self.start_token)
            for row, index in zip(ids, indices, strict=True):
                row[1 : 1 + len(windows[index])] = windows[index]
            yield indices, torch.from_numpy(ids).to(self.model.device)

    @contextmanager
    def stopping_at_layer(self) -> Iterator[None]:
        """Within this, any number of threads may call `states`."""
        self.start_token  # noqa: B018 (loaded before the threads race for it)
        with Hooks(self.model, _Stop(self.layer, optional=True)):
            yield

    @torch.no_grad()
    def states(self, windows: Sequence[np.ndarray]) -> list[Tensor]:
        """The layer's output at each window's own tokens: [tokens, width], without the start token or padding."""
        found: dict[int, Tensor] = {}
        for indices, ids in self.batches(windows):
            try:
                self.model(input_ids=ids, use_cache=False)
            except _Reached as reached:
                states = reached.args[0]
            else:
                raise InputError(f"data.layer: the model never calls {self.layer}. Choose a layer within it.")
            if states is None or states.shape[:-1] != ids.shape:
                raise InputError(f"data.layer: {self.layer} does not give one vector for each token.")
            found |= {index: own[1 : 1 + len(windows[index])] for index, own in zip(indices, states, strict=True)}
        return [found[index] for index in range(len(windows))]

    def promoted_tokens(self, direction: Tensor, count: int) -> list[str]:
        """Those whose logits a direction of the residual stream raises most, were the later layers to pass it on."""
        unembedding = self.model.get_output_embeddings().weight
        if len(direction) != unembedding.shape[1]:
            return []
        direction = direction.to(unembedding.device)
        norms = [own for own in self.model.get_decoder().children() if "Norm" in type(own).__name__]
        if norms:  # less its value at zero, which is its bias
            direction = norms[-1](direction) - norms[-1](torch.zeros_like(direction))
        logits = (unembedding @ direction)[: self.tokenizer.get_vocab_size()]
        return [self.decode([token]) for token in logits.topk(min(count, len(logits))).indices.tolist()]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)


class _Reached(Exception):
    """Carries the activation out of the forward pass, whose later layers so never run."""


class _Stop(Detector):
    def observe(self, call: Call) -> None:
        raise _Reached(self.activation(call))
