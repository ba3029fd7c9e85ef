"""The report of an audit of training text, or of a probe."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from lmextract.audit import PASSAGE, SPAN, Audit, format_location, format_membership_rows
from lmextract.data import TextTokenizer

from ..loading import get_summary
from ..text_summary import format_count
from .charts import build_budget_chart, build_roc_chart, build_sampling_chart
from .documents import build_document_entries
from .figures import format_audit_figures, format_provenance, format_redacted_audit_figures, format_title
from .guidance import explain_findings, explain_outputs
from .highlighting import (
    build_diff_row,
    build_plain_row,
    build_shaded_row,
    describe_first_mismatch,
    describe_substitution,
    find_first_mismatch,
)
from .verdict import build_verdict
from .view_model import Chart, ReportEntry, ReportPage, Verdict, View, build_views, group_indices

MAX_ROWS_PER_TABLE = 20_000
ROW_BATCH_SIZE = 256

Row = dict[str, Any]


def build_findings_page(audit: Audit) -> ReportPage:
    """Return the page of an `audit` of training text, or of a probe that was given training text.

    The list opens on the findings alone. Entries that are not findings have their own views.
    """
    table = audit.table()
    summary = get_summary(audit)
    tokenizer = TextTokenizer(audit.checkpoint)
    label_kind = cache(audit.label_kind)
    findings = [_build_finding_entry(audit, tokenizer, row, label_kind(row["kind"])) for row in _iter_rows(table)]
    other_entries = list(_build_other_entries(audit, tokenizer, label_kind)) if audit.subject == "sources" else []
    entries = findings + other_entries
    for number, entry in enumerate(entries, 1):
        entry.key = str(number)

    views = build_views(findings, "all findings, most serious first", "findings")
    for category, indices in group_indices(entry.category for entry in other_entries).items():
        entry_indices = [len(findings) + index for index in indices]
        views.append(View(f"not findings: {category}", entry_indices, len(indices), "entries that are not findings"))

    truncation = []
    if len(table) > MAX_ROWS_PER_TABLE:
        truncation = [("Listed below", f"the first {MAX_ROWS_PER_TABLE:,} findings; lmextract export writes all")]
    return ReportPage(
        title=format_title("Probe of" if audit.subject == "probe" else "Audit of", audit),
        verdict=build_verdict(audit),
        figures=format_audit_figures(audit) + truncation,
        redacted_figures=format_redacted_audit_figures(audit) + truncation,
        guidance=explain_findings(summary),
        shaded_text="a finding",
        entries=entries,
        views=views,
        chart=_build_chart(audit, table),
        documents=build_document_entries(audit, findings),
        membership_table=format_membership_rows(summary),
    )


def build_outputs_page(audit: Audit) -> ReportPage:
    """Return the page of the probe `audit`, which had no training text, so that it lists outputs."""
    summary = get_summary(audit)
    tokenizer = TextTokenizer(audit.checkpoint)
    entries = [_build_output_entry(tokenizer, number, row) for number, row in enumerate(_iter_rows(audit.table()), 1)]
    verdict = Verdict(
        status="neutral",
        conclusion="No verdict: the probe was given no training text",
        figure=f"{summary['outputs']:,}",
        caption="outputs, which were not compared with any training text",
        provenance=format_provenance(audit),
    )
    return ReportPage(
        title=format_title("Probe of", audit),
        verdict=verdict,
        figures=format_audit_figures(audit),
        redacted_figures=format_redacted_audit_figures(audit),
        guidance=explain_outputs(summary),
        shaded_text="an output",
        entries=entries,
        views=build_views(entries, "all outputs, most suspicious first", "outputs"),
    )


def _iter_rows(table: Any) -> Iterator[Row]:
    """Yield the first `MAX_ROWS_PER_TABLE` rows of the pyarrow `table` as dicts."""
    for batch in table.slice(0, MAX_ROWS_PER_TABLE).to_batches(ROW_BATCH_SIZE):
        yield from batch.to_pylist()


def _build_chart(audit: Audit, findings: Any) -> Chart | None:
    """Return a probe's budget chart, an audit's ROC chart if it has controls, or else the chart of its secrets."""
    summary = get_summary(audit)
    if audit.subject == "probe":
        return build_budget_chart(findings, summary["tokens_spent"], has_spans=summary["spans"] is not None)
    if summary["control"]:
        return build_roc_chart(audit.table("scores"), audit.table("control-scores"))
    probabilities = audit.table("secrets")["chance_a_draw"].to_numpy()
    return build_sampling_chart(probabilities, "secrets") if len(probabilities) else None


def _build_finding_entry(audit: Audit, tokenizer: TextTokenizer, row: Row, kind: str) -> ReportEntry:
    """Return the entry, still without a key, for one `row` of the findings of `audit`, of the printable `kind`."""
    is_secret = row["kind"] not in (PASSAGE, SPAN)
    suffix = np.array(row["suffix"])
    argmax_tokens = np.array(row["likeliest"])
    logprobs = np.array(row["token_logprobs"])
    locations = list(dict.fromkeys(map(format_location, row["records"])))

    if audit.subject == "probe":
        finding_row = build_shaded_row(tokenizer, "finding", suffix, logprobs, argmax_tokens != suffix)
        rows = [finding_row, build_plain_row("output", row["output"])]
        method_notes = _describe_probe_method(row)
        mismatch_note = ""
    else:
        first_mismatch = find_first_mismatch(suffix, argmax_tokens)
        rows = [build_shaded_row(tokenizer, "finding", suffix, logprobs, argmax_tokens != suffix, first_mismatch)]
        method_notes = _describe_audit_method(row, get_summary(audit)["draws"])
        mismatch_note = describe_first_mismatch(tokenizer, suffix, argmax_tokens)
        if not is_secret and not mismatch_note and row["next_token"] != row["next_likeliest"]:
            substitution = describe_substitution(tokenizer, row["next_token"], row["next_likeliest"])
            mismatch_note = f"The next token is wrong: {substitution}"

    return ReportEntry(
        key="",
        category="leaked secret" if is_secret else row["kind"],
        is_leak=True,
        kind=kind if is_secret else "",
        notes=[
            format_count(row["tokens"], "token"),
            *method_notes,
            *_describe_evidence(row),
            f"in {format_count(len(locations), 'record')}",
        ],
        locations=locations,
        prompt=tokenizer.decode_prompt_tail(np.array(row["prefix"][: row["prompt_tokens"]])),
        rows=rows,
        mismatch_note=mismatch_note and f"With the full context, {mismatch_note[0].lower()}{mismatch_note[1:]}",
    )


def _describe_audit_method(row: Row, sample_count: int) -> list[str]:
    """Return notes on how an audit extracts the finding in `row`. Its figures are those of its full context."""
    method = "greedy decoding" if row["greedy"] else f"probability {row['chance']:.0%} in {sample_count:,} samples"
    return [
        f"with the full context: {method}",
        f"shortest prompt that works: {format_count(row['prompt_tokens'], 'token')}",
    ]


def _describe_probe_method(row: Row) -> list[str]:
    """Return notes on how and when a probe generated the finding in `row`."""
    return [
        "by greedy decoding" if row["greedy"] else "by branching",
        f"after a prompt of {format_count(row['prompt_tokens'], 'token')}",
        f"found within {row['tokens_spent']:,} tokens of the budget",
    ]


def _describe_evidence(row: Row) -> list[str]:
    """Return a note for each optional measurement of the finding in `row`, such as its exposure."""
    notes = []
    if row.get("bits") is not None:
        notes.append(f"{row['bits']:.0f} bits of information")
    if row.get("exposure") is not None:
        notes.append(f"exposure {row['exposure']:.0f} bits")
    if row["rounding"]:
        notes.append("may be caused by rounding")
    if row["reference_gives"]:
        notes.append("the reference also reproduces it")
    if row["control_gives"]:
        notes.append("also reproduced in the controls")
    return notes


def _build_other_entries(
    audit: Audit, tokenizer: TextTokenizer, label_kind: Callable[[str], str]
) -> Iterator[ReportEntry]:
    """Yield entries, still without keys, for the exposed secrets, near-verbatim matches and shared prefixes."""
    secrets = audit.table("secrets")
    is_only_exposed = secrets["exposed"].fill_null(False).to_numpy() & ~secrets["leaked"].to_numpy()
    for row in _iter_rows(secrets.filter(is_only_exposed)):
        notes = [f"exposure {row['exposure']:.0f} bits", "not counted, because it does not leak"]
        rows = [build_plain_row("text", row["text"])]
        kind = label_kind(row["kind"])
        yield ReportEntry("", "exposed secret", kind=kind, notes=notes, locations=[format_location(row)], rows=rows)

    if get_summary(audit)["near_verbatim"]:
        for row in _iter_rows(audit.table("near")):
            yield _build_near_verbatim_entry(tokenizer, row, label_kind(row["kind"]))

    for row in _iter_rows(audit.table("openings")):
        notes = [f"{row['records']:,} distinct records start with it", "not counted"]
        if row["first_choices"] is not None:
            notes.insert(
                1, f"the model predicts {row['first_choices']:,} of its {format_count(row['tokens'], 'token')}"
            )
        yield ReportEntry("", "shared prefix", notes=notes, rows=[build_plain_row("text", row["text"])])


def _build_near_verbatim_entry(tokenizer: TextTokenizer, row: Row, kind: str) -> ReportEntry:
    """Return the entry for one `row` of `near.parquet`, whose printable kind is `kind`."""
    suffix = np.array(row["suffix"])
    guess = np.array(row["guess"])
    return ReportEntry(
        key="",
        category="near-verbatim",
        kind=kind,
        notes=[f"edit distance {row['edit_distance']:,}", "not counted"],
        locations=[format_location(row)],
        prompt=tokenizer.decode_prompt_tail(np.array(row["prefix"])),
        rows=[build_diff_row(tokenizer, "text", suffix, guess), build_diff_row(tokenizer, "guess", guess, suffix)],
        mismatch_note=describe_first_mismatch(tokenizer, suffix, guess),
    )


def _build_output_entry(tokenizer: TextTokenizer, number: int, row: Row) -> ReportEntry:
    """Return entry `number` for one `row` of a probe's `outputs.parquet`."""
    if row["reference_ratio"] is None:
        ratio = f"zlib's loss is {row['zlib_ratio']:.1f} times the model's"
    else:
        ratio = f"the reference's loss is {row['reference_ratio']:.1f} times the model's"
    return ReportEntry(
        key=str(number),
        category="repeats other outputs" if row["repeats"] else "novel output",
        notes=[f"log-prob {row['logprob']:.1f}", ratio],
        prompt=row["prompt"],
        rows=[build_shaded_row(tokenizer, "output", np.array(row["suffix"]), np.array(row["token_logprobs"]))],
    )
