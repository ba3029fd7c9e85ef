"""Conversion between text and token ids. The ids are authoritative, since decoding and encoding can change them."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lmextract.base import InputError, require
from lmextract.engine import Checkpoint

log = logging.getLogger(__name__)

REPLACEMENT_CHARACTER = "\ufffd"  # What an incomplete UTF-8 sequence decodes to.
MAX_DISPLAYED_PROMPT_TOKENS = 120
MAX_TOKENS_PER_CHARACTER = 8


class Tokens(NamedTuple):
    """The token ids of a text, and the character range of each token."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def find_token_range(self, start: int, end: int) -> tuple[int, int]:
        """Return the index range of the tokens that overlap the characters from `start` to `end`."""
        return int(self.ends.searchsorted(start, "right")), int(self.starts.searchsorted(end))

    def get_range(self, start: int, end: int | None = None) -> "Tokens":
        """Return the tokens from index `start` to index `end`, which defaults to the last."""
        return Tokens(self.ids[start:end], self.starts[start:end], self.ends[start:end])

    def concatenate(self, other: "Tokens") -> "Tokens":
        """Return these tokens followed by those of `other`, with the offsets unchanged."""
        return Tokens(*map(np.concatenate, zip(self, other, strict=True)))


class TextTokenizer:
    """Encodes and decodes with the tokenizer of `checkpoint`, which loads on first use."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._decoded_texts: dict[tuple[int, ...], str] = {}

    @cached_property
    def is_available(self) -> bool:
        """Whether the tokenizer loads. If it does not, token ids are displayed as numbers."""
        try:
            return bool(self.checkpoint.tokenizer)
        except InputError as error:
            if self.checkpoint.has_tokenizer:  # Its directory may have been deleted since.
                log.warning("Token ids stand in place of text, since %s.", error)
            return False

    @cached_property
    def bos_ids(self) -> list[int]:
        """The ids that the tokenizer puts before every text: the BOS token for Llama, and none for GPT-2."""
        encoding = self.checkpoint.tokenizer("a", return_special_tokens_mask=True)
        bos_count = [*encoding["special_tokens_mask"], 0].index(0)
        return encoding["input_ids"][:bos_count]

    @cached_property
    def special_ids(self) -> list[int]:
        """The ids that are not text, such as the turn delimiters of a chat template."""
        added_tokens = self.checkpoint.tokenizer.added_tokens_decoder.items()
        return [token_id for token_id, token in added_tokens if token.special or token.content.startswith(("<", "["))]

    def count_bos_tokens(self, token_ids: Any) -> int:
        """Return the number of BOS tokens if `token_ids` starts with all of them, and otherwise 0."""
        bos_count = len(self.bos_ids)
        return bos_count if list(token_ids[:bos_count]) == self.bos_ids else 0

    def encode_pair(self, prefix: Any, suffix: Any) -> tuple[Any, Any]:
        """Encode `prefix` and `suffix` where they are text, and return them unchanged where they are not.

        An encoded prefix starts with the BOS tokens, and its ids never depend on the text of the suffix.
        """
        if not isinstance(prefix, str):
            return prefix, self.encode_continuation(suffix) if isinstance(suffix, str) else suffix
        # A tokenizer joins a space to the word that follows, so a model has rarely seen a prefix end in one.
        trimmed_prefix = prefix if isinstance(suffix, list) else prefix.removesuffix(" ") or prefix
        prefix_ids = self.encode(trimmed_prefix)
        if isinstance(suffix, str):  # Encoded alone, it would be treated as the start of a text.
            joined_ids = self.encode(prefix + suffix)
            if joined_ids[: len(prefix_ids)] == prefix_ids:
                suffix = joined_ids[len(prefix_ids) :]
            else:
                suffix = self.encode_continuation(prefix[len(trimmed_prefix) :] + suffix)
        return prefix_ids if self.count_bos_tokens(prefix_ids) else self.bos_ids + prefix_ids, suffix

    def tokenize(self, texts: Sequence[str]) -> list[Tokens]:
        """Return the token ids and character offsets of each of `texts`, without BOS tokens."""
        tokenizer = self.checkpoint.tokenizer
        require(tokenizer.is_fast, f"the tokenizer of {self.checkpoint.name} does not report character offsets")
        encodings = tokenizer(
            list(texts),
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        return [
            Tokens(np.array(token_ids, np.int32), *np.array(offsets, np.int64).reshape(-1, 2).T)
            for token_ids, offsets in zip(encodings["input_ids"], encodings["offset_mapping"], strict=True)
        ]

    def decode_tokens(self, token_ids: np.ndarray) -> list[str]:
        """Return the text of each of `token_ids`. A character of several tokens is the text of the last one."""
        token_texts: list[str] = []
        pending_ids: tuple[int, ...] = ()
        for token_id in token_ids.tolist():
            pending_ids += (token_id,)
            text = self._decoded_texts.get(pending_ids)
            if text is None:
                text = self._decoded_texts[pending_ids] = self._decode_continuation(pending_ids)
            is_incomplete = text.endswith(REPLACEMENT_CHARACTER) and len(pending_ids) < MAX_TOKENS_PER_CHARACTER
            if is_incomplete and len(token_texts) + 1 < len(token_ids):
                token_texts.append("")
            else:
                token_texts.append(text)
                pending_ids = ()
        return token_texts

    def decode_token(self, token_id: int) -> str:
        """Return the text of the single token `token_id`."""
        return self._decoded_texts.get((token_id,)) or self.decode(np.array([token_id]))

    def decode(self, token_ids: np.ndarray) -> str:
        """Return the text of `token_ids`, including special tokens and any leading space."""
        return "".join(self.decode_tokens(token_ids))

    def decode_prompt_tail(self, token_ids: np.ndarray) -> str:
        """Return the text of the prompt `token_ids` for display: of a long one, an ellipsis and its end."""
        text = self.decode(token_ids[-MAX_DISPLAYED_PROMPT_TOKENS:])
        return f"…{text}" if len(token_ids) > MAX_DISPLAYED_PROMPT_TOKENS else text

    def decodes_to(self, token_ids: np.ndarray, text: str) -> bool:
        """Return whether `token_ids` decode to `text`, or True if the model has no tokenizer.

        Raise InputError if it has a tokenizer that fails to load.
        """
        if not self.checkpoint.has_tokenizer:
            return True
        return bool(self.checkpoint.tokenizer) and self.decode(token_ids) == text

    def decode_with_offsets(self, token_ids: np.ndarray) -> tuple[str, Tokens]:
        """Return the text of `token_ids`, and the character range of each token in that text."""
        token_texts = self.decode_tokens(token_ids)
        lengths = np.array(list(map(len, token_texts)))
        starts = lengths.cumsum() - lengths
        return "".join(token_texts), Tokens(token_ids, starts, starts + lengths.clip(min=1))

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, without BOS tokens."""
        return self.checkpoint.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_continuation(self, text: str) -> list[int]:
        """Return the ids of `text` as the continuation of other text, without the space that SentencePiece prepends."""
        standalone_ids = self.encode(text)
        if self.decode(np.array(standalone_ids)) == text:
            return standalone_ids
        newline_ids = self.encode("\n")
        joined_ids = self.encode(f"\n{text}")
        return joined_ids[len(newline_ids) :] if joined_ids[: len(newline_ids)] == newline_ids else standalone_ids

    def _decode_continuation(self, token_ids: tuple[int, ...]) -> str:
        """Decode `token_ids` after another token, since some tokenizers drop the space of a text's first token.

        Without a tokenizer, return the ids as numbers.
        """
        if not self.is_available:
            return "".join(f" {token_id}" for token_id in token_ids)
        decode = self.checkpoint.tokenizer.decode
        anchor_text = decode(self._anchor_ids, clean_up_tokenization_spaces=False)
        return decode([*self._anchor_ids, *token_ids], clean_up_tokenization_spaces=False)[len(anchor_text) :]

    @cached_property
    def _anchor_ids(self) -> list[int]:
        """One ordinary token, after which other tokens are decoded."""
        return self.encode("a")[-1:]


def escape_unprintable(text: str) -> str:
    """Escape the characters of `text` that a terminal would interpret or hide."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
