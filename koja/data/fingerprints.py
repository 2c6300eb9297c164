"""Fingerprints a user's Dataset: all of the arrays, tables and lists that it holds, and a sample of its records.

Floats need care, because two machines compute them with different last bits, and no digest can overlook that in
millions of values. So a fingerprint comes with an `Outline`, which holds sums of the floats in place of their bytes.
When two fingerprints differ, their outlines tell whether that is more than rounding.

Stored runs depend on every detail here, the limits included. A change needs a new `VERSION`, with the old one kept.
"""

import dataclasses
import hashlib
import itertools
import math
import os
import re
import stat
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from koja.data.cache import digest
from koja.data.generators import OwnGenerators, attributes
from koja.data.probes import PROBED_RECORDS, evenly_spaced, leaves
from koja.seeding import reseed

VERSION = 2
SAMPLED_RECORDS = 64

_MAX_COST = 2**30
"""How much is read in all, in bytes of arrays. Python's own objects take longer, and count as the sizes below."""
_NUMBER_COST, _TEXT_COST, _ARRAY_COST = 32, 256, 8192
_MAX_FILE_SIZES = 200_000
_MAX_DEPTH = 6
_SHORT = 64
_PIECE = 2**16
_ALWAYS_ZEROED_BYTES = 2**25
"""An uninitialised array of this size or more gets fresh pages from the system, which hold zeros."""
_MAX_SUMS = 8
_HELD_TOLERANCE, _LOADED_TOLERANCE = 4e-6, 1e-3
_PATH = re.compile(r"/[^\n]*|\S*/[^\n]*\.\w{1,8}")


class Outline(TypedDict):
    """A fingerprint in a form that can be compared with a tolerance."""

    without_floats: str
    """A digest of everything but the values of floats."""
    sums: str
    """Groups of three numbers: two randomly weighted sums of some floats, and how far rounding can move them."""


class Fingerprint(NamedTuple):
    digest: str
    outline: Outline | None
    """Fingerprints of version 1 have none."""
    coverage: dict[str, str]
    """For each split, what the fingerprint covers, in words."""
    sampled: list[str]
    """The splits in which a change could go unnoticed."""


class Source(NamedTuple):
    name: str
    dataset: Any
    sampler: Any
    generators: OwnGenerators


def differ_only_by_rounding(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Compare two outlines."""
    if one["without_floats"] != other["without_floats"]:
        return False
    first, second = (np.array(outline["sums"].split(), float).reshape(-1, 3) for outline in (one, other))
    return first.shape == second.shape and bool((abs(first - second)[:, :2] <= first[:, 2:]).all())


def first_fingerprint(dataset: Any, generators: OwnGenerators) -> str:
    """Return the fingerprint of version 1: a digest of the length and of a few records, with floats summed."""
    parts: list[Any] = [len(dataset)]
    with generators.restored():
        for _ in range(2 if generators else 0):  # That version's probe came first, and moved these generators on.
            reseed("probe")
            for index in evenly_spaced(len(dataset), PROBED_RECORDS).tolist():
                dataset[index]
        for index in evenly_spaced(len(dataset), SAMPLED_RECORDS).tolist():
            reseed("fingerprint", index)
            for leaf in leaves(dataset[index]):
                if isinstance(leaf, np.ndarray):
                    is_float = leaf.dtype.kind in "fc"
                    parts.append([leaf.shape, f"{np.abs(leaf).sum(dtype=float):.2e}"] if is_float else leaf)
                elif not _PATH.fullmatch(leaf):
                    parts.append(leaf)
    return digest(*parts)


def take_fingerprint(sources: Sequence[Source], folder: Path | None) -> Fingerprint:
    """Fingerprint datasets that nothing has read from yet. `folder` is data.path, which may move by itself."""
    holdings_by_source = [list(_holdings(source.dataset, source.sampler)) for source in sources]
    holdings = {id(holding.value): holding for found in holdings_by_source for holding in found}
    read = _read_within_limit(holdings, folder)
    samples = [_read_sample(source) for source in sources]
    for key, reading in list(read.items()):
        # An array that loading writes to is a buffer. It may have begun with whatever was in that memory.
        may_be_buffer = _is_array(value := holdings[key].value) and _cost(value) < _ALWAYS_ZEROED_BYTES
        if may_be_buffer and _read(holdings[key], folder).exact() != reading.exact():
            del read[key], holdings[key]

    held = list(read.values())
    loaded = [reading for sample in samples for reading in sample]
    lengths = [len(source.dataset) for source in sources], [holding.length for holding in holdings.values()]
    without_floats = digest(lengths, [reading.without_floats.hexdigest() for reading in (*held, *loaded)])
    sums = [*_fold(held, _HELD_TOLERANCE), *_fold(loaded, _LOADED_TOLERANCE)]
    outline = Outline(without_floats=without_floats, sums=" ".join(f"{number:.10g}" for number in sums))
    whole = digest(without_floats, [reading.exact() for reading in held], [part.rounded() for part in loaded])

    coverage, sampled = {}, []
    for source, found, sample in zip(sources, holdings_by_source, samples, strict=True):
        kept = [(holding, read.get(id(holding.value))) for holding in found if id(holding.value) in holdings]
        is_whole, coverage[source.name] = _describe_coverage(source.dataset, kept, sample)
        if not is_whole:
            sampled.append(source.name)
    return Fingerprint(whole, outline, coverage, sampled)


class _Holding(NamedTuple):
    """An array, table or list that a dataset keeps."""

    name: str
    value: Any
    length: int
    owner: Any
    """The innermost dataset through which it was found."""


def _holdings(dataset: Any, sampler: Any) -> Iterator[_Holding]:
    """Yield the data within a dataset. Single values are left out, since they may tell of the machine or the time."""
    queue = deque([("records", dataset, dataset), *((*entry, sampler) for entry in attributes(sampler).items())])
    seen: dict[int, Any] = {}
    while queue:
        name, value, owner = queue.popleft()
        if id(value) in seen or "cache" in name.lower():
            continue
        seen[id(value)] = value
        if _is_hugging_face(value):
            tables = {"table": value.data, "indices": value._indices}
            queue.extend((name, table.table, value) for name, table in tables.items() if table is not None)
        elif _is_data(value, owner):
            yield _Holding(name, value, _length(value) or 0, owner)
        elif isinstance(value, list | tuple):
            queue.extend((name, item, owner) for item in value)
        elif isinstance(value, dict):
            entries = [(key, value[key]) for key in _sorted_keys(value)]
            queue.extend((str(key) if str(key).isidentifier() else name, item, owner) for key, item in entries)
        elif _may_hold_data(value, owner):
            is_dataset = isinstance(value, Dataset) or value is dataset
            queue.extend((*entry, value if is_dataset else owner) for entry in sorted(attributes(value).items()))


def _is_data(value: Any, owner: Any) -> bool:
    if _is_array(value) or _is_table(value) or isinstance(value, range):
        return True
    if isinstance(value, str | bytes):
        return len(value) > 4096  # This is longer than any path.
    if not isinstance(value, list | tuple | dict) or not value:
        return False
    items = _some_items(value)
    if any(isinstance(item, Dataset) or _is_hugging_face(item) or callable(item) for item in items):
        return False
    if len(value) > _SHORT:
        return True
    # A short container may as well hold settings, or one array for each column.
    if isinstance(value, dict) or all(_is_array(item) or _is_table(item) for item in items):
        return False
    return len(value) == _length(owner) or (len(value) > 1 and all(map(_is_path, items)))


def _may_hold_data(value: Any, owner: Any) -> bool:
    """Say whether to look inside an object. Those of other libraries, such as connections, differ on every start."""
    package = type(value).__module__.partition(".")[0]
    if isinstance(value, type) or package == "omegaconf" or hasattr(type(value), "train_dataloader"):
        return False
    if value is owner or isinstance(value, Dataset | SimpleNamespace):
        return True
    is_indexed = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    is_related = package == type(owner).__module__.partition(".")[0] and package != "builtins"
    return not callable(value) and (is_indexed or is_related or dataclasses.is_dataclass(value))


def _read_within_limit(holdings: dict[int, _Holding], folder: Path | None) -> dict[int, "_Reading"]:
    """Read the smallest holdings first, until the next would take too long."""
    costs = {key: _cost(holding.value) for key, holding in holdings.items()}
    order = sorted(costs, key=costs.__getitem__)
    totals = itertools.accumulate(costs[key] for key in order)
    affordable = {key for key, total in zip(order, totals, strict=True) if total <= _MAX_COST}
    return {key: _read(holding, folder) for key, holding in holdings.items() if key in affordable}


def _cost(value: Any, depth: int = 0) -> int:
    """Estimate the work of reading a value. This must give the same on every machine, so it is not a time."""
    if isinstance(value, torch.Tensor):
        return _ARRAY_COST + value.numel() * value.element_size()
    if isinstance(value, np.ndarray):
        return _ARRAY_COST + (_cost(value.flat[0], depth) * value.size if _holds_objects(value) else value.nbytes)
    if _is_instance(value, "pandas", "DataFrame", "Series"):
        return len(value) * _cost(value.iloc[:1].to_numpy().tolist(), depth)
    if _is_table(value):
        return max(value.nbytes, len(value) * _NUMBER_COST)
    if isinstance(value, str | bytes | PurePath):
        return _TEXT_COST if _is_path(value) else max(_TEXT_COST, len(value))  # type: ignore[arg-type]
    if _is_record_object(value):
        value = attributes(value)
    if isinstance(value, list | tuple | dict) and value and depth < _MAX_DEPTH:
        items = _some_items(value, 16 if depth < 2 else 4)
        return _NUMBER_COST + sum(_cost(item, depth + 1) for item in items) * len(value) // len(items)
    return _NUMBER_COST


def _read(holding: _Holding, folder: Path | None) -> "_Reading":
    settings = attributes(holding.owner).values()
    roots = [os.fspath(root) for root in settings if isinstance(root, str | PurePath) and len(str(root)) < 4096]
    reading, value = _Reading(folder, roots), holding.value
    if isinstance(value, list) and holding.length != _length(holding.owner) and {*map(type, value)} == {str}:
        value = sorted(value)  # A list that was made from a set has another order in every process.
    reading.add(value)
    return reading


def _read_sample(source: Source) -> list["_Reading"]:
    """Load a few records. Each of their fields is summed apart, so that large values do not drown small ones."""
    fields = [_Reading() for _ in range(_MAX_SUMS)]
    for index in evenly_spaced(len(source.dataset), SAMPLED_RECORDS).tolist():
        reseed("fingerprint", index)
        with source.generators.keyed():
            record = source.dataset[index]
        for field, leaf in zip(itertools.cycle(fields), leaves(record)):
            if isinstance(leaf, np.ndarray):
                field.add_array(leaf)
            elif not _PATH.fullmatch(leaf):
                field.add_texts([leaf])
    return fields


class _Reading:
    """The digests and sums of some values. Lists are read a column at a time, which is far quicker than by item."""

    def __init__(self, folder: Path | None = None, roots: Sequence[str] = ()) -> None:
        self.without_floats, self._floats = hashlib.sha256(), hashlib.sha256()
        self.sums, self.squares = np.zeros(2), 0.0
        self.values = self.files = 0
        """How many numbers and characters were read, and how many files were measured."""
        self.is_complete = True
        self._folder, self._roots, self._pieces = folder, roots, 0

    def exact(self) -> str:
        return self.without_floats.hexdigest() + self._floats.hexdigest()

    def rounded(self) -> list[Any]:
        norm = math.sqrt(self.squares)
        return [f"{norm:.2e}", *(round(1000 * total / (norm or 1)) for total in self.sums.tolist())]

    def add(self, value: Any, depth: int = 0) -> None:
        if _is_array(value):
            self.add_array(value, depth)
        elif _is_instance(value, "pandas", "DataFrame"):
            for _, column in value.items():
                self.add(column, depth)
        elif _is_instance(value, "pandas", "Series"):
            self.add_array(value.to_numpy(), depth)
        elif _is_instance(value, "pyarrow", "Table", "RecordBatch"):
            for column in value.columns:
                self.add(column, depth)
        elif _is_table(value):
            for start in range(0, len(value), _PIECE):  # How the rows were cut into chunks must not matter.
                self._add_arrow(value.slice(start, _PIECE), depth)
        elif isinstance(value, range):
            self._note(value)
            self.values += len(value)
        else:
            self._add_column(value if isinstance(value, list | tuple) else [value], depth)

    def add_array(self, array: Any, depth: int = 0) -> None:
        if isinstance(array, torch.Tensor):
            if array.layout != torch.strided or array.is_nested or array.is_meta or array.is_quantized:
                self.is_complete = False
                return
            array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
        array = np.asarray(array)
        self._note(array.shape)
        if array.dtype.names:
            for name in array.dtype.names:
                self.add_array(array[name], depth)
        elif _holds_objects(array):
            self._add_column(array.ravel().tolist(), depth + 1)
        else:
            self.values += array.size
            flat = array.reshape(-1)
            for start in range(0, len(flat), _PIECE):
                piece = np.ascontiguousarray(flat[start : start + _PIECE])
                if piece.dtype.kind in "fc":
                    self._add_floats(piece.view(piece.real.dtype))
                else:
                    self.without_floats.update(piece.view(np.uint8).data)

    def add_texts(self, texts: Sequence[str]) -> None:
        for start in range(0, len(texts), 1024):
            text = "\0".join(texts[start : start + 1024])
            self.without_floats.update(text.encode(errors="surrogatepass") + b"\0")
            self.values += len(text)

    def _note(self, fact: Any) -> None:
        self.without_floats.update(repr(fact).encode())

    def _add_floats(self, piece: np.ndarray) -> None:
        values = piece.astype(np.float64)
        if not (is_usual := abs(values) < 1e30).all():  # Infinities, NaNs and fill values would drown the rest.
            self._note((np.flatnonzero(~is_usual).tolist(), (values[~is_usual] > 0).tolist()))
            values[~is_usual] = 0
            piece = values
        self._floats.update(piece.view(np.uint8).data)
        weights = _weights()
        self.sums += weights[:, -1 - self._pieces % _PIECE] * np.einsum("ij,j->i", weights[:, : len(values)], values)
        self.squares += float(np.einsum("i,i->", values, values))
        self._pieces += 1

    def _add_arrow(self, column: Any, depth: int) -> None:
        import pyarrow as pa

        if isinstance(column, pa.ChunkedArray):
            try:
                column = column.combine_chunks()
            except pa.ArrowException:  # For one, an array of text cannot hold more than 2 GB.
                self.is_complete = False
                return
        if isinstance(column, pa.ExtensionArray):
            column = column.storage
        if column.null_count:
            self._note(np.flatnonzero(column.is_null().to_numpy(zero_copy_only=False)).tolist())
            column = column.drop_null()
        if isinstance(column, pa.StructArray):
            for field in column.flatten():
                self._add_arrow(field, depth)
        elif type(column) in (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray):
            self.without_floats.update(column.value_lengths().to_numpy().astype(np.int64).tobytes())
            self._add_arrow(column.flatten(), depth)
        elif pa.types.is_primitive(column.type):
            self.add_array(column.to_numpy(zero_copy_only=False), depth)
        else:
            self._add_column(column.to_pylist(), depth)

    def _add_column(self, items: Sequence[Any], depth: int) -> None:
        self._note(len(items))
        if depth > _MAX_DEPTH:
            self.is_complete = False
        elif len(kinds := {*map(type, items)}) == 1:
            self._add_alike(items, depth)
        elif kinds:
            groups: dict[type, list[int]] = {}
            for place, item in enumerate(items):
                groups.setdefault(type(item), []).append(place)
            for places in groups.values():
                self.without_floats.update(np.array(places, np.int64).tobytes())
                self._add_alike([items[place] for place in places], depth)

    def _add_alike(self, items: Sequence[Any], depth: int) -> None:
        first = items[0]
        if isinstance(first, str | PurePath):
            self._add_strings([*map(os.fspath, items)])
        elif isinstance(first, bytes):
            self._note([*map(len, items)])
            self.values += sum(map(len, items))
            for item in items:
                self.without_floats.update(item)
        elif isinstance(first, int | float | np.number | np.bool_):
            if (array := np.array(items)).dtype.hasobject:  # These are integers of more than 64 bits.
                self.add_texts([*map(hex, items)])
            else:
                self.add_array(array)
        elif isinstance(first, list | tuple):
            self._add_rows(items, depth)
        elif isinstance(first, dict) or _is_record_object(first):
            records = items if isinstance(first, dict) else [*map(attributes, items)]
            keys = [_sorted_keys(record) for record in records]
            if any(others != keys[0] for others in keys) or len(keys[0]) > _SHORT:
                self._add_rows(keys, depth)
            else:
                self._add_column(keys[0], depth + 1)
            self._add_rows([[record[key] for key in row] for record, row in zip(records, keys, strict=True)], depth)
        elif _is_array(first) or _is_table(first) or isinstance(first, range):
            for item in items:
                self.add(item, depth + 1)
        elif type(first).__module__ in ("datetime", "decimal", "fractions", "uuid"):
            self.add_texts([*map(str, items)])
        elif first is not None:
            self.is_complete = False

    def _add_rows(self, rows: Sequence[Sequence[Any]], depth: int) -> None:
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        self.without_floats.update(lengths.tobytes())
        cells, width = [*itertools.chain.from_iterable(rows)], len(rows[0])
        columns = width if width <= _SHORT and (lengths == width).all() else 1
        for column in range(columns):
            self._add_column(cells[column::columns], depth + 1)

    def _add_strings(self, strings: list[str]) -> None:
        """Read text as it is, and paths in a way that does not change when the data moves."""
        if (root := self._root_of_files(strings)) is not None:
            self._add_files(strings, root)
            return
        paths = {string for string in strings if "/" in string and _PATH.fullmatch(string)}
        # Many paths are likely to name records, and a few to name the folders that the data lies in.
        names = {path: path.rpartition("/")[2] if len(paths) > 8 else "" for path in paths}
        self.add_texts([names.get(string, string) for string in strings] if paths else strings)

    def _root_of_files(self, names: list[str]) -> str | None:
        """Return the folder that these names of files are relative to, or None if they name no files."""
        sample = _some_items(names, 8)
        if not all("/" in name or "." in name for name in sample):
            return None
        for root in (*self._roots, ""):
            if sum(_size(root, name) >= 0 for name in sample) * 2 > len(sample):
                return root
        return None

    def _add_files(self, names: list[str], root: str) -> None:
        inside = "" if self._folder is None else f"{self._folder}/"
        for is_inside in (True, False):
            group = [name for name in names if name.startswith(inside) == is_inside]
            shared = os.path.commonprefix(group)  # noqa: RUF071 (commonpath is far slower on a million names)
            # The name of a lone file is data.path's to change.
            start = len(shared) if {*group} == {shared} else shared.rfind("/") + 1
            self.add_texts([name[start:] for name in group])
        measured = evenly_spaced(len(names), _MAX_FILE_SIZES).tolist()
        self._note([_size(root, names[index]) for index in measured])
        self.files += len(measured)
        self.is_complete &= len(measured) == len(names)


def _fold(readings: list[_Reading], tolerance: float) -> Iterator[float]:
    """Yield the readings' sums, added up into so few groups that a run's summary can hold them."""
    with_floats = [reading for reading in readings if reading.squares]
    for group in range(min(_MAX_SUMS, len(with_floats))):
        members = with_floats[group::_MAX_SUMS]
        weighted = [_weights()[:, number % _PIECE] * member.sums for number, member in enumerate(members)]
        yield from np.sum(weighted, axis=0).tolist()
        yield tolerance * math.sqrt(sum(member.squares for member in members))


def _describe_coverage(
    dataset: Any, holdings: list[tuple[_Holding, _Reading | None]], sample: list[_Reading]
) -> tuple[bool, str]:
    """Say whether all of a dataset is covered. It is not if it holds too little to make its records from."""
    records = len(dataset)
    if records <= SAMPLED_RECORDS:
        return True, f"all {records:,} records"
    parts = {id(part) for part in _innermost(dataset)}
    wrapped = [entry for entry in holdings if entry[0].name not in ("indices", "cumulative_sizes")]
    read = [reading for _, reading in wrapped if reading is not None]
    in_part = [holding.name for holding, reading in holdings if reading is None or not reading.is_complete]
    has_files = any(reading.files for reading in read)
    needed = sum(field.values for field in sample) / SAMPLED_RECORDS * records
    holds_enough = has_files or (needed > 0 and 2 * sum(reading.values for reading in read) >= needed)
    each_part_holds = len(parts) == 1 or len({id(holding.owner) for holding, _ in wrapped}) >= len(parts)
    if holds_enough and each_part_holds and not in_part:
        return True, f"all {records:,} records{', with files by name and size' if has_files else ''}"
    words = f"only a sample of {SAMPLED_RECORDS} of the {records:,} records"
    if whole := sorted({holding.name for holding, _ in wrapped} - {*in_part}):
        words += f", and all of the dataset's {', '.join(whole[:5])}"
    return False, words


def _innermost(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, Subset | ConcatDataset):
        for part in dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset.dataset]:
            yield from _innermost(part)
    else:
        yield dataset


@cache
def _weights() -> np.ndarray:
    """Return two rows of fixed weights, none of them near 0. RandomState gives the same in every version of NumPy."""
    drawn = np.random.RandomState(0).uniform(-0.5, 0.5, (2, _PIECE))
    return drawn + 0.75 * np.sign(drawn)


def _size(root: str, name: str) -> int:
    """Return the size of a file, or -1 if there is no such file. pathlib would take twice as long."""
    try:
        status = os.stat(os.path.join(root, name))  # noqa: PTH116, PTH118
    except (OSError, ValueError):
        return -1
    return status.st_size if stat.S_ISREG(status.st_mode) else -1


def _some_items(container: Any, count: int = _SHORT) -> list[Any]:
    if isinstance(container, dict):
        return list(itertools.islice(container.values(), count))
    return list(container[:: -(-len(container) // count)])


def _sorted_keys(record: dict[Any, Any]) -> list[Any]:
    with suppress(TypeError):
        return sorted(record)
    return list(record)


def _length(value: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(value)
    return None


def _is_instance(value: Any, package: str, *classes: str) -> bool:
    """Test for a class of an optional package, without importing that."""
    return any(name in classes for name in _classes_from(package, type(value)))  # type: ignore[arg-type]


@cache
def _classes_from(package: str, kind: type) -> list[str]:
    return [base.__name__ for base in kind.__mro__ if base.__module__.partition(".")[0] == package]


def _is_hugging_face(value: Any) -> bool:
    return _is_instance(value, "datasets", "Dataset") and "_indices" in attributes(value)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor)


def _is_table(value: Any) -> bool:
    is_arrow = _is_instance(value, "pyarrow", "Table", "RecordBatch", "ChunkedArray", "Array")
    return is_arrow or _is_instance(value, "pandas", "DataFrame", "Series")


def _is_path(value: Any) -> bool:
    return isinstance(value, PurePath) or (isinstance(value, str) and bool(_PATH.fullmatch(value)))


def _is_record_object(value: Any) -> bool:
    return isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def _holds_objects(array: np.ndarray) -> bool:
    return array.dtype.kind in "OUST" and array.size > 0
