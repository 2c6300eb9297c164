"""A sharded module has two forms: FSDP's for training, and a plain one that each rank can run alone."""

import logging
from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

from koja.contract import LayerOffer
from koja.distributed.blocks import local_shard
from koja.distributed.collectives import gather
from koja.errors import InputError
from koja.system.pulse import pulse
from koja.training.agreement import Replicas
from koja.training.fsdp.cutting import Place, cut, mesh_of, places_in, slice_like
from koja.training.fsdp.guard import SliceGuard

log = logging.getLogger(__name__)
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_Form = tuple[type, dict[str, Any]]
"""All that `fully_shard` changes in a module, apart from its weights: its class, its hooks and its `training_step`."""
_Slices = list[tuple[Place, Any]]
_PATIENCE = timedelta(days=7)
"""It is the watchdog that notices a rank which never answers."""


class Shards:
    """Cuts a module's weights among the ranks. They are gathered for one micro-batch at a time.

    A block that is cut apart is gathered only while it runs, which saves the most memory. Every micro-batch must then
    run the blocks in the same order. In the plain form, the blocks of `blocks_to_shard()` are whole, whereas those of
    `koja.shard_block` are borrowed from the other ranks for each call.
    """

    def __init__(self, module: LightningModule, ranks: int, device: torch.device) -> None:
        if not module.automatic_optimization:
            raise InputError("trainer.strategy=fsdp needs automatic optimisation. Use trainer=ddp for this model.")
        early = [layer for layer in module.modules() if isinstance(layer, FSDPModule)]
        within = {layer for block in early for layer in block.modules()}
        blocks = [block for layer in module.modules() for block in LayerOffer.of(layer).blocks_to_shard()]
        late = [*(block for block in blocks if block not in within), module]
        self._module, self._calls, self._has_warned = module, list[int](), False
        for number, unit in enumerate([*early, *late]):
            unit.register_forward_pre_hook(partial(self._note_call, number))
        own_step = {name: value for name, value in vars(module).items() if name == "training_step"}
        for unit in late:
            cut(unit, mesh_of(device.type, ranks))
        module.to(device)
        register_fsdp_forward_method(module, "training_step")
        self._units: list[Any] = [*early, *late]
        self._sharded_forms = [_form_of(unit) for unit in self._units]
        self._plain_forms = [_plain_form_of(unit) for unit in self._units]
        self._plain_forms[-1][1].update(own_step)
        self._gathered = [(place, place.weight) for unit in late for place in places_in(unit)]
        self._loans = _Loans(early) if early else None
        self.has_whole_model, self._replicas = True, Replicas(allows_rounding=True)
        self.is_plain = self.is_in_step = False

    def _note_call(self, number: int, *_: Any) -> None:
        if self.is_in_step:
            self._calls.append(number)
        elif not self.is_plain and not self._has_warned:
            self._has_warned = True
            log.warning(
                "A training hook runs the model. Under fsdp all ranks must do so together, or they wait for ever. "
                "To run it on one rank, use on_validation_epoch_end."
            )

    def compare_ranks(self) -> None:
        """Refuse ranks that have combined slices of different blocks, or changed only their own."""
        calls, writes = zip(*gather([(self._calls, SliceGuard.writes)]), strict=True)
        self._calls = []
        if any(own != calls[0] for own in calls):
            raise InputError(
                "Under fsdp every micro-batch must run the blocks in the same order, and these did not. Leave such "
                "blocks out of blocks_to_shard or koja.shard_block."
            )
        if len(set(writes)) > 1:
            raise InputError("A hook changes the weights on some ranks only. Under fsdp, all must change their slices.")

    def unshard(self) -> None:
        """Give every rank the plain module. All ranks must call it, and `lend` before they next wait for each other."""
        _put(_gather(self._gathered, keeps_requires_grad=True))
        self._set_forms(self._plain_forms)
        if self._loans is not None:
            self._loans.open()
        self.is_plain = True

    def lend(self) -> None:
        """Help the other ranks to run the blocks, until none of them needs another."""
        if self._loans is not None:
            self._loans.serve()

    def reshard(self, tick: int) -> None:
        self.lend()
        wholes = {place.weight for place, _ in self._gathered}
        self._replicas.check({name: own for name, own in self._module.named_parameters() if own in wholes}, tick)
        with torch.no_grad():
            for place, weight in self._gathered:  # A hook may have changed the whole one.
                weight.to_local().copy_(local_shard(slice_like(weight, place.weight.detach())))
        _put(self._gathered)
        self._set_forms(self._sharded_forms)
        self.is_plain = False

    def end(self) -> None:
        """Leave the plain module for the end hooks and the export. One with borrowed blocks goes to rank 0's host."""
        self.compare_ranks()
        self.unshard()
        if self._loans is not None:
            self.has_whole_model = dist.get_rank() == 0
            self._loans.hand_over(place := "cpu" if self.has_whole_model else "meta")
            self._module.to(place)

    def _set_forms(self, forms: list[_Form]) -> None:
        for unit, (kind, attributes) in zip(self._units, forms, strict=True):
            unit.__class__ = kind
            vars(unit).pop("training_step", None)
            vars(unit).update({name: own.copy() if name in _HOOK_TABLES else own for name, own in attributes.items()})


class _Loans:
    """Lets each rank run any blocks in any order, as uneven validation batches and generated texts need.

    Before a block runs, the ranks tell each other which blocks they want, and all gather each of those.
    """

    def __init__(self, blocks: list[Any]) -> None:
        self._slices = {block: [(place, place.weight) for place in places_in(block)] for block in blocks}
        # In a group of its own, a request can never be mistaken for a collective of the user's.
        self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._handles: list[Any] = []

    def open(self) -> None:
        self._handles = [
            handle
            for block in self._slices
            for handle in (
                block.register_forward_pre_hook(self._borrow, prepend=True),
                block.register_forward_hook(lambda block, *_: _put(self._slices[block]), always_call=True),
            )
        ]

    def serve(self) -> None:
        while self._trade(None):
            pulse.beat()

    def hand_over(self, device: str) -> None:
        for handle in self._handles:
            handle.remove()
        for block, slices in self._slices.items():
            _put(_gather(slices, keeps_requires_grad=True, device=device))
            if device == "meta":
                block.register_forward_pre_hook(_refuse_to_run)

    def _borrow(self, block: nn.Module, _: Any) -> None:
        self._trade(block)

    def _trade(self, wanted: nn.Module | None) -> bool:
        """Take part in one round of requests, and say whether there were any."""
        requests = torch.tensor([block is wanted for block in self._slices], dtype=torch.uint8)
        dist.all_reduce(requests, dist.ReduceOp.MAX, self._group)
        for (block, slices), is_wanted in zip(self._slices.items(), requests.tolist(), strict=True):
            if is_wanted:
                # Autocast would keep its copy of each weight that requires a gradient.
                wholes = _gather(slices, keeps_requires_grad=False)
                _put(wholes if block is wanted else ())
        return bool(requests.any())


def _refuse_to_run(*_: Any) -> NoReturn:
    raise InputError("After training, only rank 0 has the blocks of koja.shard_block. Check trainer.is_global_zero.")


def _gather(slices: _Slices, *, keeps_requires_grad: bool, device: str | None = None) -> _Slices:
    wholes: dict[Tensor, nn.Parameter] = {}
    for _, weight in slices:
        if weight not in wholes:
            values = weight.detach().full_tensor().to(device)
            wholes[weight] = nn.Parameter(values, keeps_requires_grad and weight.requires_grad)
    return [(place, wholes[weight]) for place, weight in slices]


def _put(weights: Iterable[tuple[Place, Any]]) -> None:
    for (layer, name), weight in weights:
        setattr(layer, name, weight)


def _form_of(unit: nn.Module) -> _Form:
    attributes = {name: vars(unit)[name].copy() for name in _HOOK_TABLES}
    return type(unit), attributes | {name: value for name, value in vars(unit).items() if name == "training_step"}


def _plain_form_of(unit: nn.Module) -> _Form:
    state, tables = fully_shard.state(unit), {name: vars(unit)[name].copy() for name in _HOOK_TABLES}  # type: ignore[attr-defined]
    for table in tables.values():
        for key in [key for key, hook in table.items() if getattr(hook, "__self__", None) is state]:
            del table[key]
    return type(unit).__bases__[-1], tables
