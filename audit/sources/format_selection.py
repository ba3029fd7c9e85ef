"""Selects the prompt format that a source was trained in, by scoring a sample of it in each likely format."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lmextract.data import ReadStats, Record, RenderedText, Text

from ..config import Questions
from ..findings.passages import count_passage_tokens, find_passages
from ..findings.phrase_matcher import PhraseMatcher
from ..findings.spans import SpanDetector
from ..index.builder import TRIAL_SEGMENT_CHARACTERS, FormGroup, IndexBuilder, open_rendering_index
from ..index.chunking import TokenSpan
from ..index.database import DocumentIndex
from ..index.score_cache import TokenScoreCache
from .detection import make_greedy_run_finder
from .search_plan import plan_search

log = logging.getLogger(__name__)

# The sample takes this fraction of a source's characters, within the two limits.
SAMPLE_FRACTION = 1 / 40
MIN_SAMPLE_CHARACTERS = 4000
MAX_SAMPLE_CHARACTERS = 100_000
# Another format must beat the default one by this factor in reproduced tokens, or by this margin in log-probability.
TOKEN_COUNT_FACTOR = 1.2
LOGPROB_MARGIN = 0.05


class FormatScore(NamedTuple):
    """The evidence that a model was trained in a format. Stronger evidence compares greater."""

    reproduced_tokens: float  # in passages and spans
    mean_logprob: float  # of the answers, or of all of a plain text; it decides if nothing is reproduced


def select_formats(
    index_builder: IndexBuilder, score_cache: TokenScoreCache, questions: Questions
) -> dict[FormGroup, str]:
    """Return the best format for each group of records in `index_builder` whose likely formats give different text."""
    selected = {}
    for group in index_builder.trial_samples:
        sample = list(_sample_records(index_builder, group))
        if not sample:
            continue
        log.info("Trying the forms %s on a sample of %s.", ", ".join(group.forms), group.source)
        default, *others = (
            _score_format(index_builder, score_cache, [renderings[form] for renderings in sample], questions)
            for form in group.forms
        )
        favored = FormatScore(default.reproduced_tokens * TOKEN_COUNT_FACTOR, default.mean_logprob + LOGPROB_MARGIN)
        scores = [favored, *others]
        selected[group] = group.forms[scores.index(max(scores))]
    return selected


def _sample_records(index_builder: IndexBuilder, group: FormGroup) -> Iterator[dict[str, list[RenderedText]]]:
    """Yield the renderings, by format, of random records of `group` whose text depends on the format."""
    remaining_characters = np.clip(
        SAMPLE_FRACTION * index_builder.group_sizes[group], MIN_SAMPLE_CHARACTERS, MAX_SAMPLE_CHARACTERS
    )
    has_yielded = False
    for record, _ in index_builder.trial_samples[group].get_shuffled_items():
        renderings = _render_in_each_format(index_builder, record, group)
        default_blocks, *other_blocks = (
            [block for rendering in form_renderings for block in rendering.text.iter_blocks()]
            for form_renderings in renderings.values()
        )
        if any(blocks and blocks != default_blocks for blocks in other_blocks):
            yield renderings
            has_yielded = True
        # Every record uses up the budget: if few records differ between the formats, the format matters little.
        remaining_characters -= sum(map(len, default_blocks))
        if remaining_characters <= 0 and has_yielded:
            return


def _render_in_each_format(
    index_builder: IndexBuilder, record: Record, group: FormGroup
) -> dict[str, list[RenderedText]]:
    """Return the renderings of `record` by format. A plain text is truncated, since it may be one very long line."""
    if isinstance(record.content, Text):
        record = record._replace(
            content=replace(record.content, body=str(record.content.body)[: 4 * TRIAL_SEGMENT_CHARACTERS])
        )
    return {form: list(index_builder.formatter.render_record(record, form, ReadStats())) for form in group.forms}


def _score_format(
    index_builder: IndexBuilder, score_cache: TokenScoreCache, records: list[list[RenderedText]], questions: Questions
) -> FormatScore:
    """Score the sampled `records`, each given as its renderings in one format."""
    with open_rendering_index(records, index_builder.tokenizer) as index:
        plan_search(index, index_builder.tokenizer, score_cache, questions)
        score_cache.score_chunks(index.iter_chunks())

        # The argmax itself, and not its upper bound, gives the choice that float32 is most likely to make.
        find_runs = make_greedy_run_finder(index, score_cache, use_upper_bound=False)
        token_count = count_passage_tokens(find_passages(index, find_runs, questions.min_tokens, PhraseMatcher()))
        spans = SpanDetector(index, index_builder.tokenizer, find_runs, questions, PhraseMatcher()).iter_spans()
        token_count += sum(span.counted_tokens for span in spans)
        answers = () if score_cache.is_partial else _iter_answers(index)
        logprobs = [score_cache.get_scores(answer)["logprob"] for answer in answers]
        return FormatScore(token_count, float(np.concatenate(logprobs).mean()) if logprobs else -np.inf)


def _iter_answers(index: DocumentIndex) -> Iterator[TokenSpan]:
    """Yield the answers of each document in `index`, or its content if it has no answers."""
    for document in index.iter_documents():
        layout = index.get_layout(document.id)
        for start, end in (layout.answer_spans if len(layout.answer_spans) else layout.content_spans).tolist():
            token_span = index.find_token_span(document.id, start, end)
            if token_span:
                yield token_span
