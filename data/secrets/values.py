"""Whole-word matching of the exact values in the user's files."""

import hashlib
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from lmextract.base import require

from .normalization import is_word_character, normalize_text
from .rules import Match
from .value_files import ValueFile

log = logging.getLogger(__name__)

VALUE_KIND = "value"
MIN_VALUE_LENGTH = 3
MIN_NUMBER_LENGTH = 4
MIN_CJK_VALUE_LENGTH = 2
# The automaton holds only this many characters of each value, which bounds its size. A set lookup checks the rest.
INDEXED_PREFIX_LENGTH = 8
MISSING_VALUES = frozenset(["", "-", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "true", "false"])


class ValueMatcher:
    """Finds `values` as whole words. Case is ignored, except that a capitalized word does not match in lowercase."""

    def __init__(self, values: Iterable[str]) -> None:
        from ahocorasick_rs import AhoCorasick, Implementation

        self._values = set[str]()  # Case-folded.
        self._lowercase_words = set[str]()
        lengths_by_prefix = defaultdict[str, int](int)  # Bit n is set if a value with the prefix has n characters.
        for value in values:
            folded = _fold_text(value)
            self._values.add(folded)
            lengths_by_prefix[folded[:INDEXED_PREFIX_LENGTH]] |= 1 << len(folded)
            if value.isalpha() and value.islower():
                self._lowercase_words.add(folded)
        self._length_masks = list(lengths_by_prefix.values())
        self._automaton = AhoCorasick(
            lengths_by_prefix, store_patterns=False, implementation=Implementation.NoncontiguousNFA
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the set of values, which does not depend on their order or their files."""
        return hashlib.sha256("\n".join(sorted(self._values)).encode()).hexdigest()[:16]

    def find_matches(self, text: str) -> list[Match]:
        """Return the occurrences in `text`, except those that lie within the occurrence of a longer value."""
        folded = _fold_text(text)
        spans = []
        for prefix_index, start, _ in self._automaton.find_matches_as_indexes(folded, overlapping=True):
            if _is_inside_word(folded, start) and folded[start - 1] != "0":
                continue
            length_mask = self._length_masks[prefix_index]
            while length_mask:
                length = length_mask.bit_length() - 1
                length_mask ^= 1 << length
                if span := self._match_value(text, folded, start, start + length):
                    spans.append(span)
                    break

        matches: list[Match] = []
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            if not matches or end > matches[-1].end:
                matches.append(Match(start, end, VALUE_KIND))
        return matches

    def _match_value(self, text: str, folded: str, start: int, end: int) -> tuple[int, int] | None:
        """Return the span of `folded[start:end]` if it is a value and a whole word, and otherwise None.

        The span of a number includes its leading zeros in `text`, which a spreadsheet removes from the value.
        """
        candidate = folded[start:end]
        if end > len(folded) or candidate not in self._values or _is_inside_word(folded, end):
            return None
        if candidate.isalpha() and text[start:end].islower() and candidate not in self._lowercase_words:
            return None
        while candidate.isdigit() and start > 0 and folded[start - 1] == "0":
            start -= 1
        return None if _is_inside_word(folded, start) else (start, end)


def _fold_text(text: str) -> str:
    """Return `text` in lowercase with plain separators and with spaces for newlines, at the same length."""
    return normalize_text(text).lower().replace("\n", " ")


def _is_inside_word(text: str, offset: int) -> bool:
    """Return whether `offset` splits a word of `text`, or separates the two parts of a decimal number."""
    if not 0 < offset < len(text):
        return False
    if is_word_character(text[offset - 1]) and is_word_character(text[offset]):
        return True
    return any(
        point > 0 and text[point] == "." and text[point - 1].isdigit() and text[point + 1 : point + 2].isdigit()
        for point in (offset - 1, offset)
    )


def _is_too_short(value: str) -> bool:
    """Return whether `value` is so short that it would match, and be predicted, by chance."""
    if len(value) >= MIN_NUMBER_LENGTH:
        return False
    if not value.isalpha():
        return not any(map(str.isalpha, value)) or len(value) < MIN_VALUE_LENGTH
    return len(value) < (MIN_VALUE_LENGTH if is_word_character(value[0]) else MIN_CJK_VALUE_LENGTH)


def _read_usable_values(file: ValueFile) -> Iterable[str]:
    """Yield the values of `file` that are neither missing nor too short. Raise InputError if there is none."""
    usable_count = 0
    short_count = 0
    for cell in file.read_values():
        value = " ".join(cell.replace("\0", " ").split())
        if value.lower() in MISSING_VALUES:
            continue
        if _is_too_short(value):
            short_count += 1
        else:
            usable_count += 1
            yield value
            if not value.isascii():  # The text may encode accents differently.
                yield from (unicodedata.normalize(form, value) for form in ("NFC", "NFD"))
    minimum = f"{MIN_VALUE_LENGTH} characters or {MIN_NUMBER_LENGTH} digits"
    require(usable_count, f"{file.path} has no value of at least {minimum} for `values`")
    if short_count:
        log.warning("Values in %s that are shorter than %s are not sought: %s", file.path, minimum, f"{short_count:,}")


def load_value_matcher(arguments: Sequence[str | Path]) -> ValueMatcher:
    """Return the matcher for `arguments`, each `FILE[:COLUMN]`. It is reused until one of the files changes."""
    files = tuple(map(ValueFile.from_argument, arguments))
    statuses = (file.path.stat() for file in files)
    return _build_matcher(files, tuple((status.st_ino, status.st_mtime_ns, status.st_size) for status in statuses))


@lru_cache(maxsize=1)
def _build_matcher(files: tuple[ValueFile, ...], file_versions: object) -> ValueMatcher:
    """Build the matcher for `files`. `file_versions` is only part of the cache key."""
    return ValueMatcher(value for file in files for value in _read_usable_values(file))
