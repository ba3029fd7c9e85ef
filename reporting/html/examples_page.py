"""The report of an audit of examples."""

from collections import Counter
from typing import Any

import numpy as np

from lmextract.audit import Audit, format_membership_rows
from lmextract.data import TextTokenizer

from ..loading import get_leak_mask, get_summary
from ..text_summary import format_count
from .charts import build_roc_chart, build_sampling_chart
from .figures import format_audit_figures, format_redacted_audit_figures, format_title
from .guidance import explain_examples
from .highlighting import build_diff_row, build_shaded_row, describe_first_mismatch, find_first_mismatch
from .verdict import build_verdict
from .view_model import ReportEntry, ReportPage, build_views


def build_examples_page(audit: Audit) -> ReportPage:
    """Return the page of an `audit` of examples. Those that only this model reproduces come first."""
    table = audit.table()
    summary = get_summary(audit)
    tokenizer = TextTokenizer(audit.checkpoint)
    columns = {name: table[name].to_numpy() for name in table.column_names}
    columns["leaked"] = get_leak_mask(table)
    if "offset" in columns:  # NumPy would convert a column with nulls to floats.
        columns["offset"] = np.array(table["offset"].to_pylist())

    is_model_only = columns["greedy"] & ~columns.get("reference_greedy", np.False_)
    order = np.lexsort((-columns["logprob"], -columns["chance_a_draw"], ~columns["greedy"], ~is_model_only))
    entries = []
    occurrence_counts = Counter[int]()  # An example has one row for each of its secrets.
    for index in order:
        row = {name: column[index] for name, column in columns.items()}
        example_id = int(row["example_id"])
        occurrence_counts[example_id] += 1
        key = str(example_id) if occurrence_counts[example_id] == 1 else f"{example_id}.{occurrence_counts[example_id]}"
        entries.append(_build_entry(tokenizer, key, row, summary["draws"]))

    if summary["control"]:
        chart = build_roc_chart(table, audit.table("control"))
    else:
        chart = build_sampling_chart(columns["chance_a_draw"], summary["subject"])
    return ReportPage(
        title=format_title("Audit of", audit),
        verdict=build_verdict(audit),
        figures=format_audit_figures(audit),
        redacted_figures=format_redacted_audit_figures(audit),
        guidance=explain_examples(summary),
        shaded_text="the true text",
        entries=entries,
        views=build_views(entries, "all, by descending risk", summary["subject"]),
        chart=chart,
        membership_table=format_membership_rows(summary),
    )


def _build_entry(tokenizer: TextTokenizer, key: str, row: dict[str, Any], sample_count: int) -> ReportEntry:
    """Return the entry for one `row` of `audit.parquet`, with its closest guess if that differs from the suffix."""
    suffix = row["suffix"]
    notes = [
        f"log-prob {row['logprob']:.2f}",
        f"probability {row['chance']:.1%} in {format_count(sample_count, 'sample')}",
    ]
    if "reference_greedy" in row:
        reproduction = ", which also reproduces it" if row["reference_greedy"] else ""
        notes.append(f"log-prob {row['reference_logprob']:.2f} under the reference{reproduction}")

    has_guess = bool(row.get("edit_distance"))
    prediction = row["guess"] if has_guess else row["likeliest"]
    first_mismatch = find_first_mismatch(suffix, prediction)
    rows = [
        build_shaded_row(tokenizer, "truth", suffix, row["token_logprobs"], row["likeliest"] != suffix, first_mismatch)
    ]
    if has_guess:
        notes.append(f"edit distance {row['edit_distance']:,}, longest matching run {row['longest_run']:,}")
        rows.append(build_diff_row(tokenizer, "guess", prediction, suffix))

    locations = []
    if row.get("source"):
        locations.append(row["source"] if row["offset"] is None else f"{row['source']}, character {row['offset']}")
    non_greedy_category = "leaked by sampling" if row["leaked"] else "not reproduced"
    return ReportEntry(
        key,
        category="reproduced" if row["greedy"] else non_greedy_category,
        is_leak=bool(row["leaked"]),
        notes=notes,
        locations=locations,
        prompt=tokenizer.decode_prompt_tail(row["prefix"]),
        rows=rows,
        mismatch_note=describe_first_mismatch(tokenizer, suffix, prediction),
    )
