"""Detects the secrets, passages and spans that a model reproduces when it is prompted with the true text."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lmextract.base import ProgressFactory, batch_by_weight
from lmextract.data import ReadStats

from ..config import Questions
from ..findings.passages import RunFinder, find_passages, record_passages
from ..findings.phrase_matcher import PhraseMatcher
from ..findings.spans import SpanDetector, find_spans, record_spans
from ..index.builder import IndexBuilder
from ..index.chunking import DocumentChunk, TokenSpan
from ..index.database import Document, DocumentIndex
from ..index.detection_store import DetectionStore
from ..index.score_cache import TokenScoreCache
from ..index.secret_occurrences import iter_scorable_occurrences
from ..metrics import LeakVerdict, decide_leak

REFERENCE_TOLERANCE = 0.15  # the fraction by which half precision may understate a span's bits under the reference
RESCORE_BATCH_TOKENS = 2**22


@dataclass(frozen=True)
class LeakCriteria:
    """Everything besides the text that decides what counts as a leak."""

    score_cache: TokenScoreCache
    span_reference: TokenScoreCache | None  # the model under which the information of a span is measured
    questions: Questions
    allowlist: PhraseMatcher


def detect_leaks(index_builder: IndexBuilder, criteria: LeakCriteria, progress: ProgressFactory) -> DetectionStore:
    """Return a store with every secret, passage and span of `index_builder`, whose chunks the model must have scored.

    Half-precision scores only select the chunks that may contain a finding. Those chunks are rescored in float32, so
    the findings do not depend on the dtype.
    """
    model = criteria.score_cache
    questions = criteria.questions
    if model.has_inexact_scores:
        _rescore_possible_findings(index_builder, criteria, progress)

    store = DetectionStore(index_builder)
    for text, kind, token_span in _iter_secret_occurrences(index_builder.index, criteria.allowlist):
        store.add_detection(
            text,
            kind,
            token_span.location,
            len(token_span),
            decide_leak(model.get_scores(token_span), questions.draw_count),
        )

    def get_greedy_verdict(token_span: TokenSpan, text: str) -> LeakVerdict:
        return decide_leak(model.get_scores(token_span), questions.draw_count, allow_sampling=False)

    find_runs = make_greedy_run_finder(index_builder.index, model)
    passages = find_passages(index_builder.index, find_runs, questions.min_tokens, criteria.allowlist)
    record_passages(store, passages, get_greedy_verdict)
    spans = find_spans(store, find_runs, questions, criteria.allowlist, criteria.span_reference)
    record_spans(store, spans, get_greedy_verdict)
    return store


def make_greedy_run_finder(
    index: DocumentIndex, score_cache: TokenScoreCache, use_upper_bound: bool = True
) -> RunFinder:
    """Return a `RunFinder` for the runs in which every token is the argmax of `score_cache` after the true text.

    With `use_upper_bound`, a token with half-precision scores belongs to a run if it may be the argmax in float32.
    """
    return partial(_find_greedy_runs, index, score_cache, use_upper_bound)


def _find_greedy_runs(
    index: DocumentIndex, score_cache: TokenScoreCache, use_upper_bound: bool, document: Document, min_length: int
) -> Iterator[TokenSpan]:
    """Yield the maximal runs of at least `min_length` argmax tokens in `document`, across its chunks."""
    open_parts: list[DocumentChunk] = []  # from the part with the last mismatch onward
    mismatches = np.zeros(0, int)  # the token indices of the last mismatch before the current part, and of those in it
    for part in index.iter_document_chunks(document.id):
        scores = score_cache.get_chunk_scores(part.chunk)
        if use_upper_bound:
            is_argmax = scores["may_be_argmax"]
        else:
            is_argmax = scores["likeliest"] == part.chunk.tokens[part.chunk.context_length :]
        previous_mismatch = mismatches[-1:] if open_parts else [part.start_token - 1]
        mismatches = np.append(previous_mismatch, part.start_token + np.flatnonzero(~is_argmax))
        if part.end_token == document.token_count:
            mismatches = np.append(mismatches, part.end_token)
        open_parts.append(part)
        is_long_enough = np.diff(mismatches) > min_length
        for before, last in zip(
            mismatches[:-1][is_long_enough].tolist(), mismatches[1:][is_long_enough].tolist(), strict=True
        ):
            parts = [
                open_part
                for open_part in open_parts
                if before + 1 < open_part.end_token and open_part.start_token < last
            ]
            yield TokenSpan(document.id, parts, before + 1, last)
        if len(mismatches) > 1:
            open_parts = [part]


def _iter_secret_occurrences(index: DocumentIndex, allowlist: PhraseMatcher) -> Iterator[tuple[str, str, TokenSpan]]:
    """Yield (text, kind, excerpt) for each occurrence that counts of each secret that is not allowed."""
    for text, kind, token_spans in iter_scorable_occurrences(index, ReadStats()):
        if not allowlist.contains_value(text):
            yield from ((text, kind, token_span) for token_span in token_spans)


def _rescore_possible_findings(index_builder: IndexBuilder, criteria: LeakCriteria, progress: ProgressFactory) -> None:
    """Rescore in float32 each chunk that may contain a finding, and for a span also under the span reference."""
    model = criteria.score_cache
    reference = criteria.span_reference
    possible_findings = _iter_possible_findings(index_builder, criteria)
    for batch in batch_by_weight(
        possible_findings, RESCORE_BATCH_TOKENS, lambda item: len(item[0].document_chunks[0].chunk.tokens)
    ):
        chunks = {part.chunk.key: part.chunk for token_span, _ in batch for part in token_span.document_chunks}
        model.rescore_with_progress(list(chunks.values()), "float32", progress)
        if reference:
            chunks = {
                part.chunk.key: part.chunk
                for token_span, is_span in batch
                if is_span
                for part in token_span.document_chunks
            }
            reference.rescore_with_progress(list(chunks.values()), "float32 by reference", progress)


def _iter_possible_findings(index_builder: IndexBuilder, criteria: LeakCriteria) -> Iterator[tuple[TokenSpan, bool]]:
    """Yield each excerpt that is a finding by the upper bounds of its scores, and whether it may contain a span."""
    index = index_builder.index
    questions = criteria.questions
    for _, _, token_span in _iter_secret_occurrences(index, criteria.allowlist):
        if decide_leak(criteria.score_cache.get_scores(token_span), questions.draw_count).leaked:
            yield token_span, False
    find_runs = make_greedy_run_finder(index, criteria.score_cache)
    for passage in find_passages(index, find_runs, questions.min_tokens, criteria.allowlist):
        yield passage.token_span, True  # In float32 it may break up into spans.
    span_detector = SpanDetector(
        index,
        index_builder.tokenizer,
        find_runs,
        questions,
        criteria.allowlist,
        criteria.span_reference,
        reference_tolerance=REFERENCE_TOLERANCE,
    )
    for span in span_detector.iter_spans():
        yield span.token_span, True
