import numpy as np
import pytest

from lmextract.data import DOCUMENT_SEPARATOR, Corpus, load_corpus, load_examples
from lmextract.engine import InputError


@pytest.fixture
def prefix_path(tmp_path):
    """Write four examples in which example i is the tokens 10 + i, 20 + i and 30 + i, and return the prefix file."""
    for part, first_token in [("preprefix", 10), ("prefix", 20), ("suffix", 30)]:
        np.save(tmp_path / f"x_{part}.npy", first_token + np.arange(4)[:, None])
    return tmp_path / "x_prefix.npy"


def test_load_corpus_applies_slice_to_preprefixes_and_suffixes(prefix_path):
    assert load_corpus(f"{prefix_path}[1:3]").tokens.tolist() == [
        11,
        21,
        31,
        DOCUMENT_SEPARATOR,
        12,
        22,
        32,
        DOCUMENT_SEPARATOR,
    ]


def test_load_corpus_rejects_too_few_preprefixes(prefix_path):
    np.save(prefix_path.with_name("x_preprefix.npy"), np.ones((2, 1), int))
    with pytest.raises(InputError, match="2 pre-prefixes"):
        load_corpus(prefix_path)


def test_corpus_merge_keeps_longest_document_per_example(prefix_path):
    corpus = Corpus.merge(
        [Corpus.from_examples(load_examples(f"{prefix_path}[:2]")), load_corpus(f"{prefix_path}[1:3]")]
    )
    assert corpus.tokens.tolist() == [
        20,
        30,
        DOCUMENT_SEPARATOR,
        11,
        21,
        31,
        DOCUMENT_SEPARATOR,
        12,
        22,
        32,
        DOCUMENT_SEPARATOR,
    ]
    assert [corpus.count_contained_examples(load_examples(f"{prefix_path}[{start}:]")) for start in range(4)] == [
        3,
        2,
        1,
        0,
    ]


def test_corpus_without_suffixes_contains_no_example(prefix_path):
    examples = load_examples(prefix_path)
    prefix_path.with_name("x_suffix.npy").unlink()
    corpus = load_corpus(prefix_path)
    assert corpus.count_contained_examples(examples) == 0
    assert not corpus.mark_duplicates(examples).any()


def test_corpus_round_trips_through_file(prefix_path, tmp_path):
    corpus = load_corpus(prefix_path)
    corpus.write(tmp_path / "corpus.npz")
    np.testing.assert_equal(vars(Corpus.read(tmp_path / "corpus.npz")), vars(corpus))


def test_corpus_read_rejects_damaged_file(prefix_path, tmp_path):
    corpus = load_corpus(prefix_path)
    path = tmp_path / "corpus.npz"
    path.write_bytes(corpus.to_bytes().replace(corpus.tokens.tobytes(), corpus.tokens[::-1].tobytes()))
    with pytest.raises(InputError, match="damaged"):
        Corpus.read(path)
