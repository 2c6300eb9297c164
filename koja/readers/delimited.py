"""The header and the rows of CSV and its kin, from writers that quote well, badly or not at all."""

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
    """The first line that holds every column, under any usual delimiter. Titles above it are passed over."""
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
    """As where files were joined. With one column it could as well be a value, unless a byte-order mark says so."""
    if header.cells[0].strip() not in row[0]:  # as in nearly every row
        return False
    is_marked = row[0].startswith("\ufeff")
    first = row[0].lstrip("\ufeff").strip().strip('"') if is_marked else row[0]
    if first.strip() != header.cells[0].strip():
        return False
    return (is_marked or len(row) > 1) and [*map(fold, row[1:])] == [*map(fold, header.cells[1:])]


def plain_rows(path: Path, lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """A row is a line, and a quote is text unless it encloses a whole cell."""
    for number, line in enumerate(lines, header.line + 1):
        _check_size(path, number, len(line), line.count("\t") + 1)
        cells = line.rstrip("\r\n").split("\t")
        yield number, [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]


def delimited_rows(
    path: Path, lines: Iterable[str], header: Header, quotechar: str = '"', quoting: Any = csv.QUOTE_MINIMAL
) -> Iterator[tuple[int, list[str]]]:
    """`lines` follow the header, and have their endings. Only the usual quoting forgives a writer's lapses."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    delimiter, is_usual = header.delimiter, quotechar == '"' and quoting != csv.QUOTE_NONE
    options: dict[str, Any] = {"delimiter": delimiter, "quotechar": quotechar, "skipinitialspace": is_usual}
    options["quoting"] = csv.QUOTE_NONE if quoting == csv.QUOTE_NONE else csv.QUOTE_MINIMAL
    spanned: list[str] = []
    line = header.line + 1

    def body() -> Iterator[str]:
        """Measures a row before csv builds it."""
        characters = cells = 0
        for physical in lines:
            characters = len(physical) + (characters if spanned else 0)
            cells = cells if spanned else 1
            if characters > MAX_CELLS:  # below that, there cannot be too many
                cells += _unquoted(quotechar * bool(spanned) + physical, quotechar).count(delimiter)
                _check_size(path, line, characters, cells, len(spanned) + 1)
            spanned.append(physical)
            yield physical
        spanned.append("")  # so that a row which runs off the end counts as spanning lines

    try:
        for row in csv.reader(body(), strict=not is_usual, **options):
            if is_usual and len(spanned) > 1:  # a stray quote would swallow the rows up to the next one
                next(csv.reader(spanned, strict=True, **options))
            elif is_usual and '"' in spanned[0] and _has_bare_quotes(spanned[0], delimiter):
                _check_size(path, line, 0, spanned[0].count(delimiter) + 1)
                row = spanned[0].rstrip("\r\n").split(delimiter)
            yield line, row
            line += len(spanned)
            spanned.clear()
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote is never closed, or is out of place ({error}).") from error


def _check_size(path: Path, line: int, characters: int, cells: int, lines: int = 1) -> None:
    if characters > MAX_RECORD_CHARACTERS or max(cells, lines) > MAX_CELLS:
        raise InputError(
            f"{path}, line {line}: a row may have at most {MAX_RECORD_CHARACTERS:,} characters, and {MAX_CELLS:,} "
            f"cells or lines.{' Perhaps a quote is never closed.' * (lines > 1)}"
        )


def _unquoted(line: str, quotechar: str) -> str:
    quote = re.escape(quotechar)
    return re.sub(f"{quote}[^{quote}]*+{quote}?", "", line)


def _has_bare_quotes(line: str, delimiter: str) -> bool:
    """As in `"Yes" she said`, from a writer that quotes nothing. csv would drop them."""
    other = f"[^{re.escape(delimiter)}]"
    cell = rf'(?: *"(?:[^"]|"")*+" *|(?! *"){other}*+)'
    return re.fullmatch(f"{cell}(?:{re.escape(delimiter)}{cell})*+", line.rstrip("\r\n")) is None
