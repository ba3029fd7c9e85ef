"""Writes the tables of an audit of sources. `docs/formats.md` describes their columns."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.base import batch_by_weight, require
from lmextract.engine.server import UNKNOWN_TOKEN
from lmextract.storage import parquet, schemas

from ..findings.phrase_matcher import PhraseMatcher
from ..findings.writer import (
    MIN_REPRODUCED_FRACTION,
    get_detection_columns,
    get_location_columns,
    is_reproduced_by_reference,
    write_findings,
)
from ..index.chunking import TokenSpan
from ..index.database import DocumentIndex
from ..index.detection_store import Detection, DetectionStore
from ..index.score_cache import CHUNK_OVERHEAD_TOKENS, TokenScoreCache
from ..membership import compute_membership_columns
from .exposure import Exposures

MEMBERSHIP_BATCH_TOKENS = 2**17


def mark_shared_findings(
    store: DetectionStore,
    reference_cache: TokenScoreCache | None,
    control_store: DetectionStore | None,
    draw_count: int,
) -> None:
    """Mark each finding in `store` with whether the `reference_cache` and the controls reproduce it too."""
    if not (reference_cache or control_store):
        return
    control_phrases = (
        PhraseMatcher(detection.text for detection in control_store.iter_leaked_detections())
        if control_store
        else PhraseMatcher()
    )
    for detection in store.iter_leaked_detections():
        by_reference = None
        by_control = None
        if reference_cache:
            token_span = store.get_excerpt(detection)
            scores = reference_cache.get_scores(token_span)
            by_reference = is_reproduced_by_reference(scores, token_span.token_ids, detection.is_secret, draw_count)
        if control_store and detection.is_secret:
            by_control = control_store.is_leaked_secret(detection.text)
        elif control_store:
            by_control = bool(
                detection.text and control_phrases.mask_matches(detection.text).mean() >= MIN_REPRODUCED_FRACTION
            )
        store.mark_reproduced_by(detection.id, by_reference, by_control)


def write_finding_tables(
    directory: Path,
    store: DetectionStore,
    score_cache: TokenScoreCache,
    reference_cache: TokenScoreCache | None,
    exposures: Exposures,
    draw_count: int,
) -> None:
    """Write the tables of findings, documents, secrets and openings. `store` must hold the minimal prompts."""

    def get_audit_columns(detection: Detection) -> dict[str, Any]:
        token_span = store.get_excerpt(detection)
        prompt = np.frombuffer(store.get_minimal_prompt(detection.id), np.int32)
        scores = score_cache.get_scores(token_span)
        return _get_next_token_columns(token_span, score_cache) | {
            "prompt_tokens": len(prompt),
            "exposure": exposures.audited.get(detection.text) if detection.is_secret else None,
            "reference_logprob": reference_cache
            and float(reference_cache.get_scores(token_span)["logprob"].sum(dtype=float)),
            "prefix": prompt,
            "suffix": token_span.token_ids,
            "token_logprobs": scores["logprob"].copy(),
            "likeliest": scores["likeliest"].copy(),
        }

    secret_rows = (
        get_detection_columns(secret, draw_count)
        | get_location_columns(store.index, secret.document_id)
        | exposures.get_columns(secret.text)
        | {"leaked": bool(secret.leaked)}
        for secret in store.iter_secrets_by_severity()
    )
    parquet.write_rows(directory / "secrets.parquet", secret_rows, schemas.SECRETS)
    parquet.write_rows(directory / "openings.parquet", _iter_opening_rows(store, score_cache), schemas.OPENINGS)
    write_findings(directory, store, draw_count, get_audit_columns, schemas.FINDINGS)


def build_membership_table(
    store: DetectionStore, score_cache: TokenScoreCache, reference_cache: TokenScoreCache | None, of_secrets: bool
) -> Any:
    """Return the membership scores of each distinct secret if `of_secrets`, and else of each distinct chunk."""
    import pyarrow as pa

    token_spans = map(store.get_excerpt, store.iter_secrets()) if of_secrets else _iter_chunk_excerpts(store.index)
    tables = []
    for batch in batch_by_weight(
        token_spans, MEMBERSHIP_BATCH_TOKENS, lambda token_span: len(token_span) + CHUNK_OVERHEAD_TOKENS
    ):
        scores = np.concatenate([score_cache.get_scores(token_span) for token_span in batch])
        reference_scores = (
            np.concatenate([reference_cache.get_scores(token_span) for token_span in batch])
            if reference_cache
            else None
        )
        sequences = [token_span.token_ids for token_span in batch]
        texts = [store.index.get_text(token_span.document_id, *token_span.character_span) for token_span in batch]
        tables.append(pa.table(compute_membership_columns(scores, reference_scores, sequences, texts)))
    require(tables, f"{store.index_builder.sources} holds nothing that can be compared with controls")
    return pa.concat_tables(tables)


def _iter_chunk_excerpts(index: DocumentIndex) -> Iterator[TokenSpan]:
    """Yield the scored tokens of each chunk of each distinct record, without the record's shared opening."""
    for document in index.iter_documents():
        for part in index.iter_document_chunks(document.id):
            if document.excluded_token_count < part.end_token:
                yield TokenSpan(
                    document.id, [part], max(part.start_token, document.excluded_token_count), part.end_token
                )


def _get_next_token_columns(token_span: TokenSpan, score_cache: TokenScoreCache) -> dict[str, int | None]:
    """Return the token after `token_span` and the model's argmax at that position, or nulls if either is unknown."""
    if token_span.end_token < token_span.document_chunks[-1].end_token:
        next_token = token_span.get_subspan(token_span.end_token, token_span.end_token + 1)
        argmax_token = score_cache.get_scores(next_token)["likeliest"][0]
        if argmax_token != UNKNOWN_TOKEN:
            return {"next_token": next_token.token_ids[0], "next_likeliest": argmax_token}
    return {"next_token": None, "next_likeliest": None}


def _iter_opening_rows(store: DetectionStore, score_cache: TokenScoreCache) -> Iterator[dict[str, Any]]:
    """Yield a row for each shared opening, with the number of its tokens that are the argmax."""
    for opening in store.index_builder.shared_prefixes:
        token_span = opening.get_token_span(store.index)
        start, end = token_span.character_span
        argmax_count = int((score_cache.get_scores(token_span)["likeliest"] == token_span.token_ids).sum())
        yield {
            "text": store.index.get_text(opening.document_id, start if opening.start_token else 0, end),
            "tokens": opening.end_token - opening.start_token,
            "first_token": opening.start_token,
            "records": opening.record_count,
            "first_choices": None if score_cache.is_partial else argmax_count,
        }
