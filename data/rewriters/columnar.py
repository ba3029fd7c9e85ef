"""Rewriters for Parquet and Arrow, which keep the schema and all values that are not edited."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from datetime import date
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from lmextract.base import InputError, batch_by_weight, require

from ..readers import open_parquet_file
from ..readers.columnar import ROWS_PER_BATCH, open_arrow_file
from .fields import EditableRecord, Field, FieldType, RecordEditor, flatten_fields
from .json_text import extend_labels, parse_string, render_field

ROW_GROUP_BYTES = 2**24
FALLBACK_DATE = date(1970, 1, 1)  # Replaces a date whose edited text is no date.

_MANTISSA = re.compile(r"\d+(?:\.(?!0+(?!\d))\d+)?")
_INDIRECT_TYPE = re.compile("dictionary<|_view")  # Their buffers can hold values that no row refers to.


def rewrite_parquet(path: Path, output: BinaryIO | None, edit_record: RecordEditor) -> None:
    """Write the edited rows of the Parquet file `path` to `output`, with its compression. None discards them."""
    import pyarrow.parquet as pq

    with open_parquet_file(path) as file:
        metadata = file.metadata
        has_columns = metadata.num_row_groups and metadata.num_columns
        codec = metadata.row_group(0).column(0).compression if has_columns else "SNAPPY"
        codec = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}.get(codec, codec)
        open_writer = partial(pq.ParquetWriter, output, compression=codec) if output else None
        batches = file.iter_batches(ROWS_PER_BATCH, use_threads=False)
        _rewrite_batches(path, file.schema_arrow, batches, open_writer, edit_record)


def rewrite_arrow(path: Path, output: BinaryIO | None, edit_record: RecordEditor) -> None:
    """Write the edited rows of the Arrow file or stream `path` to `output`, in that format. None discards them."""
    import pyarrow as pa

    with open_arrow_file(path) as (reader, batches):
        new_writer = pa.ipc.new_file if isinstance(reader, pa.ipc.RecordBatchFileReader) else pa.ipc.new_stream
        _rewrite_batches(path, reader.schema, batches, partial(new_writer, output) if output else None, edit_record)


def _rewrite_batches(
    path: Path, schema: Any, batches: Iterable[Any], open_writer: Callable[[Any], Any] | None, edit_record: RecordEditor
) -> None:
    """Edit the `schema` and the record `batches` of `path`, and write them to `open_writer(schema)` if it is given."""
    import pyarrow as pa

    schema = _edit_schema(path, schema, edit_record)

    def iter_edited_batches() -> Iterator[Any]:
        row_count = 0
        for batch in batches:
            for start in range(0, len(batch), ROWS_PER_BATCH):
                batch_slice = batch.slice(start, ROWS_PER_BATCH)
                yield _edit_batch(path, schema, batch_slice, row_count + start + 1, edit_record)
            row_count += len(batch)

    with open_writer(schema) if open_writer else nullcontext() as writer:
        for group in batch_by_weight(iter_edited_batches(), ROW_GROUP_BYTES, lambda batch: batch.nbytes):
            if writer:
                writer.write_table(pa.Table.from_batches(group, schema).unify_dictionaries())


def _edit_schema(path: Path, schema: Any, edit_record: RecordEditor) -> Any:
    """Return `schema` with edited metadata. Raise InputError if a name in it needs an edit."""
    names = [Field(name, type=FieldType.KEY) for name in _iter_names(schema)]
    metadata = {
        key: parse_string(value.decode(errors="surrogateescape"), (key.decode(errors="replace"),))
        for key, value in (schema.metadata or {}).items()
    }
    edit_record(EditableRecord([*names, *flatten_fields(metadata.values())]))
    require(
        not any(name.edits for name in names),
        f"a column name in {path} holds a private value; rename the column, or add the name to `allow`",
    )
    new_metadata = {key: render_field(field).encode(errors="surrogateescape") for key, field in metadata.items()}
    return schema.with_metadata(new_metadata) if new_metadata else schema


def _iter_names(arrow_fields: Iterable[Any]) -> Iterator[str]:
    """Yield the name and the metadata values of each of `arrow_fields` and of the fields nested in them."""
    for arrow_field in arrow_fields:
        yield arrow_field.name
        yield from (value.decode(errors="replace") for value in (arrow_field.metadata or {}).values())
        yield from _iter_names(map(arrow_field.type.field, range(arrow_field.type.num_fields)))


def _edit_batch(path: Path, schema: Any, batch: Any, first_number: int, edit_record: RecordEditor) -> Any:
    """Return the kept rows of `batch` after their edits. Its first row is record `first_number` of `path`."""
    import pyarrow as pa

    columns = [column.to_pylist() for column in batch.columns]
    changed_columns = set()
    kept_rows = []
    names = schema.names
    for row_index, cells in enumerate(zip(*columns, strict=True)):
        location = f"{path} row {first_number + row_index}"
        parsed_cells = [_parse_value(cell, (name,), location) for name, cell in zip(names, cells, strict=True)]
        fields = list(flatten_fields(field for cell in parsed_cells for field in _iter_fields(cell)))
        get_value = dict(zip(names, cells, strict=True)).copy
        if not edit_record(EditableRecord(fields, first_number + row_index, get_value)):
            continue
        kept_rows.append(row_index)
        if any(field.edits for field in fields):
            for column_index, cell in enumerate(parsed_cells):
                if any(field.edits for field in flatten_fields(_iter_fields(cell))):
                    columns[column_index][row_index] = _render_value(cell, batch.column(column_index).type)
                    changed_columns.add(column_index)

    arrays = []
    for column_index, (array, values) in enumerate(zip(batch.columns, columns, strict=True)):
        if column_index in changed_columns or _INDIRECT_TYPE.search(str(array.type)):
            try:
                arrays.append(pa.array([values[row_index] for row_index in kept_rows], array.type))
            except (pa.ArrowException, ValueError, TypeError, OverflowError):  # The message may quote a value.
                raise InputError(
                    f"cannot store the replacements in the type of column {column_index + 1} of {path};"
                    " convert that column to text"
                ) from None
        else:
            arrays.append(array if len(kept_rows) == len(batch) else array.take(pa.array(kept_rows, pa.int64())))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


class _Scalar:
    """A Python `value` of a cell, with the `field` through which it is edited."""

    __slots__ = ("field", "value")

    def __init__(self, value: Any, field: Field) -> None:
        self.value = value
        self.field = field


def _parse_value(value: Any, labels: tuple[str, ...], location: str) -> Any:
    """Return `value` with a `_Scalar` in place of each string, number and date. An error names `location`."""
    match value:
        case str():
            return _Scalar(value, parse_string(value, labels))
        case bytes():
            try:
                return _Scalar(value, parse_string(value.decode(), labels))
            except UnicodeDecodeError:
                raise InputError(f"{location} holds binary data, which cannot be scrubbed; remove its column") from None
        case dict():
            items = zip(value.items(), [None, *value.values()], strict=False)
            return {
                key: _parse_value(item, extend_labels(labels, key, previous_item), location)
                for (key, item), previous_item in items
            }
        case list():
            return [_parse_value(item, labels, location) for item in value]
        case tuple((str() as key, item)):  # An entry of a map.
            parsed_item = _parse_value(item, extend_labels(labels, key, None), location)
            return _Scalar(key, Field(key, type=FieldType.KEY)), parsed_item
        case (key, item) if type(value) is tuple:
            return _parse_value(key, labels, location), _parse_value(item, labels, location)
        case int() | float() | Decimal() if not isinstance(value, bool) and (mantissa := _MANTISSA.search(str(value))):
            return _Scalar(value, Field(mantissa[0], labels, FieldType.NUMBER))
        case date():
            return _Scalar(value, Field(value.isoformat()[:10], labels))
    return value


def _iter_fields(parsed_value: Any) -> Iterator[Field]:
    """Yield the field of each `_Scalar` in a result of `_parse_value`."""
    if isinstance(parsed_value, _Scalar):
        yield parsed_value.field
    elif isinstance(parsed_value, dict | list | tuple):
        for item in parsed_value.values() if isinstance(parsed_value, dict) else parsed_value:
            yield from _iter_fields(item)


def _render_value(parsed_value: Any, data_type: Any) -> Any:
    """Convert a result of `_parse_value` back to Python values of the Arrow `data_type`, after its edits."""
    data_type = getattr(data_type, "storage_type", data_type)  # That of an extension type.
    if isinstance(parsed_value, dict):
        return {key: _render_value(item, data_type.field(key).type) for key, item in parsed_value.items()}
    if isinstance(parsed_value, list):
        return [_render_value(item, data_type.field(0).type) for item in parsed_value]
    if type(parsed_value) is tuple:
        return tuple(_render_value(item, data_type.field(index).type) for index, item in enumerate(parsed_value))
    if not isinstance(parsed_value, _Scalar):
        return parsed_value

    value = parsed_value.value
    text = render_field(parsed_value.field)
    if text == parsed_value.field.text:
        return value
    if isinstance(value, str | bytes):
        return text.encode() if isinstance(value, bytes) else text
    if isinstance(value, date):
        new_date = FALLBACK_DATE
        with suppress(ValueError):
            new_date = date.fromisoformat(text)
        return value.replace(new_date.year, new_date.month, new_date.day)
    number = type(value)(_MANTISSA.sub(text, str(value), count=1))
    if isinstance(number, int):  # A replacement with as many digits can exceed the range of the column.
        integer_type = getattr(data_type, "value_type", data_type)  # That of a dictionary's values.
        limit = 2 ** (integer_type.bit_width - 1)
        return number if abs(number) < limit else number % limit
    return number
