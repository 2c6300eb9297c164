"""Turns Python objects into plain data that loads weights-only, and back.

Every process of a run builds the same objects before it trains. Such an *original* is known by the path at which it was
first seen, and is restored in place, so that everything which refers to it still does. Any other object is built anew,
without calling its constructor, and only if its class is a container or belongs to a package that the run trusts.
"""

import datetime
import enum
import hashlib
import io
import itertools
import logging
import random
import socket
import sys
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import cache, reduce
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.loggers import Logger
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from koja.data.step import Step
from koja.distributed.blocks import local_shard
from koja.seeding import derive

Node = Any
"""A plain value, or a tuple of its kind, the path of the original that it is (or None), and its content."""

_PLAIN = (type(None), bool, int, float, str)
_TEXTUAL: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    bytes: (bytes.hex, bytes.fromhex),
    complex: (str, complex),
    Decimal: (str, Decimal),
    Fraction: (str, Fraction),
    PosixPath: (str, PosixPath),
    torch.device: (str, torch.device),
    torch.dtype: (
        lambda dtype: str(dtype).removeprefix("torch."),
        lambda name: torch.empty(0, dtype=vars(torch)[name]).dtype,
    ),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.timedelta: (lambda span: repr(span.total_seconds()), lambda text: datetime.timedelta(seconds=float(text))),
}
_CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set, frozenset, tuple)
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, type(threading.Lock()), type(threading.RLock()))
_NOT_LOOKED_INTO = (
    type, types.ModuleType, types.FunctionType, types.MethodType, Trainer, Logger, LightningDataModule, Dataset,
    DataLoader, logging.Logger,
)  # fmt: skip
_REMADE = {Metric: ("update", "compute", "_update_signature"), LightningModule: ("log",)}
"""These attributes stand in for methods. A copy of their owner makes them again, or does without."""
_HARMLESS_PACKAGES = ("torch.nn", "torch.optim", "torch.distributions", "torchmetrics", "types", "argparse")


class UnsaveableError(Exception):
    """The message names the class of the object that cannot be saved."""


class _ResourceError(Exception):
    """A library's object holds a file, a thread or a lock, so it is a tool of the run rather than its state."""


class Codec:
    """Encodes and decodes the objects of one process.

    Args:
        shared: Objects that are saved elsewhere, by name. A reference to one is stored as that name.
        packages: The user's packages, whose classes may be built anew.
        keeps_on_host: Whether the tensors of a run on the CPU stay there if the run moves to a GPU.
    """

    def __init__(
        self, shared: Mapping[str, Any], packages: Collection[str], device: torch.device, *, keeps_on_host: bool = False
    ) -> None:
        self.device = device
        self._may_follow = device.type == "cpu" and not keeps_on_host
        self._packages = tuple(f"{name}." for name in (*packages, *_HARMLESS_PACKAGES))
        self._shared = {id(value) for value in shared.values()}
        self._originals = dict(shared)
        self._weights: dict[str, Tensor] = {}
        self._weight_names: dict[Any, str] = {}
        self._paths = {id(value): name for name, value in shared.items()}

    def find_weights(self, module: nn.Module) -> None:
        """Note where the weights and buffers lie now, so that a tensor which shares their memory goes on doing so."""
        self._weights = {name: value for name, value in module.state_dict().items() if _address(value)}
        self._weight_names = {_address(value): name for name, value in self._weights.items()}

    def encode(self, value: Any, path: str | None = None) -> Node:
        """Encode a value. With a `path`, the objects in it become originals, and nothing is refused."""
        return self._encode(value, path, frozenset(), in_library=False)

    def _encode(self, value: Any, path: str | None, parents: frozenset[int], *, in_library: bool) -> Node:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in _TEXTUAL:
            return "text", None, (kind.__name__, _TEXTUAL[kind][0](value))
        if isinstance(value, Step):  # The next step brings a new one.
            return None
        if in_library and isinstance(value, _RESOURCES):
            raise _ResourceError
        if path is not None and id(value) not in self._paths:
            self._paths[id(value)], self._originals[path] = path, value
        origin = self._paths.get(id(value))

        def child(item: Any, key: object, in_library: bool = in_library) -> Node:
            return self._encode(item, path and f"{path}/{key}", parents | {id(value)}, in_library=in_library)

        if id(value) not in self._shared and id(value) not in parents and not isinstance(value, _NOT_LOOKED_INTO):
            try:
                if (content := self._content(value, child, is_original=origin is not None)) is not None:
                    return content[0], origin, content[1]
            except _ResourceError:
                if in_library or isinstance(value, _CONTAINERS):
                    raise
            except UnsaveableError:  # The user knows a library's object, and not the parts within it.
                if isinstance(value, _CONTAINERS) or self._is_trusted(kind):
                    raise
                raise UnsaveableError(kind.__name__) from None
        if origin is None:
            raise UnsaveableError(kind.__name__)
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase) and path is None:
            raise UnsaveableError(kind.__name__)  # Nothing shows how far an iterator has got.
        return "same", origin, None

    def _content(self, value: Any, child: Callable[..., Node], *, is_original: bool) -> tuple[str, Any] | None:
        """Return the kind and the content of a value, or None if it is opaque."""
        kind = type(value)
        if isinstance(value, Tensor):
            if value.is_meta or value.layout != torch.strided:
                return None
            if not value.requires_grad and (name := self._weight_names.get(_address(value))):
                return "weight", name
            data = local_shard(value.detach()).to("cpu", copy=True)
            # In a run on the CPU, nothing shows whether a tensor would follow the module to a GPU.
            on_device = None if value.is_cpu and self._may_follow else not value.is_cpu
            return "tensor", (data, on_device, value.is_leaf and value.requires_grad, kind is nn.Parameter)
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject or value.dtype.names:
                return None
            data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return "array", (data, value.dtype.str, value.shape, isinstance(value, np.generic))
        if (state := _generator_state(value)) is not None:
            return "generator", (state[0], Codec({}, (), self.device, keeps_on_host=True).encode(state[1]))
        if kind is itertools.count:
            return "count", [float(part) if "." in part else int(part) for part in repr(value)[6:-1].split(",")]
        if kind in (range, slice):
            return kind.__name__, (value.start, value.stop, value.step)
        if isinstance(value, enum.Enum):
            return ("enum", (_name_of(kind), value.name)) if _find(_name_of(kind)) is kind else None
        if not (is_original or self._may_build(kind)):
            return None
        if isinstance(value, dict):
            items: list[Any] = [(child(key, "key"), child(item, key)) for key, item in value.items()]
            factory = value.default_factory if isinstance(value, defaultdict) and not is_original else None
            return "dict", (_name_of(kind), items, factory and _factory_name(factory))
        if isinstance(value, _CONTAINERS):
            items = [child(item, place) for place, item in enumerate(value)]
            return "items", (_name_of(kind), items, getattr(value, "maxlen", None))
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if hasattr(value, name)]
        if isinstance(value, (*_RESOURCES, Iterator)) or not (slots or hasattr(value, "__dict__")):
            return None
        attributes = {name: getattr(value, name) for name in slots if name[:2] != "__"} | getattr(value, "__dict__", {})
        remade = [name for owner, names in _REMADE.items() if isinstance(value, owner) for name in names]
        attributes = {name: item for name, item in attributes.items() if is_original or name not in remade}
        is_library = not (self._is_trusted(kind) or isinstance(value, nn.Module))
        return "object", (_name_of(kind), {name: child(item, name, is_library) for name, item in attributes.items()})

    def decode(self, node: Node, replaces: Any = None) -> Any:
        """Rebuild a value. A tensor from a run on the CPU goes where the one it `replaces` is, or to the device."""
        if not isinstance(node, tuple):
            return node
        kind, origin, content = node
        live = self._originals.get(origin)
        match kind:
            case "same" if origin in self._originals:
                return live
            case "text" if content[0] == "device" and content[1] != "cpu":
                return self.device  # The run may have moved since.
            case "text":
                return next(parse for owner, (_, parse) in _TEXTUAL.items() if owner.__name__ == content[0])(content[1])
            case "tensor":
                data, on_device, *flags = content
                if on_device is None:
                    on_device = not (isinstance(replaces, Tensor) and replaces.is_cpu)
                return self._decode_tensor(live, data, on_device, *flags)
            case "weight" if content in self._weights:
                return self._weights[content]
            case "array":
                return _decode_array(live, *content)
            case "generator" if content[0] == "torch":
                return self._decode_torch_generator(live, *self.decode(content[1]))
            case "generator":
                return _decode_generator(live, content[0], self.decode(content[1]))
            case "count" | "range" | "slice":
                return {"count": itertools.count, "range": range, "slice": slice}[kind](*content)
            case "enum" if isinstance(members := _find(content[0]), enum.EnumMeta):
                return members[content[1]]
            case "dict" | "items":
                return self._decode_container(live, *content)
            case "object":
                value = live if _name_of(type(live)) == content[0] else _blank(self._buildable(content[0]))
                for name in getattr(value, "__dict__", {}).keys() - content[1].keys():
                    del vars(value)[name]
                for name, item in content[1].items():
                    object.__setattr__(value, name, self.decode(item, getattr(value, "__dict__", {}).get(name)))
                if isinstance(value, Metric) and value is not live:
                    value.__setstate__({})
                return value
        raise UnsaveableError(str(origin))

    def _decode_tensor(self, live: Any, data: Tensor, on_device: bool, requires_grad: bool, is_weight: bool) -> Tensor:
        if isinstance(live, Tensor) and (local_shard(live).shape, live.dtype) == (data.shape, data.dtype):
            local_shard(live.data).copy_(data)
            return live.requires_grad_(requires_grad) if live.is_leaf else live
        data = data.to(self.device if on_device else "cpu", copy=True)
        return nn.Parameter(data, requires_grad) if is_weight else data.requires_grad_(requires_grad)

    def _decode_torch_generator(self, live: Any, device: str, state: Tensor) -> torch.Generator:
        generator = live or torch.Generator("cpu" if device == "cpu" else self.device)
        if generator.device.type == torch.device(device).type:
            return generator.set_state(state)
        # Each kind of device has an algorithm of its own, so the stored state can only seed a new stream.
        return generator.manual_seed(derive(signature(state).hex()))

    def _decode_container(self, live: Any, name: str, nodes: list[Any], option: Any) -> Any:
        kind = type(live) if _name_of(type(live)) == name else self._buildable(name)
        base: Any = next(container for container in _CONTAINERS if issubclass(kind, container))
        is_mapping = issubclass(base, dict)
        items: list[Any] = [tuple(map(self.decode, node)) if is_mapping else self.decode(node) for node in nodes]
        if base in (tuple, frozenset):
            return torch.Size(items) if kind is torch.Size else base.__new__(kind, items)
        if type(live) is not kind:
            live = base.__new__(kind)
            base.__init__(live, *{deque: ((), option), defaultdict: (_FACTORIES.get(option),)}.get(base, ()))
        base.clear(live)
        if is_mapping:
            for key, item in items:
                base.__setitem__(live, key, item)
        else:
            (base.update if base is set else base.extend)(live, items)
        return live

    def _buildable(self, name: str) -> type:
        if not (isinstance(kind := _find(name), type) and self._may_build(kind)):
            raise UnsaveableError(name)
        return kind

    def _may_build(self, kind: type) -> bool:
        """Say whether a stored run, which may be a stranger's, is allowed to make an object of this class."""
        is_harmless = issubclass(kind, _CONTAINERS) or self._is_trusted(kind)
        return is_harmless and not hasattr(kind, "__del__") and _find(_name_of(kind)) is kind

    def _is_trusted(self, kind: type) -> bool:
        return f"{kind.__module__}.".startswith(self._packages) or _is_users_source(kind.__module__)


@cache
def _is_users_source(module: str) -> bool:
    """Say whether an imported module lies outside Python's own folders, the installed packages and koja."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or module.partition(".")[0] in ("koja", "__main__", "__mp_main__", *sys.stdlib_module_names):
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(PosixPath(file).parts)


def signature(node: Node) -> bytes:
    """Digest a node, to tell later whether its value has changed."""
    hasher = hashlib.blake2b(digest_size=16)
    pending = [node]
    while pending:
        if isinstance(part := pending.pop(), Tensor):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            hasher.update(part.contiguous().reshape(-1).view(torch.uint8).numpy().data)
        elif isinstance(part, tuple | list | dict):
            hasher.update(b"(%d" % len(part))
            pending.extend(part.items() if isinstance(part, dict) else part)
        else:
            hasher.update(ascii(part).encode())
    return hasher.digest()


_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, deque)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def _factory_name(factory: Any) -> str:
    if factory not in _FACTORIES.values():
        raise UnsaveableError("defaultdict with a factory of its own")
    return str(factory.__name__)


def _generator_state(value: Any) -> tuple[str, Any] | None:
    if isinstance(value, torch.Generator):
        return "torch", (str(value.device), value.get_state())
    if isinstance(value, np.random.Generator):
        return "numpy", value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return "legacy numpy", value.get_state(legacy=False)
    return ("python", value.getstate()) if type(value) is random.Random else None


def _decode_generator(live: Any, library: str, state: Any) -> Any:
    if library == "python":
        (live := live or random.Random()).setstate(state)
    elif library == "legacy numpy":
        (live := live or np.random.RandomState()).set_state(state)
    else:
        name = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
        (live := live or np.random.Generator(getattr(np.random, name)())).bit_generator.state = state
    return live


def _decode_array(live: Any, data: Tensor, dtype: str, shape: tuple[int, ...], is_scalar: bool) -> Any:
    array = np.frombuffer(data.numpy().tobytes(), dtype).reshape(shape).copy()
    if isinstance(live, np.ndarray) and live.flags.writeable and (live.shape, live.dtype) == (shape, array.dtype):
        live[...] = array
        return live
    return array[()] if is_scalar else array


def _address(value: Any) -> tuple[Any, ...] | None:
    if type(value) is not Tensor or value.layout != torch.strided or not value.numel():
        return None
    return value.device, value.data_ptr(), value.shape, value.stride(), value.dtype


def _blank(kind: type) -> Any:
    """Make an object without running any code of its class."""
    return (types.SimpleNamespace if issubclass(kind, types.SimpleNamespace) else object).__new__(kind)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find(name: str) -> Any:
    """Look a class up among the modules that are imported already. A stored run never causes an import."""
    module, _, qualified = name.partition(":")
    return reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part), qualified.split("."), sys.modules.get(module)
    )
