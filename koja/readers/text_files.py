"""Read the text of a file or of standard input in bounded memory, with LF for every kind of line end."""

import codecs
import io
import re
import select
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import accumulate, chain
from json import detect_encoding
from pathlib import Path
from typing import Any

from chardetng_py import EncodingDetector

from koja.errors import InputError
from koja.readers.unpacking import file_blocks, unpacked_blocks
from koja.system.display import expand
from koja.system.files import reading

MAX_TEXT_BYTES, MAX_RECORD_CHARACTERS, MAX_LINE_CHARACTERS = 2**30, 2**26, 2**20
_OLDER = {"EUC-KR": "cp949", "Shift_JIS": "cp932", "EUC-JP": "euc_jp", "Big5": "cp949"}  # CP949's kana pass for Big5.
_ADVICE = "Save it as UTF-8, or name its encoding, such as {0}=cp949, {0}=cp932 (Shift-JIS), cp1252 or utf-16-le."


def check_encoding(setting: str, encoding: Any) -> None:
    try:
        b"\xff\xff".decode("utf-8" if encoding is None else encoding, "replace")
    except (LookupError, TypeError, UnicodeError):
        raise InputError(f"{setting}: {encoding!r} is not an encoding. Try cp949, cp932 or euc_jp.") from None


def read_opening(path: Path, encoding: str | None = None) -> str:
    """Decode the start of a file leniently, in order to look for a header or to quote it."""
    block = next(file_blocks(path), b"")
    if "\ufffd" in (text := block.decode(detect_encoding(block), "replace"))[:-1]:
        text = block.decode(encoding or _guess(block) or detect_encoding(block), "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path, encoding: str | None = None, **options: Any) -> Iterator[str]:
    """Read the lines of a table, manifest or treebank, once it is known to be small enough to hold."""
    if any(size > MAX_TEXT_BYTES for size in accumulate(map(len, file_blocks(path)))):
        raise InputError(f"{path} holds more than {MAX_TEXT_BYTES >> 30} GiB of text. Split it, or use Parquet.")
    return chain.from_iterable(line_lists(path, read_blocks(path, encoding, **options), MAX_TEXT_BYTES))


def read_blocks(
    path: Path,
    encoding: str | None = None,
    setting: str = "data.encoding",
    is_name: Callable[[str], bool] | None = None,
) -> Iterator[str]:
    """Read a file's text. If it is not Unicode, it needs `encoding`, or a guess whose letters pass `is_name`."""
    if encoding or is_name:
        with suppress(InputError):  # One setting must serve a folder that also holds files in UTF-8.
            deque(_decoded(path, file_blocks(path), None, setting), maxlen=0)
            encoding = is_name = None
    if is_name and not encoding:
        guess = _guess(sample := next((block for block in file_blocks(path) if not block.isascii()), b""))
        encoding = guess if guess and any(map(is_name, sample.decode(guess, "ignore"))) else None
    return _decoded(path, file_blocks(path), encoding, setting)


def _guess(block: bytes) -> str | None:
    (detector := EncodingDetector()).feed(block.lstrip(bytes(range(128)))[:2048], last=False)
    return _OLDER.get(detector.guess(tld=None, allow_utf8=True))


def _decoded(name: object, blocks: Iterator[bytes], encoding: str | None, setting: str) -> Iterator[str]:
    """Yield the text as far as it can be decoded. A byte-order mark wins over `encoding`."""
    opening, held, line = next(blocks, b""), "", 1
    if opening.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15")):
        raise InputError(f"{name} is not text: it is zip, Excel, Word or Parquet. Mend its suffix, or save it as text.")
    chosen = marked if (marked := detect_encoding(opening)) != "utf-8" else encoding or "utf-8"
    if chosen == "utf-8" and not encoding and opening.count(0) > len(opening) / 20:  # UTF-16 can pass for UTF-8.
        raise InputError(f"{name} is full of zero bytes. If it is text, name its encoding, as in {setting}=utf-16-le.")
    with reading(name, (UnicodeError,)):
        for block in codecs.iterdecode(chain([opening], blocks), chosen, "surrogateescape"):
            text = (whole := held + block).removesuffix("\r").removesuffix("\r")  # An LF may follow in the next block.
            held = whole[len(text) :]
            text = re.sub(r"\r(?:\r{0,7}\n)?", "\n", text) if "\r" in text else text
            try:
                line += text.encode().count(b"\n")
            except UnicodeEncodeError as error:  # Each byte that could not be decoded became a lone surrogate.
                yield text[: error.start]
                line += text.count("\n", 0, error.start)
                raise InputError(f"{name}, line {line}: this is not {chosen} text. {_ADVICE.format(setting)}") from None
            yield text
    yield "\n" * len(held)


def line_lists(name: object, blocks: Iterable[str], limit: int = MAX_RECORD_CHARACTERS) -> Iterator[list[str]]:
    """Yield the lines that each block completes, without their ends."""
    number, size, pieces = 1, 0, []
    for first, *others in (block.split("\n") for block in blocks):
        pieces.append(first)
        if (size := size + len(first)) > limit:
            raise InputError(f"{name}, line {number}: a line may have at most {limit:,} characters.")
        if others:
            yield ["".join(pieces), *others[:-1]]
            number, size, pieces = number + len(others), len(others[-1]), others[-1:]
    yield [rest] if (rest := "".join(pieces).rstrip("\x1a")) else []  # DOS marks the end of a file so.


class LineStream(ExitStack):
    """The lines of the file `name`, or of standard input for `-`, as they arrive."""

    def __init__(self, name: str, encoding: str | None = None) -> None:
        super().__init__()
        self.name, self._encoding, self._ready = "standard input" if name == "-" else name, encoding, deque[str]()
        with reading(self.name):
            self._file = io.BufferedReader(io.FileIO(0 if name == "-" else expand(name), closefd=name != "-"))
        self.callback(self._file.close)

    def is_waiting(self) -> bool:
        """Tell whether the next line has yet to be written, so that reading it would block."""
        return not any(self._ready) and not select.select([self._file], [], [], 0)[0]

    def blocks(self) -> Iterator[str]:
        """Yield the text as it arrives, however long its lines are."""
        if self._file.isatty():
            print("Reading standard input; end it with Ctrl-D.", file=sys.stderr)
        yield from _decoded(self.name, unpacked_blocks(self._file, self.name), self._encoding, "--encoding")

    def __iter__(self) -> Iterator[str]:
        for lines in line_lists(self.name, self.blocks(), MAX_LINE_CHARACTERS):
            self._ready.extend(lines)
            yield from (self._ready.popleft() for _ in lines)
