"""The pictures in a folder, a zip or a tar archive, as names and bytes. Nothing is ever unpacked to disk."""

import lzma
import os
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from koja.errors import InputError

MAX_FILE_BYTES = 2**29
UNREADABLE = "a file that is cut, damaged or no picture"
TOO_LARGE_FILE = f"a file of over {MAX_FILE_BYTES >> 20} MiB"
_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm",
    ".heic", ".heif",  # these two cannot be read, and so get named rather than passed over
)  # fmt: skip
_LITTER = ("__macosx", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini")
_READ_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
_UTF8_FLAG = 0x800


class Entry(NamedTuple):
    name: str
    """Its path below the source, composed, with `/`."""
    read: Callable[[], bytes | str] | None
    """Gives its bytes, or why it has none, from any thread. None for a file that is not named as a picture."""


def stamp(path: Path) -> list[object]:
    """Changes whenever the pictures may have, and is found without reading them."""
    files = _walk(path) if path.is_dir() else [path]
    return [str(path), *(_file_stamp(file) for file in files if file == path or _is_picture(file.name))]


@contextmanager
def open_entries(path: Path, encoding: str | None) -> Iterator[Iterator[Entry]]:
    """In the order that is fastest to read. `encoding` is that of an archive's names, if they are not Unicode."""
    try:
        if path.is_dir():
            yield (_entry(file.relative_to(path).as_posix(), partial(_read_file, file)) for file in _walk(path))
        elif not path.is_file():
            raise InputError(f"data.path: there is no folder or archive {path}.")
        elif not _is_picture(path.name) and tarfile.is_tarfile(path):
            with tarfile.open(path, encoding="utf-8") as tar:
                yield _tar_entries(tar, path, encoding)
        elif zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield _zip_entries(archive, path, encoding)
        else:
            raise InputError(f"data.path: {path} is not a folder of pictures, nor a whole zip or tar archive.")
    except (PermissionError, EOFError, UnicodeDecodeError, zipfile.BadZipFile, tarfile.TarError) as error:
        raise _damaged(path, error) from error


def classes_of(names: list[str]) -> list[str]:
    """Each picture's first folder, below those that all share. A picture outside any has the class ""."""
    folders = [name.split("/")[:-1] for name in names]
    shared = len([*takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False))])
    return ["".join(own[shared : shared + 1]) for own in folders]


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up the tree
        return
    try:
        children = sorted((child.name, child.is_dir()) for child in os.scandir(folder))
    except OSError as error:
        raise _damaged(folder, error) from error
    for name, is_folder in children:
        if not _is_litter(name):
            yield from _walk(folder / name, above | {real}) if is_folder else [folder / name]


def _tar_entries(tar: tarfile.TarFile, path: Path, encoding: str | None) -> Iterator[Entry]:
    try:
        for member in tar:
            name = _archived_name(member.name.encode(errors="surrogateescape"), path, encoding)
            if member.isdir() or _is_litter(name):
                continue
            # Read here, since a compressed tar can only be read in order.
            content = _read(partial(tar.extractfile, member), member.size) if _is_picture(name) else b""
            yield _entry(name, partial(_unchanged, content))
        # A cut that falls within a header ends the loop quietly.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it ends too soon")
    except _READ_ERRORS as error:
        raise _damaged(path, error) from error


def _zip_entries(archive: zipfile.ZipFile, path: Path, encoding: str | None) -> Iterator[Entry]:
    for member in archive.infolist():
        is_unicode = member.flag_bits & _UTF8_FLAG or member.filename != member.orig_filename
        name = _archived_name(member.filename.encode("utf-8" if is_unicode else "cp437"), path, encoding)
        if not member.is_dir() and not _is_litter(name):
            yield _entry(name, partial(_read, partial(archive.open, member), member.file_size))


def _archived_name(raw: bytes, archive: Path, encoding: str | None) -> str:
    for attempt in filter(None, ("utf-8", encoding)):
        with suppress(UnicodeDecodeError):
            return PurePosixPath(raw.decode(attempt).replace("\\", "/")).as_posix()
    raise InputError(
        f"{archive}: the name {raw!r} is not {encoding or 'UTF-8'}. Set data.encoding to that of the system that "
        "made the archive, such as cp949, cp932 or cp437."
    )


def _entry(name: str, read: Callable[[], bytes | str]) -> Entry:
    text = unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
    return Entry(text, read if _is_picture(name) else None)


def _read_file(file: Path) -> bytes | str:
    try:
        return _read(lambda: file.open("rb"), file.stat().st_size) if file.is_file() else UNREADABLE
    except OSError:
        return UNREADABLE


def _read(open_: Callable[[], IO[bytes] | None], size: int) -> bytes | str:
    if size > MAX_FILE_BYTES:
        return TOO_LARGE_FILE
    with suppress(*_READ_ERRORS, KeyError):  # KeyError: a tar's link to nothing
        if (file := open_()) is not None:
            with file:
                return file.read(size or MAX_FILE_BYTES)  # a tar's links have no size of their own
    return UNREADABLE


def _file_stamp(file: Path) -> list[object]:
    try:
        status = file.stat()
    except OSError:
        return [str(file)]
    return [str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _is_picture(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _is_litter(name: str) -> bool:
    return any(part.startswith(".") or part.lower() in _LITTER for part in name.split("/") if part != "..")


def _unchanged(content: bytes | str) -> bytes | str:
    return content


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")
