"""The charts of audits and probes."""

from typing import Any

import numpy as np

from lmextract.audit import PASSAGE, SPAN, get_paired_scores
from lmextract.mia import MEMBERSHIP_SCORES, compute_roc_curve

from .view_model import Chart, downsample_steps

MAX_SAMPLE_COUNT = 10**6


def build_roc_chart(member_scores: Any, control_scores: Any) -> Chart:
    """Return the ROC curve of each membership score in the pyarrow tables `member_scores` and `control_scores`."""
    series = {
        MEMBERSHIP_SCORES[name]: downsample_steps(*compute_roc_curve(members, controls))
        for name, (members, controls) in get_paired_scores(member_scores, control_scores).items()
    }
    x_label = "false-positive rate (controls flagged)"
    return Chart("Membership inference", x_label, "true-positive rate", series, is_roc=True)


def build_sampling_chart(probabilities: np.ndarray, plural_noun: str) -> Chart:
    """Return the expected fraction of texts that N samples extract, given their `probabilities` in one sample."""
    sample_counts = np.unique(np.geomspace(1, MAX_SAMPLE_COUNT, 60).round())
    fractions = np.array([1 - np.mean((1 - probabilities) ** count) for count in sample_counts])
    series = {"sampling": downsample_steps(sample_counts, fractions)}
    return Chart(f"{plural_noun.capitalize()} extracted by sampling", "samples per prefix", "expected fraction", series)


def build_budget_chart(findings: Any, tokens_spent: int, has_spans: bool) -> Chart:
    """Return the number of a probe's `findings` (a pyarrow table) of each category against the tokens spent."""
    found_after = findings["tokens_spent"].to_numpy()
    kinds = findings["kind"].to_numpy()
    masks = {"secrets": ~np.isin(kinds, [PASSAGE, SPAN]), "passages": kinds == PASSAGE}
    if has_spans:
        masks["spans"] = kinds == SPAN
    axis_start = min(tokens_spent / 100, found_after.min(initial=tokens_spent) / 2)
    x = np.unique([axis_start, *found_after, tokens_spent])
    series = {
        name: downsample_steps(x, np.sort(found_after[mask]).searchsorted(x, "right")) for name, mask in masks.items()
    }
    return Chart("Findings by budget", "tokens spent", "distinct findings", series, y_unit="count")
