"""Chat audits, pair audits, tuning checkpoints and `--json` keys of release 0.2.0 remain compatible."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from lmextract.attack import Audit, Lora, compare, export, run_audit, tune, write_report
from lmextract.data import Cutting, Sources, build_examples, load_examples
from lmextract.engine import Engine

SAMPLE_DIRECTORY = Path(__file__).with_name("v2")
EXPECTED = json.loads((SAMPLE_DIRECTORY / "expected-chats.json").read_text())
JSON_OUTPUTS = json.loads((SAMPLE_DIRECTORY / "json-outputs.json").read_text())
PREREQUISITES = {"rank": "run"}
# These values depend on the machine, the absolute path, or floating-point rounding during training.
VARIABLE_KEYS = {"model", "seconds", "generate_seconds", "sha256"}
# Later releases may detect more findings or estimate costs differently, so only the keys and types are compared.
SCHEMA_ONLY_OUTPUTS = {"audit-sources", "audit-dry", "probe", "run-dry"}

each_source = pytest.mark.parametrize("source_name", ["chats", "pairs"])


@pytest.fixture(autouse=True)
def copy_samples(tmp_path, monkeypatch):
    shutil.copytree(SAMPLE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)


def resume_audit(source_name, state):
    return run_audit(Engine("chat-model", "cpu", "float32"), Sources(f"{source_name}.jsonl"), f"{source_name}-{state}")


def get_emails(findings):
    return {finding["text"] for finding in findings if finding["kind"] == "email"}


def flatten_json(value, path=()):
    """Yield the path and the value of each scalar in `value`."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_json(item, (*path, key))
    else:
        yield path, value


@each_source
def test_finished_audit_opens_with_all_findings(source_name):
    assert Audit.open(f"{source_name}-finished").table().to_pylist() == EXPECTED[source_name]


@each_source
def test_finished_audit_exports_all_findings(source_name):
    export(f"{source_name}-finished", "findings.jsonl")
    exported = [json.loads(line)["text"] for line in Path("findings.jsonl").read_text().splitlines()]
    assert exported == [finding["text"] for finding in EXPECTED[source_name]]


@each_source
def test_finished_audit_writes_report(source_name):
    report = write_report(f"{source_name}-finished").read_text("utf-8")
    assert EXPECTED[source_name][0]["text"] in report


@each_source
@pytest.mark.parametrize("state", ["finished", "unfinished"])
def test_stored_audit_resumes_with_same_secrets(source_name, state):
    findings = resume_audit(source_name, state).table().to_pylist()
    assert get_emails(findings) == get_emails(EXPECTED[source_name])


@each_source
def test_unfinished_audit_reuses_stored_scores(source_name):
    def count_scored_rows(directory):
        return sum(pq.read_metadata(shard).num_rows for shard in Path(directory).glob("passes/model/*.parquet"))

    resumed = resume_audit(source_name, "unfinished")
    fresh = resume_audit(source_name, "fresh")
    assert count_scored_rows(resumed.path) == count_scored_rows(fresh.path)


@each_source
def test_stored_audit_compares_with_new_audit(source_name):
    changes = compare(f"{source_name}-finished", resume_audit(source_name, "fresh")).summary["changes"]
    assert [changes["secrets"][key] for key in ("new", "gone", "shared")] == [0, 0, 5]


def test_unfinished_tuning_resumes_from_checkpoint(caplog):
    caplog.set_level("INFO", "lmextract")
    settings = Lora(epochs=3, rank=2, learning_rate=0.02)
    adapter = tune(Engine("model", "cpu", "float32"), load_examples("x_prefix.npy"), "tuning-unfinished", settings)
    assert adapter.metadata["checks"] == [pytest.approx(check, abs=1e-4) for check in EXPECTED["tuning_checks"]]
    assert "Before tuning" not in caplog.text


def test_build_examples_selects_same_sample_for_same_seed():
    build_examples(["chats.jsonl"], "examples.jsonl", Engine("chat-model").checkpoint, Cutting(limit=3))
    suffixes = [json.loads(line)["suffix_text"] for line in Path("examples.jsonl").read_text().splitlines()]
    assert suffixes == EXPECTED["sampled_suffixes"]


@pytest.mark.parametrize("name", JSON_OUTPUTS)
def test_json_output_keeps_released_keys(run_cli, name):
    if name in PREREQUISITES:
        run_cli(JSON_OUTPUTS[PREREQUISITES[name]]["command"])
    status, stdout, stderr = run_cli(f"{JSON_OUTPUTS[name]['command']} --json")
    assert status == 0, stderr

    actual = dict(flatten_json(json.loads(stdout)))
    for path, expected in flatten_json(JSON_OUTPUTS[name]["output"]):
        assert type(actual[path]) is type(expected), path
        if name not in SCHEMA_ONLY_OUTPUTS and path[-1] not in VARIABLE_KEYS:
            assert actual[path] == pytest.approx(expected, abs=1e-3), path
