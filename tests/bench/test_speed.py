"""The speed benchmarks. No assertion depends on a measured time being small."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from statistics import median
from types import SimpleNamespace

import numpy as np
import pytest
import transformers

import oracles
from lmextract import bench
from lmextract.bench import BenchmarkSetup, ThroughputConfig
from lmextract.bench.speed.engines import NATIVE_ENGINE
from lmextract.bench.speed.process import EngineOutOfMemoryError, EngineUnavailableError
from lmextract.bench.speed.throughput import search_batch_sizes
from lmextract.engine import DEFAULT_SUFFIX_LENGTH, Engine, EngineStats, PeakThroughput, Sample


@pytest.fixture
def tiny_model_options(tiny_model_directory, write_example_files):
    return f"--model {tiny_model_directory} --device cpu --dtype float32 --data {write_example_files()}"


@pytest.fixture
def reuse_processes(monkeypatch):
    """Start each engine's subprocess only once, since its imports take most of a test's time."""
    start_process = BenchmarkSetup.start_engine
    processes = {}
    with ExitStack() as exit_stack:

        def get_process(setup, engine):
            if engine.name not in processes:
                processes[engine.name] = exit_stack.enter_context(start_process(setup, engine))
            return nullcontext(processes[engine.name])

        monkeypatch.setattr(BenchmarkSetup, BenchmarkSetup.start_engine.__name__, get_process)
        yield


class FakeProcess:
    """An engine that takes `seconds_per_prefix` plus one second per request, and records the prefixes that it times."""

    def __init__(self, seconds_per_prefix):
        self.seconds_per_prefix = seconds_per_prefix
        self.timed_prefixes = []

    def generate(self, prefixes, workload, length=DEFAULT_SUFFIX_LENGTH):
        if length == DEFAULT_SUFFIX_LENGTH:
            self.timed_prefixes += map(tuple, prefixes.tolist())
        return {
            "seconds": 1 + self.seconds_per_prefix * len(prefixes),
            "version": "1",
            "suffixes": [[0] * length] * (len(prefixes) * workload.candidates),
            "stats": EngineStats(100, 100, 1, 100, 100).to_dict(),
            "batch_size": len(prefixes),
        }

    def call_driver(self, method):
        return {"peak_throughput": PeakThroughput(1e9, 1e9).to_dict()}


@pytest.fixture
def run_fake_benchmark(engine, monkeypatch):
    """Return a function that benchmarks on four prefixes, with one baseline process or error per round."""

    def run_rounds(baseline_rounds, workload="greedy"):
        remaining_rounds = iter(baseline_rounds)

        def start_process(setup, benchmark_engine):
            process = FakeProcess(0.5) if benchmark_engine is NATIVE_ENGINE else next(remaining_rounds)
            if isinstance(process, Exception):
                raise process
            return nullcontext(process)

        monkeypatch.setattr(BenchmarkSetup, BenchmarkSetup.start_engine.__name__, start_process)
        config = ThroughputConfig((workload,), ("transformers",), repeats=len(baseline_rounds))
        return bench.benchmark_throughput(BenchmarkSetup(engine, oracles.make_random_prefixes([5] * 4)), config)[
            "workloads"
        ]

    return run_rounds


def test_throughput_reports_ratio_of_median_times(run_fake_benchmark):
    results = run_fake_benchmark([FakeProcess(1), FakeProcess(9), FakeProcess(2)])["greedy"]["contenders"]
    assert results["transformers"]["large"] == {"seconds": 2.25, "all": [1.25, 9.25, 2.25], "ratio": 2.25 / 0.75}


def test_throughput_keeps_rounds_before_baseline_failure(run_fake_benchmark):
    results = run_fake_benchmark([FakeProcess(1), EngineUnavailableError("crash")])["greedy"]["contenders"]
    assert results["transformers"]["large"]["all"] == [1.25]
    assert results["transformers"]["stopped"] == "crash"


def test_throughput_never_repeats_prefix_for_baseline(run_fake_benchmark):
    process = FakeProcess(1)
    run_fake_benchmark([process])
    assert len(set(process.timed_prefixes)) == len(process.timed_prefixes) == 5


def test_throughput_reuses_baseline_time_for_keep_variant(run_fake_benchmark):
    workloads = run_fake_benchmark([FakeProcess(1)], "sample-100")
    assert list(workloads) == ["sample-100", "sample-100-keep-1"]
    full, pruned = (result["contenders"]["transformers"]["large"]["all"] for result in workloads.values())
    assert pruned == full
    assert len(full) == 1


@pytest.mark.integration
def test_throughput_command_compares_real_engines(run_benchmark, tiny_model_options, reuse_processes):
    options = "--workload greedy --workload search --peer transformers --peer vllm --limit 3 --repeats 2 --profile"
    report, stdout, stderr = run_benchmark("throughput", f"{tiny_model_options} {options}")
    assert [line.split()[-1] for line in stderr.splitlines()] == ["lmextract", "transformers", "vllm"] * 2

    greedy, search = report["workloads"].values()
    native, baseline, unavailable = greedy["contenders"].values()
    assert len(native["large"]["all"]) == len(baseline["small"]["all"]) == 2
    assert baseline["large"]["ratio"] == median(baseline["large"]["all"]) / median(native["large"]["all"])
    assert baseline["large"]["all"][0] == min(baseline["tried"].values())
    assert (baseline["greedy_match"], baseline["greedy_compared"]) == (1, 3)
    assert "no official CPU build" in unavailable["absent"]
    assert "no official CPU build" in stdout
    assert search["contenders"]["transformers"] == {"absent": "it does not support this strategy"}
    assert list(greedy["profile"]) == ["layers", "attention", "head", "strategy", "writing"]
    assert min(greedy["profile"].values()) > 0


def test_throughput_command_runs_without_baseline(run_benchmark, tiny_model_options, monkeypatch):
    monkeypatch.setattr(
        BenchmarkSetup, BenchmarkSetup.start_engine.__name__, lambda setup, engine: nullcontext(FakeProcess(1))
    )
    report, _, _ = run_benchmark("throughput", f"{tiny_model_options} --workload greedy --peer none")
    assert list(report["workloads"]["greedy"]["contenders"]) == ["lmextract"]


@pytest.mark.parametrize(
    ("get_seconds", "memory_limit", "max_size", "expected_sizes"),
    [
        pytest.param(lambda size: 0.01 + 0.02 / size, 999, 999, [1, 4, 8, 16, 32, 64], id="gain-below-5%"),
        pytest.param(lambda size: 6 + 20 / size, 999, 999, [1, 4, 8], id="slow-batch"),
        pytest.param(lambda size: 1 / size, 999, 20, [1, 4, 8, 16, 20], id="max-size"),
        pytest.param(lambda size: 1 / size, 25, 999, [1, 4, 8, 16, 24], id="out-of-memory"),
        pytest.param(lambda size: 1 / size, 1, 999, [1], id="only-one-fits"),
        pytest.param(lambda size: 1 / size, 999, 1, [1], id="only-one-prefix"),
    ],
)
def test_search_batch_sizes_stops_at_limit(get_seconds, memory_limit, max_size, expected_sizes):
    def time_batch(size):
        if size > memory_limit:
            raise EngineOutOfMemoryError
        return get_seconds(size)

    assert list(search_batch_sizes(time_batch, get_seconds(1), 4, max_size)) == expected_sizes


@pytest.mark.integration
def test_memory_command_measures_each_point(run_benchmark, tiny_model_options, reuse_processes):
    report, stdout, _ = run_benchmark("memory", f"{tiny_model_options} --beams 8 --candidates 1")
    native_beam, baseline_beam = report["sweeps"]["beams"]
    native_sample, baseline_sample = report["sweeps"]["candidates"]
    bytes_per_token = 2 * 2 * 32 * 4  # Keys and values, layers, hidden size, float32.
    bytes_per_beam = 2 * 55 * bytes_per_token  # Prefixes, tokens.
    assert baseline_beam["kv_bytes"] == 8 * bytes_per_beam
    assert native_sample["kv_bytes"] == baseline_sample["kv_bytes"] == bytes_per_beam
    assert bytes_per_beam < native_beam["kv_bytes"] < baseline_beam["kv_bytes"]
    assert 10**8 < native_beam["peak_bytes"] <= native_beam["planned_bytes"]
    assert f"{native_beam['peak_bytes'] / 1e9:.3f}" in stdout


@pytest.mark.integration
def test_memory_plan_bounds_peak_dominated_by_kv_cache(tmp_path):
    """The heads are so wide that the KV cache outweighs the libraries, so a wrong formula for its size would show."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 16, "head_dim": 128}
    config = transformers.LlamaConfig(vocab_size=2048, num_hidden_layers=8, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    engine = Engine(tmp_path, "cpu", "float32")
    prefixes = oracles.make_random_prefixes([5])
    strategy = Sample(200, top_k=0)
    with BenchmarkSetup(engine, prefixes).start_engine(NATIVE_ENGINE) as process:
        process.poll_interval_seconds = 0.02
        process.generate(np.array(prefixes), Sample(2, top_k=0), 2)
        initial_peak_bytes = process.peak_bytes
        response = process.generate(np.array(prefixes), strategy)

    planned_kv_bytes = engine.plan(prefixes, strategy).bytes_by_category["kv"]
    assert planned_kv_bytes > 10**9
    assert process.peak_bytes - initial_peak_bytes == pytest.approx(planned_kv_bytes, rel=0.15)
    assert process.peak_bytes <= response["planned_bytes"]


@pytest.mark.integration
def test_memory_benchmark_records_out_of_memory(tiny_model_directory, monkeypatch, tmp_path):
    engine = Engine(tiny_model_directory, "cpu", "float32", memory="50MB")
    # The plan accepts any job, so that the memory monitor has to stop both engines.
    monkeypatch.setattr(Engine, "plan", lambda *args: SimpleNamespace(batch_size=1))
    report = bench.benchmark_memory(
        BenchmarkSetup(engine, oracles.make_random_prefixes([5])), beam_widths=[2], sample_counts=[3]
    )
    assert [point["absent"] for points in report["sweeps"].values() for point in points] == ["out of memory"] * 4
    assert bench.save_report("memory", report, bench.plot_memory, tmp_path).with_suffix(".png").exists()


def test_audit_command_rejects_short_context(run_cli, byte_tokenizer_model):
    status, _, stderr = run_cli(f"bench audit --model {byte_tokenizer_model} --out out")
    assert status == 2
    assert "600 tokens" in stderr


def test_audit_command_times_each_method(run_benchmark, byte_tokenizer_model, monkeypatch):
    shutil.copytree(byte_tokenizer_model, "model")
    transformers.AutoConfig.from_pretrained("model", max_position_embeddings=600).save_pretrained("model")
    monkeypatch.setattr(bench.speed.audit, "_measure_peak_throughput", lambda device: PeakThroughput(1e10, 1e10))
    report, stdout, _ = run_benchmark("audit", "--model model --limit 1200 --repeats 1")
    plain_text, chats = report["texts"].values()
    assert set(plain_text["tokens_a_second"]) == {"audit", "transformers", "audit of windows", "the limit"}
    assert "roofline" in stdout
    assert plain_text["tokens"] == 1200 < plain_text["work"]["rows"]
    assert chats["work"]["rows"] < 0.7 * chats["tokens"]


def test_probe_command_times_each_engine(run_benchmark, audit_dataset):
    report, _, _ = run_benchmark("probe", f"--model {audit_dataset.tuned} --tokens 600 --limit 3000")
    assert 300 < report["rows"] <= 600
    assert len(report["tokens_a_second"]) == 3
    assert min(report["tokens_a_second"].values()) > 0


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("throughput --python vllm", "there is no file"),
        ("throughput --python other=/bin/sh", "PEER=PATH"),
        ("memory --beams 100001", "100,000"),
        ("memory --memory 1MB", "--memory"),
    ],
)
def test_bench_command_rejects_invalid_option(run_cli, tiny_model_options, arguments, expected_error):
    status, _, stderr = run_cli(f"bench {arguments} {tiny_model_options}")
    assert (status, stderr.count("\n")) == (2, 1)
    assert expected_error in stderr


@pytest.mark.integration
def test_gpu_command_needs_no_ranker_or_download_library(tmp_path, monkeypatch):
    """Run the whole command with a tiny model, on any available device, with no baseline engine installed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["lightgbm", "pooch", "skops", "uv"]))
import torch
from lmextract.bench import DEFAULT_SHAPE, MODEL_SHAPES
from lmextract.cli import main
sizes = dict(hidden_size=32, num_heads=2, num_layers=2, attention_types=[[["global", "local"], 1]])
MODEL_SHAPES[DEFAULT_SHAPE].update(sizes)
device = "cuda" if torch.cuda.is_available() else "cpu"
options = "--workload contrastive-1 --limit 2 --repeats 1 --memory 10GB --out {tmp_path}"
main(["bench", "gpu", "--device", device, *options.split()])
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    report = json.loads((tmp_path / "gpu.json").read_text())
    result = report["memory"]["10GB"]["workloads"]["contrastive-1"]
    assert "attention" in report["kernel_errors"]
    assert result["rows_a_prefix"] > 100
    assert "installation failed" in result["contenders"]["transformers-4"]["absent"]
