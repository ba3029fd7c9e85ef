"""Features that compare a candidate's n-grams with the other examples of its run.

The prefixes of those are real training text, and their top candidates often are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmextract.base import stack_last_tokens
from lmextract.engine import Candidates

from .inputs import RankerInputs
from .ngram_index import GroupedNgramIndex

MAX_INDEXED_PREFIXES = 1000  # Without a limit, the weight of a feature would depend on the size of the run.
MAX_PREFIX_TOKENS = 50  # Only the end of a longer prefix is indexed.
SHORT_NGRAM_SIZE = 3
LONG_NGRAM_SIZE = 6


class NgramMasks(NamedTuple):
    """Boolean [candidates, suffix length] masks, each about the n-gram that ends at a token."""

    is_common: np.ndarray  # The short n-gram occurs in another prefix.
    is_predicted: np.ndarray  # The long n-gram occurs in the top candidate of another prefix.
    is_contradicted: np.ndarray  # Other prefixes contain the long n-gram's context, but never followed by this token.


class CrossExampleFeatures:
    """The n-gram indices of a sample of a run's distinct prefixes and of their top candidates."""

    def __init__(self, ranker_inputs: RankerInputs) -> None:
        self._ranker_inputs = ranker_inputs
        groups = ranker_inputs.prefix_groups
        # The sample is the prefixes with the lowest hashes, so it does not depend on the order of the examples.
        example_ids = np.unique(groups, return_index=True)[1][:MAX_INDEXED_PREFIXES]
        prefixes = [(groups[index], ranker_inputs.prefixes[index][-MAX_PREFIX_TOKENS:]) for index in example_ids]
        self._short_ngrams = GroupedNgramIndex(prefixes, SHORT_NGRAM_SIZE)
        self._long_ngrams = GroupedNgramIndex(prefixes, LONG_NGRAM_SIZE)
        self._contexts = GroupedNgramIndex([(group, tokens[:-1]) for group, tokens in prefixes], LONG_NGRAM_SIZE - 1)

        # This is a separate pass over the shards, because the first block already needs the last shard's candidates.
        predictions = []
        for shard in ranker_inputs.read_shards():
            top_candidates = shard[np.isin(shard.example_id, example_ids)].select_best_candidates(1)
            sequences = _prepend_context(top_candidates, ranker_inputs.prefixes)
            ends = LONG_NGRAM_SIZE - 1 + top_candidates.lengths
            for group, tokens, end in zip(groups[top_candidates.example_id], sequences, ends, strict=True):
                predictions.append((group, tokens[:end]))
        self._predicted_ngrams = GroupedNgramIndex(predictions, LONG_NGRAM_SIZE)

    def compute_masks(self, candidates: Candidates) -> NgramMasks:
        """Look up the n-gram that ends at each token of `candidates` among the examples with other prefixes."""
        groups = self._ranker_inputs.prefix_groups[candidates.example_id]
        sequences = _prepend_context(candidates, self._ranker_inputs.prefixes)
        has_context = self._contexts.find_in_other_groups(sequences[:, :-1], groups)
        has_continuation = self._long_ngrams.find_in_other_groups(sequences, groups)
        short_sequences = sequences[:, LONG_NGRAM_SIZE - SHORT_NGRAM_SIZE :]
        return NgramMasks(
            is_common=self._short_ngrams.find_in_other_groups(short_sequences, groups),
            is_predicted=self._predicted_ngrams.find_in_other_groups(sequences, groups),
            is_contradicted=has_context & ~has_continuation,
        )


def _prepend_context(candidates: Candidates, prefixes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the tokens of `candidates`, each preceded by the last `LONG_NGRAM_SIZE - 1` tokens of its prefix."""
    example_ids, example_indices = np.unique(candidates.example_id, return_inverse=True)
    contexts = stack_last_tokens([prefixes[index] for index in example_ids], LONG_NGRAM_SIZE - 1, -1)
    return np.hstack([contexts[example_indices], candidates.tokens])
