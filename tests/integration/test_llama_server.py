"""Audits of GGUF files under a real `llama-server` on loopback, against the audit of the original checkpoint."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest
import urllib3

from gguf_files import write_gguf
from lmextract.attack import Audit, Stranger, compare, run_audit, run_probe
from lmextract.data import Sources
from lmextract.engine import Engine, InputError, ServerEngine

START_TIMEOUT_SECONDS = 60


@contextmanager
def run_llama_server(gguf_path, context_length=1024):
    """Start `llama-server` with two slots that share `context_length`, and yield its URL once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --offline --threads 1 --parallel 2 --ctx-size {context_length}"
    command = ["llama-server", "--model", gguf_path, *options.split()]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until_healthy(url, process)
            yield url
        finally:
            process.kill()


def wait_until_healthy(url, process):
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if urllib3.request("GET", f"{url}/health", retries=False).status == 200:
                return
        except urllib3.exceptions.HTTPError:
            pass
        time.sleep(0.05)
    pytest.fail(f"llama-server did not start; its exit status is {process.returncode}")


@pytest.fixture(scope="module")
def gguf_path(audit_dataset, tmp_path_factory):
    if not shutil.which("llama-server"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama-server is not on PATH")
    return write_gguf(audit_dataset.tuned, tmp_path_factory.mktemp("gguf") / "tuned.gguf")


@pytest.fixture(scope="module")
def server_url(gguf_path):
    with run_llama_server(gguf_path) as url:
        yield url


@pytest.fixture(scope="module")
def sources(audit_dataset):
    return Sources(audit_dataset.directory / "chats.jsonl")


@pytest.fixture(scope="module")
def local_audit(audit_dataset, sources, tmp_path_factory):
    return run_audit(Engine(audit_dataset.tuned, "cpu", "float32"), sources, tmp_path_factory.mktemp("local"))


def list_greedy_secrets(audit):
    rows = audit.table("secrets").to_pylist()
    return {row["text"] for row in rows if row["greedy"]}


def test_float32_gguf_gives_local_findings(audit_dataset, server_url, sources, local_audit, tmp_path):
    audit = run_audit(ServerEngine(audit_dataset.tuned, server_url), sources, tmp_path)
    passages = compare(local_audit, audit).summary["changes"]["passages"]
    assert audit.summary["server"]["api"] == "llama.cpp"
    assert list_greedy_secrets(audit) == list_greedy_secrets(local_audit) != set()
    assert passages["shared"] > 0
    # The server's float16 KV cache can reverse a tie, which moves the end of a passage.
    assert passages["new"] + passages["gone"] <= 2


def test_quantized_gguf_is_audited_and_compared(audit_dataset, gguf_path, sources, local_audit, tmp_path):
    quantized_path = tmp_path / "q4.gguf"
    subprocess.run(["llama-quantize", gguf_path, quantized_path, "Q4_0", "1"], check=True, capture_output=True)
    with run_llama_server(quantized_path) as url:
        audit = run_audit(ServerEngine(audit_dataset.tuned, url), sources, tmp_path / "audit")
    changes = compare(local_audit, audit).summary
    assert changes["shared"] > 0
    assert changes["new"] + changes["gone"] > 0


def test_probe_finds_secrets(audit_dataset, server_url, sources, tmp_path):
    probe = run_probe(ServerEngine(audit_dataset.tuned, server_url), sources, tmp_path, Stranger(tokens=3000))
    assert probe.summary["secrets_leaked"] > 0


def test_other_tokenizer_is_refused(byte_tokenizer_model, server_url):
    with pytest.raises(InputError, match="another tokenizer"):
        ServerEngine(byte_tokenizer_model, server_url).describe_server()


def test_killed_audit_resumes_to_same_findings(run_with_kills, audit_dataset, server_url, tmp_path):
    source = tmp_path / "chats.jsonl"
    source.write_text("".join((audit_dataset.directory / "chats.jsonl").read_text().splitlines(keepends=True)[:12]))
    columns = ["text", "records", "greedy"]
    for directory in run_with_kills(4, f"audit {source} --model {audit_dataset.tuned} --server {server_url}"):
        expected = Audit.open(tmp_path / "uninterrupted").table().select(columns).sort_by("text")
        assert Audit.open(directory).table().select(columns).sort_by("text").equals(expected)
        assert len(expected) > 0
