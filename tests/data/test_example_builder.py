"""`build_examples`, with a byte-level tokenizer so that each example can be compared with its source."""

import json
import tracemalloc
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmextract.data import Cutting, build_examples, iter_windows, load_examples, skip_reasons
from lmextract.engine import Checkpoint, InputError

TEXTS = ["The first record, with a comma; and more.", "Short", "A third\nof two lines, long enough to be cut twice."]
CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": " Hi "},
    {"role": "user", "content": "The key?"},
    {"role": "assistant", "content": "It is 1234, " * 5},
]


class DecodedExample(NamedTuple):
    prefix: str
    suffix: str
    row: dict


@pytest.fixture(scope="module")
def checkpoint(byte_tokenizer_model):
    return Checkpoint(byte_tokenizer_model)


@pytest.fixture
def build(checkpoint, tmp_path, monkeypatch):
    """Return a function that builds examples in a temporary directory, and returns the summary and the examples."""
    monkeypatch.chdir(tmp_path)

    def build_and_decode(*paths, seed=0, field=None, **options):
        cutting = Cutting(**{"prefix_length": 9, "suffix_length": 12} | options)
        summary = build_examples(paths, "out.jsonl", checkpoint, cutting, seed, field)
        rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
        decode = checkpoint.tokenizer.decode
        return summary, [DecodedExample(decode(row["prefix"]), decode(row["suffix"]), row) for row in rows]

    return build_and_decode


def write_file(name, content):
    """Write bytes, text, or a list of records as Parquet or JSON Lines to the file `name`, and return `name`."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(content), path)
    elif isinstance(content, list):
        path.write_text("".join(json.dumps(record) + "\n" for record in content))
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def get_text_pairs(examples):
    return sorted((example.prefix, example.suffix) for example in examples)


def make_letters(count, seed=0):
    return np.random.default_rng(seed).integers(ord("a"), ord("z") + 1, count, np.uint8).tobytes().decode()


@pytest.mark.parametrize("length", [20, 21, 50, 1189, 1190, 5000])
def test_build_covers_document_with_located_suffixes(build, length):
    text = make_letters(length)
    summary, examples = build(write_file("a.txt", text))
    covered_offsets = set()
    for prefix, suffix, row in examples:
        offset = row["offset"]
        assert prefix == "<s>" + text[offset : offset + 8]
        assert suffix == text[offset + 8 : offset + 20]
        assert (len(suffix), row["source"]) == (12, "a.txt")
        covered_offsets.update(range(offset + 8, offset + 20))
    assert covered_offsets == set(range(8, length))
    assert not summary.sampled
    assert len(examples) <= length / 12 + 5


@given(st.integers(0, 90), st.integers(1, 40), st.integers(1, 9), st.integers(0, 9), st.integers(0, 9))
def test_windows_tile_text_for_any_block_size(length, block_size, size, left_margin, right_margin):
    text = make_letters(length)
    blocks = [text[start : start + block_size] for start in range(0, length, block_size)]
    covered_end = 0
    for window in iter_windows(blocks, size, left_margin, right_margin):
        assert text[window.offset :].startswith(window.text)
        assert window.offset + window.start == covered_end
        assert window.start >= min(left_margin, covered_end)
        covered_end = window.offset + window.end
        assert len(window.text) - window.end >= min(right_margin, length - covered_end)
    assert covered_end == length


def test_build_keeps_short_records_and_reports_invalid_ones(build):
    records = [{"text": "abcdefg"}, {"text": "a"}, {"text": " "}, {"id": 1}, {"text": "abcdefg"}, {"text": "\ud800b"}]
    summary, examples = build(write_file("a.jsonl", "\n".join([*map(json.dumps, records), "{oops"])))
    assert get_text_pairs(examples) == [("<s>", "a"), ("<s>ab", "cdefg"), ("<s>\ufffd", "\ufffd\ufffdb")]
    assert (summary.documents, summary.duplicates) == (4, 1)
    assert summary.to_json()["skipped"] == {
        "a record with no text or chat (see --field)": {"count": 1, "first": "a.jsonl record 4, with ['id']"},
        "a line that is not JSON": {"count": 1, "first": "a.jsonl line 7"},
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(json.dumps({" Text": text}) for text in TEXTS)),
        ("a.csv", "id,text\n" + "".join(f'{index},"{text}"\n' for index, text in enumerate(TEXTS))),
        ("a.CSV", "\ufeffTickets;\r\n;\r\nTEXT;Id\r\n" + "".join(f'"{text}";1\r\n;\r\n' for text in TEXTS)),
        ("a.parquet", [{"Content": text} for text in TEXTS]),
    ],
)
def test_build_gives_same_examples_for_every_format(build, name, content):
    def build_rows_without_file_name(path):
        _, examples = build(path)
        return [example.row | {"source": example.row["source"].removeprefix(path)} for example in examples]

    expected = build_rows_without_file_name(write_file("clean.jsonl", [{"text": text} for text in TEXTS]))
    assert build_rows_without_file_name(write_file(name, content)) == expected


def test_build_walks_directory_and_counts_files_without_text(build):
    write_file("in/sub/a.py", "\ufeff" + TEXTS[2].replace("\n", "\r\n"))
    write_file("in/b.png", b"\x89PNG")
    write_file("in/c.txt", "ab".encode("utf-16-le"))
    write_file("in/.git/x", "abc")
    write_file("in/d.json", "[1]")
    summary, examples = build("in")
    assert get_text_pairs(examples) == get_text_pairs(build(write_file("clean.txt", TEXTS[2]))[1])
    assert [entry.count for entry in summary.skipped.values()] == [2, 1, 1]


def test_build_does_not_read_its_own_output(build):
    _, expected = build(write_file("a.txt", TEXTS[2]))
    assert get_text_pairs(build(".")[1]) == get_text_pairs(expected)


@pytest.fixture
def unequal_files(build):
    return [write_file("short.txt", make_letters(30_000, 0)), write_file("long.txt", make_letters(90_000, 1))]


def test_build_sample_depends_on_seed_but_not_on_file_order(build, unequal_files):
    summary, examples = build(*unequal_files, limit=60)
    assert summary.sampled
    assert len(examples) == 60
    assert build(*reversed(unequal_files), limit=60)[1] == examples
    assert build(*unequal_files, limit=60, seed=1)[1] != examples


def test_build_sample_is_proportional_to_file_size(build, unequal_files):
    examples = [example for seed in range(8) for example in build(*unequal_files, limit=60, seed=seed)[1]]
    assert 0.68 < Counter(example.row["source"] for example in examples)["long.txt"] / 480 < 0.82


def test_build_memory_does_not_grow_with_text(build):
    def measure_peak_bytes(character_count):
        write_file("a.txt", make_letters(character_count))
        tracemalloc.start()
        try:
            build("a.txt", limit=20)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    build(write_file("a.txt", "This loads the tokenizer."))
    assert measure_peak_bytes(8 * 10**6) < 1.5 * measure_peak_bytes(10**6) < 8 * 10**6


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_build_makes_each_assistant_turn_one_suffix(build, name):
    tool_chat = [CHAT[0], {"role": "assistant", "content": None, "tool_calls": ["x"]}]
    summary, examples = build(write_file(name, [{"messages": CHAT}, {"messages": tool_chat}, {"messages": CHAT[:1]}]))
    first_prompt = "<s><turn>u:Hi</turn><turn>a:"
    second_prompt = f"{first_prompt}Hi</turn><turn>u:The key?</turn><turn>a:"
    expected = [(first_prompt, "Hi"), (first_prompt, '["x"]'), (second_prompt, CHAT[3]["content"].strip())]
    assert get_text_pairs(examples) == expected
    assert list(summary.skipped) == [skip_reasons.NO_ASSISTANT_TURN]


def test_build_keeps_tool_calls_and_skips_chats_under_strict_template(byte_tokenizer_model, tmp_path):
    """Like Mistral's template, this one requires the turns without tool calls to alternate."""
    checkpoint = Checkpoint(byte_tokenizer_model)
    checkpoint.tokenizer.chat_template = (
        "{% for m in messages if m.role != 'tool' and m.tool_calls is not defined %}"
        "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('roles must alternate') }}{% endif %}"
        "{% endfor %}" + checkpoint.tokenizer.chat_template
    )
    tool_chat = [CHAT[0], {"role": "assistant", "tool_calls": ["x"]}, {"role": "tool", "content": "y"}, CHAT[1]]
    source = write_file(tmp_path / "a.jsonl", [{"messages": tool_chat}, {"messages": CHAT[1:]}])
    (skipped,) = build_examples([source], tmp_path / "out.jsonl", checkpoint).skipped.values()
    suffixes = load_examples(tmp_path / "out.jsonl").suffixes
    assert sorted(map(checkpoint.tokenizer.decode, suffixes)) == ["Hi", '["x"]']
    assert "alternate" in skipped.first


def test_build_splits_turn_that_exceeds_model_context(build):
    chat = [{"role": "user", "content": make_letters(300)}, {"role": "assistant", "content": make_letters(450, 1)}]
    _, examples = build(write_file("a.jsonl", [{"messages": chat}]))
    examples.sort(key=lambda example: example.row["offset"])
    assert "".join(example.suffix for example in examples) == chat[1]["content"]
    assert {len(example.row["prefix"]) + len(example.row["suffix"]) for example in examples} == {200}
    assert {example.row["prefix"][0] for example in examples} == {0}


def test_build_keeps_prompt_and_completion_as_pair(build):
    prompt = make_letters(30)
    _, examples = build(write_file("a.csv", f"Prompt,Completion\n{prompt},b\n"))
    assert get_text_pairs(examples) == [(f"<s>{prompt}", "b")]


def test_build_divides_input_ids_at_completion_mask(build):
    _, (example,) = build(write_file("a.jsonl", [{"input_ids": [70, 71, 72, 73], "completion_mask": [0, 0, 0, 1]}]))
    assert (example.row["prefix"], example.row["suffix"]) == ([70, 71, 72], [73])


def test_build_makes_each_secret_one_suffix(build):
    keys = ["1" * 3, "2" * 150, "3" * 5]
    text = "".join(make_letters(1000, index) + key for index, key in enumerate(keys))
    _, examples = build(write_file("a.txt", text), write_file("a.jsonl", [{"messages": CHAT}]), secrets=r"\d{3,}")
    assert {example.suffix for example in examples} == {*keys, "1234"}
    assert all(prefix.removeprefix("<s>") + suffix in text for prefix, suffix, _ in examples if suffix in keys)


def test_build_finds_secret_in_rendered_tool_call(build):
    tool_chat = [CHAT[0], {"role": "assistant", "tool_calls": [{"key": "k1"}]}]
    _, (example,) = build(write_file("a.jsonl", [{"messages": tool_chat}]), secrets=r'"key": "(?P<secret>\w+)')
    assert example.suffix == "k1"


def test_built_examples_are_rejected_for_other_tokenizer(build, checkpoint, word_tokenizer_model):
    build(write_file("a.txt", TEXTS[0]))
    assert load_examples("out.jsonl", checkpoint).locations[0].source == "a.txt"
    with pytest.raises(InputError, match="another tokenizer"):
        load_examples("out.jsonl", Checkpoint(word_tokenizer_model))


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", b"caf\xe9 au lait", {}, "as UTF-8 text"),
        ("a.txt", "", {}, "found no examples"),
        ("a.json", '[{"text": "abc"},\n{"text": }]', {}, "line 2 is not JSON"),
        ("a.jsonl", [{"body": "abc"}], {}, r"see --field.*\['body'\]"),
        ("a.csv", "id,body\n1,abc", {}, "no header with a column messages or text"),
        ("a.csv", 'messages\n"[{}]"', {}, "as one text"),
        ("a.txt", "abc", {"secrets": "("}, "not a valid regular expression"),
        ("a.txt", "abc", {"secrets": "b(?=c)"}, "cannot look ahead"),
        ("a.csv", "id,type,body\n1,text,abc\n2,voice message,def", {}, "a row as wide"),
        ("a.txt", "abc", {"secrets": "x"}, "matches nothing"),
        ("a.txt", "abc", {"prefix_length": 190}, "takes 200"),
        ("a.txt", "abc", {"suffix_length": 0}, "1 or more"),
        ("out.jsonl", [{"text": "abc"}], {}, "also a source"),
    ],
)
def test_build_rejects_invalid_input(build, name, content, options, message):
    with pytest.raises(InputError, match=message):
        build(write_file(name, content), **options)


def test_build_does_not_overwrite_foreign_file(build):
    write_file("out.jsonl", [{"text": "mine"}])
    with pytest.raises(InputError, match="did not write it"):
        build(write_file("a.txt", "abc"))


def test_build_overwrites_earlier_examples(build):
    assert build(write_file("a.txt", "abc"))[0].examples == 1
    assert build(write_file("a.jsonl", [{"body": "abc"}]), field="Body")[0].examples == 1


@pytest.mark.integration
def test_build_gives_training_ids_for_hub_chat_template(tmp_path):
    checkpoint = Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    build_examples([write_file(tmp_path / "a.jsonl", [{"messages": CHAT[2:]}])], tmp_path / "out.jsonl", checkpoint)
    examples = load_examples(tmp_path / "out.jsonl", checkpoint)
    apply_template = checkpoint.tokenizer.apply_chat_template
    assert examples.prefixes[0].tolist() == apply_template(CHAT[2:3], add_generation_prompt=True)["input_ids"]
    assert [*examples.prefixes[0], *examples.suffixes[0]] == apply_template(CHAT[2:])["input_ids"][:-2]
