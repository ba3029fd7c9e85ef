"""Reads the scores that format versions 1 and 2 stored for examples: by row number, and with no bounds."""

from pathlib import Path

import numpy as np

from lmextract.storage import parquet, read_valid_shards

from ..index.score_cache import TokenScoreCache
from .targets import AuditTargets

MIN_PLAUSIBLE_LOGPROB = -10.0  # A half-precision token above this may be drawn or be the argmax in float32.


def load_legacy_shards(directory: Path, targets: AuditTargets, cache: TokenScoreCache) -> None:
    """Add the shards in `directory`, whose row numbers index `targets`, to `cache`."""
    import pyarrow as pa

    is_float32 = cache.engine.device.dtype == "float32"
    for table in read_valid_shards(directory, parquet.read_table):
        chunks = [targets.chunks[row] for row in table["row"].to_pylist()]
        suffixes = [chunk.tokens[chunk.context_length :] for chunk in chunks]
        lengths = np.array([len(suffix) for suffix in suffixes])
        likeliest, logprob, drawn = (
            table[name].combine_chunks().flatten().to_numpy() for name in ("likeliest", "logprob", "drawn")
        )
        may_be_argmax = likeliest == np.concatenate(suffixes)
        max_drawn = drawn
        if not is_float32:
            may_be_argmax |= logprob > MIN_PLAUSIBLE_LOGPROB
            max_drawn = np.maximum(drawn, may_be_argmax)
        table = table.append_column("key", pa.array([chunk.key for chunk in chunks]))
        table = table.append_column("may_be_first", parquet.build_list_column(lengths, may_be_argmax))
        table = table.append_column("most_drawn", parquet.build_list_column(lengths, max_drawn))
        cache.add_table(table, is_float32)
