"""Samples text segments from a stream of records, tokenizes only that sample, and samples its examples."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

from lmextract.base import atomic_write, require
from lmextract.engine import Checkpoint

from ..example_files import SUFFIX_TEXT_COLUMN, WHOLE_SOURCES_COLUMN
from ..readers import read_records
from ..sources import (
    Conversation,
    PromptCompletion,
    PromptFormatter,
    ReadStats,
    Record,
    ReservoirSampler,
    SkippedCount,
    Sources,
    TokenizedText,
    get_location_path,
    iter_windows,
    skip_reasons,
)
from ..tokenizer import TextTokenizer
from .segmentation import Cutting, Example, TextSegment

SEGMENTS_PER_BATCH = 64


@dataclass(frozen=True)
class BuildSummary:
    """The counts that `build_examples` returns."""

    examples: int
    documents: int  # Text files and records that were read.
    duplicates: int  # Further copies of the examples that were written.
    sampled: bool  # The text holds more examples than the limit.
    skipped: dict[str, SkippedCount]  # By reason.
    unread_fields: dict[str, int]  # The number of records in which each field was not read.
    forms: list[str]  # The forms in which the text was read.

    def to_json(self) -> dict[str, Any]:
        """Return the object that `data build --json` prints."""
        return {
            "examples": self.examples,
            "documents": self.documents,
            "duplicates": self.duplicates,
            "sampled": self.sampled,
            "skipped": {reason: entry.to_json() for reason, entry in self.skipped.items()},
            "unread_fields": self.unread_fields,
            "forms": self.forms,
        }


def build_examples(
    paths: Sequence[str | Path] | Sources,
    out: str | Path,
    checkpoint: Checkpoint,
    cutting: Cutting | None = None,
    seed: int = 0,
    field: str | None = None,
) -> BuildSummary:
    """Divide the text in `paths` into examples, and write them to the JSON Lines file `out` in a seeded order.

    `checkpoint` provides the tokenizer, and `cutting` the lengths. With `field`, only that field of a record is read.
    """
    sources = paths if isinstance(paths, Sources) else Sources(paths, field)
    output_path = Path(out)
    cutting = cutting or Cutting()
    _check_output_path(output_path, sources.paths)
    example_length = cutting.prefix_length + cutting.suffix_length
    require(
        example_length <= checkpoint.max_length,
        f"`prefix_length` and `suffix_length` add up to {example_length} tokens, but the model takes"
        f" {checkpoint.max_length}",
    )
    builder = _ExampleBuilder(TextTokenizer(checkpoint), PromptFormatter(sources, checkpoint), cutting)
    stats = builder.stats

    segment_sampler = ReservoirSampler[TextSegment | Record](cutting.limit, seed)
    source_files = set()
    for record in builder.formatter.read_records(stats, output_path):
        source_files.add(record.source)
        for key, segment in builder.iter_sampling_units(record):
            segment_sampler.add_item(key, segment)
    example_sampler = ReservoirSampler[Example](cutting.limit, seed)
    for example, count in builder.iter_examples(segment_sampler.get_items_in_input_order()):
        example_sampler.add_item(example.prefix.tobytes() + b"|" + example.suffix.tobytes(), example, count)

    examples = example_sampler.get_shuffled_items()
    cause = "`secrets` matches nothing" if cutting.secrets and stats.record_count else stats.describe_first_skip()
    require(examples, f"found no examples in {sources}; {cause or 'there is no text'}")
    builder.formatter.check_options_used()

    is_sampled = segment_sampler.has_discarded or example_sampler.has_discarded
    # An audit can read the sources again only if the examples name every file, and default options gave all the text.
    has_default_options = not cutting.secrets and sources == Sources(sources.paths)
    names_all_files = source_files == {get_location_path(example.source) for example, _ in examples}
    is_complete = has_default_options and names_all_files and not is_sampled and not stats.skipped
    _write_examples(output_path, examples, builder.tokenizer, is_complete)
    return BuildSummary(
        examples=len(examples),
        documents=stats.record_count,
        duplicates=sum(count - 1 for _, count in examples),
        sampled=is_sampled,
        skipped=stats.skipped,
        unread_fields=stats.unread_fields,
        forms=sorted(builder.used_forms),
    )


class _ExampleBuilder:
    """Turns records into examples. No model runs here, so each record is read in its most likely form."""

    def __init__(self, tokenizer: TextTokenizer, formatter: PromptFormatter, cutting: Cutting) -> None:
        tokenizer.tokenize(["a"])  # Reject a model without a tokenizer before any text is read.
        self.tokenizer = tokenizer
        self.formatter = formatter
        self.stats = ReadStats()
        self.used_forms: set[str] = set()
        self._cutting = cutting

    def iter_sampling_units(self, record: Record) -> Iterator[tuple[bytes, TextSegment | Record]]:
        """Yield the sampling key and each text segment of `record`.

        A chat, a pair or token ids are yielded as the record itself, so that they are rendered only if sampled.
        """
        form = self.formatter.get_candidate_forms(record)[0]
        self.used_forms.add(form)
        content = record.content
        detector = self._cutting.detector
        if isinstance(content, Conversation | PromptCompletion):
            if not detector or any(map(detector.find_matches, content.get_strings() + content.get_json_strings())):
                yield content.serialize(), record._replace(unread_fields={})
            return
        if isinstance(content, TokenizedText):
            if not detector or detector.find_matches(str(content.body)):
                yield content.serialize(), record._replace(unread_fields={})
            return
        for rendering in self.formatter.render_record(record, form, self.stats):
            for window in iter_windows(rendering.text.iter_blocks(), *self._cutting.get_segment_sizes()):
                if not detector or detector.find_matches(window.text):
                    key = f"(({window.start}, {window.end}),){window.text}".encode()  # Seeded samples depend on it.
                    offset = rendering.offset + window.offset
                    yield key, TextSegment(record.location, offset, window.text, ((window.start, window.end),))

    def iter_examples(self, sample: list[tuple[TextSegment | Record, int]]) -> Iterator[tuple[Example, int]]:
        """Yield the examples of each unit in `sample`, each with the number of copies of its unit."""
        segments = ((segment, count) for unit, count in sample for segment in self._render_segments(unit))
        for batch in batched(segments, SEGMENTS_PER_BATCH):
            encodings = self.tokenizer.tokenize(["" if segment.tokens else segment.text for segment, _ in batch])
            for (segment, count), tokens in zip(batch, encodings, strict=True):
                examples = list(self._cutting.iter_examples(segment, segment.tokens or tokens, self.tokenizer))
                if not examples and not self._cutting.secrets:
                    self.stats.record_skipped_items(skip_reasons.TEXT_TOO_SHORT, segment.source)
                for example in examples:
                    yield example, count

    def _render_segments(self, unit: TextSegment | Record) -> list[TextSegment]:
        """Return `unit` if it is a text segment, and otherwise each rendering of the record that can give a suffix."""
        if isinstance(unit, TextSegment):
            return [unit]
        form = self.formatter.get_candidate_forms(unit)[0]
        renderings = list(self.formatter.render_record(unit, form, self.stats))
        segments = []
        for rendering in renderings:
            (text,) = rendering.text.iter_blocks()
            has_answers = rendering.answers is not None
            spans = ((0, len(text)),) if rendering.answers is None else rendering.answers
            if spans or self._cutting.secrets:
                segments.append(
                    TextSegment(
                        unit.location,
                        rendering.offset,
                        text,
                        spans,
                        has_answers,
                        rendering.is_templated,
                        rendering.tokens,
                    )
                )
        if renderings and not segments:
            self.stats.record_skipped_items(skip_reasons.NO_ASSISTANT_TURN, unit.location)
        return segments


def _write_examples(
    path: Path, examples: list[tuple[Example, int]], tokenizer: TextTokenizer, is_complete: bool
) -> None:
    """Write each example and its number of copies to `path`. `is_complete` says that no source text is missing."""
    with atomic_write(path) as file:
        for example, count in examples:
            row = {
                "prefix": example.prefix.tolist(),
                "suffix": example.suffix.tolist(),
                "source": example.source,
                "offset": example.offset,
                "copies": count,
                SUFFIX_TEXT_COLUMN: tokenizer.decode(example.suffix),
                WHOLE_SOURCES_COLUMN: is_complete,
            }
            file.write(json.dumps(row, separators=(",", ":")).encode() + b"\n")


def _check_output_path(output_path: Path, source_paths: Sequence[Path]) -> None:
    """Raise InputError unless `output_path` is a `.jsonl` file that is new or holds earlier examples."""
    require(output_path.suffix.lower() == ".jsonl", f"`out={output_path}` must be a .jsonl file")
    if not output_path.exists():
        return
    is_source = any(path.exists() and output_path.samefile(path) for path in source_paths)
    require(not is_source, f"`out={output_path}` is also a source")
    _, first_record = next(read_records(output_path, []), ("", {SUFFIX_TEXT_COLUMN: ""}))
    require(
        SUFFIX_TEXT_COLUMN in first_record,
        f"`out={output_path}` exists, and data build did not write it; choose another",
    )
