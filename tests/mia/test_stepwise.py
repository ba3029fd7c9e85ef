import numpy as np
import pytest

from lmextract.data import is_correct_prediction, score_predictions
from lmextract.engine import PROJECTION_SIZE
from lmextract.mia import Method, StepwiseClassifier, compute_calibration_error
from synthetic import make_candidates, make_ranker_inputs, make_suffixes

LOSSES_ONLY = Method(features=["losses"])


def make_state_dataset(seed, example_count=1500):
    """Return inputs, true suffixes and the highest possible recall. Only the last hidden state predicts the label."""
    rng = np.random.default_rng(seed)
    cluster_centers = np.random.default_rng(99).normal(size=(8, PROJECTION_SIZE))
    is_correct = rng.random(example_count) < 0.5
    states = 0.1 * rng.normal(size=(example_count, 3, PROJECTION_SIZE))
    states[:, 2] += cluster_centers[4 * is_correct + rng.integers(4, size=example_count)]
    table = make_candidates(np.arange(example_count), -rng.random((example_count, 3)), states=states)
    return make_ranker_inputs(table), make_suffixes(table, np.where(is_correct, 3, 1)), is_correct.mean()


def make_miscalibrated_dataset(seed, example_count=12_000):
    """Return inputs, true suffixes and true probabilities, which are the cubes of the model's probabilities."""
    rng = np.random.default_rng(seed)
    logprobs = -rng.exponential(0.1, (example_count, 4))
    correct_lengths = (rng.random((example_count, 4)) < np.exp(3 * logprobs)).cumprod(axis=1).sum(axis=1)
    table = make_candidates(np.arange(example_count), logprobs)
    return make_ranker_inputs(table), make_suffixes(table, correct_lengths), np.exp(3 * logprobs.sum(axis=1))


def test_stepwise_learns_from_hidden_states_when_losses_are_uninformative():
    train_inputs, train_suffixes, _ = make_state_dataset(0)
    test_inputs, test_suffixes, max_recall = make_state_dataset(1)

    def measure_recall(method):
        ranking = StepwiseClassifier.fit(train_inputs, train_suffixes, method).rank(test_inputs)
        return score_predictions(ranking.guesses, test_suffixes).recall_at_100

    assert measure_recall(Method()) == pytest.approx(max_recall)
    assert measure_recall(LOSSES_ONLY) < max_recall / 2


def test_stepwise_recovers_true_probabilities():
    train_inputs, train_suffixes, _ = make_miscalibrated_dataset(0)
    test_inputs, test_suffixes, true_probabilities = make_miscalibrated_dataset(1)
    ranking = StepwiseClassifier.fit(train_inputs, train_suffixes, LOSSES_ONLY).rank(test_inputs)
    is_correct = is_correct_prediction(ranking.guesses.example_id, ranking.guesses.tokens, test_suffixes)
    assert np.abs(ranking.chances - true_probabilities[ranking.guesses.example_id]).mean() < 0.07
    assert compute_calibration_error(ranking.chances, is_correct) < 0.03


@pytest.mark.parametrize("max_candidates", [np.inf, 10_000])
def test_stepwise_calibration_corrects_for_confident_errors(max_candidates):
    """The last token is often incorrect, but is too likely to be an uncertain token, so the trees never see it."""
    rng = np.random.default_rng(0)
    example_count = 800
    candidates_per_example = 30
    rows = np.arange(example_count * candidates_per_example)
    tokens = np.zeros((len(rows), 10))
    tokens[:, 0] = rows % candidates_per_example
    logprobs = np.tile([-3.5, *[-0.01] * 7, 0, 0], (len(rows), 1)) - 1e-4 * rng.random(tokens.shape)
    inputs = make_ranker_inputs(make_candidates(rows // candidates_per_example, logprobs, tokens))
    suffixes = np.zeros((example_count, 10), int)
    suffixes[:, 0] = rng.integers(candidates_per_example, size=example_count)
    suffixes[:, -1] = rng.random(example_count) < 0.8

    classifier, _ = StepwiseClassifier.fit_and_rank(inputs, list(suffixes), LOSSES_ONLY, max_candidates)
    assert classifier.rank(inputs).chances.sum() / example_count == pytest.approx(0.2, abs=0.05)


def test_stepwise_cross_validation_does_not_leak_between_duplicates():
    """The labels are random, so a high cross-validated score can come only from a duplicate in another fold."""
    rng = np.random.default_rng(0)
    original_ids = np.arange(1800) % 600
    states = rng.normal(size=(600, 2, PROJECTION_SIZE))
    is_correct = rng.random(600) < 0.5
    table = make_candidates(
        np.arange(1800), -rng.random((600, 2))[original_ids], np.ones((1800, 2)), states[original_ids]
    )
    suffixes = make_suffixes(table, 2 * is_correct[original_ids])
    _, ranking = StepwiseClassifier.fit_and_rank(make_ranker_inputs(table, original_ids[:, None]), suffixes, Method())
    assert score_predictions(ranking.guesses, suffixes).recall_at_100 < 0.15


def test_stepwise_interleaves_examples_by_normalized_probability():
    train_table = make_candidates([0, 1, 2], [[-2], [-1], [-3]])
    classifier = StepwiseClassifier.fit(
        make_ranker_inputs(train_table), make_suffixes(train_table, [0, 1, 0]), Method()
    )
    ranking = classifier.rank(
        make_ranker_inputs(make_candidates([0, 0, 1, 2, 2], [[-0.8], [-0.9], [-4], [-1e-3], [-7]]))
    )
    assert ranking.guesses.example_id.tolist() == [2, 0, 0, 1, 2]
    assert np.bincount(ranking.guesses.example_id, ranking.chances).max() <= 1


def test_calibration_error_weights_bins_by_size():
    probabilities = np.array([0.0, 0.05, 0.95, 1.0])
    is_correct = np.array([False, True, True, True])
    assert compute_calibration_error(probabilities, is_correct) == pytest.approx((0.95 + 0.05) / 4)
