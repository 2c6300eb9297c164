"""Check and describe a user's Dataset by reading some of its records."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from koja.data.cache import digest
from koja.data.generators import OwnGenerators
from koja.data.loader import one_thread
from koja.data.rejects import shown
from koja.data.schedule import Indices
from koja.errors import InputError
from koja.seeding import reseed

PROBED_RECORDS = 16
_THOROUGH_LOADS = 512
_THOROUGH_SECONDS = 0.5


def check_repeats(load: Callable[[Indices], Any], records: int, name: str) -> None:
    """Refuse data that gives different values each time, even though the generators are keyed."""
    indices = evenly_spaced(records, PROBED_RECORDS)
    first, again = ([_draw(load, index, key) for key, index in enumerate(indices)] for _ in range(2))
    if first != again:
        raise _does_not_repeat(name)


def check_repeats_thoroughly(load: Callable[[Indices], Any], records: int, name: str, roots: tuple[Any, ...]) -> None:
    """Load many records twice, to notice a rare difference too. `roots` are the objects that `load` uses."""
    indices = np.resize(evenly_spaced(records, _THOROUGH_LOADS), _THOROUGH_LOADS if records else 0)
    deadline, first = time.monotonic() + _THOROUGH_SECONDS, []
    for key, index in enumerate(indices):
        first.append(_draw(load, index, key))
        if len(first) >= PROBED_RECORDS and time.monotonic() > deadline:
            break
    # Keyed generators are put back after a load. One that the same loads leave in another state was made late.
    states = OwnGenerators(*roots).states()
    keys = [*range(len(first))]
    if len(keys) % 2 == 0:  # After an even number of loads, data that alternates would give the same values again.
        keys = keys[:1] + keys
    if any(_draw(load, indices[key], key) != first[key] for key in keys):
        raise _does_not_repeat(name)
    if any(states.get(place, state) != state for place, state in OwnGenerators(*roots).states().items()):
        raise InputError(
            f"The {name} data makes a random generator only when it is first read, so koja cannot key it, and a run "
            "could not resume exactly. Make the generator in __init__."
        )


def _draw(load: Callable[[Indices], Any], index: np.integer, key: int) -> str:
    reseed("probe", key)
    with one_thread():
        return digest(*leaves(load(np.array([index]))))


def _does_not_repeat(name: str) -> InputError:
    return InputError(
        f"The {name} data gives other values each time, even with its random generators seeded, so a run could not "
        "resume exactly. It may count its calls, read the clock, or draw from a generator of its own that koja cannot "
        "find. Make such a generator in __init__ and keep it in an attribute, or seed it in __getitem__ from a global "
        "one, as with `random.getrandbits(32)`."
    )


def describe(record: Any) -> str:
    if isinstance(record, Mapping):
        return "{" + ", ".join(f"{shown(name)}: {describe(value)}" for name, value in record.items()) + "}"
    if isinstance(record, tuple):
        return f"({', '.join(map(describe, record))})"
    if isinstance(record, Tensor | np.ndarray) and record.ndim:
        return f"{str(record.dtype).removeprefix('torch.')} {list(record.shape)}"
    return shown(record)


def evenly_spaced(records: int, count: int) -> Indices:
    return np.unique(np.linspace(0, records - 1, min(count, records)).astype(np.int64))


def leaves(value: Any) -> Iterator[np.ndarray | str]:
    """Yield the numbers and text within a record or a batch. Objects of other kinds are skipped.

    Stored fingerprints depend on what this yields.
    """
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    elif isinstance(value, Tensor):
        dense = value.detach().cpu().to_dense()
        yield (dense.double() if dense.is_floating_point() else dense).numpy()
    elif isinstance(value, str):
        yield value
    elif isinstance(value, int | float) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield from [array] if array.dtype.kind in "biufc" else (str(x) for x in array.flat if isinstance(x, str))
