"""The base classes of hooks: a Detector observes, and a Controller changes. A class that is both observes first."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, get_args

from torch import Tensor, nn

from koja.errors import InputError, suggest
from koja.hooks.activations import Call

Moment = Literal["forward", "pre_forward"]
_id_numbers = itertools.count(1)


class Hook:
    """Acts on one layer, given by a name from `named_modules` or a number from `layer_names`. "" is the model itself.

    `moment` is after the layer has run, or before. Set `optional` if the model may skip the layer, such as an expert.
    """

    def __init__(
        self, layer: str | int, *, moment: Moment = "forward", id: str | None = None, optional: bool = False
    ) -> None:
        if moment not in get_args(Moment):
            raise InputError(f"There is no moment {moment!r}.{suggest(str(moment), get_args(Moment))}")
        self.layer, self.moment, self.optional = layer, moment, optional
        self.id = f"{type(self).__name__}-{next(_id_numbers)}" if id is None else id
        self.enabled = True

    def enable(self) -> None:
        self.enabled = True

    def disable(self) -> None:
        self.enabled = False

    def activation(self, call: Call) -> Tensor | None:
        return call.output_activation if self.moment == "forward" else call.input_activation

    def fire(self, call: Call) -> bool:
        """Run the hook on one call, and return whether it found anything to act on."""
        has_observed = isinstance(self, Detector) and self.observe(call) is not False
        if not isinstance(self, Controller) or self.activation(call) is None:
            return has_observed
        replacement = self.modify_activations(call.module, call.input_activation, call.output_activation)
        if isinstance(replacement, Tensor):
            (call.replace_output if self.moment == "forward" else call.replace_input)(replacement)
        elif replacement is not None:
            raise TypeError(f"The hook {self.id} must return a tensor or None, not {type(replacement).__name__}.")
        return True


class Detector(Hook, ABC):
    def __init__(
        self, layer: str | int, *, moment: Moment = "forward", id: str | None = None, optional: bool = False
    ) -> None:
        super().__init__(layer, moment=moment, id=id, optional=optional)
        self.tensors: dict[str, Tensor] = {}  # what was kept from the latest call

    @abstractmethod
    def observe(self, call: Call) -> bool | None:
        """Look at a call, and `keep` what is wanted. Return False if there was nothing to see."""

    def keep(self, **tensors: Tensor | None) -> bool:
        """Store copies on the CPU, which later in-place changes cannot reach. Return whether there were any."""
        self.tensors = {key: value.detach().to("cpu", copy=True) for key, value in tensors.items() if value is not None}
        return bool(self.tensors)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: tuple(tensor.shape) for key, tensor in self.tensors.items()}

    def clear(self) -> None:
        self.tensors = {}


class Controller(Hook, ABC):
    @abstractmethod
    def modify_activations(self, module: nn.Module, inputs: Tensor | None, output: Tensor | None) -> Tensor | None:
        """Return the tensor that replaces `output` (or `inputs`, at `pre_forward`), or None to change nothing."""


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
