"""Read the header and rows of CSV and other delimited files, whether their quoting is good, bad or absent."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from koja.errors import InputError
from koja.readers.columns import find_columns, fold
from koja.readers.text_files import MAX_RECORD_CHARACTERS, split_lines

DELIMITERS = ",\t;|"
MAX_ROWS_ABOVE_HEADER = 50
MAX_CELLS = 2**20
MAX_HEADER_CHARACTERS = 2**20
_QUOTED = re.compile('"(?:[^"]|"")*+"')


class Header(NamedTuple):
    delimiter: str
    line: int
    cells: list[str]


def find_header(text: str, columns: Sequence[str], delimiters: str = DELIMITERS) -> Header | None:
    """Find the first line that holds every column, under any of `delimiters`. Title lines above it are skipped."""
    for number, line in enumerate(itertools.islice(split_lines(text), MAX_ROWS_ABOVE_HEADER), 1):
        for delimiter in delimiters if len(line) <= MAX_HEADER_CHARACTERS else ():
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if find_columns(cells, columns) is not None:
                    return Header(delimiter, number, cells)
    return None


def assume_header(text: str, columns: Sequence[str]) -> Header:
    first = re.sub('"[^"]*"', "", next(split_lines(text.lstrip()), "")[:MAX_HEADER_CHARACTERS])
    return Header("\t" if "\t" in first else next(filter(DELIMITERS.__contains__, first), ","), 0, list(columns))


def is_header_again(row: list[str], header: Header) -> bool:
    """Detect a repeated header, as in joined files. A lone column's name counts only after a byte-order mark."""
    if header.cells[0].strip() not in row[0]:  # a quick exit for nearly every row
        return False
    is_marked = row[0].startswith("\ufeff")
    first = row[0].lstrip("\ufeff").strip().strip('"') if is_marked else row[0]
    if first.strip() != header.cells[0].strip():
        return False
    return (is_marked or len(row) > 1) and [*map(fold, row[1:])] == [*map(fold, header.cells[1:])]


def plain_rows(path: Path, lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Read tab-separated rows, one for each line. A quote is ordinary text unless it encloses a whole cell."""
    for number, line in enumerate(lines, header.line + 1):
        _check_size(path, number, len(line), line.count("\t") + 1)
        cells = line.rstrip("\r\n").split("\t")
        yield number, [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]


def delimited_rows(
    path: Path, lines: Iterable[str], header: Header, quotechar: str = '"', quoting: Any = csv.QUOTE_MINIMAL
) -> Iterator[tuple[int, list[str]]]:
    """Parse the lines after the header, with their endings. Only the usual quoting tolerates misplaced quotes."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    delimiter, is_usual = header.delimiter, quotechar == '"' and quoting != csv.QUOTE_NONE
    options: dict[str, Any] = {"delimiter": delimiter, "quotechar": quotechar, "skipinitialspace": is_usual}
    options["quoting"] = csv.QUOTE_NONE if quoting == csv.QUOTE_NONE else csv.QUOTE_MINIMAL
    quoted = re.compile("{0}[^{0}]*+{0}?".format(re.escape(quotechar)))
    row_lines: list[str] = []
    line = header.line + 1

    def measured_lines() -> Iterator[str]:
        """Yield the lines, checking each row's size before csv builds it."""
        characters = cells = 0
        for physical in lines:
            characters = len(physical) + (characters if row_lines else 0)
            cells = cells if row_lines else 1
            if characters > MAX_CELLS:  # a shorter row cannot have too many cells
                outside_quotes = quoted.sub("", quotechar + physical if row_lines else physical)
                cells += outside_quotes.count(delimiter)
                _check_size(path, line, characters, cells, len(row_lines) + 1)
            row_lines.append(physical)
            yield physical
        row_lines.append("")  # so that a row which runs off the end counts as spanning lines

    try:
        for row in csv.reader(measured_lines(), strict=not is_usual, **options):
            if is_usual and len(row_lines) > 1:  # a stray quote would swallow the rows up to the next one
                next(csv.reader(row_lines, strict=True, **options))
            elif is_usual and '"' in row_lines[0] and _has_bare_quotes(row_lines[0], delimiter):
                _check_size(path, line, 0, row_lines[0].count(delimiter) + 1)
                row = row_lines[0].rstrip("\r\n").split(delimiter)
            yield line, row
            line += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote is never closed, or is out of place ({error}).") from error


def _check_size(path: Path, line: int, characters: int, cells: int, lines: int = 1) -> None:
    if characters > MAX_RECORD_CHARACTERS or max(cells, lines) > MAX_CELLS:
        limit = f"{MAX_RECORD_CHARACTERS:,} characters, and {MAX_CELLS:,} cells or lines"
        hint = " Perhaps a quote is never closed." if lines > 1 else ""
        raise InputError(f"{path}, line {line}: a row may have at most {limit}.{hint}")


def _has_bare_quotes(line: str, delimiter: str) -> bool:
    """Detect quotes that are part of the text, as in `"Yes" she said`, which csv would drop."""
    other = f"[^{re.escape(delimiter)}]"
    cell = rf'(?: *"(?:[^"]|"")*+" *|(?! *"){other}*+)'
    return re.fullmatch(f"{cell}(?:{re.escape(delimiter)}{cell})*+", line.rstrip("\r\n")) is None
