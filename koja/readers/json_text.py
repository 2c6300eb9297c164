"""Read JSON as programs really write it, with NaN, comment lines and lone surrogates, and limit its size and depth."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from koja.readers.text_files import MAX_RECORD_CHARACTERS

MAX_JSON_DEPTH = 200
_COMMENTS = ("#", "//", "```")
# A match runs to the end of the string or comment, or to the end of what has been read so far.
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]++|\\.)*+(?:"|\\?\Z)|#[^\n]*|//[^\n]*|```[^\n]*)', re.DOTALL)
_UNFINISHED_TOKEN_CHARACTERS = "-NaInfity0123456789.eE+/`"
_PUNCTUATION = re.compile(r"[\[\]{},]")
_DEPTH_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1, ",": 0}
# 640 digits are beyond any float, and ijson crashes the process if Python refuses to make an int of them.
_NOT_FINITE = re.compile(r"NaN|-?Infinity|(?<![\d.eE+-])-?\d{640}[\d.eE+-]*+")
# The group matches what must be left alone: an escaped backslash, or a whole surrogate pair.
_SURROGATE = re.compile(r"\\(?:(\\|u[dD][89abAB]..\\u[dD][c-fC-F]..)|u[dD][89a-fA-F][0-9a-fA-F]{2})")


class JsonLimitError(ValueError):
    """A JSON record is too long or too deeply nested."""


def record_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the lines with their numbers, leaving out blank lines and comments."""
    for number, line in enumerate(lines, 1):
        if (text := line.strip().lstrip("\ufeff")) and not text.startswith(_COMMENTS):
            yield number, text


def parse_line(line: str, parse_float: Callable[[str], Any] | None = None) -> Any:
    """Return the line's JSON value, or the line itself if it cannot be parsed."""
    with suppress(ValueError):
        if len(line) <= MAX_RECORD_CHARACTERS and not _is_too_deep(line):
            return json.loads(line.removesuffix(","), parse_float=parse_float, parse_constant=lambda _: None)
    return line


def _is_too_deep(line: str) -> bool:
    if line.count("[") + line.count("{") <= MAX_JSON_DEPTH:
        return False
    steps = (_DEPTH_CHANGES[mark[0]] for mark in _PUNCTUATION.finditer(_STRING_OR_COMMENT.sub("", line)))
    return any(depth > MAX_JSON_DEPTH for depth in itertools.accumulate(steps))


class StrictJson:
    """Feeds `blocks` of text to ijson, as a file in which `record_depth` lists and objects enclose each record.

    By itself ijson refuses NaN, has no limits, and reads a string again each time that more of it arrives.
    """

    def __init__(self, blocks: Iterable[str], record_depth: int) -> None:
        self._record_depth = record_depth
        self._depth = self._record_characters = 0
        self._pieces = filter(None, self._whole_tokens(blocks))

    def read(self, size: int) -> bytes:
        piece = next(self._pieces, "") if size else ""
        return _SURROGATE.sub(lambda match: match[0] if match[1] else "?", piece).encode()

    def _whole_tokens(self, blocks: Iterable[str]) -> Iterator[str]:
        held: list[str] = []
        size = enough = 0
        for block in blocks:
            held.append(block)
            if (size := size + len(block)) < enough:
                continue
            parts = _STRING_OR_COMMENT.split("".join(held))  # strings and comments get the odd indices
            if len(parts) > 1 and not parts[-1]:
                parts, rest = parts[:-2], parts[-2]
            else:
                whole = parts[-1].rstrip(_UNFINISHED_TOKEN_CHARACTERS)
                parts[-1], rest = whole, parts[-1][len(whole) :]
            yield from self._checked(parts)
            if self._record_characters + len(rest) > MAX_RECORD_CHARACTERS:
                raise JsonLimitError(f"a record has over {MAX_RECORD_CHARACTERS:,} characters")
            held, size, enough = [rest], len(rest), min(2 * len(rest), MAX_RECORD_CHARACTERS + 1)
        yield from self._checked(_STRING_OR_COMMENT.split("".join(held)))

    def _checked(self, parts: list[str]) -> Iterator[str]:
        outline = '"'.join(parts[::2])
        self._record_characters += sum(map(len, parts))
        for mark in _PUNCTUATION.finditer(outline):
            self._depth += _DEPTH_CHANGES[mark[0]]
            if self._depth <= self._record_depth:
                self._record_characters = 0
            elif self._depth > MAX_JSON_DEPTH:
                yield _with_strings(outline[: mark.start()], parts[1::2])  # so the error can number the record
                raise JsonLimitError(f"lists and objects are nested over {MAX_JSON_DEPTH} deep")
        yield _with_strings(outline, parts[1::2])


def _with_strings(outline: str, strings: list[str]) -> str:
    """Put the strings back where `outline` has quotes. A comment is put back as a space."""
    strings = [text if text[0] == '"' else " " for text in strings]
    first, *others = _NOT_FINITE.sub("null", outline).split('"')
    return first + "".join(itertools.chain.from_iterable(zip(strings, others, strict=False)))
