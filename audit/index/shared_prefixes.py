"""Prefixes that many records share.

A shared system prompt or template text reveals nothing about any record, so it is excluded from findings. Shared record
content still counts, and its end is stored so that it can be reported once.
"""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lmextract.base import count_common_prefix

from .chunking import TokenSpan
from .database import DocumentIndex

MIN_PREFIX_TOKENS = 8
# A prefix is shared if this fraction of the distinct records has it, within the two bounds. Copies of a record are
# counted once, since they make it no less private.
RECORD_FRACTION = 0.1
MIN_RECORD_THRESHOLD = 5
MAX_RECORD_THRESHOLD = 100


class SharedPrefix(NamedTuple):
    """The tokens of a shared system prompt or template text. One that extends another starts where that one ends."""

    document_id: int  # The id of one document that has it.
    start_token: int
    end_token: int
    record_count: int  # The number of distinct records that have it.

    def get_token_span(self, index: DocumentIndex) -> TokenSpan:
        """Return the scored tokens of this prefix in one of the documents of `index`."""
        part = next(index.iter_document_chunks(self.document_id))
        return TokenSpan(self.document_id, [part], max(self.start_token, part.start_token), self.end_token)


def mark_shared_prefixes(index: DocumentIndex) -> list[SharedPrefix]:
    """Find the prefixes that many records of `index` share, and store them in their documents.

    Return those that are excluded from findings, which are the shared system prompts and template text.
    """
    document_ids = array("q")
    record_keys = array("q")
    preamble_lengths = array("q")
    common_lengths = array("h")
    previous_ids = np.zeros(0, int)
    for chunk in index.iter_leading_chunks():
        document_ids.append(chunk.document_id)
        record_keys.append(chunk.record_key)
        preamble_lengths.append(chunk.preamble_token_count)
        common_lengths.append(count_common_prefix(previous_ids, chunk.token_ids))
        previous_ids = chunk.token_ids

    scaled_threshold = RECORD_FRACTION * len(np.unique(record_keys))
    min_record_count = int(np.clip(scaled_threshold, MIN_RECORD_THRESHOLD, MAX_RECORD_THRESHOLD))
    excluded_prefixes = []
    for group, start, end in _iter_prefix_groups(np.asarray(common_lengths), min_record_count):
        record_count = len(np.unique(record_keys[group]))
        if record_count < min_record_count:
            continue
        excluded_end = min(end, *preamble_lengths[group])
        if excluded_end - start >= MIN_PREFIX_TOKENS:
            excluded_prefixes.append(SharedPrefix(document_ids[group.start], start, excluded_end, record_count))
            index.exclude_leading_tokens(document_ids[group], excluded_end)
        if excluded_end < end:
            index.add_shared_prefix_end(document_ids[group], end)
    return excluded_prefixes


def _iter_prefix_groups(common_lengths: np.ndarray, min_group_size: int) -> Iterator[tuple[slice, int, int]]:
    """Yield each run of at least `min_group_size` sorted sequences with a common prefix, and that prefix's range.

    `common_lengths` holds the number of leading tokens that each sequence shares with the previous one. A group is
    yielded before the groups nested in it, and their token ranges start where its range ends.
    """
    pending = [(slice(0, len(common_lengths)), 0)]
    while pending:
        parent, parent_length = pending.pop()
        is_boundary = common_lengths[parent][1:] < parent_length + MIN_PREFIX_TOKENS
        boundaries = np.concatenate([[parent.start], parent.start + 1 + np.flatnonzero(is_boundary), [parent.stop]])
        for index in np.flatnonzero(np.diff(boundaries) >= min_group_size):
            group = slice(int(boundaries[index]), int(boundaries[index + 1]))
            prefix_length = int(common_lengths[group][1:].min())
            pending.append((group, prefix_length))
            yield group, parent_length, prefix_length
