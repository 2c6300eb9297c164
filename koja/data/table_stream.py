"""Named columns of a CSV, TSV, JSON, JSON Lines or Parquet file, a row at a time, in bounded memory."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ijson
import pyarrow.parquet as pq

from koja.data import tables
from koja.data.line_stream import LineStream
from koja.data.rejects import Rejects
from koja.errors import InputError

MAX_RECORD_CHARACTERS = 2**26
Cells = tuple[str, list[Any]]
"""A row's place, and its value in each column that was asked for."""
_PARQUET_ROWS = 256


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_lines(path: Path, encoding: str | None, setting: str) -> LineStream:
    return LineStream(str(path.absolute()), encoding, setting=setting, max_characters=MAX_RECORD_CHARACTERS)


def parquet_rows(path: Path, columns: Sequence[str]) -> Iterator[Cells]:
    with tables.reading_parquet(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        names = [file.schema_arrow.names[own] for own in tables.require_columns(path, file.schema_arrow.names, columns)]
        batches = file.iter_batches(_PARQUET_ROWS, columns=[*dict.fromkeys(names)], use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"row {number}", [row[name] for name in names]


def delimited_rows(
    path: Path, stream: LineStream, columns: Sequence[str], delimiter: str | None, rejects: Rejects
) -> Iterator[Cells]:
    """Without a `delimiter`, the usual ones are tried, first the one that the file's name promises."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = (line.rstrip("\x1a") + "\n" for line in stream)
    opening = [*itertools.islice(lines, tables.MAX_ROWS_ABOVE_HEADER)]
    delimiters = delimiter or "\t" * (suffix_of(path) == ".tsv") + tables.DELIMITERS
    if (header := tables.find_header("".join(opening), columns, delimiters)) is None:
        first = next(filter(str.strip, opening), "")
        raise tables.missing_columns(path, first.strip().split(max(delimiters, key=first.count)), columns)
    places = tables.require_columns(path, header.cells, columns)
    rows = tables.delimited_rows(path, itertools.chain(opening[header.line :], lines), header)
    for line, row in rows:
        if not "".join(row).strip() or (row == header.cells and len(row) > 1):  # it comes again where files were joined
            continue
        if "".join(row[len(header.cells) :]).strip():
            rejects.total += 1
            rejects.add("more cells than the header", f"{path.name}, line {line}", header.delimiter.join(row))
        else:
            yield f"line {line}", [row[place] if place < len(row) else None for place in places]


def json_lines_rows(path: Path, stream: LineStream, columns: Sequence[str], rejects: Rejects) -> Iterator[Cells]:
    records = ((f"line {number}", _parsed(line)) for number, line in enumerate(stream, 1) if line.strip())
    return _record_rows(path, records, columns, rejects)


def json_rows(path: Path, stream: LineStream, columns: Sequence[str], field: str, rejects: Rejects) -> Iterator[Cells]:
    """The objects of a list, or its strings as the first column. `field` is the list's key, or "" for none."""
    items = ijson.items(_AsUtf8(stream), f"{field}.item".lstrip("."))
    records = (
        (f"item {number}", {columns[0]: item} if isinstance(item, str) else item)
        for number, item in enumerate(items, 1)
    )
    try:
        yield from _record_rows(path, records, columns, rejects)
    except (ijson.JSONError, UnicodeError) as error:
        raise InputError(f"{path} is not valid JSON: {_first_line(error)}") from error


def list_key(stream: LineStream, column: str) -> str | None:
    """Where a JSON file keeps its records, for `json_rows`; None if it is JSON Lines."""
    with suppress(ijson.JSONError, UnicodeError):  # reading it as JSON Lines will name the line
        for prefix, event, _ in ijson.parse(_AsUtf8(stream)):
            match [*map(tables.fold, prefix.split("."))], event:
                case [""], "start_array":
                    return ""
                case [name], "start_array" if name == tables.fold(column):
                    return prefix
                case [_, "item", name], _ if name == tables.fold(column):
                    return prefix.partition(".")[0]
                case [name], _ if name == tables.fold(column):
                    break
    return None


def _record_rows(
    path: Path, records: Iterable[tuple[str, Any]], columns: Sequence[str], rejects: Rejects
) -> Iterator[Cells]:
    """A key may be missing from any number of records, but not from all."""
    keys: dict[str, None] = {}
    wanted = [*map(tables.fold, columns)]
    for place, record in records:
        if isinstance(record, dict):
            keys |= dict.fromkeys(folded := {tables.fold(key): value for key, value in record.items()})
            yield place, [folded.get(column) for column in wanted]
        else:
            rejects.total += 1
            rejects.add("not a JSON object", f"{path.name}, {place}", record)
    if keys:
        tables.require_columns(path, [*keys], columns)


def _parsed(line: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(line.strip().lstrip("\ufeff"), parse_float=str, parse_constant=lambda _: None)
    return line


def _first_line(error: Exception) -> str:
    reason = error.args[0] if error.args else error
    return (reason.decode(errors="replace") if isinstance(reason, bytes) else str(reason)).splitlines()[0]


class _AsUtf8:
    """For ijson, which reads nothing else."""

    def __init__(self, stream: LineStream) -> None:
        self._blocks = filter(None, stream.blocks())

    def read(self, size: int) -> bytes:
        return next(self._blocks, "").encode() if size else b""
