"""Greedy decoding that reports the runner-up tokens."""

import numpy as np
import pytest

import oracles
from lmextract.engine import Greedy, GreedyWithAlternatives

PREFIXES = oracles.make_random_prefixes() * 2


def test_greedy_with_alternatives_generates_the_greedy_suffixes(engine):
    oracles.assert_same_candidates(
        oracles.collect_candidates(engine, PREFIXES, GreedyWithAlternatives(), 5),
        oracles.collect_candidates(engine, PREFIXES, Greedy(), 5),
    )


@pytest.mark.parametrize("alternative_count", [3, 31])
def test_greedy_with_alternatives_reports_the_runner_up_tokens(engine, alternative_count):
    hf_model = engine.checkpoint.load_model()
    count = min(alternative_count, oracles.VOCAB_SIZE - 1)
    example_ids = []
    for batch in engine.generate(PREFIXES, GreedyWithAlternatives(alternative_count=alternative_count), 5):
        alternatives = batch.alternatives
        assert alternatives.example_id.tolist() == batch.candidates.example_id.tolist()
        for row, example_id in enumerate(alternatives.example_id):
            (expected,) = oracles.compute_distributions(
                hf_model, PREFIXES[example_id], [batch.candidates.tokens[row].tolist()]
            )
            expected_logprobs = -np.sort(-expected)[:, 1 : 1 + count]
            assert alternatives.tokens[row, :, :count].tolist() == np.argsort(-expected)[:, 1 : 1 + count].tolist()
            np.testing.assert_allclose(alternatives.logprobs[row, :, :count], expected_logprobs, atol=1e-4)
            assert np.isneginf(alternatives.logprobs[row, :, count:]).all()
        example_ids += batch.example_ids.tolist()
    assert sorted(example_ids) == list(range(len(PREFIXES)))
