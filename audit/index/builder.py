"""Reads sources into an index. This needs the model's tokenizer but not its weights."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol, Self, TypedDict

from lmextract.base import require
from lmextract.data import (
    PromptFormatter,
    ReadStats,
    Record,
    RecordSecrets,
    RenderedText,
    ReservoirSampler,
    SecretDetector,
    SkippedJson,
    Sources,
    Text,
    TextTokenizer,
    count_unread_fields,
    skip_reasons,
)

from .database import DocumentIndex, DocumentLocation, open_index
from .shared_prefixes import mark_shared_prefixes
from .tokenization import tokenize_documents

SAMPLE_SEGMENT_CHARACTERS = 8000  # `limit` counts this much of a text file as one record.
TRIAL_SEGMENT_CHARACTERS = 1000  # The same for the sample on which forms are compared. The identity hash depends on it.
TRIAL_RECORD_COUNT = 256


class FormGroup(NamedTuple):
    """The records of one source that have the same candidate forms. One form is chosen for all of them."""

    source: str
    forms: tuple[str, ...]


class UnreadSummary(TypedDict):
    """The entries of a summary or plan that describe the text that was not read."""

    skipped: dict[str, SkippedJson]
    unread_fields: dict[str, int]


class IndexSummary(UnreadSummary):
    """The entries of a summary that describe how the sources were read."""

    sampled: bool
    forms: list[dict[str, str]]
    openings: int


class Allowlist(Protocol):
    """Text that the user has declared harmless."""

    @property
    def texts(self) -> list[str]:
        """The allowed texts."""


class IndexBuilder:
    """A context manager that indexes sources, with each record in its most likely form until others are chosen."""

    def __init__(
        self,
        sources: Sources,
        tokenizer: TextTokenizer,
        finder: SecretDetector,
        output_directory: Path | None = None,
        limit: int | None = None,
        seed: int = 0,
        audited: "IndexBuilder | None" = None,
    ) -> None:
        """Prepare to read `sources`, except `output_directory`, or a sample of `limit` records chosen by `seed`.

        For control text, `audited` is the builder of the audited text, whose documents are left out.
        """
        self.sources = sources
        self.tokenizer = tokenizer
        self.detector = finder
        self.formatter = PromptFormatter(sources, tokenizer.checkpoint)
        self.chosen_forms: dict[FormGroup, str] = {}
        self.group_sizes = defaultdict[FormGroup, int](int)
        self.trial_samples = defaultdict[FormGroup, ReservoirSampler[Record]](
            lambda: ReservoirSampler(TRIAL_RECORD_COUNT, seed)
        )
        self._output_directory = output_directory
        self._limit = limit
        self._seed = seed
        self._audited = audited
        self._sample: list[Record] | None = None
        self._sample_stats = ReadStats()
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        # An error must pass through the index's context, which names the cause of a disk error.
        with ExitStack() as on_error:
            on_error.push(self._exit_stack)
            if self._limit:
                self._draw_sample(self._limit)
            self._build_index(is_first_pass=not self._limit)
            on_error.pop_all()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.__exit__(*exception_info)  # type: ignore[arg-type]

    def choose_forms(self, forms: Mapping[FormGroup, str], force_rebuild: bool = False) -> bool:
        """Read each group in its entry of `forms`, and return whether the index was rebuilt.

        The index is rebuilt only if a form changes, unless a rebuild is forced.
        """
        needs_rebuild = force_rebuild or any(self.chosen_forms[group] != form for group, form in forms.items())
        if needs_rebuild:
            self.chosen_forms |= forms
            self._exit_stack.close()
            self._build_index(is_first_pass=False)
        return needs_rebuild

    @property
    def token_count(self) -> int:
        """The number of tokens of all records in their chosen form, including copies."""
        return self.index.count_tokens()

    @property
    def record_count(self) -> int:
        """The number of records, including copies."""
        return self.index.count_records()

    def check_has_matches(self) -> None:
        """Raise InputError if a requested pattern or kind matched nothing, so that a typo cannot pass the gate."""
        self.detector.require_matches(str(self.sources))
        require(not self.detector.selectors or self.index.has_secrets(), f"`secrets` matches nothing in {self.sources}")

    def summarize_unread(self) -> UnreadSummary:
        """Return the counts of skipped text and of unread fields."""
        skipped = {reason: entry.to_json() for reason, entry in self.read_stats.skipped.items()}
        return {"skipped": skipped, "unread_fields": self.read_stats.unread_fields}

    def summarize_sources(self) -> IndexSummary:
        """Return what was skipped, the chosen forms and the number of excluded shared prefixes."""
        source_forms = dict.fromkeys((group.source, form) for group, form in self.chosen_forms.items())
        return {
            "sampled": self._sample is not None,
            **self.summarize_unread(),
            "forms": [{"source": source, "form": form} for source, form in source_forms],
            "openings": len(self.shared_prefixes),
        }

    def _iter_and_hash_records(self, stats: ReadStats) -> Iterator[Record]:
        """Yield all records, while computing the identity hash of the text and sampling it for the choice of forms."""
        hasher = hashlib.sha256()
        for stored_record in self.sources.read(stats, self._output_directory):
            for segment in stored_record.iter_segments(TRIAL_SEGMENT_CHARACTERS):
                hasher.update(_serialize_segment(segment))
                for record in self.formatter.decode_token_ids(segment, stats):
                    self._sample_for_trial(record)
                    if not stored_record.is_file:
                        yield record
            if stored_record.is_file:  # A text file is indexed whole, not in segments.
                yield stored_record
        self.digest = hasher.hexdigest()[:16]
        self.formatter.check_options_used()

    def _sample_for_trial(self, record: Record) -> None:
        """Count the size of `record` in its group, and offer it to the sample on which that group's form is chosen."""
        group = self._get_group(record)
        content_bytes = record.content.serialize()
        self.chosen_forms.setdefault(group, group.forms[0])
        self.group_sizes[group] += len(content_bytes)
        if len(group.forms) > 1:
            self.trial_samples[group].add_item(content_bytes, record)

    def _draw_sample(self, limit: int) -> None:
        """Survey all records, and keep a sample of `limit` records or text segments if there are more."""
        sampler = ReservoirSampler[Record](limit, self._seed)
        segment_count = 0
        for record in self._iter_and_hash_records(self._sample_stats):
            for segment in record.iter_segments(SAMPLE_SEGMENT_CHARACTERS):
                segment_count += 1
                sampler.add_item(b"%d" % segment_count, segment)
        if sampler.has_discarded:
            self._sample = [record for record, _ in sampler.get_items_in_input_order()]
            self._sample_stats.record_skipped_items(
                skip_reasons.EXCLUDED_BY_LIMIT, str(self.sources), segment_count - limit
            )

    def _build_index(self, is_first_pass: bool) -> None:
        """Create a new index of the records in their chosen forms. The first pass also surveys them."""
        self.index = self._exit_stack.enter_context(open_index())
        self.read_stats = ReadStats() if self._sample is None else self._sample_stats.copy()
        self.audited_copy_count = 0
        records: Iterable[Record]
        if is_first_pass:
            records = self._iter_and_hash_records(self.read_stats)
        else:
            records = self._sample or self.formatter.read_records(self.read_stats, self._output_directory)
        for entry_index, record in enumerate(records):
            self._add_record(entry_index, record)
        tokenize_documents(self.index, self.tokenizer)
        self.shared_prefixes = mark_shared_prefixes(self.index)

        cause = (
            "all of it is in the audited text too" if self.audited_copy_count else self.read_stats.describe_first_skip()
        )
        message = f"found no text to read in {self.sources}"
        require(self.token_count and self.index.count_chunks(), f"{message}; {cause}" if cause else message)

    def _add_record(self, entry_index: int, record: Record) -> None:
        """Add `record` in its chosen form and its variants, and in each other candidate form that shows a secret."""
        group = self._get_group(record)
        chosen_form = self.chosen_forms.get(group, group.forms[0])
        secrets = RecordSecrets(record, self.detector, self.read_stats)
        count_unread_fields(record, self.detector, self.read_stats)

        def add_rendering(
            rendering: RenderedText, form: str, is_chosen: bool = False, is_variant: bool = False
        ) -> None:
            occurrences = secrets.iter_occurrences(rendering)
            first_occurrence = next(occurrences, None)
            if self._audited and self._audited.index.has_rendering(rendering):
                self.audited_copy_count += is_chosen
            elif is_chosen or is_variant or first_occurrence:
                location, record_key = _locate_rendering(entry_index, record, rendering, form)
                all_occurrences = chain([first_occurrence], occurrences) if first_occurrence else ()
                self.index.add_rendering(rendering, form, is_chosen, location, all_occurrences, record_key, is_variant)

        # A template error counts even if another form was chosen, since that form may have won only for this reason.
        required_forms = {chosen_form, "chat"}
        rendered_forms = [form for form in group.forms if form in required_forms or secrets.may_have_secrets]
        for form in sorted(rendered_forms, key=lambda form: form != chosen_form):
            for rendering in self.formatter.render_record(
                record, form, self.read_stats if form in required_forms else ReadStats()
            ):
                add_rendering(rendering, form, is_chosen=form == chosen_form)
        for form, rendering in self.formatter.render_variants(record, chosen_form, self.read_stats):
            add_rendering(rendering, form, is_variant=True)
        if secrets.may_have_secrets and "chat" in group.forms and chosen_form in ("joined", "newline", "alpaca"):
            for rendering in self.formatter.render_served_prompts(record, "chat"):
                add_rendering(rendering, "served")
        secrets.count_unrendered_secrets()

    def _get_group(self, record: Record) -> FormGroup:
        return FormGroup(record.group, tuple(self.formatter.get_candidate_forms(record)))


def hash_sources(sources: Sources, output_directory: Path) -> str:
    """Return the identity hash that an audit in `output_directory` stores for `sources`. This needs no tokenizer."""
    hasher = hashlib.sha256()
    for record in sources.read(ReadStats(), output_directory):
        for segment in record.iter_segments(TRIAL_SEGMENT_CHARACTERS):
            hasher.update(_serialize_segment(segment))
    return hasher.hexdigest()[:16]


def _serialize_segment(segment: Record) -> bytes:
    """Return the bytes that `segment` adds to the identity hash of the text."""
    return b"".join(b"%d:" % len(content_bytes) + content_bytes for content_bytes in segment.serialize_contents())


def _locate_rendering(
    entry_index: int, record: Record, rendering: RenderedText, form: str
) -> tuple[DocumentLocation, int]:
    """Return the location of `rendering` and the key of its record. In the form `lines`, each line is a record."""
    offset = record.offset + rendering.offset
    if form == "lines":
        line_number = 1 + record.line_index + rendering.line_index
        return DocumentLocation(
            entry_index, record.source, line_number, record.id, offset
        ), rendering.text.compute_key()
    return DocumentLocation(entry_index, record.source, record.number, record.id, offset), record.get_key()


@contextmanager
def open_rendering_index(
    records: Sequence[Sequence[RenderedText]], tokenizer: TextTokenizer
) -> Iterator[DocumentIndex]:
    """Create a temporary, tokenized index of `records`, each of which is given as its renderings in one form."""
    with open_index() as index:
        for entry_index, renderings in enumerate(records):
            for rendering in renderings:
                index.add_rendering(
                    rendering, "", True, DocumentLocation(entry_index, "", entry_index, None, rendering.offset), ()
                )
        tokenize_documents(index, tokenizer)
        mark_shared_prefixes(index)
        yield index


def hash_reading_options(sources: Sources, allowlist: Allowlist) -> dict[str, str]:
    """Hash the rendering options of `sources` and the `allowlist`, to tell whether two audits tested the same."""
    template = sources.chat_template and list(Text(Path(sources.chat_template)).iter_blocks())
    form_options = [sources.form, template, sorted((sources.template_args or {}).items())]
    if sources.system:  # Stored audits have no such entry.
        form_options.append(sources.system)
    options = {"form": form_options, "allow": allowlist.texts}
    return {name: hashlib.sha256(ascii(value).encode()).hexdigest()[:16] for name, value in options.items()}
