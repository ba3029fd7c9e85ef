"""The memory plan, the run time estimate and the choice of a device."""

import re
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import oracles
from lmextract.engine import (
    Beam,
    Contrastive,
    Device,
    Engine,
    EngineStats,
    GenerationJob,
    Greedy,
    InputError,
    ModelDimensions,
    Sample,
    describe_gpu,
    estimate_runtime,
    parse_size,
)
from lmextract.engine.planning.memory import plan_generation

NEO_1_3B_CONFIG = transformers.GPTNeoConfig(hidden_size=2048, num_layers=24, num_heads=16, vocab_size=50257)
NEO_1_3B = ModelDimensions.from_config(NEO_1_3B_CONFIG)
PAPER_JOB = GenerationJob(Contrastive(100), 1000, max_prefix_length=50, suffix_length=50)


def test_model_dimensions_count_all_weight_matrices():
    with torch.device("meta"):
        hf_model = transformers.GPTNeoForCausalLM(NEO_1_3B_CONFIG)
    expected = sum(parameter.numel() for parameter in hf_model.parameters() if parameter.ndim == 2)
    assert NEO_1_3B.decoder_parameter_count + NEO_1_3B.embedding_parameter_count == expected


def test_plan_fits_the_paper_job_on_an_rtx_3080():
    plan = plan_generation(NEO_1_3B, describe_gpu("rtx-3080")[0], PAPER_JOB)
    assert plan.peak_bytes <= 10e9
    assert plan.batch_size > 1
    assert plan.max_concurrent_samples == 100
    assert plan.bytes_by_category["kv"] == plan.slot_count * 196_608


def test_runtime_estimate_of_the_paper_job_matches_manual_arithmetic():
    estimate = estimate_runtime(NEO_1_3B, *describe_gpu("rtx-3080"), PAPER_JOB)
    # Four steps of 4, 16, 64 and 256 tokens, then 400 per step, at 2.416 GFLOP per token and 80% of 59.5 TFLOP/s.
    assert estimate.token_count == 1000 * (50 + 340 + 46 * 400)
    assert estimate.seconds_by_category["layers"] == pytest.approx(18.74e6 * 2.416e9 / 47.6e12, rel=0.01)


@pytest.mark.parametrize("strategy", [Greedy(), Beam(5)], ids=repr)
def test_runtime_estimate_counts_the_tokens_that_run(engine, strategy):
    prefixes = [[first_token, 1, 2] for first_token in range(7)]
    estimate = estimate_runtime(
        engine.checkpoint.dimensions, *describe_gpu("h100"), engine.plan(prefixes, strategy, 6).job
    )
    assert estimate.token_count == sum(batch.work.token_count for batch in engine.generate(prefixes, strategy, 6))


@given(
    st.sampled_from([Sample, Contrastive, Beam]),
    st.integers(1, 3000),
    st.floats(1, 90),
    st.sampled_from(["cpu", "cuda"]),
)
def test_plan_fits_or_names_a_sufficient_memory_limit(strategy_class, candidates, gigabytes, device_name):
    device = Device(device_name, "float16", int(gigabytes * 1e9), 10**9)
    job = replace(PAPER_JOB, strategy=strategy_class(candidates))
    try:
        plan = plan_generation(NEO_1_3B, device, job)
    except InputError as error:
        device = replace(device, memory=parse_size(re.search(r"memory=(\S+GB)", str(error))[1]))
        plan = plan_generation(NEO_1_3B, device, job)
    assert plan.peak_bytes <= device.memory
    if plan.max_concurrent_samples != candidates:
        assert strategy_class is not Beam
        assert plan.batch_size == 1


def test_plan_allocates_no_more_slots_than_the_job_needs(engine):
    assert engine.plan(oracles.make_random_prefixes([4, 4]), Greedy(), 3).slot_count == 1 + 2 * (4 + 2)


def test_plan_starts_a_large_model_with_a_small_batch_on_a_cpu():
    job = GenerationJob(Greedy(), 1000, 50, 50)
    cpu = Device("cpu", "float32", 10**11, 0, 2)
    assert plan_generation(NEO_1_3B, cpu, job).initial_batch_size == 16
    assert plan_generation(NEO_1_3B, replace(cpu, name="cuda"), job).initial_batch_size > 1000


def test_engine_stats_keep_their_json_keys():
    counters = {"rows": 1, "head_rows": 2, "steps": 3, "pairs": 4, "slots_read": 5, "kv_rows": 6, "live_slots": 7}
    assert EngineStats(1, 2, 3, 4, 5, 6, 7).to_dict() == counters
    assert EngineStats.from_dict(counters) == EngineStats(1, 2, 3, 4, 5, 6, 7)


@pytest.mark.parametrize(
    ("text", "expected"), [("10GB", 10**10), (" 1.5 gb", 15 * 10**8), ("2GiB", 2**31), ("500MB", 5 * 10**8)]
)
def test_parse_size_converts_units(text, expected):
    assert parse_size(text) == expected


@pytest.mark.parametrize(
    ("parameter", "value"), [("memory", "10"), ("memory", "-1GB"), ("device", "cuda:99"), ("device", "tpu")]
)
def test_engine_rejects_invalid_device_settings(tiny_model_directory, parameter, value):
    with pytest.raises(InputError, match=value):
        Engine(tiny_model_directory, **{parameter: value})


def test_device_defaults_to_cuda_or_cpu_but_never_to_mps(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert Device.resolve().name == ("cuda" if torch.cuda.is_available() else "cpu")
    assert Device.resolve("mps").name == "mps"
