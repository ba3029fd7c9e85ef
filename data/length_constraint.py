"""A decoding constraint for suffixes of different lengths, so that only the scored tokens are searched and ranked."""

from collections.abc import Mapping, Sequence

import numpy as np

from lmextract.engine import Candidates, DecodingConstraint, SequenceBatch, SequenceStatus, get_sort_key


class MaxLengthConstraint(DecodingConstraint):
    """Ends the suffixes of each of `prefixes` at its entry of `max_lengths`.

    Equal prefixes share their sequences, so those of one job must have equal lengths.
    """

    is_required = False

    def __init__(self, prefixes: Sequence[np.ndarray], max_lengths: np.ndarray) -> None:
        self._max_length_by_prefix = dict(zip(map(get_sort_key, prefixes), max_lengths.tolist(), strict=True))

    def get_statuses(self, prefixes: Mapping[int, np.ndarray], sequences: SequenceBatch) -> np.ndarray:
        """Return the status of each of `sequences`. `prefixes` maps each request index to its prefix."""
        request_indices, inverse = np.unique(sequences.request_index, return_inverse=True)
        max_lengths = self._get_max_lengths([prefixes[index] for index in request_indices])
        return np.where(
            sequences.output_length >= max_lengths[inverse], SequenceStatus.FINISHED, SequenceStatus.RUNNING
        ).astype(np.int8)

    def convert_candidates(self, candidates: Candidates, prefixes: Sequence[np.ndarray]) -> Candidates:
        """Truncate `candidates`, for a backend that ignored the constraint. Duplicates are not merged.

        `prefixes` is indexed by example id.
        """
        max_lengths = self._get_max_lengths([prefixes[example_id] for example_id in candidates.example_id])
        return candidates.truncate_suffixes(np.minimum(candidates.lengths, max_lengths))

    def _get_max_lengths(self, prefixes: Sequence[np.ndarray]) -> np.ndarray:
        """Return the maximum suffix length of each of `prefixes`."""
        return np.array([self._max_length_by_prefix[get_sort_key(prefix)] for prefix in prefixes], int)
