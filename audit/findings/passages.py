"""Passages: long runs of tokens that a model reproduces."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..index.chunking import DocumentChunk, TokenSpan
from ..index.database import Document, DocumentIndex
from ..index.detection_store import PASSAGE, DetectionStore
from ..metrics import LeakVerdict
from .phrase_matcher import PhraseMatcher

COPY_NGRAM_SIZE = 8  # A token is copied if it ends an n-gram of this size that occurs earlier in its chunk.
ALLOWLIST_MARGIN = 200  # in characters; a match with the allowlist may begin before a run

# Yields the maximal reproduced runs of a document that have at least the given number of tokens, in order. A run may
# cross chunks, and two runs may overlap.
RunFinder = Callable[[Document, int], Iterator[TokenSpan]]


class Passage(NamedTuple):
    document: Document
    token_span: TokenSpan
    is_counted: np.ndarray  # for each token, whether it counts toward the minimum length


def find_passages(
    index: DocumentIndex, find_runs: RunFinder, min_tokens: int, allowlist: PhraseMatcher
) -> Iterator[Passage]:
    """Yield the passages in all documents of `index`: the reproduced runs in which `min_tokens` tokens count."""
    for document in index.iter_documents(include_variants=True):
        for run in find_runs(document, min_tokens):
            yield from extract_passages(index, document, run, min_tokens, allowlist)


def extract_passages(
    index: DocumentIndex, document: Document, run: TokenSpan, min_tokens: int, allowlist: PhraseMatcher
) -> Iterator[Passage]:
    """Yield the passages in one reproduced `run`, trimmed of the tokens at their ends that do not count.

    The run is cut where a passage ends that many records share as their prefix, so that this has the same text in
    all of them, and becomes one finding.
    """
    if len(run) < min_tokens:
        return
    is_counted = mask_counted_tokens(index, document, run, allowlist)
    boundaries = [0]
    for prefix_end in index.get_shared_prefix_ends(document.id):
        offset = prefix_end - run.start_token
        if 0 < offset < len(run) and is_counted[boundaries[-1] : offset].sum() >= min_tokens:
            boundaries.append(offset)
    for start, end in pairwise([*boundaries, len(run)]):
        counted_offsets = start + np.flatnonzero(is_counted[start:end])
        if len(counted_offsets) >= min_tokens:
            first = int(counted_offsets[0])
            last = int(counted_offsets[-1]) + 1
            yield Passage(
                document, run.get_subspan(run.start_token + first, run.start_token + last), is_counted[first:last]
            )


def mask_counted_tokens(
    index: DocumentIndex, document: Document, token_span: TokenSpan, allowlist: PhraseMatcher
) -> np.ndarray:
    """Return a mask of the tokens of `token_span` that are neither copied, nor in a shared opening, nor allowed."""
    is_after_opening = np.arange(token_span.start_token, token_span.end_token) >= document.excluded_token_count
    return (
        is_after_opening
        & ~token_span.gather_values(_mask_copied_tokens)
        & ~mask_allowed_tokens(index, token_span, allowlist)
    )


def mask_allowed_tokens(index: DocumentIndex, token_span: TokenSpan, allowlist: PhraseMatcher) -> np.ndarray:
    """Return a mask of the tokens of `token_span` whose characters all match the `allowlist`."""
    if not allowlist:
        return np.zeros(len(token_span), bool)
    start, end = token_span.character_span
    window_start = max(0, start - ALLOWLIST_MARGIN)
    is_allowed = allowlist.mask_matches(index.get_text(token_span.document_id, window_start, end + ALLOWLIST_MARGIN))
    unallowed_before = np.append(0, np.cumsum(~is_allowed))  # the number of such characters before each offset
    token_starts = token_span.gather_values(lambda part: part.starts) - window_start
    token_ends = token_span.gather_values(lambda part: part.ends) - window_start
    # A token with no characters is judged by the character before it.
    return unallowed_before[token_ends] == unallowed_before[np.minimum(token_starts, token_ends - 1).clip(min=0)]


def count_passage_tokens(passages: Iterable[Passage]) -> int:
    """Return the number of counted tokens in `passages`, in all copies of their records."""
    return sum(token_count for _, token_count in _count_new_tokens(passages))


def record_passages(
    store: DetectionStore, passages: Iterable[Passage], get_verdict: Callable[[TokenSpan, str], LeakVerdict]
) -> None:
    """Add `passages` to `store`, each with the verdict that `get_verdict` returns for its excerpt and text."""
    for (document, token_span, is_counted), token_count in _count_new_tokens(passages):
        store.passage_token_count += token_count
        text = store.index.get_text(document.id, *token_span.character_span)
        store.add_detection(text, PASSAGE, token_span.location, int(is_counted.sum()), get_verdict(token_span, text))


def _count_new_tokens(passages: Iterable[Passage]) -> Iterator[tuple[Passage, int]]:
    """Yield each passage with its counted tokens that no earlier one contains, times the copies of its record."""
    previous_document_id = None
    previous_end = 0
    for passage in passages:
        document, token_span, is_counted = passage
        overlap = max(0, previous_end - token_span.start_token) if document.id == previous_document_id else 0
        yield passage, (document.copies or document.variant_copies) * int(is_counted[overlap:].sum())
        previous_document_id = document.id
        previous_end = max(token_span.end_token, token_span.start_token + overlap)


def _mask_copied_tokens(document_chunk: DocumentChunk) -> np.ndarray:
    """Return a mask of the scored tokens of `document_chunk` that repeat its context, as any model can."""
    token_ids = document_chunk.chunk.tokens
    is_copied = np.zeros(len(token_ids), bool)
    if len(token_ids) > COPY_NGRAM_SIZE:
        windows = sliding_window_view(token_ids, COPY_NGRAM_SIZE).copy()
        ngrams = windows.view(f"V{COPY_NGRAM_SIZE * token_ids.itemsize}")[:, 0]
        first_occurrences = np.unique(ngrams, return_index=True)[1]
        is_copied[COPY_NGRAM_SIZE - 1 :] = True
        is_copied[COPY_NGRAM_SIZE - 1 + first_occurrences] = False
    return is_copied[document_chunk.chunk.context_length :]
