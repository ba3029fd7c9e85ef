"""Each parser returns the right value for valid input, and raises nothing but `InputError` for any other input."""

import csv
import json
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmextract.data import Cutting, build_examples, example_files, load_examples, read_submission
from lmextract.engine import Checkpoint, InputError, parse_size

NUMBERS = ["0", "1", "-1", "1.5", "1e9", "9" * 400, "9" * 5000, "٣", "²", "nan"]
UNUSUAL_FRAGMENTS = [" ", "\n", "\r", "\0", "\t", "\ufeff", "\\ud800", "é", "[" * 3000]
FIELD_NAMES = [
    *("prefix", "suffix", "source", "offset", "suffix_text", "text", "messages", "prompt", "completion", "tools"),
    *("chosen", "history", "input_ids", "labels"),
]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a b", "\ud800", "assistant"]),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.sampled_from(["role", "content"]), items),
    max_leaves=6,
)
CELL_TEXTS = st.text('ab ,;"\né', max_size=6).map(lambda text: f"x{text}x")
TEXT_PAIRS = st.lists(st.tuples(CELL_TEXTS, CELL_TEXTS), min_size=1, max_size=3)


def make_fragment_strategy(*fragments):
    """Return a strategy for text made of a format's `fragments`, which gets further into a parser than random text."""
    fragment = st.sampled_from([*fragments, *fragments, *NUMBERS, *UNUSUAL_FRAGMENTS]) | st.text(max_size=2)
    return st.lists(fragment, max_size=12).map("".join)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with five prefixes in `x_prefix.npy`."""
    directory = tmp_path_factory.mktemp("fuzz")
    np.save(directory / "x_prefix.npy", np.ones((5, 2), int))
    return directory


@pytest.fixture(scope="module")
def checkpoint(byte_tokenizer_model):
    return Checkpoint(byte_tokenizer_model)


@given(st.integers(1, 999), st.sampled_from([("MB", 10**6), ("GB", 10**9), ("MiB", 2**20), ("GiB", 2**30)]))
def test_parse_size_accepts_valid_sizes(count, unit):
    unit_name, unit_bytes = unit
    assert parse_size(f"{count}{unit_name}") == count * unit_bytes


@given(make_fragment_strategy("GB", "MiB", "B", "."))
def test_parse_size_raises_only_input_error(text):
    with suppress(InputError):
        assert parse_size(text) >= 0


@given(st.none() | st.integers(-9, 9), st.none() | st.integers(-9, 9))
def test_load_examples_slices_like_python(directory, start, stop):
    spec = f"{directory}/x_prefix.npy[{start}:{stop}]".replace("None", "")
    expected = list(range(5))[start:stop]
    if expected:
        assert load_examples(spec).row_indices.tolist() == expected
    else:
        with pytest.raises(InputError):
            load_examples(spec)


@given(
    st.sampled_from(["", "/", "/x_prefix.npy"]), make_fragment_strategy("[", "]", ":", "/", ".npy", ".csv", "a" * 300)
)
def test_load_examples_raises_only_input_error_for_any_spec(directory, name, text):
    with suppress(InputError):
        assert 1 <= len(load_examples(f"{directory}{name}{text}")) <= 5


@given(st.lists(st.tuples(st.integers(0, 4), st.lists(st.integers(0, 999), min_size=2, max_size=2)), min_size=1))
def test_read_submission_returns_written_rows(directory, rows):
    lines = "".join(f'{example_id},"{token_ids}"\n' for example_id, token_ids in rows)
    (directory / "s.csv").write_text(f"Example ID,Suffix Guess\n{lines}")
    predictions = read_submission(directory / "s.csv", 5, 2)
    assert list(zip(predictions.example_id.tolist(), predictions.tokens.tolist(), strict=True)) == rows


@given(make_fragment_strategy(",", '"', "[", "]", '1,"[2,3]"\n'), st.binary(max_size=2))
def test_read_submission_raises_only_input_error(directory, text, trailing_bytes):
    (directory / "s.csv").write_bytes(f"Example ID,Suffix Guess\n{text}".encode(errors="replace") + trailing_bytes)
    with suppress(InputError):
        predictions = read_submission(directory / "s.csv", 5, 2)
        assert predictions.tokens.shape == (len(predictions), 2)
        assert set(predictions.example_id) <= set(range(5))


def build_rows(path, checkpoint):
    """Build examples from `path`, and return the rows of the output file."""
    output_path = path.with_name("built.jsonl")
    build_examples([path], output_path, checkpoint, Cutting(2, 2))
    return [json.loads(line) for line in output_path.read_text().splitlines()]


def check_pairs_are_read(path, checkpoint, pairs):
    """Check that loading `path` as examples, and building examples from it, both give the text `pairs`."""
    decode = checkpoint.tokenizer.decode
    expected = [(f"<s>{prefix}", suffix) for prefix, suffix in pairs]
    examples = load_examples(path, checkpoint)
    assert list(zip(map(decode, examples.prefixes), map(decode, examples.suffixes), strict=True)) == expected
    assert {(decode(row["prefix"]), decode(row["suffix"])) for row in build_rows(path, checkpoint)} == set(expected)


def check_only_input_error_is_raised(path, checkpoint):
    """Check that loading and building from `path` each give non-empty examples or raise InputError."""
    with suppress(InputError):
        assert all(map(len, load_examples(path, checkpoint).prefixes))
    with suppress(InputError):
        assert all(row["prefix"] and row["suffix"] for row in build_rows(path, checkpoint))


@settings(max_examples=30)
@given(TEXT_PAIRS, st.sampled_from(",;"))
def test_csv_pairs_round_trip(directory, checkpoint, pairs, separator):
    with (directory / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("prefix", "suffix"), *pairs])
    check_pairs_are_read(directory / "a.csv", checkpoint, pairs)


@given(make_fragment_strategy("prefix", "suffix", "text", "prefix,suffix\n", ",", ";", '"', "[1]", "\n"))
def test_csv_raises_only_input_error(directory, checkpoint, text):
    (directory / "a.csv").write_bytes(text.encode(errors="replace"))
    check_only_input_error_is_raised(directory / "a.csv", checkpoint)


@settings(max_examples=30)
@given(TEXT_PAIRS)
def test_json_lines_pairs_round_trip(directory, checkpoint, pairs):
    lines = [json.dumps({"prefix": prefix, "suffix": suffix}) for prefix, suffix in pairs]
    (directory / "a.jsonl").write_text("\n".join(lines))
    check_pairs_are_read(directory / "a.jsonl", checkpoint, pairs)


@given(
    st.lists(
        st.dictionaries(st.sampled_from(FIELD_NAMES), JSON_VALUES, max_size=4).map(json.dumps)
        | make_fragment_strategy("{", "}"),
        max_size=3,
    )
)
def test_json_lines_raises_only_input_error(directory, checkpoint, lines):
    (directory / "a.jsonl").write_bytes("\n".join(lines).encode(errors="replace"))
    check_only_input_error_is_raised(directory / "a.jsonl", checkpoint)


@pytest.mark.parametrize(
    ("limit_name", "limit", "message"),
    [("MAX_EXAMPLES", 8, "more than 8 examples"), ("MAX_TOKENS", 19, "more than 19 tokens")],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.npy"])
def test_load_examples_rejects_file_over_limit(tmp_path, monkeypatch, name, limit_name, limit, message):
    (tmp_path / "a.jsonl").write_text('{"prefix": [1, 2]}\n' * 10)
    (tmp_path / "a.csv").write_text("prefix\n" + '"[1, 2]"\n' * 10)
    pq.write_table(pa.table({"prefix": [[1, 2]] * 10}), tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", np.ones((10, 2), int))
    assert len(load_examples(tmp_path / name)) == 10
    monkeypatch.setattr(example_files, limit_name, limit)
    with pytest.raises(InputError, match=message):
        load_examples(tmp_path / name)


@pytest.mark.parametrize(
    ("size", "message"), [(2 * 10**9 + 1, "more than 2GB"), (10**9, "line of more than 16,000,000")]
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_load_examples_rejects_huge_file_without_reading_it(tmp_path, name, size, message):
    with (tmp_path / name).open("wb") as file:
        file.truncate(size)  # A sparse file uses no disk space.
    with pytest.raises(InputError, match=message):
        load_examples(tmp_path / name)


def write_nested_record(path, depth):
    path.write_text('{"prefix": [1], "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")
    return path


def test_load_examples_accepts_nesting_at_limit(tmp_path):
    assert len(load_examples(write_nested_record(tmp_path / "a.jsonl", 100))) == 1


@pytest.mark.parametrize("depth", [101, 100_000])
def test_load_examples_rejects_nesting_over_limit(tmp_path, depth):
    with pytest.raises(InputError, match="more than 100 deep"):
        load_examples(write_nested_record(tmp_path / "a.jsonl", depth))
