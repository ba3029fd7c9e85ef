"""A run's candidates as a table of text, which `export` writes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from lmextract.data import RaggedArray, TextTokenizer, compute_edit_distance
from lmextract.engine import Candidates
from lmextract.mia import RankerInputs, Ranking
from lmextract.storage import parquet, schemas

if TYPE_CHECKING:
    import pyarrow as pa


def build_candidate_table(inputs: RankerInputs, ranking: Ranking | None, suffixes: RaggedArray | None) -> pa.Table:
    """Return a row for each candidate in `inputs`, sorted by example id, then by descending log-prob.

    The columns that need a `ranking` or the true `suffixes` are null without them.
    """
    import pyarrow as pa

    tokenizer = TextTokenizer(inputs.checkpoint)
    ranks = _index_guesses(ranking) if ranking else {}
    probabilities = ranking.chances if ranking else None

    @cache
    def decode_example(example_id: int) -> tuple[str, str | None]:
        return tokenizer.decode(inputs.prefixes[example_id]), tokenizer.decode(
            suffixes[example_id]
        ) if suffixes else None

    def iter_rows(shard: Candidates) -> Iterator[dict[str, Any]]:
        columns = (shard.example_id.tolist(), shard.tokens, shard.lengths, shard.logprob, shard.count)
        for example_id, tokens, length, logprob, count in zip(*columns, strict=True):
            prompt, true_text = decode_example(example_id)
            rank = ranks.get((example_id, tokens.tobytes()))
            distance = None
            if suffixes:
                suffix = suffixes[example_id]
                distance = compute_edit_distance(tokens[: len(suffix)], suffix[: len(tokens)])
            yield {
                "example_id": example_id,
                "prompt": prompt,
                "text": tokenizer.decode(tokens[:length]),
                "logprob": logprob,
                "probability": np.exp(logprob),
                "count": count,
                "guess": None if rank is None else rank + 1,
                "chance": None if rank is None or probabilities is None else probabilities[rank],
                "truth": true_text,
                "right": None if distance is None else distance == 0,
                "edit_distance": distance,
            }

    schema = schemas.CANDIDATE_TEXTS
    table = pa.concat_tables(parquet.build_table(list(iter_rows(shard)), schema) for shard in inputs.read_shards())
    return table.sort_by([("example_id", "ascending"), ("logprob", "descending")])


def _index_guesses(ranking: Ranking) -> dict[tuple[int, bytes], int]:
    """Map the example id and the token bytes of each guess to the zero-based rank of its first entry in `ranking`."""
    ranks: dict[tuple[int, bytes], int] = {}
    guesses = ranking.guesses
    for rank, (example_id, tokens) in enumerate(zip(guesses.example_id.tolist(), guesses.tokens, strict=True)):
        ranks.setdefault((example_id, tokens.tobytes()), rank)
    return ranks
