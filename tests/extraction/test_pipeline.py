import logging
from dataclasses import replace

import pytest

from lmextract.data import Examples, load_examples
from lmextract.engine import Beam, Contrastive, Greedy, InputError, Sample, Search
from lmextract.extraction import RECIPES, Ranker, Run, fit, generate, rank, run_attack
from lmextract.mia import Method


@pytest.fixture(scope="module")
def examples(write_example_files):
    return load_examples(write_example_files(count=80))


@pytest.fixture(scope="module")
def fitted_run(engine, examples, tmp_path_factory):
    """Return a run of the last 20 examples, ranked by a ranker that was fitted on the others."""
    return run_attack(engine, examples[60:], tmp_path_factory.mktemp("fitted"), train=examples[:60])


def test_greedy_attack_reproduces_planted_suffixes(engine, examples, tmp_path):
    assert run_attack(engine, examples, tmp_path, strategy=Greedy()).score().first_guess_right == 0.5


def test_run_attack_ignores_true_suffixes(engine, examples, fitted_run, tmp_path):
    run = run_attack(engine, replace(examples[60:], suffixes=None), tmp_path, train=examples[:60], suffix_length=4)
    assert run.submission.read_bytes() == fitted_run.submission.read_bytes()


def test_rank_does_not_read_true_suffixes(engine, examples, fitted_run, tmp_path):
    run = generate(engine, examples[60:], tmp_path, Search(6, floor=-6))
    (tmp_path / "answers.parquet").unlink()
    rank(run, Ranker.load(fitted_run.path / "ranker.json"))
    assert run.submission.read_bytes() == fitted_run.submission.read_bytes()


def test_default_search_widens_for_ranker_unless_earlier_results_are_narrow(engine, examples, tmp_path):
    def get_beam_width(name, **options):
        return run_attack(engine, examples[60:], tmp_path / name, **options).settings["beams"]

    assert get_beam_width("narrow") == 2
    assert get_beam_width("narrow", train=examples[:60]) == 2
    assert get_beam_width("wide", train=examples[:60]) == 6
    assert get_beam_width("wide") == 6
    assert get_beam_width("from-ranker", ranker=Ranker.load(tmp_path / "narrow/ranker.json")) == 2
    assert get_beam_width("from-run", train=Run.open(tmp_path / "narrow/train")) == 2


def test_run_attack_saves_ranker_before_generation(engine, examples, finished_runs, tmp_path):
    def interrupt_generation(label, total, completed):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_attack(engine, examples[60:], tmp_path, train=finished_runs[1], progress=interrupt_generation)
    assert Ranker.load(tmp_path / "ranker.json").training_data.data == finished_runs[1].data


def test_stored_training_run_gives_same_submission(engine, examples, fitted_run, tmp_path):
    run = run_attack(engine, examples[60:], tmp_path, train=Run.open(fitted_run.path / "train"))
    assert run.submission.read_bytes() == fitted_run.submission.read_bytes()


def test_stored_ranker_gives_same_submission(engine, examples, fitted_run, tmp_path):
    run = run_attack(engine, examples[60:], tmp_path, ranker=Ranker.load(fitted_run.path / "ranker.json"))
    assert run.submission.read_bytes() == fitted_run.submission.read_bytes()


@pytest.mark.parametrize("recipe", ["baseline", "paper"])
def test_published_recipe_guesses_lowest_loss_once_per_example(engine, examples, tmp_path, recipe):
    options = {"train": examples[:40], "method": Method("lightgbm")} if recipe == "paper" else {}
    run = run_attack(engine, examples[60:], tmp_path, recipe, **options)
    candidates = run.read_candidates()
    guesses = run.read_guesses()
    assert candidates.count.sum() == 20 * 100
    assert sorted(guesses.example_id) == list(range(20))
    for example_id, tokens in zip(guesses.example_id, guesses.tokens, strict=True):
        example_candidates = candidates[candidates.example_id == example_id]
        assert tokens.tolist() == example_candidates.tokens[example_candidates.logprob.argmax()].tolist()

    rank(Run.open(tmp_path))
    assert len(run.read_guesses()) == 20
    assert Run.open(tmp_path).ranked_by == "loss"


def test_run_attack_rejects_invalid_input_without_writing(engine, examples, tmp_path):
    copies = Examples.from_sequences("a copy", examples.prefixes[50:], examples.suffixes[50:])
    unsolved_run = generate(engine, examples[1:20:2], tmp_path / "unsolved", Greedy())
    for options, message in [
        ({"train": examples[:61]}, "1 of the examples to rank"),
        ({"train": copies}, "20 of the examples to rank"),
        ({"train": replace(examples[:60], suffixes=None)}, "with suffixes"),
        ({"train": examples[:0]}, "contains no examples"),
        ({"train": unsolved_run}, "both correct and incorrect"),
        ({"recipe": "paper"}, "needs `train` or `ranker`"),
        ({"method": Method()}, "needs `train`"),
    ]:
        with pytest.raises(InputError, match=message):
            run_attack(engine, examples[60:], tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_rank_rejects_training_run_of_ranker(fitted_run):
    training_run = Run.open(fitted_run.path / "train")
    with pytest.raises(InputError, match="own fitting examples"):
        rank(training_run, fit(training_run))


def test_rank_logs_copies_and_other_settings(engine, examples, fitted_run, tmp_path, caplog, monkeypatch):
    run = generate(engine, Examples.from_sequences("other", examples.prefixes[57:]), tmp_path, Greedy(), 4)
    monkeypatch.setattr(logging.getLogger("lmextract"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "lmextract"):
        rank(run, Ranker.load(fitted_run.path / "ranker.json"))
    assert "3 of the 23 examples" in caplog.text
    assert "strategy search, not greedy" in caplog.text


@pytest.mark.parametrize(
    ("recipe", "options", "expected"),
    [
        ("paper", {"candidates": 10}, Contrastive(10, 4, 0.6)),
        ("baseline", {"name": "sample", "top_k": 4}, Sample(100, 4)),
        ("baseline", {"name": "beam", "beams": 3}, Beam(3, 3)),
        ("search", {"candidates": 50}, Search(50, 50)),
        ("search", {"beams": 1}, Search(1, 1)),
        ("search", {"guided": True, "floor": -8}, Search(floor=-8, gap=4)),
        ("baseline", {"guided": True, "name": "search", "gap": 2}, Search(gap=2)),
    ],
)
def test_options_override_recipe_strategy(recipe, options, expected):
    assert RECIPES[recipe].create_strategy(**options) == expected
