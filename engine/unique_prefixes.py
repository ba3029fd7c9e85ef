"""Deduplicates and sorts the prefixes of a job."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import numpy as np

from lmextract.base import compute_ranks_in_groups, split_range

from .outputs import AlternativeTokens, Candidates

TokenSequences = Sequence[Sequence[int]] | Sequence[np.ndarray] | np.ndarray

SORT_RUN_SIZE = 4096  # Prefixes are sorted in runs and merged, since all their keys would take too much memory.


def get_sort_key(prefix: Sequence[int] | np.ndarray) -> bytes:
    """Return a key for `prefix` that sorts token sequences lexicographically."""
    return np.asarray(prefix).astype(">u4").tobytes()


@dataclass(frozen=True, eq=False)
class UniquePrefixes:
    """The unique prefixes in lexicographic order, each with the ids of its examples.

    A *prefix index* is a position in that order. No Python object is held for each example.
    """

    prefix_by_example_id: TokenSequences | dict[int, np.ndarray]
    example_ids: np.ndarray  # Grouped by prefix.
    offsets: np.ndarray  # [prefixes + 1] where each prefix's group starts in `example_ids`

    @classmethod
    def from_prefixes(cls, prefixes: TokenSequences, skip: Iterable[int] = ()) -> Self:
        """Group `prefixes`, whose indices are the example ids, without the examples in `skip`."""

        def get_key(example_id: int) -> bytes:
            return get_sort_key(prefixes[example_id])

        example_ids = np.setdiff1d(np.arange(len(prefixes)), np.fromiter(skip, int), assume_unique=True)
        runs = [np.array(sorted(example_ids[run], key=get_key)) for run in split_range(len(example_ids), SORT_RUN_SIZE)]
        example_ids = np.fromiter(heapq.merge(*runs, key=get_key), np.int64)
        counts = np.fromiter((sum(1 for _ in group) for _, group in groupby(example_ids, get_key)), int)
        return cls(prefixes, example_ids, np.append(0, counts.cumsum()))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, indices: slice) -> Self:
        """Return a slice of the prefixes. It refers to no other prefix, so it is small enough to send to a worker."""
        offsets = self.offsets[indices.start : indices.stop + 1]
        prefixes = {
            int(example_id): np.asarray(self.prefix_by_example_id[example_id])
            for example_id in self.example_ids[offsets[:-1]]
        }
        return type(self)(prefixes, self.example_ids[offsets[0] : offsets[-1]], offsets - offsets[0])

    @property
    def prefixes(self) -> list[np.ndarray]:
        """The tokens of each unique prefix."""
        return [np.asarray(self.prefix_by_example_id[index]) for index in self.example_ids[self.offsets[:-1]]]

    def get_example_ids(self, prefix_indices: np.ndarray) -> np.ndarray:
        """Return the ids of all the examples whose prefixes are at `prefix_indices`."""
        return self._expand_indices(prefix_indices)[1]

    def expand_to_examples[Table: (Candidates, AlternativeTokens)](self, table: Table) -> Table:
        """Copy each row of `table`, whose `example_id` is a prefix index, to every example with that prefix.

        The result is sorted by example id.
        """
        source_rows, example_ids = self._expand_indices(table.example_id)
        order = np.argsort(example_ids, kind="stable")
        return replace(table[source_rows[order]], example_id=example_ids[order])

    def _expand_indices(self, prefix_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for every example of each of `prefix_indices`, its position in that array and its example id."""
        counts = self.offsets[prefix_indices + 1] - self.offsets[prefix_indices]
        positions = np.repeat(np.arange(len(prefix_indices)), counts)
        return positions, self.example_ids[self.offsets[prefix_indices[positions]] + compute_ranks_in_groups(positions)]
