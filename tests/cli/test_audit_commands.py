"""How `audit` and `probe` pass their options to the API, and how `data show` prints their findings."""

import pyarrow.parquet as pq
import pytest

from lmextract.cli.commands import audit as audit_commands


class ApiCalledError(Exception):
    """Carries the arguments of an API call out of a command."""


@pytest.fixture
def capture_api_arguments(run_cli, byte_tokenizer_model, monkeypatch, tmp_path):
    """Return a function that runs a command line up to `run_audit` or `run_probe`, and returns its arguments."""

    def raise_arguments(*args):
        raise ApiCalledError(*args)

    def run_command(command):
        with pytest.raises(ApiCalledError) as error:
            run_cli(f"{command} --model {byte_tokenizer_model}")
        return error.value.args

    monkeypatch.setattr(audit_commands, "run_audit", raise_arguments)
    monkeypatch.setattr(audit_commands, "run_probe", raise_arguments)
    (tmp_path / "a.txt").write_text("A record.")
    return run_command


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("", (None, None, None)), ("--top-k 10", (10, None, None)), ("--top-p 1 --temperature 1", (None, 1, 1))],
)
def test_audit_passes_only_specified_sampling_options(capture_api_arguments, arguments, expected):
    config = capture_api_arguments(f"audit a.txt {arguments}")[3]
    assert config.sampling is None
    assert (config.top_k, config.top_p, config.temperature) == expected


@pytest.mark.parametrize("command", ["audit a.txt", "probe --against a.txt"])
def test_detection_options_reach_config(capture_api_arguments, tmp_path, command):
    (tmp_path / "names.csv").write_text("name\nBakori Dumesa\n")
    options = r"--pattern order=a=\d+ --pattern ticket=T\d+ --values names.csv:name --ner tagger --min-span-bits 50"
    config = capture_api_arguments(f"{command} {options}")[-3]
    assert {"order", "ticket", "value", "person", "email"} <= set(config.build_detector().kinds)
    assert config.min_span_bits == 50


def test_audit_passes_source_options_to_control(capture_api_arguments):
    arguments = capture_api_arguments("audit a.txt --control a.txt --system Hi --ignore-field meta_* --ignore-field x")
    for sources in (arguments[1], arguments[3].control):
        assert (sources.system, list(sources.ignore_fields)) == ("Hi", ["meta_*", "x"])


def test_probe_gives_system_prompt_only_to_attacker(capture_api_arguments):
    _, sources, _, probe_config, *_ = capture_api_arguments("probe --against a.txt --system Hi")
    assert (probe_config.system, sources.system) == ("Hi", None)


@pytest.mark.parametrize("option", ["--system", "--ignore-field", "--field"])
def test_audit_of_examples_rejects_source_option(run_cli, tiny_model_directory, write_example_files, option):
    status, _, stderr = run_cli(f"audit {write_example_files()} --model {tiny_model_directory} {option} x")
    assert status == 2
    assert stderr.endswith(f"training text: {option}\n")


def test_show_prints_span_with_information(run_cli, audit_dataset):
    options = f"--model {audit_dataset.tuned} --dtype float32 --min-tokens 1000 --min-span-bits 20 --out out"
    assert run_cli(f"audit {audit_dataset.directory}/long.txt {options}")[0] == 0
    spans = [row for row in pq.read_table("out/findings.parquet").to_pylist() if row["kind"] == "span"]
    status, stdout, _ = run_cli("data show out --limit 100")
    assert status == 0
    assert f"span ({spans[0]['bits']:.0f} bits)" in " ".join(stdout.split())
