"""Finds the random generators that a user's dataset or sampler keeps, and keys them like the global ones."""

import itertools
import pickle
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from koja.seeding import derive

_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random, torch.Generator)
_WITHOUT_PARTS = (str, bytes, int, float, type(None), range, np.ndarray, np.generic, torch.Tensor, ModuleType)
_STANDARD_HOLDERS = ("types", "collections", "functools", "argparse")
"""The standard library's modules whose objects hold a user's values. Its others, such as loggers, are not searched."""
_LONG_CONTAINER = 256
_SAMPLED_ITEMS = 16
_MAX_OBJECTS = 200_000

Parts = Iterator[tuple[str, Any]]


class OwnGenerators:
    """The generators of NumPy, Python and torch that can be reached from `roots`, apart from the global ones."""

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._keys: list[tuple[str, Any]] | None = self._find()

    def __bool__(self) -> bool:
        return bool(self._with_keys())

    def states(self) -> dict[str, bytes]:
        """Return the generators' present states, by where they were found."""
        return {place: _comparable_state(generator) for place, generator in self._with_keys()}

    @contextmanager
    def keyed(self) -> Iterator[None]:
        """Seed each generator from the key of the latest `reseed`, without drawing from the global generators."""
        if not self:
            yield
            return
        seed = torch.default_generator.initial_seed()
        with self.restored():
            for place, generator in self._with_keys():
                _seed(generator, derive(seed, place))
            yield

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put the states back afterwards, so that code which shares a generator cannot tell who loaded the data."""
        before = [(generator, _get_state(generator)) for _, generator in self._with_keys()]
        try:
            yield
        finally:
            for generator, state in before:
                _set_state(generator, state)

    def _with_keys(self) -> list[tuple[str, Any]]:
        if self._keys is None:
            self._keys = self._find()
        return self._keys

    def _find(self) -> list[tuple[str, Any]]:
        """Generators that were seeded alike, as for an image and its mask, share a key and so stay in step."""
        first_places: dict[bytes, str] = {}
        return [
            (first_places.setdefault(_comparable_state(generator), place), generator)
            for place, generator in _search(self._roots)
        ]

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker searches anew, because it has its own copy of a generator that is a module's global."""
        return {"_roots": self._roots, "_keys": None}


def attributes(value: Any) -> dict[str, Any]:
    """Return what an object stores in its `__dict__` and its slots, without running any of its code."""
    found: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for slot in _slots(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    return found


@cache
def is_users_file(file: str | None) -> bool:
    """Say whether a source file belongs neither to Python, nor to an installed package, nor to koja."""
    if file is None:
        return False
    path = Path(file).resolve()
    folders = Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1]
    return not {"site-packages", "dist-packages"} & {*path.parts} and not any(map(path.is_relative_to, folders))


def _search(roots: tuple[Any, ...]) -> Parts:
    """Yield each generator once, with its place. The search is breadth first, so that records cannot use it up."""
    seen = {id(generator): generator for generator in _global_generators()}
    queue = deque((str(number), root) for number, root in enumerate(roots))
    code: deque[tuple[str, Any]] = deque()  # Code comes last, so that editing it renames no attribute's place.
    while queue or code:
        place, value = (queue or code).popleft()
        if issubclass(type(value), np.random.Generator):
            value = value.bit_generator
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), _GENERATORS):
            if not isinstance(value, random.SystemRandom):  # This one cannot be seeded.
                yield place, value
        elif len(seen) + len(queue) < _MAX_OBJECTS or callable(value):
            queue.extend((f"{place}.{name}", part) for name, part in _parts(value) if _may_have_parts(part))
            code.extend((name, part) for name, part in _named_by_code(value) if _may_have_parts(part))


def _may_have_parts(value: Any) -> bool:
    return not issubclass(type(value), _WITHOUT_PARTS)


def _parts(value: Any) -> Parts:
    kind = type(value)
    if issubclass(kind, list | tuple | dict | deque):
        yield from _items(value)
    elif issubclass(kind, partial):
        yield from {"func": value.func, "args": value.args, "keywords": value.keywords}.items()
    elif kind in (MethodType, BuiltinFunctionType):
        yield "self", value.__self__
    elif kind is FunctionType:
        yield from {"defaults": value.__defaults__, "keywords": value.__kwdefaults__}.items()
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                yield name, cell.cell_contents
    package = str(kind.__module__).partition(".")[0]
    if not issubclass(kind, type) and (package not in sys.stdlib_module_names or package in _STANDARD_HOLDERS):
        yield from attributes(value).items()


def _items(container: Any) -> Parts:
    """Yield a container's items, unless it is long and a few of them show that it holds only records."""
    kind = next(kind for kind in (list, tuple, dict, deque) if isinstance(container, kind))
    items: Any = dict.values(container) if kind is dict else container
    if (count := kind.__len__(container)) > _LONG_CONTAINER:
        is_plain_sequence = type(container) in (list, tuple)
        sample = items[:: count // _SAMPLED_ITEMS] if is_plain_sequence else itertools.islice(items, _SAMPLED_ITEMS)
        if not any(map(_may_draw, sample)):
            return
    # A dict's keys may be paths, which change when the data moves, so its values are numbered too.
    stored = items if kind is dict else kind.__iter__(container)
    yield from ((str(number), item) for number, item in zip(range(_MAX_OBJECTS), stored, strict=False))


def _may_draw(item: Any) -> bool:
    if callable(item) or issubclass(type(item), (Dataset, *_GENERATORS)):
        return True
    parts = item[:_SAMPLED_ITEMS] if type(item) in (list, tuple) else attributes(item).values()
    return any(callable(part) or issubclass(type(part), _GENERATORS) for part in parts)


def _named_by_code(value: Any) -> Parts:
    """Yield what the user's own code refers to: an object's class, a class's members and a function's globals."""
    kind = type(value)
    if kind is MethodType:
        yield getattr(value.__func__, "__qualname__", "method"), value.__func__
    elif kind in (staticmethod, classmethod, property):
        function = value.fget if kind is property else value.__func__
        yield getattr(function, "__qualname__", "method"), function
    elif kind is FunctionType:
        if is_users_file(value.__globals__.get("__file__")):
            yield from _globals_used(value)
    elif issubclass(kind, type):
        for base in filter(_is_users_class, value.__mro__):
            yield from ((f"{base.__qualname__}.{name}", member) for name, member in vars(base).items())
    elif _is_users_class(kind):
        yield kind.__qualname__, kind


def _globals_used(function: FunctionType) -> Parts:
    names = dict.fromkeys(_names_in(function.__code__))
    for name in names:
        yield f"{function.__module__}.{name}", (found := function.__globals__.get(name))
        if type(found) is ModuleType and is_users_file(vars(found).get("__file__")):
            yield from ((f"{found.__name__}.{member}", vars(found).get(member)) for member in names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_users_class(kind: type) -> bool:
    return is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None))


@cache
def _slots(kind: type) -> list[MemberDescriptorType]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _global_generators() -> list[Any]:
    of_python, of_numpy = vars(random)["_inst"], np.random.mtrand._rand
    of_torch = [torch.default_generator, *torch.cuda.default_generators]
    return [of_python, of_numpy, of_numpy._bit_generator, *of_torch]


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        if type(bits := generator._bit_generator) is np.random.MT19937:
            generator.seed(seed % 2**32)
        else:
            generator.set_state({**type(bits)(seed).state, "has_gauss": 0, "gauss": 0.0})
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _comparable_state(generator: Any) -> bytes:
    state = _get_state(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
