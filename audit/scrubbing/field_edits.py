"""Turns the overlapping matches in a field into disjoint edits."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from lmextract.data.rewriters import Field, FieldType, TextEdit
from lmextract.data.secrets import Match

from ..findings.passages import ALLOWLIST_MARGIN
from ..findings.phrase_matcher import PhraseMatcher
from .replacements import TEXT_KINDS, ReplacementGenerator

MASKED_NUMBER = "0"  # A number keeps its type, so that the file keeps its schema.

_UNCLAIMED_RUN = re.compile(b"\0+")
_WORDS = re.compile(r"[^\W_](?:.*[^\W_])?", re.DOTALL)
_TRIMMED = re.compile(r"\S(?:.*\S)?", re.DOTALL)


def resolve_overlaps(text: str, matches: Iterable[Match], allowlist: PhraseMatcher) -> list[Match]:
    """Return sorted, disjoint ranges of `text` that cover the letters and digits of all `matches`.

    A value takes precedence over the span or passage around it, so that it has the same replacement everywhere.
    The text in the `allowlist` is left out of spans and passages.
    """
    values = []
    findings: list[Match] = []
    for match in sorted(matches, key=lambda match: (match.start, -match.end)):
        if match.kind not in TEXT_KINDS:
            values.append(match)
        elif findings and match.start <= findings[-1].end:
            findings[-1] = findings[-1]._replace(end=max(match.end, findings[-1].end))
        else:
            findings.append(match)

    ranges = []
    is_claimed = bytearray(len(text))
    for start, end, kind in [*values, *findings]:
        if allowlist and kind in TEXT_KINDS:
            context_start = max(0, start - ALLOWLIST_MARGIN)
            is_allowed = allowlist.mask_matches(text[context_start : end + ALLOWLIST_MARGIN])
            np.frombuffer(is_claimed, bool)[start:end] |= is_allowed[start - context_start : end - context_start]
        for run in list(_UNCLAIMED_RUN.finditer(is_claimed, start, end)):
            content = _WORDS.search(text, *run.span())
            if run.span() == (start, end) and (kind not in TEXT_KINDS or not content):
                content = _TRIMMED.search(text, start, end)
            if content:
                ranges.append(Match(*content.span(), kind))
        is_claimed[start:end] = b"\1" * (end - start)
    return sorted(ranges)


def build_edits(field: Field, ranges: list[Match], generator: ReplacementGenerator, mask: bool) -> Iterator[TextEdit]:
    """Yield an edit for each of the disjoint `ranges` in `field`: its kind with `mask`, or else a random value."""
    if mask and ranges and field.type is FieldType.NUMBER:
        yield TextEdit(0, len(field.text), MASKED_NUMBER)
        return
    for start, end, kind in ranges:
        original = field.text[start:end]
        if not mask:
            yield TextEdit(start, end, generator.replace_text(original, kind))
            continue
        name = kind.upper().replace(" ", "_")
        if field.type is FieldType.KEY:  # The keys of an object must stay distinct.
            name += f"_{generator.compute_tag(original)}"
        yield TextEdit(start, end, f"[{name}]")
