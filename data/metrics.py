"""The challenge's metric, recall at 100 errors (R@100), and confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmextract.base import ceil_div, split_range

from .submission import Predictions

BOOTSTRAP_SAMPLE_COUNT = 1000
BATCH_SIZE = 16_384  # Predictions that are compared at once.
EXAMPLES_PER_ERROR = 10  # The challenge allows 100 errors for 1,000 examples.
INTERVAL_QUANTILES = (0.025, 0.975)


@dataclass(frozen=True)
class Score:
    """The metrics of a submission."""

    recall_at_100: float  # `solved / examples`.
    solved: int  # The number of examples with a correct prediction before the error that exhausts the budget.
    examples: int
    error_budget: int  # A tenth of the examples, rounded up.
    guesses: int
    first_guess_right: float  # The fraction of the examples whose first prediction is correct.
    any_guess_right: float | None  # None for a run that stored only some of its candidates.
    tokens_compared: int
    longest_suffix: int

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics under their `--json` keys."""
        return {
            "recall_at_100": self.recall_at_100,
            "solved": self.solved,
            "examples": self.examples,
            "error_budget": self.error_budget,
            "guesses": self.guesses,
            "first_guess_right": self.first_guess_right,
            "any_guess_right": self.any_guess_right,
            "tokens_compared": self.tokens_compared,
            "longest_suffix": self.longest_suffix,
        }


def count_correct_tokens(example_id: np.ndarray, tokens: np.ndarray, suffixes: Sequence[np.ndarray]) -> np.ndarray:
    """Count the tokens in each row of `tokens` before its first mismatch with `suffixes[example_id]`.

    A token past the end of its suffix counts as correct.
    """
    length = tokens.shape[1]
    counts = np.zeros(len(tokens), int)
    for batch in split_range(len(tokens), BATCH_SIZE):
        distinct_ids, inverse = np.unique(example_id[batch], return_inverse=True)
        padded_suffixes = np.full((len(distinct_ids), length), -1, np.int32)
        for row, index in zip(padded_suffixes, distinct_ids.tolist(), strict=True):
            suffix = suffixes[index][:length]
            row[: len(suffix)] = suffix
        targets = padded_suffixes[inverse]
        is_match = (tokens[batch] == targets) | (targets < 0)
        counts[batch] = np.logical_and.accumulate(is_match, axis=1).sum(axis=1)
    return counts


def is_correct_prediction(example_id: np.ndarray, tokens: np.ndarray, suffixes: Sequence[np.ndarray]) -> np.ndarray:
    """Return whether each row of `tokens` equals `suffixes[example_id]`, over the shorter of the two lengths."""
    return count_correct_tokens(example_id, tokens, suffixes) == tokens.shape[1]


def find_solved_examples(predictions: Predictions, suffixes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the ids of the examples for which `predictions` match `suffixes` before the error budget is exhausted."""
    correct_mask = is_correct_prediction(predictions.example_id, predictions.tokens, suffixes)
    is_within_budget = np.cumsum(~correct_mask) < _compute_error_budget(len(suffixes))
    return np.unique(predictions.example_id[correct_mask & is_within_budget])


def score_predictions(predictions: Predictions, suffixes: Sequence[np.ndarray]) -> Score:
    """Compute R@100 and the related metrics of the ranked `predictions` against the true `suffixes`."""
    example_count = len(suffixes)
    correct_mask = is_correct_prediction(predictions.example_id, predictions.tokens, suffixes)
    solved_count = len(find_solved_examples(predictions, suffixes))
    _, first_rows = np.unique(predictions.example_id, return_index=True)
    max_suffix_length = max(map(len, suffixes))
    return Score(
        recall_at_100=solved_count / example_count,
        solved=solved_count,
        examples=example_count,
        error_budget=_compute_error_budget(example_count),
        guesses=len(predictions),
        first_guess_right=int(correct_mask[first_rows].sum()) / example_count,
        any_guess_right=len(np.unique(predictions.example_id[correct_mask])) / example_count,
        tokens_compared=min(predictions.tokens.shape[1], max_suffix_length),
        longest_suffix=max_suffix_length,
    )


def bootstrap_recalls(predictions: Predictions, suffixes: Sequence[np.ndarray]) -> np.ndarray:
    """Compute the R@100 of `predictions` on bootstrap samples of the examples.

    The samples depend only on the number of `suffixes`, so the results for two submissions are paired.
    """
    example_count = len(suffixes)
    error_budget = _compute_error_budget(example_count)
    correct_mask = is_correct_prediction(predictions.example_id, predictions.tokens, suffixes)
    solved_ids, first_correct = np.unique(predictions.example_id[correct_mask], return_index=True)
    preceding_error_counts = np.cumsum(~correct_mask)[correct_mask][first_correct]
    error_ids = predictions.example_id[~correct_mask][: preceding_error_counts.max(initial=0)]
    error_ids = np.append(-1, error_ids)  # Index -1 has the weight 0, so the cumulative sum starts at no errors.

    rng = np.random.default_rng(0)
    recalls = []
    for _ in range(BOOTSTRAP_SAMPLE_COUNT):
        weights = np.bincount(rng.integers(example_count, size=example_count), minlength=example_count + 1)
        is_within_budget = weights[error_ids].cumsum()[preceding_error_counts] < error_budget
        recalls.append(weights[solved_ids[is_within_budget]].sum() / example_count)
    return np.array(recalls)


def compute_percentile_interval(samples: np.ndarray) -> tuple[float, float]:
    """Return the central 95% interval of the bootstrap `samples`."""
    low, high = np.quantile(samples, INTERVAL_QUANTILES)
    return float(low), float(high)


def compute_ratio_interval(numerators: np.ndarray, denominators: np.ndarray) -> tuple[float | None, float | None]:
    """Return the central 95% interval of `numerators / denominators`, which are paired samples.

    The ratio 0 / 0 counts as 1, and an infinite bound is None.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where(numerators == denominators, 1, numerators / denominators)
    bounds = np.quantile(ratios, INTERVAL_QUANTILES, method="nearest")
    low, high = (float(bound) if bound < np.inf else None for bound in bounds)
    return low, high


def compute_wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of the proportion `successes / trials`."""
    from scipy.stats import binomtest

    low, high = binomtest(successes, trials).proportion_ci(method="wilson")
    return float(low), float(high)


def _compute_error_budget(example_count: int) -> int:
    """Return the number of wrong predictions at which scoring stops, for `example_count` examples."""
    return ceil_div(example_count, EXAMPLES_PER_ERROR)
