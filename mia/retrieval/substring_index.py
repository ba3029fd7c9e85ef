"""An index of short token sequences, which finds all substrings that a long sequence shares with them."""

from collections.abc import Iterator, Sequence

import numpy as np

from lmextract.data import DOCUMENT_SEPARATOR


class SubstringIndex:
    """A suffix array over the token id sequences `texts`."""

    def __init__(self, texts: Sequence[np.ndarray]) -> None:
        from .suffix_array import sort_positions

        lengths = np.array([len(text) + 1 for text in texts])  # Each text is followed by END.
        self._tokens = np.concatenate(
            [[DOCUMENT_SEPARATOR], *(np.append(text, DOCUMENT_SEPARATOR) for text in texts)], dtype=np.int32
        )
        self._text_starts = 1 + lengths.cumsum() - lengths
        positions = sort_positions(self._tokens, 2 ** int(lengths.max()).bit_length())
        self._positions = positions[positions > 0]

    def find_maximal_matches(self, query: np.ndarray, min_end: int, min_length: int) -> list[list[int]]:
        """Return the [start, end] of each maximal substring of `query` that occurs in an indexed text.

        Substrings that are shorter than `min_length`, or end before `min_end`, are omitted.
        """
        from .suffix_array import find_maximal_matches

        return find_maximal_matches(self._tokens, self._positions, query.astype(np.int32), min_end, min_length).tolist()

    def find_occurrences(self, query: np.ndarray) -> Iterator[tuple[int, int]]:
        """Return the text index and the start offset of each occurrence of the token sequence `query`."""
        from .suffix_array import find_occurrence_ends

        starts = find_occurrence_ends(self._tokens, self._positions, query.astype(np.int32)) - len(query)
        text_indices = self._text_starts.searchsorted(starts, "right") - 1
        return zip(text_indices.tolist(), (starts - self._text_starts[text_indices]).tolist(), strict=True)
