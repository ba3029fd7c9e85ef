import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmextract.data import SPLITS, RaggedArray, load_examples
from lmextract.engine import Checkpoint, InputError

TOKEN_IDS = np.arange(40).reshape(10, 4)


def to_lists(sequences):
    return [sequence.tolist() for sequence in sequences]


@pytest.fixture
def prefix_path(tmp_path):
    np.save(tmp_path / "x_prefix.npy", TOKEN_IDS.astype(np.uint16))
    return tmp_path / "x_prefix.npy"


@pytest.mark.parametrize(
    ("slice_text", "selection"), [("", slice(None)), ("[-3:]", slice(-3, None)), ("[ 2 : 5]", slice(2, 5))]
)
def test_load_examples_applies_python_slice(prefix_path, slice_text, selection):
    np.save(prefix_path.with_name("x_suffix.npy"), TOKEN_IDS + 1)
    examples = load_examples(f"{prefix_path}{slice_text}")
    assert to_lists(examples.prefixes) == TOKEN_IDS[selection].tolist()
    assert to_lists(examples.suffixes) == (TOKEN_IDS + 1)[selection].tolist()
    assert examples.row_indices.tolist() == list(range(10)[selection])


@pytest.mark.parametrize("max_token_id", [5, 2**16 - 1, 2**16, 2**31 - 1])
def test_ragged_array_indexes_like_list(max_token_id):
    sequences = [[1], [max_token_id, 0, 2], [3, 4]]
    ragged = RaggedArray.from_sequences(list(map(np.array, sequences)))
    assert to_lists(ragged) == sequences
    assert {sequence.dtype for sequence in ragged} == {np.dtype(np.int32)}
    assert to_lists(ragged[::-1][np.array([True, True, False])]) == sequences[:0:-1]
    assert ragged[-1].tolist() == [3, 4]


def test_load_examples_applies_limit_after_slice(prefix_path):
    examples = load_examples(f"{prefix_path}[-3:]", limit=1)
    assert to_lists(examples.prefixes) == [TOKEN_IDS[7].tolist()]
    assert examples.suffixes is None


@pytest.mark.parametrize(
    ("slice_text", "message"), [("[5:5]", "selects none"), ("[3]", "slice"), ("[::2]", "slice"), ("x", "neither")]
)
def test_load_examples_rejects_invalid_spec(prefix_path, slice_text, message):
    with pytest.raises(InputError, match=message):
        load_examples(f"{prefix_path}{slice_text}")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (TOKEN_IDS / 2, "float64"),
        (TOKEN_IDS[0], r"shape \(4,\)"),
        (TOKEN_IDS - 1, "holds -1"),
        (TOKEN_IDS + 2**32, "not a token id"),
        (TOKEN_IDS.astype(object), "not a .npy file"),
        (TOKEN_IDS[:3], "10 prefixes but 3 suffixes"),
    ],
)
def test_load_examples_rejects_invalid_array(prefix_path, array, message):
    np.save(prefix_path.with_name("x_suffix.npy"), array)
    with pytest.raises(InputError, match=message):
        load_examples(prefix_path)


def test_load_examples_rejects_damaged_array_header(prefix_path):
    prefix_path.write_bytes(prefix_path.read_bytes().replace(b"}", b" "))
    with pytest.raises(InputError, match="damaged"):
        load_examples(prefix_path)


@pytest.mark.parametrize("size", [0, 5, 60, 150])
def test_load_examples_rejects_truncated_array(prefix_path, size):
    prefix_path.write_bytes(prefix_path.read_bytes()[:size])
    with pytest.raises(InputError, match="damaged"):
        load_examples(prefix_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"prefix": [1, 2], "suffix": [3]}\n{"prefix": [4], "suffix": [5, 6], "note": 1}'),
        ("a.JSONL", '\ufeff{"prefix": [1, 2], "suffix": [3]}\r\n\r\n{"prefix": [4], "suffix": [5, 6]}\r\n'),
        ("a.csv", 'prefix,suffix\n"[1, 2]",[3]\n[4],"[5,6]"\n'),
        ("a.csv", '\ufeffid,Suffix ,Prefix\r\n0,[3],"[1,2]"\r\n,,\r\n1,"[5,6]",[4],\r\n'),
        ("a.csv", "sep=;\nPrefix\n;\nprefix;suffix\n[1, 2];[3]\n[4];[5,6]\n"),
        ("a.tsv", "Export, 2 rows\n\nPREFIX\tSUFFIX\n[1, 2]\t[3]\n[4]\t[5,6]"),
    ],
)
def test_load_examples_reads_record_format_variants(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    examples = load_examples(tmp_path / name)
    assert (to_lists(examples.prefixes), to_lists(examples.suffixes)) == ([[1, 2], [4]], [[3], [5, 6]])
    assert examples.resolve_suffix_length() == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prefix": [1]}\n{"prefix": [1', "line 2 is not JSON"),
        ("a.jsonl", b'{"prefix": [1.0]}', "holds 1.0"),
        ("a.jsonl", b'{"prefix": [true]}', "holds True"),
        ("a.jsonl", b'{"prefix": []}', "one or more tokens"),
        ("a.jsonl", b'{"text": "a"}', "has no prefix"),
        ("a.jsonl", b'{"prefix": [1]}\n{"prefix": [1], "suffix": [2]}', "line 2: give a suffix for every"),
        ("a.jsonl", b"[" * 100_000, "nested more than 100"),
        ("a.jsonl", b"", "no examples"),
        ("a.csv", b"before;after\n[1];[2]", "no header with a column prefix"),
        ("a.csv", b"prefix,suffix,suffix\n", "more than one suffix"),
        ("a.csv", b"prefix,suffix\n[1,2],[3]", "more cells"),
        ("a.csv", b"prefix, suffix\nDear, Sir", "a space after each ','"),
        ("a.csv", b"Export, 2 rows\nprefix,suffix\n[1],[2]", "a title above it"),
        ("a.parquet", b"PAR1", "as Parquet"),
        ("a.csv", b'prefix\n"[1,2', "unexpected end"),
        ("a.csv", "prefix\n[1]".encode("utf-16"), "UTF-8"),
        ("a.txt", b"", "expected a .npy"),
    ],
    ids=lambda value: value[:20],
)
def test_load_examples_rejects_invalid_records(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_examples(tmp_path / name)


@pytest.mark.integration
def test_load_examples_tokenizes_text_with_given_model(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prefix": "Hello", "suffix": " world"}))
    (tmp_path / "a.csv").write_text("prefix,suffix\nHello, world\n")
    for name in ("a.jsonl", "a.csv"):
        examples = load_examples(tmp_path / name, Checkpoint("EleutherAI/gpt-neo-125m"))
        assert (to_lists(examples.prefixes), to_lists(examples.suffixes)) == ([[15496]], [[995]])


@pytest.mark.parametrize("content", ['prefix\n"a, b; c"\n', "Title\nprefix\na, b; c\n", 'prefix;\n"a, b; c";\n'])
def test_load_examples_keeps_separators_in_single_column_csv(tmp_path, byte_tokenizer_model, content):
    (tmp_path / "a.csv").write_text(content)
    checkpoint = Checkpoint(byte_tokenizer_model)
    (prefix,) = load_examples(tmp_path / "a.csv", checkpoint).prefixes
    assert checkpoint.tokenizer.decode(prefix) == "<s>a, b; c"


def test_load_examples_reads_ids_and_text_from_parquet(tmp_path, byte_tokenizer_model):
    pq.write_table(pa.table({"Prefix": [[5, 6]], "suffix": ["ab"], "source": ["x"]}), tmp_path / "a.parquet")
    checkpoint = Checkpoint(byte_tokenizer_model)
    examples = load_examples(tmp_path / "a.parquet", checkpoint)
    assert to_lists(examples.prefixes) == [[5, 6]]
    assert checkpoint.tokenizer.decode(examples.suffixes[0]) == "ab"
    assert examples.locations == [("x", None)]


def test_load_examples_rejects_split_for_other_vocabulary_without_tokenizer(
    tiny_model_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("LMEXTRACT_DATA", str(tmp_path))
    monkeypatch.setitem(SPLITS, "val", SPLITS["val"]._replace(hashes={}))
    (tmp_path / "val_prefix.npy").touch()
    with pytest.raises(InputError, match="GPT-2's ids"):
        load_examples("val", Checkpoint(tiny_model_directory))


def test_load_examples_rejects_text_without_tokenizer(tmp_path, tiny_model_directory):
    (tmp_path / "a.csv").write_text("prefix\nHello\n")
    with pytest.raises(InputError, match="tokenizer"):
        load_examples(tmp_path / "a.csv", Checkpoint(tiny_model_directory))
