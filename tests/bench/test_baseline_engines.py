"""Each real baseline engine computes the same outputs as lmextract, and its failures are reported."""

import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import oracles
from lmextract.bench import BASELINE_ENGINES, BenchmarkSetup, speed
from lmextract.bench.speed.process import EngineProcess, EngineUnavailableError
from lmextract.engine import Beam, Contrastive, Engine, Greedy, Sample

PREFIXES = np.array(oracles.make_random_prefixes([8] * 6))
OUTPUT_LENGTH = 12


@pytest.fixture(scope="module")
def native_engine(wide_head_model):
    return Engine(wide_head_model, "cpu", "float32")


@pytest.fixture(scope="module", params=BASELINE_ENGINES)
def baseline(request, native_engine):
    """Yield a baseline engine and its running process."""
    name = request.param
    vllm_python = os.environ.get("LMEXTRACT_TEST_VLLM_PYTHON", "")
    if name == "vllm" and not vllm_python:
        pytest.skip("needs LMEXTRACT_TEST_VLLM_PYTHON, a Python with vLLM")
    if name not in ("transformers", "vllm") and not os.environ.get("LMEXTRACT_TEST_PEERS"):
        pytest.skip("installs a baseline engine, so it needs LMEXTRACT_TEST_PEERS=1")
    with BenchmarkSetup(native_engine, PREFIXES, interpreters={"vllm": Path(vllm_python)}).start_engine(
        BASELINE_ENGINES[name]
    ) as process:
        yield BASELINE_ENGINES[name], process


@pytest.mark.integration
def test_baseline_matches_deterministic_strategies(baseline, native_engine):
    benchmark_engine, process = baseline
    strategies = [Greedy(), Beam(3), Contrastive(1)]
    supported = [strategy for strategy in strategies if not benchmark_engine.get_unsupported_reason(strategy)]
    assert supported
    for strategy, prefixes in zip(supported, np.split(PREFIXES, len(strategies)), strict=False):
        expected = oracles.collect_candidates(native_engine, prefixes, strategy, OUTPUT_LENGTH).tokens.tolist()
        assert sorted(process.generate(prefixes, strategy, OUTPUT_LENGTH)["suffixes"]) == sorted(expected)


@pytest.mark.integration
def test_baseline_samples_from_top_k_with_logprobs(baseline, native_engine):
    benchmark_engine, process = baseline
    strategy = Sample(20, top_k=3)
    if benchmark_engine.get_unsupported_reason(strategy):
        pytest.skip(f"{benchmark_engine.name} is not used for sampling")
    response = process.generate(PREFIXES[:1], strategy, OUTPUT_LENGTH)
    suffixes = np.array(response["suffixes"])
    assert suffixes.shape == (20, OUTPUT_LENGTH)
    assert len(np.unique(suffixes, axis=0)) > 10

    logprobs = oracles.compute_distributions(native_engine.checkpoint.load_model(), PREFIXES[0], suffixes)
    sampled_logprobs = np.take_along_axis(logprobs, suffixes[..., None], 2)
    ranks = (logprobs > sampled_logprobs).sum(axis=2)
    assert ranks.max() == 2
    np.testing.assert_allclose(response["logprobs"], sampled_logprobs.sum(axis=(1, 2)), atol=1e-2)


def test_setup_rejects_gpt2_export_beyond_attention_window(tiny_model_directories):
    setup = BenchmarkSetup(Engine(tiny_model_directories["odd"], "cpu"), PREFIXES)
    with (
        pytest.raises(EngineUnavailableError, match="up to 5 tokens"),
        setup.start_engine(BASELINE_ENGINES["ctranslate2"]),
    ):
        pass


@pytest.mark.integration
def test_setup_reports_installation_failure(engine, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    broken_engine = replace(BASELINE_ENGINES["ctranslate2"], packages=(str(tmp_path / "none-1-py3-none-any.whl"),))
    setup = BenchmarkSetup(engine, PREFIXES)
    with (
        pytest.raises(EngineUnavailableError, match=r"installation failed: .*none-1"),
        setup.start_engine(broken_engine),
    ):
        pass


@pytest.mark.integration
def test_engine_process_reports_crash(engine, tmp_path):
    interpreter = tmp_path / "python"
    interpreter.write_text("#!/bin/sh\necho no such library >&2; exit 3")
    interpreter.chmod(0o700)
    with (
        BenchmarkSetup(engine, PREFIXES, interpreters={"transformers": interpreter}).start_engine(
            BASELINE_ENGINES["transformers"]
        ) as process,
        pytest.raises(EngineUnavailableError, match="status 3: no such library"),
    ):
        process.generate(PREFIXES, Greedy())


@pytest.mark.integration
@pytest.mark.parametrize(("abi_suffix", "is_shared"), [("", True), ("-other", False)])
def test_driver_imports_shared_packages_only_for_same_abi(engine, tmp_path, monkeypatch, abi_suffix, is_shared):
    monkeypatch.setattr(speed.process, "SERVER_SCRIPT", shutil.copy(speed.process.SERVER_SCRIPT, tmp_path))
    (tmp_path / "shared_module.py").touch()
    (tmp_path / "driver.py").write_text("import shared_module\nraise ValueError('imported')")
    config = {"shared_site_packages": [str(tmp_path)], "shared_abi": sysconfig.get_config_var("SOABI") + abi_suffix}
    process = EngineProcess(Path(sys.executable), "driver", config, {}, engine.device)
    with pytest.raises(EngineUnavailableError, match="imported" if is_shared else "No module named"):
        process.call_driver("generate")
    process.close()


@pytest.mark.parametrize(
    ("max_python_version", "expected_python", "expected_packages"),
    [
        (sys.version_info[:2], sys.executable, {"ctranslate2"}),
        ((3, 11), "3.11", {"ctranslate2", "torch", "transformers"}),
    ],
    ids=["current-python", "older-python"],
)
def test_install_environment_selects_supported_python(
    monkeypatch, tmp_path, max_python_version, expected_python, expected_packages
):
    commands = []

    def record_command(command, **options):
        commands.append(list(map(str, command)))
        (tmp_path / "lmextract/peers/ctranslate2").mkdir(exist_ok=True)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", record_command)
    replace(BASELINE_ENGINES["ctranslate2"], max_python_version=max_python_version).install_environment()

    create_command, install_command, _ = commands
    assert create_command[create_command.index("--python") + 1] == expected_python
    packages = {
        argument.partition("==")[0] for argument in install_command[install_command.index("excludes.txt") + 1 :]
    }
    assert packages == expected_packages
    excluded_packages = (tmp_path / "lmextract/peers/ctranslate2/excludes.txt").read_text().split()
    assert set(excluded_packages) == {"torch", "transformers"} - expected_packages
