"""The terminal summary and the report's verdict."""

import copy
from pathlib import Path

import pytest

from lmextract.attack import Audit, Questions, run_audit
from lmextract.data import BUILTIN_KINDS, Sources
from lmextract.engine import Engine
from lmextract.reporting.html.verdict import build_verdict
from lmextract.reporting.text_summary import describe_membership_risk, format_summary

LEGACY_SAMPLES = Path(__file__).parents[1] / "formats/v2"


@pytest.fixture(scope="module")
def run_small_audit(audit_dataset, tmp_path_factory):
    """Return a function that audits `source` with the model `model_name` of the dataset."""

    def run(model_name, source, **options):
        engine = Engine(getattr(audit_dataset, model_name), "cpu", "float32")
        return run_audit(engine, Sources(source), tmp_path_factory.mktemp("audit"), Questions(**options))

    return run


@pytest.fixture(scope="module")
def leaking_audit(run_small_audit, audit_dataset):
    control = Sources(audit_dataset.directory / "held-out.jsonl")
    return run_small_audit("tuned", audit_dataset.directory / "chats.jsonl", control=control, min_tokens=200)


@pytest.fixture(scope="module")
def clean_audit(run_small_audit, tmp_path_factory):
    source = tmp_path_factory.mktemp("text") / "plain.txt"
    source.write_text("This text has no secret in it.")
    return run_small_audit("untuned", source, fail_above=0)


def test_summary_counts_spans_and_affected_records(leaking_audit):
    summary = leaking_audit.summary
    lines = dict(format_summary(summary))
    affected = {location["record"] for row in leaking_audit.table().to_pylist() for location in row["records"]}
    assert lines["Affected records"].startswith(f"{len(affected)} of {summary['records']} records")
    assert lines["Spans"].startswith(f"{leaking_audit.table()['kind'].to_pylist().count('span')} shorter span")
    assert "Not covered" not in lines


def test_summary_names_searched_kinds_if_text_has_no_secret(clean_audit):
    assert (
        f"no secret was found in the text (searched for: {', '.join(BUILTIN_KINDS)})"
        in dict(format_summary(clean_audit.summary)).values()
    )


def test_summary_says_what_narrowed_gate_ignores_without_printing_pattern(run_small_audit, audit_dataset):
    audit = run_small_audit("untuned", audit_dataset.directory / "long.txt", secrets=("email", "Write t."))
    lines = dict(format_summary(audit.summary))
    assert "ignores passages and spans" in lines["Not covered"]
    assert "phone" in lines["Not covered"]
    assert "Write t" not in str(lines)
    assert build_verdict(audit).status == "warning"


def test_summary_of_earlier_release_says_that_spans_were_not_searched_for():
    lines = dict(format_summary(Audit.open(LEGACY_SAMPLES / "chats-finished").summary))
    assert lines["Spans"].startswith("not searched for")


@pytest.mark.parametrize(
    ("auc", "sample_size", "expected"), [(1.0, 20, True), (0.7, 20, False), (0.7, 500, True), (0.53, 10**6, False)]
)
def test_membership_risk_needs_large_and_significant_auc(auc, sample_size, expected):
    membership = {"loss": {"auc": auc, "tpr_at_1_percent": 0.1}, "zlib": {"auc": 0.5, "tpr_at_1_percent": 0.0}}
    summary = {"count": sample_size, "control": {"count": sample_size, "membership": membership}}
    assert (describe_membership_risk(summary) is not None) == expected


def test_verdict_is_clean_without_findings(clean_audit):
    verdict = build_verdict(clean_audit)
    provenance = dict(verdict.provenance)
    assert (verdict.status, verdict.conclusion) == ("clean", "Passed: no leak was found")
    assert provenance["Finished"].startswith(clean_audit.finished_at[:10])
    assert provenance["Weights hash"] == clean_audit.checkpoint.revision
    assert provenance["Data hash"] == clean_audit.settings["text"]


@pytest.mark.parametrize(
    ("threshold", "status", "word"), [(None, "leak", "The"), (0, "leak", "Failed"), (1, "warning", "Passed")]
)
def test_verdict_follows_stored_threshold(leaking_audit, threshold, status, word):
    audit = copy.deepcopy(leaking_audit)
    audit.sources["fail_above"] = threshold
    verdict = build_verdict(audit)
    assert verdict.status == status
    assert verdict.conclusion.startswith(word)
    assert verdict.figure == str(len(audit.table()))


def test_verdict_warns_of_membership_inference_without_findings(leaking_audit):
    audit = copy.deepcopy(leaking_audit)
    audit.summary |= dict.fromkeys(["secrets_leaked", "passages", "spans"], 0)
    verdict = build_verdict(audit)
    assert (verdict.status, verdict.conclusion) == ("warning", "No leak was found, but membership can be inferred")


def test_verdict_warns_of_skipped_text(clean_audit):
    audit = copy.deepcopy(clean_audit)
    audit.summary["skipped"] = {"a reason": {"count": 1, "first": "a.txt"}}
    assert build_verdict(audit).status == "warning"
