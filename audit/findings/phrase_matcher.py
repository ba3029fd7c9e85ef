"""Matches known text while ignoring line breaks, punctuation and comment markers."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np

from lmextract.base import require
from lmextract.data import Text

# A match is a run of this many alphanumeric characters, or a whole line of the known text that has at least that many.
MIN_MATCH_LENGTH = 32
MIN_LINE_LENGTH = 12
MAX_ALLOWLIST_CHARACTERS = 10**6


class PhraseMatcher:
    """A matcher for the given `texts`. It is falsy if there are none."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.texts = list(texts)
        self._substrings: set[str] = set()
        self._short_lines: set[str] = set()
        for text in self.texts:
            normalized = _remove_non_alphanumeric(text)
            starts = range(len(normalized) - MIN_MATCH_LENGTH + 1)
            self._substrings.update(normalized[start : start + MIN_MATCH_LENGTH] for start in starts)
            lines = map(_remove_non_alphanumeric, text.splitlines())
            self._short_lines.update(line for line in lines if MIN_LINE_LENGTH <= len(line) < MIN_MATCH_LENGTH)

    @classmethod
    def from_allowlist(cls, path: str | Path | None) -> Self:
        """Build a matcher for the allowlist file at `path`, or an empty one if `path` is None."""
        if path is None:
            return cls()
        text = ""
        for block in Text(Path(path)).iter_blocks():
            text += block
            require(
                len(text) <= MAX_ALLOWLIST_CHARACTERS,
                f"`allow` {path} has over {MAX_ALLOWLIST_CHARACTERS:,} characters",
            )
        return cls([text] if text else [])

    def __bool__(self) -> bool:
        return bool(self.texts)

    def contains_value(self, secret: str) -> bool:
        """Return whether the known text contains `secret` whole, and not only as part of a longer value."""
        candidates = [text for text in self.texts if secret in text]
        return any(re.search(rf"(?<![\w.@+-]){re.escape(secret)}(?![\w@-]|\.\w)", text) for text in candidates)

    def mask_matches(self, text: str) -> np.ndarray:
        """Return a mask of the characters of `text` that match known text, including the adjacent punctuation."""
        normalized = _remove_non_alphanumeric(text)
        is_matched = np.zeros(len(normalized) + 2, bool)  # padded with False at both ends
        for start in range(len(normalized) - MIN_MATCH_LENGTH + 1):
            if normalized[start : start + MIN_MATCH_LENGTH] in self._substrings:
                is_matched[1 + start : 1 + start + MIN_MATCH_LENGTH] = True
        for line in self._short_lines:
            if line in normalized:
                for match in re.finditer(line, normalized):
                    is_matched[1 + match.start() : 1 + match.end()] = True
        is_alphanumeric = np.fromiter(map(str.isalnum, text), bool, len(text))
        previous_index = is_alphanumeric.cumsum()  # of the last alphanumeric character up to each position
        return is_matched[previous_index] | (~is_alphanumeric & is_matched[previous_index + 1])


def _remove_non_alphanumeric(text: str) -> str:
    return "".join(filter(str.isalnum, text))
