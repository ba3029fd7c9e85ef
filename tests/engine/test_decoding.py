"""Optimizations of the decode loop that must not change a result: pruning, early stopping, batching and drafts."""

import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import oracles
from lmextract.engine import Beam, Contrastive, Engine, EngineStats, Greedy, InputError, Sample
from lmextract.engine import engine as engine_module
from lmextract.engine.decoding import speculative
from lmextract.engine.planning import memory
from oracles import collect_candidates, select_example

PREFIXES = oracles.make_random_prefixes()


def force_plan(batch_size, max_concurrent_samples, micro_batch_count=1):
    """Return a context in which every job gets a plan of these sizes, whose KV cache has no spare slot."""

    def plan_job(shape, device, job):
        limits = replace(memory.CPU_LIMITS, micro_batch_count=micro_batch_count, min_step_tokens=1)
        with patch.object(memory, "CPU_LIMITS", limits):
            sample_count = min(max_concurrent_samples, job.strategy.max_sequences)
            return memory.create_plan(shape, device, job, batch_size, sample_count)

    return patch.object(engine_module, "plan_generation", plan_job)


def disable_speculation():
    return patch.object(speculative, "MAX_DRAFT_TOKENS", 0)


def collect_stats(engine, *arguments):
    """Return the total counters of `engine.generate(*arguments)`."""
    return EngineStats.sum_batches(batch.work for batch in engine.generate(*arguments))


def truncate_at_eos(tokens, eos_token_ids):
    """Return `tokens` as a tuple that ends with the first of `eos_token_ids`, if it has one."""
    end = next((index + 1 for index, token in enumerate(tokens) if token in eos_token_ids), None)
    return tuple(tokens[:end])


def create_engine_with_eos(model_directory, output_directory, eos_token_ids):
    """Copy the model in `model_directory` with other `eos_token_ids`, and return a float32 engine for it."""
    shutil.copytree(model_directory, output_directory)
    transformers.GenerationConfig(eos_token_id=eos_token_ids).save_pretrained(output_directory)
    return Engine(output_directory, "cpu", "float32")


@pytest.fixture(scope="module")
def eos_token_ids(engine):
    """Return the two tokens that the tiny model generates most often."""
    return np.bincount(collect_candidates(engine, PREFIXES, Sample(20), 6).tokens.ravel()).argsort()[-2:].tolist()


@pytest.fixture(scope="module")
def eos_engine(tiny_model_directory, eos_token_ids, tmp_path_factory):
    return create_engine_with_eos(tiny_model_directory, tmp_path_factory.mktemp("eos") / "model", eos_token_ids)


@settings(max_examples=60)
@given(
    strategy=st.sampled_from([Sample(24), Sample(24, 2), Sample(24, 0, 0.9, 0.6), Contrastive(24)]),
    keep=st.sampled_from([1, 1, 2, 7, 24]),
    stop_at_end=st.booleans(),
    seed=st.integers(0, 99),
    length=st.integers(1, 7),
    sizes=st.tuples(st.integers(1, 5), st.just(24), st.integers(1, 2)) | st.tuples(st.just(1), st.integers(1, 23)),
)
def test_keep_returns_the_best_of_all_samples(eos_engine, strategy, keep, stop_at_end, seed, length, sizes):
    strategy = replace(strategy, stop_at_end=stop_at_end)
    all_candidates = collect_candidates(eos_engine, PREFIXES, strategy, length, seed=seed)
    with force_plan(*sizes):
        kept_candidates = collect_candidates(eos_engine, PREFIXES, replace(strategy, keep=keep), length, seed=seed)
    for example_id in range(len(PREFIXES)):
        actual = select_example(kept_candidates, example_id)
        expected = select_example(all_candidates, example_id)
        assert actual.tokens.tolist() == expected.tokens[:keep].tolist()
        assert actual.count.tolist() == expected.count[:keep].tolist()
        assert set(actual.distinct) == set(expected.distinct) == {len(set(map(tuple, expected.tokens.tolist())))}
        assert expected.count.sum() == 24
        np.testing.assert_allclose(actual.token_margins, expected.token_margins[:keep], atol=1e-4)
        np.testing.assert_allclose(actual.token_states, expected.token_states[:keep], atol=5e-3)


@pytest.mark.parametrize("strategy_class", [Sample, Contrastive])
def test_keep_computes_fewer_tokens(engine, strategy_class):
    unpruned = collect_stats(engine, PREFIXES, strategy_class(60), 20)
    assert collect_stats(engine, PREFIXES, strategy_class(60, keep=1), 20).token_count < 0.75 * unpruned.token_count


@pytest.mark.parametrize("max_concurrent_samples", [1, 3, 7])
@pytest.mark.parametrize("strategy_class", [Sample, Contrastive])
def test_limiting_concurrent_samples_computes_no_extra_token(engine, strategy_class, max_concurrent_samples):
    expected = collect_stats(engine, PREFIXES[3:4], strategy_class(30), 8)
    with force_plan(1, max_concurrent_samples), disable_speculation():
        assert collect_stats(engine, PREFIXES[3:4], strategy_class(30), 8).token_count == expected.token_count


@pytest.mark.parametrize("strategy", [Greedy(), Sample(12), Contrastive(12)], ids=repr)
def test_stop_at_end_truncates_the_unstopped_suffixes(eos_engine, eos_token_ids, strategy):
    stopping_strategy = replace(strategy, stop_at_end=True)
    stopped = collect_candidates(eos_engine, PREFIXES, stopping_strategy, 8)
    unstopped = collect_candidates(eos_engine, PREFIXES, strategy, 8)
    hf_model = eos_engine.checkpoint.load_model()
    for example_id, prefix in enumerate(PREFIXES):
        actual = select_example(stopped, example_id)
        suffixes = [truncate_at_eos(tokens, eos_token_ids) for tokens in actual.tokens.tolist()]
        unstopped_suffixes = select_example(unstopped, example_id).tokens.tolist()
        assert sorted(suffixes) == sorted({truncate_at_eos(tokens, eos_token_ids) for tokens in unstopped_suffixes})
        for suffix, tokens, logprob in zip(suffixes, actual.tokens, actual.logprob, strict=True):
            assert set(tokens[len(suffix) - 1 :]) == {suffix[-1]}
            assert logprob == pytest.approx(oracles.compute_token_logprobs(hf_model, prefix, [suffix]).sum(), abs=1e-3)
    stopped_stats = collect_stats(eos_engine, PREFIXES, stopping_strategy, 8)
    assert stopped_stats.token_count < collect_stats(eos_engine, PREFIXES, strategy, 8).token_count


def test_stop_at_end_with_a_wide_beam_finds_the_best_suffixes_of_any_length(eos_engine, eos_token_ids):
    suffixes = oracles.list_all_suffixes(3)
    cumulative = oracles.compute_token_logprobs(eos_engine.checkpoint.load_model(), PREFIXES[2], suffixes).cumsum(
        axis=1
    )
    logprobs = {}
    for suffix, suffix_logprobs in zip(suffixes, cumulative, strict=True):
        truncated = truncate_at_eos(suffix, eos_token_ids)
        logprobs[truncated] = suffix_logprobs[len(truncated) - 1]
    expected = sorted(logprobs, key=logprobs.get, reverse=True)[:9]
    actual = collect_candidates(eos_engine, PREFIXES[2:3], Beam(9, 600, stop_at_end=True), 3)
    assert [truncate_at_eos(tokens, eos_token_ids) for tokens in actual.tokens.tolist()] == expected
    assert len(set(map(len, expected))) > 1


def test_stop_at_end_requires_an_eos_token(tiny_model_directory, tmp_path):
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model_directory)
    hf_model.config.eos_token_id = None
    hf_model.generation_config.eos_token_id = None
    hf_model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="needs an end-of-text token"):
        Engine(tmp_path).generate(PREFIXES, Greedy(stop_at_end=True))


def test_continuous_batching_replaces_finished_requests_without_repeating_the_prefill(eos_engine):
    strategy = Sample(1, stop_at_end=True)
    prefixes = [[1] * 30 + ending for ending in oracles.make_random_prefixes([4] * 40)]
    expected = collect_candidates(eos_engine, prefixes, strategy, 12)
    with force_plan(4, 2), disable_speculation():
        actual = collect_candidates(eos_engine, prefixes, strategy, 12)
        stats = collect_stats(eos_engine, prefixes, strategy, 12)
    assert actual.tokens.tolist() == expected.tokens.tolist()
    assert stats.kv_only_token_count == len({tuple(prefix[: end + 1]) for prefix in prefixes for end in range(33)})
    static_batching_steps = actual.lengths.reshape(10, 4).max(axis=1).sum()
    assert stats.step_count < 0.8 * static_batching_steps


@pytest.mark.parametrize("strategy", [Greedy(), Sample(1, 2)], ids=repr)
def test_speculation_saves_steps_without_changing_a_token(engine, strategy):
    step_count = 0
    for prefix in oracles.make_random_prefixes([1, 5, 30, 60]):
        (batch,) = engine.generate([prefix], strategy, 40)
        with disable_speculation():
            expected = collect_candidates(engine, [prefix], strategy, 40)
        oracles.assert_same_candidates(batch.candidates, expected)
        np.testing.assert_allclose(batch.candidates.token_states, expected.token_states, atol=5e-3)
        step_count += batch.work.step_count
    assert step_count < 0.9 * 4 * 40


@pytest.mark.parametrize(
    ("context", "expected"), [([1, 2, 3, 9, 2, 4, 1, 2], [3, 9, 2]), ([5, 7, 5], [7, 5, 7]), ([1, 2, 3], []), ([1], [])]
)
def test_propose_ngram_draft_follows_the_longest_match(context, expected):
    assert speculative.propose_ngram_draft(np.array(context), 3).tolist() == expected


def test_speculation_discards_the_drafts_of_a_finished_request(engine, tiny_model_directory, tmp_path):
    first_prefix = [1, 5, 7, 3, 4, 2, 5]
    second_prefix = [2, 3, 4, 6, 8, 9, 10, 7]
    eos_token_id = collect_candidates(engine, [first_prefix], Greedy(), 1).tokens.item()
    eos_engine = create_engine_with_eos(tiny_model_directory, tmp_path / "model", eos_token_id)
    strategy = Greedy(stop_at_end=True)
    with force_plan(1, 1):
        actual = select_example(collect_candidates(eos_engine, [first_prefix, second_prefix], strategy, 4), 1)
    assert actual.logprob == pytest.approx(
        collect_candidates(eos_engine, [second_prefix], strategy, 4).logprob, abs=1e-4
    )
