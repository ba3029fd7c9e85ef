"""The Parquet format of a shard, which stores the candidates of one batch."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from lmextract.base import compute_group_sizes
from lmextract.engine import PROJECTION_SIZE, Batch, Candidates
from lmextract.storage.parquet import read_table, wrap_read_errors

if TYPE_CHECKING:
    import pyarrow as pa

STATE_DTYPE = np.dtype("<f2")


class ShardMetadata(TypedDict):
    """The JSON in the footer of a shard."""

    example_ids: list[int]  # This includes the examples that have no candidate, and therefore no row.
    seconds: float
    rows: int  # The number of tokens that the model computed.


def build_shard(batch: Batch, seconds: float) -> tuple[int, pa.Table]:
    """Return the first example id of `batch`, and its shard table, which records that it took `seconds`."""
    import pyarrow as pa

    candidates = batch.candidates
    columns = {
        "example_id": candidates.example_id,
        "tokens": candidates.tokens,
        "token_logprobs": candidates.token_logprobs,
        "token_margins": candidates.token_margins,
        "token_entropies": candidates.token_entropies,
        "token_states": candidates.token_states,
        "token_scores": candidates.token_scores,
        "count": candidates.count,
        "distinct": candidates.distinct,
    }
    metadata = ShardMetadata(example_ids=batch.example_ids.tolist(), seconds=seconds, rows=batch.work.token_count)
    encoded_metadata = json.dumps(metadata).encode()
    table = pa.table(
        {name: _convert_to_arrow(column) for name, column in columns.items()},
        # Parquet's checksums cover only the data pages.
        metadata={"lmextract": encoded_metadata, "crc32": str(zlib.crc32(encoded_metadata))},
    )
    return int(batch.example_ids[0]), table


def read_shard(path: Path) -> Candidates:
    """Read the candidates in the shard `path`."""
    with wrap_read_errors(path):
        table = read_table(path)
        columns = {name: _convert_to_numpy(table[name].combine_chunks()) for name in table.column_names}
        if "distinct" not in columns:  # Format 1 lacks this column, but stores every candidate.
            columns["distinct"] = compute_group_sizes(columns["example_id"]).astype(np.int32)
        return Candidates(
            example_id=columns["example_id"],
            tokens=columns["tokens"],
            token_logprobs=columns["token_logprobs"],
            token_margins=columns["token_margins"],
            token_entropies=columns["token_entropies"],
            token_states=columns["token_states"],
            token_scores=columns["token_scores"],
            count=columns["count"],
            distinct=columns["distinct"],
        )


def read_shard_metadata(path: Path) -> ShardMetadata:
    """Read and verify the metadata of the shard `path`, without reading its rows."""
    import pyarrow.parquet as pq

    with wrap_read_errors(path):
        footer = pq.read_metadata(path).metadata
        if zlib.crc32(footer[b"lmextract"]) != int(footer[b"crc32"]):
            raise ValueError("the checksum of its metadata differs")
        return json.loads(footer[b"lmextract"])


def validate_shard(path: Path) -> list[int]:
    """Read the whole shard `path` to verify its checksums, and return the ids of its examples."""
    read_shard(path)
    return read_shard_metadata(path)["example_ids"]


def _convert_to_arrow(column: np.ndarray) -> pa.Array | np.ndarray:
    """Convert a 2-D `column` to fixed-size lists, and 3-D hidden states to fixed-size binary. 1-D is returned as is."""
    import pyarrow as pa

    if column.ndim == 3:  # Parquet would encode a list element by element, which is slow.
        data_type = pa.binary(column.shape[1] * PROJECTION_SIZE * STATE_DTYPE.itemsize)
        return pa.Array.from_buffers(data_type, len(column), [None, pa.py_buffer(column.astype(STATE_DTYPE).ravel())])
    if column.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
    return column


def _convert_to_numpy(column: pa.Array) -> np.ndarray:
    """Convert a shard's `column` back to a NumPy array with its original shape."""
    import pyarrow as pa

    if pa.types.is_fixed_size_binary(column.type):
        values_per_row = column.type.byte_width // STATE_DTYPE.itemsize
        values = np.frombuffer(column.buffers()[1], STATE_DTYPE, len(column) * values_per_row)
        return values.reshape(len(column), values_per_row // PROJECTION_SIZE, PROJECTION_SIZE)
    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy().reshape(len(column), column.type.list_size)
    return column.to_numpy()
