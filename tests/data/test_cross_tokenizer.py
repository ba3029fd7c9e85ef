"""Conversion between GPT-2 ids and other tokenizers. The oracle is the tokenization of the whole text."""

from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import transformers

import synthetic
from lmextract.data import CrossTokenizerConstraint, load_byte_vocabulary, load_gpt2_vocabulary
from lmextract.engine import Checkpoint, SequenceBatch, SequenceStatus

pytestmark = pytest.mark.integration

TEXT = (
    "def área(r):\n        return 3.14159 * r ** 2  # they'll say it's 円周率の計算です 🙂🙂\n\n\n"
    "We've   unbelievably antidisestablishmentarian ideas; ======== and\tтекст, “quoted”.\n    end of a long text here"
)
SUFFIX_LENGTH = 6
PYTHIA = "EleutherAI/pythia-70m"


def save_sentencepiece_model(directory):
    """Save a config and a SentencePiece-style tokenizer with byte fallback and four merges in `directory`."""
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "t", "h", "e", "▁▁", "▁t", "he", "▁the"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁")]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    transformers.LlamaConfig(vocab_size=len(tokens)).save_pretrained(directory)


@pytest.fixture(scope="module")
def pythia_checkpoint():
    return Checkpoint(PYTHIA)


@pytest.fixture(scope="module")
def pythia_constraint(pythia_checkpoint, gpt2_tokenizer):
    return CrossTokenizerConstraint(pythia_checkpoint, SUFFIX_LENGTH)


@pytest.fixture(scope="module", params=["bytes", "sentencepiece", "pythia"])
def checkpoint(request, byte_tokenizer_model, pythia_checkpoint, gpt2_tokenizer, tmp_path_factory):
    if request.param == "pythia":
        return pythia_checkpoint
    if request.param == "bytes":
        return Checkpoint(byte_tokenizer_model)
    directory = tmp_path_factory.mktemp("sentencepiece")
    save_sentencepiece_model(directory)
    return Checkpoint(directory)


def decode_until_end(constraint, prefix, tokens):
    """Feed `tokens` to `constraint` one at a time, and return those up to the point at which it ends the sequence."""
    status = (
        SequenceStatus.COMPLETING_PREFIX
        if constraint.get_prompt_length(prefix) < len(prefix)
        else SequenceStatus.RUNNING
    )
    for length in range(1, len(tokens) + 1):
        if status == SequenceStatus.COMPLETING_PREFIX:
            assert tokens[length - 1] in constraint.get_allowed_tokens(prefix, tokens[: length - 1])
        sequences = replace(
            SequenceBatch.create_empty(1, 1),
            token=tokens[:1],
            request_index=np.zeros(1, int),
            suffix=tokens[None],
            output_length=np.array([length]),
            status=np.array([status]),
        )
        (status,) = constraint.get_statuses({0: prefix}, sequences)
        if status == SequenceStatus.FINISHED:
            return tokens[:length]
    raise AssertionError("the sequence never ends")


def test_constraint_recovers_gpt2_ids_at_every_prefix_length(checkpoint, gpt2_tokenizer):
    constraint = CrossTokenizerConstraint(checkpoint, SUFFIX_LENGTH)
    gpt2_ids = np.array(gpt2_tokenizer.encode(TEXT))
    model_ids = np.array(checkpoint.tokenizer.encode(TEXT))
    for boundary in range(2, len(gpt2_ids) - SUFFIX_LENGTH - 2):
        (prefix,) = constraint.convert_prefixes([gpt2_ids[:boundary]])
        kept_length = constraint.get_prompt_length(prefix)
        assert prefix[:kept_length].tolist() == model_ids[:kept_length].tolist(), f"{boundary=}"

        tokens = decode_until_end(constraint, prefix, model_ids[kept_length:])
        logprobs = -np.linspace(0.1, 0.2, len(tokens))
        candidates = constraint.convert_candidates(synthetic.make_candidates([0], [logprobs], [tokens]), [prefix])
        assert candidates.tokens.tolist() == [gpt2_ids[boundary : boundary + SUFFIX_LENGTH].tolist()]
        assert logprobs.sum() - 1e-4 <= candidates.logprob[0] < 0
        assert candidates.lengths[0] == SUFFIX_LENGTH


def test_byte_vocabulary_round_trips_text(checkpoint):
    for vocabulary in (load_byte_vocabulary(checkpoint), load_gpt2_vocabulary()):
        (token_ids,) = vocabulary.encode([TEXT.encode()])
        assert vocabulary.decode_bytes(token_ids).lstrip() == TEXT.encode()


def test_token_healing_allows_only_tokens_that_keep_gpt2_boundary(pythia_constraint, pythia_checkpoint, gpt2_tokenizer):
    def get_allowed_tokens(text):
        (prefix,) = pythia_constraint.convert_prefixes([np.array(gpt2_tokenizer.encode(text))])
        token_ids = pythia_constraint.get_allowed_tokens(prefix, prefix[:0])
        return {pythia_checkpoint.tokenizer.decode([token_id]) for token_id in token_ids}

    assert " there" not in get_allowed_tokens("Over the")
    assert "\n" in get_allowed_tokens("a\n   ")
    assert " foo" not in get_allowed_tokens("a\n   ")


def test_constraint_counts_suffixes_that_tokenizer_normalizes(pythia_constraint, gpt2_tokenizer):
    """Pythia's tokenizer composes a combining accent with its letter."""
    suffixes = [np.array(gpt2_tokenizer.encode(text)) for text in (" cafe\u0301 au", " café au")]
    assert pythia_constraint.count_unreachable_suffixes([np.array([32])] * 2, suffixes) == 1
