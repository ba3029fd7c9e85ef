"""The input table of the stepwise classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from lmextract.base import Columns
from lmextract.engine import Candidates

from ..inputs import RankerInputs
from .features import UncertainTokens, compute_features


@dataclass(frozen=True, eq=False)
class TokenFeatureTable(Columns):
    """One row per uncertain token, in the order of the candidates, with the same number of rows for each."""

    prefix_group: np.ndarray
    node_hash: np.ndarray  # Identifies the trie node: the prefix, and the suffix up to and including this token.
    position: np.ndarray
    logprob: np.ndarray
    hidden_states: np.ndarray  # [rows, 2 * projection size]
    features: np.ndarray  # [rows, features]

    @classmethod
    def from_candidates(
        cls, candidates: Candidates, ranker_inputs: RankerInputs, feature_groups: Sequence[str]
    ) -> tuple[Self, list[str]]:
        """Return the table of the `feature_groups` of `candidates`, a block of `ranker_inputs`, and their names."""
        tokens = UncertainTokens(candidates, ranker_inputs)
        features = compute_features(tokens, feature_groups)

        def flatten_tokens(column: np.ndarray) -> np.ndarray:
            return column.reshape(tokens.positions.size, *column.shape[2:])

        prefix_groups = np.broadcast_to(
            ranker_inputs.prefix_groups[candidates.example_id, None], tokens.positions.shape
        )
        table = cls(
            prefix_group=flatten_tokens(prefix_groups),
            node_hash=flatten_tokens(tokens.gather_values(tokens.path_hashes, 1)),
            position=flatten_tokens(tokens.positions),
            logprob=flatten_tokens(tokens.gather_values(candidates.token_scores).clip(max=-1e-4)),
            hidden_states=flatten_tokens(tokens.hidden_states),
            features=flatten_tokens(np.stack(list(features.values()), axis=2)),
        )
        return table, list(features)

    @property
    def prior_log_odds(self) -> np.ndarray:
        """The log-odds of each token's score, which the trees correct. Stored rankers depend on this definition."""
        return compute_log_odds(self.logprob)

    def find_unique_nodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the first row of each distinct trie node, and for each row the index of its node among those."""
        return np.unique(self.node_hash, return_index=True, return_inverse=True)[1:]


def compute_log_odds(logprobs: np.ndarray) -> np.ndarray:
    """Convert `logprobs`, which are log(p), to log(p / (1 - p))."""
    return logprobs - np.log(-np.expm1(logprobs))
