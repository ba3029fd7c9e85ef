"""How well each membership score separates the audited text from the controls."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lmextract.mia import MEMBERSHIP_SCORES, compute_membership_scores, compute_reference_scores, compute_roc_metrics

from .summary import MembershipSummary

MAX_REVERSED_AUC = 0.4  # Below this AUC, a score ranks the controls above the training text.


def compute_membership_columns(
    scores: np.ndarray, reference_token_scores: np.ndarray | None, sequences: list[np.ndarray], texts: list[str]
) -> dict[str, np.ndarray]:
    """Return a `score_*` column for each membership score, with a row for each of the token `sequences`.

    `scores` and `reference_token_scores` hold the `TOKEN_SCORES` of the concatenated sequences under the model and
    under the reference. `texts` holds the decoded sequences.
    """
    lengths = np.array([len(sequence) for sequence in sequences])
    has_z_scores = not np.isnan(scores["standard"]).all()  # A server reports too few log-probabilities for them.
    columns = compute_membership_scores(lengths, scores["logprob"], scores["standard"], texts)
    if reference_token_scores is not None:
        logprob_gains = scores["logprob"] - reference_token_scores["logprob"]
        is_argmax = scores["likeliest"] == np.concatenate(sequences)
        columns |= compute_reference_scores(lengths, logprob_gains, is_argmax)
    return {f"score_{name}": column for name, column in columns.items() if name != "min_k_plus" or has_z_scores}


def get_paired_scores(table: Any, control_table: Any) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the columns of `table` and of `control_table` for each membership score that they contain."""
    return {
        name: (table[f"score_{name}"].to_numpy(), control_table[f"score_{name}"].to_numpy())
        for name in MEMBERSHIP_SCORES
        if f"score_{name}" in table.column_names
    }


def summarize_membership(table: Any, control_table: Any) -> MembershipSummary:
    """Return the ROC metrics of each membership score, with `table` as members and `control_table` as non-members."""
    metrics = {
        name: compute_roc_metrics(*pair).to_dict() for name, pair in get_paired_scores(table, control_table).items()
    }
    return {"count": len(control_table), "membership": metrics, "reversed": find_reversed_scores(metrics)}


def find_reversed_scores(metrics: Mapping[str, Mapping[str, float]]) -> list[str]:
    """Return the names of the scores in `metrics` whose AUC is below `MAX_REVERSED_AUC`."""
    return [name for name, roc_metrics in metrics.items() if roc_metrics["auc"] < MAX_REVERSED_AUC]


def format_membership_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    """Format the membership metrics in `summary` as a header row and one row per score, or no rows without controls."""
    if not summary["control"]:
        return []
    rows = [["score", "AUC", "TPR at 1% FPR", "TPR at 0.1% FPR"]]
    for name, roc_metrics in summary["control"]["membership"].items():
        rows.append([MEMBERSHIP_SCORES[name], *(f"{value:.3f}" for value in roc_metrics.values())])
    return rows
