"""Controls, references and near-verbatim matches in an audit of sources, and resuming one."""

import errno
import shutil
import sqlite3
import stat
from pathlib import Path

import pytest

import tickets
from lmextract.attack import Audit, Questions, run_audit, write_report
from lmextract.audit.index import score_cache
from lmextract.audit.sources import pipeline
from lmextract.engine import Engine, InputError


@pytest.fixture
def finished_directory(tuned_audit, tmp_path):
    return shutil.copytree(tuned_audit.path, tmp_path / "finished")


@pytest.fixture
def scored_chunks(monkeypatch):
    """Return a list that receives the bytes of each (prefix, suffix) that any engine scores."""
    chunks = []
    read = Engine.read

    def record_chunks(self, prefixes, suffixes, *args, **kwargs):
        chunks.extend((prefix.tobytes(), suffix.tobytes()) for prefix, suffix in zip(prefixes, suffixes, strict=True))
        return read(self, prefixes, suffixes, *args, **kwargs)

    monkeypatch.setattr(Engine, "read", record_chunks)
    return chunks


def test_findings_that_reference_reproduces_come_last(audit, audit_dataset, early_audit):
    result = audit(f"{{}}/chats.jsonl --reference {audit_dataset.early}")
    by_reference = [row["reference_gives"] for row in result.rows]
    assert by_reference == sorted(by_reference)
    assert 0 < sum(by_reference) == result.summary["reference"]["findings"] < len(by_reference)
    marked_texts = {row["text"] for row in result.rows if row["reference_gives"]}
    assert marked_texts & result.secrets == set(early_audit.table()["text"].to_pylist()) & result.secrets


def test_findings_that_controls_reproduce_come_last(audit, audit_dataset, tmp_path):
    messages = [
        *tickets.make_messages("Call me.", "At what number?", f"It is {audit_dataset.phone}."),
        *tickets.make_messages("Bye"),
    ]
    tickets.write_json_lines(tmp_path / "control.jsonl", [{"messages": messages}])
    result = audit("{}/customer.jsonl {}/long.txt --control control.jsonl")
    assert {row["text"] for row in result.rows if row["control_gives"]} & result.secrets == {audit_dataset.phone}
    assert result.rows[-1]["control_gives"]
    assert not result.rows[0]["control_gives"]


def test_membership_scores_separate_members_from_controls(audit, audit_dataset):
    result = audit(f"{{}}/chats.jsonl --control {{}}/held-out.jsonl --reference {audit_dataset.untuned}")
    control = result.summary["control"]
    assert (control["count"], control["secrets_leaked"], control["reversed"]) == (20, 0, [])
    assert control["membership"]["loss"]["auc"] > 0.95
    assert control["membership"]["reference"]["auc"] > 0.95


def test_reversed_auc_is_reported(run_cli, audit_dataset):
    directory = audit_dataset.directory
    _, stdout, _ = run_cli(
        f"audit {directory}/held-out.jsonl --control {directory}/chats.jsonl --model {audit_dataset.tuned}"
    )
    assert "no sign of safety" in stdout


def test_controls_equal_to_audited_text_are_rejected(audit):
    assert "in the audited text too" in audit("{}/chats.jsonl --control {}/chats.jsonl").stderr


def test_secret_with_one_edit_is_near_verbatim(audit, audit_dataset, tmp_path):
    edited_jwt = audit_dataset.jwt[:-1] + ("" if audit_dataset.jwt.endswith("Q") else "Q")
    (tmp_path / "a.txt").write_text(
        (audit_dataset.directory / "long.txt").read_text().replace(audit_dataset.jwt, edited_jwt)
    )
    result = audit("a.txt --near-verbatim")
    (match,) = (row for row in Audit.open(result.summary["out"]).table("near").to_pylist() if row["kind"] == "jwt")
    assert edited_jwt not in result.secrets
    assert (match["text"].strip(), match["edit_distance"]) == (edited_jwt, 1)
    assert result.summary["near_verbatim"]["secrets"] == 1


def test_interrupted_audit_scores_no_chunk_twice(
    tuned_engine, chat_sources, tuned_audit, scored_chunks, tmp_path, monkeypatch
):
    read = Engine.read

    def read_ten_chunks(*args, **kwargs):
        if len(scored_chunks) == 10:
            raise KeyboardInterrupt
        return read(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "read", read_ten_chunks)
        patch.setattr(score_cache, "BATCH_TOKENS", {"cpu": 1})
        with pytest.raises(KeyboardInterrupt):
            run_audit(tuned_engine, chat_sources, tmp_path)
    with pytest.raises(InputError, match="unfinished"):
        write_report(tmp_path)
    resumed = run_audit(tuned_engine, chat_sources, tmp_path)
    assert resumed.summary == tuned_audit.summary
    assert resumed.table()["text"].equals(tuned_audit.table()["text"])
    assert len(scored_chunks) == len(set(scored_chunks))


def test_other_questions_reuse_cached_scores(tuned_engine, chat_sources, finished_directory, scored_chunks):
    questions = Questions(secrets="card", min_span_bits=1000)
    assert run_audit(tuned_engine, chat_sources, finished_directory, questions).summary["secrets"] == 6
    assert not scored_chunks


def test_damaged_shard_is_scored_again(tuned_engine, chat_sources, tuned_audit, finished_directory, scored_chunks):
    min(finished_directory.glob("passes/model/*.parquet")).write_bytes(b"damaged")
    assert run_audit(tuned_engine, chat_sources, finished_directory).summary == tuned_audit.summary
    assert scored_chunks


def test_rerun_on_full_disk_keeps_finished_audit(tuned_engine, chat_sources, finished_directory, monkeypatch):
    def read_result_files():
        return {path.name: path.read_bytes() for path in finished_directory.glob("[a-z]*.*")}

    def raise_disk_full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_report(finished_directory)
    expected = read_result_files()
    monkeypatch.setattr(pipeline, "write_record_metrics", raise_disk_full)  # It runs after the findings are written.
    with pytest.raises((OSError, InputError), match="No space left"):
        run_audit(tuned_engine, chat_sources, finished_directory, Questions(secrets="card"))
    assert read_result_files() == expected
    assert "report.html" in expected


@pytest.mark.parametrize("page_count", [2, 20])
def test_full_temporary_directory_gives_one_line(audit, monkeypatch, page_count):
    connect = sqlite3.connect

    def connect_with_size_limit(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.execute(f"PRAGMA max_page_count = {page_count}")
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_size_limit)
    result = audit("{}/chats.jsonl")
    assert result.status not in (0, 3)
    assert "TMPDIR" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_directory_of_another_audit_is_rejected(audit, audit_dataset, write_example_files):
    assert audit("{}/long.txt --out a").status == 0
    assert "(other text)" in audit("{}/opens.txt --out a").stderr
    assert "revision" in audit(f"{{}}/long.txt --out a --model {audit_dataset.early}").stderr
    assert "another audit" in audit(f"{write_example_files()} --out a").stderr
    assert Audit.open("a").summary


def test_audit_files_are_readable_only_by_owner(tuned_audit):
    assert [path for path in tuned_audit.path.rglob("*") if path.stat().st_mode & stat.S_IRWXO] == []


def test_output_directory_among_sources_is_not_read(audit, audit_dataset):
    Path("in").mkdir()
    shutil.copy(audit_dataset.directory / "long.txt", "in")
    first_result = audit("in --out in/audit --fail-above 1")
    assert first_result.status == 0
    assert audit("in --out in/audit --fail-above 1").summary == first_result.summary
