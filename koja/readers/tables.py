"""Named columns from CSV, TSV, JSON Lines and Parquet files. Cells stay text: `NA` and `007` are not guessed at."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from koja.data.rejects import shown
from koja.errors import InputError
from koja.readers.columns import find_columns, fold, missing_columns, require_columns
from koja.readers.delimited import (
    DELIMITERS,
    MAX_ROWS_ABOVE_HEADER,
    Header,
    assume_header,
    delimited_rows,
    find_header,
    is_header_again,
    plain_rows,
)
from koja.readers.json_text import parse_line, record_lines
from koja.readers.parquet import column_names, is_parquet, reading_parquet, whole_columns
from koja.readers.text_files import check_is_text, read_bytes, read_openings, read_text, split_lines

__all__ = [
    "DELIMITERS", "MAX_ROWS_ABOVE_HEADER", "SUFFIXES", "Header", "Table", "delimited_rows", "describe_header",
    "find_columns", "find_header", "fold", "has_columns", "is_table", "missing_columns", "read_table",
    "reading_parquet", "require_columns",
]  # fmt: skip
SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet")


@dataclass
class Table:
    columns: list[pa.Array]
    """In the order asked for."""
    lines: Sequence[int] | None = None
    """Each row's line in a text file."""
    broken: list[tuple[str, int, str]] = field(default_factory=list)
    """The cause, line and text of each line that is not a row."""

    def place(self, row: int) -> str:
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"


def is_table(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    return name.endswith(SUFFIXES) and not name.startswith((".", "~$")) and path.is_file()


def has_columns(path: Path, columns: Sequence[str], encoding: str | None = None) -> bool:
    """Whether the file's header has all of `columns`. Only its start is read."""
    if is_parquet(path):
        return find_columns(column_names(path), columns) is not None
    for text in read_openings(path, encoding):
        if _is_json_lines(text):
            records = (record for _, _, record in _json_records(text) if record is not None)
            if any(find_columns(list(record), columns) is not None for record in records):
                return True
        elif find_header(text, columns) is not None:
            return True
    return False


def describe_header(path: Path) -> str:
    """What a file has in place of the columns that were looked for."""
    if is_parquet(path):
        return f"has the columns {shown(column_names(path))}"
    check_is_text(path, read_bytes(path, 16))
    return _opening(read_openings(path)[0])


def read_table(
    path: Path,
    columns: Sequence[str],
    *,
    encoding: str | None = None,
    setting: str = "data.encoding",
    is_expected: Callable[[str], bool] | None = None,
    optional: Sequence[str] = (),
    has_header: bool = True,
    plain_tabs: bool = False,
) -> Table:
    """Read `columns`, whatever their case. `encoding`, `setting` and `is_expected` are `read_text`'s.

    Args:
        optional: Columns that follow the others in the result, and are null if the file lacks them.
        has_header: Otherwise a delimited file has just `columns`, in that order.
        plain_tabs: In a tab-separated file a row is a line, and a quote is text unless it encloses a whole cell.
    """
    if is_parquet(path):
        names = column_names(path)
        places = _places(path, names, columns, optional)
        found, count = whole_columns(path, [names[place] for place in places if place is not None])
        return Table([pa.nulls(count) if place is None else found[names[place]] for place in places])
    text = read_text(path, encoding=encoding, setting=setting, is_expected=is_expected)
    if _is_json_lines(text):
        return _read_json_lines(path, text, columns, optional)
    header = find_header(text, columns) if has_header else assume_header(text, columns)
    if header is None:
        raise InputError(f"{path} needs a header line with the columns {', '.join(columns)}. It {_opening(text)}.")
    body = itertools.islice(split_lines(text), header.line, None)
    rows = (plain_rows if plain_tabs and header.delimiter == "\t" else delimited_rows)(path, body, header)
    return _read_delimited(rows, header, _places(path, header.cells, columns, optional))


def _opening(text: str) -> str:
    first = next((line.strip() for line in split_lines(text) if line.strip()), "")
    return "is a JSON array, not one object a line" if re.match(r"\[\s*\{", text.lstrip()) else f"begins {shown(first)}"


def _places(path: Path, header: Sequence[str], columns: Sequence[str], optional: Sequence[str]) -> list[int | None]:
    spare = [next(iter(find_columns(header, [column]) or ()), None) for column in optional]
    return [*require_columns(path, header, columns), *spare]


def _read_delimited(rows: Iterable[tuple[int, list[str]]], header: Header, places: list[int | None]) -> Table:
    cells: list[list[str | None]] = [[] for _ in places]
    lines, broken = [], []
    for line, row in rows:
        if not "".join(row).strip() or row == header.cells or is_header_again(row, header):
            continue
        if "".join(row[len(header.cells) :]).strip():
            broken.append(("more cells than the header", line, header.delimiter.join(row)))
            continue
        lines.append(line)
        for column, place in zip(cells, places, strict=True):
            column.append(row[place] if place is not None and place < len(row) else None)
    return Table([pa.array(column, pa.string()) for column in cells], lines, broken)


def _is_json_lines(text: str) -> bool:
    _, first = next(record_lines(split_lines(text)), (0, ""))
    return re.match(r'\{\s*(["}]|$)', first) is not None


def _json_records(text: str) -> Iterator[tuple[int, str, dict[str, Any] | None]]:
    for number, line in record_lines(split_lines(text)):
        yield number, line, record if isinstance(record := parse_line(line), dict) else None


def _read_json_lines(path: Path, text: str, columns: Sequence[str], optional: Sequence[str]) -> Table:
    cells: list[list[str | None]] = [[] for _ in (*columns, *optional)]
    lines, broken = [], []
    keys: dict[str, None] = {}
    for number, line, record in _json_records(text):
        if record is None:
            broken.append(("not a JSON object", number, line))
            continue
        lines.append(number)
        record = {fold(key): value for key, value in record.items()}
        keys.update(dict.fromkeys(record))
        for column, value in zip(cells, _values(record, (*columns, *optional)), strict=True):
            column.append(value)
    require_columns(path, list(keys), columns)
    return Table([pa.array(column, pa.string()) for column in cells], lines, broken)


def _values(record: dict[str, Any], columns: Iterable[str]) -> Iterator[str | None]:
    for column in columns:
        value = record.get(fold(column))
        # JSON can spell half a surrogate pair, which no text encoding can hold.
        yield None if isinstance(value, list | dict | None) else str(value).encode(errors="replace").decode()
