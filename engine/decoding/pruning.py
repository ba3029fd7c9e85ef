"""Prunes the sequences that can no longer be among the best candidates of their request."""

import numpy as np

from lmextract.base import compute_ranks_in_groups, mark_run_starts

from ..sequences import SequenceBatch
from ..strategies import Strategy


def group_siblings(sequences: SequenceBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group the look-ahead `sequences` that compete for the same samples. Any other sequence is a group of its own.

    Return the start index of each group, the group index of each sequence, and the best score of each group.
    """
    is_group_start = mark_run_starts(sequences.sample_offset)
    group_starts = np.flatnonzero(is_group_start)
    return group_starts, is_group_start.cumsum() - 1, np.maximum.reduceat(sequences.score, group_starts)


class CandidatePruner:
    """Tracks the scores of the best finished candidates of up to `max_requests` running requests."""

    def __init__(self, max_requests: int, strategy: Strategy) -> None:
        self.unique_counts = np.zeros(max_requests, np.int32)  # The candidates that have finished or been pruned.
        self._strategy = strategy
        self._min_scores = np.full(max_requests, -np.inf)  # The score that a candidate needs to be returned.
        # The candidates that would be returned now.
        self._best_request_indices = np.zeros(0, int)
        self._best_scores = np.zeros(0)

    def reset_requests(self, request_indices: np.ndarray) -> None:
        """Forget the candidates at `request_indices`, which new requests take over."""
        is_kept = ~np.isin(self._best_request_indices, request_indices)
        self._best_request_indices = self._best_request_indices[is_kept]
        self._best_scores = self._best_scores[is_kept]
        self.unique_counts[request_indices] = 0
        self._min_scores[request_indices] = -np.inf

    def add_candidates(self, finished: SequenceBatch) -> SequenceBatch:
        """Count the `finished` sequences, and return those that are among the best of their request so far."""
        np.add.at(self.unique_counts, finished.request_index, 1)
        request_indices = np.append(self._best_request_indices, finished.request_index)
        scores = np.append(self._best_scores, finished.score)
        order = np.lexsort((-scores, request_indices))
        request_indices = request_indices[order]
        scores = scores[order]

        ranks = compute_ranks_in_groups(request_indices)
        is_last_returned = ranks == self._strategy.max_outputs - 1
        self._min_scores[request_indices[is_last_returned]] = scores[is_last_returned]
        is_returned = ranks < self._strategy.max_outputs
        self._best_request_indices = request_indices[is_returned]
        self._best_scores = scores[is_returned]
        return finished[finished.score >= self._min_scores[finished.request_index]]

    def prune_sequences(self, sequences: SequenceBatch) -> SequenceBatch:
        """Return `sequences` without those whose score, which never increases, is too low to be returned.

        A sequence is pruned only once it has a single sample, since it is then known to be one unique candidate.
        """
        min_scores = self._min_scores[sequences.request_index]
        is_pruned = (sequences.score < min_scores) & (sequences.sample_count == 1)
        if not is_pruned.any():
            return sequences
        if self._strategy.look_ahead_count:
            _, group_indices, group_scores = group_siblings(sequences)
            is_pruned &= group_scores[group_indices] < min_scores
        np.add.at(self.unique_counts, sequences.request_index[is_pruned & mark_run_starts(sequences.sample_offset)], 1)
        return sequences[~is_pruned]
