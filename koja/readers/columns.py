"""Find columns by name, whatever their case, width or padding."""

import unicodedata
from collections.abc import Sequence

from koja.errors import InputError


def fold(cell: str) -> str:
    """Normalise a column's name for comparison."""
    return unicodedata.normalize("NFKC", cell).strip().strip("\ufeff").casefold()


def find_columns(header: Sequence[str], columns: Sequence[str]) -> list[int] | None:
    """Return the index in `header` of each of `columns`, or None if one is missing."""
    folded = [fold(cell) for cell in header]
    if all(fold(column) in folded for column in columns):
        return [folded.index(fold(column)) for column in columns]
    return None


def require_columns(source: object, header: Sequence[str], columns: Sequence[str]) -> list[int]:
    if (places := find_columns(header, columns)) is None:
        raise missing_columns(source, header, columns)
    folded = [fold(cell) for cell in header]
    if doubled := [column for column in columns if folded.count(fold(column)) > 1]:
        raise InputError(f"{source} has more than one column called {doubled[0]}. Rename or remove the others.")
    return places


def missing_columns(source: object, header: Sequence[str], columns: Sequence[str]) -> InputError:
    return InputError(f"{source} needs the columns {', '.join(columns)}, but has: {repr(list(header))[1:-1][:300]}.")
