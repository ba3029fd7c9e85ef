"""Conversion of candidate scores to probabilities, and a measure of their calibration.

Each array has one entry per candidate, and `example_ids` is sorted.
"""

import numpy as np

CALIBRATION_BIN_COUNT = 10
L2_PENALTY = 5  # Applies to the squared distance between the weights and their initial values.


def compute_example_logsumexp(example_ids: np.ndarray, log_values: np.ndarray) -> np.ndarray:
    """Return, for each candidate, the log-sum-exp of `log_values` over all candidates of the same example."""
    _, starts, example_indices = np.unique(example_ids, return_index=True, return_inverse=True)
    return np.logaddexp.reduceat(log_values, starts)[example_indices]


def compute_concentration(example_ids: np.ndarray, logprobs: np.ndarray) -> np.ndarray:
    """Return, for each candidate, the probability that two samples from its example's candidates are equal.

    The result is 1 if a single candidate has all the probability mass in `logprobs`.
    """
    log_sum_of_squares = compute_example_logsumexp(example_ids, 2 * logprobs)
    return np.exp(log_sum_of_squares - 2 * compute_example_logsumexp(example_ids, logprobs))


def normalize_log_odds(example_ids: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """Convert the candidates' `log_odds` to log-probabilities of being correct, by a softmax per example.

    At most one candidate is correct, so the softmax includes the outcome "none is correct", with a logit of 0.
    """
    return log_odds - np.logaddexp(0, compute_example_logsumexp(example_ids, log_odds))


def fit_calibration_weights(
    example_ids: np.ndarray, features: np.ndarray, is_correct: np.ndarray, initial_weights: np.ndarray
) -> np.ndarray:
    """Return the weights that maximize the likelihood of `is_correct` under `normalize_log_odds(features @ weights)`.

    An L2 penalty shrinks them toward `initial_weights`, which dominate when there are few labels.
    """
    from scipy.optimize import minimize

    _, starts, example_indices = np.unique(example_ids, return_index=True, return_inverse=True)
    # Several candidates are correct if the true suffix is shorter than they are. They share one unit of weight.
    targets = is_correct / np.maximum(np.bincount(example_indices, is_correct), 1)[example_indices]

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = features @ weights
        logprobs = normalize_log_odds(example_ids, log_odds)
        offsets = weights - initial_weights
        loss = (log_odds - logprobs)[starts].sum() - targets @ log_odds + L2_PENALTY * offsets @ offsets
        return loss, (np.exp(logprobs) - targets) @ features + 2 * L2_PENALTY * offsets

    return minimize(compute_loss_and_gradient, initial_weights, jac=True, method="L-BFGS-B").x


def compute_calibration_error(probabilities: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error of `probabilities` against `is_correct`, over bins of equal width."""
    bins = np.minimum(probabilities * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, probabilities - is_correct)).sum() / max(len(is_correct), 1))
