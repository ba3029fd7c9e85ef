import base64
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import skops.io

import oracles
from lmextract.engine import Contrastive, InputError
from lmextract.extraction import Ranker, Run, fit, rank
from lmextract.mia import AUTOML, CLASSIFIERS, Method
from lmextract.storage import compute_ranker_checksum


@pytest.fixture(scope="module")
def small_ranker(finished_runs):
    """Return a stepwise ranker that can rank the larger run, which has several shards."""
    return fit(finished_runs[1])


@pytest.fixture
def ranker_path(small_ranker, tmp_path):
    small_ranker.save(tmp_path / "ranker.json")
    return tmp_path / "ranker.json"


@pytest.fixture
def paper_command(finished_runs, word_tokenizer_model, write_example_files):
    return (
        f"run {write_example_files(seed=1)} --recipe paper --candidates 2"
        f" --train {finished_runs[0].path} --model {word_tokenizer_model} --out out"
    )


@pytest.mark.parametrize("name", [name for name in CLASSIFIERS if name != AUTOML])
def test_loaded_ranker_gives_same_ranking(finished_runs, tmp_path, name):
    training_run, run = finished_runs
    ranker = fit(training_run, Method(name, CLASSIFIERS[name][0]))
    ranker.save(tmp_path / "ranker.json")
    loaded = Ranker.load(tmp_path / "ranker.json")
    assert loaded.training_data.text.digest == ranker.training_data.text.digest

    expected = rank(run, ranker)
    assert len(expected.guesses) > 0
    for actual in (rank(run, loaded), run.read_ranking()):
        np.testing.assert_array_equal(actual.guesses.tokens, expected.guesses.tokens)
        np.testing.assert_equal(actual.chances, expected.chances)


def test_rank_is_independent_of_block_size(finished_runs, small_ranker, monkeypatch):
    inputs = finished_runs[0].load_ranker_inputs()
    expected = small_ranker.classifier.rank(inputs)
    monkeypatch.setattr("lmextract.mia.inputs.BLOCK_TOKENS", 1)
    assert len(list(inputs.iter_blocks())) > 1
    assert small_ranker.classifier.rank(inputs).chances == pytest.approx(expected.chances)


def test_rank_names_damaged_shard_in_later_block(finished_runs, small_ranker, tmp_path, monkeypatch):
    monkeypatch.setattr("lmextract.mia.inputs.BLOCK_TOKENS", 1)
    run = Run.open(shutil.copytree(finished_runs[0].path, tmp_path / "run"))
    shard_path = run.list_shards()[-1]
    with shard_path.open("r+b") as file:
        file.seek(100)
        file.write(bytes(range(200)))
    with pytest.raises(InputError, match=shard_path.name):
        rank(run, small_ranker)


def test_save_records_features_and_training_settings(ranker_path):
    content = json.loads(ranker_path.read_text())
    assert "distance_ratio" in content["features"]
    assert content["fitting"]["settings"]["strategy"] == "search"


def test_save_does_not_overwrite_other_file(finished_runs, small_ranker):
    with pytest.raises(InputError, match="not an lmextract ranker file"):
        small_ranker.save(finished_runs[0].path / "run.json")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content.update(format_version=3), "format version 3"),
        (lambda content: content["parts"].update(trees=content["parts"]["trees"][:900]), "hash differs"),
        (lambda content: content.pop("method"), "damaged: .*`method`"),
    ],
)
def test_load_rejects_invalid_file(ranker_path, corrupt, message):
    content = json.loads(ranker_path.read_text())
    corrupt(content)
    ranker_path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        Ranker.load(ranker_path)


def test_load_rejects_untrusted_function(finished_runs, tmp_path):
    path = tmp_path / "ranker.json"
    fit(finished_runs[0], Method("logistic")).save(path)
    content = json.loads(path.read_text())
    content["parts"]["skops"] = base64.b64encode(skops.io.dumps([partial(shutil.which, "x"), {}, None])).decode()
    content["sha256"] = compute_ranker_checksum(content)
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match="Untrusted types"):
        Ranker.load(path)


def test_automl_ranker_is_fitted_and_reloads_only_with_trust(
    automl, run_successfully, run_rejected, word_tokenizer_model, engine
):
    """One test covers both, since a fit takes at least 30 seconds."""
    prefixes = np.random.default_rng(0).integers(oracles.VOCAB_SIZE, size=(300, 6))
    outputs = oracles.collect_candidates(engine, prefixes, Contrastive(1), 4)
    is_correct = outputs.logprob > np.median(outputs.logprob)  # The loss predicts the label.
    np.save("x_prefix.npy", prefixes)
    np.save("x_suffix.npy", outputs.tokens * is_correct[:, None])
    run_successfully(
        "run x_prefix.npy[240:] --recipe paper --candidates 1 --train x_prefix.npy[:240] --time-budget 30"
        f" --model {word_tokenizer_model} --out out"
    )
    run = Run.open("out")
    assert run.ranked_by.startswith(AUTOML)
    assert len(run.read_ranking().chances) == 60
    assert run.score().recall_at_100 > 0.9 * run.score().any_guess_right > 0.3
    assert json.loads(Path("out/ranker.json").read_text())["features"] == ["loss", "count", "prefix", "suffix"]

    expected = run.submission.read_bytes()
    assert "--trust" in run_rejected("rank out --ranker out/ranker.json")
    run.submission.unlink()
    run_successfully("rank out --ranker out/ranker.json --trust")
    assert run.submission.read_bytes() == expected


@pytest.mark.integration
def test_explicit_automl_classifier_fails_if_not_installable(no_automl, run_rejected, paper_command):
    stderr = run_rejected(f"{paper_command} --classifier auto-sklearn")
    assert "cannot install auto-sklearn" in stderr
    assert "3.9.99" in stderr
    assert not Path("out").exists()


@pytest.mark.integration
def test_paper_recipe_falls_back_to_lightgbm_without_automl(no_automl, run_successfully, paper_command):
    stdout, stderr = run_successfully(paper_command)
    assert "LightGBM replaces" in stderr
    assert "Ranked by lightgbm" in " ".join(stdout.split())
    assert Run.open("out").ranked_by.startswith("lightgbm")
    assert json.loads(run_successfully(f"{paper_command} --json")[0])["ranked_by"].startswith("lightgbm")
