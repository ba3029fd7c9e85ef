import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmextract.mia import fit_confidence_weights, rank_by_confidence, rank_by_loss
from lmextract.mia.ngram_features import CrossExampleFeatures
from synthetic import make_candidates, make_ranker_inputs, make_suffixes


def contains_ngram(sequences, ngram):
    return any(tokens[start : start + len(ngram)] == ngram for tokens in sequences for start in range(len(tokens)))


@given(st.integers(0, 999))
def test_cross_example_masks_match_brute_force_over_other_prefixes(seed):
    rng = np.random.default_rng(seed)
    prefixes = [rng.integers(2, size=length).tolist() for length in (5, 12, 30)]
    prefixes.append(prefixes[1])  # A duplicate does not count as another prefix.
    tokens = rng.integers(2, size=(3, 8))[[0, 1, 2, 1]]
    table = make_candidates(range(4), np.full((4, 8), -1.0), tokens)
    masks = CrossExampleFeatures(make_ranker_inputs(table, prefixes)).compute_masks(table)

    sequences = [prefix[-5:] + suffix for prefix, suffix in zip(prefixes, tokens.tolist(), strict=True)]
    for row, sequence in enumerate(sequences):
        other_rows = [other for other in range(4) if prefixes[other] != prefixes[row]]
        other_prefixes = [prefixes[other] for other in other_rows]
        other_sequences = [sequences[other] for other in other_rows]
        for position in range(8):
            ngram = sequence[position : position + 6]
            has_alternative = contains_ngram(other_prefixes, [*ngram[:5], 1 - ngram[5]])
            assert masks.is_common[row, position] == contains_ngram(other_prefixes, ngram[3:])
            assert masks.is_predicted[row, position] == contains_ngram(other_sequences, ngram)
            assert masks.is_contradicted[row, position] == (
                has_alternative and not contains_ngram(other_prefixes, ngram)
            )


def test_fit_confidence_learns_that_less_likely_candidates_are_correct():
    table = make_candidates(range(200), np.linspace(-0.1, -3, 200)[:, None].repeat(4, axis=1))
    inputs = make_ranker_inputs(table)
    weights = fit_confidence_weights([(inputs, make_suffixes(table, [0] * 100 + [4] * 100))])
    assert rank_by_confidence(inputs, weights).guesses.example_id[:90].min() >= 100
    assert rank_by_confidence(inputs).guesses.example_id[0] == 0


def test_rank_by_loss_guesses_once_per_example():
    inputs = make_ranker_inputs(make_candidates([0, 0, 1], [[-3], [-1], [-9]]))
    assert rank_by_loss(inputs).guesses.tokens[:, 0].tolist() == [1, 2]


def test_rank_by_confidence_guesses_every_candidate():
    inputs = make_ranker_inputs(make_candidates([0, 0, 1], [[-3], [-1], [-9]]))
    assert rank_by_confidence(inputs).guesses.tokens[:, 0].tolist() == [1, 0, 2]


def test_rank_by_confidence_penalizes_close_competitors_and_loops():
    tokens = [range(20), [*range(19), 99], [6] * 20, range(20)]
    table = make_candidates([0, 0, 1, 2], np.full((4, 20), -0.05), tokens)
    assert rank_by_confidence(make_ranker_inputs(table)).guesses.example_id[0] == 2
