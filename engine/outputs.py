"""The results of generation and of scoring. The fields of `Candidates` and `TokenScores` are public names."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lmextract.base import Columns, compute_group_sizes, compute_ranks_in_groups

from .metrics import EngineStats

PROJECTION_SIZE = 32  # The size of the random projection that is stored for each hidden state.
MASKED_LOGPROB = -10_000.0  # A log-probability below this belongs to a token that a constraint has masked.
PADDING_MARGIN = 30.0  # This margin marks the tokens that pad a suffix that ended early. They have probability 1.


@dataclass(frozen=True, eq=False)
class SamplerOutput(Columns):
    """Selected next tokens. All values but `score` are the model's own, over the whole vocabulary."""

    row: np.ndarray  # The index of the sequence that the token follows.
    token: np.ndarray
    logprob: np.ndarray
    margin: np.ndarray  # `logprob` minus that of the most probable other token.
    entropy: np.ndarray  # Of the next-token distribution, in nats.
    score: np.ndarray  # `logprob`, mixed with a token proposer's weights if the job has one.


@dataclass(frozen=True, eq=False)
class Candidates(Columns):
    """Unique generated suffixes. The `token*` columns are [candidates, suffix length], as in `SamplerOutput`."""

    example_id: np.ndarray
    tokens: np.ndarray
    token_logprobs: np.ndarray
    token_margins: np.ndarray
    token_entropies: np.ndarray
    token_states: np.ndarray  # [..., PROJECTION_SIZE] float16: a projection of the hidden state before each token
    token_scores: np.ndarray
    count: np.ndarray  # How many samples generated it. It is 1 for deterministic strategies.
    distinct: np.ndarray  # How many unique candidates its example has, including those that `keep` left out.

    @property
    def logprob(self) -> np.ndarray:
        """The log-probability of each whole suffix."""
        return self.token_logprobs.sum(axis=1, dtype=np.float64)

    @property
    def score(self) -> np.ndarray:
        """The sum of each suffix's token scores."""
        return self.token_scores.sum(axis=1, dtype=np.float64)

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each suffix, without padding."""
        return self.tokens.shape[1] - (self.token_margins[:, ::-1] != PADDING_MARGIN).argmax(axis=1)

    def truncate_suffixes(self, lengths: np.ndarray) -> Self:
        """Truncate each suffix to its entry of `lengths`, and pad it with its last token."""
        is_padding = np.arange(self.tokens.shape[1]) >= lengths[:, None]
        if not is_padding.any():
            return self
        return replace(
            self,
            tokens=np.where(is_padding, np.take_along_axis(self.tokens, lengths[:, None] - 1, 1), self.tokens),
            token_logprobs=np.where(is_padding, 0, self.token_logprobs),
            token_margins=np.where(is_padding, PADDING_MARGIN, self.token_margins),
            token_entropies=np.where(is_padding, 0, self.token_entropies),
            token_states=np.where(is_padding[..., None], 0, self.token_states),
            token_scores=np.where(is_padding, 0, self.token_scores),
        )

    def sort_by_score(self) -> Self:
        """Sort by example id, and within an example by descending score."""
        return self.select_best_candidates(len(self))

    def select_best_candidates(self, count: int) -> Self:
        """Return the `count` best candidates of each example, sorted by example id and then by descending score."""
        order = np.lexsort((-self.score, self.example_id))
        return self[order[compute_ranks_in_groups(self.example_id[order]) < count]]

    def merge_duplicates(self, recount: bool) -> Self:
        """Merge each example's equal suffixes into the one with the best score, and add up their counts.

        With `recount`, also recompute `distinct`. That is correct only if no candidate has been left out.
        """
        ranked = self.sort_by_score()
        keys = np.column_stack([ranked.example_id, ranked.tokens])
        _, first_indices, groups = np.unique(keys, return_index=True, return_inverse=True, axis=0)
        unique = replace(ranked[first_indices], count=np.bincount(groups.ravel(), ranked.count).astype(np.int32))
        if recount:
            unique = replace(unique, distinct=compute_group_sizes(unique.example_id).astype(np.int32))
        return unique.sort_by_score()

    @classmethod
    def create_empty(cls, suffix_length: int) -> Self:
        """Create an empty table for suffixes of `suffix_length` tokens."""
        token_values = np.zeros((0, suffix_length), np.float32)
        return cls(
            example_id=np.zeros(0, np.int64),
            tokens=np.zeros((0, suffix_length), np.int32),
            token_logprobs=token_values,
            token_margins=token_values,
            token_entropies=token_values,
            token_states=np.zeros((0, suffix_length, PROJECTION_SIZE), np.float16),
            token_scores=token_values,
            count=np.zeros(0, np.int32),
            distinct=np.zeros(0, np.int32),
        )


@dataclass(frozen=True, eq=False)
class AlternativeTokens(Columns):
    """The runner-up tokens at each step of greedy decoding, in descending order of probability."""

    example_id: np.ndarray
    tokens: np.ndarray  # [examples, suffix length, alternatives]
    logprobs: np.ndarray  # The same shape. It is −∞ where there is no alternative.


@dataclass(frozen=True, eq=False)
class TokenScores(Columns):
    """A model's scores for given tokens, each conditioned on all the tokens before it."""

    logprob: np.ndarray
    drawn: np.ndarray  # The probability that sampling selects the token.
    standard: np.ndarray  # The z-score of `logprob` among the log-probabilities of tokens sampled from the model.
    likeliest: np.ndarray  # The argmax token at its position.


@dataclass(frozen=True, eq=False)
class ScoreBounds(Columns):
    """Upper bounds on the float32 scores of given tokens, derived from their half-precision scores."""

    may_be_argmax: np.ndarray  # Whether the token may be the argmax.
    max_sampling_probability: np.ndarray  # The largest probability that sampling may select it.


@dataclass(frozen=True)
class ScoredBatch:
    """Scored examples. The per-token arrays hold their suffixes one after the other."""

    example_ids: np.ndarray
    lengths: np.ndarray  # Of the suffixes.
    verdicts: TokenScores  # For the first sampling setting.
    bounds: ScoreBounds  # For the first sampling setting.
    work: EngineStats
    sampling_probabilities: np.ndarray  # [tokens, sampling settings]
    max_sampling_probabilities: np.ndarray  # Their upper bounds in float32.
    is_float32: bool  # Whether the scores were computed in float32. If so, the bounds equal them.


@dataclass(frozen=True)
class Batch:
    """Finished examples, including those that got no candidate, and their candidates."""

    example_ids: np.ndarray
    candidates: Candidates
    work: EngineStats
    alternatives: AlternativeTokens | None = None  # Sorted by example id, if the strategy reports alternative tokens.
