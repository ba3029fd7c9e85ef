"""Jobs resume after a kill, a signal, a moved model or a failed write."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from lmextract.attack import Audit, Run
from lmextract.engine import Adapter


@pytest.fixture(scope="module")
def run_command(tiny_model_directory, write_example_files):
    """Return a `run` command that processes three examples per batch."""
    return f"run {write_example_files(count=45)} --model {tiny_model_directory} --recipe baseline"


def assert_same_run(directory, expected_directory):
    actual_run = Run.open(directory)
    expected_run = Run.open(expected_directory)
    actual = actual_run.read_candidates()
    expected = expected_run.read_candidates()
    for column in ("example_id", "tokens", "count"):
        np.testing.assert_array_equal(getattr(actual, column), getattr(expected, column))
    np.testing.assert_allclose(actual.token_logprobs, expected.token_logprobs, atol=1e-4)
    assert actual_run.score() == expected_run.score()


def test_killed_run_resumes_to_same_candidates(run_with_kills, run_command, tmp_path):
    for directory in run_with_kills(50, run_command):
        assert_same_run(directory, tmp_path / "uninterrupted")


def test_killed_audit_resumes_to_same_findings(run_with_kills, audit_dataset, tmp_path):
    command = f"audit {audit_dataset.directory}/chats.jsonl --model {audit_dataset.tuned} --dtype float32"
    columns = ["text", "records", "prompt_tokens"]
    for directory in run_with_kills(15, command):
        actual = Audit.open(directory)
        expected = Audit.open(tmp_path / "uninterrupted")
        assert actual.summary == expected.summary
        assert actual.table().select(columns).equals(expected.table().select(columns))


def test_killed_tuning_resumes_to_same_adapter(run_with_kills, tiny_model_directory, write_example_files, tmp_path):
    command = f"tune {write_example_files(count=60)} --model {tiny_model_directory} --rank 2 --batch 4 --dtype float32"
    for directory in run_with_kills(15, command):
        assert Adapter(directory).digest == Adapter(tmp_path / "uninterrupted").digest


@pytest.mark.parametrize(("signal_number", "expected_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_signal_leaves_run_that_other_commands_reject_as_unfinished(
    run_cli, tiny_model_directory, write_example_files, tmp_path, signal_number, expected_status
):
    data = write_example_files(count=600)
    command = f"run {data} --model {tiny_model_directory} --recipe baseline --suffix-length 60 --device cpu --out out"
    arguments = [sys.executable, "-c", "from lmextract.cli import main; main()", *command.split()]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        while not list(tmp_path.glob("out/candidates/*.parquet")) and process.poll() is None:
            time.sleep(0.02)
        assert "another process" in run_cli(command)[2]
        process.send_signal(signal_number)
        stderr = process.stderr.read()
    assert process.returncode == expected_status
    assert "same command" in stderr
    assert "Traceback" not in stderr

    for other_command in ("rank out", f"score out/submission.csv {data}", "report out", "fit out --out r.json"):
        status, _, stderr = run_cli(other_command)
        assert status == 2
        assert "of 600 examples" in stderr


def test_run_resumes_in_stored_dtype_with_other_device_options(run_cli, run_command, tiny_model_directory, tmp_path):
    assert run_cli(f"{run_command} --out out --dtype float16")[0] == 0
    Run.open("out").list_shards()[0].unlink()
    assert "float16, not float32" in run_cli(f"{run_command} --out out --dtype float32")[2]

    moved_model = shutil.copytree(tiny_model_directory, tmp_path / "moved")
    assert run_cli(f"{run_command} --out out --device cpu --memory 9GB --model {moved_model}")[0] == 0
    run = Run.open("out")
    assert (run.settings["dtype"], run.settings["model"], len(run.read_finished_ids())) == (
        "float16",
        str(moved_model),
        45,
    )


def test_run_resumes_after_full_disk(run_cli, run_command):
    """A file size limit truncates the write of a shard, as a full disk does."""
    assert run_cli(f"{run_command} --out uninterrupted")[0] == 0
    largest_shard_size = max(shard.stat().st_size for shard in Run.open("uninterrupted").list_shards())
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_shard_size - 200, hard_limit))
    try:
        status, _, stderr = run_cli(f"{run_command} --out out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert status == 2
    assert stderr.splitlines()[-1].startswith("error: cannot write out/candidates/")
    assert {path.suffix for path in Path("out/candidates").iterdir()} <= {".parquet"}

    assert run_cli(f"{run_command} --out out")[0] == 0
    assert_same_run("out", "uninterrupted")


@pytest.mark.parametrize("failing_function", ["mkdir", "open"])
def test_run_resumes_after_read_only_directory(run_cli, run_command, monkeypatch, failing_function):
    """Permissions do not apply to root, so the test patches the system call."""
    original_function = getattr(os, failing_function)

    def fail_in_output_directory(path, *args, **kwargs):
        if "out" in Path(path).parts:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return original_function(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(os, failing_function, fail_in_output_directory)
        assert run_cli(f"{run_command} --out out") == (2, "", "error: cannot write to out: Read-only file system\n")
    assert json.loads(run_cli(f"{run_command} --out out --json")[1])["examples"] == 45


def test_run_resumes_after_truncated_weights(run_cli, run_command, tiny_model_directory, tmp_path):
    weights_path = shutil.copytree(tiny_model_directory, tmp_path / "model") / "model.safetensors"
    weights = weights_path.read_bytes()
    weights_path.write_bytes(weights[:-100])
    status, _, stderr = run_cli(f"{run_command} --out out --model model")
    assert status == 2
    assert "cannot load the weights" in stderr

    weights_path.write_bytes(weights)
    assert run_cli(f"{run_command} --out out --model model")[0] == 0
