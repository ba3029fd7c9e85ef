import os

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import scale

from lmextract.data import score_predictions
from lmextract.engine import InputError
from lmextract.mia import AUTOML, CLASSIFIERS, Method, get_classifier_class, select_lowest_loss_candidates
from lmextract.mia.paper.automl import split_validation_groups
from lmextract.mia.paper.estimators import ESTIMATORS
from synthetic import make_candidates, make_checkpoint, make_ranker_inputs, make_suffixes

IN_PROCESS_CLASSIFIERS = [name for name in CLASSIFIERS if name != AUTOML]
CLASSIFIERS_WITHOUT_PROBABILITIES = ["sgd-huber", "sgd-perceptron", "svm"]


def fit_classifier(inputs, suffixes, name, text_features="none"):
    method = Method(name, text_features)
    return get_classifier_class(method).fit(inputs, suffixes, method)


def make_word_dataset(seed, example_count=300):
    """Return inputs, true suffixes and labels. Losses are random, and only correct candidates end in the word w1."""
    rng = np.random.default_rng(seed)
    is_correct = rng.random(example_count) < 0.5
    tokens = np.column_stack([rng.integers(3, 9, size=example_count), 2 - is_correct])
    table = make_candidates(np.arange(example_count), -rng.random((example_count, 2)), tokens)
    inputs = make_ranker_inputs(table, rng.integers(10, 20, size=(example_count, 4)))
    return inputs, make_suffixes(table, 2 * is_correct), is_correct


def test_lowest_loss_table_has_loss_count_and_text():
    all_candidates = make_candidates([0, 0, 0, 2], [[-3, -3], [-1, -2], [-4, -4], [-5, -7]])
    guesses, table = select_lowest_loss_candidates(make_ranker_inputs(all_candidates, [[7], [8], [9, 9]]), "raw")
    assert guesses.example_id.tolist() == [0, 2]
    assert table.numeric_features.tolist() == [[1.5, 3], [6, 1]]
    assert table.text_columns == {"prefix": ["w7", "w9 w9"], "suffix": ["w2 w3", "w6 w7"]}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_sklearn_classifier_learns_from_text(name):
    train_inputs, train_suffixes, _ = make_word_dataset(0)
    test_inputs, test_suffixes, is_correct = make_word_dataset(1)
    ranking = fit_classifier(train_inputs, train_suffixes, name, "tfidf").rank(test_inputs)
    assert score_predictions(ranking.guesses, test_suffixes).recall_at_100 > 0.95 * is_correct.mean()
    assert (ranking.chances is None) == (name in CLASSIFIERS_WITHOUT_PROBABILITIES)


@pytest.mark.parametrize("name", CLASSIFIERS_WITHOUT_PROBABILITIES)
def test_classifier_without_probabilities_sorts_positives_by_loss(name):
    train_inputs, train_suffixes, _ = make_word_dataset(0)
    test_inputs, _, is_correct = make_word_dataset(1)
    ranking = fit_classifier(train_inputs, train_suffixes, name, "tfidf").rank(test_inputs)
    losses = select_lowest_loss_candidates(test_inputs)[1].loss[ranking.guesses.example_id]
    assert 0.9 * is_correct.sum() < len(losses) < 1.1 * is_correct.sum()
    assert (np.diff(losses) >= 0).all()


@pytest.mark.parametrize(("name", "oracle"), [("logistic", LogisticRegression()), ("naive-bayes", GaussianNB())])
def test_sklearn_classifier_matches_plain_scikit_learn(name, oracle, monkeypatch):
    monkeypatch.setattr("lmextract.mia.paper.estimators.MAX_DENSE_ELEMENTS", 500)
    inputs, _, _ = make_word_dataset(0)
    guesses, table = select_lowest_loss_candidates(inputs, "raw")
    is_correct = np.random.default_rng(5).random(len(table)) < 0.4
    ranking = fit_classifier(inputs, make_suffixes(guesses, 2 * is_correct), name, "tfidf").rank(inputs)

    tfidf_matrices = [TfidfVectorizer().fit_transform(texts).toarray() for texts in table.text_columns.values()]
    features = np.column_stack([scale(table.numeric_features), *tfidf_matrices])
    expected = oracle.fit(features, is_correct).predict_proba(features)[ranking.guesses.example_id, 1]
    assert ranking.chances == pytest.approx(expected, abs=1e-3)


@pytest.mark.integration
def test_mpnet_embeddings_are_closer_for_similar_texts():
    pytest.importorskip("sentence_transformers")
    texts = ["The cat sat on the mat.", "A kitten rests on a rug.", "int main(void) { return 0; }"]
    checkpoint = make_checkpoint(lambda tokens: texts[tokens[0]])
    inputs = make_ranker_inputs(make_candidates([0, 1], [[-1], [-1]], [[1], [2]]), [[0], [0]], checkpoint)
    try:
        _, table = select_lowest_loss_candidates(inputs, "mpnet")
    except InputError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs real weights: {error}")
    related_similarity, unrelated_similarity = (table.prefix * table.suffix).sum(axis=1)
    assert table.numeric_features.shape == (2, 2 + 2 * 768)
    assert related_similarity > 0.4 > unrelated_similarity


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("correct_lengths", [[0, 0], [1, 1], [1], []])
def test_fit_rejects_single_class(name, correct_lengths):
    table = make_candidates([0, 1], [[-1], [-2]])[: len(correct_lengths)]
    suffixes = make_suffixes(table, correct_lengths) or [np.array([5])]
    with pytest.raises(InputError, match="both correct and incorrect"):
        fit_classifier(make_ranker_inputs(table), suffixes, name)


@pytest.mark.parametrize("name", IN_PROCESS_CLASSIFIERS)
@pytest.mark.parametrize("length", [1, 12])
def test_rank_handles_constant_features_with_few_candidates(name, length):
    table = make_candidates(
        np.arange(8) * 2, np.zeros((8, length)), np.ones((8, length))
    )  # Odd examples have no candidate.
    suffixes = [np.full(length, index % 4 // 2) for index in range(15)]
    classifier = fit_classifier(make_ranker_inputs(table), suffixes, name)
    for candidate_count in (0, 1, 8):
        ranking = classifier.rank(make_ranker_inputs(table[:candidate_count]))
        assert set(ranking.guesses.example_id) <= set(table.example_id[:candidate_count])
        if name not in CLASSIFIERS_WITHOUT_PROBABILITIES:
            assert len(ranking.guesses) == candidate_count
            assert ((ranking.chances >= 0) & (ranking.chances <= 1)).all()


@pytest.mark.parametrize("seed", range(5))
def test_split_validation_groups_keeps_groups_together(seed):
    groups = np.random.default_rng(seed).integers(30, size=200)
    order, start = split_validation_groups(groups)
    assert set(groups[order[:start]]).isdisjoint(groups[order[start:]])
    assert 115 < start < 140


def test_automl_rejects_single_class_in_validation_set():
    table = make_candidates([0, 1], [[-1], [-2]])
    with pytest.raises(InputError, match="training and validation sets"):
        fit_classifier(make_ranker_inputs(table), make_suffixes(table, [0, 1]), AUTOML)


@pytest.mark.parametrize(
    ("method", "settings", "expected"),
    [
        (Method(), {"text_features": "tfidf"}, Method("lightgbm", "tfidf")),
        (Method(), {"text_features": "raw"}, Method(AUTOML, "raw")),
        (Method(), {"classifier": "svm"}, Method("svm", "none")),
        (Method(AUTOML, "raw"), {"classifier": "svm"}, Method("svm", "tfidf")),
        (Method(AUTOML, "raw"), {"classifier": "stepwise"}, Method()),
        (Method(AUTOML, "raw"), {"text_features": "mpnet", "time_budget": 60}, Method(AUTOML, "mpnet", 60)),
    ],
)
def test_override_settings_adjusts_conflicting_settings(method, settings, expected):
    assert method.override_settings(**settings) == expected
