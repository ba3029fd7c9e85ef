"""Exact values from the user's files."""

import json
import random
import re
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmextract.base import InputError
from lmextract.data import SecretDetector
from lmextract.data.secrets.values import ValueMatcher

NAMES = ["Ann Lee", "Zoë O'Neil"]
TEXT = "Ask Ann Lee or Zoë O’Neil, not Joann Lee, about the name."


def find_values(text, *arguments):
    matches = SecretDetector("value", values=[str(argument) for argument in arguments]).find_matches(text)
    return [text[start:end] for start, end, _ in matches]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("argument", "content"),
    [
        ("a.txt", "\ufeffAnn Lee \r\n\r\nZoë O'Neil"),
        ("a.txt", "Ann Lee\nZoe\u0308 O'Neil\0\n"),
        ("a:b.txt", "Ann  Lee\nZoë O'Neil\n"),
        ("a.csv:Name", "id,name\n1,Ann Lee\n2,\n3,N/A\n4,Zoë O'Neil\n"),
        ("a.csv:name", "Customers\nid;Name\n1;Ann Lee\n2;Zoë O'Neil\n"),
        ("a.csv", "name\nAnn Lee\nZoë O'Neil\n"),
        ("a.csv", "Ann Lee\nZoë O'Neil\n"),
        ("a.jsonl:name", json.dumps({"id": 1, "name": NAMES}) + '\n{"id": 2}\n{"name": null}'),
        ("a.jsonl", "\n".join(json.dumps({"name": name}) for name in NAMES)),
    ],
)
def test_values_are_read_from_text_formats(argument, content, tmp_path):
    (tmp_path / re.sub(":[Nn]ame", "", argument)).write_text(content)
    assert find_values(TEXT, argument) == ["Ann Lee", "Zoë O’Neil"]


def test_values_are_read_from_typed_parquet_columns():
    columns = {"Float": [4821.0, None], "decimal": [Decimal("7302.000"), None], "date": [date(1985, 3, 14), None]}
    pq.write_table(pa.table(columns), "a.parquet")
    arguments = [f"a.parquet:{column}" for column in columns]
    assert find_values("4821, 7302 on 1985-03-14", *arguments) == ["4821", "7302", "1985-03-14"]


@pytest.mark.parametrize("cell", ["48213", "48213.0", '"48,213"', "'0048213", '"=""0048213"""', "0048213"])
def test_values_match_number_as_spreadsheet_saved_it(cell, tmp_path):
    (tmp_path / "a.csv").write_text(f"id,name\n{cell},Ann\n")
    assert find_values("0048213, not 148213, 1048213, 482130, 3.48213 or 48213.5", "a.csv:id") == ["0048213"]


@pytest.mark.parametrize(
    ("values", "text", "expected"),
    [
        (["Ann Lee", "Ann Lee Smith", "Lee"], "ANN LEE\nSMITH and ann lee", ["ANN LEE\nSMITH", "ann lee"]),
        (["Will", "heron"], "Will will see WILL, a Heron and a heron.", ["Will", "WILL", "Heron", "heron"]),
        (["王伟", "Ann"], "请联系王伟或Ann吧", ["王伟", "Ann"]),
        (["+44 20"], "tel+44 20, _+44 20_", ["+44 20", "+44 20"]),
    ],
)
def test_value_matcher_matches_whole_words(values, text, expected):
    assert [text[start:end] for start, end, _ in ValueMatcher(values).find_matches(text)] == expected


def test_value_matcher_agrees_with_word_lookup():
    rng = random.Random(0)
    words = ["".join(rng.choices("ab", k=rng.randint(3, 12))) for _ in range(3000)]
    values = set(words[:500])
    text = " ".join(words)
    matches = ValueMatcher(values).find_matches(text)
    assert [text[start:end] for start, end, _ in matches] == [word for word in words if word in values]


def test_short_values_are_skipped_with_warning(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("Al\n123\nAnn\n")
    assert find_values("Al 123 Ann", "a.txt") == ["Ann"]
    assert caplog.messages[-1].endswith("are not sought: 2")


@pytest.mark.parametrize(
    ("argument", "content", "message"),
    [
        ("a.csv", "Zebra,7\nZebra,8\n", "name it as a.csv:COLUMN"),
        ("a.csv", "Title\nname;id\nZebra;8\n", "name it as a.csv:COLUMN"),
        ("a.jsonl", '{"name": "Zebra", "id": 1}', "name it as a.jsonl:COLUMN"),
        ("a.csv:mail", "name,id\nZebra,1\n", "column mail"),
        ("a.jsonl:mail", '{"name": "Zebra"}', "column mail"),
        ("a.jsonl:name", '{"name": "Zebra"}\nZebra', "line 2"),
        ("a.txt:name", "Zebra", "text file with no columns"),
        ("a.txt", "\n12\n", "has no value"),
        ("a.csv:card", "card,name\n4.53915E+15,Zebra\n", "rounded to a float"),
        ("Zebra", None, "does not exist"),
    ],
)
def test_value_file_error_omits_values(argument, content, message, tmp_path):
    if content is not None:
        (tmp_path / argument.partition(":")[0]).write_text(content)
    with pytest.raises(InputError, match=message) as error:
        find_values(TEXT, argument)
    assert "Zebra" not in str(error.value)


def test_value_fingerprint_depends_only_on_value_set(tmp_path):
    fingerprints = []
    for content in ("Ann Lee\nBob Roy", "Bob Roy\nAnn Lee\nAnn Lee", "Ann Lee"):
        (tmp_path / "a.txt").write_text(content)
        fingerprints.append(SecretDetector(values=["a.txt"]).get_fingerprints()["value"])
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_value_replaces_builtin_match_with_same_span(tmp_path):
    (tmp_path / "a.txt").write_text("Ann@x.org")
    assert SecretDetector(values=["a.txt"]).find_matches("ann@x.org bob@x.org") == [(0, 9, "value"), (10, 19, "email")]
