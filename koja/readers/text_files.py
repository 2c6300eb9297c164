"""Decode files as people save them: with gzip, byte-order marks, UTF-16 or older East Asian encodings."""

import codecs
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from koja.errors import InputError
from koja.readers.unpacking import GZIP_MARK, unpacked_blocks
from koja.system.files import reading

MAX_TEXT_BYTES = 2**30
MAX_RECORD_CHARACTERS = 2**26
_BYTE_ORDER_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LEGACY_ENCODINGS = ("cp949", "cp932", "euc_jp")
_SAMPLE_BYTES = 1 << 16
_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive, or a file of Excel or Word",
    b"\xd0\xcf\x11\xe0\xa1\xb1": "a file of Excel or Word",
    b"\xfd7zXZ\0": "packed with xz",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
    b"BZh91AY&SY": "packed with bzip2",
    b"PAR1\x15": "Parquet, whose name must end in .parquet",
}
_LINE_END = re.compile(r"\r{0,8}\n|\r")  # Without the bound, a long run of CRs would take quadratic time.


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    """Read a file's content, or its first `limit` bytes. A gzip file is unpacked, whatever its name."""
    content = bytearray()
    for block in _blocks(path, is_measured=limit is None):
        content += block
        if limit is not None and len(content) >= limit:
            break
    return bytes(content if limit is None else content[:limit])


def _blocks(path: Path, *, is_measured: bool = True) -> Iterator[bytes]:
    with reading(path, (OSError, EOFError, zlib.error)):
        if path.exists() and not path.is_file() and not path.is_dir():  # a pipe cannot be read twice
            raise InputError(f"{path} is a pipe or a device. Save its content to a file.")
        with path.open("rb") as file:
            if is_measured:  # measure first, so that a file that is too large is never held in memory
                is_packed = file.peek(3)[:3] == GZIP_MARK
                sizes = map(len, unpacked_blocks(file, path)) if is_packed else [path.stat().st_size]
                if any(size > MAX_TEXT_BYTES for size in accumulate(sizes)):
                    limit = f"{MAX_TEXT_BYTES / 2**30:g} GiB"
                    raise InputError(f"{path} holds more than {limit} of text. Use Parquet for a table so large.")
                file.seek(0)
            yield from unpacked_blocks(file, path)


def read_text(
    path: Path,
    *,
    encoding: str | None = None,
    setting: str = "data.encoding",
    is_expected: Callable[[str], bool] | None = None,
) -> str:
    """Decode a file strictly. `encoding` applies only if it is not Unicode, and errors call that option `setting`.

    `is_expected` tells whether a character belongs in this file. Most bytes decode under several older encodings, so
    one is guessed only if over a quarter of the non-ASCII letters that it gives are expected.
    """
    content = read_bytes(path)
    check_is_text(path, content)
    chosen = unicode_encoding(content)
    if chosen is None:
        with suppress(UnicodeDecodeError):
            return content.decode()
        chosen = encoding or (_legacy_encoding(content, is_expected) if is_expected else None) or "utf-8"
    try:
        return content.decode(chosen)
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{path}, line {line}: this is not {chosen} text. Save the file as UTF-8, or name its encoding: "
            f"{setting}=cp949 for Korean Windows, {setting}=cp932 for Shift-JIS, or euc_jp."
        ) from error


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield the same lines as `split_lines(read_text(path))`, but never hold a whole UTF-8 file in memory."""
    if unicode_encoding(opening := read_bytes(path, _SAMPLE_BYTES)) is not None or not _is_utf8(path):
        return split_lines(read_text(path, encoding=encoding))
    check_is_text(path, opening)
    return (line for lines in _whole_lines(_blocks(path)) for line in split_lines(lines.decode()))


def _is_utf8(path: Path) -> bool:
    try:
        deque(codecs.iterdecode(_blocks(path), "utf-8"), maxlen=0)
    except UnicodeDecodeError:
        return False
    return True


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytearray]:
    held = bytearray()
    for block in blocks:
        end = block.rfind(b"\n") + 1
        held += block[:end]
        if end:
            yield held
            held = bytearray()
        held += block[end:]
    yield held


def read_openings(path: Path, encoding: str | None = None) -> list[str]:
    """Decode the start of a file under each encoding that it might have, which is enough to look for a header."""
    content = read_bytes(path, _SAMPLE_BYTES)
    marked = unicode_encoding(content)
    encodings = [marked] if marked else ["utf-8", *([encoding] if encoding else _LEGACY_ENCODINGS)]
    return [content.decode(candidate, errors="replace") for candidate in encodings]


def split_lines(text: str) -> Iterator[str]:
    """Yield lines that end in LF, in place of CR, CRLF or CRCRLF. `splitlines` would also split at other characters."""
    text, start = text.rstrip("\x1a"), 0
    while start < len(text):  # a block at a time, since many callers want only the first few
        end = found.end() if (found := _LINE_END.search(text, start + _SAMPLE_BYTES)) else len(text)
        block, start = text[start:end], end
        block = _LINE_END.sub("\n", block) if "\r" in block else block
        yield from [f"{line}\n" for line in block.removesuffix("\n").split("\n")]


def check_is_text(name: object, opening: bytes) -> None:
    """Refuse a known binary format by name. Otherwise the error about it would ask the user for an encoding."""
    for mark, kind in _BINARY_FORMATS.items():
        if opening.startswith(mark):
            raise InputError(f"{name} is not text: it is {kind}.")


def check_encoding(setting: str, encoding: object) -> None:
    try:
        if encoding is not None:
            b"\xff\xff".decode(encoding, errors="replace")  # type: ignore[arg-type]
    except (LookupError, TypeError, UnicodeError):
        raise InputError(f"{setting}: {encoding!r} is not an encoding. Try cp949, cp932 or euc_jp.") from None


def unicode_encoding(content: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows by the zero byte in each ASCII character, which a table's digits and commas supply.
    sample = content[:4096]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 20 and max(even, odd) > 3 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _legacy_encoding(content: bytes, is_expected: Callable[[str], bool]) -> str | None:
    for encoding in _LEGACY_ENCODINGS:
        with suppress(UnicodeDecodeError):
            letters = [letter for letter in content.decode(encoding)[:_SAMPLE_BYTES] if not letter.isascii()]
            if sum(map(is_expected, letters)) > len(letters) / 4:
                return encoding
    return None
