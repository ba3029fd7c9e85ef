"""Compact storage for many token sequences of different lengths."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np


@dataclass(frozen=True, eq=False)
class RaggedArray(Sequence[np.ndarray]):
    """A sequence of int32 arrays in one buffer. A separate array's overhead would exceed the size of 50 token ids."""

    tokens: np.ndarray  # All sequences, concatenated, as uint16 if they fit.
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_sequences(cls, sequences: Sequence[np.ndarray] | np.ndarray) -> "RaggedArray":
        """Pack `sequences`, a list of arrays or a 2-D array. An already packed argument is returned as it is."""
        if isinstance(sequences, RaggedArray):
            return sequences
        if isinstance(sequences, np.ndarray) and sequences.ndim == 2:
            return cls.from_flat_tokens(sequences.ravel(), np.full(len(sequences), sequences.shape[1]))
        tokens = np.concatenate([np.zeros(0, np.uint8), *sequences])  # The empty array allows an empty list.
        return cls.from_flat_tokens(tokens, np.array(list(map(len, sequences)), int))

    @classmethod
    def from_flat_tokens(cls, tokens: np.ndarray, lengths: np.ndarray) -> Self:
        """Copy `tokens`, which are concatenated sequences of the given `lengths`, into the smallest suitable dtype."""
        fits_uint16 = tokens.min(initial=0) >= 0 and tokens.max(initial=0) < 2**16
        return cls(np.array(tokens, np.uint16 if fits_uint16 else np.int32), lengths.cumsum() - lengths, lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        """Return one int32 array for an integer `index`, or a view of several for a slice, a mask or indices."""
        if isinstance(index, int | np.integer):
            start = self.starts[index]
            return self.tokens[start : start + self.lengths[index]].astype(np.int32)
        return replace(self, starts=self.starts[index], lengths=self.lengths[index])

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __add__(self, other: Iterable[np.ndarray]) -> list[np.ndarray]:
        """Return a list of these sequences followed by those of `other`."""
        return [*self, *other]


class RaggedArrayBuilder:
    """Accumulates token sequences without keeping an array for each."""

    def __init__(self) -> None:
        self._tokens = array("i")
        self._lengths = array("q")

    def __len__(self) -> int:
        return len(self._lengths)

    def append(self, token_ids: np.ndarray) -> None:
        """Append `token_ids` as one sequence."""
        self.extend(token_ids, [len(token_ids)])

    def extend(self, token_ids: np.ndarray, lengths: Iterable[int]) -> None:
        """Append the sequences of the given `lengths` that are concatenated in `token_ids`."""
        self._tokens.frombytes(token_ids.astype(np.int32, copy=False).tobytes())
        self._lengths.extend(lengths)

    def build(self) -> RaggedArray:
        """Return the accumulated sequences as a ragged array."""
        return RaggedArray.from_flat_tokens(np.asarray(self._tokens), np.asarray(self._lengths))
