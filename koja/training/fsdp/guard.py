"""Refuses what a constructor or a hook may do to a whole weight, but what goes wrong in silence on a slice."""

from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from koja.errors import InputError

_ADVICE = (
    "Set the weights in the constructor, and before koja.shard_block if you use that. To read one, call its "
    "full_tensor() on all ranks."
)


class SliceGuard(TorchDispatchMode):
    supports_higher_order_operators = True
    writes: ClassVar[int] = 0
    """How many slices this rank has written to under a guard. All ranks must write alike."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor not in types:
            return func(*args, **kwargs)
        targets = tree_leaves(kwargs.get("out", args[0])) if func._schema.is_mutable else []
        written = [own for own in targets if isinstance(own, DTensor) and own.ndim]
        SliceGuard.writes += len(written)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise _refusal("random values for it would repeat in every slice")
        if any(own.placements[0].is_replicate() for own in written):
            raise _refusal("a change to some of its rows would reach only a copy")
        if func is torch.ops.aten._local_scalar_dense.default and args[0].placements[0].is_partial():
            raise _refusal("a number that is computed from it would cover only that slice")
        try:
            return func(*args, **kwargs)
        except (RuntimeError, NotImplementedError) as error:
            raise _refusal(f"{func.__name__} fails on it") from error


def _refusal(cause: str) -> InputError:
    return InputError(f"Under fsdp each rank holds a slice of a weight here, and {cause}. {_ADVICE}")
