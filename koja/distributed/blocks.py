"""`koja.shard_block`, and ways to treat a weight alike whether it is whole or cut among the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn

Block = TypeVar("Block", bound=nn.Module)
_cutters: list[Callable[[nn.Module], None]] = []


def shard_block(block: Block) -> Block:
    """Under FSDP, keep only this rank's slice of a block that a constructor has just made and initialised.

    A model whose blocks all pass through here is never whole on one device, and starts from the weights that it
    would have had anyway. Without FSDP this does nothing. It returns the block.
    """
    if _cutters:
        _cutters[-1](block)
    return block


@contextmanager
def cutting_with(cutter: Callable[[nn.Module], None]) -> Iterator[None]:
    _cutters.append(cutter)
    try:
        yield
    finally:
        _cutters.pop()


def is_slice(tensor: object) -> bool:
    """Say whether this is a DTensor, without the second that importing that class takes."""
    return hasattr(tensor, "to_local")


def local_shard(tensor: Tensor) -> Tensor:
    """Return the part of a sharded weight that this rank holds, or all of any other tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded weight, which all ranks must do at once. Return any other tensor as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
