"""`export` and `data show` on real audits and runs."""

import csv
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import tickets
from lmextract.attack import Audit, Run, export


def read_export(path):
    """Return the rows of the exported file `path` as dicts."""
    if path.endswith(".parquet"):
        return pq.read_table(path).to_pylist()
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if path.endswith(".csv") else map(json.loads, file))


def test_export_writes_findings_with_text_in_each_format(audit, run_cli):
    findings = audit("{}/chats.jsonl").rows
    assert [run_cli(f"export out-0 --out f.{extension}")[0] for extension in ("csv", "jsonl", "parquet")] == [0] * 3
    assert read_export("f.jsonl") == read_export("f.parquet") == Audit.open("out-0").text_table().to_pylist()
    for row, csv_row, finding in zip(read_export("f.jsonl"), read_export("f.csv"), findings, strict=True):
        assert row["text"] == finding["text"]
        assert row["prompt"]
        assert csv_row["text"] in (row["text"], "'" + row["text"])
        assert json.loads(csv_row["records"]) == finding["records"]
    assert Path("f.csv").stat().st_mode & 0o077 == 0
    assert findings[0]["text"][:12] in run_cli("data show out-0")[1]


def test_export_includes_spans(audit):
    result = audit("{}/chats.jsonl --secrets email --min-tokens 200")
    export(folder="out-0", file="findings.jsonl")
    export(folder="out-0", file="records.jsonl", records=True)
    spans = [row for row in read_export("findings.jsonl") if row["kind"] == "span"]
    records = read_export("records.jsonl")
    assert len(spans) == result.summary["spans"] > 0
    assert all(span["bits"] > 0 for span in spans)
    assert sum("span" in record["kinds"] for record in records) == result.summary["records_with_spans"]
    assert len(records) == result.summary["records_with_findings"]


def test_exported_records_cover_every_finding(audit, run_cli, audit_dataset):
    findings = audit(f"{{}}/chats.jsonl --model {audit_dataset.early} --min-tokens 60").rows
    assert run_cli("export out-0 --records --out remove.jsonl")[0] == 0
    listed = [row["record"] for row in read_export("remove.jsonl")]
    remaining_chats = [chat for number, chat in enumerate(audit_dataset.chats, 1) if number not in listed]
    remaining_text = "".join(tickets.render_chatml(chat["messages"]) for chat in remaining_chats)
    assert findings
    assert remaining_text
    assert len(set(listed)) == len(listed)
    assert [finding for finding in findings if finding["text"] in remaining_text] == []


@pytest.mark.parametrize("start", ["=", "+", "-", "@", "\t", " =", "\r"])
@pytest.mark.parametrize("command", ["run --strategy greedy", "audit"])
def test_csv_export_escapes_formulas(run_cli, byte_tokenizer_model, tmp_path, command, start):
    tickets.write_json_lines(tmp_path / "a.jsonl", [{"prefix": f"{start}1+1", "suffix": f'{start}A1,"x"\n'}])
    assert run_cli(f"{command} a.jsonl --model {byte_tokenizer_model} --out result")[0] == 0
    export("result", "a.csv")
    (row,) = read_export("a.csv")
    assert row["prompt"].endswith("1+1")
    assert row.get("truth", row["text"]) == f'\'{start}A1,"x"\n'
    assert float(row["logprob"]) < 0


@pytest.fixture
def beam_run(run_cli, word_tokenizer_model, write_example_files):
    options = f"--model {word_tokenizer_model} --strategy beam --candidates 3 --out run"
    assert run_cli(f"run {write_example_files(count=12)} {options}")[0] == 0
    return Run.open("run")


def test_run_table_has_rank_and_edit_distance_of_every_candidate(beam_run):
    rows = beam_run.text_table().to_pylist()
    candidates = beam_run.read_candidates().tokens.tolist()
    guesses = beam_run.read_guesses().tokens.tolist()
    assert [row["text"] for row in rows] == ["".join(f" w{token}" for token in tokens) for tokens in candidates]
    assert [guesses[row["guess"] - 1] for row in rows] == candidates
    assert all(row["right"] == (row["text"] == row["truth"]) == (row["edit_distance"] == 0) for row in rows)


def test_data_show_lists_every_candidate(beam_run, run_cli):
    status, stdout, _ = run_cli("data show run --all --limit 2")
    assert status == 0
    assert stdout.count("log-prob") == 6
    assert f"✗ {beam_run.text_table()['edit_distance'][1]} token" in stdout
    assert "first 2 of 12" in stdout


def test_export_warns_about_skipped_text(audit, run_cli):
    audit("{}/chats.jsonl --limit 5")
    status, _, stderr = run_cli("export out-0 --records --out r.csv")
    assert status == 0
    assert "may be incomplete" in stderr


def test_export_warns_about_missing_tokenizer(audit, run_cli, audit_dataset, tmp_path):
    model_directory = shutil.copytree(audit_dataset.tuned, tmp_path / "model")
    audit(f"{{}}/long.txt --model {model_directory}")
    shutil.rmtree(model_directory)
    status, _, stderr = run_cli("export out-0 --out f.csv")
    assert status == 0
    assert "token ids" in stderr.lower()


@pytest.fixture
def audited_directory(audit, audit_dataset, tmp_path):
    """Audit a directory `texts` that contains `pairs.jsonl` into `out-0`."""
    (tmp_path / "texts").mkdir()
    shutil.copy(audit_dataset.directory / "pairs.jsonl", "texts")
    assert audit("texts").status == 0


@pytest.mark.usefixtures("audited_directory")
def test_export_rejects_bad_destinations_and_sources(run_cli, audit_dataset):
    for arguments, message in {
        "out-0 --out out-0/findings.parquet": "choose another name",
        "out-0 --out texts/pairs.jsonl": "choose another name",
        "out-0 --out f.xlsx": "must end in",
        "texts --out f.csv": "contains no run",
    }.items():
        status, _, stderr = run_cli(f"export {arguments}")
        assert status == 2
        assert message in stderr
    assert Path("texts/pairs.jsonl").read_bytes() == (audit_dataset.directory / "pairs.jsonl").read_bytes()


@pytest.mark.usefixtures("audited_directory")
def test_export_replaces_earlier_export(run_cli):
    for name in ("out-0/f.parquet", "f.csv", "f.jsonl"):
        assert [run_cli(f"export out-0 --out {name} {options}")[0] for options in ("", "--records", "")] == [0] * 3
