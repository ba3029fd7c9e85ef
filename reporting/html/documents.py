"""Report entries that show a whole document, or excerpts of a long one, with its findings marked."""

from typing import Any

import numpy as np

from lmextract.audit import Audit, format_location
from lmextract.base import ceil_div, mark_run_starts

from ..text_summary import format_count
from .view_model import ReportEntry, TextRow

STRIP_CELL_COUNT = 500
MIN_STRIP_LENGTH = 1000  # In characters. A shorter document that is shown whole needs no position strip.


def build_document_entries(audit: Audit, finding_entries: list[ReportEntry]) -> list[ReportEntry]:
    """Return an entry for each stored document of `audit`, and link each of `finding_entries` to its first document."""
    entries = []
    for document_number, document in enumerate(audit.table("documents").to_pylist(), 1):
        key = f"d{document_number}"
        marks = np.array([[mark["start"], mark["end"], mark["finding"]] for mark in document["marks"]])
        finding_numbers = set(marks[:, 2].tolist())
        for number in finding_numbers:
            if number <= len(finding_entries) and not finding_entries[number - 1].document_key:
                finding_entries[number - 1].document_key = key

        length = document["characters"]
        notes = [format_count(len(finding_numbers), "finding"), format_count(length, "character")]
        if document["copies"] > 1:
            notes.append(f"occurs {document['copies']:,} times")
        is_short = len(document["excerpts"][0]["text"]) == length <= MIN_STRIP_LENGTH
        entry = ReportEntry(
            key,
            "document",
            notes=notes,
            locations=[format_location(document)],
            rows=[_build_excerpt_row(excerpt, marks, length, document["offset"]) for excerpt in document["excerpts"]],
            marked_ranges=() if is_short else _compute_marked_ranges(marks, length),
        )
        entries.append(entry)
    return entries


def _build_excerpt_row(excerpt: dict[str, Any], marks: np.ndarray, document_length: int, file_offset: int) -> TextRow:
    """Split the text of `excerpt` at the bounds of `marks`, whose rows are [start, end, finding number].

    Where findings overlap, the one with the lower number is shown. `file_offset` is the document's start in its file.
    """
    start = excerpt["start"]
    text = excerpt["text"]
    end = start + len(text)
    overlapping_marks = marks[(marks[:, 0] < end) & (marks[:, 1] > start)]
    number_by_character = np.zeros(len(text), int)
    for mark_start, mark_end, number in overlapping_marks[np.argsort(-overlapping_marks[:, 2])].tolist():
        number_by_character[max(0, mark_start - start) : mark_end - start] = number

    bounds = np.flatnonzero(mark_run_starts(number_by_character)).tolist()
    pieces = [text[piece_start:piece_end] for piece_start, piece_end in zip(bounds, [*bounds[1:], None], strict=True)]
    return TextRow(
        label=f"at {file_offset + start:,}" if len(text) < document_length else "text",
        pieces=["…" if start else "", *pieces, "…" if end < document_length else ""],
        finding_numbers=[0, *number_by_character[bounds].tolist()],
    )


def _compute_marked_ranges(marks: np.ndarray, document_length: int) -> list[list[float]]:
    """Return the merged [start, end] ranges of `marks` as fractions of `document_length`, rounded outward to cells."""
    is_marked = np.zeros(STRIP_CELL_COUNT + 1, bool)
    for start, end, _ in marks.tolist():
        first_cell = start * STRIP_CELL_COUNT // document_length
        is_marked[first_cell : ceil_div(end * STRIP_CELL_COUNT, document_length)] = True
    return (np.flatnonzero(np.diff(is_marked, prepend=False)).reshape(-1, 2) / STRIP_CELL_COUNT).tolist()
