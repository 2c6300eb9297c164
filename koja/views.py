"""Build the sections that a LightningModule's `view(data)` returns, to be shown in the run's report.

Sections are data and never markup, so that a user's text stays text.
"""

import base64
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

Section = dict[str, Any]


class Span(NamedTuple):
    text: str
    mark: Literal["", "strong", "wrong", "missing"] = ""


class Node(NamedTuple):
    """One word of a dependency tree. `head` counts the words from 1, and is 0 for the root."""

    form: str
    tag: str
    head: int
    label: str
    is_wrong: bool = False


def table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[str | int | float | list[Span]]], note: str = ""
) -> Section:
    return {"kind": "table", "title": title, "note": note, "columns": [*columns], "rows": [[*row] for row in rows]}


def pictures(title: str, pngs: Iterable[tuple[str, bytes]], note: str = "") -> Section:
    """Make a section of pictures, each given as a caption and the bytes of a PNG."""
    encoded = [[caption, base64.b64encode(png).decode()] for caption, png in pngs]
    return {"kind": "pictures", "title": title, "note": note, "pictures": encoded}


def trees(title: str, sentences: Iterable[Sequence[Node]], note: str = "") -> Section:
    return {"kind": "trees", "title": title, "note": note, "trees": [[*nodes] for nodes in sentences]}
