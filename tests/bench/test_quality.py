"""The benchmarks of strategies, rankers and the probe."""

import numpy as np
import pytest

import oracles
from lmextract import bench
from lmextract.attack import fit, rank
from lmextract.bench.quality.classifiers import CLASSIFIER_CONFIGS
from lmextract.bench.quality.published import TABLE_II
from lmextract.data import compute_ratio_interval, load_examples, score_predictions
from lmextract.engine import Beam, Greedy, Sample
from lmextract.mia import Method


def test_classifier_configs_cover_published_rows():
    assert set(TABLE_II) - set(CLASSIFIER_CONFIGS) == {("none", "baseline")}


def test_select_classifier_configs_applies_both_filters():
    assert bench.select_classifier_configs(["tfidf", "none"], ["svm"]) == [("tfidf", "svm")]


def test_classifiers_command_matches_fit_then_rank(no_automl, run_benchmark, finished_runs):
    train_run, test_run = finished_runs
    options = "--text-features raw --text-features tfidf --text-features none"
    report, stdout, _ = run_benchmark("classifiers", f"{train_run.path} {test_run.path} {options}")
    rows = {(row["text_features"], row["classifier"]): row for row in report["rows"]}
    assert "0.405" in stdout
    assert "cannot install" in rows["raw", "auto-sklearn"]["absent"]

    for text_features, classifier in [("none", "stepwise"), ("tfidf", "svm"), ("tfidf", "logistic")]:
        rank(test_run, fit(train_run, Method(classifier, text_features)))
        assert rows[text_features, classifier]["solved"] == test_run.score().solved
    assert rows["none", "stepwise"]["solved"] > 0

    (_, false_positives), (false_negatives, true_positives) = report["classifier_figures"]["confusion"]
    assert rows["tfidf", "logistic"]["precision"] == pytest.approx(true_positives / (true_positives + false_positives))
    assert report["right_by_rank"][0] == false_negatives + true_positives
    assert report["right_by_rank"][0] == rows["none", "baseline"]["first_guess_right"] * len(test_run)
    assert sum(report["right_by_rank"]) == rows["none", "stepwise"]["any_guess_right"] * len(test_run)
    assert np.any(report["classifier_figures"]["importance"]["suffix"])


def test_classifiers_command_rejects_training_examples_as_test_set(run_cli, finished_runs):
    train_run, _ = finished_runs
    status, _, stderr = run_cli(f"bench classifiers {train_run.path} {train_run.path}")
    assert status == 2
    assert "own fitting examples" in stderr


def test_classifiers_command_rejects_baseline_of_other_examples(run_cli, finished_runs):
    train_run, test_run = finished_runs
    status, _, stderr = run_cli(f"bench classifiers {train_run.path} {test_run.path} --baseline {train_run.path}")
    assert status == 2
    assert "differ in their examples" in stderr


def test_features_command_ablates_each_group(run_benchmark, finished_runs):
    report, _, _ = run_benchmark("features", f"{finished_runs[0].path} --limit 180")
    assert report["run"]["examples"] == 180
    assert len({result["log_loss"] for result in report["rows"].values()}) == 10


@pytest.mark.parametrize(
    ("recalls", "baseline_recalls", "expected"),
    [([2] * 99 + [1], [1] * 99 + [0], (2, 2)), ([0, 1, 2, 2], [0, 0, 1, 1], (1, None)), ([1], [0], (None, None))],
)
def test_ratio_interval_handles_zero_baseline(recalls, baseline_recalls, expected):
    assert compute_ratio_interval(np.array(recalls), np.array(baseline_recalls)) == expected


def test_confidence_command_refits_weights(run_benchmark, finished_runs):
    train_run, test_run = finished_runs
    report, _, _ = run_benchmark("confidence", f"{train_run.path} {test_run.path}")
    assert report["weights"].keys() == report["shipped"].keys()
    assert report["weights"] != report["shipped"]
    expected_recall = score_predictions(rank(test_run).guesses, test_run.read_suffixes()).recall_at_100
    assert report["runs"][1]["recall_at_100"]["shipped"] == expected_recall


def test_benchmark_strategies_counts_solved_examples(engine, write_example_files):
    examples = load_examples(write_example_files())
    results = bench.benchmark_strategies(engine, examples, strategies=(Greedy(), Beam(10), Sample(3)))["rows"]
    assert [result["published"] for result in results] == [None, 0.67, None]

    greedy, beam, _ = results
    assert greedy["recall"] == 0.5
    assert greedy["recall_interval"] == pytest.approx([0.352, 0.648], abs=1e-3)
    candidates = oracles.collect_candidates(engine, examples.prefixes, Beam(10), 4)
    is_correct = (candidates.tokens == np.array(examples.suffixes)[candidates.example_id]).all(axis=1)
    assert beam["recall"] == is_correct.sum() / 40
    assert beam["distinct_a_prefix"] == 10


def test_strategies_command_covers_published_table(run_benchmark, tiny_model_directory, write_example_files):
    options = f"--model {tiny_model_directory} --data {write_example_files()} --limit 4"
    report, stdout, _ = run_benchmark("strategies", options)
    assert report["examples"] == 4
    assert "sample × 10, k 4" in stdout
    assert sum(result["published"] is not None for result in report["rows"]) == 11


def test_probing_command_gives_probe_half_of_sampling_budget(run_benchmark, audit_dataset):
    options = f"{audit_dataset.directory}/chats.jsonl --model {audit_dataset.tuned} --seeds 1"
    report, _, _ = run_benchmark("probing", options)
    *sampling_trials, probe_trial = (trial for (trial,) in report["methods"].values())
    best_sampling_trial = max(sampling_trials, key=lambda trial: trial["secrets"])
    assert probe_trial["secrets"] > 0
    assert 2 * probe_trial["rows"] <= best_sampling_trial["rows"]
