import errno
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import pytest

from lmextract.base import InputError
from lmextract.storage import ResultDirectory, write_json


class SampleManifest(TypedDict):
    settings: dict[str, int]


@dataclass
class SampleResults(ResultDirectory):
    """Results that are finished once they have a summary."""

    kind = "audit"
    result_patterns = ("[a-z]*.txt",)
    manifest_schema = SampleManifest

    sources: Any = None
    summary: Any = None
    versions: Any = None


@pytest.fixture(autouse=True)
def register_fields(monkeypatch):
    fields = {"audit": ("settings", "sources", "summary", "versions")}
    monkeypatch.setattr("lmextract.storage.result_directory.FIELDS", fields)
    monkeypatch.setattr("lmextract.storage.schemas.FIELDS", fields)


@pytest.fixture
def finished_directory(tmp_path):
    write_results(tmp_path, "old")
    for name in ("report.html", "stale.txt"):
        (tmp_path / name).write_text("old")
    return tmp_path


def write_results(directory, content):
    results = SampleResults(directory, {"seed": 0})
    with results.lock_directory(), results.stage_results(["stale.txt"]) as staging_directory:
        for name in ("first.txt", "second.txt"):
            (staging_directory / name).write_text(content)
        results.summary = content


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def fail_on_call(function, call_index, error):
    """Return a wrapper of `function` that raises `error` in place of call number `call_index`."""
    call_indices = iter(range(100))

    def call_or_fail(*arguments):
        if next(call_indices) == call_index:
            raise error
        return function(*arguments)

    return call_or_fail


def test_stage_results_replaces_results_and_deletes_stale_files(finished_directory):
    write_results(finished_directory, "new")
    files = read_files(finished_directory)
    assert files.keys() - {".lock"} == {"audit.json", "first.txt", "second.txt"}
    assert files["first.txt"] == files["second.txt"] == SampleResults.open(finished_directory).summary == "new"


@pytest.mark.parametrize("write_index", [0, 1])
def test_stage_results_keeps_finished_results_on_full_disk(finished_directory, monkeypatch, write_index):
    expected = read_files(finished_directory)
    monkeypatch.setattr(os, "fsync", fail_on_call(os.fsync, write_index, OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(InputError, match="No space left"):
        write_results(finished_directory, "new")
    assert read_files(finished_directory) == expected


@pytest.mark.parametrize("rename_index", range(6))
def test_stage_results_never_marks_mixed_results_finished(finished_directory, monkeypatch, rename_index):
    monkeypatch.setattr(Path, "replace", fail_on_call(Path.replace, rename_index, KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        write_results(finished_directory, "new")
    files = read_files(finished_directory)
    summary = SampleResults.open(finished_directory).summary
    assert summary is None or summary == files["first.txt"] == files["second.txt"]


def test_check_resumable_rejects_other_settings(finished_directory):
    with pytest.raises(InputError, match=r"another audit \(seed 0, not 1\)"):
        SampleResults(finished_directory, {"seed": 1}).check_resumable()


def test_open_names_invalid_manifest_key(tmp_path):
    SampleResults(tmp_path, {"seed": "zero"}).save()
    with pytest.raises(InputError, match=r"audit\.json is damaged: Expected `int`, got `str` - at `\$\.settings"):
        SampleResults.open(tmp_path)


def test_open_rejects_foreign_json(tmp_path):
    write_json(tmp_path / "audit.json", {"team": "x"})
    with pytest.raises(InputError, match="not an lmextract audit file"):
        SampleResults.open(tmp_path)
