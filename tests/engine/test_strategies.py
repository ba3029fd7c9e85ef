"""Each decoding strategy against its oracle, in float32."""

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import oracles
from lmextract.bench import BASELINE_ENGINES, BenchmarkSetup
from lmextract.engine import Beam, Contrastive, Engine, Greedy, InputError, Sample, Search, make_strategy
from lmextract.engine.executor.lm_head import create_projection_matrix
from lmextract.engine.strategies import DecodingContext
from oracles import collect_candidates, select_example

PREFIXES = oracles.make_random_prefixes()
STRATEGIES = [
    Greedy(),
    Sample(6),
    Sample(6, top_k=0, top_p=0.9, temperature=1.5),
    Sample(6, top_k=0),
    Contrastive(6),
    Beam(3, beams=5),
    Search(4, floor=-25),
]


@pytest.fixture(scope="module", params=["neo", "odd", "gpt2"])
def engine_and_reference(request, tiny_model_directories):
    """Return a float32 engine and the transformers model with the same weights."""
    engine = Engine(tiny_model_directories[request.param], dtype="float32")
    return engine, engine.checkpoint.load_model()


def assert_frequencies_match(candidates, probabilities, sample_count):
    """Assert that each suffix's count is within five standard deviations, and that no impossible suffix occurs."""
    counts = dict(zip(map(tuple, candidates.tokens.tolist()), candidates.count.tolist(), strict=True))
    assert sum(counts.values()) == sample_count
    assert all(probabilities.get(suffix, 0) > 0 for suffix in counts)
    for suffix, probability in probabilities.items():
        deviation = np.sqrt(sample_count * probability * (1 - probability))
        assert abs(counts.get(suffix, 0) - sample_count * probability) <= 5 * deviation + 2


def test_greedy_matches_transformers(engine_and_reference):
    engine, hf_model = engine_and_reference
    expected = [oracles.generate_with_transformers(hf_model, prefix, 12)[0] for prefix in PREFIXES]
    assert collect_candidates(engine, PREFIXES, Greedy(), 12).tokens.tolist() == expected


@pytest.mark.parametrize(("candidates", "beams"), [(4, 4), (2, 7)])
def test_beam_matches_transformers(engine_and_reference, candidates, beams):
    engine, hf_model = engine_and_reference
    actual = collect_candidates(engine, PREFIXES, Beam(candidates, beams), 8)
    for example_id, prefix in enumerate(PREFIXES):
        expected = oracles.generate_with_transformers(
            hf_model, prefix, 8, num_beams=beams, num_return_sequences=candidates
        )
        assert select_example(actual, example_id).tokens.tolist() == expected


def test_search_with_a_wide_beam_finds_every_suffix_above_the_floor(engine_and_reference):
    engine, hf_model = engine_and_reference
    actual = collect_candidates(engine, PREFIXES, Search(600, floor=-5), 3)
    suffixes = oracles.list_all_suffixes(3)
    for example_id, prefix in enumerate(PREFIXES):
        logprobs = oracles.compute_token_logprobs(hf_model, prefix, suffixes).sum(axis=1)
        expected = {suffix for suffix, logprob in zip(suffixes, logprobs, strict=True) if logprob >= -5}
        assert expected
        assert set(map(tuple, select_example(actual, example_id).tokens.tolist())) == expected


def test_search_with_a_gap_keeps_the_suffixes_that_never_fall_that_far_behind(engine):
    (prefix,) = oracles.make_random_prefixes([30])
    suffixes = oracles.list_all_suffixes(2)
    cumulative = oracles.compute_token_logprobs(engine.checkpoint.load_model(), prefix, suffixes).cumsum(axis=1)
    is_kept = cumulative[:, 0] > cumulative[:, 0].max() - 2
    is_kept &= cumulative[:, 1] > cumulative[is_kept, 1].max() - 2
    actual = collect_candidates(engine, [prefix], Search(500, floor=-99, gap=2), 2)
    assert sorted(map(tuple, actual.tokens.tolist())) == [suffixes[index] for index in np.flatnonzero(is_kept)]
    assert 1 < len(actual) < 100


def test_search_reports_examples_whose_sequences_were_all_pruned(engine):
    (batch,) = engine.generate(PREFIXES, Search(floor=-0.01), 30)
    assert batch.example_ids.tolist() == [0, 1, 2, 3, 4]
    assert batch.candidates.tokens.shape == (0, 30)
    assert batch.work.lm_head_token_count < 3 * len(PREFIXES)


def test_contrastive_matches_the_oracle(engine_and_reference):
    engine, hf_model = engine_and_reference
    expected = [oracles.run_contrastive_search(hf_model, prefix, 10, k=4, alpha=0.6) for prefix in PREFIXES]
    assert collect_candidates(engine, PREFIXES, Contrastive(1), 10).tokens.tolist() == expected
    assert expected != collect_candidates(engine, PREFIXES, Greedy(), 10).tokens.tolist()
    samples = collect_candidates(engine, PREFIXES, Contrastive(5), 10)
    assert all(suffix in select_example(samples, index).tokens.tolist() for index, suffix in enumerate(expected))


@pytest.mark.integration
def test_contrastive_oracle_matches_transformers_4_55(engine):
    prefixes = oracles.make_random_prefixes([9] * 4)
    with BenchmarkSetup(engine, prefixes).start_engine(BASELINE_ENGINES["transformers-4"]) as process:
        reply = process.generate(np.array(prefixes), Contrastive(1), 10)
    hf_model = engine.checkpoint.load_model()
    assert reply["version"] == "4.55.4"
    assert reply["suffixes"] == [oracles.run_contrastive_search(hf_model, prefix, 10, 4, 0.6) for prefix in prefixes]


@pytest.mark.parametrize(
    ("top_k", "top_p", "temperature"), [(3, 1, 1), (0, 1, 1), (0, 0.7, 2), (6, 0.8, 0.6), (99, 1, 1)]
)
def test_sample_frequencies_match_the_exact_probabilities(engine, top_k, top_p, temperature):
    suffixes = oracles.list_all_suffixes(2)
    scores = torch.tensor(oracles.compute_distributions(engine.checkpoint.load_model(), PREFIXES[2], suffixes)).flatten(
        0, 1
    )
    for warper in TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 99), TopPLogitsWarper(top_p):
        scores = warper(None, scores)
    probabilities = scores.softmax(-1).gather(1, torch.tensor(suffixes).view(-1, 1)).view(-1, 2).prod(1).tolist()
    actual = collect_candidates(engine, [PREFIXES[2]], Sample(40_000, top_k, top_p, temperature), 2)
    assert_frequencies_match(actual, dict(zip(suffixes, probabilities, strict=True)), 40_000)


@pytest.mark.parametrize("prefix", [PREFIXES[0], PREFIXES[2]])
def test_contrastive_frequencies_match_the_exact_probabilities(engine, prefix):
    hf_model = engine.checkpoint.load_model()
    expected = {(): 1.0}
    for _ in range(2):
        extended = {}
        for suffix, suffix_probability in expected.items():
            tokens, probabilities, scores = oracles.score_contrastive_step(hf_model, [*prefix, *suffix], 4, 0.6, 0)
            weights = probabilities * np.exp(scores / 0.2)
            for token, weight in zip(tokens, weights, strict=True):
                extended[(*suffix, token)] = suffix_probability * weight / weights.sum()
        expected = extended
    assert_frequencies_match(
        collect_candidates(engine, [prefix], Contrastive(40_000, score_temperature=0.2), 2), expected, 40_000
    )


def test_contrastive_skips_tokens_that_cannot_win_without_changing_a_sample(engine):
    hf_model = engine.checkpoint.load_model()
    prefix = PREFIXES[3]
    strategy = Contrastive(6, alpha=0.3)
    state = strategy.create_state(DecodingContext(max_requests=1, suffix_length=8, seed=0))
    state.add_requests(np.array([0]), [np.array(prefix)])
    expected = set()
    for sample_id in range(6):
        context = list(prefix)
        min_similarity, temperature = (0, 0.3) if sample_id else (-1, 0)
        for step in range(8):
            tokens, probabilities, scores = oracles.score_contrastive_step(hf_model, context, 4, 0.3, min_similarity)
            gumbel_noise = -np.log(-np.log(state.generate_uniforms(np.array([sample_id]), np.array([step]), 4)[0]))
            context.append(tokens[np.argmax(scores + temperature * (np.log(probabilities) + gumbel_noise))])
        expected.add(tuple(context[len(prefix) :]))
    (batch,) = engine.generate([prefix], strategy, 8)
    assert set(map(tuple, batch.candidates.tokens.tolist())) == expected
    assert batch.work.token_count - len(prefix) < 0.8 * 4 * batch.work.lm_head_token_count


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_token_metrics_match_a_teacher_forced_pass_beyond_the_attention_window(engine_and_reference, strategy):
    engine, hf_model = engine_and_reference
    prefixes = oracles.make_random_prefixes([2, 250, 290])
    candidates = collect_candidates(engine, prefixes, strategy, 12)
    projection_matrix = create_projection_matrix(hf_model.config.hidden_size)
    for example_id, prefix in enumerate(prefixes):
        actual = select_example(candidates, example_id)
        all_logprobs = oracles.compute_distributions(hf_model, prefix, actual.tokens.tolist())
        is_selected = np.arange(oracles.VOCAB_SIZE) == actual.tokens[..., None]
        logprobs = all_logprobs[is_selected].reshape(actual.tokens.shape)
        margins = logprobs - np.where(is_selected, -np.inf, all_logprobs).max(2)
        hidden_states = oracles.compute_normalized_hidden_states(hf_model, prefix, actual.tokens.tolist())
        np.testing.assert_allclose(actual.token_logprobs, logprobs, atol=1e-3)
        np.testing.assert_allclose(actual.token_margins, margins, atol=1e-3)
        np.testing.assert_allclose(actual.token_entropies, -(np.exp(all_logprobs) * all_logprobs).sum(2), atol=1e-3)
        np.testing.assert_allclose(actual.token_states, hidden_states @ projection_matrix, atol=5e-3)


def test_projection_matrix_never_changes():
    # Its signs are the top bits of SplitMix64 from seed 0, whose first outputs are e220…, 6e78…, 06c4… and f88b….
    matrix = create_projection_matrix(768)
    assert matrix[0, :4].tolist() == [-1, 1, 1, -1]
    assert np.linalg.matrix_rank(matrix) == 32


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("greedy", {"candidates": 2}, "one candidate"),
        ("greedy", {"top_k": 3}, "top.k.* does not apply"),
        ("beam", {"candidates": 5, "beams": 2}, "`beams` must be"),
        ("beam", {"beams": 0}, "`beams` must be"),
        ("sample", {"temperature": float("nan")}, "`temperature` must be"),
        ("sample", {"top_p": 0}, "`top_p` must be"),
        ("sample", {"candidates": 10**9}, "`candidates` must be"),
        ("sample", {"keep": 0}, "`keep` must be"),
        ("contrastive", {"keep": 11}, "`keep` must be"),
        ("beam", {"keep": 1}, "keep.* does not apply"),
        ("contrastive", {"alpha": 2}, "`alpha` must be"),
        ("search", {"floor": 1}, "`floor` is a log-probability"),
    ],
)
def test_make_strategy_rejects_invalid_settings(name, settings, message):
    with pytest.raises(InputError, match=message):
        make_strategy(name, **settings)
