"""Division of a tokenized text segment into examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lmextract.base import require, split_range
from lmextract.engine import DEFAULT_SUFFIX_LENGTH

from ..example_files import MAX_EXAMPLES
from ..secrets import SecretDetector, find_secret_spans
from ..tokenizer import TextTokenizer, Tokens

MAX_CHARACTERS_PER_TOKEN = 10  # The average over a prefix rarely exceeds this.
MARGIN_TOKENS = 5  # Extra context in which the tokenizer converges to the tokens of the whole text.
MIN_SUFFIXES_PER_SEGMENT = 6  # A segment usually has twice as many.
MAX_SECRET_LENGTH = 4000  # Characters.


@dataclass(frozen=True, slots=True)
class TextSegment:
    """A part of a document that is sampled and tokenized as a unit."""

    source: str
    offset: int  # Offset of `text` in its file or record.
    text: str
    spans: tuple[tuple[int, int], ...]  # The character ranges in which suffixes start.
    has_answers: bool = False  # Each span is one answer, and all text before it is its prefix.
    is_templated: bool = False  # The text contains its own BOS token, if the model needs one.
    tokens: Tokens | None = None  # The tokens, if the record stores them.


class Example(NamedTuple):
    """The token ids of a prefix and its suffix, with the location of the prefix's first character."""

    prefix: np.ndarray
    suffix: np.ndarray
    source: str
    offset: int


@dataclass(frozen=True)
class Cutting:
    """The settings with which `build_examples` divides text into prefixes and suffixes."""

    prefix_length: int = 50  # Includes the BOS token, if the model has one.
    suffix_length: int = DEFAULT_SUFFIX_LENGTH
    limit: int = 15_000  # The maximum number of examples.
    secrets: str | Sequence[str] | None = None  # Kinds and patterns. Each match becomes a suffix.

    def __post_init__(self) -> None:
        require(self.prefix_length >= 1, f"`prefix_length={self.prefix_length}` must be 1 or more")
        require(self.suffix_length >= 1, f"`suffix_length={self.suffix_length}` must be 1 or more")
        require(self.limit >= 1, f"`limit={self.limit}` must be 1 or more")
        require(self.limit <= MAX_EXAMPLES, f"`limit={self.limit}` must be at most {MAX_EXAMPLES:,}")
        has_lookahead = self.detector and "(?=" in "".join(self.detector.selectors)  # An example ends with its match.
        require(
            not has_lookahead, "`secrets` cannot look ahead here; match that text too, and name a group (?P<secret>…)"
        )

    @cached_property
    def detector(self) -> SecretDetector | None:
        """The detector for `secrets`, or None if suffixes are not secrets."""
        return SecretDetector(self.secrets) if self.secrets else None

    def get_segment_sizes(self) -> tuple[int, int, int]:
        """Return the size of a text segment, its left margin and its right margin, in characters."""
        left_margin = MAX_CHARACTERS_PER_TOKEN * (self.prefix_length + MARGIN_TOKENS)
        right_margin = MAX_CHARACTERS_PER_TOKEN * (self.suffix_length + MARGIN_TOKENS)
        size = MIN_SUFFIXES_PER_SEGMENT * right_margin
        return size, left_margin, max(right_margin, MAX_SECRET_LENGTH) if self.secrets else right_margin

    def iter_examples(self, segment: TextSegment, tokens: Tokens, tokenizer: TextTokenizer) -> Iterator[Example]:
        """Yield the examples in the `tokens` of `segment`.

        Each prefix starts with the model's BOS tokens, unless a chat template omits them.
        """
        token_ids = tokens.ids
        max_positions = tokenizer.checkpoint.max_length
        text_start = tokenizer.count_bos_tokens(token_ids)
        bos_ids = token_ids[:text_start] if segment.is_templated else np.array(tokenizer.bos_ids, np.int32)
        min_suffix_start = text_start if len(bos_ids) else text_start + 1  # A prefix cannot be empty.
        for start, end in self._find_suffix_ranges(segment, tokens, tokenizer, len(bos_ids) - text_start):
            start = max(start, min_suffix_start)
            full_prefix_length = start + len(bos_ids) if segment.has_answers else self.prefix_length
            # A suffix of any length is kept. One that leaves too few positions for a prefix is split.
            fits_model = end - start + min(full_prefix_length, max_positions / 4) <= max_positions
            max_suffix_length = end if fits_model else int(max_positions) // 2
            for part in split_range(max(0, end - start), max_suffix_length):
                suffix_start = start + part.start
                suffix = token_ids[suffix_start : start + part.stop].copy()
                prefix_length = int(min(max_positions - len(suffix), full_prefix_length + part.start))
                prefix_start = max(text_start, suffix_start - max(0, prefix_length - len(bos_ids)))
                prefix = np.concatenate([bos_ids, token_ids[prefix_start:suffix_start]])
                yield Example(prefix, suffix, segment.source, segment.offset + int(tokens.starts[prefix_start]))

    def _find_suffix_ranges(
        self, segment: TextSegment, tokens: Tokens, tokenizer: TextTokenizer, added_bos_count: int
    ) -> list[tuple[int, int]]:
        """Return the token range of each suffix in `segment`, before which `added_bos_count` tokens will be put."""
        if self.detector:
            start, end = (0, len(segment.text)) if segment.has_answers else segment.spans[0]
            secret_ranges = find_secret_spans(self.detector, segment.text, tokens, tokenizer)
            return [
                tokens.find_token_range(*secret_range)
                for secret_range in secret_ranges
                if start <= secret_range[0] < end
            ]
        if segment.has_answers:
            return [tokens.find_token_range(*span) for span in segment.spans]

        start, end = tokens.find_token_range(*segment.spans[0])
        token_count = len(tokens.ids)
        example_length = self.prefix_length + self.suffix_length
        if segment.spans[0][0] == 0:  # The segment starts its document.
            if token_count + added_bos_count < example_length:  # A short record is divided in the same proportion.
                prefix_length = (token_count + added_bos_count) * self.prefix_length // example_length
                return [(prefix_length - added_bos_count, token_count)]
            start = max(0, self.prefix_length - added_bos_count)
        # Suffixes are consecutive, so all text is covered. The last overlaps its predecessor to keep its full length.
        last_start = max(0, token_count - self.suffix_length)
        suffix_starts = {min(suffix_start, last_start) for suffix_start in range(start, end, self.suffix_length)}
        return [(suffix_start, suffix_start + self.suffix_length) for suffix_start in sorted(suffix_starts)]
