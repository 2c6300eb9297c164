"""Read Parquet files, checking the sizes in their footer before any column is unpacked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from koja.errors import InputError
from koja.readers.unpacking import check_expansion

MAX_PARQUET_ROWS = 2**28
MAX_COLUMN_BYTES = 2**31
_ROWS_AT_ONCE = 256


def is_parquet(path: Path) -> bool:
    """Tell Parquet by its suffix. That may be `.parquet.gz`, which pandas' manual uses for gzip-compressed pages."""
    return path.name.lower().removesuffix(".gz").endswith(".parquet")


@contextmanager
def reading_parquet(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (OSError, ValueError, KeyError, OverflowError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def column_names(path: Path) -> list[str]:
    with reading_parquet(path):
        return pq.read_schema(path).names


def whole_columns(path: Path, names: Sequence[str]) -> tuple[dict[str, pa.Array], int]:
    """Read the named columns into memory, and return them with the number of rows."""
    with reading_parquet(path):
        footer = _checked_footer(path, names)
        if sum(footer.row_group(place).num_rows for place in range(footer.num_row_groups)) > MAX_PARQUET_ROWS:
            raise InputError(f"{path} has over {MAX_PARQUET_ROWS:,} rows.")
        # A value that is stored once may be repeated in every row, so texts are measured before they are expanded.
        texts = [column.path for column in _leaves(footer, names).values() if column.physical_type == "BYTE_ARRAY"]
        with pq.ParquetFile(path, metadata=footer, read_dictionary=[name for name in texts if name in names]) as file:
            table = file.read([*dict.fromkeys(names)])
        table.validate(full=True)
        return {name: _expanded(path, name, table[name]) for name in names}, len(table)


def streamed_rows(path: Path, names: Sequence[str]) -> Iterator[list[object]]:
    with reading_parquet(path):
        footer = _checked_footer(path, names)
        with pq.ParquetFile(path, metadata=footer, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[*dict.fromkeys(names)], use_threads=False):
                batch.validate(full=True)
                yield from ([row[name] for name in names] for row in batch.to_pylist())


def _checked_footer(path: Path, names: Sequence[str]) -> pq.FileMetaData:
    footer = pq.read_metadata(path)
    groups, places = map(footer.row_group, range(footer.num_row_groups)), _leaves(footer, names)
    unpacked_bytes = sum(group.column(place).total_uncompressed_size for group in groups for place in places)
    check_expansion(path, path.stat().st_size, unpacked_bytes)
    return footer


def _leaves(footer: pq.FileMetaData, names: Sequence[str]) -> dict[int, pq.ColumnSchema]:
    """Find the stored columns behind `names`, by index. A nested column is stored as several."""
    leaves = enumerate(map(footer.schema.column, range(footer.num_columns)))
    return {place: leaf for place, leaf in leaves if any(f"{leaf.path}.".startswith(f"{name}.") for name in names)}


def _expanded(path: Path, name: str, column: pa.ChunkedArray) -> pa.Array:
    if not pa.types.is_dictionary(column.type):
        return column.combine_chunks()
    lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
    if sum(pc.sum(in_chunk).as_py() or 0 for in_chunk in lengths) > MAX_COLUMN_BYTES:
        raise InputError(f"{path} has over {MAX_COLUMN_BYTES >> 30} GiB in the column {name}.")
    return column.cast(column.type.value_type).combine_chunks()
