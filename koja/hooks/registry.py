"""Find a model's layers, attach hooks to them, check that they are called, and remove them again."""

import difflib
import operator
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle

from koja.errors import InputError, KojaError, suggest
from koja.hooks.activations import Call
from koja.hooks.hook import Controller, Detector, Hook

H = TypeVar("H", bound=Hook)
_MAX_SUGGESTIONS = 3


class SilentHookError(KojaError):
    """The model ran, and a hook did nothing."""


def layer_names(model: nn.Module) -> list[str]:
    """List the layers depth first. A layer's number is its index here. The model itself, "", has no number."""
    return [name for name, _ in model.named_modules()][1:]


def find_layer(model: nn.Module, layer: str | int) -> tuple[str, nn.Module]:
    if not isinstance(layer, str):
        names = layer_names(model)
        if isinstance(layer, bool) or not hasattr(layer, "__index__") or not -len(names) <= layer < len(names):
            raise InputError(f"A layer is a name, or a number below {len(names)}; got {layer!r}.")
        layer = names[operator.index(layer)]
    layers = dict(model.named_modules(remove_duplicate=False))
    if layer not in layers:
        endings = [name for name in layers if name.endswith(f".{layer}")]
        nearest = endings or difflib.get_close_matches(layer, layer_names(model), _MAX_SUGGESTIONS, cutoff=0)
        hint = f" The nearest are: {', '.join(nearest[:_MAX_SUGGESTIONS])}." if nearest else ""
        raise InputError(f"{type(model).__name__} has no layer {layer!r}.{hint}")
    return layer, layers[layer]


@dataclass
class _Attached:
    hook: Hook
    layer: str
    handle: RemovableHandle = field(init=False)
    was_called: bool = False
    has_fired: bool = False
    passes_since_call: int = 0

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *output: Any) -> Any:
        if not self.hook.enabled:
            return None
        self.was_called, self.passes_since_call = True, 0
        self.has_fired |= self.hook.fire(call := Call(module, args, kwargs, *output))
        return call.output if output else (call.args, call.kwargs)

    def complaint(self) -> str | None:
        if self.has_fired or self.hook.optional or not self.hook.enabled:
            return None
        cause = (
            "found no activation there"
            if self.was_called
            else "was never called. Torch skips the hooks of a layer whose `forward` is called directly, of a "
            "container such as ModuleList, and of a layer whose weights a fused kernel uses"
        )
        return f"The hook {self.hook.id} on {self.layer or 'the model'} {cause}. If that is fine, set optional=True."


class Hooks:
    """The hooks on one model. Those on one layer run in the order they were added, and their exceptions are not caught.

    A hook that the model never calls is an error. One that finds no activation, or whose model never runs, gets a
    warning at the end of the `with` block, which always removes all hooks.
    """

    def __init__(self, model: nn.Module, *hooks: Hook) -> None:
        self.model = model
        self._attached: dict[str, _Attached] = {}
        self._check: RemovableHandle | None = None
        try:
            for hook in hooks:
                self.add(hook)
        except BaseException:
            self.clear()
            raise

    def add(self, hook: H) -> H:
        if not isinstance(hook, Detector | Controller):
            raise InputError(f"A hook is a Detector or a Controller; got {hook!r}.")
        if hook.id in self._attached:
            raise InputError(f"There is a hook with the id {hook.id!r} already.")
        name, layer = find_layer(self.model, hook.layer)
        attached = self._attached[hook.id] = _Attached(hook, name)
        register = layer.register_forward_hook if hook.moment == "forward" else layer.register_forward_pre_hook
        attached.handle = register(attached, with_kwargs=True)
        self._renew_check()
        return hook

    def remove(self, id: str) -> None:
        self._find(id).handle.remove()
        del self._attached[id]
        self._renew_check()

    def clear(self) -> None:
        for id in [*self._attached]:
            self.remove(id)

    def layer_of(self, id: str) -> str:
        """Return the name of a hook's layer, even if the layer was given by number."""
        return self._find(id).layer

    def was_skipped(self, id: str) -> bool:
        """Tell whether the model's latest pass skipped a hook, so that what it holds is from an earlier pass."""
        return self._find(id).passes_since_call > 1

    def __getitem__(self, id: str) -> Hook:
        return self._find(id).hook

    def __iter__(self) -> Iterator[Hook]:
        return (attached.hook for attached in self._attached.values())

    def __len__(self) -> int:
        return len(self._attached)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        complaints = [attached.complaint() for attached in self._attached.values()] if kind is None else []
        self.clear()
        for complaint in filter(None, complaints):
            warnings.warn(complaint, RuntimeWarning, stacklevel=2)

    def _find(self, id: str) -> _Attached:
        if id not in self._attached:
            raise InputError(f"There is no hook with the id {id!r}.{suggest(str(id), map(str, self._attached))}")
        return self._attached[id]

    def _renew_check(self) -> None:
        """Register the check for silent hooks again, because it must run after every hook on the model itself."""
        if self._check is not None:
            self._check.remove()
        self._check = self.model.register_forward_hook(self._require_calls) if self._attached else None

    def _require_calls(self, *_: Any) -> None:
        for attached in self._attached.values():
            attached.passes_since_call += 1
            if not attached.was_called and (complaint := attached.complaint()):
                raise SilentHookError(complaint)
