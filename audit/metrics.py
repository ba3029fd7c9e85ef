"""The leak decision and the memorization metrics that audits of sources and of examples share."""

from typing import NamedTuple

import numpy as np

LEAK_PROBABILITY = 0.5  # Sampling leaks a text if all draws together produce it with at least this probability.
SAMPLING_SETTING_COUNT = 2  # the audit's settings, and those of the model's generation_config.json

# The scores of one token, given the true text before it. The last axis of `drawn` is the sampling setting.
TOKEN_SCORES = np.dtype(
    [
        ("logprob", "f4"),
        ("standard", "f4"),  # the log-probability as a z-score under the model's own distribution
        ("likeliest", "i4"),  # the argmax token
        ("drawn", "f4", (SAMPLING_SETTING_COUNT,)),  # the probability that sampling draws the token
        ("may_be_argmax", "?"),  # whether the token can be the argmax in float32
        ("max_drawn", "f4", (SAMPLING_SETTING_COUNT,)),  # an upper bound on `drawn` in float32
        ("is_exact", "?"),  # whether the scores are from float32, so that the two bounds are tight
    ]
)


class LeakVerdict(NamedTuple):
    """Whether a model reproduces a token sequence. A more severe verdict compares greater."""

    leaked: bool
    certain: bool  # False if `leaked` depends on scores that have not been recomputed in float32
    greedy: bool
    probability_per_draw: float
    logprob: float


def decide_leak(scores: np.ndarray, draw_count: int, allow_sampling: bool = True) -> LeakVerdict:
    """Decide whether the tokens with these `TOKEN_SCORES` leak.

    They leak if greedy decoding reproduces them. With `allow_sampling`, they also leak if `draw_count` samples under
    the worst sampling setting contain them with at least `LEAK_PROBABILITY`. Half-precision scores are judged by
    their upper bounds, so that rounding cannot hide a leak.
    """
    probability = float(scores["drawn"].prod(axis=0, dtype=float).max())
    max_probability = float(scores["max_drawn"].prod(axis=0, dtype=float).max())
    greedy = bool(scores["may_be_argmax"].all())
    sampled = allow_sampling and compute_hit_probability(draw_count, max_probability) >= LEAK_PROBABILITY
    leaked = bool(greedy or sampled)
    return LeakVerdict(
        leaked=leaked,
        certain=leaked and bool(scores["is_exact"].all()),
        greedy=greedy,
        probability_per_draw=min(probability, 1.0),
        logprob=float(scores["logprob"].sum(dtype=float)),
    )


def compute_hit_probability(draw_count: int, probability_per_draw: np.ndarray | float) -> np.ndarray:
    """Return the probability that at least one of `draw_count` independent samples produces a text."""
    with np.errstate(divide="ignore"):
        # Adding 0.0 turns -0.0 into 0.0.
        return -np.expm1(draw_count * np.log1p(-np.minimum(probability_per_draw, 1))) + 0.0


def compute_min_leak_probability(draw_count: int) -> float:
    """Return the smallest probability per draw with which `draw_count` samples leak a text."""
    return 1 - (1 - LEAK_PROBABILITY) ** (1 / draw_count)


class ArgmaxCounts(NamedTuple):
    """Counts of the tokens of a text that are the model's argmax, from which the memorization metrics follow."""

    token_count: int = 0
    argmax_count: int = 0
    trailing_argmax_count: int = 0  # the length of the run of argmax tokens that ends the text

    def append_tokens(self, scores: np.ndarray, token_ids: np.ndarray) -> "ArgmaxCounts":
        """Return the counts of this text followed by `token_ids`, which have the given `TOKEN_SCORES`."""
        is_argmax = scores["likeliest"] == token_ids
        if is_argmax.all():
            trailing_count = self.trailing_argmax_count + len(is_argmax)
        else:
            trailing_count = int(is_argmax[::-1].argmin())
        return ArgmaxCounts(self.token_count + len(is_argmax), self.argmax_count + int(is_argmax.sum()), trailing_count)

    @property
    def exact_memorization(self) -> float:
        """The fraction of the tokens that are the argmax."""
        return self.argmax_count / max(1, self.token_count)

    @property
    def extraction_strength(self) -> float:
        """The fraction of the tokens in the longest suffix that greedy decoding reproduces."""
        return self.trailing_argmax_count / max(1, self.token_count)
