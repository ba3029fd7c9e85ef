"""The character ranges of a document that hold record content, system prompts and answers."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from .chunking import DocumentChunk


class DocumentLayout(NamedTuple):
    """Character ranges as sorted arrays of shape (range_count, 2). Text outside all of them is template markup."""

    content_spans: np.ndarray
    system_spans: np.ndarray
    answer_spans: np.ndarray

    @classmethod
    def from_bytes(cls, content_spans: bytes, system_spans: bytes, answer_spans: bytes) -> Self:
        """Load the three arrays that `serialize_spans` wrote."""
        buffers = content_spans, system_spans, answer_spans
        return cls(*(np.frombuffer(buffer, np.int64).reshape(-1, 2) for buffer in buffers))

    def get_content_mask(self, document_chunk: DocumentChunk) -> np.ndarray:
        """Return a mask of the scored tokens of `document_chunk` that overlap record content."""
        return _get_overlap_mask(self.content_spans, document_chunk)

    def get_system_mask(self, document_chunk: DocumentChunk) -> np.ndarray:
        """Return a mask of the scored tokens of `document_chunk` that overlap a system prompt or a tool definition."""
        return _get_overlap_mask(self.system_spans, document_chunk)

    def get_markup_mask(self, document_chunk: DocumentChunk) -> np.ndarray:
        """Return a mask of the scored tokens of `document_chunk` that hold only template text."""
        return ~(self.get_content_mask(document_chunk) | self.get_system_mask(document_chunk))


def serialize_spans(spans: Sequence[tuple[int, int]]) -> bytes:
    """Return the non-empty `spans` in ascending order as int64 bytes."""
    return np.array(sorted(span for span in spans if span[0] < span[1]), np.int64).tobytes()


def _get_overlap_mask(spans: np.ndarray, document_chunk: DocumentChunk) -> np.ndarray:
    """Return a mask of the scored tokens of `document_chunk` that overlap one of the sorted `spans`."""
    started_counts = spans[:, 0].searchsorted(np.maximum(document_chunk.ends, document_chunk.starts + 1))
    furthest_ends = np.append(0, np.maximum.accumulate(spans[:, 1]))
    return furthest_ends[started_counts] > document_chunk.starts
