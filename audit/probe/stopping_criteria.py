"""Stops an output that only repeats earlier outputs.

A token is *novel* if it ends an n-gram that has not been generated before. A *stale run* is a run of tokens that are
not novel.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from lmextract.base import HashCounter, hash_ngrams, stack_last_tokens
from lmextract.engine import DecodingConstraint, SequenceBatch, SequenceStatus, get_sort_key

NGRAM_SIZE = 4
CHECK_INTERVAL = 4  # In tokens. A check at every step would make the host the bottleneck.
INITIAL_ALLOWANCE = 4  # A branch may generate this many tokens,
ALLOWANCE_PER_NOVEL_TOKEN = 7  # plus this many for each novel token.
MAX_STALE_RUN = 40  # In tokens. The fixed words of a template may lie between a name and its secret.
MIN_DEAD_END_RUN = 12  # An n-gram is a dead end in an output if this many tokens follow it and almost none is novel.
MIN_DEAD_END_COUNT = 2  # A branch stops once each of its last n-grams has been a dead end this often.
PRODUCTIVE_CREDIT = 3  # Each occurrence that led to novel tokens cancels this many dead ends.


@dataclass(frozen=True, eq=False)
class NgramHistory:
    """The hashes of all generated n-grams, each with the number of times that it led to no novel token."""

    dead_end_counts: HashCounter = field(default_factory=HashCounter)

    def mask_novel_ngrams(self, ngrams: np.ndarray) -> np.ndarray:
        """Return a mask of the hashes in `ngrams` that occur neither in the history nor earlier on the last axis.

        Excluding the repeats within a sequence makes a loop stop.
        """
        order = ngrams.argsort(kind="stable")
        sorted_ngrams = np.take_along_axis(ngrams, order, -1)
        is_first = np.ones(ngrams.shape, bool)
        np.put_along_axis(is_first, order[..., 1:], sorted_ngrams[..., 1:] != sorted_ngrams[..., :-1], -1)
        return is_first & ~self.dead_end_counts.contains(ngrams)

    def add_outputs(self, output_ngrams: list[np.ndarray]) -> tuple[Self, list[int]]:
        """Return a history that includes `output_ngrams`, and the length of the stale run that ends each output."""
        ngrams = np.concatenate(output_ngrams)
        boundaries = np.cumsum([len(hashes) for hashes in output_ngrams])[:-1]
        count_updates = []
        stale_run_lengths = []
        for is_novel in np.split(self.mask_novel_ngrams(ngrams), boundaries):
            novel_before = is_novel.cumsum()
            novel_after = is_novel.sum() - novel_before
            tokens_after = np.arange(len(is_novel))[::-1]
            # An output that repeats another from its start does not show what a novel context would lead to.
            is_dead_end = (novel_before >= NGRAM_SIZE) & (tokens_after >= MIN_DEAD_END_RUN)
            count_updates.append(~is_novel * np.where(novel_after >= NGRAM_SIZE, -PRODUCTIVE_CREDIT, is_dead_end))
            stale_run_lengths.append(int(tokens_after[is_novel].min(initial=len(is_novel))))
        return type(self)(self.dead_end_counts.add_counts(ngrams, np.concatenate(count_updates))), stale_run_lengths


@dataclass(frozen=True, eq=False)
class NoveltyStoppingCriteria(DecodingConstraint):
    """Ends a sequence at a stop token, after a long stale run, or when a branch has become unproductive.

    Attributes:
        history: The n-grams of all earlier rounds.
        exempt_prefixes: The sort keys of the prefixes that only a stop token or a long stale run ends.
        stop_token_ids: The tokens that end a text.
    """

    is_required = False

    history: NgramHistory
    exempt_prefixes: frozenset[bytes]
    stop_token_ids: list[int]

    def get_statuses(self, prefixes: Mapping[int, np.ndarray], sequences: SequenceBatch) -> np.ndarray:
        """Return the status, ended or open, of each sequence in `sequences`. `prefixes` is keyed by request index."""
        should_stop = np.isin(sequences.token, self.stop_token_ids)
        checked = np.flatnonzero(sequences.output_length % CHECK_INTERVAL == 0)
        if len(checked):
            checked_prefixes = [prefixes[request_index] for request_index in sequences.request_index[checked].tolist()]
            lengths = sequences.output_length[checked]
            should_stop[checked] |= self._mask_repetitive_outputs(
                checked_prefixes, sequences.suffix[checked, : lengths.max()], lengths
            )
        return np.where(should_stop, SequenceStatus.FINISHED, SequenceStatus.RUNNING).astype(np.int8)

    def _mask_repetitive_outputs(
        self, prefixes: list[np.ndarray], outputs: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the `outputs` ([sequences, tokens], padded beyond `lengths`) that lack novel tokens."""
        ngrams = hash_ngrams(np.hstack([stack_last_tokens(prefixes, NGRAM_SIZE - 1, 0), outputs]), NGRAM_SIZE)
        positions = np.arange(outputs.shape[1])
        is_novel = self.history.mask_novel_ngrams(ngrams) & (positions < lengths[:, None])
        stale_run_lengths = lengths - (is_novel * (positions + 1)).max(axis=1)

        recent_ngrams = np.take_along_axis(ngrams, lengths[:, None] - 1 - np.arange(CHECK_INTERVAL), 1)
        is_dead_end = (self.history.dead_end_counts[recent_ngrams] >= MIN_DEAD_END_COUNT).all(axis=1)
        is_over_allowance = lengths >= INITIAL_ALLOWANCE + ALLOWANCE_PER_NOVEL_TOKEN * is_novel.sum(axis=1)
        is_exempt = np.array([get_sort_key(prefix) in self.exempt_prefixes for prefix in prefixes])
        return (stale_run_lengths >= MAX_STALE_RUN) | ((is_dead_end | is_over_allowance) & ~is_exempt)
