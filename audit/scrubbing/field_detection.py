"""Detection of private values in the fields of a record, where a key or a column name can be a value's label."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from lmextract.data import SecretDetector
from lmextract.data.rewriters import Field, FieldType
from lmextract.data.secrets import Match
from lmextract.data.sources.chat_renderer import STANDARD_ROLES
from lmextract.data.sources.contents import REASONING_FIELDS, TOOL_CALL_FIELDS
from lmextract.data.sources.messages import BODY_FIELDS, MEDIA_TYPES, ROLE_ALIASES
from lmextract.data.sources.record_parser import CONTENT_FIELDS, PAIR_FIELDS

from ..findings.phrase_matcher import PhraseMatcher

MAX_LABELED_LENGTH = 300  # A longer text is prose, whose key says nothing about it.
MIN_NUMBER_LENGTH = 4
CACHED_FIELD_COUNT = 4096
MIN_TOKEN_ID_COUNT = 8
MIN_TOKEN_ID_DIGITS = 3  # Class labels and masks have smaller numbers.

_TEXT_KEYS = frozenset([*CONTENT_FIELDS, *(answer for _, answer in PAIR_FIELDS), *REASONING_FIELDS, "system"])
_ENUMERATION_KEYS = "role", "from", "type"
# The keys and the enumerated values on which the shape of a record depends.
_SCHEMA_WORDS = frozenset(
    [
        *(*_TEXT_KEYS, *_ENUMERATION_KEYS, *BODY_FIELDS, *TOOL_CALL_FIELDS, *STANDARD_ROLES, *ROLE_ALIASES),
        *(*MEDIA_TYPES, "id", "name", "arguments", "tools", "history", "context", "tool_use", "tool_result"),
        *("object", "array", "string", "number", "integer", "boolean"),
    ]
)
_CREDENTIAL_KEY = re.compile("pass(?!port)|pw|secret|token|key|credential", re.IGNORECASE)
_RECORD_ID_KEY = re.compile(r"(?:(?:tool_)?(?:call|use)|conversation|message|parent|prompt|record)?_?(?:id|uuid|guid)")
_GENERATED_ID = re.compile(r"[0-9a-fA-F-]+|(?:call|toolu|chatcmpl|msg)[_-][\w-]+")
_TOKEN_ID_KEY = re.compile(r"(?:.*_)?(?:token_ids|tokens|labels|prefix|suffix|text)")


def is_structural(field: Field) -> bool:
    """Return whether `field` is a standard key, role or type, which is never replaced."""
    is_enumeration = field.labels and field.labels[-1].lower() in _ENUMERATION_KEYS
    return bool(field.type is FieldType.KEY or is_enumeration) and field.text.strip().lower() in _SCHEMA_WORDS


def is_trivial_number(field: Field) -> bool:
    """Return whether `field` is a fraction or a small integer, in which no value is searched for."""
    return field.type is FieldType.NUMBER and (len(field.text) < MIN_NUMBER_LENGTH or "." in field.text)


def has_token_ids(fields: Iterable[Field]) -> bool:
    """Return whether the `fields` of a record hold tokenized text, in which no detector can find a value."""
    counts = Counter[str]()
    for field in fields:
        if field.type is FieldType.NUMBER and field.labels:
            key = field.labels[-1].lower()
            if key.endswith("input_ids"):
                return True
            counts[key] += len(field.text) >= MIN_TOKEN_ID_DIGITS and field.text.isdigit()
    return any(count >= MIN_TOKEN_ID_COUNT and _TOKEN_ID_KEY.fullmatch(key) for key, count in counts.items())


def find_crlf_offsets(text: str) -> list[int]:
    """Return the offset of each CRLF of `text` in the same text with each line ending as one character."""
    return [match.start() - index for index, match in enumerate(re.finditer("\r\n", text))]


def restore_offset(offset: int, crlf_offsets: list[int]) -> int:
    """Convert an `offset` in text with one character per line ending to the text that had these `crlf_offsets`."""
    return offset + bisect_left(crlf_offsets, offset)


def _list_label_spellings(labels: tuple[str, ...]) -> list[str]:
    """Return the keys that say what a value is, given the innermost two `labels` above it.

    The outer key counts in `{"patient": {"id": …}}` and `{"phone": {"home": …}}`. Alone it cannot mark a password,
    since every string in an object of credentials would then be one.
    """
    spellings = ["_".join(labels)] if labels else []
    if len(labels) > 1 and not _CREDENTIAL_KEY.search(labels[0]):
        spellings.append(labels[0])
    return spellings


class FieldDetector:
    """Finds the values that `detector` recognizes in a field, except those in the `allowlist`."""

    def __init__(self, detector: SecretDetector, allowlist: PhraseMatcher) -> None:
        self._detector = detector
        self._allowlist = allowlist
        self._find_in_short_field = lru_cache(CACHED_FIELD_COUNT)(self._find_with_labels)

    def find_values(self, field: Field, is_text_file: bool) -> list[Match]:
        """Return the values in `field`, with printable kinds. An audit reads a text file with plain line endings."""
        text = field.text
        if is_text_file and "\r" in text:
            crlf_offsets = find_crlf_offsets(text)
            return [
                Match(restore_offset(start, crlf_offsets), restore_offset(end, crlf_offsets), kind)
                for start, end, kind in self._find_in_text(re.sub("\r\n?", "\n", text))
            ]
        if len(text) > MAX_LABELED_LENGTH:
            return self._find_in_text(text)
        has_label = field.labels and field.labels[-1].lower() not in _TEXT_KEYS
        return self._find_in_short_field(text, field.labels if has_label and not field.children else ())

    def _find_with_labels(self, text: str, labels: tuple[str, ...]) -> list[Match]:
        """Return the values in `text`, and those that are found when it is the JSON value of its `labels`."""
        matches = []
        quote = "'" if '"' in text else '"'
        for label in _list_label_spellings(labels):
            prefix = f'"{label}": {quote}'
            matches += [
                Match(start - len(prefix), end - len(prefix), kind)
                for start, end, kind in self._find_in_text(prefix + text + quote)
                if len(prefix) <= start and end <= len(prefix) + len(text)
            ]
        matches += self._find_in_text(text)
        if labels and _RECORD_ID_KEY.fullmatch(labels[-1].lower()) and _GENERATED_ID.fullmatch(text):
            matches = [match for match in matches if match.kind != "key"]  # It is random, but no credential.
        return list({(match.start, match.end): match for match in reversed(matches)}.values())

    def _find_in_text(self, text: str) -> list[Match]:
        return [
            Match(start, end, self._detector.get_label(kind))
            for start, end, kind in self._detector.find_matches(text)
            if not self._allowlist.contains_value(text[start:end])
        ]
