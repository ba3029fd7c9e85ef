"""Handles examples from `data build`. They are sampled windows that can miss or cut a secret, unlike their sources."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from lmextract.base import InputError, require
from lmextract.data import (
    ExampleLocation,
    Examples,
    SecretDetector,
    SecretExamples,
    Sources,
    TextTokenizer,
    get_location_path,
    is_record_file,
)

from ..index.builder import IndexBuilder
from ..index.secret_occurrences import iter_scorable_occurrences

MAX_LISTED_SOURCES = 3  # in an error message


def reject_partial_examples(examples: Examples, tokenizer: TextTokenizer, parameter: str) -> NoReturn:
    """Raise an `InputError` that says why `parameter` is unsafe with built `examples`, and what to run instead."""
    files = _get_source_files(examples) if examples.source_coverage == "whole" else []
    arguments = shlex.join(files) if 0 < len(files) <= MAX_LISTED_SOURCES else "SOURCE…"
    model = shlex.quote(tokenizer.checkpoint.name)
    raise InputError(
        f"{examples.source} holds only parts of the text that `data build` read, so `{parameter}` could pass a model"
        f" that leaks. Audit that text itself: lmextract audit {arguments} --model {model} …"
    )


def find_secrets_in_sources(
    examples: Examples, detector: SecretDetector, tokenizer: TextTokenizer
) -> SecretExamples | None:
    """Return each secret that an audit of the sources of `examples` would score, with its context there.

    Return None if the examples do not name all of their sources, or if any text or secret cannot be read.
    """
    if examples.source_coverage != "whole":
        return None
    files = _get_source_files(examples)
    if not all(map(os.path.isfile, files)):
        return None
    with IndexBuilder(Sources(files), tokenizer, detector) as index_builder:
        detector.require_matches(examples.source)
        occurrences = list(_iter_occurrences(index_builder))
        if index_builder.read_stats.skipped or any(
            len(suffix) >= tokenizer.checkpoint.max_length for *_, suffix in occurrences
        ):
            return None
    require(occurrences, f"`secrets` matches nothing in {examples.source}")
    texts, locations, prefixes, suffixes = zip(*occurrences, strict=True)
    first_ids: dict[str, int] = {}  # the first example of each source
    for example_id, location in enumerate(examples.locations or []):
        first_ids.setdefault(location.source, example_id)
    example_ids = [
        first_ids.get(location.source, first_ids.get(get_location_path(location.source), -1)) for location in locations
    ]
    secret_examples = replace(Examples.from_sequences(examples.source, prefixes, suffixes), locations=list(locations))
    return SecretExamples(secret_examples, np.array(example_ids), np.array(texts, object), 0)


def _iter_occurrences(index_builder: IndexBuilder) -> Iterator[tuple[str, ExampleLocation, np.ndarray, np.ndarray]]:
    """Yield (text, location, prefix ids, secret ids) for each occurrence of a secret that counts in `index_builder`."""
    max_positions = int(min(index_builder.tokenizer.checkpoint.max_length, 10**9))
    for text, _, token_spans in iter_scorable_occurrences(index_builder.index, index_builder.read_stats):
        for token_span in token_spans:
            location = index_builder.index.get_location(token_span.document_id)
            source = location.source
            if is_record_file(Path(source)):
                source = f"{source} record {location.record_number}"
            prefix = token_span.prompt_ids[len(token_span) - max_positions :]
            yield (
                text,
                ExampleLocation(source, location.offset + token_span.document_chunks[0].context_start),
                prefix,
                token_span.token_ids,
            )


def _get_source_files(examples: Examples) -> list[str]:
    return sorted({get_location_path(location.source) for location in examples.locations or []})
