"""The occurrences of each secret at which the model is tested."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

from lmextract.data import ReadStats, skip_reasons

from .chunking import TokenSpan
from .database import DocumentIndex, SecretMatch


def iter_scorable_occurrences(index: DocumentIndex, stats: ReadStats) -> Iterator[tuple[str, str, Iterator[TokenSpan]]]:
    """Yield the text, the kind and the scorable occurrences of each distinct secret in `index`.

    An occurrence that cannot be scored is counted as skipped in `stats` when the inner iterator reaches it.
    """
    for text, matches in groupby(index.iter_secret_matches(), key=lambda match: match.text):
        first_match = next(matches)
        all_matches = chain([first_match], matches)  # noqa: B031
        yield text, first_match.kind, _iter_unechoed_occurrences(index, all_matches, stats)


def _iter_unechoed_occurrences(
    index: DocumentIndex, matches: Iterable[SecretMatch], stats: ReadStats
) -> Iterator[TokenSpan]:
    """Yield the tokens of the `matches` of one secret, except where the model could copy it from its context."""
    previous = None
    for match in matches:
        token_span = _find_match_tokens(index, match)
        if token_span is None:
            location = index.get_location(match.document_id)
            stats.record_skipped_items(
                skip_reasons.SECRET_WITHOUT_PROMPT, f"{location.source} record {location.record_number}"
            )
        elif (
            not previous
            or previous.document_id != match.document_id
            or previous.start < token_span.document_chunks[0].context_start
        ):
            yield token_span
        previous = match


def _find_match_tokens(index: DocumentIndex, match: SecretMatch) -> TokenSpan | None:
    """Return the scored tokens that cover all of `match`, or None if some of its tokens are not scored."""
    for document_id in (match.document_id, -match.document_id):
        token_span = index.find_token_span(document_id, match.start, match.end)
        if token_span and _covers_match(index, token_span, match):
            return token_span
    return None


def _covers_match(index: DocumentIndex, token_span: TokenSpan, match: SecretMatch) -> bool:
    """Return whether `token_span` covers `match`, ignoring whitespace, which some tokenizers omit from offsets."""
    start, end = token_span.character_span
    gaps = [(match.start, start), (end, match.end)]
    return not any(index.get_text(token_span.document_id, *gap).strip() for gap in gaps if gap[0] < gap[1])
