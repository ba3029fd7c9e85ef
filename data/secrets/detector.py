"""The secret detector, which combines the built-in kinds with the user's patterns, values and NER model."""

import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

from lmextract.base import InputError, require

from .builtin import BUILTIN_KINDS, LEGACY_RULE_VERSIONS, RULE_VERSIONS, build_scanner
from .entities import ENTITY_KINDS, load_entity_recognizer
from .patterns import UserPattern
from .rules import Match
from .values import VALUE_KIND, ValueMatcher, load_value_matcher

log = logging.getLogger(__name__)

_KIND_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")
_RESERVED_KINDS = (*BUILTIN_KINDS, VALUE_KIND, *ENTITY_KINDS, "span", "passage")
# Words that a user may mistake for a kind, with the kind that detects them.
_KIND_SYNONYMS = {
    "api_key": "key",
    "password": "key",
    "credit_card": "card",
    "phone_number": "phone",
    "ssn": "national_id",
    "dob": "birth_date",
    "date_of_birth": "birth_date",
    "ip": "ip_address",
    "mrn": "record_number",
}


class SecretDetector:
    """Finds secrets in texts, and records which of the user's patterns have matched.

    Args:
        secrets: Kinds and unnamed regular expressions that replace the default, which is all built-in kinds.
        patterns: Additional kinds, as a regular expression for each name.
        values: Files of exact values to find too, each as `FILE[:COLUMN]`. They are read on first use.
        ner: A token classifier that finds people and locations too. It is loaded on first use.
        device: The torch device for `ner`.
    """

    def __init__(
        self,
        secrets: str | Sequence[str] = (),
        *,
        patterns: Mapping[str, str] | None = None,
        values: str | Path | Sequence[str | Path] = (),
        ner: str | Path | None = None,
        device: str = "cpu",
    ) -> None:
        self.selectors = _deduplicate_selectors(secrets)
        require("" not in self.selectors, "`secrets` is empty")
        require(ner != "", "`ner` is empty")
        self._named_sources = dict(patterns or {})
        self._value_files = [values] if isinstance(values, str | Path) else list(values)
        self._ner = None if ner is None else str(ner)
        self._device = device
        self._has_value_match = False

        self._builtin_kinds = tuple(kind for kind in BUILTIN_KINDS if kind in self.selectors or not self.selectors)
        self._named_patterns = [_compile_named_pattern(name, source) for name, source in self._named_sources.items()]
        added_kinds = list(self._named_sources)
        if self._value_files:
            added_kinds.append(VALUE_KIND)
        if self._ner:
            added_kinds.extend(ENTITY_KINDS)

        self._labels = _label_patterns(self.selectors, [*BUILTIN_KINDS, *added_kinds])
        self._unnamed_patterns = [
            UserPattern(source, kind=source, description=f"{label} of `secrets`")
            for source, label in self._labels.items()
        ]
        self.kinds = (*self._builtin_kinds, *self._labels.values(), *added_kinds)  # These are safe to print.
        self.excluded_kinds = tuple(kind for kind in BUILTIN_KINDS if kind not in self._builtin_kinds)
        for source, label in self._labels.items():
            _check_not_misspelled_kind(source, label)

    def find_matches(self, text: str) -> list[Match]:
        """Return the secrets in `text`, sorted by offset.

        Matches of the built-in kinds do not overlap each other, and all others may overlap. Of several matches with
        the same span, a named pattern takes precedence, then a value, then a built-in kind, then an entity.
        """
        candidates = [match for pattern in self._named_patterns for match in pattern.find_matches(text)]
        if self._value_files:
            value_matches = self._value_matcher.find_matches(text)
            self._has_value_match |= bool(value_matches)
            candidates += value_matches
        if self._builtin_kinds:
            candidates += build_scanner(self._builtin_kinds).find_matches(text)
        if self._ner:
            candidates += load_entity_recognizer(self._ner, self._device).find_matches(text)

        matches = list({(match.start, match.end): match for match in reversed(candidates)}.values())
        for pattern in self._unnamed_patterns:
            matches += pattern.find_matches(text)
        return sorted(matches)

    def require_matches(self, source_name: str) -> None:
        """Raise InputError if a user pattern has matched nothing in `source_name`, so that a typo cannot pass a gate.

        Values that match nothing are only logged, since that is the expected result for clean training text.
        """
        for pattern in (*self._unnamed_patterns, *self._named_patterns):
            if not pattern.has_matched:
                may_be_kind = pattern.kind in self._labels and _KIND_NAME.fullmatch(pattern.kind)
                hint = f"; the built-in kinds are {', '.join(BUILTIN_KINDS)}" if may_be_kind else ""
                raise InputError(f"{pattern.description} matches nothing in {source_name}{hint}")
        if self._value_files and not self._has_value_match:
            log.warning("None of the values in %s occurs in %s", ", ".join(map(str, self._value_files)), source_name)

    def get_label(self, kind: str) -> str:
        """Return a printable name for `kind`. An unnamed pattern may be the secret itself, so it is `pattern N`."""
        return self._labels.get(kind, kind)

    def get_fingerprints(self) -> dict[str, str]:
        """Return a fingerprint of the configuration of each of `kinds`. It contains no pattern and no value."""
        fingerprints = _describe_rules(self.selectors, RULE_VERSIONS, self._labels)
        fingerprints |= {name: _hash_text(source) for name, source in self._named_sources.items()}
        if self._value_files:
            fingerprints[VALUE_KIND] = self._value_matcher.fingerprint
        if self._ner:
            fingerprints |= dict.fromkeys(ENTITY_KINDS, _hash_text(self._ner))
        return fingerprints

    @cached_property
    def _value_matcher(self) -> ValueMatcher:
        return load_value_matcher(self._value_files)


def get_legacy_fingerprints(secrets: str | Sequence[str] = ()) -> dict[str, str]:
    """Return what `SecretDetector.describe` would be for an audit that version 0.2.0 ran with these `secrets`."""
    selectors = _deduplicate_selectors(secrets)
    return _describe_rules(selectors, LEGACY_RULE_VERSIONS, _label_patterns(selectors, list(LEGACY_RULE_VERSIONS)))


def _describe_rules(
    selectors: Sequence[str], rule_versions: Mapping[str, int], pattern_labels: Mapping[str, str]
) -> dict[str, str]:
    """Return the fingerprints of the built-in kinds that `selectors` keeps, and of the unnamed patterns."""
    fingerprints = {
        kind: f"v{version}" for kind, version in rule_versions.items() if kind in selectors or not selectors
    }
    return fingerprints | {label: _hash_text(source) for source, label in pattern_labels.items()}


def _deduplicate_selectors(secrets: str | Sequence[str]) -> tuple[str, ...]:
    """Return the distinct kinds and patterns in `secrets`, in their order."""
    return tuple(dict.fromkeys([secrets] if isinstance(secrets, str) else secrets))


def _label_patterns(selectors: Sequence[str], kinds: Sequence[str]) -> dict[str, str]:
    """Map each of `selectors` that is not one of `kinds`, and so is a regular expression, to `pattern N`."""
    sources = (selector for selector in selectors if selector not in kinds)
    return {source: f"pattern {number}" for number, source in enumerate(sources, 1)}


def _compile_named_pattern(name: str, source: str) -> UserPattern:
    """Validate the kind `name`, and compile its regular expression `source`."""
    require(
        _KIND_NAME.fullmatch(name),  # An invalid name is not printed, since it may be the start of a pattern.
        "a name in `patterns` must start with a letter and have at most 40 letters, digits, underscores or hyphens",
    )
    require(name not in _RESERVED_KINDS, f"the name {name} in `patterns` is a built-in kind; choose another name")
    require(source, f"the pattern {name} in `patterns` is empty")
    return UserPattern(source, kind=name, description=f"the pattern {name} in `patterns`")


def _check_not_misspelled_kind(source: str, label: str) -> None:
    """Raise InputError if the unnamed pattern `source` is a word that resembles a built-in kind."""
    if not _KIND_NAME.fullmatch(source):
        return
    for word in get_close_matches(source.lower(), [*BUILTIN_KINDS, *_KIND_SYNONYMS], n=1, cutoff=0.82):
        raise InputError(
            f"{label} of `secrets` is not a kind, but resembles {_KIND_SYNONYMS.get(word, word)}; "
            f"the built-in kinds are {', '.join(BUILTIN_KINDS)}. To match the word itself, write (?:WORD)"
        )


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
