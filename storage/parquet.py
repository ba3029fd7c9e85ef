"""Reading and writing of the Parquet files of runs and audits. pyarrow is imported on first use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import batched, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lmextract.base import atomic_write, split_range, wrap_errors
from lmextract.data import RaggedArray, RaggedArrayBuilder

if TYPE_CHECKING:
    import pyarrow as pa

SEQUENCE_BATCH_SIZE = 4096
ROW_BATCH_SIZE = 256
WRITER_OPTIONS = {
    "compression": "zstd",
    "use_dictionary": False,
    "write_statistics": False,
    "write_page_checksum": True,
}


def read_table(path: Path) -> pa.Table:
    """Read the Parquet file `path`, and verify its page checksums."""
    import pyarrow.parquet as pq

    with wrap_read_errors(path):
        return pq.ParquetFile(path, page_checksum_verification=True).read()


def read_column(path: Path, column: str) -> np.ndarray:
    """Read one `column` of the Parquet file `path` as a NumPy array."""
    with wrap_read_errors(path):
        return read_table(path)[column].to_numpy()


def read_sequences(path: Path, column: str) -> RaggedArray:
    """Read the token id lists in one `column` of the Parquet file `path`, in batches."""
    import pyarrow.parquet as pq

    builder = RaggedArrayBuilder()
    with wrap_read_errors(path):
        file = pq.ParquetFile(path, page_checksum_verification=True)
        for batch in file.iter_batches(SEQUENCE_BATCH_SIZE, columns=[column]):
            builder.extend(batch[column].flatten().to_numpy(), batch[column].value_lengths().to_numpy())
    return builder.build()


def write_table(path: Path, table: pa.Table) -> None:
    """Write `table` to the Parquet file `path` atomically."""
    _write_tables(path, iter([table]))


def write_columns(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Write `columns`, a mapping from names to arrays of equal length, to the Parquet file `path`."""
    import pyarrow as pa

    write_table(path, pa.table(columns))


def write_sequences(
    path: Path, column: str, sequences: RaggedArray, extra_columns: Mapping[str, np.ndarray] = {}
) -> None:
    """Write a row for each of `sequences`: its index as `example_id`, its tokens as `column`, and `extra_columns`."""
    import pyarrow as pa

    def build_batch(rows: slice) -> pa.Table:
        columns = {"example_id": np.arange(rows.start, rows.stop), column: build_token_column(sequences[rows])}
        return pa.table(columns | {name: values[rows] for name, values in extra_columns.items()})

    _write_tables(path, map(build_batch, split_range(len(sequences), SEQUENCE_BATCH_SIZE)))


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]], schema: pa.Schema) -> None:
    """Stream `rows` into the Parquet file `path`, with one batch in memory. Each row needs all of `schema`."""
    batches = chain([()], batched(rows, ROW_BATCH_SIZE))  # The empty batch gives a file with no rows its schema.
    _write_tables(path, (build_table(batch, schema) for batch in batches))


def build_table(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    """Build a table with the given `schema` from `rows`. Keys that are not in `schema` are ignored.

    Raise a KeyError if a row or a nested struct lacks a field, which pyarrow would silently fill with null.
    """
    import pyarrow as pa

    columns = [[row[name] for row in rows] for name in schema.names]
    for values, data_type in zip(columns, schema.types, strict=True):
        _check_struct_fields(values, data_type)
    return pa.table(columns, schema=schema)


def build_token_column(sequences: RaggedArray) -> pa.ListArray:
    """Convert token id `sequences` to an Arrow list column."""
    return build_list_column(sequences.lengths, np.concatenate(list(sequences)))


def build_list_column(lengths: np.ndarray, values: np.ndarray) -> pa.ListArray:
    """Split the flat array `values` into an Arrow column of lists with the given `lengths`."""
    import pyarrow as pa

    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values)


def wrap_read_errors(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that reports a failure to read the Parquet file `path` as an InputError."""
    import pyarrow as pa

    message = f"cannot read {path} (repeat the command that created its directory to regenerate it)"
    return wrap_errors(message, OSError, pa.ArrowException, KeyError, TypeError, ValueError)


def _write_tables(path: Path, tables: Iterator[pa.Table]) -> None:
    """Write the concatenation of one or more `tables` with the same schema to `path` atomically."""
    import pyarrow.parquet as pq

    first_table = next(tables)
    with atomic_write(path) as file, pq.ParquetWriter(file, first_table.schema, **WRITER_OPTIONS) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table)


def _check_struct_fields(values: list[Any], data_type: pa.DataType) -> None:
    """Raise a KeyError if a struct at any depth of `values`, which have the type `data_type`, lacks a field."""
    import pyarrow as pa

    if pa.types.is_struct(data_type):
        for field in data_type:
            _check_struct_fields([value[field.name] for value in values if value is not None], field.type)
    elif pa.types.is_list(data_type) and pa.types.is_nested(data_type.value_type):
        items = [item for value in values if value is not None for item in value]
        _check_struct_fields(items, data_type.value_type)
