"""Computes the summary of an audit of examples from its tables."""

from typing import Any

import numpy as np

from lmextract.data import compute_wilson_interval

from ..membership import summarize_membership
from ..near_verbatim import MAX_EDIT_FRACTION
from ..summary import ExampleCounts, ExamplesControlSummary, ExamplesReferenceSummary


def count_examples(table: Any) -> ExampleCounts:
    """Return the number of rows of `table`, and how many of them the model reproduces."""
    reproduced_count = int(table["greedy"].to_numpy().sum())
    return {
        "count": len(table),
        "reproduced": reproduced_count,
        "leaked": int(table["leaked"].to_numpy().sum()),
        "rate": reproduced_count / len(table),
        "rate_interval": list(compute_wilson_interval(reproduced_count, len(table))),
        "expected_in_draws": float(table["chance"].to_numpy().sum()),
    }


def summarize_reference(table: Any) -> ExamplesReferenceSummary | None:
    """Return how many rows of `table` the reference reproduces, and how many only the model does."""
    if "reference_greedy" not in table.column_names:
        return None
    by_model = table["greedy"].to_numpy()
    by_reference = table["reference_greedy"].to_numpy()
    return {"reproduced": int(by_reference.sum()), "added": int((by_model & ~by_reference).sum())}


def count_near_verbatim(table: Any) -> int | None:
    """Return how many rows of `table` have a near-verbatim match, or None if none was searched for."""
    if "edit_distance" not in table.column_names:
        return None
    lengths = table["suffix"].combine_chunks().value_lengths().to_numpy()
    return int(np.sum(table["edit_distance"].to_numpy() <= MAX_EDIT_FRACTION * lengths))


def summarize_controls(table: Any, control_table: Any | None) -> ExamplesControlSummary | None:
    """Return the counts of `control_table`, and how well each membership score separates `table` from it."""
    if control_table is None:
        return None
    separation = summarize_membership(table, control_table)
    return {**count_examples(control_table), "membership": separation["membership"], "reversed": separation["reversed"]}
