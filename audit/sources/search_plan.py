"""Tells a server without prompt log-probabilities which tokens of each chunk could be part of a finding."""

from dataclasses import replace

import numpy as np

from lmextract.data import TextTokenizer
from lmextract.engine.server import SearchHints

from ..config import Questions
from ..findings.spans import REFERENCE_THRESHOLD, get_estimator
from ..findings.token_information import MAX_TOKEN_BITS
from ..index.chunking import Chunk, DocumentChunk
from ..index.database import Document, DocumentIndex
from ..index.score_cache import TokenScoreCache
from ..metrics import compute_min_leak_probability


def plan_search(
    index: DocumentIndex,
    tokenizer: TextTokenizer,
    score_cache: TokenScoreCache,
    questions: Questions,
    reference_cache: TokenScoreCache | None = None,
) -> None:
    """Give `score_cache` the search hints for every chunk of `index`, unless it scores all tokens anyway.

    The hints cover every secret, passage and span that the detectors could report, so the findings equal those of a
    full pass. `reference_cache` is the model under which spans are also measured.
    """
    if not score_cache.is_partial:
        return
    if reference_cache:
        reference_cache.score_chunks(index.iter_chunks())
    hints_by_key: dict[bytes, SearchHints] = {}
    for document in index.iter_all_documents():
        secret_spans = np.array(list(index.iter_secret_spans(abs(document.id))), int).reshape(-1, 2)
        answer_spans = index.get_layout(abs(document.id)).answer_spans
        for part in index.iter_document_chunks(document.id):
            chunk = part.chunk
            weights = np.stack(
                [
                    *_compute_threshold_weights(chunk, tokenizer, questions, reference_cache),
                    _compute_boundary_weights(document, part, answer_spans),
                ]
            )
            ranges = _get_token_ranges(part, secret_spans)
            hints = SearchHints(ranges, weights, compute_min_leak_probability(questions.draw_count))
            if earlier := hints_by_key.get(chunk.key):  # Several documents can share a chunk.
                merged_ranges = sorted({*earlier.ranges, *ranges})
                hints = replace(hints, ranges=merged_ranges, run_weights=np.maximum(earlier.run_weights, weights))
            hints_by_key[chunk.key] = hints
    score_cache.search_hints = hints_by_key


def _compute_threshold_weights(
    chunk: Chunk, tokenizer: TextTokenizer, questions: Questions, reference_cache: TokenScoreCache | None
) -> list[np.ndarray]:
    """Return, for passages and for each measure of spans, the most that each token of `chunk` adds to the threshold."""
    information = get_estimator(tokenizer).analyze_tokens(chunk.tokens)
    is_novel = information.is_novel[chunk.context_length :]
    weights = [
        np.full(len(is_novel), 1 / questions.min_tokens),
        information.bits[chunk.context_length :] * is_novel / questions.min_span_bits,
    ]
    if reference_cache:
        bits = np.minimum(-reference_cache.get_chunk_scores(chunk)["logprob"] / np.log(2), MAX_TOKEN_BITS)
        weights.append(bits * is_novel / (questions.min_span_bits * REFERENCE_THRESHOLD))
    return weights


def _compute_boundary_weights(
    document: Document, document_chunk: DocumentChunk, answer_spans: np.ndarray
) -> np.ndarray:
    """Return weights that select a run in `document_chunk` if it covers a whole answer or may cross its ends."""
    weights = np.zeros(len(document_chunk.starts))
    for start, end in _get_token_ranges(document_chunk, answer_spans):
        weights[start:end] += 1 / (end - start)
    if document_chunk.start_token > 1:
        weights[0] = 1
    if document_chunk.end_token < document.token_count:
        weights[-1] = 1
    return weights


def _get_token_ranges(document_chunk: DocumentChunk, character_spans: np.ndarray) -> list[tuple[int, int]]:
    """Return the nonempty token ranges of `document_chunk` that overlap the [spans, 2] `character_spans`."""
    starts = document_chunk.ends.searchsorted(character_spans[:, 0], side="right")
    ends = document_chunk.starts.searchsorted(character_spans[:, 1])
    return [(start, end) for start, end in zip(starts.tolist(), ends.tolist(), strict=True) if start < end]
