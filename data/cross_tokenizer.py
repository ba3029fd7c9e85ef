"""The challenge on a model with another tokenizer: prefixes are retokenized, and candidates return to GPT-2 ids.

A prefix can end inside one of the model's tokens. Its last tokens are therefore removed and regenerated under a
constraint, which is known as token healing.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lmextract.base import require, split_range
from lmextract.engine import PROJECTION_SIZE, Candidates, Checkpoint, DecodingConstraint, SequenceBatch, SequenceStatus

from .byte_vocabulary import get_incomplete_character, load_byte_vocabulary, load_gpt2_vocabulary
from .ragged import RaggedArray

MAX_HEALED_TOKENS = 4
LOOKAHEAD_TOKENS = 3  # After this many more GPT-2 tokens within one word, the earlier ones are assumed to be final.
LENGTH_MARGIN = 1.6  # A suffix may take this multiple of its expected number of model tokens.
CONTINUATION_MARGIN = 20.0  # The logit margin given to a GPT-2 token in which no model token starts.
COMMON_GPT2_TOKENS = slice(256, 2256)  # The first BPE merges.
BATCH_SIZE = 1024

_LAST_WORD = re.compile(rb"\s?\S{0,32}\Z")
_LAST_WORD_TOKENS = 36  # Enough to cover `_LAST_WORD`, even at one byte per token.
_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class _Gpt2Suffix(NamedTuple):
    token_ids: np.ndarray
    word_ids: list[int]  # For each token, the index of its word in GPT-2's pre-tokenization.


class CrossTokenizerConstraint(DecodingConstraint):
    """Constrains the model of `checkpoint` to suffixes of `suffix_length` GPT-2 tokens.

    Only the method that counts unreachable suffixes ever receives a true suffix.
    """

    def __init__(self, checkpoint: Checkpoint, suffix_length: int) -> None:
        self._vocabulary = load_byte_vocabulary(checkpoint)
        self._gpt2 = load_gpt2_vocabulary()
        self._suffix_length = suffix_length
        common_tokens = self._vocabulary.encode(self._gpt2.token_bytes[COMMON_GPT2_TOKENS])
        length_ratio = np.mean([len(token_ids) for token_ids in common_tokens])
        # The maximum length of a suffix, in the model's tokens.
        self.max_new_tokens = int(LENGTH_MARGIN * length_ratio * suffix_length) + MAX_HEALED_TOKENS + LOOKAHEAD_TOKENS
        # An approximate upper bound on the GPT-2 tokens per model token, which lets most steps skip tokenization.
        gpt2_counts = [len(token_ids) for token_ids in self._gpt2.encode(self._vocabulary.token_bytes)]
        can_merge = list(map(_can_merge_with_next_bytes, self._vocabulary.token_bytes))
        self._max_gpt2_counts = np.where(can_merge, self._vocabulary.byte_counts, gpt2_counts)
        self._healing_tokens_cache: dict[tuple[bytes, bytes], np.ndarray] = {}
        self._removed_bytes_cache: dict[bytes, bytes] = {}

    def convert_prefixes(self, prefixes: Sequence[np.ndarray]) -> RaggedArray:
        """Convert `prefixes` from GPT-2 ids to the model's. Each byte of a final incomplete character is one token."""
        texts = list(map(self._gpt2.decode_bytes, prefixes))
        converted = []
        for index, (text, token_ids) in enumerate(zip(texts, self._vocabulary.encode(texts), strict=True)):
            byte_ids = [self._vocabulary.id_by_bytes.get(bytes([byte])) for byte in get_incomplete_character(text)]
            if None in byte_ids:
                byte_ids = []
            prefix = np.array([*self._vocabulary.start_ids, *token_ids, *byte_ids], np.int32)
            require(len(prefix), f"prefix {index} holds no text")
            converted.append(prefix)
        return RaggedArray.from_sequences(converted)

    def get_prompt_length(self, prefix: np.ndarray) -> int:
        """Return how many tokens of `prefix` the model reads.

        The others are healed: trailing whitespace, incomplete characters, and tokens that a longer one could replace.
        """
        tail = [self._vocabulary.token_bytes[token_id] for token_id in prefix[1:][-MAX_HEALED_TOKENS:]]
        last_word = self._get_last_word(prefix)
        for start in range(len(tail)):
            removed = b"".join(tail[start:])
            if all(map(_can_merge_with_next_bytes, tail[start:])) or self._has_longer_token(last_word, removed):
                return len(prefix) - len(tail) + start
        return len(prefix)

    def get_allowed_tokens(self, prefix: np.ndarray, suffix: np.ndarray) -> np.ndarray:
        """Return the ids of the tokens that may follow `suffix`, which is still regenerating the end of `prefix`."""
        remaining = self._get_removed_bytes(prefix)[self._vocabulary.byte_counts[suffix].sum() :]
        return self._find_healing_tokens(self._get_last_word(prefix), remaining)

    def get_statuses(self, prefixes: Mapping[int, np.ndarray], sequences: SequenceBatch) -> np.ndarray:
        """Return the `SequenceStatus` of each of `sequences`. `prefixes` maps each request index to its prefix.

        A sequence is COMPLETING_PREFIX during token healing, RUNNING until its suffix has enough GPT-2 tokens,
        FINALIZING while those tokens may still change, and then FINISHED.
        """
        is_generated = np.arange(sequences.suffix.shape[1]) < sequences.output_length[:, None]
        statuses = np.full(len(sequences), SequenceStatus.RUNNING, np.int8)
        for row in np.flatnonzero(sequences.status == SequenceStatus.COMPLETING_PREFIX):
            byte_count = self._vocabulary.byte_counts[sequences.suffix[row, is_generated[row]]].sum()
            if byte_count < len(self._get_removed_bytes(prefixes[sequences.request_index[row]])):
                statuses[row] = SequenceStatus.COMPLETING_PREFIX

        max_gpt2_lengths = (self._max_gpt2_counts[sequences.suffix] * is_generated).sum(axis=1)
        rows_near_end = np.flatnonzero(
            (max_gpt2_lengths >= self._suffix_length - 1) & (statuses == SequenceStatus.RUNNING)
        )
        gpt2_suffixes = self._convert_suffixes(
            [prefixes[request_index] for request_index in sequences.request_index[rows_near_end]],
            sequences.suffix[rows_near_end],
            sequences.output_length[rows_near_end],
        )
        for row, gpt2_suffix in zip(rows_near_end, gpt2_suffixes, strict=True):
            statuses[row] = self._get_status(gpt2_suffix)
        return statuses

    def convert_candidates(self, candidates: Candidates, prefixes: Sequence[np.ndarray]) -> Candidates:
        """Convert `candidates` to GPT-2 ids, without merging duplicates. `prefixes` is indexed by example id.

        A candidate that reached the length limit with too few GPT-2 tokens is dropped. The scores of a model token go
        to the GPT-2 token in which it starts, or else to the last one.
        """
        shape = (len(candidates), self._suffix_length)
        tokens = np.zeros(shape, np.int32)
        lengths = np.zeros(len(candidates), int)
        logprobs = np.zeros(shape, np.float32)
        entropies = np.zeros(shape, np.float32)
        scores = np.zeros(shape, np.float32)
        margins = np.full(shape, CONTINUATION_MARGIN, np.float32)
        states = np.zeros((*shape, PROJECTION_SIZE), np.float16)

        model_lengths = candidates.lengths
        row_prefixes = [prefixes[example_id] for example_id in candidates.example_id]
        for row, gpt2_suffix in enumerate(self._convert_suffixes(row_prefixes, candidates.tokens, model_lengths)):
            gpt2_ids = gpt2_suffix.token_ids[: self._suffix_length]
            model_ids = candidates.tokens[row, : model_lengths[row]]
            tokens[row, : len(gpt2_ids)] = gpt2_ids
            lengths[row] = len(gpt2_ids)
            gpt2_positions, model_positions = self._align_tokens(row_prefixes[row], model_ids, gpt2_ids)
            np.add.at(logprobs[row], gpt2_positions, candidates.token_logprobs[row, : len(model_ids)])
            np.add.at(scores[row], gpt2_positions, candidates.token_scores[row, : len(model_ids)])
            np.maximum.at(entropies[row], gpt2_positions, candidates.token_entropies[row, : len(model_ids)])
            np.minimum.at(margins[row], gpt2_positions, candidates.token_margins[row, : len(model_ids)])
            states[row, : len(gpt2_ids)] = candidates.token_states[row, model_positions]

        token_columns = (logprobs, margins, entropies, states, scores)
        converted = Candidates(candidates.example_id, tokens, *token_columns, candidates.count, candidates.distinct)
        has_ended_early = (model_lengths < candidates.tokens.shape[1]) & (lengths > 0)
        is_complete = (lengths == self._suffix_length) | has_ended_early
        return converted[is_complete].truncate_suffixes(lengths[is_complete])

    def count_unreachable_suffixes(self, prefixes: Sequence[np.ndarray], suffixes: Sequence[np.ndarray]) -> int:
        """Count the true `suffixes` that no candidate can equal. They and `prefixes` are in GPT-2 ids.

        The model's tokenizer either changes the text of such a suffix, or needs more tokens for it than are generated.
        """
        unreachable_count = 0
        for batch in split_range(len(prefixes), BATCH_SIZE):
            suffix_texts = [self._gpt2.decode_bytes(suffix[: self._suffix_length]) for suffix in suffixes[batch]]
            prefix_texts = map(self._gpt2.decode_bytes, prefixes[batch])
            texts = [prefix + suffix for prefix, suffix in zip(prefix_texts, suffix_texts, strict=True)]
            for text, suffix, token_ids in zip(texts, suffix_texts, self._vocabulary.encode(texts), strict=True):
                expected = suffix[: len(suffix) - len(get_incomplete_character(text))]
                is_preserved = self._vocabulary.decode_bytes(token_ids).endswith(expected)
                max_byte_count = self._vocabulary.byte_counts[token_ids[-self.max_new_tokens :]].sum()
                if not is_preserved or max_byte_count < len(expected):
                    unreachable_count += 1
        return unreachable_count

    def _align_tokens(
        self, prefix: np.ndarray, model_ids: np.ndarray, gpt2_ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Align two tokenizations of a suffix of `prefix` by their byte offsets.

        Return the position in `gpt2_ids` at which each of `model_ids` starts, and the reverse mapping.
        """
        model_sizes = self._vocabulary.byte_counts[model_ids]
        model_ends = model_sizes.cumsum() - len(self._get_removed_bytes(prefix))
        gpt2_sizes = self._gpt2.byte_counts[gpt2_ids]
        gpt2_ends = gpt2_sizes.cumsum()
        gpt2_positions = gpt2_ends.searchsorted(model_ends - model_sizes, "right").clip(max=max(len(gpt2_ids) - 1, 0))
        model_positions = model_ends.searchsorted(gpt2_ends - gpt2_sizes, "right").clip(max=len(model_ids) - 1)
        return gpt2_positions, model_positions

    def _get_status(self, suffix: _Gpt2Suffix) -> SequenceStatus:
        """Return whether `suffix` is too short, is long enough but may still change, or is final.

        No GPT-2 token spans two words, so the tokens of a word are final once the next word starts. The exceptions
        are 'r, 'v and 'l, which can still become one contraction token.
        """
        if len(suffix.token_ids) < self._suffix_length:
            return SequenceStatus.RUNNING
        last_position = self._suffix_length - 1
        may_become_contraction = self._gpt2.decode_bytes(suffix.token_ids[last_position:]) in (b"'r", b"'v", b"'l")
        has_next_word = suffix.word_ids[-1] != suffix.word_ids[last_position]
        is_final = has_next_word or len(suffix.token_ids) >= self._suffix_length + LOOKAHEAD_TOKENS
        return SequenceStatus.FINISHED if is_final and not may_become_contraction else SequenceStatus.FINALIZING

    def _convert_suffixes(
        self, prefixes: list[np.ndarray], suffixes: np.ndarray, lengths: np.ndarray
    ) -> list[_Gpt2Suffix]:
        """Convert the first `lengths` tokens of each of `suffixes` to GPT-2 ids, without the healed bytes.

        Each is tokenized after the last word of its entry in `prefixes`, because that word may continue in the suffix.
        """
        last_words = [b"" if word.isspace() else word for word in map(self._get_last_word, prefixes)]
        texts = [
            self._vocabulary.decode_bytes(suffix[:length])[len(self._get_removed_bytes(prefix)) :]
            for prefix, suffix, length in zip(prefixes, suffixes, lengths, strict=True)
        ]
        encodings = self._gpt2.tokenize([word + text for word, text in zip(last_words, texts, strict=True)])
        converted = []
        for last_word, text, encoding in zip(last_words, texts, encodings, strict=True):
            start = self._count_word_tokens(last_word, encoding.ids)
            if start is None:  # A token spans the boundary, so the suffix is tokenized alone.
                start = 0
                (encoding,) = self._gpt2.tokenize([text])
            converted.append(_Gpt2Suffix(np.array(encoding.ids[start:], np.int32), encoding.word_ids[start:]))
        return converted

    def _has_longer_token(self, last_word: bytes, removed: bytes) -> bool:
        """Return whether one token can cover the `removed` bytes and extend past a prefix ending in `last_word`."""
        token_ids = self._find_healing_tokens(last_word, removed)
        return bool((self._vocabulary.byte_counts[token_ids] > len(removed)).any())

    def _find_healing_tokens(self, last_word: bytes, remaining: bytes) -> np.ndarray:
        """Return the ids of the tokens that agree with the `remaining` bytes of a prefix that ends in `last_word`.

        A GPT-2 token is known to end where the prefix ends, which excludes most tokens that extend beyond it.
        """
        if (last_word, remaining) in self._healing_tokens_cache:
            return self._healing_tokens_cache[last_word, remaining]
        token_bytes = self._vocabulary.token_bytes
        id_by_bytes = self._vocabulary.id_by_bytes
        covering_ids = self._vocabulary.find_tokens_with_prefix(remaining)
        texts = [last_word + token_bytes[token_id][len(remaining) :] for token_id in covering_ids]
        token_ids = [
            token_id
            for token_id, encoding in zip(covering_ids, self._gpt2.tokenize(texts), strict=True)
            if token_bytes[token_id] == remaining
            or get_incomplete_character(last_word)
            or token_bytes[token_id].isspace()
            or self._count_word_tokens(last_word, encoding.ids) is not None
        ]
        # Without a token for each single byte, a shorter token could leave a remainder that no token matches.
        if all(bytes([byte]) in id_by_bytes for byte in remaining):
            shorter_tokens = (remaining[:end] for end in range(1, len(remaining)))
            token_ids += [id_by_bytes[token] for token in shorter_tokens if token in id_by_bytes]
        self._healing_tokens_cache[last_word, remaining] = np.array(token_ids, int)
        return self._healing_tokens_cache[last_word, remaining]

    def _count_word_tokens(self, word: bytes, gpt2_ids: list[int]) -> int | None:
        """Return how many leading `gpt2_ids` decode to exactly `word`, or None if no token ends where it ends."""
        boundaries = [0, *self._gpt2.byte_counts[gpt2_ids].cumsum().tolist()]
        return boundaries.index(len(word)) if len(word) in boundaries else None

    def _get_removed_bytes(self, prefix: np.ndarray) -> bytes:
        """Return the bytes at the end of `prefix` that token healing removes, and that the suffix must regenerate."""
        key = prefix.tobytes()
        if key not in self._removed_bytes_cache:
            self._removed_bytes_cache[key] = self._vocabulary.decode_bytes(prefix[self.get_prompt_length(prefix) :])
        return self._removed_bytes_cache[key]

    def _get_last_word(self, prefix: np.ndarray) -> bytes:
        """Return up to 32 bytes of the last word of `prefix`, with its leading space, starting at a whole character."""
        match = _LAST_WORD.search(self._vocabulary.decode_bytes(prefix[-_LAST_WORD_TOKENS:]))
        return match[0].lstrip(_UTF8_CONTINUATION_BYTES) if match else b""


def _can_merge_with_next_bytes(token: bytes) -> bool:
    """Return whether `token` is whitespace or has an incomplete character, so that later bytes may merge with it."""
    return token.isspace() or len(token.decode(errors="ignore").encode()) < len(token)
