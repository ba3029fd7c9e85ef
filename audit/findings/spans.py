"""Memorized spans: reproduced runs that carry much information, found with no detector and no minimum length."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lmextract.base import batch_by_weight
from lmextract.data import TextTokenizer

from ..config import Questions
from ..index.chunking import Chunk, DocumentChunk, TokenSpan
from ..index.database import Document, DocumentIndex
from ..index.detection_store import SPAN, DetectionStore, count_distinct_records
from ..index.ngram_counts import NgramRecordCounter, open_ngram_counter
from ..index.score_cache import TokenScoreCache
from ..metrics import LeakVerdict
from .passages import RunFinder, extract_passages, mask_allowed_tokens
from .phrase_matcher import PhraseMatcher
from .short_answers import ShortAnswerFinder
from .token_information import MAX_TOKEN_BITS, InformationEstimator, TokenInformation

MIN_RUN_TOKENS = 2
# Each threshold, as a fraction of `min_span_bits`. `docs/audit.md` has the calibration.
ANSWER_THRESHOLD = 1 / 2
REFERENCE_THRESHOLD = 3 / 4
REFERENCE_ANSWER_THRESHOLD = 3 / 8
SHORT_ANSWER_THRESHOLD = 1 / 8  # for one of the answers that are judged together
UNCOVERED_THRESHOLD = 3 / 8  # for what a span holds besides leaked secrets
REFERENCE_CANDIDATE_THRESHOLD = 1 / 4  # The reference scores a run only if the tokenizer's estimate reaches this.
# Text is rare if it occurs in at most this fraction of the distinct records, within the two limits.
RARE_RECORD_FRACTION = 0.1
MIN_RARE_RECORDS = 5
MAX_RARE_RECORDS = 20
REFERENCE_BATCH_TOKENS = 2**22  # of the chunks whose candidates wait for one pass of the reference

get_estimator = lru_cache(maxsize=1)(InformationEstimator)


class Span(NamedTuple):
    token_span: TokenSpan
    counted_tokens: int
    bits: float  # under the reference if that measured the span, and else the tokenizer's estimate


class _Answer(NamedTuple):
    tokens: slice  # as offsets into the run that covers it
    text_hash: np.ndarray  # a uint64 array of length 1
    has_number: bool


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A reproduced run outside any passage that may contain spans. The arrays have one entry per token."""

    document: Document
    run: TokenSpan
    answers: list[_Answer]  # those that the run covers whole
    is_content: np.ndarray  # False for template markup
    is_eligible: np.ndarray  # content that is neither copied nor allowed
    information: TokenInformation


@dataclass(frozen=True)
class SpanDetector:
    """Finds the spans among the reproduced runs that `find_runs` yields for the documents of `index`.

    A token counts if it is record content, cannot be copied from its context, is not allowed, and either ends a rare
    n-gram or is distinctive. So a sentence that many records share does not count, but a name or a number in it does.
    A run is a span if its counted tokens carry enough information by the tokenizer's estimate or under the
    `reference_cache`. A reference therefore only adds spans, even if it was trained on the text too.
    """

    index: DocumentIndex
    tokenizer: TextTokenizer
    find_runs: RunFinder
    questions: Questions
    allowlist: PhraseMatcher
    reference_cache: TokenScoreCache | None = None
    store: DetectionStore | None = None  # With it, a span does not repeat a leaked or an allowed secret.
    follows_own_prompt: Callable[[TokenSpan], bool] | None = (
        None  # selects the answers with the lower threshold; all if None
    )
    reference_tolerance: float = 0.0  # the fraction by which half precision may understate the reference's bits

    def iter_spans(self) -> Iterator[Span]:
        """Yield the spans that reach a threshold on their own, and then the short answers that do so together.

        An answer can be yielded twice, or lie inside an earlier span.
        """
        record_count = count_distinct_records(self.index)
        rare_count = int(np.clip(RARE_RECORD_FRACTION * record_count, MIN_RARE_RECORDS, MAX_RARE_RECORDS))
        yield from self._iter_informative_spans(rare_count)
        yield from self._iter_short_answers(rare_count)

    def _iter_informative_spans(self, rare_count: int) -> Iterator[Span]:
        """Yield the spans that reach a threshold on their own. Text in at most `rare_count` records is rare."""
        with open_ngram_counter() as counter:
            if not self._count_candidate_ngrams(counter):
                return
            documents = map(self.index.get_document, counter.iter_tracked_documents())
            candidates = (candidate for document in documents for candidate in self._iter_candidates(document))
            batch_tokens = REFERENCE_BATCH_TOKENS if self.reference_cache else 1
            for batch in batch_by_weight(
                candidates, batch_tokens, lambda candidate: len(candidate.run.document_chunks[0].chunk.tokens)
            ):
                if self.reference_cache:
                    chunks = (part.chunk for candidate in batch for part in candidate.run.document_chunks)
                    self.reference_cache.score_chunks(chunks)
                for candidate in batch:
                    yield from self._select_spans(candidate, lambda hashes: counter.is_rare(hashes, rare_count))

    def _iter_short_answers(self, rare_count: int) -> Iterator[Span]:
        """Yield the answers of `ShortAnswerFinder`, except those whose value lies in a passage or a secret."""
        min_value_bits = self.questions.min_span_bits * SHORT_ANSWER_THRESHOLD
        finder = ShortAnswerFinder(
            self.index,
            get_estimator(self.tokenizer),
            self.find_runs,
            self.allowlist,
            self.follows_own_prompt,
            max_record_count=rare_count,
            min_value_bits=min_value_bits,
            min_total_bits=self.questions.min_span_bits * ANSWER_THRESHOLD,
        )
        for document, (token_span, _, value_bits, run) in finder.iter_reproduced_answers():
            assert run
            is_allowed_secret, is_leaked_secret = self._mask_secrets(token_span)
            is_counted = value_bits > 0
            positions = np.arange(token_span.start_token, token_span.end_token)
            for passage in extract_passages(self.index, document, run, self.questions.min_tokens, self.allowlist):
                is_counted &= (positions < passage.token_span.start_token) | (positions >= passage.token_span.end_token)
            # The words around a secret are usually boilerplate, so there the other thresholds decide.
            has_secret = is_leaked_secret.any() or is_allowed_secret.any()
            if not has_secret and value_bits[is_counted].sum() >= min_value_bits:
                yield Span(token_span, int(is_counted.sum()), float(value_bits[is_counted].sum()))

    def _count_candidate_ngrams(self, counter: NgramRecordCounter) -> bool:
        """Count the records that contain each n-gram and answer of a candidate. Return whether there is a candidate."""
        has_candidates = False
        for document in self.index.iter_documents(include_variants=True):
            for candidate in self._iter_candidates(document):
                has_candidates = True
                counter.track_ngrams(document.id, candidate.information.ngram_hashes)
                for answer in candidate.answers:
                    counter.track_ngrams(document.id, answer.text_hash)
        if has_candidates:
            estimator = get_estimator(self.tokenizer)
            for document in self.index.iter_documents(include_variants=True):
                for part in self.index.iter_document_chunks(document.id):
                    counter.add_record(document.record_key, estimator.hash_ngrams(part.chunk.tokens))
                for start, end in self.index.get_layout(document.id).answer_spans.tolist():
                    counter.add_record(document.record_key, self._hash_text(document.id, start, end))
        return has_candidates

    def _iter_candidates(self, document: Document) -> Iterator[_Candidate]:
        """Yield the runs of `document` that could hold a span if all their n-grams were rare."""
        estimator = get_estimator(self.tokenizer)
        layout = self.index.get_layout(document.id)

        # Consecutive runs lie in the same few chunks.
        @lru_cache(maxsize=4)
        def accumulate_max_bits(chunk: Chunk) -> list[float]:
            return [0.0, *estimator.get_max_bits(chunk.tokens[chunk.context_length :]).cumsum(dtype=float).tolist()]

        @lru_cache(maxsize=4)
        def analyze_chunk(chunk: Chunk) -> TokenInformation:
            return TokenInformation(
                *(array[chunk.context_length :] for array in estimator.analyze_tokens(chunk.tokens))
            )

        def sum_max_bits(run: TokenSpan, document_chunk: DocumentChunk) -> float:
            totals = accumulate_max_bits(document_chunk.chunk)
            return (
                totals[min(run.end_token, document_chunk.end_token) - document_chunk.start_token]
                - totals[max(run.start_token - document_chunk.start_token, 0)]
            )

        min_run_bits = self.questions.min_span_bits * (REFERENCE_CANDIDATE_THRESHOLD if self.reference_cache else 1)
        min_answer_bits = 0 if self.reference_cache else self.questions.min_span_bits * ANSWER_THRESHOLD
        for run in self._iter_runs_outside_passages(document):
            max_bits = sum(sum_max_bits(run, part) for part in run.document_chunks)
            answers = self._find_whole_answers(run, layout.answer_spans) if max_bits >= min_answer_bits else []
            min_bits = min_answer_bits if answers else min_run_bits
            if max_bits < min_bits:
                continue
            fields = (
                run.gather_values(lambda part, field=field: analyze_chunk(part.chunk)[field])  # type: ignore[misc]
                for field in range(len(TokenInformation._fields))
            )
            information = TokenInformation(*fields)
            is_content = ~run.gather_values(layout.get_markup_mask)
            is_eligible = is_content & information.is_novel
            if information.bits[is_eligible].sum() >= min_bits:
                is_eligible &= ~mask_allowed_tokens(self.index, run, self.allowlist)
                yield _Candidate(document, run, answers, is_content, is_eligible, information)

    def _iter_runs_outside_passages(self, document: Document) -> Iterator[TokenSpan]:
        """Yield the reproduced runs of `document`, without its shared opening and without the passages."""
        min_tokens = self.questions.min_tokens
        for run in self.find_runs(document, MIN_RUN_TOKENS):
            first = max(run.start_token, document.excluded_token_count)
            for passage in extract_passages(self.index, document, run, min_tokens, self.allowlist):
                if passage.token_span.start_token - first >= MIN_RUN_TOKENS:
                    yield run.get_subspan(first, passage.token_span.start_token)
                first = passage.token_span.end_token
            if run.end_token - first >= MIN_RUN_TOKENS:
                yield run if first == run.start_token else run.get_subspan(first, run.end_token)

    def _find_whole_answers(self, run: TokenSpan, answer_ranges: np.ndarray) -> list[_Answer]:
        """Return the answers that `run` covers. `answer_ranges` holds the character range of each in the document."""
        if not len(answer_ranges):
            return []
        start, end = run.character_span
        # Some tokenizers leave a leading space out of a token's character range.
        is_inside = (answer_ranges[:, 0] >= start - 1) & (answer_ranges[:, 1] <= end + 1)
        answers = []
        for answer_start, answer_end in answer_ranges[is_inside].tolist():
            token_span = self.index.find_token_span(run.document_id, answer_start, answer_end)
            if not (token_span and run.start_token <= token_span.start_token and token_span.end_token <= run.end_token):
                continue
            if self.follows_own_prompt is None or self.follows_own_prompt(token_span):
                tokens = slice(token_span.start_token - run.start_token, token_span.end_token - run.start_token)
                text_hash = self._hash_text(run.document_id, answer_start, answer_end)
                has_number = any(map(str.isdigit, self.index.get_text(run.document_id, answer_start, answer_end)))
                answers.append(_Answer(tokens, text_hash, has_number))
        return answers

    def _hash_text(self, document_id: int, start: int, end: int) -> np.ndarray:
        """Return the hash of a character range of a document, as a uint64 array of length 1."""
        return np.array([hash(self.index.get_text(document_id, start, end))], np.int64).view(np.uint64)

    def _select_spans(self, candidate: _Candidate, is_rare: Callable[[np.ndarray], np.ndarray]) -> Iterator[Span]:
        """Yield a span for each segment of the run of `candidate` whose information reaches its threshold.

        A whole answer that reaches the lower threshold for answers is one segment, and the rest forms the others.
        `is_rare` maps n-gram hashes to a mask of those that few records contain.
        """
        run = candidate.run
        information = candidate.information
        is_allowed_secret, is_leaked_secret = self._mask_secrets(run)
        is_counted = candidate.is_eligible & ~is_allowed_secret
        is_counted &= information.is_distinctive | is_rare(information.ngram_hashes)
        estimated_bits = information.bits * is_counted
        reference_bits = np.zeros(len(run))
        if self.reference_cache:
            surprisal = -self.reference_cache.get_scores(run)["logprob"] / np.log(2)
            reference_bits = np.minimum(surprisal, MAX_TOKEN_BITS) * is_counted

        def reaches_threshold(mask: np.ndarray | slice, threshold: float, reference_threshold: float) -> bool:
            min_bits = self.questions.min_span_bits
            min_reference_bits = min_bits * reference_threshold * (1 - self.reference_tolerance)
            return bool(
                estimated_bits[mask].sum() >= min_bits * threshold or reference_bits[mask].sum() >= min_reference_bits
            )

        segments = []
        gap_start = 0
        for answer, text_hash, has_number in candidate.answers:
            # An answer that many records share is usually a stock phrase or a label. With a number, it may be the
            # address of one person who occurs in all of them.
            is_specific = has_number or is_rare(text_hash)[0]
            if is_specific and reaches_threshold(answer, ANSWER_THRESHOLD, REFERENCE_ANSWER_THRESHOLD):
                segments += [(slice(gap_start, answer.start), False), (answer, True)]
                gap_start = answer.stop
        segments.append((slice(gap_start, len(run)), False))

        for segment, is_answer in segments:
            offsets = np.arange(len(run))[segment]
            if not (is_answer or reaches_threshold(offsets, 1, REFERENCE_THRESHOLD)):
                continue
            is_covered = is_leaked_secret[offsets]
            if is_covered.any() and not reaches_threshold(offsets[~is_covered], UNCOVERED_THRESHOLD, ANSWER_THRESHOLD):
                continue
            content_offsets = offsets[candidate.is_content[offsets]]
            token_span = run.get_subspan(
                run.start_token + int(content_offsets[0]), run.start_token + int(content_offsets[-1]) + 1
            )
            if not (
                self.allowlist
                and self.allowlist.contains_value(
                    self.index.get_text(run.document_id, *token_span.character_span).strip()
                )
            ):
                bits = reference_bits if self.reference_cache else estimated_bits
                yield Span(token_span, int(is_counted[offsets].sum()), float(bits[offsets].sum()))

    def _mask_secrets(self, run: TokenSpan) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the tokens of `run` that overlap an allowed secret, and one for the leaked secrets."""
        is_allowed = np.zeros(len(run), bool)
        is_leaked = np.zeros(len(run), bool)
        token_starts = run.gather_values(lambda part: part.starts)
        token_ends = run.gather_values(lambda part: part.ends)
        for text, start, end, leaked in (
            self.store.iter_secret_matches(run.document_id, *run.character_span) if self.store else ()
        ):
            overlaps = (token_starts < end) & (token_ends > start)
            if leaked:
                is_leaked |= overlaps
            elif self.allowlist.contains_value(text):
                is_allowed |= overlaps
        return is_allowed, is_leaked


def find_spans(
    store: DetectionStore,
    find_runs: RunFinder,
    questions: Questions,
    allowlist: PhraseMatcher,
    reference_cache: TokenScoreCache | None = None,
    follows_own_prompt: Callable[[TokenSpan], bool] | None = None,
) -> Iterator[Span]:
    """Yield the spans in the index of `store`, which must already hold the secrets. `SpanDetector` has the rules."""
    detector = SpanDetector(
        store.index,
        store.index_builder.tokenizer,
        find_runs,
        questions,
        allowlist,
        reference_cache,
        store,
        follows_own_prompt,
    )
    return detector.iter_spans()


def record_spans(
    store: DetectionStore, spans: Iterable[Span], get_verdict: Callable[[TokenSpan, str], LeakVerdict]
) -> None:
    """Add `spans` to `store`, each with the verdict that `get_verdict` returns for its excerpt and text."""
    for token_span, counted_tokens, bits in spans:
        text = store.index.get_text(token_span.document_id, *token_span.character_span)
        store.add_detection(text, SPAN, token_span.location, counted_tokens, get_verdict(token_span, text), bits)
