"""Hooks that change a layer's activation."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from koja.errors import InputError
from koja.hooks.hook import Controller


class FunctionController(Controller):
    def __init__(self, layer: str | int, function: Callable[[Tensor], Tensor], **hook: Any) -> None:
        super().__init__(layer, **hook)
        if not callable(function):
            raise InputError(f"FunctionController needs a function from a tensor to a tensor; got {function!r}.")
        self.function = function

    def modify_activations(self, module: nn.Module, inputs: Any, output: Any) -> Tensor:
        result = self.function(output if self.moment == "forward" else inputs)
        if not isinstance(result, Tensor):
            raise TypeError(f"The function of {self.id} must return a tensor, not {type(result).__name__}.")
        return result
