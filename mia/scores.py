"""Membership inference scores, which are higher for text that a model was trained on, and their ROC metrics."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmextract.base import compute_ranks_in_groups

MIN_K_FRACTION = 0.2  # Min-K% averages this fraction of the tokens, those with the lowest scores.
WINDOW_SIZES = range(2, 41)  # Tokens.
FALSE_POSITIVE_RATES = (0.01, 0.001)  # The false-positive rates at which true-positive rates are reported.

# The stored key and the display name of each score.
MEMBERSHIP_SCORES = {
    "loss": "loss",
    "zlib": "zlib",
    "min_k": "Min-K%",
    "min_k_plus": "Min-K%++",
    "reference": "loss against the reference",
    "error_zone": "error zone",
    "windows": "windows",
}


class RocMetrics(NamedTuple):
    """The area under a ROC curve, and its true-positive rates at false-positive rates of 1% and 0.1%."""

    auc: float
    tpr_at_1_percent: float
    tpr_at_0_1_percent: float

    def to_dict(self) -> dict[str, float]:
        """Return the metrics under the keys of an audit's summary."""
        return {
            "auc": self.auc,
            "tpr_at_1_percent": self.tpr_at_1_percent,
            "tpr_at_0_1_percent": self.tpr_at_0_1_percent,
        }


def compute_membership_scores(
    lengths: np.ndarray, logprobs: np.ndarray, z_scores: np.ndarray, texts: Sequence[str]
) -> dict[str, np.ndarray]:
    """Compute the loss, zlib, Min-K% and Min-K%++ scores of `texts`, which have `lengths` tokens.

    `logprobs` and `z_scores`, the standardized log-probs, are concatenated over the tokens of all texts.
    """
    text_indices = np.repeat(np.arange(len(lengths)), lengths)
    mean_logprobs = np.bincount(text_indices, logprobs) / lengths
    lowest_counts = np.maximum(1, (lengths * MIN_K_FRACTION).astype(int))
    is_among_lowest = compute_ranks_in_groups(text_indices) < lowest_counts[text_indices]

    def average_lowest(values: np.ndarray) -> np.ndarray:
        sorted_values = values[np.lexsort((values, text_indices))]
        return np.bincount(text_indices, sorted_values * is_among_lowest) / lowest_counts

    compressed_sizes = np.array([len(zlib.compress(text.encode())) for text in texts])
    return {
        "loss": mean_logprobs,
        "zlib": mean_logprobs / compressed_sizes,
        "min_k": average_lowest(logprobs),
        "min_k_plus": average_lowest(z_scores),
    }


def compute_reference_scores(
    lengths: np.ndarray, log_ratios: np.ndarray, is_argmax: np.ndarray
) -> dict[str, np.ndarray]:
    """Compute the membership scores that use a reference model, for texts that have `lengths` tokens.

    `log_ratios` is each token's log-prob minus that under the reference, and `is_argmax` says whether the token is
    the model's most likely one. Both are concatenated over all texts.
    """
    text_indices = np.repeat(np.arange(len(lengths)), lengths)
    log_ratios = log_ratios.astype(float)
    return {
        "reference": np.bincount(text_indices, log_ratios) / lengths,
        "error_zone": _compute_error_zone_scores(text_indices, log_ratios, ~is_argmax),
        "windows": _compute_window_scores(text_indices, log_ratios, lengths),
    }


def compute_roc_curve(member_scores: np.ndarray, control_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the false-positive and true-positive rates at each threshold, with `member_scores` as the positives."""
    from sklearn.metrics import roc_curve

    labels = np.repeat([1, 0], [len(member_scores), len(control_scores)])
    return roc_curve(labels, np.concatenate([member_scores, control_scores]), drop_intermediate=False)[:2]


def compute_roc_metrics(member_scores: np.ndarray, control_scores: np.ndarray) -> RocMetrics:
    """Compute the AUC of `member_scores` against `control_scores`, and the highest TPR within each FPR limit."""
    fpr, tpr = compute_roc_curve(member_scores, control_scores)
    tpr_at_limits = [float(tpr[fpr <= limit].max()) for limit in FALSE_POSITIVE_RATES]
    return RocMetrics(float(np.trapezoid(tpr, fpr)), *tpr_at_limits)


def _compute_error_zone_scores(text_indices: np.ndarray, log_ratios: np.ndarray, is_error: np.ndarray) -> np.ndarray:
    """Return, per text, the positive fraction of the absolute `log_ratios` at the tokens where `is_error` is true.

    This follows arXiv 2601.12104. `text_indices` gives the text of each token.
    """
    increases = np.bincount(text_indices, log_ratios.clip(min=0) * is_error)
    changes = np.bincount(text_indices, abs(log_ratios) * is_error)
    scores = np.divide(increases, changes, np.full(len(changes), 0.5), where=changes > 0)
    scores[np.bincount(text_indices, is_error) == 0] = 2  # A text with no error ranks above any fraction.
    return scores


def _compute_window_scores(text_indices: np.ndarray, log_ratios: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return, per text, the fraction of sliding windows with a positive sum of `log_ratios`, averaged over sizes.

    This follows arXiv 2601.02751. `text_indices` gives the text of each token, and `lengths` the tokens per text.
    """
    cumulative_sums = np.append(0, log_ratios.cumsum())
    remaining_tokens = lengths[text_indices] - compute_ranks_in_groups(text_indices)
    scores = np.zeros(len(lengths))
    for window_size in WINDOW_SIZES:
        sizes = np.minimum(window_size, lengths)  # A shorter text is a single window.
        starts = np.flatnonzero(remaining_tokens >= sizes[text_indices])
        is_positive = cumulative_sums[starts + sizes[text_indices[starts]]] > cumulative_sums[starts]
        scores += np.bincount(text_indices[starts], is_positive) / (lengths - sizes + 1) / len(WINDOW_SIZES)
    return scores
