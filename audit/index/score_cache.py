"""A resumable cache of a model's token scores, keyed by the token ids of each chunk."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.base import ProgressCallback, ProgressFactory, batch_by_weight
from lmextract.engine import Checkpoint, Engine, SamplingParams, ScoredBatch
from lmextract.engine.server import SearchHints, ServerEngine
from lmextract.storage import open_temporary_database, parquet, read_valid_shards, stream_to_shards

from ..metrics import TOKEN_SCORES
from ..server_support import is_audited_by_generation
from .chunking import Chunk, TokenSpan

BATCH_TOKENS = {"cpu": 2**19, "cuda": 2**24}  # per call to the engine
CHUNK_OVERHEAD_TOKENS = 100  # the memory of a chunk's Python objects, in tokens
SCHEMA = "CREATE TABLE scores (key BLOB PRIMARY KEY, is_exact, scores)"


def ignore_progress(chunk_count: float, token_count: int) -> None:
    """Discard a progress update."""


class TokenScoreCache:
    """The `TOKEN_SCORES` of chunks under one model. Each chunk is scored once, whichever step requests it.

    The scores are appended to Parquet shards as they are computed, and are looked up in a temporary database. Use
    `open_score_cache` or `open_reference_cache` to create one.
    """

    def __init__(
        self,
        database: sqlite3.Connection,
        directory: Path,
        engine: Engine,
        sampling: Sequence[SamplingParams],
        competing_engine: Engine | None = None,
    ) -> None:
        """Use `database` for lookups, and `directory` for shards. `competing_engine` uses the same device memory."""
        self.engine = engine
        self.has_inexact_scores = False
        # A server without prompt log-probabilities scores only what the hints, by chunk key, ask for.
        self.is_partial = is_audited_by_generation(engine)
        self.search_hints: dict[bytes, SearchHints] = {}
        self._database = database
        self._sampling = tuple(sampling)
        self._competing_engine = competing_engine
        self._is_float32 = engine.device.dtype == "float32"
        self._base_directory = directory
        self._directory = directory
        if len(sampling) > 1:
            served_hash = hashlib.sha256(json.dumps(sampling[1].to_dict(), sort_keys=True).encode()).hexdigest()
            self._directory = directory.with_name(f"{directory.name}-served-{served_hash[:16]}")
        self._float32_directory = self._directory.with_name(f"{self._directory.name}-float32")

    def load_shards(self) -> None:
        """Load the stored shards, the most precise first. A damaged shard is moved aside, and scored again later."""
        directories = [(self._float32_directory, True), (self._directory, self._is_float32)]
        if self._base_directory != self._directory:
            directories.append((self._base_directory, self._is_float32))
        for directory, is_float32 in directories:
            for table in read_valid_shards(directory, parquet.read_table):
                self.add_table(table, is_float32)

    def add_table(self, table: Any, is_float32: bool) -> None:
        """Add the rows of the shard `table` to the lookup database. An exact score is never replaced."""
        lengths = table["logprob"].combine_chunks().value_lengths().to_numpy()

        def flatten_column(name: str) -> np.ndarray:
            return table[name].combine_chunks().flatten().to_numpy(zero_copy_only=False)

        scores = np.zeros(lengths.sum(), TOKEN_SCORES)
        for name in ("logprob", "standard", "likeliest"):
            scores[name] = flatten_column(name)
        scores["may_be_argmax"] = flatten_column("may_be_first")
        scores["drawn"][:, 0] = flatten_column("drawn")
        scores["max_drawn"][:, 0] = flatten_column("most_drawn")
        is_exact = is_float32
        if "served_drawn" in table.column_names:
            scores["drawn"][:, 1] = flatten_column("served_drawn")
            scores["max_drawn"][:, 1] = flatten_column("served_most_drawn")
        elif len(self._sampling) > 1:
            # The shard predates the served settings. The trivial bound makes `rescore` recompute what depends on them.
            scores["max_drawn"][:, 1] = 1
            is_exact = False
        scores["is_exact"] = is_exact
        self.has_inexact_scores |= not is_exact

        chunk_scores = np.split(scores, lengths.cumsum()[:-1])
        rows = ((key, is_exact, row.tobytes()) for key, row in zip(table["key"].to_pylist(), chunk_scores, strict=True))
        self._database.executemany(
            """INSERT INTO scores VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE
            SET is_exact = excluded.is_exact, scores = excluded.scores WHERE excluded.is_exact > is_exact""",
            rows,
        )

    def score_chunks(self, chunks: Iterable[Chunk], on_progress: ProgressCallback = ignore_progress) -> None:
        """Score those of the `chunks` that are not cached, in the engine's dtype."""
        pending = (chunk for chunk in chunks if self._get_exactness(chunk.key) is None)
        self._score_and_save(pending, on_progress, in_float32=False)

    def score_with_progress(
        self, chunks: Iterable[Chunk], keys: Iterable[bytes], label: str, progress: ProgressFactory
    ) -> None:
        """Score the `chunks`, which have the distinct `keys`, under a progress bar if any of them is not cached."""
        total_count = 0
        cached_count = 0
        for key in keys:
            total_count += 1
            cached_count += self._get_exactness(key) is not None
        if cached_count < total_count:
            with progress(label, total_count, cached_count) as on_progress:
                self.score_chunks(chunks, on_progress)

    def rescore_chunks(self, chunks: Iterable[Chunk], on_progress: ProgressCallback = ignore_progress) -> None:
        """Score those of the `chunks` that have no exact scores yet, in float32."""
        pending = (chunk for chunk in chunks if not self._get_exactness(chunk.key))
        self._score_and_save(pending, on_progress, in_float32=True)

    def rescore_with_progress(self, chunks: Sequence[Chunk], label: str, progress: ProgressFactory) -> None:
        """Rescore the distinct `chunks` in float32, under a progress bar if any of them has no exact scores."""
        pending = [chunk for chunk in chunks if not self._get_exactness(chunk.key)]
        if pending:
            with progress(label, len(chunks), len(chunks) - len(pending)) as on_progress:
                self.rescore_chunks(pending, on_progress)

    def count_rescored_tokens(self, keys: Iterable[bytes]) -> int:
        """Return the number of tokens in the chunks with these `keys` that a half-precision audit has rescored."""
        if self._is_float32:
            return 0
        query = "SELECT length(scores) FROM scores WHERE key = ? AND is_exact"
        byte_count = sum(size for key in keys for (size,) in self._database.execute(query, [key]))
        return byte_count // TOKEN_SCORES.itemsize

    def get_chunk_scores(self, chunk: Chunk) -> np.ndarray:
        """Return the cached scores of the tokens of `chunk` that follow its context."""
        (scores,) = self._database.execute(
            "SELECT scores FROM scores WHERE key = ?", [self._get_storage_key(chunk.key)]
        ).fetchone()
        return np.frombuffer(scores, TOKEN_SCORES)

    def get_scores(self, token_span: TokenSpan) -> np.ndarray:
        """Return the cached scores of the tokens of `token_span`."""
        return token_span.gather_values(lambda part: self.get_chunk_scores(part.chunk))

    def _get_storage_key(self, key: bytes) -> bytes:
        """Return the key under which the chunk with this `key` is stored. Partial scores depend on its hints too."""
        hints = self.search_hints.get(key)
        return key + hints.digest if hints else key

    def _get_exactness(self, key: bytes) -> bool | None:
        """Return whether the cached scores of the chunk with this `key` are exact, or None if it is not cached."""
        row = self._database.execute(
            "SELECT is_exact FROM scores WHERE key = ?", [self._get_storage_key(key)]
        ).fetchone()
        return None if row is None else bool(row[0])

    def _score_and_save(self, chunks: Iterable[Chunk], on_progress: ProgressCallback, in_float32: bool) -> None:
        """Score all `chunks`, and add the results to the shards and the database."""
        directory = self._float32_directory if in_float32 else self._directory
        tables = self._run_engine(chunks, on_progress, in_float32)
        with closing(stream_to_shards(directory, tables)) as saved_tables:
            for table in saved_tables:
                self.add_table(table, in_float32 or self._is_float32)

    def _run_engine(self, chunks: Iterable[Chunk], on_progress: ProgressCallback, in_float32: bool) -> Iterator[Any]:
        """Yield a shard table for each batch of `chunks`. Only one of two competing engines is loaded at a time."""
        batch_tokens = BATCH_TOKENS.get(self.engine.device.device_type, BATCH_TOKENS["cpu"])
        has_run = False
        for batch in batch_by_weight(chunks, batch_tokens, lambda chunk: len(chunk.tokens) + CHUNK_OVERHEAD_TOKENS):
            if self._competing_engine and not has_run:
                self._competing_engine.unload_model()
            has_run = True
            distinct_chunks = list({chunk.key: chunk for chunk in batch}.values())
            for scored_batch in self._read_chunks(distinct_chunks, on_progress, in_float32):
                keys = [self._get_storage_key(distinct_chunks[index].key) for index in scored_batch.example_ids]
                yield _build_shard(keys, scored_batch)
        if self._competing_engine and has_run:
            self.engine.unload_model()

    def _read_chunks(
        self, chunks: list[Chunk], on_progress: ProgressCallback, in_float32: bool
    ) -> Iterator[ScoredBatch]:
        """Score `chunks` with the engine. The example ids of the batches are indices into `chunks`."""
        prefixes = [chunk.tokens[: chunk.context_length] for chunk in chunks]
        suffixes = [chunk.tokens[chunk.context_length :] for chunk in chunks]
        if isinstance(self.engine, ServerEngine):
            hints = [self.search_hints.get(chunk.key) for chunk in chunks]
            return self.engine.search_greedy_runs(prefixes, suffixes, hints, self._sampling, on_progress)
        read = self.engine.read_float32 if in_float32 else self.engine.read
        return read(prefixes, suffixes, self._sampling, on_progress=on_progress)


@contextmanager
def open_score_cache(
    directory: Path, engine: Engine, sampling: Sequence[SamplingParams], competing_engine: Engine | None = None
) -> Iterator[TokenScoreCache]:
    """Open the cache of `engine` for the given `sampling` settings, with the shards that `directory` holds."""
    with open_temporary_database(SCHEMA) as database:
        cache = TokenScoreCache(database, directory, engine, sampling, competing_engine)
        cache.load_shards()
        yield cache


@contextmanager
def open_reference_cache(
    passes_directory: Path, engine: Engine, reference: Checkpoint | None, sampling: Sequence[SamplingParams]
) -> Iterator[TokenScoreCache | None]:
    """Open the cache of the `reference` model on the device of `engine`, or yield None if there is no reference."""
    if reference is None:
        yield None
        return
    reference_engine = engine.with_checkpoint(reference).with_scoring_dtype()
    directory = passes_directory / f"reference-{reference.revision[:16]}"
    with open_score_cache(directory, reference_engine, sampling, competing_engine=engine) as cache:
        yield cache


def _build_shard(keys: list[bytes], batch: ScoredBatch) -> Any:
    """Return the scores in `batch` as a table with one row for each of the chunk `keys`."""
    import pyarrow as pa

    columns = {
        "logprob": batch.verdicts.logprob,
        "drawn": batch.verdicts.drawn,
        "standard": batch.verdicts.standard,
        "likeliest": batch.verdicts.likeliest,
        "may_be_first": batch.bounds.may_be_argmax,
        "most_drawn": batch.bounds.max_sampling_probability,
    }
    if batch.sampling_probabilities.shape[1] > 1:
        columns["served_drawn"] = batch.sampling_probabilities[:, 1]
        columns["served_most_drawn"] = batch.max_sampling_probabilities[:, 1]
    return pa.table(
        {"key": keys} | {name: parquet.build_list_column(batch.lengths, column) for name, column in columns.items()}
    )
