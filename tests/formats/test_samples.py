"""Everything that users have stored opens and resumes in every later release."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from lmextract.attack import (
    Audit,
    Questions,
    Ranker,
    Run,
    Stranger,
    assess_run,
    fit,
    rank,
    run_audit,
    run_probe,
    write_report,
)
from lmextract.data import Examples, Sources
from lmextract.engine import STRATEGIES, Candidates, Engine, InputError
from lmextract.engine.models import adapter
from lmextract.mia import Method
from lmextract.storage import FORMAT_VERSIONS, parquet, schemas
from lmextract.tuning import TUNING_METHODS

RUN_VERSIONS = range(1, max(adapter.FORMAT_VERSION, FORMAT_VERSIONS["run"], FORMAT_VERSIONS["ranker"]) + 1)
AUDIT_VERSIONS = range(1, FORMAT_VERSIONS["audit"] + 1)
SOURCE_QUESTIONS = Questions(secrets="..$", min_tokens=3)


def for_versions(versions):
    return pytest.mark.parametrize("expected", versions, indirect=True)


@pytest.fixture
def expected(request, tmp_path, monkeypatch):
    """Change to a copy of one version's samples, and return their expected values.

    A version that changes only the audit format has only audits, which replace those of the last full version.
    """
    expected_values = {}
    for version in sorted({min(request.param, RUN_VERSIONS[-1]), request.param}):
        sample_directory = Path(__file__).with_name(f"v{version}")
        for path in sample_directory.glob("*/"):
            shutil.rmtree(tmp_path / path.name, ignore_errors=True)
        shutil.copytree(sample_directory, tmp_path, dirs_exist_ok=True)
        expected_values |= json.loads((sample_directory / "expected.json").read_text())
    monkeypatch.chdir(tmp_path)
    return expected_values


@for_versions(RUN_VERSIONS)
def test_stored_run_opens(expected):
    run = Run.open("run")
    assert run.read_candidates().tokens.tolist() == expected["candidates"]
    assert run.read_candidates().logprob == pytest.approx(expected["logprobs"])
    assert run.settings["stop_at_end"] is False
    evaluation = assess_run(run)
    assert evaluation.solved == expected["solved"]
    assert evaluation.lookup
    assert fit(Run.open("run/train")).training_data.known_text
    assert write_report("run").exists()


@for_versions(RUN_VERSIONS)
def test_stored_run_counts_distinct_candidates(expected):
    candidates = Run.open("run").read_candidates()
    example_ids = candidates.example_id.tolist()
    assert candidates.distinct.tolist() == [example_ids.count(example_id) for example_id in example_ids]


@for_versions(RUN_VERSIONS[1:])
def test_stored_pruned_run_counts_distinct_candidates(expected):
    assert Run.open("kept").read_candidates().distinct.tolist() == expected["distinct"]
    assert not Run.open("kept").has_all_candidates


@for_versions(RUN_VERSIONS)
def test_edited_ranker_is_rejected(expected):
    path = Path("run/ranker.json")
    path.write_text(path.read_text().replace('"seed": 0', '"seed": 1'))
    with pytest.raises(InputError, match="hash differs"):
        Ranker.load(path)


@for_versions(RUN_VERSIONS)
def test_stored_ranker_gives_same_submission(expected):
    submission = Path("run/submission.csv").read_bytes()
    assert rank(Run.open("run"), Ranker.load("run/ranker.json")).chances == pytest.approx(expected["chances"], abs=1e-5)
    assert Path("run/submission.csv").read_bytes() == submission


@for_versions(RUN_VERSIONS)
def test_stored_adapter_gives_same_logprobs(expected):
    example = Run.open("run").read_examples()[:1]

    def compute_logprobs(adapter_path):
        engine = Engine("model", "cpu", "float32", adapter=adapter_path)
        return next(engine.read(example.prefixes, example.suffixes)).verdicts.logprob

    assert compute_logprobs("run/adapter") == pytest.approx(expected["adapted_logprobs"], abs=1e-4)
    assert compute_logprobs(None) != pytest.approx(expected["adapted_logprobs"], abs=1e-4)


@for_versions(AUDIT_VERSIONS)
def test_stored_audit_of_examples_opens(expected):
    audit = Audit.open("audit")
    assert audit.table()["logprob"].to_pylist() == expected["audit_logprobs"]
    assert len(audit.text_table()) == len(expected["audit_logprobs"])
    assert audit.exceeds(0.5)
    assert "Min-K%++" in write_report("audit").read_text("utf-8")


@for_versions(AUDIT_VERSIONS)
def test_stored_audit_of_examples_resumes_from_its_passes(expected, monkeypatch):
    monkeypatch.delattr(Engine, "load_model")
    columns = Audit.open("audit").table("control").to_pydict()
    control = Examples.from_sequences("", np.array(columns["prefix"]), np.array(columns["suffix"]))
    audit = run_audit(
        Engine("model", "cpu"), Run.open("run").read_examples(), "audit", Questions(control=control, near_draws=1)
    )
    assert audit.table()["logprob"].to_pylist() == expected["audit_logprobs"]


@for_versions(AUDIT_VERSIONS[1:])
@pytest.mark.parametrize(("directory", "key"), [("findings", "findings"), ("probe", "probed")])
def test_stored_findings_open(expected, directory, key):
    assert Audit.open(directory).table().to_pylist() == expected[key]
    assert Audit.open(directory).exceeds(0)
    assert write_report(directory).exists()


@for_versions(AUDIT_VERSIONS[1:])
def test_stored_audit_of_sources_resumes_from_its_passes(expected, monkeypatch):
    monkeypatch.delattr(Engine, "load_model")
    audit = run_audit(Engine("model", "cpu"), Sources("texts.jsonl"), "findings", SOURCE_QUESTIONS)
    assert set(audit.table()["text"].to_pylist()) == {finding["text"] for finding in expected["findings"]}


@for_versions(AUDIT_VERSIONS[1:])
def test_stored_probe_resumes_from_its_outputs(expected, monkeypatch):
    monkeypatch.delattr(Engine, "load_model")
    probe = run_probe(Engine("model", "cpu"), Sources("texts.jsonl"), "probe", Stranger(tokens=300), SOURCE_QUESTIONS)
    assert probe.table().select(list(expected["probed"][0])).to_pylist() == expected["probed"]


@for_versions([2])
def test_version_2_audit_states_what_it_did_not_search_for(expected):
    summary = Audit.open("chats-finished").summary
    assert [summary[key] for key in ("spans", "records_with_spans", "min_span_bits")] == [None] * 3
    assert summary["gated"] == ["secrets", "passages"]
    assert len(summary["searched_kinds"]) == 7
    assert Audit.open("findings").summary["searched_kinds"] == ["pattern 1"]


@for_versions([2])
@pytest.mark.parametrize("directory", ["audit", "findings", "probe"])
def test_migrated_summary_has_keys_of_newest_version(expected, directory):
    newest = Audit.open(Path(__file__).with_name(f"v{AUDIT_VERSIONS[-1]}") / directory)
    assert Audit.open(directory).summary.keys() == newest.summary.keys()
    assert Audit.open(directory).settings.keys() == newest.settings.keys()


@for_versions(AUDIT_VERSIONS[2:])
def test_stored_half_precision_audit_resumes_with_its_spans(expected, monkeypatch):
    assert Audit.open("spans").table().to_pylist() == expected["spans"]
    monkeypatch.delattr(Engine, "read")
    monkeypatch.delattr(Engine, "read_float32")
    Path("chat-model/generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    audit = run_audit(Engine("chat-model", "cpu"), Sources("chats.jsonl"), "spans", Questions(min_tokens=100))
    assert audit.table()["text"].to_pylist() == [finding["text"] for finding in expected["spans"]]
    assert audit.summary["spans"]


@pytest.mark.parametrize("kind", [*STRATEGIES.values(), *TUNING_METHODS.values(), Run, Audit, Method, Candidates])
def test_schema_lists_every_field(kind):
    name = getattr(kind, "name", kind.__name__.lower())
    assert schemas.FIELDS[name] == tuple(field.name for field in fields(kind) if field.name != "path")


def test_row_without_schema_column_is_error():
    with pytest.raises(KeyError, match="tokens"):
        parquet.build_table([{"text": "a"}], schemas.OPENINGS)


@for_versions(RUN_VERSIONS[-1:])
@pytest.mark.parametrize("name", ["run/run.json", "run/ranker.json", "audit/audit.json"])
def test_newer_format_version_is_rejected(expected, name):
    path = Path(name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        Ranker.load(path) if path.stem == "ranker" else write_report(path.parent)
