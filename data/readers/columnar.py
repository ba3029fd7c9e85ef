"""Readers for Parquet, and for Arrow as `datasets` stores it."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from lmextract.base import InputError, wrap_errors

from .text_files import RecordStream, build_record, mask_field_names, normalize_field_name

ROWS_PER_BATCH = 256


@contextmanager
def open_parquet_file(path: Path) -> Iterator[Any]:
    """Open `path` as a streaming `ParquetFile`, and report pyarrow's errors inside the block as InputError."""
    import pyarrow.parquet as pq

    with _wrap_arrow_errors(path, "Parquet"):
        yield pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)


def read_parquet(path: Path, required_names: Collection[str], selected_names: Collection[str] | None) -> RecordStream:
    """Yield the rows of the Parquet file `path`, with the columns in `selected_names`, or all if that is None."""
    with open_parquet_file(path) as file:
        columns = _select_columns(path, file.schema_arrow.names, required_names, selected_names)
        yield from _iter_rows(path, file.iter_batches(ROWS_PER_BATCH, columns=columns, use_threads=False))


@contextmanager
def open_arrow_file(path: Path) -> Iterator[tuple[Any, Iterable[Any]]]:
    """Yield the reader and the record batches of the Arrow file or stream `path`, and report errors as InputError."""
    import pyarrow as pa

    with _wrap_arrow_errors(path, "Arrow"), path.open("rb") as file:
        if file.peek().startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            yield reader, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(file)
            yield reader, reader


def read_arrow(path: Path, required_names: Collection[str], selected_names: Collection[str] | None) -> RecordStream:
    """Yield the rows of the Arrow file or stream `path`, with the columns in `selected_names`, or all if None."""
    with open_arrow_file(path) as (reader, batches):
        columns = _select_columns(path, reader.schema.names, required_names, selected_names)
        yield from _iter_rows(path, (batch.select(columns) for batch in batches))


def _wrap_arrow_errors(path: Path, format_name: str) -> AbstractContextManager[None]:
    """Return a context manager that reports pyarrow's errors as an InputError about reading `path`."""
    import pyarrow as pa

    return wrap_errors(f"cannot read {path} as {format_name}", OSError, ValueError, OverflowError, pa.ArrowException)


def _select_columns(
    path: Path, column_names: list[str], required_names: Collection[str], selected_names: Collection[str] | None
) -> list[str]:
    """Return the `column_names` that are selected. Raise InputError unless one of `required_names` is among them."""
    if not any(normalize_field_name(name) in required_names for name in column_names):
        listed_names = mask_field_names(column_names, allow_spaces=True)
        raise InputError(f"{path} has no column {' or '.join(required_names)}; it has {listed_names}")
    return [name for name in column_names if selected_names is None or normalize_field_name(name) in selected_names]


def _iter_rows(path: Path, batches: Iterable[Any]) -> RecordStream:
    """Yield each row of the Arrow record `batches` of `path`, converting a bounded number of rows at a time."""
    slices = (batch.slice(start, ROWS_PER_BATCH) for batch in batches for start in range(0, len(batch), ROWS_PER_BATCH))
    rows = (row for batch_slice in slices for row in batch_slice.to_pylist())
    for row_number, row in enumerate(rows, 1):
        yield f"{path} row {row_number}", build_record((name, _restore_value(value)) for name, value in row.items())


def _restore_value(value: Any) -> Any:
    """Decode UTF-8 bytes in `value`, and remove the null keys that Arrow adds to give a column's objects one type."""
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # Binary data, such as an image, stays as it is.
            return value.decode()
    if isinstance(value, dict):
        return {key: _restore_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return list(map(_restore_value, value))
    return value
