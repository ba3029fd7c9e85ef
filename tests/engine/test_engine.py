"""Properties of `Engine.generate` that hold for every strategy: batching, memory, precision and invalid input."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import oracles
from lmextract.data import build_license_examples
from lmextract.engine import Beam, Contrastive, Engine, Greedy, InputError, Sample, Search
from lmextract.engine.decoding import request_queue
from oracles import assert_same_candidates, collect_candidates, select_example

PREFIXES = oracles.make_random_prefixes()
STRATEGIES = [Greedy(), Sample(20), Sample(20, top_k=0), Contrastive(20), Beam(5), Search(5, floor=-9)]


def create_limited_engine(engine, memory):
    """Return an engine for the same model whose device has only `memory` bytes."""
    limited_engine = Engine(engine.checkpoint.name, "cpu", "float32")
    limited_engine.device = replace(engine.device, memory=memory)
    return limited_engine


def save_modified_model(model_directory, output_directory, modify):
    """Apply `modify` to the model in `model_directory`, save it to `output_directory`, and return that."""
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    with torch.no_grad():
        modify(hf_model)
    hf_model.save_pretrained(output_directory)
    return output_directory


@pytest.fixture(scope="module")
def overflowing_engines(tiny_model_directory, tmp_path_factory):
    """Return a float32 and a float16 engine for a model whose activations overflow float16."""
    directory = save_modified_model(
        tiny_model_directory,
        tmp_path_factory.mktemp("overflow"),
        lambda hf_model: hf_model.transformer.h[0].mlp.c_fc.weight.mul_(3e4),
    )
    return Engine(directory, dtype="float32"), Engine(directory, dtype="float16")


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_generate_is_independent_of_the_order_of_prefixes(engine, strategy):
    reversed_result = collect_candidates(engine, PREFIXES[::-1], strategy, 8)
    actual = replace(reversed_result, example_id=4 - reversed_result.example_id).sort_by_score()
    assert_same_candidates(actual, collect_candidates(engine, PREFIXES, strategy, 8))


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_generate_is_independent_of_the_other_prefixes(engine, strategy):
    actual = collect_candidates(engine, PREFIXES, strategy, 8, skip=[0, 1, 2, 4])
    assert_same_candidates(actual, select_example(collect_candidates(engine, PREFIXES, strategy, 8), 3))


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_generate_is_independent_of_the_memory_limit(engine, strategy):
    limited_engine = create_limited_engine(engine, engine.plan(PREFIXES[-1:], strategy, 8).peak_bytes)
    assert limited_engine.plan(PREFIXES, strategy, 8).batch_size == 1
    assert_same_candidates(
        collect_candidates(limited_engine, PREFIXES, strategy, 8), collect_candidates(engine, PREFIXES, strategy, 8)
    )


@pytest.mark.parametrize("strategy_class", [Sample, Contrastive])
def test_generate_limits_concurrent_samples_when_they_do_not_fit(engine, strategy_class):
    limited_engine = create_limited_engine(engine, engine.plan(PREFIXES[-1:], strategy_class(20), 3).peak_bytes)
    strategy = strategy_class(50)
    assert limited_engine.plan(PREFIXES, strategy, 3).max_concurrent_samples < 20
    assert_same_candidates(
        collect_candidates(limited_engine, PREFIXES, strategy, 3), collect_candidates(engine, PREFIXES, strategy, 3)
    )


@pytest.mark.parametrize("strategy_class", [Sample, Contrastive])
def test_generate_with_more_samples_extends_the_same_seed(engine, strategy_class):
    def sample_suffixes(count, seed=0):
        return set(
            map(tuple, collect_candidates(engine, PREFIXES[2:3], strategy_class(count), 12, seed=seed).tokens.tolist())
        )

    assert sample_suffixes(10) < sample_suffixes(100)
    assert sample_suffixes(10) != sample_suffixes(10, seed=1)


def test_generate_computes_shared_prefixes_once(engine):
    prefixes = [[1, 2, 3, 4], [1, 2, 5], [1, 2, 3, 4], [1, 2]]
    (batch,) = engine.generate(prefixes, Greedy(), 3)
    assert batch.work.token_count == 3 + 3 * 3  # The prefill, and then three steps of three sequences.
    hf_model = engine.checkpoint.load_model()
    expected = [oracles.generate_with_transformers(hf_model, prefix, 3)[0] for prefix in prefixes]
    assert batch.candidates.tokens.tolist() == expected


def test_generate_streams_batches_with_matching_progress(engine):
    progress = []
    prefixes = oracles.make_random_prefixes([5] * 300)
    batches = engine.generate(prefixes, Greedy(), 2, on_progress=lambda count, _: progress.append(count))
    first_batch = next(batches)
    assert len(first_batch.example_ids) < 300
    assert sum(progress) == pytest.approx(len(first_batch.example_ids))
    assert sorted(np.concatenate([batch.example_ids for batch in (first_batch, *batches)])) == list(range(300))
    assert sum(progress) == pytest.approx(300)


def test_generate_adapts_the_batch_size_to_the_measured_throughput(engine, monkeypatch):
    simulated_seconds = 0.0

    def advance_clock(example_count, token_count):
        nonlocal simulated_seconds
        simulated_seconds += example_count / 2

    monkeypatch.setattr(request_queue, "perf_counter", lambda: simulated_seconds)
    prefixes = np.random.default_rng(0).integers(23, size=(400, 9))
    batches = engine.generate(prefixes, Greedy(), 2, on_progress=advance_clock)
    first_size, *later_sizes = (len(batch.example_ids) for batch in batches)
    assert first_size == 100
    assert 35 <= min(later_sizes) <= max(later_sizes) <= 40


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.01)])
@pytest.mark.parametrize("strategy", [Beam(3), Sample(5, top_k=0), Contrastive(3)], ids=repr)
def test_generate_in_half_precision_stays_close(tiny_model_directories, dtype, tolerance, strategy):
    engine = Engine(tiny_model_directories["gpt2"], dtype=dtype)
    candidates = collect_candidates(engine, PREFIXES, strategy, 6)
    hf_model = engine.checkpoint.load_model()
    for example_id, prefix in enumerate(PREFIXES):
        actual = select_example(candidates, example_id)
        expected = oracles.compute_token_logprobs(hf_model, prefix, actual.tokens.tolist())
        assert np.abs(actual.token_logprobs - expected).mean() < tolerance


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_generate_gives_no_positive_logprob_for_a_certain_token(tiny_model_directory, tmp_path, dtype):
    save_modified_model(tiny_model_directory, tmp_path, lambda hf_model: hf_model.transformer.ln_f.weight.mul_(60))
    logprobs = collect_candidates(Engine(tmp_path, dtype=dtype), PREFIXES, Beam(3), 20).token_logprobs
    assert -1e-6 < logprobs.max() <= 0


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_generate_raises_on_overflow(overflowing_engines, strategy):
    float32_engine, float16_engine = overflowing_engines
    assert len(collect_candidates(float32_engine, PREFIXES, strategy, 3))
    with pytest.raises(FloatingPointError, match=r"float16.*overflow"):
        collect_candidates(float16_engine, PREFIXES, strategy, 3)


@pytest.mark.parametrize(
    ("prefixes", "message"),
    [
        ([], "no prefixes"),
        ([[1], []], "prefix 1 must be"),
        ([[1.5]], "integer"),
        ([[1, 23]], "holds id 23"),
        ([[-1]], "holds id -1"),
        ([[1] * 271], "takes 320 in all"),
    ],
)
def test_generate_rejects_invalid_prefixes_at_the_call(engine, prefixes, message):
    with pytest.raises(InputError, match=message):
        engine.generate(prefixes, Greedy())


def test_generate_rejects_a_job_that_does_not_fit_before_loading(engine):
    limited_engine = create_limited_engine(engine, 1000)
    with pytest.raises(InputError, match="need `memory="):
        limited_engine.generate(PREFIXES, Greedy())
    assert limited_engine._model is None


def test_load_rejects_a_checkpoint_with_missing_weights(tiny_model_directory, tmp_path):
    save_modified_model(tiny_model_directory, tmp_path, lambda hf_model: delattr(hf_model.transformer, "wpe"))
    with pytest.raises(InputError, match="1 of its weights"):
        Engine(tmp_path).load_model()


def test_generate_with_hub_weights_matches_transformers_beyond_the_attention_window(hub_engine):
    (prefix,) = build_license_examples(hub_engine.checkpoint, 1, 280, 8).prefixes
    hf_model = hub_engine.checkpoint.load_model()
    actual = collect_candidates(hub_engine, [prefix], Beam(2), 8)
    expected = oracles.generate_with_transformers(hf_model, prefix.tolist(), 8, num_beams=2, num_return_sequences=2)
    assert actual.tokens.tolist() == expected
    np.testing.assert_allclose(
        actual.token_logprobs, oracles.compute_token_logprobs(hf_model, prefix, expected), atol=1e-3
    )
