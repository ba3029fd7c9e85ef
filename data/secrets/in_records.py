"""Detection of secrets in a record's raw text, and their location in each rendering of the record."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..sources import (
    Conversation,
    PromptCompletion,
    ReadStats,
    Record,
    RenderedText,
    Text,
    TokenizedText,
    iter_escaped_variants,
    iter_windows,
    skip_reasons,
)
from .detector import Match, SecretDetector

WINDOW_CHARACTERS = 2**20  # Characters of a text that are searched at once.
MARGIN_CHARACTERS = 2**18  # The length of the longest match in a text of several windows.
MIN_LONG_FIELD_LENGTH = 100


class Occurrence(NamedTuple):
    """A secret and its character range in a rendering."""

    start: int
    end: int
    text: str  # As the record stores it. The rendering may escape it.
    kind: str


class RecordSecrets:
    """Finds the secrets of `record` with `finder`, and counts in `stats` those that cannot be tested."""

    def __init__(self, record: Record, detector: SecretDetector, stats: ReadStats) -> None:
        self._record = record
        self._detector = detector
        self._stats = stats
        self._string_matches: list[tuple[str, list[Match]]] = []
        self._json_matches: list[tuple[str, list[Match]]] = []
        if isinstance(record.content, Conversation | PromptCompletion):
            self._string_matches = self._find_matches(record.content.get_strings())
            self._json_matches = self._find_matches(record.content.get_json_strings())
        self._unrendered_secrets = {
            text[match.start : match.end] for text, matches in self._string_matches for match in matches
        }

    @property
    def may_have_secrets(self) -> bool:
        """Whether a rendering can contain a secret. Plain text is searched only when it is rendered."""
        return isinstance(self._record.content, Text) or bool(self._string_matches or self._json_matches)

    def iter_occurrences(self, rendering: RenderedText) -> Iterator[Occurrence]:
        """Yield the secrets of the record that occur in `rendering`."""
        if isinstance(self._record.content, TokenizedText):
            yield from self._search_blocks([_blank_markup(self._record.content)])
        elif isinstance(self._record.content, Text):
            yield from self._search_blocks(rendering.text.iter_blocks())
        elif self.may_have_secrets:
            (rendered_text,) = rendering.text.iter_blocks()
            occurrences = list(_locate_matches(self._string_matches, rendered_text))
            self._unrendered_secrets.difference_update(occurrence.text for occurrence in occurrences)
            yield from occurrences
            for candidate in _locate_matches(self._json_matches, rendered_text):
                if not any(candidate.start < other.end and other.start < candidate.end for other in occurrences):
                    yield candidate

    def count_unrendered_secrets(self) -> None:
        """Count the secrets that occurred in no rendering as skipped. Call it after the last rendering."""
        if self._unrendered_secrets:
            self._stats.record_skipped_items(
                skip_reasons.SECRET_NOT_RENDERED, self._record.location, len(self._unrendered_secrets)
            )

    def _find_matches(self, texts: list[str]) -> list[tuple[str, list[Match]]]:
        """Return each of `texts` that contains a secret, with its matches."""
        return [(text, matches) for text in texts if (matches := self._detector.find_matches(text))]

    def _search_blocks(self, blocks: Iterable[str]) -> Iterator[Occurrence]:
        """Yield the secrets in the text that consists of `blocks`. Count a match that a window cuts as skipped."""
        for window in iter_windows(blocks, WINDOW_CHARACTERS, MARGIN_CHARACTERS, MARGIN_CHARACTERS):
            for start, end, kind in self._detector.find_matches(window.text):
                if not window.start <= start < window.end:
                    continue
                if window.end < end == len(window.text):
                    self._stats.record_skipped_items(skip_reasons.MATCH_TOO_LONG, self._record.location)
                else:
                    yield Occurrence(window.offset + start, window.offset + end, window.text[start:end], kind)


def count_unread_fields(record: Record, detector: SecretDetector, stats: ReadStats) -> None:
    """Count `record` as skipped if it has an unread field. A secret or a long text there has a reason of its own."""
    if not record.unread_fields:
        return
    has_secret_or_long_text = any(
        sum(map(len, texts)) >= MIN_LONG_FIELD_LENGTH or any(map(detector.find_matches, texts))
        for texts in record.unread_fields.values()
    )
    reason = skip_reasons.UNREAD_SECRET_OR_LONG_FIELD if has_secret_or_long_text else skip_reasons.UNREAD_FIELD
    stats.record_skipped_items(reason, record.location)


def _blank_markup(content: TokenizedText) -> str:
    """Return the text of `content` with newlines in place of its markup, so that no match spans a special token."""
    (text,) = content.iter_blocks()
    segments = []
    copied_end = 0
    for start, end in sorted(content.searched_spans):
        segments += ["\n" * (start - copied_end), text[max(start, copied_end) : end]]
        copied_end = max(copied_end, end)
    return "".join(segments)


def _locate_matches(matches_by_text: list[tuple[str, list[Match]]], rendered_text: str) -> Iterator[Occurrence]:
    """Locate each match in `rendered_text`: by the offset of its whole text if that occurs, and otherwise by itself."""
    for text, matches in matches_by_text:
        leading_whitespace = len(text) - len(text.lstrip())
        text_start = _find_delimited_substring(text.strip(), rendered_text)
        for start, end, kind in matches:
            secret = text[start:end]
            secret_start = text_start + start - leading_whitespace
            if text_start >= 0 and rendered_text.startswith(secret, secret_start):
                yield Occurrence(secret_start, secret_start + len(secret), secret, kind)
                continue
            for escaped_secret in iter_escaped_variants(secret.strip() or secret):
                secret_start = _find_delimited_substring(escaped_secret, rendered_text)
                if secret_start >= 0:
                    yield Occurrence(secret_start, secret_start + len(escaped_secret), secret, kind)
                    break


def _find_delimited_substring(substring: str, text: str) -> int:
    """Return the first offset of `substring` in `text` outside a longer word, or else its first offset, or -1."""
    first_offset = text.find(substring)
    offset = first_offset
    while offset >= 0:
        end = offset + len(substring)
        if not text[offset - 1 : offset].isalnum() and not text[end : end + 1].isalnum():
            return offset
        offset = text.find(substring, offset + 1)
    return first_offset
