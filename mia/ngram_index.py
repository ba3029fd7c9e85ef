"""Membership tests for the n-grams of token sequences, by binary search over their sorted 64-bit hashes."""

from collections.abc import Iterable

import numpy as np

from lmextract.base import hash_ngrams

MAX_HASH = np.uint64(2**64 - 1)  # A sentinel, which keeps every search result in bounds.
MULTIPLE_GROUPS = -1


class NgramIndex:
    """A set of n-grams of `size` tokens, given as `sorted_hashes` that end in `MAX_HASH`."""

    def __init__(self, sorted_hashes: np.ndarray, size: int) -> None:
        self._hashes = sorted_hashes
        self._size = size

    @staticmethod
    def from_tokens(tokens: np.ndarray, size: int) -> "NgramIndex":
        """Index all n-grams of `size` tokens in the sequence `tokens`."""
        return NgramIndex(np.append(np.sort(hash_ngrams(tokens, size)), MAX_HASH), size)

    def find_ngrams(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each n-gram along the last axis of `tokens`, whether it is indexed, and at which position."""
        hashes = hash_ngrams(tokens, self._size)
        indices = self._hashes.searchsorted(hashes)
        return self._hashes[indices] == hashes, indices


class GroupedNgramIndex(NgramIndex):
    """An n-gram index of `(group, tokens)` pairs, which records the group that each n-gram occurs in."""

    def __init__(self, grouped_sequences: Iterable[tuple[int, np.ndarray]], size: int) -> None:
        owners = {int(MAX_HASH): MULTIPLE_GROUPS}
        for group, tokens in grouped_sequences:
            for ngram in hash_ngrams(tokens, size).tolist():
                owners[ngram] = group if owners.get(ngram, group) == group else MULTIPLE_GROUPS
        hashes = sorted(owners)
        super().__init__(np.array(hashes, np.uint64), size)
        self._groups = np.array([owners[ngram] for ngram in hashes])

    def find_in_other_groups(self, tokens: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return a mask of the n-grams in each row of `tokens` that occur in a group other than `groups[row]`."""
        is_found, indices = self.find_ngrams(tokens)
        return is_found & (self._groups[indices] != groups[:, None])
