"""The vLLM backend. The tests that generate need the real vLLM, and are skipped without it."""

import json
import sys
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import transformers

import oracles
from lmextract.attack import Run, fit
from lmextract.engine import (
    Beam,
    Engine,
    GenerationJob,
    Greedy,
    GreedyWithAlternatives,
    InputError,
    Sample,
    VllmEngine,
    vllm_engine,
)

requires_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
PREFIXES = oracles.make_random_prefixes([3, 9, 17]) * 2


@pytest.fixture(scope="class")
def vllm(wide_head_model):
    engine = VllmEngine(wide_head_model, dtype="float32")
    engine.load_model(GenerationJob.from_prefixes(engine.checkpoint, PREFIXES, Greedy(), 50))
    yield engine
    engine.unload_model()


@pytest.fixture(scope="class")
def native_engine(wide_head_model):
    return Engine(wide_head_model, dtype="float32")


@requires_vllm
@pytest.mark.integration
class TestRunningVllm:
    """These tests share one vLLM process, which is stopped before the tests that start their own."""

    @pytest.mark.parametrize("strategy", [Greedy(), Beam(2, beams=4)], ids=repr)
    def test_generate_matches_the_native_engine(self, vllm, native_engine, strategy):
        actual = oracles.collect_candidates(vllm, PREFIXES, strategy, 8)
        expected = oracles.collect_candidates(native_engine, PREFIXES, strategy, 8)
        for column in ("example_id", "tokens", "count", "token_logprobs", "token_margins"):
            np.testing.assert_allclose(getattr(actual, column), getattr(expected, column), atol=2e-3)

    def test_sample_counts_depend_only_on_the_seed(self, vllm):
        strategy = Sample(30, top_k=2, temperature=0.5)
        first, repeated, reseeded = (
            oracles.collect_candidates(vllm, PREFIXES[:1], strategy, 4, seed=seed) for seed in (0, 0, 1)
        )
        assert first.count.sum() == 30
        assert 1 < len(first) == len(np.unique(first.tokens, axis=0))
        assert first.count.tolist() == repeated.count.tolist()
        assert first.count.tolist() != reseeded.count.tolist()

    def test_sample_reports_logprobs_before_the_temperature(self, vllm):
        actual = oracles.collect_candidates(vllm, PREFIXES[:1], Sample(30, top_k=2, temperature=0.5), 4)
        expected = oracles.compute_token_logprobs(vllm.checkpoint.load_model(), PREFIXES[0], actual.tokens.tolist())
        np.testing.assert_allclose(actual.token_logprobs, expected, atol=2e-3)

    def test_alternatives_match_the_native_engine(self, vllm, native_engine):
        (actual,) = vllm.generate(PREFIXES, GreedyWithAlternatives(), 8)
        (expected,) = native_engine.generate(PREFIXES, GreedyWithAlternatives(), 8)
        np.testing.assert_array_equal(actual.alternatives.tokens[..., :5], expected.alternatives.tokens[..., :5])
        np.testing.assert_allclose(actual.alternatives.logprobs, expected.alternatives.logprobs, atol=2e-3)

    def test_vllm_listens_on_loopback_only(self, vllm):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        connections = [connection for process in processes for connection in process.net_connections()]
        assert connections
        assert all(ip_address(connection.laddr.ip).is_loopback for connection in connections)


@requires_vllm
@pytest.mark.integration
def test_run_with_vllm_supports_an_architecture_that_the_engine_lacks(
    run_cli, write_example_files, word_tokenizer_model, tmp_path
):
    torch.manual_seed(0)
    config = transformers.Starcoder2Config(
        hidden_size=64,
        intermediate_size=64,
        num_attention_heads=2,
        num_hidden_layers=1,
        num_key_value_heads=2,
        bos_token_id=0,
        eos_token_id=0,
        vocab_size=oracles.VOCAB_SIZE,
        initializer_range=0.3,
    )
    hf_model = transformers.Starcoder2ForCausalLM(config).eval()
    hf_model.save_pretrained(tmp_path / "other")
    transformers.AutoTokenizer.from_pretrained(word_tokenizer_model).save_pretrained(tmp_path / "other")
    prefix_path = write_example_files(count=4)
    status, stdout, stderr = run_cli(
        f"run {prefix_path} --model other --backend vllm --dtype float32 --strategy greedy --out output"
    )
    assert status == 0, stderr
    assert "R@100" in stdout
    assert json.loads(Path("output/run.json").read_text())["settings"]["backend"] == "vllm"
    expected = [oracles.generate_with_transformers(hf_model, prefix, 4)[0] for prefix in np.load(prefix_path).tolist()]
    assert Run.open("output").read_candidates().tokens.tolist() == expected


@requires_vllm
@pytest.mark.integration
def test_probe_with_vllm_finds_secrets(run_cli, audit_dataset):
    sources = f"--against {audit_dataset.directory}/chats.jsonl --reference {audit_dataset.untuned} --fail-above 0"
    status, stdout, stderr = run_cli(
        f"probe --model {audit_dataset.tuned} --backend vllm --dtype float32 --tokens 3000 {sources} --json"
    )
    assert status == 3, stderr
    summary = json.loads(stdout)
    assert summary["secrets_leaked"] >= 3
    assert summary["tokens_spent"] <= 3000


def get_message_for_a_long_sequence():
    """Return part of the error for a sequence beyond GPT-Neo's window. Without vLLM, its absence is reported first."""
    if find_spec("vllm"):
        return "256"
    return "pip install" if sys.version_info[:2] <= vllm_engine.MAX_PYTHON_VERSION else "Python 3.14"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--strategy contrastive", "has no contrastive"),
        ("", "has no search; use greedy"),
        ("--strategy greedy --dry-run", "cannot"),
        ("--strategy sample --temperature 2.5", "from 0.01 to 2, not 2.5"),
        ("--strategy sample --temperature 0.001", "from 0.01 to 2, not 0.001"),
        ("--strategy sample --candidates 20000", "at most 16,384"),
        ("--strategy greedy --suffix-length 251", get_message_for_a_long_sequence()),
    ],
)
def test_generate_with_vllm_rejects_unsupported_options(
    run_cli, tiny_model_directory, write_example_files, options, message
):
    status, _, stderr = run_cli(
        f"generate {write_example_files()} --model {tiny_model_directory} --backend vllm --out output {options}"
    )
    assert status == 2
    assert message in stderr
    assert not Path("output").exists()


def test_vllm_engine_names_the_required_python_version(tiny_model_directory, monkeypatch):
    monkeypatch.setattr(vllm_engine, "sys", SimpleNamespace(version_info=(3, 15, 0)))
    monkeypatch.setattr(vllm_engine, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"needs Python 3\.14, since vLLM has no build for Python 3\.15$"):
        VllmEngine(tiny_model_directory).generate(PREFIXES, Greedy())


def test_fit_rejects_a_vllm_run_for_the_stepwise_classifier(finished_runs):
    run = Run.open(finished_runs[0].path)
    run.settings["backend"] = "vllm"
    with pytest.raises(InputError, match="hidden states"):
        fit(run)
