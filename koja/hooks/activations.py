"""Find the activation among a layer's inputs or outputs, and replace it while keeping everything else."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

_HIDDEN = "last_hidden_state"


@dataclass
class Call:
    """One call of a layer. Before the layer has run, `output` is None."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None

    @property
    def named_inputs(self) -> dict[str, Any]:
        """All inputs by name. Positional ones get the names of their parameters."""
        return dict(zip(_parameters(type(self.module).forward), self.args, strict=False)) | self.kwargs

    @property
    def input_activation(self) -> Tensor | None:
        """The first tensor in the first positional input, or else in the first keyword that `forward` declares."""
        return _padded(_first_tensor(self.args[0] if self.args else self.kwargs.get(self._first_keyword())))

    @property
    def output_activation(self) -> Tensor | None:
        """The output if it is a tensor, its first tensor if it is a sequence, or else its `last_hidden_state`."""
        if isinstance(self.output, Tensor | tuple | list):
            return _padded(_first_tensor(self.output))
        hidden = member(self.output, _HIDDEN)
        return hidden if isinstance(hidden, Tensor) else None

    def replace_input(self, tensor: Tensor) -> None:
        if self.args:
            self.args = (_with_first_tensor(self.args[0], tensor), *self.args[1:])
        else:
            name = self._first_keyword()
            self.kwargs = self.kwargs | {name: _with_first_tensor(self.kwargs[name], tensor)}

    def replace_output(self, tensor: Tensor) -> None:
        if isinstance(self.output, Tensor | tuple | list):
            self.output = _with_first_tensor(self.output, tensor)
        elif isinstance(self.output, Mapping):
            self.output = _with_item(self.output, _HIDDEN, tensor)
        else:
            self.output = copy.copy(self.output)
            object.__setattr__(self.output, _HIDDEN, tensor)  # it may be a frozen dataclass

    def _first_keyword(self) -> str:
        names = [*_parameters(type(self.module).forward), *self.kwargs]
        names.sort(key=lambda name: name.endswith(("mask", "position_ids", "type_ids")))  # these are not activations
        return next((name for name in names if _first_tensor(self.kwargs.get(name)) is not None), "")


def member(container: Any, name: str) -> Any:
    return container.get(name) if isinstance(container, Mapping) else getattr(container, name, None)


@lru_cache(maxsize=256)
def _parameters(forward: Callable[..., Any]) -> list[str]:
    parameters = [*inspect.signature(forward).parameters.values()][1:]
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _first_tensor_key(container: Any) -> Any:
    items = container.items() if isinstance(container, Mapping) else enumerate(container)
    return next((key for key, item in items if isinstance(item, Tensor)), None)


def _first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, tuple | list | Mapping) and (key := _first_tensor_key(value)) is not None:
        return value[key]
    return value if isinstance(value, Tensor) else None


def _padded(tensor: Tensor | None) -> Tensor | None:
    """Pad a nested tensor. Torch's fused encoder passes them between its layers, and few operations accept them."""
    return tensor.to_padded_tensor(0) if tensor is not None and tensor.is_nested else tensor


def _with_first_tensor(value: Any, tensor: Tensor) -> Any:
    if (old := _first_tensor(value)) is not None and old.is_nested:
        tensor = torch.nested.as_nested_tensor([new[: len(row)] for new, row in zip(tensor, old.unbind(), strict=True)])
    return tensor if isinstance(value, Tensor) else _with_item(value, _first_tensor_key(value), tensor)


def _with_item(container: Any, key: Any, tensor: Tensor) -> Any:
    if isinstance(container, tuple):
        items = [*container[:key], tensor, *container[key + 1 :]]
        return getattr(type(container), "_make", type(container))(items)
    changed = copy.copy(container)
    changed[key] = tensor
    return changed
