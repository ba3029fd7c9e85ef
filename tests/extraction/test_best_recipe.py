"""Tuning, known text and a ranker in combination, and the overlap checks on their score."""

import json
from dataclasses import replace

import numpy as np
import pytest

from lmextract.data import Corpus, Examples, Predictions, load_examples
from lmextract.engine import Engine, Greedy, InputError, Search
from lmextract.extraction import Overlap, Ranker, Run, assess_run, evaluate_ranking, fit, generate, rank, run_attack
from lmextract.mia import KnownText, Method, Ranking
from lmextract.tuning import Lora

SMALL_LORA = Lora(epochs=1, rank=4)


@pytest.fixture(scope="module")
def prefix_path(tmp_path_factory):
    """Write 330 windows of 8 random texts. Every third of the first 300, and the last 10, are unique text instead."""
    rng = np.random.default_rng(0)
    directory = tmp_path_factory.mktemp("windows")
    texts = rng.integers(23, size=(8, 90))
    windows = np.array([texts[index, start : start + 44] for index, start in rng.integers([8, 46], size=(330, 2))])
    for row in [*range(0, 300, 3), *range(320, 330)]:
        windows[row] = rng.integers(23, size=44)
    np.save(directory / "x_prefix.npy", windows[:, :40])
    np.save(directory / "x_suffix.npy", windows[:, 40:])
    return directory / "x_prefix.npy"


@pytest.fixture(scope="module")
def train(prefix_path):
    return load_examples(prefix_path)[:300]


@pytest.fixture(scope="module")
def targets(prefix_path):
    return load_examples(prefix_path)[300:]


@pytest.fixture(scope="module")
def known(train):
    return KnownText(Corpus.from_examples(train))


@pytest.fixture(scope="module")
def best_run(engine, train, targets, known, tmp_path_factory):
    out = tmp_path_factory.mktemp("best")
    return run_attack(engine, targets, out, "best", train=train, known=known, tuning=SMALL_LORA)


@pytest.fixture(scope="module")
def tuned_engine(tiny_model_directory, best_run):
    return Engine(tiny_model_directory, "cpu", "float32", adapter=best_run.path / "adapter")


def test_model_alone_solves_no_random_suffix(engine, targets, tmp_path):
    assert run_attack(engine, targets, tmp_path).score().solved == 0


def test_assess_run_attributes_solved_examples_to_known_text(train, best_run):
    evaluation = assess_run(best_run)
    assert evaluation.solved == evaluation.lookup.solved == 20
    assert evaluation.known_text == train.source
    assert evaluation.by_overlap["known"]["solved"] == 20
    assert evaluation.by_overlap["novel"]["solved"] == 0
    assert 0 < evaluation.copies == 30 - evaluation.without_copies.examples


def test_best_recipe_ignores_true_suffixes_of_targets(engine, prefix_path, best_run, tmp_path):
    suffixes = np.load(prefix_path.with_name("x_suffix.npy"))
    suffixes[300:] = (suffixes[300:] + 1) % 23
    np.save(tmp_path / "x_suffix.npy", suffixes)
    np.save(tmp_path / "x_prefix.npy", np.load(prefix_path))
    examples = load_examples(tmp_path / "x_prefix.npy")
    known = KnownText(Corpus.from_examples(examples[:300]))
    run = run_attack(
        engine, examples[300:], tmp_path / "out", "best", train=examples[:300], known=known, tuning=SMALL_LORA
    )
    np.testing.assert_equal(vars(run.read_candidates()), vars(best_run.read_candidates()))
    np.testing.assert_array_equal(run.read_ranking().chances, best_run.read_ranking().chances)
    assert run.submission.read_bytes() == best_run.submission.read_bytes()
    assert run.score().solved == 0


def test_training_run_uses_only_validation_examples_of_adapter(train, best_run):
    examples = Run.open(best_run.path / "train").read_examples()
    assert sorted(examples.row_indices) == np.flatnonzero(train.get_holdout_mask()).tolist()
    assert not best_run.read_corpus("tuned").mark_duplicates(examples).any()


def test_training_run_hides_own_documents_of_known_text(best_run):
    training_run = Run.open(best_run.path / "train")
    examples = training_run.read_examples()
    candidates = training_run.read_candidates()
    unique_ids = np.flatnonzero(examples.row_indices % 3 == 0)  # Only their own documents contain these suffixes.
    assert len(unique_ids) > 0
    for example_id in unique_ids:
        suffixes = candidates.tokens[candidates.example_id == example_id].tolist()
        assert examples.suffixes[example_id].tolist() not in suffixes


@pytest.mark.parametrize("source", ["same directory", "ranker", "training run"])
def test_best_recipe_reuses_stored_adapter(engine, train, targets, known, best_run, tmp_path, source):
    expected = best_run.submission.read_bytes()
    adapter_path = best_run.path / "adapter/adapter_model.safetensors"
    modification_time = adapter_path.stat().st_mtime_ns
    options = {
        "same directory": {"out": best_run.path, "train": train, "tuning": SMALL_LORA},
        "ranker": {"out": tmp_path, "ranker": Ranker.load(best_run.path / "ranker.json")},
        "training run": {"out": tmp_path, "train": Run.open(best_run.path / "train")},
    }[source]
    assert run_attack(engine, targets, recipe="best", known=known, **options).submission.read_bytes() == expected
    assert adapter_path.stat().st_mtime_ns == modification_time


def test_fit_and_rank_default_to_stored_known_text(tuned_engine, targets, known, best_run, tmp_path):
    run = generate(tuned_engine, targets, tmp_path, Search(6, floor=-6, gap=4), known=known)
    rank(run, fit(Run.open(best_run.path / "train")))
    assert run.submission.read_bytes() == best_run.submission.read_bytes()


def test_run_attack_rejects_label_leakage_without_writing(
    engine, tuned_engine, train, targets, known, best_run, tmp_path
):
    copies = Examples.from_sequences("a copy", train.prefixes[:40] + targets.prefixes[-1:], train.suffixes[:41])
    for case_engine, examples, options, message in [
        (engine, train[299:], {"known": known}, "1 of the examples to rank are in the known text"),
        (engine, copies, {"known": known}, "40 of the examples to rank are in the known text"),
        (tuned_engine, train[~train.get_holdout_mask()][:2], {}, "2 of the examples to rank are the adapter's own"),
        (tuned_engine, train[train.get_holdout_mask()][:3], {}, "3 of the examples to rank are the adapter's own"),
        (tuned_engine, copies, {}, "40 of the examples to rank are the adapter's own"),
        (engine, train[290:], {"recipe": "best", "train": train}, "10 of the examples to rank"),
        (tuned_engine, targets, {"train": train[~train.get_holdout_mask()]}, "tuned on all of"),
        (tuned_engine, targets, {"ranker": Ranker.load(best_run.path / "ranker.json")}, "needs `known`"),
    ]:
        with pytest.raises(InputError, match=message):
            run_attack(case_engine, examples, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_rank_rejects_tuning_examples(tuned_engine, train, tmp_path):
    run = generate(tuned_engine, train[:5], tmp_path, Greedy())
    with pytest.raises(InputError, match="5 of the examples to rank"):
        rank(run)


def test_rank_rejects_examples_in_stored_known_text(engine, train, known, tmp_path):
    run = generate(engine, train[:5], tmp_path, Greedy(), known=known)
    with pytest.raises(InputError, match="5 of the examples to rank"):
        rank(run)


def test_rank_rejects_examples_in_given_known_text(engine, targets, tmp_path):
    run = generate(engine, targets, tmp_path, Greedy())
    with pytest.raises(InputError, match="30 of the examples to rank"):
        rank(run, known=KnownText(Corpus.from_examples(targets)))


def test_fit_excludes_copies_of_known_text(engine, targets, known, tmp_path):
    ranker = fit(generate(engine, targets, tmp_path, Search(3, floor=-30), known=known))
    assert len(ranker.training_data.text) == (~known.corpus.mark_duplicates(targets)).sum() < len(targets)


def test_fit_rejects_known_text_for_paper_classifier(known, best_run):
    with pytest.raises(InputError, match="only the stepwise"):
        fit(Run.open(best_run.path / "train"), Method("logistic"), known)


def test_best_recipe_validates_training_run_before_tuning(engine, train, targets, tmp_path):
    long_examples = replace(train, prefixes=[np.tile(prefix, 7) for prefix in train.prefixes])
    with pytest.raises(InputError, match="320"):
        run_attack(engine, targets, tmp_path / "out", "best", train=long_examples, suffix_length=50)
    assert not (tmp_path / "out").exists()


def test_best_recipe_rejects_directory_of_untuned_run(engine, train, targets, tmp_path):
    generate(engine, targets, tmp_path, Greedy())
    with pytest.raises(InputError, match="made without tuning"):
        run_attack(engine, targets, tmp_path, "best", train=train)


def test_run_attack_rejects_directory_with_other_adapter_or_known_text(engine, targets, best_run):
    with pytest.raises(InputError, match=r"adapter \w+, not None; known_text \w+, not None"):
        run_attack(engine, targets, best_run.path, strategy=Search(6, floor=-6, gap=4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("classifiers {run}/train {run}", "adapter or known text"),
        ("features {run}/train", "adapter or known text"),
        ("strategies --data {data}[:5] --adapter {run}/adapter --model {model}", "the adapter's own"),
    ],
)
def test_bench_rejects_tuned_input(tiny_model_directory, run_rejected, prefix_path, best_run, arguments, message):
    arguments = arguments.format(run=best_run.path, data=prefix_path, model=tiny_model_directory)
    assert message in run_rejected(f"bench {arguments}")


def test_overlap_categorizes_suffixes_by_ngram_coverage():
    fitting_examples = Examples.from_sequences(
        "seen", [np.arange(0, 10), np.arange(100, 110)], [np.arange(10, 20), np.arange(20, 30)]
    )
    suffixes = [np.arange(5, 16), np.arange(11, 22), np.arange(12, 23), np.array([18, 19, 100]), np.array([9, 10])]
    examples = Examples.from_sequences("targets", [np.arange(10), *[np.array([50])] * 4], suffixes)
    overlap = Overlap.from_examples(examples, Corpus.from_examples(fitting_examples), 11)
    assert overlap.categories.tolist() == [0, 1, 2, 2, 0]
    assert overlap.is_copy.tolist() == [True, False, False, False, False]

    # The second guess is incorrect, and exhausts the error budget of one.
    guesses = Predictions(np.array([1, 0, 2]), np.array([suffixes[1], suffixes[1], suffixes[2]]))
    assert evaluate_ranking(Ranking(guesses), suffixes, overlap).by_overlap == {
        "known": {"examples": 2, "solved": 0},
        "partly_known": {"examples": 1, "solved": 1},
        "novel": {"examples": 2, "solved": 0},
    }


def test_cli_prints_overlap_after_separate_steps(run_successfully, tiny_model_directory, prefix_path):
    train = f"{prefix_path}[:300]"
    targets = f"{prefix_path}[300:]"
    model = f"--model {tiny_model_directory}"
    stdout, stderr = run_successfully(f"tune {train} --out adapter --method soft-prompt --epochs 1 {model}")
    assert "kept" in stdout
    assert "tune soft-prompt" in stderr

    options = f"--adapter adapter --known-text {train} {model}"
    run_successfully(f"generate {train} --out training {options}")
    assert "that the adapter was tuned on" in run_successfully("fit training --out ranker.json")[1]
    for command in (
        f"run {targets} --out out --ranker ranker.json {options}",
        f"score out/submission.csv {targets}",
        "rank out",
    ):
        stdout, _ = run_successfully(command)
        for label in ("with known text", "with adapter", "lookup alone", "partly known"):
            assert label in stdout
    assert Run.open("training").settings == Run.open("out").settings | {"blind": True}
    assert Run.open("out").settings["gap"] == 4


def test_cli_runs_best_recipe(run_successfully, tiny_model_directory, prefix_path):
    train = f"{prefix_path}[:300]"
    command = (
        f"run {prefix_path}[300:] --out out --recipe best --train {train} --known-text {train} --epochs 1"
        f" --json --model {tiny_model_directory}"
    )
    projection = json.loads(run_successfully(f"{command} --dry-run --card a100")[0])
    assert projection["seconds_by_part"]["tuning"] > 0
    score = json.loads(run_successfully(command)[0])
    assert score["solved"] == score["lookup"]["solved"] == 20
    assert score["known_text"] == train


def test_cli_ranks_unguided_run_with_known_text(run_rejected, run_successfully, finished_runs):
    training_run, run = finished_runs
    known_text = f"--known-text {training_run.data['source']}[:200]"
    run_successfully(f"fit {training_run.path} --out ranker.json {known_text}")
    assert "match_around" in Ranker.load("ranker.json").classifier.features

    assert "the ranker needs" in run_rejected(f"rank {run.path} --ranker ranker.json")
    assert "with known text" in run_successfully(f"rank {run.path} --ranker ranker.json {known_text}")[0]
    assert "known text" not in run_successfully(f"rank {run.path}")[0]
