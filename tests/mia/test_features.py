import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmextract.mia import FEATURE_GROUPS
from lmextract.mia.repeats import MAX_REPEAT_DISTANCE, MAX_REPEAT_LENGTH, compute_repeat_lengths
from lmextract.mia.stepwise.features import UncertainTokens, compute_features
from lmextract.mia.stepwise.neighbors import MAX_POINTS_PER_LABEL, NearestNeighborIndex
from synthetic import make_candidates, make_known_text, make_ranker_inputs

BINARY_SEQUENCES = st.lists(st.integers(0, 1), min_size=1, max_size=130)


def compute_all_features(table, prefixes=None, known=None):
    return compute_features(UncertainTokens(table, make_ranker_inputs(table, prefixes, known=known)), FEATURE_GROUPS)


@pytest.mark.parametrize("length", [1, 2, 50])
def test_features_are_finite_for_extreme_logprobs(length):
    table = make_candidates([0, 2, 2], np.repeat([[0], [-300], [-900]], length, axis=1))
    assert np.isfinite(list(compute_all_features(table).values())).all()


def test_loss_features_describe_least_likely_tokens_in_position_order():
    losses = np.random.default_rng(0).permutation(14) + 1.0
    features = compute_all_features(make_candidates([0], [-losses]))
    positions = np.flatnonzero(losses > 6)
    next_losses = [losses[position + 1 : position + 4].mean() if position < 13 else -1 for position in positions]
    earlier_losses = [losses[:position].mean() if position else -1 for position in positions]
    assert features["loss"][0].tolist() == losses[positions].tolist()
    assert features["next_3_loss"][0] == pytest.approx(next_losses)
    assert features["earlier_loss"][0] == pytest.approx(earlier_losses)


def test_competitor_features_separate_examples_with_equal_prefixes():
    probabilities = [[0.8, 0.5], [0.2, 1.0], [0.8, 0.25], [0.8, 0.5]]
    table = make_candidates([0, 0, 0, 1], np.log(probabilities), tokens=[[1, 2], [4, 2], [1, 3], [1, 2]])
    features = compute_all_features(table, [[7], [7]])
    assert features["share"][:, 0] == pytest.approx([0.5, 0.25, 0.25, 1])
    assert features["agreement"] == pytest.approx(np.array([[0.75, 2 / 3], [0.25, 1], [0.75, 1 / 3], [1, 1]]))
    assert np.exp(features["onward_logprob"][:, 0]) == pytest.approx([0.75, 1, 0.75, 0.5])


def test_known_text_features_measure_matches_in_both_directions():
    table = make_candidates([0], [[-1, -2, -3, -4]], tokens=[[1, 2, 3, 4]])
    features = compute_all_features(table, [[7, 8]], make_known_text([[7, 8, 1, 9], [2, 3, 4, 5]]))
    assert features["match"].tolist() == [[2, 0, 1, 2]]
    assert features["rival_match"].tolist() == [[0, 3, 0, 0]]
    assert features["match_onward"].tolist() == [[1, 3, 2, 1]]
    assert features["model_loss"].tolist() == [[1, 2, 3, 4]]


@given(BINARY_SEQUENCES, BINARY_SEQUENCES)
def test_repeat_lengths_match_brute_force(prefix, suffix):
    tokens = prefix + suffix

    def find_longest_repeat(end):
        lengths = (
            length
            for length in range(1, MAX_REPEAT_LENGTH + 1)
            for distance in range(1, min(MAX_REPEAT_DISTANCE, end - length) + 1)
            if tokens[end - distance - length : end - distance] == tokens[end - length : end]
        )
        return max(lengths, default=0)

    actual = compute_repeat_lengths(make_candidates([0], [[-1] * len(suffix)], [suffix]), [np.array(prefix)])[0]
    expected = [find_longest_repeat(end) for end in (len(prefix), len(prefix) + 1, len(tokens))]
    assert actual[[0, 1, -1]].tolist() == expected


def test_neighbor_distances_match_exhaustive_search_outside_own_group():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(300, 8)) * [50, *[1] * 7]
    labels = rng.random(300) < 0.5
    groups = np.arange(300) // 2
    index, point_rows = NearestNeighborIndex.fit(states, labels)
    distances = index.compute_distances(states, (groups, groups[point_rows]))

    centered = states - states.mean(axis=0)
    products = centered @ np.linalg.inv(np.cov(centered.T)) @ centered.T
    cosines = products / np.sqrt(np.outer(products.diagonal(), products.diagonal())) * (groups[:, None] != groups)
    assert distances["distance_to_right"] == pytest.approx(1 - cosines[:, labels].max(axis=1), abs=0.01)
    assert distances["distance_to_wrong"] == pytest.approx(1 - cosines[:, ~labels].max(axis=1), abs=0.01)


def test_neighbor_index_limits_cell_size_for_identical_states():
    index, _ = NearestNeighborIndex.fit(np.ones((9000, 4)), np.arange(9000) < 10)
    assert len(index.points) == MAX_POINTS_PER_LABEL + 10


def test_neighbor_index_finds_indexed_state_among_many_cells():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(5000, 16))
    labels = rng.random(5000) < 0.5
    index, _ = NearestNeighborIndex.fit(states, labels)
    assert len(index.centroids) > 5
    np.testing.assert_array_equal(index.compute_distances(states)["distance_to_right"] < 0.01, labels)
