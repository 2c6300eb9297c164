"""Check, fingerprint and describe a user's Dataset by reading a few of its records."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from koja.data.cache import digest
from koja.data.loader import one_thread
from koja.data.rejects import shown
from koja.data.schedule import Indices
from koja.errors import InputError
from koja.seeding import reseed

_FINGERPRINTED_RECORDS = 64
_REPEATED_RECORDS = 16
_PATH = re.compile(r"/[^\n]*|\S*/[^\n]*\.\w{1,8}")


def check_repeats(load: Callable[[Indices], Any], records: int) -> None:
    """Refuse data that gives different values each time, even though the global generators are seeded."""

    def draw() -> str:
        reseed("probe")
        indices = _evenly_spaced(records, _REPEATED_RECORDS)
        with one_thread():
            return digest(*(leaf for index in indices for leaf in _leaves(load(index[None]))))

    if draw() != draw():
        raise InputError(
            "The training data gives other values each time, even with the generators of Python, NumPy and torch "
            "seeded, so a run could not resume exactly. If a transform has a generator of its own, seed it in "
            "__getitem__ from a global one, as with `random.getrandbits(32)`."
        )


def fingerprint_of(dataset: Any) -> str:
    """Digest the length and a few evenly spaced records. Floats are rounded, as last bits differ between machines."""
    parts: list[Any] = [len(dataset)]
    for index in _evenly_spaced(len(dataset), _FINGERPRINTED_RECORDS).tolist():
        reseed("fingerprint", index)
        for leaf in _leaves(dataset[index]):
            if isinstance(leaf, np.ndarray):
                parts.append([leaf.shape, f"{np.abs(leaf).sum(dtype=float):.2e}"] if leaf.dtype.kind in "fc" else leaf)
            elif not _PATH.fullmatch(leaf):  # a path would change when the data moves
                parts.append(leaf)
    return digest(*parts)


def describe(record: Any) -> str:
    if isinstance(record, Mapping):
        return "{" + ", ".join(f"{shown(name)}: {describe(value)}" for name, value in record.items()) + "}"
    if isinstance(record, tuple):
        return f"({', '.join(map(describe, record))})"
    if isinstance(record, Tensor | np.ndarray) and record.ndim:
        return f"{str(record.dtype).removeprefix('torch.')} {list(record.shape)}"
    return shown(record)


def _evenly_spaced(records: int, count: int) -> Indices:
    return np.unique(np.linspace(0, records - 1, min(count, records)).astype(np.int64))


def _leaves(value: Any) -> Iterator[np.ndarray | str]:
    """Yield the numbers and text within a record or a batch. Objects of other kinds are skipped."""
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif isinstance(value, Tensor):
        dense = value.detach().cpu().to_dense()
        yield (dense.double() if dense.is_floating_point() else dense).numpy()
    elif isinstance(value, str):
        yield value
    elif isinstance(value, int | float) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield from [array] if array.dtype.kind in "biufc" else (str(x) for x in array.flat if isinstance(x, str))
