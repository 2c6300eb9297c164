"""Read lines from a file or standard input as they arrive, in bounded memory, with any line ending, gzipped or not."""

import codecs
import io
import re
import select
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

from koja.errors import InputError
from koja.readers.text_files import check_is_text, unicode_encoding
from koja.readers.unpacking import unpacked_blocks
from koja.system.display import expand
from koja.system.files import reading

MAX_LINE_CHARACTERS = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")


class LineStream:
    """The lines of the file `name`, or of `-`. `encoding` (by default UTF-8) applies unless a byte-order mark does."""

    def __init__(
        self,
        name: str,
        encoding: str | None = None,
        *,
        setting: str = "--encoding",
        max_characters: int = MAX_LINE_CHARACTERS,
    ) -> None:
        self.name = "standard input" if name == "-" else name
        self._encoding = encoding
        self._setting = setting
        self._max_characters = max_characters
        self._ready: deque[str] = deque()
        with reading(self.name):
            self._file: Any = io.BufferedReader(io.FileIO(0 if name == "-" else expand(name), closefd=name != "-"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def is_waiting(self) -> bool:
        """Tell whether the next line has yet to be written, so that reading it would block."""
        return not any(self._ready) and not select.select([self._file], [], [], 0)[0]

    def __iter__(self) -> Iterator[str]:
        """Yield the lines without their endings."""
        if self._file.isatty():
            print("Reading standard input; end it with Ctrl-D.", file=sys.stderr)
        number, size = 0, 0
        pieces: list[str] = []
        for text in self.blocks():
            first, *others = text.split("\n")
            pieces.append(first)
            if (size := size + len(first)) > self._max_characters:
                limit = f"{self._max_characters:,} characters"
                raise InputError(f"{self.name}, line {number + 1}: a line may have at most {limit}.")
            if others:
                self._ready.extend(["".join(pieces), *others[:-1]])
                number, pieces, size = number + len(others), others[-1:], len(others[-1])
            while self._ready:
                yield self._ready.popleft()
        if rest := "".join(pieces).rstrip("\x1a"):  # DOS's mark for the end of a file
            yield rest

    def blocks(self) -> Iterator[str]:
        """Yield the text in pieces of any length, and raise an error at the first line that cannot be decoded."""
        number = 1
        for text in self._decoded():
            good = text[: fault.start()] if (fault := _UNDECODED.search(text)) else text
            yield good
            number += good.count("\n")
            if fault:
                raise InputError(
                    f"{self.name}, line {number}: this is not {self._encoding} text. Save it as UTF-8, or name its "
                    f"encoding: {self._setting}=cp949 for Korean Windows, {self._setting}=cp932 for Shift-JIS."
                )

    def _decoded(self) -> Iterator[str]:
        with reading(self.name, (OSError, EOFError, zlib.error, UnicodeError)):
            blocks = unpacked_blocks(self._file, self.name)
            block = next(blocks, b"")
            check_is_text(self.name, block)
            self._encoding = unicode_encoding(block) or self._encoding or "utf-8"
            # Escaping lets the lines before a bad byte through, and shows which line has it.
            letters = codecs.getincrementaldecoder(self._encoding)("surrogateescape")
            decoder = io.IncrementalNewlineDecoder(letters, translate=True)
            while block:
                yield decoder.decode(block)
                block = next(blocks, b"")
            yield decoder.decode(b"", final=True)
