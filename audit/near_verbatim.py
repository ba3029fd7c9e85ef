"""Near-verbatim matches: the generated suffix with the smallest edit distance to the true one."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.base import ProgressCallback, ProgressFactory, split_range
from lmextract.data import Examples, RaggedArray, hash_sequences
from lmextract.engine import Engine, Greedy, Sample
from lmextract.storage import list_shards, parquet, write_missing_shards

MAX_EDIT_FRACTION = 0.1  # the maximum edit distance of a near-verbatim match, as a fraction of the suffix length
MAX_LENGTH_RATIO = 1.25  # Suffixes whose lengths differ by up to this factor are generated together.
EXAMPLES_PER_SHARD = {"cpu": 16, "cuda": 1024}  # An interruption loses at most one shard.


def get_near_verbatim_directory(passes_directory: Path, examples: Examples, draw_count: int, seed: int) -> Path:
    """Return the shard directory for these `examples`, `draw_count` and `seed`."""
    examples_hash = hash_sequences([*examples.prefixes, *examples.targets])[:16]
    return passes_directory / f"near-verbatim-{examples_hash}-{draw_count}-{seed}"


def find_nearest_suffixes(
    shard_directory: Path,
    engine: Engine,
    examples: Examples,
    is_reproduced: np.ndarray,
    sampling: Sample,
    seed: int,
    progress: ProgressFactory,
) -> Any:
    """Generate greedily and with `sampling`, and return a table of each example's nearest suffix.

    The columns are `guess`, `edit_distance` and `longest_run`, all in tokens. Nothing is generated for an example that
    `is_reproduced`. The work resumes from the shards in `shard_directory`.
    """
    import pyarrow as pa

    def read_finished_rows(path: Path) -> list[int]:
        return parquet.read_column(path, "row").tolist()

    def generate_shards(finished_rows: list[int], on_progress: ProgressCallback) -> Iterator[tuple[int, Any]]:
        pending_rows = np.setdiff1d(np.arange(len(examples)), finished_rows)
        reproduced_rows = pending_rows[is_reproduced[pending_rows]]
        if len(reproduced_rows):
            exact_suffixes = [[examples.targets[row].tolist()] for row in reproduced_rows]
            yield int(reproduced_rows[0]), _build_table(reproduced_rows, exact_suffixes, examples.targets)
            on_progress(len(reproduced_rows), 0)

        shard_size = EXAMPLES_PER_SHARD.get(engine.device.device_type, EXAMPLES_PER_SHARD["cpu"])
        other_rows = pending_rows[~is_reproduced[pending_rows]]
        for group_rows, length in _group_by_length(examples, other_rows, engine.checkpoint.max_length):
            for shard in split_range(len(group_rows), shard_size):
                rows = group_rows[shard]
                candidates = _generate_candidates(engine, examples[rows], sampling, length, seed, on_progress)
                yield int(rows[0]), _build_table(rows, candidates, examples.targets)

    write_missing_shards(shard_directory, len(examples), read_finished_rows, generate_shards, progress, "near verbatim")
    return pa.concat_tables(map(parquet.read_table, list_shards(shard_directory))).sort_by("row").drop_columns("row")


def _generate_candidates(
    engine: Engine, examples: Examples, sampling: Sample, length: int, seed: int, on_progress: ProgressCallback
) -> list[list[list[int]]]:
    """Return each example's greedy and sampled suffixes of `length` tokens, truncated to its true suffix's length."""
    candidates: list[list[list[int]]] = [[] for _ in range(len(examples))]
    strategies = Greedy(), sampling
    for strategy in strategies:
        for batch in engine.generate(examples.prefixes, strategy, length, seed):
            for index, tokens in zip(batch.candidates.example_id, batch.candidates.tokens, strict=True):
                candidates[index].append(tokens[: len(examples.targets[index])].tolist())
            on_progress(len(batch.example_ids) / len(strategies), batch.work.token_count)
    return candidates


def _group_by_length(examples: Examples, rows: np.ndarray, max_positions: float) -> Iterator[tuple[np.ndarray, int]]:
    """Yield groups of `rows` that can be generated with one suffix length, each with that length."""
    lengths = examples.targets.lengths[rows]
    free_positions = max_positions - examples.prefixes.lengths[rows]
    while len(rows):
        length = int(lengths.max())
        in_group = (lengths * MAX_LENGTH_RATIO >= length) & (free_positions >= length)
        yield rows[in_group], length
        rows = rows[~in_group]
        lengths = lengths[~in_group]
        free_positions = free_positions[~in_group]


def _build_table(rows: np.ndarray, candidates: list[list[list[int]]], true_suffixes: RaggedArray) -> Any:
    """Return a shard with the nearest of the `candidates` of each of the `rows`, and their longest common substring."""
    import pyarrow as pa
    from rapidfuzz.distance import Levenshtein

    nearest_suffixes = []
    edit_distances = []
    longest_runs = []
    for row, suffixes in zip(rows, candidates, strict=True):
        expected = true_suffixes[row].tolist()
        distances = [Levenshtein.distance(suffix, expected) for suffix in suffixes]
        nearest_suffixes.append(suffixes[int(np.argmin(distances))])
        edit_distances.append(min(distances))
        matchers = (SequenceMatcher(None, suffix, expected, autojunk=False) for suffix in suffixes)
        longest_runs.append(max(matcher.find_longest_match().size for matcher in matchers))
    guesses = pa.array(nearest_suffixes, pa.list_(pa.int32()))
    return pa.table({"row": rows, "guess": guesses, "edit_distance": edit_distances, "longest_run": longest_runs})
