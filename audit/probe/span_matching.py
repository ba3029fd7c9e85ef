"""Finds the memorized spans among the runs that a probe's outputs share with the training text."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from lmextract.base import hash_ngrams

from ..config import Questions
from ..findings.phrase_matcher import PhraseMatcher
from ..findings.spans import UNCOVERED_THRESHOLD, Span, find_spans, get_estimator
from ..index.chunking import TokenSpan
from ..index.database import Document
from ..index.detection_store import DetectionStore
from ..index.score_cache import TokenScoreCache
from .output_index import OutputIndex, OutputSpan, build_scoring_chunk
from .search_tree import MAX_OUTPUT_LENGTH

# Many outputs contain nearly every frequent bigram, so shorter runs would only cost time.
MIN_RUN_TOKENS = 4
ECHO_NGRAM_SIZE = 3  # An output token echoes its prompt if it lies in an n-gram of this size that the prompt contains.
MAX_ECHO_FRACTION = 0.5  # of the information in a span
OWN_PROMPT_TOKENS = 8  # An answer follows its own prompt if this many content tokens before it match.

TokenRange = tuple[int, int]


class SpanMatcher:
    """Applies the audit's span rules to the runs that the documents of `store` share with `outputs`."""

    def __init__(self, store: DetectionStore, outputs: OutputIndex) -> None:
        self._store = store
        self._outputs = outputs
        self._estimator = get_estimator(store.index_builder.tokenizer)
        self._reported_ranges = defaultdict[int, list[TokenRange]](list)  # sorted, by document id

    def mark_span_reported(self, token_span: TokenSpan) -> None:
        """Record that `token_span` is a finding, so that no span repeats it."""
        insort(self._reported_ranges[token_span.document_id], (token_span.start_token, token_span.end_token))

    def find_spans(
        self, questions: Questions, allowlist: PhraseMatcher, reference_cache: TokenScoreCache | None
    ) -> Iterator[Span]:
        """Yield the spans that neither echo a prompt nor repeat a reported passage or an earlier span."""
        min_new_bits = questions.min_span_bits * UNCOVERED_THRESHOLD
        for span in find_spans(
            self._store, self._find_runs, questions, allowlist, reference_cache, self._follows_source_prompt
        ):
            if self.find_occurrences(span.token_span) and not self._repeats_finding(span.token_span, min_new_bits):
                self.mark_span_reported(span.token_span)
                yield span

    def find_occurrences(self, token_span: TokenSpan) -> list[OutputSpan]:
        """Return the occurrences of `token_span` in the outputs, except those that mostly echo their prompt."""
        token_ids = token_span.token_ids
        bits = self._estimator.analyze_tokens(token_ids).bits
        tree = self._outputs.tree
        occurrences = self._outputs.find_occurrences(token_ids)
        prompt_indices = [tree.outputs[occurrence.output_index].prompt_index for occurrence in occurrences]
        echo_bits = {
            index: bits[_mask_echoes(tree.prompts[index].token_ids, token_ids)].sum() for index in set(prompt_indices)
        }
        return [
            occurrence
            for occurrence, prompt_index in zip(occurrences, prompt_indices, strict=True)
            if echo_bits[prompt_index] <= MAX_ECHO_FRACTION * bits.sum()
        ]

    def _find_runs(self, document: Document, min_length: int) -> Iterator[TokenSpan]:
        """Yield the runs that `document` shares with an output, of at least `min_length` and `MIN_RUN_TOKENS`."""
        return self._outputs.find_shared_runs(self._store.index, document, max(min_length, MIN_RUN_TOKENS))

    def _follows_source_prompt(self, answer: TokenSpan) -> bool:
        """Return whether an output generated `answer` after the end of the prompt that precedes it in its record.

        Only then is the match as strong as in an audit. Among many outputs, a short answer may also occur by chance.
        """
        part = answer.document_chunks[0]
        is_content = self._store.index.get_layout(answer.document_id).get_content_mask(part)
        content_offsets = np.flatnonzero(is_content[: answer.start_token - part.start_token])[-OWN_PROMPT_TOKENS:]
        if not len(content_offsets):
            return False
        context = answer.get_subspan(part.start_token + int(content_offsets[0]), answer.start_token + 1).token_ids[:-1]
        chunks = map(partial(build_scoring_chunk, self._outputs.tree), self._outputs.find_occurrences(answer.token_ids))
        return any(np.array_equal(chunk.tokens[: chunk.context_length][-len(context) :], context) for chunk in chunks)

    def _repeats_finding(self, token_span: TokenSpan, min_new_bits: float) -> bool:
        """Return whether `token_span` overlaps reported findings, and has less than `min_new_bits` outside them."""
        positions = np.arange(token_span.start_token, token_span.end_token)
        is_reported = np.zeros(len(token_span), bool)
        ranges = self._reported_ranges.get(token_span.document_id, [])
        nearby = slice(
            bisect_left(ranges, (token_span.start_token - MAX_OUTPUT_LENGTH,)),
            bisect_left(ranges, (token_span.end_token,)),
        )
        for first, last in ranges[nearby]:
            is_reported |= (first <= positions) & (positions < last)
        new_bits = self._estimator.analyze_tokens(token_span.token_ids).bits[~is_reported].sum()
        return bool(is_reported.any() and new_bits < min_new_bits)


def _mask_echoes(prompt_ids: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    """Return a mask of the `token_ids` that lie in an n-gram of `ECHO_NGRAM_SIZE` that `prompt_ids` contains."""
    if min(len(prompt_ids), len(token_ids)) < ECHO_NGRAM_SIZE:
        return np.zeros(len(token_ids), bool)
    starts_echo = np.isin(hash_ngrams(token_ids, ECHO_NGRAM_SIZE), hash_ngrams(prompt_ids, ECHO_NGRAM_SIZE))
    return np.convolve(starts_echo, np.ones(ECHO_NGRAM_SIZE)) > 0
