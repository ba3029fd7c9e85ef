"""Repeated audits of a model whose weights change, on text that is indexed once. Nothing is stored."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from lmextract.base import ProgressCallback, ignore_progress, require
from lmextract.data import Sources, TextTokenizer
from lmextract.engine import Engine, SamplingParams
from lmextract.storage import open_temporary_database

from .config import Questions
from .findings.occurrences import find_occurrences
from .findings.phrase_matcher import PhraseMatcher
from .index.builder import IndexBuilder
from .index.chunking import Chunk
from .index.score_cache import SCHEMA, TokenScoreCache
from .sources.detection import LeakCriteria, detect_leaks
from .sources.pipeline import check_fully_read
from .summary import FindingCounts


@dataclass(frozen=True)
class LiveAuditor:
    """Counts the leaks of the current weights of `engine` in the text of `builder`. `open_live_auditor` creates it."""

    engine: Engine
    builder: IndexBuilder
    questions: Questions
    allowlist: PhraseMatcher
    base_model_scores: TokenScoreCache | None  # The base model of an adapter is frozen, so its scores stay valid.

    def count_leaks(self) -> FindingCounts:
        """Score all the text, and return the counts that the summary of an audit would hold."""
        index = self.builder.index
        sampling = self.questions.resolve_sampling(self.engine.checkpoint)
        with _open_unsaved_cache(self.engine, sampling) as scores, index.drop_new_tables():
            scores.score_chunks(index.iter_chunks())
            criteria = LeakCriteria(scores, self.base_model_scores, self.questions, self.allowlist)
            store = detect_leaks(self.builder, criteria, ignore_progress)
            find_occurrences(store)
            return store.get_counts()


class _UnsavedScoreCache(TokenScoreCache):
    """A cache that writes no shards, since the next training step makes its scores obsolete."""

    def _score_and_save(self, chunks: Iterable[Chunk], on_progress: ProgressCallback, in_float32: bool) -> None:
        for table in self._run_engine(chunks, on_progress, in_float32):
            self.add_table(table, is_float32=True)


def check_live_questions(questions: Questions) -> None:
    """Raise `InputError` if `questions` sets an option that only a stored audit supports."""
    options = {
        "control": questions.control,
        "reference": questions.reference,
        "near_draws": questions.near_draws,
        "decoys": questions.decoys,
    }
    for name, value in options.items():
        require(value is None, f"`{name}` is not supported during training; run `lmextract audit` on a checkpoint")


@contextmanager
def open_live_auditor(
    engine: Engine, base_engine: Engine | None, sources: Sources, questions: Questions
) -> Iterator[LiveAuditor]:
    """Index `sources` for audits with the float32 `engine`. `base_engine` runs its model without the adapter."""
    allowlist = PhraseMatcher.from_allowlist(questions.allow)
    with ExitStack() as stack:
        builder = stack.enter_context(
            IndexBuilder(sources, TextTokenizer(engine.checkpoint), questions.build_detector(engine))
        )
        check_fully_read(builder, questions)
        base_model_scores = None
        if base_engine:
            base_model_scores = stack.enter_context(_open_unsaved_cache(base_engine, [SamplingParams()]))
        yield LiveAuditor(engine, builder, questions, allowlist, base_model_scores)


@contextmanager
def _open_unsaved_cache(engine: Engine, sampling: Sequence[SamplingParams]) -> Iterator[TokenScoreCache]:
    """Open an empty cache for the scores of the float32 `engine` under the `sampling` settings."""
    with open_temporary_database(SCHEMA) as database:
        yield _UnsavedScoreCache(database, Path("unsaved"), engine, sampling)
