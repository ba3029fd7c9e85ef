"""Finds what is new, gone and shared between two audits, two probes or two runs on the same data."""

from pathlib import Path
from typing import Any

import numpy as np

from lmextract.audit import Audit
from lmextract.base import InputError, require, wrap_errors
from lmextract.data import Predictions, bootstrap_recalls, compute_percentile_interval, find_solved_examples
from lmextract.extraction import Run, load_or_compute_ranking
from lmextract.storage import describe_differences

from .changes import Change, Comparison, RateChange, compute_rate_change
from .finding_comparison import compare_findings
from .loading import Result, count_skipped_items, get_leak_mask, get_summary, open_result

SUBJECT_NAMES = {"sources": "an audit of training text", "examples": "an audit of examples", "probe": "a probe"}
REQUIRED_SETTINGS = ("text", "examples", "top_k", "top_p", "temperature", "form", "allow", "prompts")
REQUIRED_SUMMARY_KEYS = ("draws", "min_tokens", "budget")


def compare(before: str | Path | Result, after: str | Path | Result) -> Comparison:
    """Compare the finished results `before` and `after`, each given as a directory or as an open result.

    Raise `InputError` unless they are of one kind and tested the same data in the same way.
    """
    first = open_result(before)
    second = open_result(after)
    with wrap_errors(f"{first.path} or {second.path} is damaged", KeyError, TypeError):
        if isinstance(first, Run) and isinstance(second, Run):
            return _compare_runs(first, second)
        if isinstance(first, Audit) and isinstance(second, Audit):
            return _compare_audits(first, second)
    raise InputError(f"{first.path} and {second.path} are a run and an audit; compare two of one kind")


def _compare_runs(before: Run, after: Run) -> Comparison:
    """Compare the solved examples of two runs, or their first guesses if the true suffixes are unknown."""
    _check_same_conditions(before, after)
    guesses_before = load_or_compute_ranking(before).guesses
    guesses_after = load_or_compute_ranking(after).guesses
    if not before.has_suffixes:
        change = Change.from_items(_get_first_guesses(guesses_before), _get_first_guesses(guesses_after))
        return Comparison({"first guesses": change}, is_scored=False)

    answers = before.read_suffixes()
    solved_before = {example_id: example_id for example_id in find_solved_examples(guesses_before, answers).tolist()}
    solved_after = {example_id: example_id for example_id in find_solved_examples(guesses_after, answers).tolist()}
    recall_changes = bootstrap_recalls(guesses_after, answers) - bootstrap_recalls(guesses_before, answers)
    example_count = len(before)
    rate = RateChange(
        "in R@100",
        len(solved_before) / example_count,
        len(solved_after) / example_count,
        compute_percentile_interval(recall_changes),
    )
    return Comparison({"solved examples": Change.from_items(solved_before, solved_after, rate)})


def _get_first_guesses(guesses: Predictions) -> dict[tuple[int, bytes], int]:
    """Map the example id and the tokens of each example's highest-ranked guess to the example id."""
    first_guesses = guesses[np.unique(guesses.example_id, return_index=True)[1]]
    pairs = zip(first_guesses.example_id.tolist(), first_guesses.tokens, strict=True)
    return {(example_id, tokens.tobytes()): example_id for example_id, tokens in pairs}


def _compare_audits(before: Audit, after: Audit) -> Comparison:
    """Compare the findings of two audits or probes, or the leaked examples of two audits of examples."""
    for audit in (before, after):
        get_summary(audit)  # Raises if the audit is unfinished.
        require(audit.has_findings or audit.subject == "examples", f"the probe in {audit.path} had no `against`")
    subjects = f"{SUBJECT_NAMES[before.subject]} and {SUBJECT_NAMES[after.subject]}"
    require(before.subject == after.subject, f"{before.path} and {after.path} are {subjects}; compare two of one kind")
    _check_same_conditions(before, after)
    if before.has_findings:
        changes, coverage_gaps = compare_findings(before, after)
        return Comparison(changes, skipped=count_skipped_items(after), coverage_gaps=coverage_gaps)

    summary = get_summary(before)
    leaked_before = _get_leaked_examples(before)
    leaked_after = _get_leaked_examples(after)
    rate = compute_rate_change(f"of the {summary['subject']}", summary["count"], leaked_before, leaked_after)
    change = Change.from_items(leaked_before, leaked_after, rate)
    return Comparison({f"reproduced {summary['subject']}": change}, skipped=count_skipped_items(after))


def _get_leaked_examples(audit: Audit) -> dict[int | str, int]:
    """Map each example id that leaks in `audit`, or each secret if it tested secrets, to the example id."""
    table = audit.table()
    leaked_rows = table.filter(get_leak_mask(table))
    key_column = "secret" if get_summary(audit)["subject"] == "secrets" else "example_id"
    return dict(zip(leaked_rows[key_column].to_pylist(), leaked_rows["example_id"].to_pylist(), strict=True))


def _check_same_conditions(before: Result, after: Result) -> None:
    """Raise `InputError` if `before` and `after` differ in their data, or in a setting that decides what is tested."""
    mismatch = describe_differences(_get_conditions(before), _get_conditions(after))
    require(
        not mismatch,
        f"{before.path} and {after.path} were not tested in the same way ({mismatch}); repeat one with the data and"
        " options of the other",
    )


def _get_conditions(result: Result) -> dict[str, Any]:
    """Return the values that must be equal in two results. Otherwise an item could be gone because it was untested."""
    if isinstance(result, Run):
        data_hashes = (result.data["sha256"], result.data["answers_sha256"])
        return {"examples": data_hashes, "length": result.settings["suffix_length"]}
    summary = get_summary(result)
    conditions = {name: result.settings.get(name) for name in REQUIRED_SETTINGS}
    conditions |= {name: summary.get(name) for name in REQUIRED_SUMMARY_KEYS}
    conditions["sample"] = result.table("records")["record"].to_pylist() if summary.get("sampled") else None
    if result.subject == "examples":  # Its detectors select the rows that are tested.
        conditions["secrets"] = set(result.table()["secret"].to_pylist()) if summary["subject"] == "secrets" else None
    return conditions
