"""Scrubbing: what is replaced, what the replacements look like, and what is refused."""

import csv
import ipaddress
import json
import re
import shutil
import stat
import subprocess
import sys
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from stdnum import iban, luhn
from stdnum.es import dni

from lmextract.attack import Audit, scrub
from lmextract.audit.index.builder import hash_sources
from lmextract.audit.scrubbing import term_index
from lmextract.base import InputError
from lmextract.data import Sources
from lmextract.data.rewriters import text_files

STORED_SAMPLES = Path(__file__).parents[1] / "formats" / "v2"
EMAIL = "mira.kovacs71@example.com"
CARD = "4892 9409 1022 9848"
PASSWORD = "Tavoli482rem"


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def make_chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]}


def get_shape(text):
    return re.sub("[A-Z]", "A", re.sub("[a-z]", "a", re.sub(r"\d", "0", text)))


@pytest.fixture
def scrub_records(tmp_path):
    """Return a function that scrubs records, with an audit that has the given findings, and returns the new records."""

    def run_scrub(records, findings=None, **options):
        path = write_records(tmp_path / "data.jsonl", records)
        shutil.rmtree(tmp_path / "clean", ignore_errors=True)
        scrub(path, tmp_path / "clean", findings and write_audit(path, findings), **options)
        return read_records(tmp_path / "clean" / "data.jsonl")

    return run_scrub


def write_audit(source, findings):
    """Store an audit of `source` whose `findings` are (text, record number, start offset) of passages."""
    audit = Audit.open(STORED_SAMPLES / "chats-finished")
    audit.path = source.parent / "audit"
    audit.settings["text"] = hash_sources(Sources(source), audit.path)
    audit.sources["text"] = str(source)
    audit.save()
    rows = [
        {
            "text": text,
            "kind": "passage",
            "records": [{"source": str(source), "record": number, "start": start, "end": start + len(text)}],
        }
        for text, number, start in findings
    ]
    pq.write_table(pa.Table.from_pylist(rows), audit.path / "findings.parquet")
    secrets = pq.read_table(STORED_SAMPLES / "chats-finished" / "secrets.parquet")
    pq.write_table(secrets.slice(0, 0), audit.path / "secrets.parquet")
    return audit.path


@pytest.mark.parametrize(
    ("label", "value", "is_valid"),
    [
        ("Write to", EMAIL, lambda text: text.endswith("@example.com")),
        ("Write to", "ana@kovacs-law.de", lambda text: text.endswith(".de") and "kovacs" not in text),
        ("Paid with", CARD, lambda text: luhn.is_valid(text.replace(" ", ""))),
        ("Send it to", "DE44 5001 0517 5407 3249 31", lambda text: iban.is_valid(text, check_country=False)),
        ("Dial", "+1-415-555-0120", lambda text: text.startswith("+1-")),
        ("Number", "54362315K", dni.is_valid),
        ("Date of birth:", "1984-03-31", date.fromisoformat),
        ("Use", "ghp_Zk81hQw7Lm20XpTr55VbNc93YdEa", lambda text: text.startswith("ghp_")),
        ("Use", "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiI0ODIxIn0.JEc5HWbeubNI", lambda text: "eyJhbGci" not in text),
        ("Password:", "correct-horse7-battery", lambda text: "correct" not in text),
    ],
)
def test_scrub_keeps_the_format_of_a_value(scrub_records, label, value, is_valid):
    (record,) = scrub_records([{"text": f"{label} {value} today"}])
    replacement = record["text"].removeprefix(f"{label} ").removesuffix(" today")
    assert replacement != value
    assert get_shape(replacement) == get_shape(value)
    assert is_valid(replacement)


def test_scrub_keeps_ip_addresses_valid(scrub_records):
    addresses = ["84.201.177.93", "2a02:8109:b6c0:7a1f::91c4"]
    records = scrub_records([{"text": address} for address in addresses])
    assert not {str(ipaddress.ip_address(record["text"])) for record in records} & set(addresses)


def test_scrub_gives_all_spellings_of_a_value_one_replacement(scrub_records):
    texts = [CARD, CARD.replace(" ", ""), EMAIL, EMAIL.upper(), EMAIL.replace("@", "%40")]
    card, compact_card, email, upper_email, encoded_email = (
        record["text"] for record in scrub_records([{"text": text} for text in texts])
    )
    assert compact_card == card.replace(" ", "")
    assert (upper_email, encoded_email) == (email.upper(), email.replace("@", "%40"))


def test_scrub_uses_a_new_key_each_time(scrub_records):
    assert scrub_records([{"text": EMAIL}]) != scrub_records([{"text": EMAIL}])


@pytest.mark.parametrize("filter_bits", [8, term_index.FILTER_BITS])
def test_scrub_replaces_a_value_whose_label_is_in_a_later_record(scrub_records, monkeypatch, filter_bits):
    monkeypatch.setattr(term_index, "FILTER_BITS", filter_bits)
    texts = [f"Try {PASSWORD}.", "Call 7391, not 73915 or 73.91.", f"Password: {PASSWORD}", "PIN: 7391"]
    records = scrub_records([{"text": text} for text in texts], mask=True)
    expected = ["Try [KEY].", "Call [KEY], not 73915 or 73.91.", "Password: [KEY]", "PIN: [KEY]"]
    assert [record["text"] for record in records] == expected


def test_scrub_replaces_values_in_all_fields(scrub_records):
    def make_record(email, password, card, phone, passport):
        arguments = json.dumps({"note": f'é\n"{email}"', "password": password})
        message = {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": arguments}}]}
        metadata = {"card": card, "phone": {"home": [phone]}, "fields": [{"name": "passport", "value": passport}]}
        return {"messages": [message], "metadata": metadata, "score": 0.4892940910229848}

    record = make_record(EMAIL, "sunflower", 4892940910229848, "7391 2284", "X4821973")
    assert scrub_records([record], mask=True) == [make_record("[EMAIL]", "[KEY]", 0, "[PHONE]", "[PASSPORT]")]


def test_scrub_keeps_numbers_and_distinct_keys(scrub_records):
    (record,) = scrub_records([{"text": "a", "card": 4892940910229848}])
    assert record["card"] != 4892940910229848
    assert luhn.is_valid(str(record["card"]))
    (record,) = scrub_records([{"text": "a", "votes": {EMAIL: 1, f"x{EMAIL}": 2}}], mask=True)
    assert [key[:7] for key in record["votes"]] == ["[EMAIL_", "[EMAIL_"]


def test_scrub_keeps_roles_and_keys_that_equal_a_value(scrub_records):
    records = [make_chat('password = "assistant"', 'password = "content"')]
    assert scrub_records(records, mask=True) == [make_chat('password = "[KEY]"', 'password = "[KEY]"')]


def test_scrub_keeps_generated_record_ids(scrub_records):
    record = {
        "id": "3f2b8c1e-9a4d-4e7b-b1c6-52d90e7a6f18",
        "text": "a",
        "session_id": "9c1d7e42b85f4a03a6e1f07d3b52c8e9",
    }
    assert scrub_records([record], mask=True) == [record | {"session_id": "[KEY]"}]


def test_scrub_finds_long_values_that_share_a_prefix(scrub_records):
    values = ["7a" * 20 + suffix for suffix in ("9x", "9x4y", "3z")]
    records = [{"text": f"ref {values[0]}"}, {"text": f"ref {values[1]}"}, {"text": " ".join(values)}]
    result = scrub_records(records, mask=True, secrets=r"ref (?P<secret>\w+)")
    assert result[2] == {"text": f"[PATTERN_1] [PATTERN_1] {values[2]}"}


def test_scrub_keeps_a_replacement_within_an_integer_column(tmp_path):
    phones = pa.array([2125550120 + 7 * index for index in range(8)], pa.int32())
    pq.write_table(
        pa.table({"text": phones.cast(pa.string()), "phone": phones, "fax": phones.cast(pa.int64())}),
        tmp_path / "a.parquet",
    )
    scrub(tmp_path / "a.parquet", tmp_path / "clean")
    table = pq.read_table(tmp_path / "clean" / "a.parquet")
    assert table["fax"].to_pylist() == list(map(int, table["text"].to_pylist()))
    assert not set(table["phone"].to_pylist()) & set(phones.to_pylist())


def test_scrub_uses_the_column_name_as_a_label(tmp_path):
    (tmp_path / "users.csv").write_text("text,Password,DOB\nHello,sunflower,04/03/1984\n")
    scrub(tmp_path / "users.csv", tmp_path / "clean", mask=True)
    rows = list(csv.reader((tmp_path / "clean" / "users.csv").read_text().splitlines()))
    assert rows == [["text", "Password", "DOB"], ["Hello", "[KEY]", "[BIRTH_DATE]"]]


def test_scrub_takes_the_detector_options(scrub_records, tmp_path):
    (tmp_path / "names.txt").write_text("Will\n王小明\n")
    (tmp_path / "allow.txt").write_text("help@example.com\n")
    options = {"patterns": {"ticket": r"T(?P<secret>\d\d)"}, "values": tmp_path / "names.txt"}
    records = [{"text": f"Will will send T42 and 42 to 王小明的 {EMAIL} or help@example.com"}]
    (record,) = scrub_records(records, mask=True, allow=tmp_path / "allow.txt", **options)
    assert record["text"] == "[VALUE] will send T[TICKET] and 42 to [VALUE]的 [EMAIL] or help@example.com"
    (record,) = scrub_records(records, **options)
    assert re.fullmatch(r"(?!Will)[A-Z][a-z]{3} will send T\d\d and 42 to (?!王小明)[一-鿿]{3}的 .*", record["text"])


def test_scrub_deduplicates_records_apart_from_their_ids(scrub_records):
    records = [{"id": 1, "text": "a"}, {"text": "a", "id": 2}, {"id": 3, "text": "a", "label": True}, {"text": "b"}]
    assert scrub_records(records, deduplicate=True) == [records[0], *records[2:]]


def test_scrub_deduplicates_text_files_and_lines(tmp_path):
    for name, text in {"a.txt": "x\ny\nx\n", "b.txt": "x\ny\nx\n", "c.txt": f"{EMAIL}\n"}.items():
        (tmp_path / name).write_text(text)
    summary = scrub(sorted(tmp_path.glob("*.txt")), tmp_path / "files", mask=True, deduplicate=True)
    assert {path.name: path.read_text() for path in summary.path.iterdir()} == {
        "a.txt": "x\ny\nx\n",
        "c.txt": "[EMAIL]\n",
    }
    scrub(Sources(tmp_path / "a.txt", form="lines"), tmp_path / "lines", deduplicate=True)
    assert (tmp_path / "lines" / "a.txt").read_text() == "x\ny\n"


def test_scrub_maps_a_passage_across_turns_to_its_fields(scrub_records):
    shared_answer = "We will look into the matter at once."
    records = [
        make_chat("Hi. I owe the landlord money.", "Ok", shared_answer, "thanks a lot"),
        make_chat("Hi", shared_answer),
    ]
    passage = f"dlord money.<|im_end|>\n<|im_start|>assistant\nOk<|im_end|>\nuser\n{shared_answer}\nassistant\nthanks"
    expected = make_chat("Hi. I owe the [PASSAGE].", "[PASSAGE]", "[PASSAGE].", "[PASSAGE] a lot")
    assert scrub_records(records, [(passage, 1, 0)], mask=True) == [expected, records[1]]


def test_scrub_maps_a_passage_in_escaped_tool_arguments(scrub_records):
    def make_record(city, zip_code):
        call = {"type": "function", "function": {"arguments": {"city_name": city, "zip": zip_code}}}
        return {"messages": [{"role": "assistant", "content": "", "tool_calls": [call]}]}

    passage = '"arguments": {"city_name": "M\\u00fcnchen\\nam alten Fluss entlang", "zip": 803}}\n</tool_call>'
    records = [make_record("München\nam alten Fluss entlang", 803)]
    assert scrub_records(records, [(passage, 1, 0)], mask=True) == [make_record("[PASSAGE]", 0)]


def test_scrub_gives_a_value_inside_a_passage_its_usual_replacement(scrub_records):
    text = f"the tenant writes from {EMAIL} about arrears"
    first, second = scrub_records([{"text": text}, {"text": EMAIL}], [(text, 1, 0)])
    assert get_shape(first["text"]) == get_shape(text)
    assert first["text"].split()[4] == second["text"]
    assert not set(first["text"].split()[3:]) & set(text.split())


def test_scrub_replaces_the_rare_parts_of_a_finding_in_other_records(scrub_records):
    finding = "lives at 48 Kovala Road in New York"
    common_records = [{"text": f"Flight {number} to New York"} for number in range(25)]
    records = [{"text": f"She {finding}."}, {"text": "Ship to 48 Kovala Road.", "note": finding}, *common_records]
    expected = [{"text": "She [PASSAGE]."}, {"text": "Ship to [PASSAGE].", "note": "[PASSAGE]"}, *common_records]
    assert scrub_records(records, [(finding, 1, 4)], mask=True) == expected


def test_scrub_keeps_the_allowed_text_in_a_passage(scrub_records, tmp_path):
    (tmp_path / "allow.txt").write_text("Thank you for writing to us.\n")
    text = "Thank you for writing to us. Your divorce is final."
    records = scrub_records([{"text": text}], [(text, 1, 0)], mask=True, allow=tmp_path / "allow.txt")
    assert records == [{"text": "Thank you for writing to us. [PASSAGE]."}]


@pytest.mark.parametrize("window_size", [7, 16, 1000])
def test_scrub_replaces_a_passage_in_a_text_file_with_crlf(tmp_path, monkeypatch, window_size):
    monkeypatch.setattr(text_files, "WINDOW_CHARACTERS", window_size)
    monkeypatch.setattr(text_files, "MARGIN_CHARACTERS", 16)
    text = "one\n\n\ntwo\n" * 4 + "unspeakable wording\nthrough several\nparagraphs\nend\n"
    passage = "speakable wording\nthrough several\nparag"
    path = tmp_path / "notes.txt"
    path.write_text(text, newline="\r\n")
    scrub(path, tmp_path / "clean", write_audit(path, [(passage, 1, text.index(passage))]))
    new_text = (tmp_path / "clean" / "notes.txt").read_bytes().decode()
    assert get_shape(new_text) == get_shape(text.replace("\n", "\r\n"))
    assert [new for new, old in zip(new_text.split(), text.split(), strict=True) if new == old] == [
        *["one", "two"] * 4,
        "end",
    ]


@pytest.mark.parametrize(("audit_name", "source"), [("chats-finished", "chats"), ("pairs-finished", "pairs")])
def test_scrub_removes_all_secrets_and_findings_of_a_stored_audit(tmp_path, audit_name, source):
    audit = Audit.open(STORED_SAMPLES / audit_name)
    summary = scrub(STORED_SAMPLES / f"{source}.jsonl", tmp_path / "clean", audit, secrets="iban")
    old_text = (STORED_SAMPLES / f"{source}.jsonl").read_text()
    new_text = (summary.path / f"{source}.jsonl").read_text()
    texts = [text for name in ("findings", "secrets") for text in audit.table(name)["text"].to_pylist()]
    assert summary.finding_count == len(audit.table()) > 0
    assert any(text in old_text for text in texts)
    assert not any(text in new_text for text in texts)


def test_scrub_rejects_an_audit_of_other_text(tmp_path):
    path = write_records(tmp_path / "chats.jsonl", [make_chat("a", "b")])
    with pytest.raises(InputError, match="of other text"):
        scrub(path, tmp_path / "clean", STORED_SAMPLES / "chats-finished")


@pytest.mark.parametrize("record_number", [1, 2])
def test_scrub_rejects_a_finding_that_it_cannot_locate(scrub_records, record_number):
    with pytest.raises(InputError, match="cannot locate a finding"):
        scrub_records([{"text": "one text"}], [("a finding in no record", record_number, 0)])


@pytest.mark.parametrize("record", [{"text": "a", "input_ids": [5]}, {"prefix": list(range(500, 550))}])
def test_scrub_rejects_token_ids_and_leaves_no_output(tmp_path, record):
    write_records(tmp_path / "data" / "a.jsonl", [{"text": EMAIL}])
    write_records(tmp_path / "data" / "b.jsonl", [record])
    with pytest.raises(InputError, match=r"b\.jsonl record 1 holds token ids"):
        scrub(tmp_path / "data", tmp_path / "clean")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize("output_name", [".", "data", "data/clean", "link/clean", "data/a.jsonl"])
def test_scrub_never_writes_over_or_into_its_input(tmp_path, output_name):
    path = write_records(tmp_path / "data" / "a.jsonl", [{"text": EMAIL}])
    (tmp_path / "link").symlink_to(path.parent)
    with pytest.raises(InputError, match="output_directory"):
        scrub(path.parent, tmp_path / output_name)
    assert list(path.parent.iterdir()) == [path]
    assert read_records(path) == [{"text": EMAIL}]


def test_scrub_rejects_sources_with_the_same_name(tmp_path):
    paths = [write_records(tmp_path / name / "a.jsonl", [{"text": name}]) for name in ("train", "test")]
    with pytest.raises(InputError, match="same name"):
        scrub(paths, tmp_path / "clean")


def test_scrub_keeps_the_layout_and_restricts_permissions(tmp_path):
    for name in ("a.jsonl", "x/y/b.jsonl", ".hidden.jsonl"):
        write_records(tmp_path / "data" / name, [{"text": EMAIL}])
    summary = scrub(tmp_path / "data", tmp_path / "clean")
    names = {path.relative_to(summary.path).as_posix() for path in summary.path.rglob("*.jsonl")}
    assert (names, summary.omitted_count) == ({"data/a.jsonl", "data/x/y/b.jsonl"}, 1)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [summary.path, *summary.path.rglob("*")]} == {0}


def test_scrub_writes_a_saved_dataset_that_loads(tmp_path):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list([make_chat("Hi", EMAIL) | {"owner": EMAIL}] * 2).class_encode_column("owner")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    scrub(tmp_path / "saved", tmp_path / "clean", mask=True, deduplicate=True)
    result = datasets.load_from_disk(tmp_path / "clean" / "saved")["train"]
    assert result.to_list() == [make_chat("Hi", "[EMAIL]") | {"owner": 0}]
    assert not any(EMAIL.encode() in path.read_bytes() for path in (tmp_path / "clean").rglob("*.*"))


def test_scrub_command_prints_counts_and_no_text(run_cli, tmp_path):
    write_records(tmp_path / "data.jsonl", [{"text": f"{EMAIL} Xq77z"}] * 2 + [{"text": "a"}])
    status, stdout, stderr = run_cli(
        "scrub data.jsonl --out clean --secrets email --secrets Xq77z --deduplicate --json"
    )
    assert (status, stderr) == (0, "")
    assert json.loads(stdout) == {
        "out": "clean",
        "files": 1,
        "records": 3,
        "records_changed": 1,
        "duplicates_dropped": 1,
        "replacements": {"email": 1, "pattern 1": 1},
        "findings": None,
        "paths_omitted": 0,
    }
    status, stdout, stderr = run_cli("scrub data.jsonl --out masked --mask")
    assert (status, stderr) == (0, "")
    assert "2 email" in stdout
    assert EMAIL not in stdout


@pytest.mark.integration
def test_scrub_does_not_import_torch(tmp_path):
    arguments = ["scrub", str(STORED_SAMPLES / "chats.jsonl"), "--audit", str(STORED_SAMPLES / "chats-finished")]
    code = "import sys; from lmextract.cli import main; main(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, *arguments, "--out", tmp_path / "clean"], check=True)
