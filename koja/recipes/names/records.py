"""A table's rows, cleaned, split by name and tokenised once, into the cache."""

import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, TypedDict, TypeVar

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from koja.data.cache import Arrays, cached_arrays, digest
from koja.data.rejects import Rejects
from koja.data.schedule import Indices
from koja.data.tables import Table
from koja.errors import InputError
from koja.recipes.names.sources import Source, TableOptions
from koja.recipes.names.spelling import AGE_GROUPS, UnusableError, clean_age, clean_name, split_name
from koja.recipes.names.tokens import Vocabulary, tokenise

T = TypeVar("T")
TRAIN, VALIDATION, TEST = range(3)
OVER_MAX_LEN = "not shorter than data.max_len"
_CACHE_LAYOUT = 1


class NameBatch(TypedDict):
    name: list[str]
    age: Tensor
    """int64 [B]: the age group."""
    years: Tensor
    """int64 [B]: the age itself."""
    tokens: Tensor
    """int64 [B, L]: ids, END, then PAD."""


@dataclass(frozen=True)
class CleanRows:
    names: list[str]
    """Each once, in order of first appearance."""
    name_of_row: NDArray[np.int32]
    years: NDArray[np.int16]
    rejects: Rejects


def clean_rows(
    table: Table, label: str, language: str, *, max_len: int | None = None, max_tokens: int | None = None
) -> CleanRows:
    def usable_name(value: object) -> str:
        name = clean_name(value, language)
        if max_len is not None and len(name) >= max_len:
            raise UnusableError(OVER_MAX_LEN)
        if max_tokens is not None and len(name) > max_tokens and len(tokenise(name)) > max_tokens:
            raise UnusableError(f"too long for the model (data.{language}.max_tokens is {max_tokens})")
        return name

    raw_names, names, name_codes = _clean_distinct(table.columns[0], usable_name, label)
    raw_ages, ages, age_codes = _clean_distinct(table.columns[1], clean_age, label)
    usable = _is_usable(names)[name_codes] & _is_usable(ages)[age_codes]
    rejects = Rejects(label, total=len(usable) + len(table.broken))
    for cause, line, text in table.broken:
        rejects.add(cause, f"line {line}", text)
    for row in np.flatnonzero(~usable).tolist():
        name, age = name_codes[row], age_codes[row]
        cause = names[name] if isinstance(names[name], UnusableError) else ages[age]
        rejects.add(str(cause), table.place(row), (raw_names[name], raw_ages[age]))

    codes, first_rows = np.unique(name_codes[usable], return_index=True)
    ids: dict[str, int] = {}
    id_of_code = np.zeros(len(names), np.int32)
    for code in codes[np.argsort(first_rows)].tolist():  # several spellings may be one name
        id_of_code[code] = ids.setdefault(str(names[code]), len(ids))
    years = np.array([age if isinstance(age, int) else 0 for age in ages], np.int16)
    return CleanRows(list(ids), id_of_code[name_codes[usable]], years[age_codes[usable]], rejects)


def _clean_distinct(
    column: pa.Array, clean: Callable[[object], T], label: str
) -> tuple[list[Any], list[T | UnusableError], NDArray[np.int32]]:
    """Each distinct value, what cleaning makes of it, and every row's place among them."""
    try:
        plain = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        encoded = plain.cast(pa.large_string()).dictionary_encode(null_encoding="encode")
    except pa.ArrowException as error:
        raise InputError(f"{label}: a column of type {column.type} holds neither names nor ages.") from error
    values = encoded.dictionary.to_pylist()
    cleaned: list[T | UnusableError] = []
    for value in values:
        try:
            cleaned.append(clean(value))
        except UnusableError as error:
            cleaned.append(error.with_traceback(None))
    return values, cleaned, encoded.indices.to_numpy()


def _is_usable(cleaned: list[Any]) -> NDArray[np.bool_]:
    return np.array([not isinstance(value, UnusableError) for value in cleaned], bool)


def groups_of(years: NDArray[np.integer]) -> NDArray[np.int64]:
    return np.clip(years.astype(np.int64) // 10, 0, AGE_GROUPS - 1)


def assign_splits(rows: CleanRows, held_out_share: float) -> NDArray[np.int8]:
    """By a hash of the name alone, since full names repeat: every seed, stage and table holds out the same names."""
    draws = np.array([zlib.crc32(name.encode()) for name in rows.names]) / 2**32
    splits = np.select([draws < held_out_share, draws < 2 * held_out_share], [VALIDATION, TEST], TRAIN).astype(np.int8)
    groups = groups_of(rows.years)
    for group in np.setdiff1d(groups, groups[splits[rows.name_of_row] == TRAIN]):  # a small group must not vanish
        splits[rows.name_of_row[groups == group]] = TRAIN
    return splits


class NameRecords:
    """One language's table. Rows are numbered in table order, after those that cannot be used are left out."""

    def __init__(self, source: Source, options: TableOptions, *, max_len: int, held_out_share: float) -> None:
        self.language = options.language
        self.label = source.label
        self.version = source.version
        key = [_CACHE_LAYOUT, source.key, options.language, options.max_tokens, max_len, held_out_share]
        self._arrays, facts = cached_arrays("names", key, lambda: _prepare(source, options, max_len, held_out_share))
        self.years = self._arrays["years"]
        self.training_rows = self._arrays["training_rows"]
        self.vocabulary = Vocabulary(facts["vocabulary"])
        self.longest: int = facts["longest"]
        self.oddly_spaced: int = facts["oddly_spaced"]
        """Distinct Japanese names without exactly one space."""
        self.fingerprint: str = facts["fingerprint"]
        self.rejects = Rejects(**{**facts["rejects"], "source": source.label})

    def __len__(self) -> int:
        return len(self.years)

    @property
    def distinct_names(self) -> int:
        return len(self._arrays["names"])

    def names(self, rows: Indices) -> list[str]:
        return self._arrays["names"][self._arrays["name_of_row"][rows]].tolist()

    def first_rows(self, split: int | None = None) -> Indices:
        """One row for each distinct name, of a split or of the whole table."""
        rows = self._arrays["first_row"]
        return np.array(rows if split is None else rows[self._arrays["split"] == split])

    def batch(self, rows: Indices) -> NameBatch:
        return NameBatch(
            name=self.names(rows),
            age=torch.from_numpy(groups_of(self.years[rows])),
            years=torch.from_numpy(self.years[rows].astype(np.int64)),
            tokens=torch.from_numpy(self._arrays["tokens"][self._arrays["name_of_row"][rows]].astype(np.int64)),
        )

    @cached_property
    def usage(self) -> "Usage":
        parts = [split_name(name, self.language) for name in self._arrays["names"].tolist()]
        givens, given_of_name = np.unique([part.given for part in parts], return_inverse=True)
        given_of_row = given_of_name[self._arrays["name_of_row"]]
        mean_ages = np.bincount(given_of_row, self.years) / np.bincount(given_of_row)
        return Usage(
            surnames={part.surname for part in parts} - {""},
            mean_age=dict(zip(givens.tolist(), mean_ages.tolist(), strict=True)),
            age_correlation=correlation(self.years, mean_ages[given_of_row]),
        )


@dataclass(frozen=True)
class Usage:
    """How a table uses names. Only measures look at it; translation never does."""

    surnames: set[str]
    mean_age: dict[str, float]
    """Of each given name's bearers."""
    age_correlation: float
    """Over the table's rows, of the age with the mean age of the given name's bearers."""


def correlation(first: Any, second: Any) -> float:
    if len(first) < 2 or np.ptp(first) == 0:
        return float("nan")
    return 0.0 if np.ptp(second) == 0 else float(np.corrcoef(first, second)[0, 1])


def _prepare(source: Source, options: TableOptions, max_len: int, held_out_share: float) -> Arrays:
    rows = clean_rows(source.read(), source.label, options.language, max_len=max_len, max_tokens=options.max_tokens)
    names, splits = np.array(rows.names, str), assign_splits(rows, held_out_share)
    vocabulary = Vocabulary.of(names[splits == TRAIN].tolist())
    tokens = vocabulary.encode(rows.names)
    arrays = {
        "names": names,
        "tokens": tokens,
        "split": splits,
        "first_row": np.unique(rows.name_of_row, return_index=True)[1],
        "name_of_row": rows.name_of_row,
        "years": rows.years,
        "training_rows": np.flatnonzero(splits[rows.name_of_row] == TRAIN),
    }
    facts = {
        "vocabulary": vocabulary.tokens,
        "oddly_spaced": sum(name.count(" ") != 1 for name in rows.names) if options.language == "ja" else 0,
        "longest": tokens.shape[1] - 1,
        "fingerprint": digest(names, rows.name_of_row, rows.years),
        "rejects": asdict(rows.rejects),
    }
    return Arrays(arrays, facts)
