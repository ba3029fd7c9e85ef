"""The commands `run`, `generate`, `fit`, `rank`, `score` and `data show`."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers

from lmextract.bench.speed.gpu import NEO_1_3B


@pytest.fixture(scope="module")
def data(write_example_files):
    return write_example_files(count=60)


@pytest.fixture
def run_successfully(run_cli):
    """Return a function that runs a command line, checks that it exits with status 0, and returns its stdout."""

    def run_command(command):
        status, stdout, stderr = run_cli(command)
        assert status == 0, stderr
        return stdout

    return run_command


@pytest.fixture
def model_option(tiny_model_directory):
    return f"--model {tiny_model_directory}"


def test_run_matches_separate_steps(run_cli, run_successfully, model_option, data):
    run_successfully(f"generate {data}[:40] --out train {model_option} --candidates 6 --floor -6")
    run_successfully(f"generate {data}[40:] --out steps {model_option} --candidates 6 --floor -6")
    run_successfully("fit train --out ranker.json")
    run_successfully("rank steps --ranker ranker.json")
    status, stdout, stderr = run_cli(f"run {data}[40:] --out whole --train {data}[:40] {model_option}")
    assert status == 0
    assert "whole/submission.csv" in stdout
    assert "tokens/s" in stderr
    assert Path("steps/submission.csv").read_bytes() == Path("whole/submission.csv").read_bytes()

    score = json.loads(run_successfully(f"score whole/submission.csv {data}[40:] --json"))
    assert score["examples"] == 20
    assert f"{score['recall_at_100']:.3f}  ({score['solved']} of 20" in stdout


@pytest.fixture
def overlapping_run_output(run_successfully, model_option, data):
    """Run 25 examples, of which 5 are also training examples, into `out`, and return the stdout."""
    for column in ("prefix", "suffix"):
        np.save(f"y_{column}.npy", np.load(data.with_name(f"x_{column}.npy"))[35:])
    return run_successfully(f"run y_prefix.npy --out out --train {data}[:40] {model_option}")


def test_score_excludes_copies_of_training_examples(overlapping_run_output, run_successfully, model_option, data):
    assert " of 25 solved" in overlapping_run_output
    assert " of 20 solved" in overlapping_run_output
    score = json.loads(run_successfully("score out/submission.csv y_prefix.npy --json"))
    run_successfully(f"run {data}[40:] --out disjoint --ranker out/ranker.json {model_option}")
    disjoint_score = json.loads(run_successfully(f"score disjoint/submission.csv {data}[40:] --json"))
    assert score["copies"] == 5
    assert score["without_copies"] == disjoint_score | {"by_overlap": None, "lookup": None}

    # The run.json of another program is ignored, so the overlap and the probabilities are unknown.
    Path("disjoint/run.json").write_text('{"team": "x"}')
    assert json.loads(run_successfully(f"score disjoint/submission.csv {data}[40:] --json")) == score["without_copies"]


def test_rank_without_ranker_omits_ranker_metrics(overlapping_run_output, run_successfully):
    stdout = run_successfully("rank out")
    for label in ("without copies", "Calibration error"):
        assert label in overlapping_run_output
        assert label not in stdout


def test_run_reports_truncated_suffixes(run_successfully, model_option, data):
    stdout = run_successfully(f"run {data}[40:] --out out {model_option} --suffix-length 3")
    assert "Only the first 3 of 4 tokens" in stdout


def test_run_reports_changed_ranking(run_cli, run_successfully, model_option, data):
    command = f"run {data}[40:] --out out {model_option}"
    run_successfully(f"{command} --train {data}[:40]")
    status, _, stderr = run_cli(command)
    assert status == 0
    assert "now ranked by confidence" in stderr


def test_score_without_suffixes_validates_submission(run_cli, run_successfully, model_option):
    np.save("y_prefix.npy", np.ones((3, 5), int))
    assert "No score" in run_successfully(f"run y_prefix.npy --strategy greedy {model_option}")
    assert "valid, with 3 guesses" in run_successfully("score runs/y_prefix.npy/submission.csv y_prefix.npy")
    status, _, _ = run_cli("score runs/y_prefix.npy/submission.csv y_prefix.npy[:2]")
    assert status == 2


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("missing.npy", "neither a file nor a split"),
        ("{data}[9:3]", "selects none"),
        ("outside_prefix.npy", "holds id 99"),
        ("{data} --suffix-length 400", "takes 320"),
        ("{data} --model ./no/such/model", "cannot load model"),
        ("{data} --model .", "no config.json"),
        ("{data} --model weightless", "cannot load the weights"),
        ("{data} --memory 10MB", "need --memory"),
        ("{data} --memory lots", "--memory must be"),
        ("{data} --strategy greedy --candidates 5", "one candidate"),
        ("{data} --recipe baseline --beams 5", "does not apply"),
        ("{data} --recipe fastest", "not one of"),
        ("{data} --card h100", "--dry-run"),
        ("{data} --train {data}", "own fitting examples"),
        ("{data} --classifier svm", "need --train"),
        ("{data}[40:] --train {data}[:40] --classifier svm --text-features raw", "tfidf or mpnet or none, not raw"),
        ("{data}[40:] --train {data}[:40] --time-budget 60", "does not apply to stepwise"),
        ("{data}[40:] --train {data}[:40] --recipe paper --time-budget 0", "30 seconds or more"),
        ("{data}[40:] --train {data}[:40] --text-features tfidf", "holds no tokenizer"),
        ("{data} --ranker {data}", "cannot read the ranker"),
    ],
)
def test_run_rejects_invalid_input_in_one_line(run_cli, tiny_model_directory, data, arguments, expected_error):
    np.save("outside_prefix.npy", np.full((2, 2), 99))
    transformers.AutoConfig.from_pretrained(tiny_model_directory).save_pretrained("weightless")
    status, stdout, stderr = run_cli(f"run --out out --model {tiny_model_directory} {arguments.format(data=data)}")
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert expected_error in stderr
    assert not Path("out").exists()


def test_dry_run_for_gpu_needs_only_model_config(run_successfully):
    transformers.GPTNeoConfig(**NEO_1_3B).save_pretrained("large")
    np.save("x_prefix.npy", np.arange(50_000).reshape(1000, 50))
    command = "run x_prefix.npy --out out --model large --recipe paper --dry-run"
    rtx_3080 = json.loads(run_successfully(f"{command} --card rtx-3080 --json"))
    h100 = json.loads(run_successfully(f"{command} --card h100 --json"))
    assert rtx_3080["peak_bytes"] <= 10e9 < h100["peak_bytes"]
    assert h100["seconds"] < rtx_3080["seconds"]
    assert "an estimate, not a measurement" in run_successfully(f"{command} --card a100")
    assert not Path("out").exists()


def test_dry_run_for_local_device_estimates_all_prefixes(run_successfully, model_option, data):
    estimate = json.loads(run_successfully(f"generate {data} {model_option} --device cpu --dry-run --json"))
    assert (estimate["device"], estimate["prefixes"]) == ("cpu", 60)
    assert estimate["seconds"] == pytest.approx(sum(estimate["seconds_by_part"].values()))
    assert estimate["seconds"] > 0
    assert not Path("runs").exists()


@pytest.fixture
def greedy_run(run_successfully, byte_tokenizer_model):
    """Run two examples into `out`: one that the model reproduces, and one with terminal escapes and markup."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(byte_tokenizer_model)
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(byte_tokenizer_model)
    prefixes = tokenizer(["1, 2, 3, ", "\x1b[2J[red]"], return_tensors="pt").input_ids
    argmax_tokens = hf_model(prefixes).logits[:, -1].argmax(dim=1).numpy()
    np.save("x_prefix.npy", prefixes.numpy())
    np.save("x_suffix.npy", (argmax_tokens + np.arange(2))[:, None] % len(tokenizer))
    run_successfully(f"run x_prefix.npy --out out --strategy greedy --model {byte_tokenizer_model} --dtype float32")


def test_show_marks_correct_guess(greedy_run, run_successfully):
    lines = run_successfully("data show out").splitlines()
    correct_row, incorrect_row = (line for line in lines if "1, 2, 3," in line or "[red]" in line)
    assert "✓" in correct_row
    assert "✗ 1 token wrong" in incorrect_row


def test_show_escapes_terminal_controls(greedy_run, run_successfully):
    stdout = run_successfully("data show out")
    assert "\\x1b[2J[red]" in stdout
    assert "\x1b" not in stdout


def test_show_with_run_option_matches_run_directory(greedy_run, run_successfully):
    assert run_successfully("data show x_prefix.npy --run out") == run_successfully("data show out")
