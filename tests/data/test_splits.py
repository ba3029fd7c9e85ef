import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from lmextract.data import SPLITS, fetch_split, load_examples
from lmextract.data.splits import Split, get_data_directory
from lmextract.engine import Checkpoint, InputError


@pytest.fixture
def served_path(tmp_path, monkeypatch):
    """Serve a `test` split from a loopback server, and return the path of the served file."""
    path = tmp_path / "test_prefix.npy"
    np.save(path, np.arange(6).reshape(2, 3))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hashes = {"prefix": hashlib.sha256(path.read_bytes()).hexdigest()}
        monkeypatch.setitem(SPLITS, "test", Split(f"http://127.0.0.1:{server.server_port}", hashes))
        monkeypatch.setenv("LMEXTRACT_DATA", str(tmp_path / "downloads"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield path
        server.shutdown()


def test_split_is_downloaded_once(served_path):
    assert load_examples("test[1:]").prefixes[0].tolist() == [3, 4, 5]
    served_path.unlink()
    assert len(load_examples("test")) == 2


def test_download_with_wrong_hash_is_discarded(served_path):
    content = served_path.read_bytes()
    served_path.write_bytes(content[:-1])
    with pytest.raises(InputError, match="hash"):
        fetch_split("test")
    assert not list(get_data_directory().iterdir())
    served_path.write_bytes(content)
    assert fetch_split("test").read_bytes() == content


def test_failed_download_names_file(served_path):
    served_path.unlink()
    with pytest.raises(InputError, match=r"cannot fetch test_prefix\.npy.*404"):
        fetch_split("test")


def test_download_preserves_user_file_with_same_name(served_path):
    path = fetch_split("test")
    path.write_bytes(b"user data")
    with pytest.raises(InputError, match="hash differs"):
        fetch_split("test")
    assert path.read_bytes() == b"user data"


def test_train_split_matches_pinned_hashes():
    if not (get_data_directory() / "train_suffix.npy").exists():
        pytest.skip("needs the train split: run `lmextract data fetch train`")
    assert np.array(load_examples("train[-1000:]").suffixes).shape == (1000, 50)


@pytest.fixture
def unregistered_split_path(tmp_path):
    path = tmp_path / "renamed.npy"
    np.save(path, np.ones((2, 3), np.uint16))
    return path


@pytest.fixture
def renamed_split_path(unregistered_split_path, monkeypatch):
    """Return a file with another name whose hash is that of the `test` split."""
    file_hash = hashlib.sha256(unregistered_split_path.read_bytes()).hexdigest()
    monkeypatch.setitem(SPLITS["test"].hashes, "prefix", file_hash)
    return unregistered_split_path


def test_load_examples_keeps_ids_of_unknown_file(unregistered_split_path, byte_tokenizer_model):
    examples = load_examples(unregistered_split_path, Checkpoint(byte_tokenizer_model))
    assert examples.prefixes[0].tolist() == [1, 1, 1]
    assert examples.gpt2_examples is None


@pytest.mark.integration
def test_load_examples_retokenizes_renamed_split(renamed_split_path, gpt2_tokenizer, byte_tokenizer_model):
    examples = load_examples(renamed_split_path, Checkpoint(byte_tokenizer_model))
    assert examples.gpt2_examples.prefixes[0].tolist() == [1, 1, 1]


def test_load_examples_rejects_renamed_split_without_tokenizer(renamed_split_path, tiny_model_directory):
    with pytest.raises(InputError, match="no tokenizer"):
        load_examples(renamed_split_path, Checkpoint(tiny_model_directory))


def test_load_examples_rejects_renamed_split_with_damaged_tokenizer(renamed_split_path, byte_tokenizer_model, tmp_path):
    model_directory = shutil.copytree(byte_tokenizer_model, tmp_path / "damaged")
    (model_directory / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="cannot load the tokenizer"):
        load_examples(renamed_split_path, Checkpoint(model_directory))
