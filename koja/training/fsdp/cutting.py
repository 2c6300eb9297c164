"""Cuts a block's weights among the ranks, and refuses what would then train as another model."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.utils.weak import WeakTensorKeyDictionary

from koja.distributed.blocks import is_slice
from koja.errors import InputError

_replaced = WeakTensorKeyDictionary()
"""The whole weights that have given way to slices. A layer that still holds one had shared it with a block."""


class Place(NamedTuple):
    """Where a layer holds a weight."""

    layer: nn.Module
    name: str

    @property
    def weight(self) -> Any:
        return getattr(self.layer, self.name)


def places_in(block: nn.Module) -> Iterator[Place]:
    """Yield the places of a block's weights, without those of any block within it that is cut apart."""
    for name, _ in block.named_parameters(recurse=False, remove_duplicate=False):
        yield Place(block, name)
    for child in block.children():
        if not isinstance(child, FSDPModule):
            yield from places_in(child)


@cache
def mesh_of(device_type: str, ranks: int) -> DeviceMesh:
    return init_device_mesh(device_type, (ranks,))


def cut(block: Any, mesh: DeviceMesh) -> None:
    """Move a block to the mesh's device, and leave each rank a slice of every weight."""
    places = [*places_in(block)]
    for layer, name in places:
        if getattr(layer, name) in _replaced or is_slice(getattr(layer, name)):
            raise InputError(
                f"Under fsdp, a block cannot share a weight with a layer outside it, as it does the {name} of a "
                f"{type(layer).__name__}. Leave that block out of blocks_to_shard or koja.shard_block."
            )
    for layer in block.modules():
        if isinstance(layer, nn.RNNBase):  # cuDNN would move the weights out of the memory that FSDP fills.
            vars(layer)["flatten_parameters"] = lambda: None
    wholes = [place.weight for place in places]
    try:
        fully_shard(block, mesh=mesh)
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"trainer.strategy=fsdp cannot shard this model: {error}") from error
    _replaced.update((weight, True) for weight in wholes)
    type(block).__deepcopy__ = _refuse_copy  # FSDP has made this class for this one block.
    block.set_force_sum_reduction_for_comms(True)
    block.set_gradient_divide_factor(1.0)  # The losses are weighted by records already.
    if hasattr(block, "set_reduce_scatter_unused_params"):  # Only newer versions of torch have this.
        block.set_reduce_scatter_unused_params(True)


def slice_like(weight: Any, value: Tensor) -> Tensor:
    """Return this rank's part of a whole tensor, cut as `weight` is."""
    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None).clone()


class EarlyCuts:
    """The blocks that a constructor passes to `koja.shard_block`."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self._blocks = mesh, list[nn.Module]()

    def add(self, block: nn.Module) -> None:
        if isinstance(block, nn.ModuleList | nn.ModuleDict | FSDPModule):
            raise InputError("koja.shard_block takes one block with a forward method, and takes it only once.")
        cut(block, self._mesh)
        block.register_load_state_dict_pre_hook(_slice_what_is_loaded)
        self._blocks.append(block)

    def check(self, module: nn.Module) -> None:
        """Refuse a weight that came into a block after the cut, since no rank would share its gradient."""
        names = {layer: name for name, layer in module.named_modules()}
        owners: dict[Tensor, nn.Module] = {}
        for block in self._blocks:
            if block not in names or block is module:
                raise InputError(f"A {type(block).__name__} went to koja.shard_block, but is no layer of the model.")
            for place in places_in(block):
                if not is_slice(place.weight) or owners.setdefault(place.weight, block) is not block:
                    raise InputError(
                        f"{names[place.layer]}.{place.name} was set after koja.shard_block had cut its block. Give a "
                        "block all of its layers before you pass it there."
                    )


def _refuse_copy(block: nn.Module, _: Any) -> NoReturn:
    raise InputError(
        "Under fsdp, a block that is cut cannot be copied. Copy it before koja.shard_block, and pass both."
    )


def _slice_what_is_loaded(block: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, weight in block.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        value: Any = state.get(name)
        if is_slice(weight) and type(value) in (torch.Tensor, nn.Parameter) and value.shape == weight.shape:
            state[name] = slice_like(weight, value.detach())
