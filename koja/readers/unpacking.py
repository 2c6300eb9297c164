"""Unpack gzip input, and refuse input that expands so much that it may be a decompression bomb."""

import gzip
import io
from collections.abc import Iterator

from koja.errors import InputError

GZIP_MARK = b"\x1f\x8b\x08"
MAX_EXPANSION = 500  # Text packs to about a quarter, logs to a fiftieth, and one byte repeated to a thousandth.
FREELY_UNPACKED_BYTES = 2**28
BLOCK_BYTES = 1 << 16


def check_expansion(name: object, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(FREELY_UNPACKED_BYTES, MAX_EXPANSION * packed_bytes):
        advice = "If that is as it should be, store it uncompressed."
        raise InputError(f"{name} unpacks to over {MAX_EXPANSION} times its size. {advice}")


def unpacked_blocks(file: io.BufferedReader, name: object) -> Iterator[bytes]:
    """Yield a file's blocks as they arrive. A gzip file is unpacked, whatever its name."""
    source = gzip.GzipFile(fileobj=file) if file.peek(3)[:3] == GZIP_MARK else file
    unpacked_bytes = 0
    while block := source.read1(BLOCK_BYTES):
        unpacked_bytes += len(block)
        if unpacked_bytes > FREELY_UNPACKED_BYTES and file.seekable():
            check_expansion(name, file.tell(), unpacked_bytes)
        yield block
