"""Each file format returns the records that were written to it."""

import csv
import gzip
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmextract.data.readers import json_files, read_records
from lmextract.engine import InputError

RECORDS = [{"id": "1", "text": '"An open quote'}, {"id": "2", "text": "Two\nlines, é ]"}, {"id": "3", "text": "x"}]
FILE_NAMES = [
    *("array.json", "array.json.gz", "array.jsonl", "lines.json", "a.jsonlines", "a.NDJSON"),
    *("two-members.JSONL.GZ", "a.jsonl.zst", "stream.arrow", "file.arrow", "a.parquet", "a.tsv", "a.csv"),
]


def load_records(path):
    return [record for _, record in read_records(path, ["text"], None)]


def write_records(path, records):
    """Write `records` in the format that the name of `path` stands for, and return `path`."""
    json_lines = "".join(json.dumps(record) + "\n" for record in records).encode()
    table = pa.Table.from_pylist(records)
    match path.name.lower():
        case "array.json" | "array.jsonl":
            path.write_text("\ufeff" + json.dumps(records, indent=1), newline="\r\n")
        case "array.json.gz":
            path.write_bytes(gzip.compress(json.dumps(records).encode()))
        case "two-members.jsonl.gz":
            path.write_bytes(gzip.compress(json_lines[:9]) + gzip.compress(json_lines[9:]))
        case "a.jsonl.zst":
            path.write_bytes(pa.compress(json_lines, "zstd", asbytes=True))
        case "stream.arrow" | "file.arrow":
            open_writer = pa.ipc.new_stream if path.stem == "stream" else pa.ipc.new_file
            with open_writer(path, table.schema) as writer:
                writer.write_table(table, 100)
        case "a.parquet":
            pq.write_table(table, path)
        case "a.tsv" | "a.csv":
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, list(records[0]), delimiter="\t" if path.suffix == ".tsv" else ",")
                writer.writeheader()
                writer.writerows(records)
        case _:
            path.write_bytes(json_lines)
    return path


@pytest.mark.parametrize("name", FILE_NAMES)
def test_read_records_returns_written_records(tmp_path, name):
    assert load_records(write_records(tmp_path / name, RECORDS)) == RECORDS


@pytest.mark.parametrize("name", FILE_NAMES)
def test_read_records_streams_in_bounded_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(json_files, "BLOCK_CHARACTERS", 10_000)
    load_records(write_records(tmp_path / name, RECORDS))  # Import the libraries before memory is traced.
    path = write_records(tmp_path / name, [{"id": str(index), "text": "word " * 200} for index in range(3000)])
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_records(path, ["text"])) == 3000
        assert tracemalloc.get_traced_memory()[1] < 1.5 * 10**6
    finally:
        tracemalloc.stop()


@given(
    st.lists(st.dictionaries(st.just("text"), st.text() | st.floats(allow_nan=False) | st.integers())),
    st.integers(1, 30),
)
def test_json_array_is_independent_of_block_size(tmp_path_factory, records, block_size):
    path = tmp_path_factory.getbasetemp() / "blocks.json"
    path.write_text(json.dumps(records, indent=block_size % 3 or None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "BLOCK_CHARACTERS", block_size)
        assert load_records(path) == records


def test_repeated_field_names_lose_no_value(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "text_2": "b", "Text": "c", "TEXT": "d"}')
    assert load_records(tmp_path / "a.jsonl") == [{"text": "a", "text_2": "b", "text_3": "c", "text_4": "d"}]


@pytest.mark.parametrize(
    "texts",
    [['"An open quote', "The second record", 'A closing quote"'], ['"Quoted" and more', "b"], ['"Never closed', "b"]],
)
def test_unquoted_tsv_keeps_quotes_as_text(tmp_path, texts):
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts)))
    assert [record["text"] for record in load_records(tmp_path / "a.tsv")] == texts


def test_quoted_tsv_keeps_tab_indented_code(tmp_path):
    records = [{"id": "1", "text": "def f():\n\treturn 1"}]
    assert load_records(write_records(tmp_path / "a.tsv", records)) == records


def test_parquet_adds_no_null_keys(tmp_path):
    records = [{"text": [{"arguments": {"city": "Oslo"}}]}, {"text": [{"arguments": {"amount": 5}}]}]
    assert load_records(write_records(tmp_path / "a.parquet", records)) == records


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *(
            (name, "text\ncafé".encode(encoding), "save it with that encoding")
            for name in ("a.csv", "a.json", "a.jsonl")
            for encoding in ("cp1252", "utf-16", "utf-16-le")
        ),
        ("a.csv", b'id,text\n1,a\n2,"private" b\n', "line 3 starts a broken row"),
        ("a.csv", b'id,text\n1,"private\n2,b\n', "line 2 starts a broken row"),
        ("a.json", b'[\n{"text": "a"},\n{"text": private}]', "line 3 is not JSON"),
        ("a.json", b'[\n{"text": "a"}', "line 2 is not JSON"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-12], "cannot read"),
        ("a.arrow", b"private words", "as Arrow"),
    ],
)
def test_read_records_rejects_broken_file_without_quoting_it(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        load_records(tmp_path / name)
    assert "private" not in str(error.value)
