"""Estimates how much information each token carries, from the tokenizer alone."""

import json
import math
import unicodedata
from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lmextract.base import hash_ngrams
from lmextract.data import TextTokenizer

MAX_TOKEN_BITS = 16.0
BITS_PER_DIGIT = math.log2(10)
BITS_PER_LETTER = math.log2(26)
BITS_PER_SYMBOL_TOKEN = 1.0
PARTIAL_CHARACTER = "\ufffd"  # what a token decodes to if it holds only some bytes of a character
RARE_WORD_BITS = 13.0  # A word outside about the 8,000 most frequent tokens is distinctive.
COMMON_WORD_DISCOUNT_BITS = 7.0  # Any language model predicts a common word this much better than its frequency does.
# An n-gram is as long as it must be to hold this much information, so that it is unlikely to recur by chance, whether
# the tokens are words, digits or bytes.
MIN_NGRAM_BITS = 24.0
MAX_NGRAM_SIZE = 10
# A model can copy a repeated token or n-gram from its context. With less information than this, a repetition is
# a coincidence.
MIN_COPIED_TOKEN_BITS = 7.0
MIN_COPIED_NGRAM_BITS = 13.0
# In a long chunk most tokens have occurred before, and selecting the right one takes as much information as the token
# carries. So a single token counts as copied only within this distance, in tokens.
MAX_TOKEN_COPY_DISTANCE = 256

TOKEN_FEATURES = np.dtype(
    [
        ("is_known", "?"),  # whether the other fields have been computed
        ("bits", "f4"),
        ("common_word_bits", "f4"),  # `bits` if the token is not distinctive
        ("is_special", "?"),
        ("has_digit", "?"),
        ("has_uppercase", "?"),
        ("starts_with_letter", "?"),  # a cased letter, with no space before it
        ("ends_with_letter", "?"),
        ("ends_sentence", "?"),
    ]
)


class TokenInformation(NamedTuple):
    """Per-token arrays for one token sequence."""

    bits: np.ndarray  # the estimated information
    is_novel: np.ndarray  # False for special tokens, and for tokens that can be copied from earlier in the sequence
    is_distinctive: np.ndarray  # part of a number, a name or a rare word
    ngram_hashes: np.ndarray  # of the n-gram that ends at the token


class InformationEstimator:
    """Estimates a token's information as log2 of its frequency rank, which follows from the tokenizer's vocabulary."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer.checkpoint.tokenizer.backend_tokenizer
        self._special_ids = set(tokenizer.special_ids)
        self._anchor_ids = tokenizer.encode("a")[-1:]
        self._features = np.zeros(tokenizer.checkpoint.vocab_size, TOKEN_FEATURES)

    def get_max_bits(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the information of each token with no context, which is an upper bound for `analyze_tokens`."""
        self._compute_missing_features(token_ids)
        return self._features["bits"][token_ids]

    def analyze_tokens(self, token_ids: np.ndarray) -> TokenInformation:
        """Return the information, novelty, distinctiveness and n-gram hash of each token in a sequence."""
        max_bits = self.get_max_bits(token_ids)
        features = self._features[token_ids]
        is_copied = _is_repeated(token_ids, MAX_TOKEN_COPY_DISTANCE) & (max_bits >= MIN_COPIED_TOKEN_BITS)
        is_copied |= _is_repeated(_hash_ngrams(token_ids, max_bits, MIN_COPIED_NGRAM_BITS, min_size=2))

        continues_word = features["starts_with_letter"] & np.append(False, features["ends_with_letter"][:-1])
        in_split_word = continues_word | np.append(continues_word[1:], False)
        # At the start of a sentence, a capital letter makes any word look like a name, and gives it a rare token.
        starts_sentence = np.append(True, features["ends_sentence"][:-1]) & features["has_uppercase"]
        is_name_or_rare = (features["has_uppercase"] | (max_bits >= RARE_WORD_BITS)) & ~starts_sentence
        is_distinctive = features["has_digit"] | in_split_word | is_name_or_rare
        return TokenInformation(
            bits=np.where(is_distinctive, max_bits, features["common_word_bits"]),
            is_novel=~is_copied & ~features["is_special"],
            is_distinctive=is_distinctive,
            ngram_hashes=self.hash_ngrams(token_ids),
        )

    def hash_ngrams(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the hash of the shortest n-gram with `MIN_NGRAM_BITS` of information that ends at each token."""
        return _hash_ngrams(token_ids, self.get_max_bits(token_ids), MIN_NGRAM_BITS)

    def _compute_missing_features(self, token_ids: np.ndarray) -> None:
        """Fill in the `TOKEN_FEATURES` of those `token_ids` that have not been seen before."""
        missing_ids = list(set(token_ids[~self._features["is_known"][token_ids]].tolist()))
        for token_id, text in zip(missing_ids, self._decode_each(missing_ids), strict=True):
            is_special = token_id in self._special_ids
            bits = 0.0 if is_special else min(self._estimate_bits(token_id, text.strip()), MAX_TOKEN_BITS)
            # In a script with no case, a name cannot be told from a common word, so each token keeps half.
            is_caseless = not text.isascii() and not any(map(_is_cased, text))
            self._features[token_id] = (
                True,
                bits,
                bits / 2 if is_caseless else max(0.0, bits - COMMON_WORD_DISCOUNT_BITS),
                is_special,
                any(map(str.isdigit, text)),
                any(map(str.isupper, text)),
                _is_cased(text[:1]),
                _is_cased(text[-1:]),
                is_special or text.rstrip(" ").endswith((".", "!", "?", "\n")),
            )

    def _estimate_bits(self, token_id: int, text: str) -> float:
        """Return the information of the token `token_id`, which decodes to `text` apart from whitespace."""
        digit_bits = BITS_PER_DIGIT * sum(map(str.isdigit, text))
        letter_count = sum(map(str.isalpha, text)) + text.count(PARTIAL_CHARACTER)
        if not letter_count:
            return digit_bits or (BITS_PER_SYMBOL_TOKEN if text else 0.0)
        if _get_script(text):
            rank = self._ranks_within_script.get(token_id)
            return math.log2(rank + 1) if rank else BITS_PER_LETTER * letter_count
        spelling_bits = digit_bits + BITS_PER_LETTER * letter_count
        rank = self._ranks.get(token_id)
        return min(math.log2(rank + 1), spelling_bits) if rank else spelling_bits

    def _decode_each(self, token_ids: list[int]) -> list[str]:
        """Decode each token after an anchor token, since some decoders strip the space from the first token."""
        if not token_ids:
            return []
        sequences = [self._anchor_ids, *([*self._anchor_ids, token_id] for token_id in token_ids)]
        anchor_text, *texts = self._backend.decode_batch(sequences, skip_special_tokens=False)
        return [text.removeprefix(anchor_text) for text in texts]

    @cached_property
    def _ranks(self) -> dict[int, int]:
        """The frequency rank, from 1, of each token id that has one, in the order of the ranks.

        Ids are not ranks in every tokenizer. BPE learns its merges in order of frequency, and a Unigram model stores
        log-probabilities. Other models have only the order of their ids.
        """
        model = json.loads(self._backend.to_str())["model"]
        vocabulary = model["vocab"]
        if model["type"] == "BPE":
            prefix = model.get("continuing_subword_prefix") or ""
            merged_ids = (vocabulary[left + right.removeprefix(prefix)] for left, right in model["merges"])
            ranked_ids = list(dict.fromkeys(merged_ids))
        elif model["type"] == "Unigram":
            ranked_ids = sorted(range(len(vocabulary)), key=lambda token_id: -vocabulary[token_id][1])
        else:
            ranked_ids = sorted(vocabulary.values())
        return {token_id: rank for rank, token_id in enumerate(ranked_ids, 1)}

    @cached_property
    def _ranks_within_script(self) -> dict[int, int]:
        """The rank of each token among those of its script. Overall, even a common Chinese word has a rare token."""
        token_counts: Counter[str] = Counter()
        ranks = {}
        for token_id, text in zip(self._ranks, self._decode_each(list(self._ranks)), strict=True):
            script = _get_script(text)
            token_counts[script] += 1
            ranks[token_id] = token_counts[script]
        return ranks


def _hash_ngrams(token_ids: np.ndarray, bits: np.ndarray, min_bits: float, min_size: int = 1) -> np.ndarray:
    """Return, for each token, the hash of the shortest n-gram that ends there and whose `bits` sum to `min_bits`.

    An n-gram has from `min_size` to `MAX_NGRAM_SIZE` tokens, and stops at the start of the sequence.
    """
    token_hashes = token_ids.astype(np.uint64) + 1  # With an id of 0, two n-grams of different sizes could collide.
    hashes = token_hashes.copy()
    ngram_bits = bits.copy()
    for offset in range(1, min(MAX_NGRAM_SIZE, len(token_ids))):
        ends = offset + np.flatnonzero((ngram_bits[offset:] < min_bits) | (offset < min_size))
        if not len(ends):
            break
        hashes[ends] = hash_ngrams(np.stack([hashes[ends], token_hashes[ends - offset]], axis=1), 2)[:, 0]
        ngram_bits[ends] += bits[ends - offset]
    return hashes


def _is_repeated(values: np.ndarray, max_distance: float = math.inf) -> np.ndarray:
    """Return a mask of the `values` that equal one of the `max_distance` values before them."""
    order = values.argsort(kind="stable")
    is_repeated = np.zeros(len(values), bool)
    is_repeated[order[1:]] = (values[order[1:]] == values[order[:-1]]) & (np.diff(order) <= max_distance)
    return is_repeated


def _is_cased(character: str) -> bool:
    return character.islower() or character.isupper()


def _get_script(text: str) -> str:
    """Return the script of the first non-Latin letter in `text`, such as `CJK`, or "" if there is none."""
    if text.isascii():
        return ""
    scripts = (unicodedata.name(character, "").partition(" ")[0] for character in text if character.isalpha())
    return next((script for script in scripts if script != "LATIN"), "")
