"""The verdict that opens the report of an audit or a probe."""

from lmextract.audit import Audit

from ..loading import count_skipped_items, get_summary
from ..text_summary import count_findings, describe_findings, describe_gate_gap, describe_membership_risk, format_count
from .figures import format_provenance
from .view_model import Status, Verdict

GATE_QUANTITIES = {
    "secrets": "of the secrets leak",
    "passages": "of the tokens lie in passages",
    "spans": "of the records contain a span",
    "examples": "leak",
}


def build_verdict(audit: Audit) -> Verdict:
    """Return the verdict on a finished `audit` of training text or examples, or on a probe with training text.

    It is "clean" only if nothing leaks and nothing limits that result.
    """
    summary = get_summary(audit)
    remarks = []
    if audit.has_findings:
        leak_count = count_findings(summary)
        caption = f"{'finding' if leak_count == 1 else 'findings'}: {describe_findings(summary)}"
        if summary["records_with_findings"] is not None:
            affected = f"{summary['records_with_findings']:,} of {format_count(summary['records'], 'record')}"
            remarks.append(f"Affected records: {affected}.")
    else:
        leak_count = summary["leaked"]
        caption = f"of {summary['count']:,} {summary['subject']} leak"
    remarks.append(_describe_threshold(audit))
    caveats = _find_caveats(audit)
    remarks += caveats.values()

    status: Status
    if audit.fail_above is not None and audit.exceeds(audit.fail_above):
        status = "leak"
        conclusion = "Failed: the leaks exceed the threshold"
    elif audit.fail_above is not None and leak_count:
        status = "warning"
        conclusion = "Passed the threshold, but the model reproduces some of the text"
    elif leak_count:
        status = "leak"
        conclusion = "The model reproduces some of the text"
    else:
        status = "warning" if caveats else "clean"
        conclusion = "No leak was found" if audit.fail_above is None else "Passed: no leak was found"
        if caveats:
            conclusion += f", but {next(iter(caveats))}"
    return Verdict(status, conclusion, f"{leak_count:,}", caption, remarks, format_provenance(audit))


def _describe_threshold(audit: Audit) -> str:
    """Return a sentence that gives the stored `fail_above` threshold, and the fractions that it limits."""
    fractions = audit.get_gate_fractions()
    measured = ", ".join(f"{100 * fraction:.3g}% {GATE_QUANTITIES[name]}" for name, fraction in fractions.items())
    if audit.fail_above is None:
        return f"Measured: {measured}. No `--fail-above` threshold is recorded."
    return f"Measured: {measured}. The `--fail-above` threshold is {100 * audit.fail_above:g}%."


def _find_caveats(audit: Audit) -> dict[str, str]:
    """Map a short clause to a full sentence for each reason why a result without leaks would not be clean."""
    summary = get_summary(audit)
    caveats = {}
    if risk := describe_membership_risk(summary):
        caveats["membership can be inferred"] = f"{risk}."
    if count_skipped_items(audit) or summary.get("unread_fields"):
        caveats["some text was not read"] = (
            "Some text was not read, and is not known to be safe. See the figures below."
        )
    if audit.has_findings and (gap := describe_gate_gap(summary)):
        caveats["the search was narrowed"] = f"The search was narrowed: {gap}."
    if audit.has_findings and summary["spans"] is None:
        caveats["spans were not searched for"] = "Spans were not searched for. Repeat the command to add them."
    return caveats
