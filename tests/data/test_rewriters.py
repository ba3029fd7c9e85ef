"""The rewriters change the edited values of a file and nothing else."""

import bz2
import gzip
import json
import re
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmextract.base import InputError
from lmextract.data import Sources
from lmextract.data.rewriters import FieldType, TextEdit, rewrite_file, text_files
from lmextract.data.rewriters.fields import flatten_fields
from lmextract.data.rewriters.json_text import parse_json, render_field

REPLACEMENTS = {"Oslo": "Graz", "4711": "5822", "1980": "1975"}


def replace_words(text):
    return re.sub("|".join(REPLACEMENTS), lambda match: REPLACEMENTS[match[0]], text)


def edit_fields(fields, window=None):
    for field in fields:
        if field.type is not FieldType.JSON_TEXT:
            field.edits += [
                TextEdit(*match.span(), REPLACEMENTS[match[0]])
                for match in re.finditer("|".join(REPLACEMENTS), field.text)
                if window is None or window.start <= match.start() < window.end
            ]


def edit_record(record):
    edit_fields(record.fields, record.window)
    return not any(field.text == "drop" for field in record.fields)


def rewrite(path):
    output_path = path.parent / "out" / path.name
    rewrite_file(path, output_path, edit_record, Sources(path))
    return output_path


TEXT_FILES = {
    "records.jsonl": '\ufeff{"text":"\\u00e9\\ud83d\\ude00\\/\\nOslo" , "n":-4711.0,"x":1E+2}\r\n\n{"Oslo": "é"}',
    "nested.jsonl": json.dumps({"text": json.dumps({"a": json.dumps(['é "Oslo"\n', 4711])})}) + "\n",
    "array.json": '[\r\n\t{"text": "Oslo"},\r\n\t{"text": "b", "text": "Oslo"}\r\n]\r\n',
    "objects.json": '{\n "text": "Oslo"\n}\n{\n "text": "b"\n}',
    "records.txt": '{"text": "a\\nOslo"}\n',
    "table.csv": '\ufeffBy;Oslo\r\n\r\nid;text;x\r\n1;"a ""b""\nOslo";\r\n;;\r\n4711;Oslo;"{""a"":""Oslo""}";Oslo',
    "unknown-columns.csv": "city,body\nOslo,a;b\nRome,Oslo\n",
    "unquoted.tsv": 'id\ttext\n1\t"Oslo\n2\tOslo\n3\tOslo"\n',
    "notes.md": "\ufeff# Oslo\r\nline\rOslo\n\nend",
    "empty.txt": "",
    "empty.csv": "",
}


@pytest.mark.parametrize("name", TEXT_FILES)
def test_rewrite_file_changes_only_the_edited_bytes(tmp_path, name):
    (tmp_path / name).write_bytes(TEXT_FILES[name].encode())
    assert rewrite(tmp_path / name).read_bytes() == replace_words(TEXT_FILES[name]).encode()


@pytest.mark.parametrize("extension", ["gz", "bz2", "zst"])
def test_rewrite_file_keeps_compression(tmp_path, extension):
    path = tmp_path / f"records.jsonl.{extension}"
    text = TEXT_FILES["records.jsonl"]
    with pa.output_stream(path) as stream:
        stream.write(text.encode())
    decompress = {"gz": gzip.decompress, "bz2": bz2.decompress}.get(extension)
    output_path = rewrite(path)
    data = decompress(output_path.read_bytes()) if decompress else pa.input_stream(output_path).read()
    assert data == replace_words(text).encode()


@pytest.mark.parametrize("texts", [("drop", "a"), ("a", "drop"), ("drop", "drop"), ("drop", "a", "drop", "b"), ()])
def test_rewrite_file_keeps_an_array_valid_when_records_are_dropped(tmp_path, texts):
    path = tmp_path / "array.json"
    path.write_text(json.dumps([{"text": text} for text in texts], indent=1))
    assert json.loads(rewrite(path).read_text()) == [{"text": text} for text in texts if text != "drop"]


@pytest.mark.parametrize("window_size", range(5, 12))
def test_rewrite_file_applies_edits_across_windows(tmp_path, monkeypatch, window_size):
    monkeypatch.setattr(text_files, "WINDOW_CHARACTERS", window_size)
    monkeypatch.setattr(text_files, "MARGIN_CHARACTERS", 4)
    text = "Oslo 4711\r\nOsloOslo x\r\n\r\n1980" * 5
    path = tmp_path / "notes.txt"
    path.write_bytes(text.encode())
    assert rewrite(path).read_bytes() == replace_words(text).encode()


JSON_VALUES = st.recursive(
    st.none() | st.floats(-1, 1).map(lambda x: round(x, 2)) | st.lists(st.text() | st.just("Oslo")).map("".join),
    lambda children: st.lists(children) | st.dictionaries(st.text(), children) | st.lists(children).map(json.dumps),
    max_leaves=8,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(JSON_VALUES, st.booleans())
def test_render_field_matches_an_edit_of_the_json_text(value, ensure_ascii):
    json_text = json.dumps({"text": value}, ensure_ascii=ensure_ascii)
    root = parse_json(json_text)
    edit_fields(flatten_fields([root]))
    assert render_field(root) == replace_words(json_text)


def build_table(city, number, year, extra_rows=()):
    schema = pa.schema(
        {
            "text": pa.large_string(),
            "messages": pa.list_(pa.struct({"content": pa.string(), "count": pa.int32()})),
            "category": pa.dictionary(pa.int8(), pa.string()),
            "attributes": pa.map_(pa.string(), pa.binary()),
            "amount": pa.decimal128(8, 2),
            "ratio": pa.float64(),
            "day": pa.date32(),
            "time": pa.timestamp("ms"),
        },
        metadata={"origin": city},
    )
    row = {
        "text": f"to {city}",
        "messages": [{"content": city, "count": -number}, None, {"content": "b", "count": None}],
        "category": city,
        "attributes": [(city, city.encode())],
        "amount": Decimal(f"{number}.00"),
        "ratio": float(number),
        "day": date(year, 3, 4),
        "time": datetime(year, 3, 4, 5, 6),
    }
    return pa.Table.from_pylist([row, {"text": "b", "ratio": 0.1}, *extra_rows] * 150, schema)


@pytest.mark.parametrize("container", ["parquet", "file", "stream"])
def test_rewrite_file_keeps_the_schema_and_the_container_of_a_table(tmp_path, container):
    table = build_table("Oslo", 4711, 1980, [{"text": "drop", "category": "dropped"}])
    path = tmp_path / ("table.parquet" if container == "parquet" else "table.arrow")
    if container == "parquet":
        pq.write_table(table, path, compression="none")
    else:
        with getattr(pa.ipc, f"new_{container}")(path, table.schema) as writer:
            writer.write_table(table)
    output_path = rewrite(path)
    is_parquet = container == "parquet"
    result = pq.read_table(output_path) if is_parquet else getattr(pa.ipc, f"open_{container}")(output_path).read_all()
    assert result.to_pylist() == build_table("Graz", 5822, 1975).to_pylist()
    assert result.schema.types == (pq.read_schema(path) if is_parquet else table.schema).types
    assert result.schema.metadata == {b"origin": b"Graz"}
    assert not re.search(b"Oslo|dropped", output_path.read_bytes())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "Oslo\n', "line 2 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n[1, 2]\n', "line 2 is not a JSON object"),
        ("a.json", b'[{"text": "a"},\n{"text": ', "line 2 is not JSON"),
        ("a.csv", b'text\n"Oslo"x\n', "broken row"),
        ("a.txt", "Oslo".encode("utf-16-le"), "UTF-8"),
        ("a.txt", b"caf\xe9", "UTF-8"),
        ("a.txt.gz", gzip.compress(b"Oslo" * 100)[:-12], "cannot read"),
        ("a.parquet", b"Oslo", "cannot read"),
    ],
    ids=range(8),
)
def test_rewrite_file_rejects_unreadable_input(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        rewrite(tmp_path / name)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(("columns", "message"), [({"image": [b"\xff"]}, "binary"), ({"Oslo": [1]}, "column name")])
def test_rewrite_file_rejects_a_table_that_cannot_be_edited(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "table.parquet")
    with pytest.raises(InputError, match=message):
        rewrite(tmp_path / "table.parquet")
