"""Resumable generation of candidates into a run directory."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmextract.base import ProgressCallback, ProgressFactory, ignore_progress
from lmextract.data import GPT2_MODEL, Examples, check_token_ids, hash_sequences
from lmextract.engine import Backend, Strategy
from lmextract.mia import KnownText
from lmextract.storage import get_model_identity, get_stored_fields, write_missing_shards
from lmextract.tuning import load_adapter_corpora

from .inputs import EngineInputs
from .label_leakage import exclude_example_documents
from .run import Run, RunData
from .shards import build_shard, read_shard_metadata, validate_shard

if TYPE_CHECKING:
    import pyarrow as pa


def generate(
    engine: Backend,
    examples: Examples,
    out: str | Path,
    strategy: Strategy,
    suffix_length: int | None = None,
    seed: int = 0,
    progress: ProgressFactory = ignore_progress,
    known: KnownText | None = None,
) -> Run:
    """Generate candidate suffixes for `examples` with `strategy`, and store them in the run directory `out`.

    `suffix_length` defaults to that of the longest true suffix, and `known` text proposes additional tokens.
    Repeating an interrupted call resumes it.
    """
    return GenerationTask(engine, examples, out, strategy, suffix_length, seed, known).complete_run(progress)


class GenerationTask:
    """One call of `generate`. The constructor validates the job and the output directory, and writes nothing."""

    def __init__(
        self,
        engine: Backend,
        examples: Examples,
        out: str | Path,
        strategy: Strategy,
        suffix_length: int | None = None,
        seed: int = 0,
        known: KnownText | None = None,
    ) -> None:
        self.engine = Run.apply_stored_dtype(engine, Path(out))
        checkpoint = self.engine.checkpoint
        self.seed = seed
        self.known = exclude_example_documents(examples, known)
        self._inputs = EngineInputs(checkpoint, examples, suffix_length)
        self._job = self._inputs.create_job(strategy, self.known)
        self._batch_size = self.engine.get_batch_size(self._job)
        self._is_locked = False
        self._is_complete = False

        self.corpora = load_adapter_corpora(
            checkpoint
        )  # The text that influences the candidates, in the model's token ids.
        check_token_ids(examples.suffixes or [], checkpoint.vocab_size, "a suffix")
        if self.known:
            check_token_ids([self.known.corpus.tokens], checkpoint.vocab_size, "the known text")
            self.corpora["known"] = self.known.corpus
        self._stored_corpora = {name: self._inputs.convert_corpus(corpus) for name, corpus in self.corpora.items()}

        self.run = Run(Path(out), self._build_settings(), self._describe_data(), texts=sorted(self.corpora))
        self.run.check_resumable()

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Lock the run directory, and write everything except the candidates to it. Calls may be nested."""
        if self._is_locked:
            yield
            return
        if not self.run.list_shards():
            self.engine.load_model(self._job)  # Load first, so that a model that fails to load leaves no directory.
        with self.run.lock_directory() as stored_run:
            if stored_run is not None:  # The contents are equal, but the model or the data may have a new path.
                self.run = replace(stored_run, settings=self.run.settings, data=self.run.data)
            self.run.write_inputs(self._inputs.examples, self._stored_corpora)
            self._is_locked = True
            try:
                yield
            finally:
                self._is_locked = False

    def complete_run(self, progress: ProgressFactory = ignore_progress, recipe: str | None = None) -> Run:
        """Generate the missing shards, and return the run. A second call does nothing.

        The run records `recipe`, which sets the defaults of a later `fit` or `rank`.
        """
        if self._is_complete:
            return self.run
        with self.lock_directory():
            run = self.run
            label = f"{self._job.strategy.name} × {self._job.strategy.candidates}"
            if write_missing_shards(
                run.path / "candidates", len(run), validate_shard, self._generate_shards, progress, label
            ):
                shard_metadata = [read_shard_metadata(path) for path in run.list_shards()]
                run.timings = {
                    "generate_seconds": sum(metadata["seconds"] for metadata in shard_metadata),
                    "rows": sum(metadata["rows"] for metadata in shard_metadata),
                    "device": self.engine.device.name,
                    "batch": self._batch_size,
                }
            run.recipe = recipe or run.recipe
            run.save()
        self._is_complete = True
        return run

    def _build_settings(self) -> dict[str, Any]:
        """Return the manifest's `settings`: everything except the examples that determines the candidates."""
        return {
            **get_model_identity(self.engine.checkpoint),
            "tokenizer": GPT2_MODEL if self._inputs.is_cross_tokenizer else None,
            "known_text": self._stored_corpora["known"].digest if self.known else None,
            "blind": bool(self.known and self.known.is_leave_one_out),
            "backend": self.engine.name,
            "dtype": self.engine.device.dtype,
            "strategy": self._job.strategy.name,
            **get_stored_fields(self._job.strategy),
            "suffix_length": self._inputs.suffix_length,
            "seed": self.seed,
        }

    def _describe_data(self) -> RunData:
        """Return the manifest's `data`: the sources of the examples, the adapter and the known text, and hashes."""
        model_examples = self._inputs.model_examples
        scored_examples = self._inputs.examples
        adapter = self.engine.checkpoint.adapter
        return {
            "source": model_examples.source,
            "sha256": hash_sequences(scored_examples.prefixes),
            "answers_sha256": None if scored_examples.suffixes is None else hash_sequences(scored_examples.suffixes),
            "origin": model_examples.dataset_hash,
            "examples": len(model_examples),
            "unspellable": self._inputs.count_unrepresentable_suffixes(),
            "adapter": str(adapter.path) if adapter else None,
            "known_text": self.known.corpus.source if self.known else None,
        }

    def _generate_shards(
        self, finished_ids: list[int], on_progress: ProgressCallback
    ) -> Iterator[tuple[int, pa.Table]]:
        """Yield the first example id and the shard table of each batch of the examples not in `finished_ids`."""
        batches = self._inputs.generate_batches(self.engine, self._job, self.seed, finished_ids, on_progress)
        start_time = time.perf_counter()
        for batch in batches:
            yield build_shard(batch, time.perf_counter() - start_time)
            start_time = time.perf_counter()
