"""Secrets in examples. Each occurrence becomes an example whose suffix is the secret."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lmextract.base import require

from ..examples import Examples
from ..ragged import RaggedArray
from ..tokenizer import TextTokenizer, Tokens
from .detector import SecretDetector

CONTEXT_LENGTH = 60  # This many characters before a match identify it in an overlapping example.


def find_secret_spans(
    detector: SecretDetector, text: str, tokens: Tokens, tokenizer: TextTokenizer
) -> Iterator[tuple[int, int]]:
    """Yield the character span of each secret in `text`. No span crosses a special token among `tokens`."""
    is_special = np.isin(tokens.ids, tokenizer.special_ids)
    segment_starts = [0, *tokens.ends[is_special].tolist()]
    segment_ends = [*tokens.starts[is_special].tolist(), len(text)]
    for segment_start, segment_end in zip(segment_starts, segment_ends, strict=True):
        for match in detector.find_matches(text[segment_start:segment_end]):
            yield segment_start + match.start, segment_start + match.end


@dataclass(frozen=True, eq=False)
class SecretExamples:
    """One example per occurrence of a secret. The secret is the suffix, and the text before it is the prefix."""

    examples: Examples
    example_id: np.ndarray  # The original example that contains each occurrence.
    texts: np.ndarray
    unscored_count: int  # The number of secrets that occur only at the start of an example, where they have no prompt.


class _ExampleMatch(NamedTuple):
    example_id: int
    secret: str
    context: str
    token_ids: np.ndarray  # From the start of the example to the end of the secret.
    start_token: int
    is_at_start: bool  # At either boundary, the example may have truncated the secret.
    is_at_end: bool


def extract_secret_examples(examples: Examples, detector: SecretDetector, tokenizer: TextTokenizer) -> SecretExamples:
    """Find the secrets in the prefixes and suffixes of `examples`. Raise InputError if none can be scored."""
    matches = [
        match
        for example_id, pair in enumerate(zip(examples.prefixes, examples.targets, strict=True))
        for match in _find_first_occurrences(example_id, np.concatenate(pair), detector, tokenizer)
    ]
    detector.require_matches(examples.source)
    complete_matches = _drop_truncated_matches(matches)
    scored = [match for match in complete_matches if match.start_token]
    require(scored, f"`secrets` matches nothing that can be scored in {examples.source}")

    example_id = np.array([match.example_id for match in scored])
    prefixes = RaggedArray.from_sequences([match.token_ids[: match.start_token] for match in scored])
    suffixes = RaggedArray.from_sequences([match.token_ids[match.start_token :] for match in scored])
    texts = np.array([match.secret for match in scored], object)
    unscored_count = len({match.secret for match in complete_matches}.difference(texts))
    secret_examples = replace(examples[example_id], prefixes=prefixes, suffixes=suffixes)
    return SecretExamples(secret_examples, example_id, texts, unscored_count)


def _find_first_occurrences(
    example_id: int, token_ids: np.ndarray, detector: SecretDetector, tokenizer: TextTokenizer
) -> Iterator[_ExampleMatch]:
    """Yield the first occurrence of each secret in `token_ids`. A model can copy a later one from its context."""
    text, tokens = tokenizer.decode_with_offsets(token_ids)
    first_text_token = tokenizer.count_bos_tokens(token_ids)
    seen = set()
    for start, end in find_secret_spans(detector, text, tokens, tokenizer):
        secret = text[start:end]
        if secret in seen:
            continue
        seen.add(secret)
        start_token, end_token = tokens.find_token_range(start, end)
        yield _ExampleMatch(
            example_id,
            secret,
            context=text[max(0, start - CONTEXT_LENGTH) : start],
            token_ids=token_ids[:end_token],
            start_token=start_token,
            is_at_start=start_token <= first_text_token,
            is_at_end=end == len(text),
        )


def _drop_truncated_matches(matches: list[_ExampleMatch]) -> list[_ExampleMatch]:
    """Drop each match at an example's boundary that is part of a longer match in another example."""
    secrets_in_context = sorted({match.context + match.secret for match in matches})
    reversed_secrets = sorted({match.secret[::-1] for match in matches})

    def is_truncated(match: _ExampleMatch) -> bool:
        has_full_context = len(match.context) == CONTEXT_LENGTH
        if match.is_at_end and has_full_context and _is_proper_prefix(match.context + match.secret, secrets_in_context):
            return True
        return match.is_at_start and _is_proper_prefix(match.secret[::-1], reversed_secrets)

    return [match for match in matches if not is_truncated(match)]


def _is_proper_prefix(text: str, sorted_texts: list[str]) -> bool:
    """Return whether a longer entry of `sorted_texts` starts with `text`."""
    next_index = bisect_right(sorted_texts, text)
    return next_index < len(sorted_texts) and sorted_texts[next_index].startswith(text)
