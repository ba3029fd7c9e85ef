import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmextract.mia import compute_membership_scores, compute_reference_scores, compute_roc_metrics


def average_lowest_fifth(values):
    return np.mean(sorted(values)[: max(1, len(values) // 5)])


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6))
def test_membership_scores_match_definitions(lengths):
    rng = np.random.default_rng(sum(lengths))
    logprobs = [-rng.exponential(size=length) for length in lengths]
    z_scores = [-rng.exponential(size=length) for length in lengths]
    texts = ["ab" * length for length in lengths]
    actual = compute_membership_scores(np.array(lengths), np.concatenate(logprobs), np.concatenate(z_scores), texts)
    for index, text in enumerate(texts):
        expected = {
            "loss": logprobs[index].mean(),
            "zlib": logprobs[index].mean() / len(zlib.compress(text.encode())),
            "min_k": average_lowest_fifth(logprobs[index]),
            "min_k_plus": average_lowest_fifth(z_scores[index]),
        }
        assert {name: scores[index] for name, scores in actual.items()} == pytest.approx(expected)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6))
def test_reference_scores_match_definitions(lengths):
    rng = np.random.default_rng(sum(lengths))
    all_log_ratios = [rng.normal(size=length) for length in lengths]
    argmax_masks = [rng.random(length) < 0.7 for length in lengths]
    actual = compute_reference_scores(np.array(lengths), np.concatenate(all_log_ratios), np.concatenate(argmax_masks))
    for index, (log_ratios, is_argmax) in enumerate(zip(all_log_ratios, argmax_masks, strict=True)):
        increase = log_ratios[~is_argmax & (log_ratios > 0)].sum()
        decrease = -log_ratios[~is_argmax & (log_ratios < 0)].sum()
        window_sizes = [min(size, len(log_ratios)) for size in range(2, 41)]
        expected = {
            "reference": log_ratios.mean(),
            "error_zone": 2 if is_argmax.all() else increase / (increase + decrease),
            "windows": np.mean([np.mean(np.convolve(log_ratios, np.ones(size), "valid") > 0) for size in window_sizes]),
        }
        assert {name: scores[index] for name, scores in actual.items()} == pytest.approx(expected)


@pytest.mark.parametrize("control_count", [1, 150, 2500])
def test_roc_metrics_match_brute_force_with_ties(control_count):
    rng = np.random.default_rng(control_count)
    members = rng.normal(1.5, size=300).round(1)
    controls = rng.normal(size=control_count).round(1)

    def find_highest_tpr(max_fpr):
        thresholds = [threshold for threshold in [*members, np.inf] if (controls >= threshold).mean() <= max_fpr]
        return max((members >= threshold).mean() for threshold in thresholds)

    expected = {
        "auc": (np.sign(members[:, None] - controls).mean() + 1) / 2,
        "tpr_at_1_percent": find_highest_tpr(0.01),
        "tpr_at_0_1_percent": find_highest_tpr(0.001),
    }
    assert compute_roc_metrics(members, controls).to_dict() == pytest.approx(expected)
