"""The features of the stepwise classifier. All come from the decode loop, so the model does not run again.

A candidate's first error is nearly always at one of its least likely tokens, so the features describe those
*uncertain tokens*. They use the candidates' scores, which are the model's log-probs unless known text is mixed in.

Stored rankers depend on the names, the order and the definitions of the features in each group.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from lmextract.engine import Candidates

from ..calibration import compute_concentration, compute_example_logsumexp
from ..inputs import RankerInputs
from ..repeats import compute_repeat_fractions, compute_repeat_lengths
from ..retrieval.known_text import KnownText

UNCERTAIN_TOKEN_COUNT = 8  # Per candidate.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
NO_ALTERNATIVE = 99  # The mismatch count if known text proposes no other token.

# Each value is [candidates, uncertain tokens], or [candidates, 1] for a feature of the whole candidate.
Features = dict[str, np.ndarray]


class UncertainTokens:
    """The `UNCERTAIN_TOKEN_COUNT` lowest-scoring tokens of each of some `candidates`, in order of position."""

    def __init__(self, candidates: Candidates, ranker_inputs: RankerInputs) -> None:
        self.candidates = candidates
        self.ranker_inputs = ranker_inputs
        self.suffix_length = candidates.tokens.shape[1]
        self.positions_by_score = np.argsort(candidates.token_scores, axis=1, kind="stable")
        self.positions = np.sort(self.positions_by_score[:, :UNCERTAIN_TOKEN_COUNT], axis=1)
        self.cumulative_scores = _accumulate_logprobs(candidates.token_scores)

    def gather_values(self, values: np.ndarray, offset: int = 0) -> np.ndarray:
        """Index `values`, of shape [candidates, positions, ...], at each uncertain position plus `offset`, clipped."""
        candidate_count, position_count, *trailing_shape = values.shape
        positions = (self.positions + offset).clip(0, position_count - 1)
        flat_indices = np.arange(candidate_count)[:, None] * position_count + positions
        return values.reshape(candidate_count * position_count, *trailing_shape).take(flat_indices, axis=0)

    def compute_mean_loss(self, start: int, stop: int) -> np.ndarray:
        """Return the mean loss at offsets in [`start`, `stop`) from each uncertain token, or -1 if there are none."""
        starts = (self.positions + start).clip(0, self.suffix_length)
        token_counts = (self.positions + stop).clip(0, self.suffix_length) - starts
        losses = self.gather_values(self.cumulative_scores, start) - self.gather_values(self.cumulative_scores, stop)
        return np.where(token_counts, losses / np.maximum(token_counts, 1), -1)

    @cached_property
    def path_hashes(self) -> np.ndarray:
        """The [candidates, 1 + suffix length] hashes of the prefix and all tokens before each position."""
        hashes = [self.ranker_inputs.prefix_groups[self.candidates.example_id].astype(np.uint64)]
        for token_ids in self.candidates.tokens.T.astype(np.uint64):
            hashes.append((hashes[-1] ^ (hashes[-1] >> np.uint64(29)) ^ token_ids) * HASH_MULTIPLIER)
        return np.column_stack(hashes)

    @property
    def hidden_states(self) -> np.ndarray:
        """The projected hidden states before and after each token, as [candidates, tokens, 2 * projection size]."""
        states = self.candidates.token_states
        return np.concatenate([self.gather_values(states), self.gather_values(states, 1)], axis=2)


def _accumulate_logprobs(logprobs: np.ndarray) -> np.ndarray:
    """Return the cumulative sums of [candidates, length] `logprobs`, with a leading column of zeros."""
    return np.pad(logprobs, ((0, 0), (1, 0))).cumsum(axis=1)


def _compute_loss_features(tokens: UncertainTokens) -> Features:
    """Compute the loss of each uncertain token and of those around it. Losses tend to rise after an error."""
    losses = -tokens.candidates.token_scores
    length = tokens.suffix_length
    return {
        "loss": tokens.gather_values(losses),
        "position": tokens.positions / length,
        "next_loss": tokens.compute_mean_loss(1, 2),
        "next_3_loss": tokens.compute_mean_loss(1, 4),
        "next_10_loss": tokens.compute_mean_loss(1, 11),
        "later_loss": tokens.compute_mean_loss(1, length),
        "last_loss": tokens.compute_mean_loss(-1, 0),
        "last_5_loss": tokens.compute_mean_loss(-5, 0),
        "earlier_loss": tokens.compute_mean_loss(-length, 0),
        "total_loss": losses.sum(axis=1, keepdims=True),
        "worst_loss": losses.max(axis=1, keepdims=True),
        "doubts_loss": tokens.gather_values(losses).mean(axis=1, keepdims=True),
        "median_loss": np.take_along_axis(losses, tokens.positions_by_score[:, length // 2, None], axis=1),
    }


def _compute_margin_features(tokens: UncertainTokens) -> Features:
    """Compute each uncertain token's log-prob margin over the best alternative, and its distribution's entropy."""
    margins = tokens.candidates.token_margins
    return {
        "margin": tokens.gather_values(margins),
        "entropy": tokens.gather_values(tokens.candidates.token_entropies),
        "mean_margin": margins.mean(axis=1, keepdims=True),
    }


def _compute_competitor_features(tokens: UncertainTokens) -> Features:
    """Compute each candidate's fraction of its example's probability mass, and how much mass shares each token."""
    example_ids = tokens.candidates.example_id
    scores = tokens.candidates.score
    log_totals = compute_example_logsumexp(example_ids, scores)
    mass_fractions = np.exp(scores - log_totals)
    node_masses = _compute_node_masses(tokens, mass_fractions)
    mass_with_token = tokens.gather_values(node_masses, 1)
    score_with_token = tokens.gather_values(tokens.cumulative_scores, 1)
    return {
        "share": mass_fractions[:, None],
        "concentration": compute_concentration(example_ids, scores)[:, None],
        "agreement": mass_with_token / tokens.gather_values(node_masses),
        "onward_logprob": np.log(mass_with_token) + log_totals[:, None] - score_with_token,
    }


def _compute_node_masses(tokens: UncertainTokens, masses: np.ndarray) -> np.ndarray:
    """Sum the candidates' `masses` over those of one example that share each trie node, as [candidates, 1 + length]."""
    example_ids = tokens.candidates.example_id
    order = np.lexsort((*tokens.candidates.tokens.T[::-1], example_ids))  # Candidates that share a node are adjacent.
    hashes = tokens.path_hashes[order].T  # [1 + length, candidates]
    sorted_ids = example_ids[order]
    starts_node = np.ones(hashes.shape, bool)
    starts_node[:, 1:] = (hashes[:, 1:] != hashes[:, :-1]) | (sorted_ids[1:] != sorted_ids[:-1])
    node_indices = starts_node.cumsum() - 1
    totals = np.bincount(node_indices, np.tile(masses[order], len(hashes)))
    node_masses = np.empty(tokens.path_hashes.shape)
    node_masses[order] = totals[node_indices].reshape(hashes.shape).T + 1e-30
    return node_masses


def _compute_repeat_features(tokens: UncertainTokens) -> Features:
    """Compute how far each uncertain token, and its whole candidate, repeat earlier tokens of the same sequence."""
    repeat_lengths = compute_repeat_lengths(tokens.candidates, tokens.ranker_inputs.prefixes)
    short_repeats, long_repeats = compute_repeat_fractions(repeat_lengths)
    return {
        "repeat": tokens.gather_values(repeat_lengths, 1),
        "repeat_before": tokens.gather_values(repeat_lengths),
        "short_repeats": short_repeats[:, None],
        "long_repeats": long_repeats[:, None],
        "incompressible": (1 / (1 + repeat_lengths[:, 1:])).mean(axis=1, keepdims=True),
    }


def _compute_known_text_features(tokens: UncertainTokens, known: KnownText) -> Features:
    """Compute the support in `known` for each uncertain token and its alternatives, and the model's unmixed losses."""
    gather = tokens.gather_values
    all_proposals = known.propose_along_candidates(tokens.candidates, tokens.ranker_inputs.prefixes)
    longest_matches = all_proposals.match_lengths[:, :, 0]  # [candidates, 1 + suffix length]
    proposals = all_proposals[:, :-1]  # Those for each token of the suffix.
    is_chosen = proposals.mask_tokens(tokens.candidates.tokens)
    is_alternative = ~is_chosen & (proposals.match_lengths > 0)
    chosen_lengths = (proposals.match_lengths * is_chosen).max(axis=2)
    alternative_lengths = (proposals.match_lengths * ~is_chosen).max(axis=2)

    # [candidates, uncertain tokens, positions]: whether the match at a later position extends back over the token.
    distances = np.arange(tokens.suffix_length + 1) - tokens.positions[:, :, None]
    covers_token = (distances > 0) & (longest_matches[:, None] >= distances)
    cumulative_logprobs = _accumulate_logprobs(tokens.candidates.token_logprobs)
    return {
        "match": gather(chosen_lengths),
        "match_count": gather((proposals.counts * is_chosen).sum(axis=2)),
        "rival_match": gather(alternative_lengths),
        "rival_count": gather((proposals.counts * ~is_chosen).sum(axis=2)),
        "match_lead": gather(chosen_lengths - alternative_lengths),
        "match_alike": gather((proposals.equal_counts * is_chosen).sum(axis=2)),
        "match_unlike": gather((proposals.mismatch_counts * is_chosen).sum(axis=2)),
        "rival_alike": gather((proposals.equal_counts * ~is_chosen).max(axis=2)),
        "rival_unlike": gather(np.where(is_alternative, proposals.mismatch_counts, NO_ALTERNATIVE).min(axis=2)),
        "match_onward": (covers_token * distances).max(axis=2),
        "match_around": (covers_token * longest_matches[:, None]).max(axis=2),
        "prefix_match": longest_matches[:, :1],
        "mean_match": chosen_lengths.mean(axis=1, keepdims=True),
        "unmatched": (chosen_lengths < 4).mean(axis=1, keepdims=True),
        "uncontradicted": ((proposals.mismatch_counts == 0) & is_chosen).any(axis=2).mean(axis=1, keepdims=True),
        "model_loss": gather(cumulative_logprobs) - gather(cumulative_logprobs, 1),
        "model_next_3_loss": gather(cumulative_logprobs, 1) - gather(cumulative_logprobs, 4),
        "model_total_loss": -cumulative_logprobs[:, -1:],
    }


_FEATURE_FUNCTIONS: dict[str, Callable[[UncertainTokens], Features]] = {
    "losses": _compute_loss_features,
    "margins": _compute_margin_features,
    "rivals": _compute_competitor_features,
    "repeats": _compute_repeat_features,
}
FEATURE_GROUPS = (*_FEATURE_FUNCTIONS, "states")  # "states" needs a fitted index, and is computed in `neighbors`.


def compute_features(tokens: UncertainTokens, feature_groups: Sequence[str]) -> Features:
    """Compute the `feature_groups` of `tokens`, and known-text features if any, as float32 [candidates, tokens]."""
    features: Features = {}
    for group in feature_groups:
        if group in _FEATURE_FUNCTIONS:
            features |= _FEATURE_FUNCTIONS[group](tokens)
    if tokens.ranker_inputs.known:
        features |= _compute_known_text_features(tokens, tokens.ranker_inputs.known)
    shape = tokens.positions.shape
    return {name: np.broadcast_to(values.astype(np.float32), shape) for name, values in features.items()}
