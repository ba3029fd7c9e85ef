"""Maps the rendered text of a finding to the fields of a record, without the tokenizer or the chat template.

A finding can cross turns, and a template can add markup, trim whitespace, escape JSON and drop reasoning. So the
comparison uses only letters and digits, and whatever part of the finding matches no field is taken to be markup.
"""

import json
import re
from collections.abc import Iterator, Mapping

from lmextract.data.secrets.normalization import is_word_character

from .term_index import fold_text

type FieldSpan = tuple[int, int, int]  # The index of a field, and a character range in its text.

NGRAM_LENGTH = 16  # A run of this many letters and digits that a field shares with a finding belongs to it.
MIN_OVERLAP_LENGTH = 2  # For a shorter run, where the finding starts in the end of a field or ends in its start.
MAX_WORD_LENGTH = 100  # A range is extended by at most this much to end at a word boundary.

_UNICODE_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_ALPHANUMERIC = re.compile(r"[^\W_]")


def locate_literal(text: str, field_texts: Mapping[int, str]) -> list[FieldSpan]:
    """Return the occurrences of `text` in `field_texts`: those that split no word, or else all of them."""
    spans = [
        (index, *match.span())
        for index, field_text in field_texts.items()
        if text in field_text
        for match in re.finditer(re.escape(text), field_text)
    ]
    return [span for span in spans if extend_to_words(field_texts[span[0]], *span[1:]) == span[1:]] or spans


def align_finding(text: str, field_texts: Mapping[int, str]) -> list[FieldSpan]:
    """Return the ranges of `field_texts` from which the finding `text` was rendered, or [] if there are none."""
    unescaped = _UNICODE_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)
    finding, finding_offsets = _extract_alphanumeric(unescaped)
    if not finding:
        return []
    fields = {index: _extract_alphanumeric(field_text) for index, field_text in field_texts.items()}
    is_covered = bytearray(len(finding))
    spans = []

    def add_match(index: int, field_start: int, length: int) -> None:
        offsets = fields[index][1]
        spans.append((index, offsets[field_start], offsets[field_start + length - 1] + 1))

    ngram_length = min(NGRAM_LENGTH, len(finding))
    ngrams = [finding[start : start + ngram_length] for start in range(len(finding) - ngram_length + 1)]
    finding_ngrams = set(ngrams)
    shared_ngrams = set[str]()
    for index, (field, _) in fields.items():
        for start, end in _find_shared_runs(field, finding_ngrams, ngram_length):
            add_match(index, start, end - start)
            shared_ngrams.update(field[offset : offset + ngram_length] for offset in range(start, end))
    for start, ngram in enumerate(ngrams):
        if ngram in shared_ngrams:
            is_covered[start : start + ngram_length] = b"\1" * ngram_length

    def is_word_boundary(position: int) -> bool:
        offset = finding_offsets[position] if position < len(finding) else 0
        return position == 0 or extend_to_words(unescaped, offset, offset) == (offset, offset)

    for index, (field, _) in fields.items():  # A short field can lie wholly inside the finding.
        if 0 < len(field) < ngram_length:
            ranges = (match.span() for match in re.finditer(field, finding))
            if any(0 in is_covered[a:b] and is_word_boundary(a) and is_word_boundary(b) for a, b in ranges):
                add_match(index, 0, len(field))

    for is_at_start in (True, False):
        if is_covered[0 if is_at_start else -1]:
            continue
        for length in range(ngram_length - 1, MIN_OVERLAP_LENGTH - 1, -1):
            if is_at_start:
                matches = [(i, len(f) - length) for i, (f, _) in fields.items() if f.endswith(finding[:length])]
            else:
                matches = [(index, 0) for index, (field, _) in fields.items() if field.startswith(finding[-length:])]
            for index, field_start in matches:
                add_match(index, field_start, length)
            if matches:
                break
    return spans


def extend_to_words(text: str, start: int, end: int) -> tuple[int, int]:
    """Extend the range from `start` to `end` so that it splits no word of `text`, as a token boundary can."""

    def is_inside_word(offset: int) -> bool:
        return 0 < offset < len(text) and is_word_character(text[offset - 1]) and is_word_character(text[offset])

    min_start = start - MAX_WORD_LENGTH
    max_end = end + MAX_WORD_LENGTH
    while start > min_start and is_inside_word(start):
        start -= 1
    while end < max_end and is_inside_word(end):
        end += 1
    return start, end


def _extract_alphanumeric(text: str) -> tuple[str, list[int]]:
    """Return the lowercase letters and digits of `text`, and the offset of each."""
    folded = fold_text(text)
    offsets = [match.start() for match in _ALPHANUMERIC.finditer(folded)]
    return "".join(folded[offset] for offset in offsets), offsets


def _find_shared_runs(text: str, ngrams: set[str], ngram_length: int) -> Iterator[tuple[int, int]]:
    """Yield the maximal ranges of `text` that the `ngrams` cover."""
    run_start = 0
    run_end = 0
    for start in range(len(text) - ngram_length + 1):
        if text[start : start + ngram_length] in ngrams:
            if start > run_end:
                if run_end:
                    yield run_start, run_end
                run_start = start
            run_end = start + ngram_length
    if run_end:
        yield run_start, run_end
