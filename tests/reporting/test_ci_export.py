"""SARIF and JUnit exports have the right locations, stable and secret fingerprints, and no private text."""

import csv
import json
import os
import random
import shutil
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

import tickets
from lmextract.attack import Audit, export
from lmextract.engine import InputError

KEY_VARIABLE = "LMEXTRACT_FINGERPRINT_KEY"
STORED_SAMPLES = Path(__file__).parents[1] / "formats/v2"


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


@pytest.fixture
def chat_texts(audit_dataset):
    return [tickets.render_chatml(chat["messages"]) for chat in audit_dataset.chats[:8]]


def export_sarif_run(directory):
    export(directory, "findings.sarif")
    (run,) = json.loads(Path("findings.sarif").read_text())["runs"]
    return run


def export_junit_suite(directory):
    export(directory, "findings.xml")
    (suite,) = ElementTree.parse("findings.xml").getroot()
    return suite


def export_fingerprints(directory):
    return {result["fingerprints"]["lmextractFinding/v1"] for result in export_sarif_run(directory)["results"]}


def get_locations(result):
    """Return (path, line number or None) for each location of a SARIF `result`."""
    locations = [location["physicalLocation"] for location in result["locations"] + result["relatedLocations"]]
    return [(unquote(item["artifactLocation"]["uri"]), item.get("region", {}).get("startLine")) for item in locations]


def write_json_lines(chat_texts):
    Path("data").write_text("\n\n".join(json.dumps({"text": text}) for text in chat_texts))
    return Path("data").rename("data.jsonl"), ""


def write_csv(chat_texts):
    with Path("data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Id", "Body"], *enumerate(chat_texts)])
    return Path("data.csv"), "--field body"


@pytest.mark.parametrize("write_source", [write_json_lines, write_csv])
def test_sarif_gives_first_line_of_each_record(audit, chat_texts, write_source):
    path, options = write_source(chat_texts)
    rows = audit(f"{path.resolve()} {options}").rows
    lines = path.read_text().splitlines()
    record_lines = [number for number, line in enumerate(lines, 1) if "<|im_start|>system" in line]
    results = export_sarif_run("out-0")["results"]
    assert rows
    for row, result in zip(rows, results, strict=True):
        record_numbers = dict.fromkeys(location["record"] for location in row["records"])
        assert get_locations(result) == [(path.name, record_lines[number - 1]) for number in record_numbers]


@pytest.mark.parametrize("form", ["whole", "lines"])
def test_sarif_gives_line_of_secret_in_text_file(audit, audit_dataset, form):
    lines = (audit_dataset.directory / "lines.txt").read_text().split("\n")
    Path("a.txt").write_bytes("\r\n".join([lines[0], "", "é", lines[1]]).encode("utf-8-sig"))
    rows = audit(f"a.txt --form {form}").rows
    expected = dict(zip(audit_dataset.keys["lines"], [[("a.txt", 1)], [("a.txt", 4)]], strict=True))
    results = export_sarif_run("out-0")["results"]
    locations = {row["text"]: get_locations(result) for row, result in zip(rows, results, strict=True)}
    secrets = expected.keys() & locations.keys()
    assert len(secrets) >= (2 if form == "lines" else 1)
    assert all(locations[secret] == expected[secret] for secret in secrets)


def test_sarif_omits_lines_of_edited_source(audit, chat_texts, caplog):
    write_json_lines(chat_texts)
    audit("data.jsonl")
    fingerprints = export_fingerprints("out-0")
    write_json_lines([f"Public text {index}" for index in range(8)])
    results = export_sarif_run("out-0")["results"]
    assert {location for result in results for location in get_locations(result)} == {("data.jsonl", None)}
    assert not fingerprints & export_fingerprints("out-0")
    assert Path("cache/lmextract/fingerprint-key").stat().st_mode & 0o077 == 0


def test_ci_exports_contain_no_private_text(audit, audit_dataset):
    key = audit_dataset.keys["pairs"][0]
    Path("texts").mkdir()
    shutil.copy(audit_dataset.directory / "pairs.jsonl", f"texts/{key}.jsonl")
    records = [chat | {"jane_doe": "a note"} for chat in audit_dataset.chats[:6]] + [{"john_roe": "no content"}]
    tickets.write_json_lines(Path("texts/chats.jsonl"), records)
    result = audit(f"texts --secrets email --secrets {key}")
    export("out-0", "a.sarif")
    export("out-0", "a.xml")

    private_texts = ["jane_doe", "john_roe", key, *(row["text"] for row in result.rows)]
    private_texts += [chat["id"] for chat in audit_dataset.chats] + [Audit.open("out-0").settings["text"]]
    assert key in result.secrets
    for name in ("a.sarif", "a.xml"):
        assert [text for text in private_texts if text in Path(name).read_text()] == []


def test_fingerprints_survive_reordering(audit, audit_dataset, tmp_path, monkeypatch):
    chats = audit_dataset.chats[:12]
    tickets.write_json_lines(Path("a.jsonl"), chats)
    tickets.write_json_lines(Path("b.jsonl"), random.Random(0).sample(chats, len(chats)))
    rows = audit("a.jsonl").rows
    audit("b.jsonl")
    fingerprints = export_fingerprints("out-0")
    assert len(fingerprints) == len(rows) > 0
    assert export_fingerprints("out-1") == fingerprints
    assert not Path("cache/lmextract/fingerprint-key").exists()


def test_fingerprints_depend_on_other_records_unless_key_is_set(audit, audit_dataset, monkeypatch):
    tickets.write_json_lines(Path("a.jsonl"), audit_dataset.chats[:12])
    tickets.write_json_lines(Path("b.jsonl"), [*audit_dataset.chats[:12], {"text": "One more record."}])
    audit("a.jsonl")
    audit("b.jsonl")
    assert not export_fingerprints("out-0") & export_fingerprints("out-1")
    monkeypatch.setenv(KEY_VARIABLE, "0123456789abcdef")
    assert export_fingerprints("out-0") == export_fingerprints("out-1")
    monkeypatch.setenv(KEY_VARIABLE, "short")
    with pytest.raises(InputError, match="at least 16"):
        export_fingerprints("out-0")


def test_fingerprint_of_single_record_cannot_be_recomputed_from_it(audit, audit_dataset, tmp_path, monkeypatch):
    assert audit_dataset.phone in audit("{}/customer.jsonl").secrets
    fingerprints = export_fingerprints("out-0")
    assert export_fingerprints("out-0") == fingerprints
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other-user"))
    assert not export_fingerprints("out-0") & fingerprints


def test_clean_audit_passes(audit, audit_dataset):
    assert not audit(f"{{}}/chats.jsonl --model {audit_dataset.untuned}").rows
    suite = export_junit_suite("out-0")
    run = export_sarif_run("out-0")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["4", "0", "0", "0"]
    assert (run["results"], run["invocations"][0]["executionSuccessful"]) == ([], True)


def test_unread_input_is_error(audit, audit_dataset):
    assert not audit(f"{{}}/chats.jsonl --model {audit_dataset.untuned} --limit 3").rows
    (result,) = export_sarif_run("out-0")["results"]
    assert (result["ruleId"], result["level"]) == ("unread-input", "error")
    assert export_junit_suite("out-0").get("errors") == "1"


@pytest.mark.parametrize(("threshold", "level", "tag"), [(0, "error", "failure"), (1, "warning", "skipped")])
def test_threshold_decides_severity(audit, threshold, level, tag):
    rows = audit(f"{{}}/pairs.jsonl --fail-above {threshold}").rows
    assert [result["level"] for result in export_sarif_run("out-0")["results"]] == [level] * len(rows) != []
    assert len(export_junit_suite("out-0").findall(f"testcase/{tag}")) == len(rows)


def test_junit_parses_with_illegal_characters_in_path(audit, audit_dataset):
    Path("texts").mkdir()
    shutil.copy(audit_dataset.directory / "pairs.jsonl", os.fsdecode(b'texts/\x01<&" \xef\xbf\xbe\xff.jsonl'))
    rows = audit("texts").rows
    assert export_junit_suite("out-0").get("failures") == str(len(rows)) != "0"


@pytest.mark.parametrize("directory", ["findings", "probe", "chats-finished", "pairs-finished", "audit"])
def test_stored_results_export(tmp_path, monkeypatch, directory):
    monkeypatch.chdir(shutil.copytree(STORED_SAMPLES, tmp_path / "samples"))
    audit = Audit.open(directory)
    expected_count = len(audit.table()) if audit.has_findings else audit.summary["leaked"]
    results = [result for result in export_sarif_run(directory)["results"] if result["ruleId"] != "unread-input"]
    assert len(results) == int(export_junit_suite(directory).get("failures")) >= expected_count > 0
    assert all(line_number for result in results for _, line_number in get_locations(result))


def test_ci_export_replaces_only_earlier_export(audit, run_cli):
    audit("{}/pairs.jsonl")
    assert [run_cli(f"export out-0 --out {name}")[0] for name in ("a.sarif", "a.xml") * 2] == [0] * 4
    Path("data.xml").write_text('<?xml version="1.0" encoding="UTF-8"?>\n<records/>')
    for arguments, message in {"--out data.xml": "choose another name", "--records --out b.xml": "--records"}.items():
        status, _, stderr = run_cli(f"export out-0 {arguments}")
        assert status == 2
        assert message in stderr
