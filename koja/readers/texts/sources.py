"""The sources of texts. Each gives rows of the same form: the text first, and then the columns that select it."""

import io
import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from koja.data.cache import file_digest
from koja.data.rejects import Rejects
from koja.errors import InputError, suggest
from koja.readers import table_stream
from koja.readers.columns import require_columns
from koja.readers.folders import walk
from koja.readers.table_stream import Cells, Dialect, suffix_of
from koja.readers.text_files import MAX_RECORD_CHARACTERS, check_encoding

KINDS = {
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    ".parquet": "parquet",
    ".txt": "txt",
}
Unit = Literal["file", "line", "passage"]
_UNITS = get_args(Unit)
_PASSAGE_CHARACTERS = 8000
_LOADING_ONLY_OPTIONS = ("num_proc", "keep_in_memory", "verification_mode", "save_infos")
_USUAL_DIALECT = Dialect()
_LONG_LINE = 4 * _PASSAGE_CHARACTERS
_PIECE = rf"(?s).{{1,{_PASSAGE_CHARACTERS}}}\S{{0,100}}"


@dataclass
class Files:
    paths: Sequence[Path]
    kind: str | None = None  # by default it follows from each file's suffix
    dialect: Dialect = _USUAL_DIALECT
    field: str | None = None
    encoding: str | None = None
    unit: Unit = "file"
    setting: str = "encoding"  # the name that error messages give to `encoding`

    def __post_init__(self) -> None:
        check_encoding(self.setting, self.encoding)
        if self.unit not in _UNITS:
            raise InputError(f"There is no unit {self.unit!r}.{suggest(str(self.unit), _UNITS)}")
        for path in self.paths:
            if not path.is_file():
                raise InputError(f"There is no file {path}.")
            if self.kind is None and suffix_of(path) not in KINDS:
                raise InputError(f"{path} is of no known kind. These are read, also as .gz: {' '.join(KINDS)}.")

    @property
    def name(self) -> str:
        return f"{self.paths[0]} and {len(self.paths) - 1:,} more" if len(self.paths) > 1 else str(self.paths[0])

    def key(self) -> list[Any]:
        files = [(str(path), file_digest(path)) for path in self.paths]
        return [files, self.kind, repr(self.dialect), self.field, self.encoding, self.unit]

    def rows(self, columns: Sequence[str], rejects: Rejects) -> Generator[Cells, None, None]:
        for path in self.paths:
            yield from ((f"{path.name}, {place}", cells) for place, cells in self._rows(path, columns, rejects))

    def _rows(self, path: Path, columns: Sequence[str], rejects: Rejects) -> Iterator[Cells]:
        if (kind := self.kind or KINDS[suffix_of(path)]) == "parquet":
            yield from table_stream.parquet_rows(path, columns)
            return
        key = self.field
        if kind == "json" and key is None:
            with table_stream.open_lines(path, self.encoding, self.setting) as stream:
                key = table_stream.list_key(path, stream, columns[0])
        with table_stream.open_lines(path, self.encoding, self.setting) as stream:
            if kind == "csv":
                yield from table_stream.delimited_rows(path, stream, columns, self.dialect, rejects)
            elif kind == "json" and key is None:
                yield from table_stream.json_lines_rows(path, stream, columns, rejects)
            elif kind == "json":
                yield from table_stream.json_rows(path, stream, columns, key or "", rejects)
            elif len(columns) > 1:
                raise InputError(f"{path} is plain text, and has no column {columns[1]}.")
            else:
                yield from ((f"line {number}", [text]) for number, text in _units(path, stream, self.unit))


@dataclass
class Hub:
    """A data set on the Hugging Face Hub, or a folder laid out like one. `options` go to `load_dataset`."""

    name: str
    columns: Sequence[str]
    split: str = "train"
    streaming: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def dataset(self) -> Any:
        import datasets

        try:
            options = self.options
            builder_options = {name: value for name, value in options.items() if name not in _LOADING_ONLY_OPTIONS}
            builder = datasets.load_dataset_builder(self.name, **builder_options)
            if builder.name == "csv":  # otherwise pandas would read NA as null, and 007 as 7
                names = (change(name) for name in self.columns for change in (str, str.lower, str.title, str.upper))
                options = {"na_filter": False, "converters": dict.fromkeys(names, str)} | options
            return datasets.load_dataset(self.name, split=self.split, streaming=self.streaming, **options)
        except Exception as error:  # from the network, the Hub's client or any builder
            reason = (str(error.__cause__ or error).strip().splitlines() or [""])[0][:300]
            raise InputError(f"Cannot load the data set {self.name}: {type(error).__name__}: {reason}") from error

    def key(self) -> list[Any]:
        return [self.name, self.split, self.dataset._fingerprint]

    def rows(self, columns: Sequence[str], rejects: Rejects) -> Generator[Cells, None, None]:
        header = self.dataset.column_names or [*next(iter(self.dataset), columns)]
        names = [header[place] for place in require_columns(self.name, header, columns)]
        for number, row in enumerate(self.dataset.select_columns([*dict.fromkeys(names)]), 1):
            yield f"row {number}", [row[name] for name in names]


def text_files(folder: Path, *, recursive: bool = True) -> list[Path]:
    if not (files := [path for path in files_below(folder, recursive=recursive) if suffix_of(path) == ".txt"]):
        raise InputError(f"{folder} holds no .txt file.")
    return files


def files_below(folder: Path, *, recursive: bool = True) -> Iterator[Path]:
    """Yield the regular files that `walk` finds, except the lock files of Office."""
    return filter(os.path.isfile, walk(folder, is_litter=lambda name: name.startswith("~$"), recursive=recursive))


def _units(path: Path, lines: Iterable[str], unit: Unit) -> Iterator[tuple[int, str]]:
    """Group lines into numbered texts. A passage has a few thousand characters, and no line or passage is blank."""
    enough = {"line": 1, "passage": _PASSAGE_CHARACTERS}.get(unit)
    held, first, size = io.StringIO(), 1, 0
    for number, line in enumerate(lines, 1):
        if unit == "passage" and len(line) > _LONG_LINE:  # tokenising takes 100 times a text's size in memory
            *pieces, line = re.findall(_PIECE, line)
            yield first, held.getvalue() + pieces[0]
            yield from ((number, piece) for piece in pieces[1:])
            held, first, size = io.StringIO(), number, 0
        if held.tell() + len(line) > MAX_RECORD_CHARACTERS:
            hint = " Read it with unit='passage'." if unit == "file" else ""
            limit = f"{MAX_RECORD_CHARACTERS:,} characters"
            raise InputError(f"{path}, line {first}: a text may have at most {limit}.{hint}")
        held.write(f"{line}\n")
        size += len(line.strip())
        if enough is not None and size >= enough:
            yield first, held.getvalue()[:-1]
            held, first, size = io.StringIO(), number + 1, 0
    if size or unit == "file":
        yield first, held.getvalue()[:-1]
