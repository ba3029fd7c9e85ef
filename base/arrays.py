"""NumPy helpers for columnar tables, groups, batches and n-gram hashes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio.


@dataclass(frozen=True, eq=False)
class Columns:
    """Base class for a table whose fields are arrays with a shared first axis."""

    def __len__(self) -> int:
        """Return the number of rows."""
        return len(next(iter(vars(self).values())))

    def __getitem__(self, index: np.ndarray | slice | tuple[slice | int, ...]) -> Self:
        """Return the table with the NumPy `index` applied to each column."""
        return type(self)(**{name: column[index] for name, column in vars(self).items()})

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """Concatenate the rows of `tables`, of which there must be at least one."""
        return cls(**{name: np.concatenate([vars(table)[name] for table in tables]) for name in vars(tables[0])})


@dataclass(frozen=True, eq=False)
class HashCounter:
    """An immutable, vectorized counter whose keys are 64-bit hashes."""

    # Sorted. The first key is always 0, so that a binary search never falls before the start.
    keys: np.ndarray = field(default_factory=partial(np.zeros, 1, np.uint64))
    values: np.ndarray = field(default_factory=partial(np.zeros, 1, int))

    def contains(self, keys: np.ndarray) -> np.ndarray:
        """Return a mask of the `keys` that are in the counter."""
        return self.keys[self._find_indices(keys)] == keys

    def __getitem__(self, keys: np.ndarray) -> np.ndarray:
        """Return the count of each of `keys`, which is 0 for a missing key."""
        indices = self._find_indices(keys)
        return np.where(self.keys[indices] == keys, self.values[indices], 0)

    def add_counts(self, keys: np.ndarray, increments: np.ndarray | int = 1) -> Self:
        """Return a new counter with `increments` added to the counts of `keys`, which may repeat."""
        merged_keys, key_indices = np.unique(np.append(self.keys, keys), return_inverse=True)
        weights = np.append(self.values, np.broadcast_to(increments, len(keys)))
        return type(self)(merged_keys, np.bincount(key_indices, weights).astype(int))

    def _find_indices(self, keys: np.ndarray) -> np.ndarray:
        """Return, for each of `keys`, the index of the largest stored key that does not exceed it."""
        return self.keys.searchsorted(keys, "right") - 1


def ceil_div(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor`, rounded up."""
    return -(-dividend // divisor)


def compute_ranks_in_groups(group_ids: np.ndarray) -> np.ndarray:
    """Return each entry's index within its group, for sorted `group_ids`: [3, 3, 7, 7, 7] gives [0, 1, 0, 1, 2]."""
    return np.arange(len(group_ids)) - np.searchsorted(group_ids, group_ids)


def compute_group_sizes(group_ids: np.ndarray) -> np.ndarray:
    """Return the size of each entry's group: `group_ids` of [3, 7, 3] give [2, 1, 2]."""
    _, group_indices, sizes = np.unique(group_ids, return_inverse=True, return_counts=True)
    return sizes[group_indices]


def mark_run_starts(values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that start a run of equal values: indices 0, 2 and 4 of [3, 3, 1, 1, 7]."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return is_start


def count_common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    is_equal = first[: len(second)] == second[: len(first)]
    return len(is_equal) if is_equal.all() else int(is_equal.argmin())


def split_range(count: int, max_size: int) -> list[slice]:
    """Split `range(count)` into the fewest slices of at most `max_size`, with sizes that differ by at most 1."""
    slice_count = ceil_div(count, max(max_size, 1))
    return [slice(count * index // slice_count, count * (index + 1) // slice_count) for index in range(slice_count)]


def batch_by_weight[Item](
    items: Iterable[Item], target_weight: int, get_weight: Callable[[Item], int] = lambda item: 1
) -> Iterator[list[Item]]:
    """Group `items` into lists, each of which ends once the sum of `get_weight` over it reaches `target_weight`."""
    batch: list[Item] = []
    total_weight = 0
    for item in items:
        batch.append(item)
        total_weight += get_weight(item)
        if total_weight >= target_weight:
            yield batch
            batch = []
            total_weight = 0
    if batch:
        yield batch


def stack_last_tokens(sequences: Sequence[np.ndarray], count: int, padding: np.ndarray | int) -> np.ndarray:
    """Return the last `count` tokens of each of `sequences` as [sequences, count], left-padded with `padding`."""
    tails = np.full((len(sequences), count), padding, np.int32)
    for tail, sequence in zip(tails, sequences, strict=True):
        tail[-len(sequence) :] = sequence[-count:]
    return tails


def hash_ngrams(tokens: np.ndarray, ngram_size: int) -> np.ndarray:
    """Return a 64-bit polynomial hash of each run of `ngram_size` tokens along the last axis of `tokens`."""
    ngram_count = max(tokens.shape[-1] - ngram_size + 1, 0)
    hashes = tokens[..., :ngram_count].astype(np.uint64)
    for offset in range(1, ngram_size):
        hashes = hashes * _HASH_MULTIPLIER + tokens[..., offset : offset + ngram_count].astype(np.uint64)
    return hashes
