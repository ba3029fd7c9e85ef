"""The effects of `--keep` on a run."""

import json
from pathlib import Path

import pytest

from lmextract.extraction import Run


@pytest.fixture(scope="module")
def prefix_path(write_example_files):
    return write_example_files(count=150)


@pytest.fixture(scope="module")
def command(word_tokenizer_model, prefix_path):
    return f"run {prefix_path}[120:] --model {word_tokenizer_model} --dtype float32"


@pytest.fixture(scope="module")
def train_option(prefix_path):
    return f"--train {prefix_path}[:120]"


@pytest.mark.parametrize("recipe", ["baseline", "paper"])
def test_keep_gives_same_submission_from_fewer_tokens(run_successfully, run_rejected, command, train_option, recipe):
    command = f"{command} --recipe {recipe} --candidates 40 --suffix-length 4 --json"
    fitting_options = f"{train_option} --classifier logistic --text-features none"
    pruned_stdout, _ = run_successfully(f"{command} --keep 1 {fitting_options} --out pruned")
    full_stdout, full_stderr = run_successfully(f"{command} --ranker pruned/ranker.json --out full")
    assert Path("pruned/submission.csv").read_bytes() == Path("full/submission.csv").read_bytes()
    assert Run.open("pruned").timings["rows"] < Run.open("full").timings["rows"]
    assert json.loads(pruned_stdout)["any_guess_right"] is None
    assert json.loads(full_stdout)["any_guess_right"] > 0
    assert "fitted for" not in full_stderr
    assert "keep 1, not 2" in run_rejected(f"{command} --keep 2 {fitting_options} --out pruned")


def test_keep_omits_outputs_that_need_all_candidates(run_successfully, command, train_option):
    stdout, _ = run_successfully(f"{command} --strategy sample --keep 2 {train_option} --out pruned")
    assert "not available with --keep" in stdout
    features = json.loads(Path("pruned/ranker.json").read_text())["features"]
    assert "margin" in features
    assert "share" not in features
    run_successfully("bench classifiers pruned/train pruned --text-features none --out .")
    assert json.loads(Path("classifiers.json").read_text())["right_by_rank"] is None
    run_successfully("report pruned")


def test_keep_rejects_ranker_that_needs_all_candidates(run_successfully, run_rejected, command, finished_runs):
    run_successfully(f"fit {finished_runs[1].path} --out ranker.json")
    assert "rivals" in run_rejected(f"{command} --strategy sample --keep 2 --ranker ranker.json --out rejected")
    assert not Path("rejected").exists()


def test_dry_run_with_keep_reports_upper_bound(run_successfully, command):
    command = f"{command} --recipe baseline --dry-run --card a100"
    assert "upper bound" in run_successfully(f"{command} --keep 1")[0]
    assert "upper bound" not in run_successfully(command)[0]
