"""The two types of built-in rule, and the scanner that applies them.

A prefilter selects a few positions or lines, a regular expression proposes a candidate there, and a validator
decides. No full pattern runs over the whole text, and scanning takes linear time.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .normalization import is_word_character, normalize_text

SECRET_GROUP = "secret"  # If a pattern has a group with this name, the rest of its match is only context.
MIN_EMBEDDED_KEYWORD_LENGTH = 6  # A shorter keyword must start a word: `PGPASSWORD` is a label, and `hotel` is not.

type Span = tuple[int, int]
type Validator = Callable[[Any], Span | None]  # Maps a regular expression match to the secret's span, or rejects it.


class Match(NamedTuple):
    """A secret at `text[start:end]`."""

    start: int
    end: int
    kind: str  # For an unnamed user pattern, this is the pattern itself.


def get_secret_span(match: Any) -> Span:
    """Return the span of the `secret` group of `match`, or of the whole match if its pattern has no such group."""
    return match.span(SECRET_GROUP if SECRET_GROUP in match.re.groupindex else 0)


def build_predicate_validator(predicate: Callable[[str], bool]) -> Validator:
    """Build a validator that accepts a candidate whose text satisfies `predicate`."""

    def validate_candidate(match: Any) -> Span | None:
        start, end = get_secret_span(match)
        return (start, end) if predicate(match.string[start:end]) else None

    return validate_candidate


def build_longest_prefix_validator(*predicates: Callable[[str], bool]) -> Validator:
    """Build a validator for a number written in groups, which unrelated groups may follow.

    It accepts the longest run of leading groups that satisfies the first of `predicates` that any run satisfies.
    """

    def find_longest_valid_prefix(match: Any) -> Span | None:
        start, end = get_secret_span(match)
        candidate = match.string[start:end]
        group_ends = [group.end() for group in re.finditer(r"[^\W_]+", candidate)]
        for predicate in predicates:
            for length in reversed(group_ends):
                if predicate(candidate[:length]):
                    return start, start + length
        return None

    return find_longest_valid_prefix


@dataclass(frozen=True, eq=False)
class LineRule:
    """A rule whose `pattern` is searched in each line that `prefilter` matches."""

    kind: str
    prefilter: re.Pattern[str]
    pattern: Any  # Compiled by `re` or `regex`. It must not match a newline.
    validate: Validator = get_secret_span
    retry_inside: bool = False  # Whether a secret may start inside a rejected candidate. Needs a bounded `pattern`.


@dataclass(frozen=True, eq=False)
class KeywordRule:
    """A rule whose `pattern` is matched at each occurrence of one of `keywords`.

    A lowercase keyword matches in any case, and any other only as written. A space in a keyword also matches `_`,
    `-` or nothing.
    """

    kind: str
    keywords: Sequence[str]
    pattern: re.Pattern[str]
    validate: Validator = get_secret_span
    includes_keyword: bool = False  # Whether `pattern` starts at the keyword, instead of after it.


type DetectionRule = LineRule | KeywordRule


class RuleScanner:
    """Applies `rules` to texts. Where two matches overlap, that of the earlier rule is kept."""

    def __init__(self, rules: Sequence[DetectionRule]) -> None:
        from ahocorasick_rs import AhoCorasick

        self._rules = rules
        self._prefilters = {rule.prefilter for rule in rules if isinstance(rule, LineRule)}
        self._keywords = [
            (spelling, rule)
            for rule in rules
            if isinstance(rule, KeywordRule)
            for keyword in rule.keywords
            for spelling in dict.fromkeys(keyword.replace(" ", separator) for separator in (" ", "_", "-", ""))
        ]
        self._automaton = AhoCorasick([spelling.lower() for spelling, _ in self._keywords])

    def find_matches(self, text: str) -> list[Match]:
        """Return the non-overlapping matches in `text`, in the order of the rules."""
        text = normalize_text(text)
        positions = self._find_keyword_positions(text)
        lines = {prefilter: _find_matching_lines(prefilter, text) for prefilter in self._prefilters}
        if not positions and not any(lines.values()):
            return []

        matches = []
        is_claimed = bytearray(len(text))
        for rule in self._rules:
            if isinstance(rule, LineRule):
                spans = _apply_line_rule(rule, text, lines[rule.prefilter], is_claimed)
            else:
                spans = _apply_keyword_rule(rule, text, positions.get(rule, ()), is_claimed)
            for start, end in spans:
                is_claimed[start:end] = b"\1" * (end - start)
                matches.append(Match(start, end, rule.kind))
        return matches

    def _find_keyword_positions(self, text: str) -> dict[KeywordRule, list[int]]:
        """Return, for each rule with a keyword in `text`, the offsets at which to match its pattern."""
        positions = defaultdict(list)
        for index, start, end in self._automaton.find_matches_as_indexes(text.lower(), overlapping=True):
            spelling, rule = self._keywords[index]
            if not spelling.islower() and not text.startswith(spelling, start):
                continue
            if len(spelling) >= MIN_EMBEDDED_KEYWORD_LENGTH or _is_word_start(text, start):
                positions[rule].append(start if rule.includes_keyword else end)
        return positions


def _is_word_start(text: str, offset: int) -> bool:
    """Return whether `offset` starts a word of `text`, or a component of a camelCase identifier."""
    if offset == 0 or not is_word_character(text[offset]) or not is_word_character(text[offset - 1]):
        return True
    return text[offset].isupper() and not text[offset - 1].isupper()


def _find_matching_lines(prefilter: re.Pattern[str], text: str) -> list[Span]:
    """Return the span of each line of `text` in which `prefilter` matches."""
    lines = []
    line_end = 0
    while match := prefilter.search(text, line_end):
        line_start = text.rfind("\n", 0, match.start()) + 1
        line_end = text.find("\n", match.end())
        if line_end < 0:
            line_end = len(text)
        lines.append((line_start, line_end))
    return lines


def _apply_line_rule(rule: LineRule, text: str, lines: Sequence[Span], is_claimed: bytearray) -> Iterator[Span]:
    """Yield the spans that `rule` accepts in `lines` of `text`, except those that overlap a claimed character."""
    for position, line_end in lines:
        while match := rule.pattern.search(text, position, line_end):
            span = None if is_claimed[get_secret_span(match)[0]] else rule.validate(match)
            if span and is_claimed.find(1, *span) < 0:
                yield span
                position = span[1]
            else:
                position = match.start() + 1 if rule.retry_inside else match.end()


def _apply_keyword_rule(
    rule: KeywordRule, text: str, positions: Sequence[int], is_claimed: bytearray
) -> Iterator[Span]:
    """Yield the spans that `rule` accepts at `positions` of `text`, except those that overlap a claimed character."""
    for position in positions:
        match = rule.pattern.match(text, position)
        span = rule.validate(match) if match else None
        if span and is_claimed.find(1, *span) < 0:
            yield span
