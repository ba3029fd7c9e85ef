"""Writes the findings, and the text around them for the report. `docs/formats.md` describes the columns."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.storage import parquet, schemas

from ..index.database import DocumentIndex
from ..index.detection_store import Detection, DetectionStore
from ..metrics import LEAK_PROBABILITY, compute_hit_probability
from .occurrences import find_occurrences

MIN_REPRODUCED_FRACTION = 0.9  # of a passage or a span, for the reference or the controls to reproduce it too
MAX_DOCUMENTS = 1000
MAX_MARKS = 20_000
MAX_WHOLE_DOCUMENT_CHARACTERS = 3000
MARK_MARGIN_CHARACTERS = 150  # kept on each side of a mark in a longer document


def write_findings(
    directory: Path,
    store: DetectionStore,
    draw_count: int,
    get_columns: Callable[[Detection], dict[str, Any]],
    schema: Any,
) -> None:
    """Locate and rank the leaked detections of `store`, and write `findings.parquet` and `documents.parquet`.

    `get_columns` returns the columns of `schema` that are specific to an audit or to a probe.
    """
    find_occurrences(store)
    store.rank_findings()
    rows = (
        get_detection_columns(detection, draw_count)
        | {
            "records": store.get_locations(detection.id),
            "counted_tokens": detection.counted_tokens,
            "bits": detection.bits,
            "form": store.index.get_document(detection.document_id).form,
            "rounding": not detection.certain,
            "reference_gives": by_reference,
            "control_gives": by_control,
        }
        | get_columns(detection)
        for detection, by_reference, by_control in store.iter_findings()
    )
    parquet.write_rows(directory / "findings.parquet", rows, schema)
    parquet.write_rows(directory / "documents.parquet", _iter_document_rows(store), schemas.DOCUMENTS)


def get_detection_columns(detection: Detection, draw_count: int) -> dict[str, Any]:
    """Return the columns that `findings.parquet` and `secrets.parquet` share."""
    return {
        "text": detection.text,
        "tokens": detection.end_token - detection.start_token,
        "kind": detection.kind,
        "greedy": bool(detection.greedy),
        "chance": float(compute_hit_probability(draw_count, detection.probability_per_draw)),
        "chance_a_draw": detection.probability_per_draw,
        "logprob": detection.logprob,
    }


def get_location_columns(index: DocumentIndex, document_id: int) -> dict[str, Any]:
    """Return the `source`, `record`, `id` and `offset` of the first record that has the document `document_id`."""
    location = index.get_location(document_id)
    return {
        "source": location.source,
        "record": location.record_number,
        "id": location.record_id,
        "offset": location.offset,
    }


def is_reproduced_by_reference(scores: np.ndarray, token_ids: np.ndarray, is_secret: bool, draw_count: int) -> bool:
    """Return whether the reference, with these `TOKEN_SCORES` for `token_ids`, reproduces a finding too.

    The upper bounds are ignored, since rounding must not make a finding look less severe.
    """
    is_argmax = scores["likeliest"] == token_ids
    if not is_secret:
        return bool(is_argmax.mean() >= MIN_REPRODUCED_FRACTION)
    probability = scores["drawn"].prod(axis=0, dtype=float).max()
    return bool(is_argmax.all() or compute_hit_probability(draw_count, probability) >= LEAK_PROBABILITY)


def _iter_document_rows(store: DetectionStore) -> Iterator[dict[str, Any]]:
    """Yield the documents with the most severe findings, each with its marks and the text around them."""
    index = store.index
    remaining_marks = MAX_MARKS
    for document_id in store.get_documents_by_severity(MAX_DOCUMENTS):
        marks = store.get_marks(document_id, remaining_marks)
        if not marks:
            return
        remaining_marks -= len(marks)
        length = index.get_text_length(document_id)
        ranges = [[0, length]] if length <= MAX_WHOLE_DOCUMENT_CHARACTERS else []
        for start, end, _ in marks:
            if not ranges or start - MARK_MARGIN_CHARACTERS > ranges[-1][1]:
                ranges.append([max(0, start - MARK_MARGIN_CHARACTERS), end])
            ranges[-1][1] = min(length, max(ranges[-1][1], end + MARK_MARGIN_CHARACTERS))
        document = index.get_document(document_id)
        yield get_location_columns(index, document_id) | {
            "copies": document.copies or document.variant_copies,
            "characters": length,
            "excerpts": [{"start": start, "text": index.get_text(document_id, start, end)} for start, end in ranges],
            "marks": [{"start": start, "end": end, "finding": number} for start, end, number in marks],
        }
