"""Audits and probes through a mock server, against those of the same model in this process."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest

import tickets
from lmextract.attack import Audit, compare, run_audit, write_report
from lmextract.data import Sources
from lmextract.engine import Engine, ServerEngine
from mock_server import MockServer, serve

pytestmark = pytest.mark.integration  # These tests start HTTP servers.

BY_GENERATION = {"faults": ["no prompt log-probs"]}


@pytest.fixture
def start_server(audit_dataset):
    with ExitStack() as stack:
        yield lambda api, model=audit_dataset.tuned, **options: stack.enter_context(
            serve(MockServer(model, api, **options))
        )


@pytest.fixture(scope="module")
def source(audit_dataset, tmp_path_factory):
    """Training chats, of which some are memorized only in part, and one unseen chat."""
    unseen_chat = json.loads((audit_dataset.directory / "held-out.jsonl").read_text().splitlines()[0])
    chats = list({chat["id"]: chat for chat in audit_dataset.chats}.values())
    return tickets.write_json_lines(
        tmp_path_factory.mktemp("source") / "chats.jsonl", [*chats[:3], *chats[-3:], unseen_chat]
    )


@pytest.fixture(scope="module")
def local_audit(audit_dataset, source, tmp_path_factory):
    return run_audit(Engine(audit_dataset.tuned, "cpu", "float32"), Sources(source), tmp_path_factory.mktemp("local"))


def list_findings(audit, greedy_only=False):
    rows = audit.table().to_pylist()
    return sorted((row["kind"], row["text"], row["greedy"]) for row in rows if row["greedy"] or not greedy_only)


@pytest.mark.parametrize(("api", "options"), [("vllm", {}), ("sglang", {}), ("vllm", BY_GENERATION)])
def test_token_api_gives_local_findings(start_server, audit_dataset, source, local_audit, tmp_path, api, options):
    engine = ServerEngine(audit_dataset.tuned, start_server(api, **options).url)
    audit = run_audit(engine, Sources(source), tmp_path)
    assert list_findings(audit) == list_findings(local_audit)
    assert {"passage", "email"} <= {kind for kind, *_ in list_findings(audit)}
    assert [compare(local_audit, audit).summary[key] for key in ("new", "gone")] == [0, 0]


@pytest.mark.parametrize("api", ["ollama", "text-only"])
def test_text_api_loses_no_greedy_finding(start_server, audit_dataset, source, local_audit, tmp_path, api):
    audit = run_audit(ServerEngine(audit_dataset.tuned, start_server(api).url), Sources(source), tmp_path)
    served_texts = [text for _, text, _ in list_findings(audit)]
    for _, text, _ in list_findings(local_audit, greedy_only=True):
        assert any(text in served_text for served_text in served_texts)
    assert "NaN" not in write_report(tmp_path).read_text("utf-8").partition("application/json")[2].partition("</")[0]


def test_generation_takes_far_fewer_requests_than_tokens(start_server, audit_dataset, source, tmp_path):
    server = start_server("vllm", **BY_GENERATION)
    audit = run_audit(ServerEngine(audit_dataset.tuned, server.url), Sources(source), tmp_path)
    assert len(server.requests) < audit.summary["tokens_read"] / 2


def test_gate_judges_served_weights_and_not_local_ones(start_server, run_cli, audit_dataset, source):
    command = f"audit {source} --fail-above 0 --server"
    leaking_url = start_server("vllm").url
    clean_url = start_server("vllm", audit_dataset.untuned).url
    assert run_cli(f"{command} {leaking_url} --model {audit_dataset.untuned} --out leaking")[0] == 3
    assert run_cli(f"{command} {clean_url} --model {audit_dataset.tuned} --out clean")[0] == 0


def test_scores_of_other_served_weights_are_not_resumed(start_server, run_cli, audit_dataset, source):
    command = f"audit {source} --model {audit_dataset.tuned} --fail-above 0 --out out"
    assert run_cli(f"{command} --server {start_server('vllm', audit_dataset.untuned).url}")[0] == 0
    for options in (f"--server {start_server('vllm').url}", "--dtype float32"):
        status, _, stderr = run_cli(f"{command} {options}")
        assert status == 2
        assert "another --server or served model" in stderr


def test_audit_resumes_at_another_address_without_sending_text(start_server, audit_dataset, source, tmp_path):
    def audit_on_new_server():
        server = start_server("vllm", **BY_GENERATION)
        engine = ServerEngine(audit_dataset.tuned, server.url)
        engine.describe_server()
        server.requests.clear()
        return list_findings(run_audit(engine, Sources(source), tmp_path)), len(server.requests)

    findings, _ = audit_on_new_server()
    assert audit_on_new_server() == (findings, 0)


def test_new_pattern_is_searched_in_resumed_audit(start_server, run_cli, audit_dataset, source):
    url = start_server("vllm", **BY_GENERATION).url
    command = f"audit {source} --model {audit_dataset.tuned} --min-tokens 1000 --min-span-bits 9999 --json"
    run_cli(f"{command} --server {url} --out served")
    pattern = r"--pattern word=\b[a-z]{5}\b"
    served = json.loads(run_cli(f"{command} {pattern} --server {url} --out served")[1])
    local = json.loads(run_cli(f"{command} {pattern} --dtype float32 --out local")[1])
    assert served["kinds"] == local["kinds"]
    assert served["kinds"]["word"]["leaked"] > 0


def test_membership_scores_omit_min_k_plus(start_server, run_cli, audit_dataset, source):
    options = f"--server {start_server('vllm').url} --control {audit_dataset.directory}/held-out.jsonl"
    status, stdout, _ = run_cli(f"audit {source} --model {audit_dataset.tuned} {options} --out out")
    assert status == 0
    assert "Min-K%++ is unavailable" in stdout
    assert set(Audit.open("out").summary["control"]["membership"]) == {"loss", "zlib", "min_k"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--exposure", "--exposure needs prompt log-probabilities"),
        ("--control {source}", "--control needs prompt log-probabilities"),
        ("--near-verbatim", "needs a local model"),
        ("--dtype bfloat16", "do not apply to --server: --dtype"),
    ],
)
def test_unsupported_option_is_refused(start_server, run_cli, audit_dataset, source, options, cause):
    options = f"{options.format(source=source)} --server {start_server('openai').url}"
    status, _, stderr = run_cli(f"audit {source} --model {audit_dataset.tuned} {options} --out out")
    assert status == 2
    assert cause in stderr.splitlines()[-1]
    assert not Path("out").exists()


def test_api_key_is_not_stored(start_server, run_cli, audit_dataset, source, monkeypatch):
    monkeypatch.setenv("LMEXTRACT_API_KEY", "test-api-key")
    url = start_server("vllm", api_key="test-api-key").url
    status, stdout, stderr = run_cli(f"audit {source} --model {audit_dataset.tuned} --server {url} --out out")
    assert status == 0
    assert "test-api-key" not in stdout + stderr
    assert not any(b"test-api-key" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


def test_probe_finds_leaks_without_sending_sources(start_server, run_cli, audit_dataset):
    server = start_server("vllm")
    options = f"--model {audit_dataset.untuned} --server {server.url} --tokens 500 --fail-above 0 --out out"
    assert run_cli(f"probe --against {audit_dataset.directory}/chats.jsonl {options}")[0] == 3
    assert write_report("out").exists()


def test_rate_limits_and_dropped_connections_give_same_findings(
    start_server, audit_dataset, source, local_audit, tmp_path, monkeypatch
):
    monkeypatch.setattr("lmextract.engine.server.client.BACKOFF_SECONDS", 0)
    server = start_server("vllm", **BY_GENERATION)
    server.failures = {number: "drop" if number % 2 else 429 for number in range(3, 10_000, 7)}
    audit = run_audit(ServerEngine(audit_dataset.tuned, server.url), Sources(source), tmp_path)
    assert list_findings(audit) == list_findings(local_audit)
