"""Conversion between text and token ids, and the token ranges of secrets in examples."""

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lmextract.data import Examples, SecretDetector, TextTokenizer, extract_secret_examples
from lmextract.engine import Checkpoint, InputError

LONG_CONTEXT = "so " * 30


@pytest.fixture(scope="module")
def byte_tokenizer(byte_tokenizer_model):
    return TextTokenizer(Checkpoint(byte_tokenizer_model))


@pytest.fixture(scope="module")
def metaspace_tokenizer(tmp_path_factory):
    """Return a tokenizer that, like SentencePiece, prepends a space to a text and drops it when decoding."""
    directory = tmp_path_factory.mktemp("metaspace")
    vocabulary = {token: index for index, token in enumerate(["▁", "a", "b", ":", "▁a", "▁b", "ab", "\n"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b"), ("▁", "a"), ("▁", "b")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(directory)
    transformers.LlamaConfig().save_pretrained(directory)
    return TextTokenizer(Checkpoint(directory))


@pytest.mark.parametrize(("prefix", "suffix"), [("a:", "b"), ("a: ", "b"), ("a:", " b a")])
def test_encode_pair_gives_ids_of_joined_text(metaspace_tokenizer, prefix, suffix):
    prefix_ids, suffix_ids = metaspace_tokenizer.encode_pair(prefix, suffix)
    assert prefix_ids + suffix_ids == metaspace_tokenizer.checkpoint.tokenizer.encode(prefix + suffix)
    assert prefix_ids == metaspace_tokenizer.encode_pair(prefix, None)[0]
    assert metaspace_tokenizer.decode(np.array(prefix_ids + suffix_ids)) == f" {prefix}{suffix}"


@pytest.mark.parametrize("prefix", ["b:a", [1]])
def test_encode_pair_adds_no_space_to_suffix_that_starts_inside_token(metaspace_tokenizer, prefix):
    _, suffix_ids = metaspace_tokenizer.encode_pair(prefix, "b a")
    assert metaspace_tokenizer.decode(np.array(suffix_ids)) == "b a"


def test_bos_ids_follow_tokenizer(byte_tokenizer, metaspace_tokenizer):
    assert byte_tokenizer.bos_ids == [0]
    assert metaspace_tokenizer.bos_ids == []


@pytest.mark.parametrize("prefix", ["a", "<s>a"])
def test_encode_pair_adds_bos_token_once(byte_tokenizer, prefix):
    assert byte_tokenizer.encode_pair(prefix, "b") == ([0, 67], [68])


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), min_size=1))
def test_decoded_tokens_join_into_text(byte_tokenizer, text):
    (tokens,) = byte_tokenizer.tokenize([text])
    token_texts = byte_tokenizer.decode_tokens(tokens.ids)
    assert len(token_texts) == len(tokens.ids)
    assert "".join(token_texts) == text


def find_secret_examples(tokenizer, pattern, *pairs):
    """Return the example id, the prefix text and the secret text of each match of `pattern` in `pairs`."""
    prefixes, suffixes = zip(*(map(np.array, tokenizer.encode_pair(*pair)) for pair in pairs), strict=True)
    secrets = extract_secret_examples(
        Examples.from_sequences("pairs", prefixes, suffixes), SecretDetector(pattern), tokenizer
    )
    prefix_texts = map(tokenizer.decode, secrets.examples.prefixes)
    secret_texts = map(tokenizer.decode, secrets.examples.suffixes)
    return list(zip(secrets.example_id, prefix_texts, secret_texts, strict=True))


def test_find_secrets_uses_all_text_before_first_occurrence(byte_tokenizer):
    actual = find_secret_examples(byte_tokenizer, r"é\d+é", ("日本 é1é and é", "22é, again é1é"), ("none", "here"))
    assert actual == [(0, "<s>日本 ", "é1é"), (0, "<s>日本 é1é and ", "é22é")]


def test_find_secrets_skips_empty_group(byte_tokenizer):
    actual = find_secret_examples(byte_tokenizer, r"pin (?P<secret>\d*)!", ("a pin !", " pin 12!"))
    assert actual == [(0, "<s>a pin ! pin ", "12")]


def test_find_secrets_rejects_pattern_with_only_empty_matches(byte_tokenizer):
    with pytest.raises(InputError, match="matches nothing"):
        find_secret_examples(byte_tokenizer, r"\d*", ("none", "here"))


def test_find_secrets_ends_match_at_special_token(byte_tokenizer):
    prefix = f"{LONG_CONTEXT}pin "
    pairs = [(prefix, "12"), (f"{prefix}12</turn><turn>u:", "and?")]
    actual = find_secret_examples(byte_tokenizer, r"pin (?P<secret>\S+)", *pairs)
    assert [secret for *_, secret in actual] == ["12", "12"]


def test_find_secrets_drops_match_truncated_by_example_boundary(byte_tokenizer):
    pairs = [(LONG_CONTEXT, "12"), (LONG_CONTEXT, "1234 x"), ("34", " x"), ("other " * 20, "123")]
    actual = find_secret_examples(byte_tokenizer, r"\d+", *pairs)
    assert [(example_id, secret) for example_id, _, secret in actual] == [(1, "1234"), (3, "123")]
