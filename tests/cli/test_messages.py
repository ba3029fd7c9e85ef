"""Terminal output: escaping, progress, translation of parameter names, and redaction of patterns."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lmextract.cli import cli, console
from lmextract.cli.parameter_names import OPTION_ALIASES, translate_parameters
from lmextract.cli.redaction import redact_patterns


def test_print_line_escapes_control_characters(capsys):
    console.print_line("é\n\x9b\u202e")
    assert capsys.readouterr().out == "é\\n\\x9b\\u202e\n"


def test_show_progress_logs_lines_without_terminal(capsys, monkeypatch):
    monkeypatch.setattr(console, "PROGRESS_LOG_INTERVAL_SECONDS", -1)
    with console.show_progress("generate", total=10, completed=4) as advance_progress:
        advance_progress(2, 100)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert stderr.startswith("generate  6/10")
    assert "remaining" in stderr


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("`top_k=-1` must be 0 or more", "--top-k -1 must be 0 or more"),
        ("pass `allow_skipped=True`.", "pass --allow-skipped."),
        ("with `allow_skipped=False`, it fails", "with no --allow-skipped, it fails"),
        ("with `keep=None`", "with no --keep"),
        ("`system=True` is a string", "--system True is a string"),
        ("give `train` or `ranker`, not both", "give --train or --ranker, not both"),
        ("(see `known`)", "(see --known-text)"),
        (r"`device=\1 cuda`: unknown", r"--device \1 cuda: unknown"),
    ],
)
def test_translate_parameters_formats_options(message, expected):
    assert translate_parameters(message, cli) == expected


@pytest.mark.parametrize(
    "message",
    [
        "run `fit` first",
        "`not_an_option=1` is invalid",
        "`paths` is an argument",
        "cannot read notes/`seed`: no such file",
        "cannot read `seed`.txt",
        "cannot read '`out=x`'",
        "a record has no field `prompt`",
        "there is no column `system`",
        "`model=a\nb`",
    ],
)
def test_translate_parameters_preserves_other_text(message):
    assert translate_parameters(message, cli) == message


@pytest.mark.parametrize("parameter", OPTION_ALIASES)
def test_option_alias_names_existing_option(parameter):
    assert translate_parameters(f"`{parameter}`", cli).startswith("--")


@pytest.mark.parametrize("command", ["audit a.txt", "probe --against a.txt"])
@pytest.mark.parametrize(
    "arguments",
    [
        r"--pattern PRIVATE\d+",
        r"--pattern id=PRIVATE(\d+",
        r"--pattern id=PRIVATE --pattern id=PRIVATE\d",
        r"--pattern PRIVATE(=x",
        r"--patern id=PRIVATE\d+",
        r"--seed --pattern=id=PRIVATE\d+",
        r"--fail-above --secrets=PRIVATE\d+",
        r"--allow --pattern id=PRIVATE\d+",
        r"--pattern id=a other=PRIVATE\d+",
        r"--secrets a\d PRIVATE//\d+",
        r"--pattern id=PRIVATE\d+",
    ],
)
def test_error_never_prints_pattern(run_cli, byte_tokenizer_model, tmp_path, command, arguments):
    (tmp_path / "a.txt").write_text("A record.")
    status, stdout, stderr = run_cli(f"{command} --model {byte_tokenizer_model} {arguments}")
    assert status == 2
    assert "PRIVATE" not in stdout + stderr


def test_redact_patterns_names_argument_position():
    assert redact_patterns("cannot read b=x: missing", ["audit", "--pattern", "a=y", "b=x"]) == (
        "cannot read <argument 4>: missing"
    )


def test_redact_patterns_preserves_kinds_and_file_names(tmp_path):
    message = f"no email in {tmp_path} or typo.txt"
    args = ["audit", "--secrets", "email", "typo.txt", "--pattern", "a=y", str(tmp_path)]
    assert redact_patterns(message, args) == message


@pytest.mark.integration
def test_api_suppresses_weight_loading_report(tiny_model_directory, tmp_path):
    weights_path = shutil.copytree(tiny_model_directory, tmp_path / "model") / "model.safetensors"
    save_file(load_file(weights_path) | {"stray": np.ones(1, np.float32)}, weights_path, {"format": "pt"})
    code = f"from lmextract.engine import Engine; Engine({str(weights_path.parent)!r}, 'cpu').load_model()"
    environment = {name: value for name, value in os.environ.items() if name != "TRANSFORMERS_VERBOSITY"}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, env=environment)
    assert "stray" not in result.stderr
