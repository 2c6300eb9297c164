"""Named columns from CSV, TSV, JSON Lines and Parquet files. Cells stay text: `NA` and `007` are not guessed at."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from koja.data.rejects import shown
from koja.data.text_files import read_openings, read_text
from koja.errors import InputError

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet")
DELIMITERS = ",\t;|"
MAX_ROWS_ABOVE_HEADER = 50
_QUOTED = re.compile('"(?:[^"]|"")*+"')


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


class Header(NamedTuple):
    delimiter: str
    line: int
    cells: list[str]


def is_table(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    return name.endswith(SUFFIXES) and not name.startswith((".", "~$")) and path.is_file()


def has_columns(path: Path, columns: Sequence[str], encoding: str | None = None) -> bool:
    """Whether the file's header has all of `columns`. Only its start is read."""
    if _is_parquet(path):
        with reading_parquet(path):
            return find_columns(pq.read_schema(path).names, columns) is not None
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
    if _is_parquet(path):
        with reading_parquet(path):
            return f"has the columns {shown(pq.read_schema(path).names)}"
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
    if _is_parquet(path):
        with reading_parquet(path):
            names = pq.read_schema(path).names
            places = _places(path, names, columns, optional)
            table = pq.read_table(path, columns=[names[place] for place in places if place is not None])
            nulls = pa.nulls(len(table))
            return Table([nulls if place is None else table[names[place]].combine_chunks() for place in places])
    text = read_text(path, encoding=encoding, setting=setting, is_expected=is_expected)
    if _is_json_lines(text):
        return _read_json_lines(path, text, columns, optional)
    header = find_header(text, columns) if has_header else _assume_header(text, columns)
    if header is None:
        raise InputError(f"{path} needs a header line with the columns {', '.join(columns)}. It {_opening(text)}.")
    body = itertools.islice(_lines(text), header.line, None)
    rows = _plain_rows(body, header) if plain_tabs and header.delimiter == "\t" else delimited_rows(path, body, header)
    return _read_delimited(rows, header, _places(path, header.cells, columns, optional))


def find_columns(header: Sequence[str], columns: Sequence[str]) -> list[int] | None:
    """Where each of `columns` stands in `header`, or None if one is missing."""
    folded = [fold(cell) for cell in header]
    if all(fold(column) in folded for column in columns):
        return [folded.index(fold(column)) for column in columns]
    return None


def require_columns(source: object, header: Sequence[str], columns: Sequence[str]) -> list[int]:
    places = find_columns(header, columns)
    if places is None:
        raise missing_columns(source, header, columns)
    folded = [fold(cell) for cell in header]
    if doubled := [column for column in columns if folded.count(fold(column)) > 1]:
        raise InputError(f"{source} has more than one column called {doubled[0]}. Rename or remove the others.")
    return places


def missing_columns(source: object, header: Sequence[str], columns: Sequence[str]) -> InputError:
    return InputError(f"{source} needs the columns {', '.join(columns)}, but has: {repr(list(header))[1:-1][:300]}.")


def _opening(text: str) -> str:
    first = next((line.strip() for line in _lines(text) if line.strip()), "")
    return "is a JSON array, not one object a line" if re.match(r"\[\s*\{", text.lstrip()) else f"begins {shown(first)}"


def fold(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).strip().strip("\ufeff").casefold()


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


@contextmanager
def reading_parquet(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def _lines(text: str) -> io.StringIO:
    """Lines end at CR, LF or both, and not at the other characters that `splitlines` knows."""
    return io.StringIO(text.rstrip("\x1a"), newline="")


def find_header(text: str, columns: Sequence[str], delimiters: str = DELIMITERS) -> Header | None:
    """The first line that holds every column, under any usual delimiter. Titles above it are passed over."""
    for number, line in enumerate(itertools.islice(_lines(text), MAX_ROWS_ABOVE_HEADER), 1):
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if find_columns(cells, columns) is not None:
                    return Header(delimiter, number, cells)
    return None


def _assume_header(text: str, columns: Sequence[str]) -> Header:
    first = re.sub('"[^"]*"', "", _lines(text.lstrip()).readline())
    return Header("\t" if "\t" in first else next(filter(DELIMITERS.__contains__, first), ","), 0, list(columns))


def _places(path: Path, header: Sequence[str], columns: Sequence[str], optional: Sequence[str]) -> list[int | None]:
    spare = [next(iter(find_columns(header, [column]) or ()), None) for column in optional]
    return [*require_columns(path, header, columns), *spare]


def _read_delimited(rows: Iterable[tuple[int, list[str]]], header: Header, places: list[int | None]) -> Table:
    cells: list[list[str | None]] = [[] for _ in places]
    lines, broken = [], []
    for line, row in rows:
        if not "".join(row).strip() or row == header.cells:  # a header comes again where files were joined
            continue
        if "".join(row[len(header.cells) :]).strip():
            broken.append(("more cells than the header", line, header.delimiter.join(row)))
            continue
        lines.append(line)
        for column, place in zip(cells, places, strict=True):
            column.append(row[place] if place is not None and place < len(row) else None)
    return Table([pa.array(column, pa.string()) for column in cells], lines, broken)


def _plain_rows(lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(lines, header.line + 1):
        cells = line.rstrip("\r\n").split("\t")
        yield number, [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]


def delimited_rows(path: Path, lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """`lines` follow the header, and have their endings."""
    spanned: list[str] = []

    def body() -> Iterator[str]:
        for physical in lines:
            spanned.append(physical)
            yield physical
        spanned.append("")  # so that a row which runs off the end counts as spanning lines

    line = header.line + 1
    try:
        for row in csv.reader(body(), delimiter=header.delimiter, skipinitialspace=True):
            if len(spanned) > 1:  # a stray quote would swallow the rows up to the next one
                next(csv.reader(spanned, delimiter=header.delimiter, skipinitialspace=True, strict=True))
            elif '"' in spanned[0] and _has_bare_quotes(spanned[0], header.delimiter):
                row = spanned[0].rstrip("\r\n").split(header.delimiter)
            yield line, row
            line += len(spanned)
            spanned.clear()
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote is never closed, or a cell is too long ({error}).") from error


def _has_bare_quotes(line: str, delimiter: str) -> bool:
    """As in `"Yes" she said`, from a writer that quotes nothing. csv would drop them."""
    other = f"[^{re.escape(delimiter)}]"
    cell = rf'(?: *"(?:[^"]|"")*+" *|(?! *"){other}*+)'
    return re.fullmatch(f"{cell}(?:{re.escape(delimiter)}{cell})*+", line.rstrip("\r\n")) is None


def _is_json_lines(text: str) -> bool:
    return re.match(r'\s*\{\s*["}]', text[:4096]) is not None


def _json_records(text: str) -> Iterator[tuple[int, str, dict[str, Any] | None]]:
    for number, line in enumerate(_lines(text), 1):
        if line.strip():
            try:
                record = json.loads(line.strip().lstrip("\ufeff"), parse_constant=lambda _: None)
            except (ValueError, RecursionError):
                record = None
            yield number, line.strip(), record if isinstance(record, dict) else None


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
