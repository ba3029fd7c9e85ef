"""Finds the text that a model reproduces with only a few edits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.base import ProgressFactory
from lmextract.data import Examples
from lmextract.storage import parquet, schemas

from ..findings.passages import mask_counted_tokens
from ..findings.writer import get_location_columns
from ..index.chunking import TokenSpan
from ..index.database import DocumentIndex
from ..index.detection_store import PASSAGE, DetectionStore
from ..near_verbatim import MAX_EDIT_FRACTION, find_nearest_suffixes, get_near_verbatim_directory
from ..summary import NearVerbatimCounts
from .detection import LeakCriteria, make_greedy_run_finder

BATCH_SIZE = 1024
MIN_ARGMAX_FRACTION = 0.8  # of a window's tokens, for the window to be tried


def write_near_verbatim(
    path: Path,
    passes_directory: Path,
    store: DetectionStore,
    criteria: LeakCriteria,
    seed: int,
    progress: ProgressFactory,
) -> NearVerbatimCounts:
    """Write the near-verbatim matches to `path`, and return their counts.

    The model generates from the context of each secret that does not leak, and of each window that is nearly a passage.
    """
    counts: NearVerbatimCounts = {"secrets": 0, "stretches": 0}
    secrets = ((secret.kind, store.get_excerpt(secret)) for secret in store.iter_secrets() if not secret.leaked)
    windows = ((PASSAGE, window) for window in _find_near_passages(store.index, criteria))

    def iter_matches() -> Iterator[dict[str, Any]]:
        for batch in batched(chain(secrets, windows), BATCH_SIZE):
            for row in _generate_rows(passes_directory, store.index, batch, criteria, seed, progress):
                if row["edit_distance"] <= MAX_EDIT_FRACTION * len(row["suffix"]):
                    counts["stretches" if row["kind"] == PASSAGE else "secrets"] += 1
                    yield row

    parquet.write_rows(path, iter_matches(), schemas.NEAR)
    return counts


def _find_near_passages(index: DocumentIndex, criteria: LeakCriteria) -> Iterator[TokenSpan]:
    """Yield disjoint windows of `min_tokens` tokens outside the passages in which nearly every token is the argmax."""
    window_size = criteria.questions.min_tokens
    find_runs = make_greedy_run_finder(index, criteria.score_cache)
    for document in index.iter_documents():
        run_ranges = [(run.start_token, run.end_token) for run in find_runs(document, window_size)]
        for part in index.iter_document_chunks(document.id):
            token_span = TokenSpan(document.id, [part], part.start_token, part.end_token)
            is_counted = mask_counted_tokens(index, document, token_span, criteria.allowlist)
            is_match = criteria.score_cache.get_scores(token_span)["may_be_argmax"] & is_counted
            for first, last in run_ranges:
                is_match[max(0, first - part.start_token) : max(0, last - part.start_token)] = False
            matches_before = np.append(0, is_match.cumsum())
            window_matches = matches_before[window_size:] - matches_before[:-window_size]
            previous_end = 0
            for offset in np.flatnonzero(window_matches >= MIN_ARGMAX_FRACTION * window_size).tolist():
                if offset >= previous_end and is_match[offset]:
                    previous_end = offset + window_size
                    yield token_span.get_subspan(part.start_token + offset, part.start_token + previous_end)


def _generate_rows(
    passes_directory: Path,
    index: DocumentIndex,
    targets: Sequence[tuple[str, TokenSpan]],
    criteria: LeakCriteria,
    seed: int,
    progress: ProgressFactory,
) -> Iterator[dict[str, Any]]:
    """Generate from the context of each (kind, excerpt) in `targets`, and yield its row with the nearest suffix."""
    engine = criteria.score_cache.engine
    draw_count = criteria.questions.near_draws
    assert draw_count
    max_positions = int(min(engine.checkpoint.max_length, 10**9))
    token_spans = []
    for _, token_span in targets:
        # If a secret leaves no room for its context, only its start is tried.
        max_length = max_positions - min(len(token_span.prompt_ids), max_positions // 2)
        token_spans.append(
            token_span.get_subspan(
                token_span.start_token, min(token_span.end_token, token_span.start_token + max_length)
            )
        )
    suffixes = [token_span.token_ids for token_span in token_spans]
    prefixes = [token_span.prompt_ids[len(token_span) - max_positions :] for token_span in token_spans]

    examples = Examples.from_sequences("", prefixes, suffixes)
    shard_directory = get_near_verbatim_directory(passes_directory, examples, draw_count, seed)
    sampling = replace(criteria.questions.build_sampling_strategy(), candidates=draw_count)
    is_reproduced = np.zeros(len(targets), bool)
    nearest = find_nearest_suffixes(shard_directory, engine, examples, is_reproduced, sampling, seed, progress)
    for (kind, _), token_span, prefix, row in zip(targets, token_spans, prefixes, nearest.to_pylist(), strict=True):
        text = index.get_text(token_span.document_id, *token_span.character_span)
        columns = {"text": text, "kind": kind, "prefix": prefix, "suffix": token_span.token_ids}
        yield columns | get_location_columns(index, token_span.document_id) | row
