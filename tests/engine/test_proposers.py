"""Beam search with a token proposer."""

import numpy as np
import pytest

import oracles
from lmextract.engine import Beam, Engine, Greedy, InputError, Sample
from synthetic import make_known_text

PREFIX = oracles.make_random_prefixes([30])[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.5)])
def test_greedy_follows_an_improbable_proposal_with_unmixed_logprobs(tiny_model_directory, dtype, tolerance):
    engine = Engine(tiny_model_directory, "cpu", dtype)
    hf_model = engine.checkpoint.load_model()
    suffix = []
    for _ in range(4):
        suffix.append(int(oracles.compute_distributions(hf_model, PREFIX, [[*suffix, 0]])[0, -1].argsort()[-6]))
    actual = oracles.collect_candidates(engine, [PREFIX], Greedy(), 4, proposer=make_known_text([PREFIX + suffix]))
    assert actual.tokens.tolist() == [suffix]
    assert actual.token_logprobs == pytest.approx(
        oracles.compute_token_logprobs(hf_model, PREFIX, [suffix]), abs=tolerance
    )
    assert (actual.token_margins < 0).all()
    assert (actual.token_scores > actual.token_logprobs).all()


def test_beam_finds_the_most_probable_suffixes_under_the_mixture(engine):
    proposer = make_known_text([[*PREFIX[-12:], 3, 4], [*PREFIX[-9:], 5, 4], [*PREFIX[-4:], 3, 7]])
    suffixes = oracles.list_all_suffixes(2)
    probabilities = np.exp(oracles.compute_distributions(engine.checkpoint.load_model(), PREFIX, suffixes))
    for suffix_probabilities, suffix in zip(probabilities, suffixes, strict=True):
        for step, distribution in enumerate(suffix_probabilities):
            proposals = proposer.match_prefixes([np.array([*PREFIX, *suffix[:step]])]).proposals[0]
            np.add.at(distribution, proposals.tokens, proposals.compute_weights(np.log(distribution[proposals.tokens])))
            distribution /= distribution.sum()
    scores = np.log(np.take_along_axis(probabilities, np.array(suffixes)[..., None], 2)).sum(axis=(1, 2))
    best_indices = np.argsort(-scores)[:5]
    actual = oracles.collect_candidates(engine, [PREFIX], Beam(5, oracles.VOCAB_SIZE), 2, proposer=proposer)
    assert actual.tokens.tolist() == [list(suffixes[index]) for index in best_indices]
    assert actual.score == pytest.approx(scores[best_indices], abs=1e-3)


def test_beam_wider_than_the_search_space_returns_each_suffix_once(engine):
    actual = oracles.collect_candidates(engine, [PREFIX], Beam(600), 2, proposer=make_known_text([[*PREFIX, 0, 0]]))
    assert sorted(map(tuple, actual.tokens.tolist())) == oracles.list_all_suffixes(2)
    assert np.exp(actual.score).sum() == pytest.approx(1, abs=1e-4)


def test_sample_rejects_a_proposer(engine):
    with pytest.raises(InputError, match="not sample"):
        engine.generate([PREFIX], Sample(), proposer=make_known_text([PREFIX]))
