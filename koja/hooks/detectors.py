"""Hooks that keep a copy of what a layer or a model saw in its latest call."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from koja.errors import InputError
from koja.hooks.activations import Call, member
from koja.hooks.hook import Detector


class LayerActivationDetector(Detector):
    @property
    def activations(self) -> Tensor | None:
        return self.tensors.get("activations")

    def observe(self, call: Call) -> bool:
        return (activation := self.activation(call)) is not None and self.keep(activations=activation)


class ModelInputDetector(Detector):
    """Keeps the input ids. `attention_mask=True` adds a mask that excludes padding and `special_token_ids`."""

    def __init__(
        self,
        layer: str | int = "",
        *,
        attention_mask: bool = False,
        special_token_ids: Iterable[int] = (),
        **hook: Any,
    ) -> None:
        hook.setdefault("moment", "pre_forward")
        super().__init__(layer, **hook)
        self.keeps_mask = attention_mask
        self.special_token_ids = torch.tensor([*special_token_ids], dtype=torch.int64)

    @property
    def input_ids(self) -> Tensor | None:
        return self.tensors.get("input_ids")

    @property
    def attention_mask(self) -> Tensor | None:
        return self.tensors.get("attention_mask")

    def observe(self, call: Call) -> bool:
        inputs = call.args[0] if call.args and isinstance(call.args[0], Mapping) else call.named_inputs
        ids = inputs.get("input_ids", call.input_activation)
        if ids is None or ids.is_floating_point():  # embeddings were given
            self.clear()
            return False
        self.set_inputs({"input_ids": ids, "attention_mask": inputs.get("attention_mask")})
        return True

    def set_inputs(self, encoding: Mapping[str, Any]) -> None:
        """Take the inputs from a tokenizer's output, without running the model."""
        if encoding.get("input_ids") is None:
            raise InputError(f"There are no input_ids among {', '.join(encoding) or 'these inputs'}.")
        ids = torch.as_tensor(encoding["input_ids"])
        self.keep(input_ids=ids, attention_mask=self._mask(ids, encoding) if self.keeps_mask else None)

    def _mask(self, ids: Tensor, encoding: Mapping[str, Any]) -> Tensor:
        mask = ~torch.isin(ids, self.special_token_ids.to(ids.device))
        given = encoding.get("attention_mask")
        if given is not None and not isinstance(given, Mapping) and (given := torch.as_tensor(given)).ndim == ids.ndim:
            mask &= given[..., -ids.shape[-1] :].bool()  # with a key-value cache, it covers earlier positions too
        elif given is not None:
            warnings.warn("This attention mask is not one for each token, so padding is not excluded.", stacklevel=1)
        if (special := encoding.get("special_tokens_mask")) is not None:
            mask &= ~torch.as_tensor(special).bool()
        return mask


class ModelOutputDetector(Detector):
    """Keeps the logits. For `hidden_state=True`, call a Transformers head with `output_hidden_states=True`."""

    def __init__(self, layer: str | int = "", *, hidden_state: bool = False, **hook: Any) -> None:
        super().__init__(layer, **hook)
        if self.moment != "forward":
            raise InputError("A model has no output at pre_forward.")
        self.keeps_hidden_state = hidden_state

    @property
    def output_logits(self) -> Tensor | None:
        return self.tensors.get("output_logits")

    @property
    def output_hidden_state(self) -> Tensor | None:
        return self.tensors.get("output_hidden_state")

    def observe(self, call: Call) -> bool:
        output = call.output
        if (logits := output if isinstance(output, Tensor) else member(output, "logits")) is None:
            parts = output if isinstance(output, tuple | list) else ()
            logits = next((part for part in parts if isinstance(part, Tensor) and part.ndim), None)  # skips the loss
        if (hidden := member(output, "last_hidden_state")) is None:
            hidden = (member(output, "hidden_states") or [None])[-1]
        if hidden is None and self.keeps_hidden_state:
            warnings.warn("The model returned no hidden state. Pass it output_hidden_states=True.", stacklevel=1)
        return self.keep(output_logits=logits, output_hidden_state=hidden if self.keeps_hidden_state else None)
