"""Finds every record that contains a finding, whether or not the model reproduces it there."""

from collections.abc import Sequence
from typing import Any

from lmextract.base import batch_by_weight
from lmextract.data import iter_windows

from ..index.detection_store import DetectionStore

SEARCH_BATCH_CHARACTERS = 2**20  # of the findings in one search, and of the text in one window


def find_occurrences(store: DetectionStore) -> None:
    """Search all documents for the text of each leaked detection in `store`, and add the occurrences to it.

    A span that occurs only inside other findings is then removed.
    """
    store.add_known_occurrences()
    findings = (detection for detection in store.iter_leaked_detections() if detection.text)
    for batch in batch_by_weight(findings, SEARCH_BATCH_CHARACTERS, lambda detection: len(detection.text)):
        automaton = build_search_automaton([detection.text for detection in batch])
        max_length = max(len(detection.text) for detection in batch)
        window_size = max(SEARCH_BATCH_CHARACTERS, max_length)
        for document in store.index.iter_documents(include_variants=True):
            windows = iter_windows(store.index.iter_text_blocks(document.id), window_size, 0, max_length)
            for offset, text, window_start, window_end in windows:
                for batch_index, start, end in automaton.find_matches_as_indexes(text, overlapping=True):
                    if window_start <= start < window_end and offset + end > document.context_length:
                        store.add_occurrence(batch[batch_index].id, document.id, offset + start, offset + end)
    store.remove_covered_spans()


def build_search_automaton(texts: Sequence[str]) -> Any:
    """Build an Aho-Corasick automaton that finds all `texts` in one pass."""
    from ahocorasick_rs import AhoCorasick, Implementation

    return AhoCorasick(texts, implementation=Implementation.ContiguousNFA)
