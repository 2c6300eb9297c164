"""Read named columns of a CSV, TSV, JSON, JSON Lines or Parquet file, a row at a time, in bounded memory."""

import csv
import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ijson

from koja.data.rejects import Rejects
from koja.errors import InputError, check_number
from koja.readers import delimited, parquet
from koja.readers.columns import fold, missing_columns, require_columns
from koja.readers.json_text import JsonLimitError, StrictJson, parse_line, record_lines
from koja.readers.line_stream import LineStream
from koja.readers.text_files import MAX_RECORD_CHARACTERS

log = logging.getLogger(__name__)
Cells = tuple[str, list[Any]]  # where a row is in its file, and its value in each column that was asked for
_NO_DELIMITER, _LONE_OBJECT = "\x1f", "."
_JSON_ERRORS = (ijson.JSONError, UnicodeError, ArithmeticError, JsonLimitError)
_KEYS_REMEMBERED = 1000


@dataclass(frozen=True)
class Dialect:
    delimiter: str | None = None
    quotechar: str = '"'
    quoting: int = csv.QUOTE_MINIMAL
    skiprows: int = 0
    column_names: Sequence[str] | None = None  # for a file without a header

    def __post_init__(self) -> None:
        check_number("skiprows", self.skiprows, whole=True, at_least=0)
        marks = ["," if self.delimiter is None else self.delimiter, self.quotechar]
        if any(not isinstance(mark, str) or len(mark) != 1 or mark in "\r\n" for mark in marks) or marks[0] == marks[1]:
            raise InputError(f"delimiter and quotechar must be two different characters; got {marks}.")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_lines(path: Path, encoding: str | None, setting: str) -> LineStream:
    """Open a file's lines. `encoding` is used only if it is not Unicode, since a folder may hold both kinds."""
    if encoding is not None:
        with suppress(InputError), LineStream(str(path.absolute())) as trial:
            deque(trial.blocks(), maxlen=0)
            encoding = None
    return LineStream(str(path.absolute()), encoding, setting=setting, max_characters=MAX_RECORD_CHARACTERS)


def parquet_rows(path: Path, columns: Sequence[str]) -> Iterator[Cells]:
    names = parquet.column_names(path)
    rows = parquet.streamed_rows(path, [names[place] for place in require_columns(path, names, columns)])
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def delimited_rows(
    path: Path, stream: LineStream, columns: Sequence[str], dialect: Dialect, rejects: Rejects
) -> Iterator[Cells]:
    lines = (line.rstrip("\x1a") + "\n" for line in itertools.islice(stream, dialect.skiprows, None))
    opening = _header_candidates(lines)
    header = _header(path, opening, columns, dialect)
    places = require_columns(path, header.cells, columns)
    body, header = itertools.chain(opening[header.line :], lines), header._replace(line=header.line + dialect.skiprows)
    has_warned = False
    for line, row in delimited.delimited_rows(path, body, header, dialect.quotechar, dialect.quoting):
        if not "".join(row).strip() or delimited.is_header_again(row, header):
            continue
        if header.delimiter == "\t" and not has_warned and any("\t" in cell and "\n" in cell for cell in row):
            has_warned = True
            log.warning("%s, line %d: a quoted cell spans rows. If the file quotes nothing, set quoting=3.", path, line)
        if "".join(row[len(header.cells) :]).strip():
            rejects.total += 1
            rejects.add("more cells than the header", f"{path.name}, line {line}", header.delimiter.join(row))
        else:
            yield f"line {line}", [row[place] if place < len(row) else None for place in places]


def _header_candidates(lines: Iterator[str]) -> list[str]:
    """Read the first lines, any of which might be the header."""
    opening = []
    for line in itertools.islice(lines, delimited.MAX_ROWS_ABOVE_HEADER):
        opening.append(line)
        if len(line) > delimited.MAX_HEADER_CHARACTERS:
            break
    return opening


def _header(path: Path, opening: list[str], columns: Sequence[str], dialect: Dialect) -> delimited.Header:
    """Find the header. If no delimiter is given, the usual ones are tried, tab first for a `.tsv` file."""
    usual = "\t" + delimited.DELIMITERS if suffix_of(path) == ".tsv" else delimited.DELIMITERS
    delimiters = dialect.delimiter or usual
    first = next(filter(str.strip, opening), "")[: delimited.MAX_HEADER_CHARACTERS]
    header = delimited.find_header("".join(opening), columns, delimiters)
    if dialect.column_names is not None:
        header = delimited.Header(max(delimiters, key=first.count), 0, [*dialect.column_names])
    elif header is None:
        raise missing_columns(path, first.strip().split(max(delimiters, key=first.count)), columns)
    for cells in (line.strip().split(header.delimiter) for line in opening[: max(0, header.line - 1)]):
        # If a full row stands above the match, that row is the real header, and the match was only a cell's text.
        if len(cells) == len(header.cells) > 1 and all(cells) and not any(" " in cell for cell in cells):
            raise missing_columns(path, cells, columns)
    return header._replace(delimiter=_NO_DELIMITER) if len(header.cells) == 1 else header


def json_lines_rows(path: Path, stream: LineStream, columns: Sequence[str], rejects: Rejects) -> Iterator[Cells]:
    records = ((f"line {number}", parse_line(line, parse_float=str)) for number, line in record_lines(stream))
    return _record_rows(path, records, columns, rejects)


def json_rows(path: Path, stream: LineStream, columns: Sequence[str], field: str, rejects: Rejects) -> Iterator[Cells]:
    """Read the objects of a list, or its strings as the first column. `field` is the list's key, or "" for none."""
    prefix = "" if field == _LONE_OBJECT else f"{field}.item".lstrip(".")
    items = ijson.items(StrictJson(stream.blocks(), prefix.count(".") + bool(prefix)), prefix)
    number = 0

    def records() -> Iterator[tuple[str, Any]]:
        nonlocal number
        for number, item in enumerate(items, 1):
            yield f"item {number}", {columns[0]: item} if isinstance(item, str) else item

    try:
        yield from _record_rows(path, records(), columns, rejects)
    except JsonLimitError as error:
        raise InputError(f"{path}, item {number + 1}: {error}.") from error
    except _JSON_ERRORS as error:
        raise InputError(f"{path} is not valid JSON after item {number}: {_first_line(error)}") from error
    if field and not number:
        raise InputError(f"{path} has no list of records under {field!r}.")


def list_key(path: Path, stream: LineStream, column: str) -> str | None:
    """Find the key under which a JSON file keeps its records, for `json_rows`. Return None if it is JSON Lines."""
    lists: dict[str, None] = {}
    keys: dict[str, None] = {}
    top_key, top_event, is_whole = "", "", False  # where `column` is a top-level key, and how its value begins
    try:
        for prefix, event, value in ijson.parse(StrictJson(stream.blocks(), record_depth=2)):
            match [*map(fold, prefix.split("."))], event:
                case [""], "start_array":
                    return ""
                case [""], "end_map":
                    is_whole = True
                case [""] | [_, "item"], "map_key" if len(keys) < _KEYS_REMEMBERED:
                    keys[value] = None
                case [name], _ if name == fold(column) and not top_event:
                    top_key, top_event = prefix, event
                case [_, "item", name], _ if name == fold(column):
                    lists[prefix.partition(".")[0]] = None
    except _JSON_ERRORS:  # Either this is JSON Lines, or it is damaged and reading it will name the fault.
        return next(iter(lists)) if lists and not is_whole and not top_event else None
    if top_event == "start_map":
        raise InputError(f"{path} has an object under {column}. From pandas, save it with orient='records'.")
    if top_event:
        return top_key if top_event == "start_array" else _LONE_OBJECT
    if len(lists) > 1:
        raise InputError(f"{path} has several lists of records: {', '.join(map(repr, lists))}. Choose one as field.")
    if not lists:
        raise missing_columns(path, [*keys], [column])
    return next(iter(lists))


def _record_rows(
    path: Path, records: Iterable[tuple[str, Any]], columns: Sequence[str], rejects: Rejects
) -> Iterator[Cells]:
    """Take `columns` from each JSON object. A key may be missing from any number of records, but not from all."""
    keys: dict[str, None] = {}
    wanted = [*map(fold, columns)]
    for place, record in records:
        if isinstance(record, dict):
            folded = {fold(key): value for key, value in record.items()}
            keys |= dict.fromkeys(folded if len(keys) < _KEYS_REMEMBERED else folded.keys() & wanted)
            yield place, [folded.get(column) for column in wanted]
        else:
            rejects.total += 1
            rejects.add("not a JSON object", f"{path.name}, {place}", record)
    if keys:
        require_columns(path, [*keys], columns)


def _first_line(error: Exception) -> str:
    reason = error.args[0] if error.args else error
    return (reason.decode(errors="replace") if isinstance(reason, bytes) else str(reason)).splitlines()[0]
