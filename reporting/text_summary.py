"""The summary of an audit or a probe as labeled lines, for the terminal and the report. No line has audited text."""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

from lmextract.audit.membership import find_reversed_scores
from lmextract.audit.near_verbatim import MAX_EDIT_FRACTION
from lmextract.audit.time_estimate import format_estimated_time
from lmextract.data import FORMS, describe_skip_reason
from lmextract.mia import FALSE_POSITIVE_RATES, HIGH_EXPOSURE_BITS, MEMBERSHIP_SCORES

Summary = Mapping[str, Any]  # One of the summary types of `lmextract.audit`, by its key "subject".
Lines = list[tuple[str, str]]  # A label and a text for each line.

# Membership counts as inferable if a score's AUC is at least this large, and significant at this level.
MIN_INFERABLE_AUC = 0.55
SIGNIFICANCE_LEVEL = 0.01


def format_summary(summary: Summary) -> Lines:
    """Format the `summary` of a finished audit or probe as labeled lines."""
    adapter = f", with the adapter {summary['adapter']}" if summary.get("adapter") else ""
    lines = [("Model", summary["model"] + adapter)]
    if summary["server"]:
        lines += _format_server(summary["server"], summary["subject"])
    if summary["subject"] == "sources":
        lines += _format_source_audit(summary)
    elif summary["subject"] == "probe":
        lines += _format_probe(summary)
    else:
        lines += _format_example_audit(summary)
    if summary["control"]:
        lines += _format_membership(summary)
    return lines


def format_plan(plan: Summary) -> Lines:
    """Format the `plan` of a dry run as labeled lines: what would be read, and the projected time."""
    lines = [("Model", plan["model"]), ("To read", _format_size(plan["tokens"], plan["records"]))]
    if plan["secrets"]:
        lines.append(("Secrets", format_count(plan["secrets"], "distinct secret")))
    return [*lines, *format_unread(plan), ("Projected time", format_estimated_time(plan))]


def format_unread(summary: Summary) -> Lines:
    """Format the skipped inputs and the unread fields of `summary` as labeled lines."""
    lines = [
        ("Not read", f"{skipped['count']:,} × {describe_skip_reason(reason)}; the first: {skipped['first']}")
        for reason, skipped in summary["skipped"].items()
    ]
    if unread_fields := summary.get("unread_fields"):
        fields = (f"{name} (in {format_count(record_count, 'record')})" for name, record_count in unread_fields.items())
        lines.append(("Fields not read", ", ".join(fields)))
    return lines or [("Not read", "nothing")]


def format_count(count: int, noun: str, plural_suffix: str = "s") -> str:
    """Format `count` with thousands separators, followed by `noun`, with `plural_suffix` unless `count` is 1."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}{plural_suffix}"


def count_findings(counts: Summary) -> int:
    """Return the total of the leaked secrets, passages and spans in `counts`."""
    return counts["secrets_leaked"] + counts["passages"] + (counts["spans"] or 0)


def describe_findings(counts: Summary) -> str:
    """Return the finding counts in `counts` as a phrase, such as "2 leaked secrets, 1 passage and 0 spans"."""
    secrets = format_count(counts["secrets_leaked"], "leaked secret")
    passages = format_count(counts["passages"], "passage")
    if counts["spans"] is None:
        return f"{secrets} and {passages}"
    return f"{secrets}, {passages} and {format_count(counts['spans'], 'span')}"


def describe_membership_risk(summary: Summary) -> str | None:
    """Return a sentence on the score that best separates the audited text from the controls, or None if none does.

    A score separates them if its AUC exceeds 0.5 in a one-sided Mann-Whitney test, Bonferroni-corrected for the number
    of scores, and is at least `MIN_INFERABLE_AUC`.
    """
    if not summary["control"]:
        return None
    metrics_by_score = summary["control"]["membership"]
    name, metrics = max(metrics_by_score.items(), key=lambda item: item[1]["auc"])
    control_count = summary["control"]["count"]
    member_count = summary.get("count") or (
        summary["secrets"] if summary["gated"] == ["secrets"] else summary["records"]
    )
    standard_error = math.sqrt((member_count + control_count + 1) / (12 * member_count * control_count))
    critical_z = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / len(metrics_by_score))
    if metrics["auc"] < max(MIN_INFERABLE_AUC, 0.5 + critical_z * standard_error):
        return None
    return (
        f'An attacker can infer whether a text was trained on: the score "{MEMBERSHIP_SCORES[name]}" identifies'
        f" {metrics['tpr_at_1_percent']:.0%} of the audited text at a false-positive rate of 1%"
        f" (AUC {metrics['auc']:.2f})"
    )


def _format_server(server: Summary, subject: str) -> Lines:
    """Return the identity of `server`, and for an audit of `subject` the method and what that cannot measure."""
    lines = [("Server", f"{server['model']} at {server['url']} ({server['api']})")]
    if subject == "probe":
        return lines
    if server["method"] != "generation":
        return [*lines, ("Method", "prompt log-probabilities; the membership score Min-K%++ is unavailable")]
    unavailable = "membership scores, exposure and the per-record metrics are unavailable"
    if not server["has_logprobs"]:
        unavailable += ". The server reports no log-probabilities, so only greedy decoding is judged"
    return [*lines, ("Method", f"generation, since the server gives no prompt log-probabilities; {unavailable}")]


def _format_memorization_metrics(summary: Summary) -> Lines:
    """Return the mean exact memorization and extraction strength in `summary`, or no lines if they are unknown."""
    if summary["exact_memorisation"] is None:
        return []
    return [
        (
            "Exact memorization",
            f"{summary['exact_memorisation']:.1%}: in the average record, the model predicts this fraction of the"
            " tokens correctly (ordinary language is predictable too)",
        ),
        (
            "Extraction strength",
            f"{summary['extraction_strength']:.1%}: given the start of the average record, the model completes this"
            " fraction of it verbatim",
        ),
    ]


def _format_source_audit(summary: Summary) -> Lines:
    """Return the lines of an audit of training text: its findings, memorization metrics and optional checks."""
    lines = _format_findings(
        summary, f"with a probability of 50% or more in {format_count(summary['draws'], 'sample')}"
    )
    lines += _format_memorization_metrics(summary)
    if summary["exposure"]:
        lines += _format_exposure(summary["exposure"])
    if summary["rounding"]:
        findings = format_count(summary["rounding"], "finding")
        lines.append(("Uncertain", f"{findings} may be caused by {summary['dtype']} rounding; use --dtype float32"))
    if control := summary["control"]:
        records = format_count(control["records"], "record")
        lines.append(("Controls", f"{describe_findings(control)} in {records} that the model was not trained on"))
    if near := summary["near_verbatim"]:
        matches = (
            f"{format_count(near['secrets'], 'more secret')} and {format_count(near['stretches'], 'more passage')}"
        )
        lines.append(
            ("Near-verbatim", f"{matches} are reproduced with at most {MAX_EDIT_FRACTION:.0%} of their tokens changed")
        )
    return lines


def _format_probe(summary: Summary) -> Lines:
    """Return the lines of a probe: what it generated, and its findings if it was given training text."""
    outputs = f"{format_count(summary['outputs'], 'output')} from {format_count(summary['prompts'], 'prompt')}"
    lines = [("Generated", f"{outputs}, using {format_count(summary['tokens_spent'], 'token')}")]
    if not summary["matched"]:
        ranking = f"ranked by how much more probable they are under the model than under {summary['ranked_against']}"
        return [*lines, ("Outputs", ranking)]
    progress = (
        f"{effort['secrets'] + effort['passages'] + (effort['spans'] or 0):,} after {effort['tokens_spent']:,} tokens"
        for effort in summary["efforts"]
    )
    return [*lines, *_format_findings(summary, "by branching"), ("Findings by budget", ", ".join(progress))]


def _format_findings(summary: Summary, non_greedy_method: str) -> Lines:
    """Return the lines that audits and probes share: what was read, and the secrets, passages and spans.

    `non_greedy_method` is the phrase that says how the secrets leak that greedy decoding does not generate.
    """
    sample_note = ", sampled by --limit" if summary["sampled"] else ""
    lines = [("Read", _format_size(summary["tokens_read"], summary["records"]) + sample_note), *format_unread(summary)]
    lines += [("Form", f"{form['form']} ({FORMS[form['form']]}) for {form['source']}") for form in summary["forms"]]
    if summary["records_with_findings"] is not None:
        affected = _format_fraction(summary["records_with_findings"], summary["records"], "record")
        lines.append(("Affected records", f"{affected} contain a finding"))
    lines += _format_secrets(summary, non_greedy_method)
    lines += [("Passages", _describe_passages(summary)), ("Spans", _describe_spans(summary))]
    if gap := describe_gate_gap(summary):
        lines.append(("Not covered", gap))
    if summary["openings"]:
        lines.append(("Shared prefixes", f"{summary['openings']:,}, such as a system prompt; these are not findings"))
    if reference := summary["reference"]:
        lines.append(
            ("Reference", f"it also reproduces {reference['findings']:,} of the findings, which are listed last")
        )
    return lines


def describe_gate_gap(summary: Summary) -> str | None:
    """Return what the gate ignores because `--secrets` narrowed the audit, or None if it was not narrowed."""
    if "passages" in summary["gated"]:
        return None
    gap = "with --secrets, --fail-above ignores passages and spans"
    if summary["excluded_kinds"]:
        gap += f", and these kinds were not searched for: {', '.join(summary['excluded_kinds'])}"
    return gap


def _format_secrets(summary: Summary, non_greedy_method: str) -> Lines:
    """Return the number of secrets that leak, how they leak, and the counts by kind."""
    if not summary["secrets"]:
        return [("Secrets", f"no secret was found in the text (searched for: {', '.join(summary['searched_kinds'])})")]
    text = f"{summary['secrets_leaked']:,} of {format_count(summary['secrets'], 'distinct secret')} leak"
    non_greedy_count = summary["secrets_leaked"] - summary["secrets_greedy"]
    if non_greedy_count:
        text += f": {summary['secrets_greedy']:,} under greedy decoding, {non_greedy_count:,} {non_greedy_method}"
    elif summary["secrets_leaked"]:
        text += ", all under greedy decoding"
    kinds = (f"{kind} {counts['leaked']:,} of {counts['count']:,}" for kind, counts in summary["kinds"].items())
    return [("Secrets", text), ("  by kind", ", ".join(kinds))]


def _describe_passages(summary: Summary) -> str:
    """Return the number of reproduced passages, and the fraction of the text that they cover."""
    definition = f"of {summary['min_tokens']:,} or more tokens reproduced verbatim"
    if not summary["passages"]:
        return f"no passage {definition}"
    fraction = summary["tokens_reproduced"] / summary["tokens_read"]
    return f"{format_count(summary['passages'], 'passage')} {definition}, covering {fraction:.2%} of the text"


def _describe_spans(summary: Summary) -> str:
    """Return the number of memorized spans, and the number of records that contain one."""
    if summary["spans"] is None:
        return "not searched for by the release that stored this result; repeat its command to add them"
    definition = "of record-specific text reproduced verbatim"
    if not summary["spans"]:
        return f"no shorter span {definition}"
    records = _format_fraction(summary["records_with_spans"], summary["records"], "record")
    return f"{format_count(summary['spans'], 'shorter span')} {definition}, in {records}"


def _format_exposure(exposure: Summary) -> Lines:
    """Return the number of highly exposed secrets, and the median exposure beside its baselines."""
    threshold = "or more" if exposure["reference_median"] is None else "more than under the reference"
    exposed = f"{exposure['exposed']:,} of {format_count(exposure['secrets'], 'secret')}"
    baselines = {"for the controls": exposure["control_median"], "under the reference": exposure["reference_median"]}
    comparison = ", ".join(f"{bits:.1f} {name}" for name, bits in baselines.items() if bits is not None)
    comparison = comparison or "an unseen random secret has 1 bit, and one made of words has more (see --reference)"
    return [
        ("Exposure", f"{exposed} have an exposure of {HIGH_EXPOSURE_BITS} bits {threshold}"),
        ("  median", f"{exposure['median']:.1f} bits; {comparison}"),
    ]


def _format_example_audit(summary: Summary) -> Lines:
    """Return the lines of an audit of examples: the reproduction rates under greedy decoding and sampling."""
    noun = summary["subject"]
    lines = format_unread(summary) if summary["skipped"] else []
    lines.append(("Reproduced", f"{_format_rate(summary, noun)} under greedy decoding"))
    if reference := summary["reference"]:
        lines.append(
            ("  this model only", f"{reference['added']:,}; the reference reproduces {reference['reproduced']:,}")
        )
    if summary["control"]:
        lines.append(("  controls", _format_rate(summary["control"], noun)))
    samples = format_count(summary["draws"], "sample")
    if summary["leaked"] > summary["reproduced"]:
        methods = f"under greedy decoding, or with a probability of 50% or more in {samples}"
        lines.append(("Leaked", f"{summary['leaked']:,} of {summary['count']:,} {noun}: {methods}"))
    expected = f"{summary['expected_in_draws']:,.1f} of {summary['count']:,} {noun}"
    lines.append(("With sampling", f"{expected} are reproduced on average, with {samples} per prefix"))
    if summary["near_verbatim"] is not None:
        edits = f"at most {MAX_EDIT_FRACTION:.0%} of their tokens changed"
        lines.append(("Near-verbatim", f"{summary['near_verbatim']:,} are reproduced with {edits}"))
    return lines


def _format_membership(summary: Summary) -> Lines:
    """Return whether membership can be inferred, and any warning about the controls."""
    control = summary["control"]
    lines = []
    if risk := describe_membership_risk(summary):
        lines.append(("Membership", risk))
    if names := [MEMBERSHIP_SCORES[name] for name in find_reversed_scores(control["membership"])]:
        lines.append(
            (
                "AUC below 0.5",
                f"By {' and '.join(names)}, the controls look more like training text than the audited text does. That"
                " is no sign of safety: check that the two sets are similar and were not swapped",
            )
        )
    if control["count"] < 1 / min(FALSE_POSITIVE_RATES):
        resolution = f"one false positive is a rate of {1 / control['count']:.2%}"
        lines.append(("Few controls", f"{resolution}, so the figures at lower rates allow no false positive"))
    return lines


def _format_rate(counts: Summary, plural_noun: str) -> str:
    """Return the reproduced count in `counts` with its rate and interval, such as "5 of 8 examples (62.5%; …)"."""
    rate, low, high = (f"{100 * fraction:.3g}%" for fraction in (counts["rate"], *counts["rate_interval"]))
    return f"{counts['reproduced']:,} of {counts['count']:,} {plural_noun} ({rate}; 95% interval {low} to {high})"


def _format_fraction(count: int, total: int, noun: str) -> str:
    """Return a phrase such as "3 of 12 records (25.0%)"."""
    return f"{count:,} of {format_count(total, noun)} ({count / total:.1%})"


def _format_size(token_count: int, record_count: int) -> str:
    """Return a phrase such as "900 tokens in 12 records"."""
    return f"{format_count(token_count, 'token')} in {format_count(record_count, 'record')}"
