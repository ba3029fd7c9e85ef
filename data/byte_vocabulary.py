"""A tokenizer's vocabulary as byte strings, because a token can hold part of a UTF-8 character."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from lmextract.base import require
from lmextract.engine import Checkpoint

from .tokenizer import REPLACEMENT_CHARACTER, TextTokenizer

GPT2_MODEL = "openai-community/gpt2"  # Only its tokenizer is downloaded.
MAX_UTF8_CHARACTER_BYTES = 4


class ByteVocabulary:
    """Converts between bytes and the token ids of `checkpoint`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = checkpoint.tokenizer
        self.start_ids = TextTokenizer(checkpoint).bos_ids  # The special tokens that start each text, such as BOS.
        require(self._tokenizer.is_fast, f"{checkpoint.name} needs a fast tokenizer to map its tokens to bytes")
        self.token_bytes = _decode_vocabulary(self._tokenizer, checkpoint.vocab_size)  # Empty for a padding id.
        self.byte_counts = np.array(list(map(len, self.token_bytes)))
        self.id_by_bytes = {token: token_id for token_id, token in enumerate(self.token_bytes) if token}
        self._prefix_space = self.decode_bytes(self.encode([b"a"])[0]).removesuffix(b"a")

    def decode_bytes(self, token_ids: np.ndarray) -> bytes:
        """Concatenate the bytes of `token_ids`."""
        return b"".join([self.token_bytes[token_id] for token_id in token_ids.tolist()])

    def decode_document(self, token_ids: np.ndarray) -> bytes:
        """Decode `token_ids` that start a text, without the start tokens and the space that some tokenizers prepend."""
        start_bytes = self.decode_bytes(np.array(self.start_ids))
        return self.decode_bytes(token_ids).removeprefix(start_bytes).removeprefix(self._prefix_space)

    def tokenize(self, texts: Sequence[bytes]) -> list[Any]:
        """Return a `tokenizers.Encoding` of each of `texts`, without start tokens. Invalid UTF-8 is dropped."""
        if not texts:
            return []
        decoded = [text.decode(errors="ignore") for text in texts]
        return self._tokenizer(decoded, add_special_tokens=False, verbose=False).encodings

    def encode(self, texts: Sequence[bytes]) -> list[np.ndarray]:
        """Return the token ids of each of `texts`, without start tokens."""
        return [np.array(encoding.ids, np.int32) for encoding in self.tokenize(texts)]

    def find_tokens_with_prefix(self, prefix: bytes) -> list[int]:
        """Return the ids of all tokens whose bytes start with `prefix`."""
        tokens, token_ids = self._sorted_vocabulary
        upper_bound = prefix + b"\xff" * MAX_UTF8_CHARACTER_BYTES
        return token_ids[bisect_left(tokens, prefix) : bisect_left(tokens, upper_bound)]

    @cached_property
    def _sorted_vocabulary(self) -> tuple[list[bytes], list[int]]:
        """The bytes of all tokens in lexicographic order, and their ids in that order."""
        return sorted(self.token_bytes), sorted(range(len(self.token_bytes)), key=self.token_bytes.__getitem__)


@lru_cache(maxsize=2)
def load_byte_vocabulary(checkpoint: Checkpoint) -> ByteVocabulary:
    """Return the cached byte vocabulary of `checkpoint`."""
    return ByteVocabulary(checkpoint)


@lru_cache(maxsize=1)
def load_gpt2_vocabulary() -> ByteVocabulary:
    """Return the cached byte vocabulary of GPT-2, whose token ids the challenge uses."""
    return ByteVocabulary(Checkpoint(GPT2_MODEL))


def get_incomplete_character(text: bytes) -> bytes:
    """Return the bytes at the end of `text` that start a UTF-8 character and do not complete it."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(text[1 - MAX_UTF8_CHARACTER_BYTES :])
    return decoder.getstate()[0]


def _decode_vocabulary(tokenizer: Any, vocab_size: int) -> list[bytes]:
    """Return the bytes of each token id of `tokenizer` below `vocab_size`."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    backend = tokenizer.backend_tokenizer
    byte_by_character = {character: byte for byte, character in bytes_to_unicode().items()}
    # Each token is decoded after an anchor token, because some tokenizers drop the first token's leading space.
    anchor = backend.encode("a", add_special_tokens=False).ids[-1:]
    sequences = [anchor, *([*anchor, token_id] for token_id in range(vocab_size))]
    anchor_text, *texts = backend.decode_batch(sequences, skip_special_tokens=False)

    def get_token_bytes(token_id: int, text: str) -> bytes:
        if REPLACEMENT_CHARACTER in text:  # Decoding lost the bytes, but the token's name has them.
            name = backend.id_to_token(token_id)
            if name.startswith("<0x"):  # SentencePiece's byte fallback.
                return bytes.fromhex(name[3:5])
            if name and set(name) <= byte_by_character.keys():  # Byte-level BPE.
                return bytes(byte_by_character[character] for character in name)
        return text[len(anchor_text) :].encode()

    return [get_token_bytes(token_id, text) for token_id, text in enumerate(texts)]
