"""Find a model's layers by name or by number."""

import difflib
import operator

from torch import nn

from koja.errors import InputError

_MAX_SUGGESTIONS = 3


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
