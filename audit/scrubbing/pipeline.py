"""Scrubs sources in two passes: the first collects what is private, and the second replaces it in every record."""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from lmextract.base import InputError, atomic_write, require, wrap_errors
from lmextract.data import Sources, Text
from lmextract.data.rewriters import EditableRecord, Field, FieldType, rewrite_file
from lmextract.data.secrets import Match
from lmextract.data.sources.unread_fields import ID_FIELD, ROW_INDEX_FIELDS
from lmextract.storage import open_temporary_database

from ..config import Questions
from ..findings.phrase_matcher import PhraseMatcher
from ..result import Audit
from . import audit_findings
from .audit_findings import AuditFindings, open_audit
from .field_detection import FieldDetector, has_token_ids, is_structural, is_trivial_number
from .field_edits import build_edits, resolve_overlaps
from .layout import DATASETS_INDEX_FILES, SourceFile, check_output_directory, list_source_files, stage_directory
from .replacements import ReplacementGenerator
from .summary import ScrubSummary
from .term_index import TermIndex, encode_text, open_term_index

_SCHEMA = """
CREATE TABLE matches (record INTEGER, field INTEGER, start INTEGER, end INTEGER, kind TEXT);
CREATE INDEX matches_by_record ON matches (record);
CREATE TABLE written_records (hash BLOB PRIMARY KEY) WITHOUT ROWID;
"""


def scrub(
    sources: Sources | str | Path | Sequence[str | Path],
    output_directory: str | Path,
    audit: Audit | str | Path | None = None,
    *,
    mask: bool = False,
    deduplicate: bool = False,
    secrets: str | Sequence[str] | None = None,
    patterns: Mapping[str, str] | Sequence[str] = (),
    values: str | Path | Sequence[str | Path] = (),
    ner: str | Path | None = None,
    allow: str | Path | None = None,
) -> ScrubSummary:
    """Write a copy of `sources` to the new `output_directory`, with every detected value replaced in every field.

    Args:
        sources: Files and directories of training data. Each keeps its name, format and layout.
        output_directory: A directory that does not exist or is empty. It is complete or absent afterwards.
        audit: An audit or a probe of `sources`, or its directory. Its secrets, spans and passages are replaced too.
        mask: Whether to write the kind, such as `[EMAIL]`, instead of a random value of the same format.
        deduplicate: Whether to drop each record that equals an earlier one in all fields except its ids.
        secrets, patterns, values, ner, allow: The detector options, as in `Questions`.

    Raises:
        InputError: A file or a record cannot be read or scrubbed, or `audit` does not match `sources`.
    """
    sources = sources if isinstance(sources, Sources) else Sources(sources)
    output_directory = Path(output_directory)
    detector = Questions(secrets=secrets, patterns=patterns, values=values, ner=ner).build_detector()
    allowlist = PhraseMatcher.from_allowlist(allow)
    files, omitted_count = list_source_files(sources)
    check_output_directory(output_directory, sources)
    file_versions = _get_file_versions(files)
    opened_audit = None if audit is None else open_audit(audit, sources)
    summary = ScrubSummary(output_directory, omitted_count=omitted_count)

    with ExitStack() as stack:
        staging_directory = stack.enter_context(stage_directory(output_directory))
        connection = stack.enter_context(open_temporary_database(_SCHEMA + audit_findings.SCHEMA))
        terms = stack.enter_context(open_term_index())
        findings = None
        if opened_audit:
            fragments = stack.enter_context(open_term_index())
            findings = AuditFindings(opened_audit, [file.path for file in files], connection, terms, fragments)
            findings.load_tables(allowlist)
            summary.finding_count = findings.finding_count

        _Collector(sources, connection, terms, FieldDetector(detector, allowlist), findings).collect_matches(files)
        detector.require_matches(str(sources))
        writer = _Writer(sources, connection, terms, allowlist, mask, deduplicate, summary)
        writer.write_files(files, staging_directory)
        require(_get_file_versions(files) == file_versions, f"{sources} changed while it was being scrubbed")
    return summary


@dataclass
class _Collector:
    """The first pass. It stores the matches of each record in `connection`, and adds their text to `terms`."""

    sources: Sources
    connection: Connection
    terms: TermIndex
    detector: FieldDetector
    findings: AuditFindings | None

    def collect_matches(self, files: list[SourceFile]) -> None:
        """Visit every record of `files`. Raise InputError if one cannot be scrubbed."""
        record_indices = count()

        def visit_record(file_index: int, record: EditableRecord) -> bool:
            path = files[file_index].path
            if has_token_ids(record.fields):
                raise InputError(
                    f"{path} record {record.number} holds token ids such as input_ids, which cannot be scrubbed;"
                    " scrub the text, and tokenize it again"
                )
            matches = list(self._detect_values(path, record))
            if self.findings:
                matches += self.findings.locate_findings(file_index, record)
            record_index = next(record_indices)
            rows = [(record_index, field_index, *match) for field_index, match in matches]
            self.connection.executemany("INSERT INTO matches VALUES (?, ?, ?, ?, ?)", rows)
            return True

        for file_index, file in enumerate(files):
            if not _is_index_file(file):
                rewrite_file(file.path, None, partial(visit_record, file_index), self.sources)
        if self.findings:
            self.findings.finish()

    def _detect_values(self, path: Path, record: EditableRecord) -> Iterator[tuple[int, Match]]:
        """Yield the field index and the match of each value in `record` of `path`, and add the value to the terms."""
        for field_index, field in _iter_searchable_fields(record):
            for match in self.detector.find_values(field, is_text_file=record.window is not None):
                if not _starts_in_window(match, record):
                    continue
                is_cut = record.window and record.window.end < match.end == len(field.text)
                require(not is_cut, f"{path} has a match that is too long to be replaced")
                self.terms.add_term(field.text[match.start : match.end], match.kind)
                if field.type is not FieldType.JSON_TEXT:  # Its children are edited where the term occurs.
                    yield field_index, match


class _Writer:
    """The second pass. It replaces the stored matches and all occurrences of `terms`, and counts them in `summary`."""

    def __init__(
        self,
        sources: Sources,
        connection: Connection,
        terms: TermIndex,
        allowlist: PhraseMatcher,
        mask: bool,
        deduplicate: bool,
        summary: ScrubSummary,
    ) -> None:
        self._sources = sources
        self._connection = connection
        self._terms = terms
        self._allowlist = allowlist
        self._mask = mask
        self._deduplicate = deduplicate
        self._summary = summary
        self._generator = ReplacementGenerator(terms)
        self._record_indices = count()

    def write_files(self, files: list[SourceFile], output_directory: Path) -> None:
        """Write the scrubbed `files` below `output_directory`, in the order of the first pass."""
        summary = self._summary
        for file in files:
            output_path = output_directory / file.relative_path
            summary.file_count += 1
            if _is_index_file(file):
                with atomic_write(output_path) as output, file.path.open("rb") as source:
                    shutil.copyfileobj(source, output)
            elif self._sources.is_plain_text(file.path) and self._sources.form != "lines":
                self._write_text_file(file, output_path)
            else:
                rewrite_file(file.path, output_path, partial(self._edit_record, file), self._sources)

    def _write_text_file(self, file: SourceFile, output_path: Path) -> None:
        """Write a text `file`, which is one record however many windows it has, unless it is a duplicate."""
        summary = self._summary
        summary.record_count += 1
        if self._deduplicate and self._is_duplicate(Text(file.path).compute_key()):
            rewrite_file(file.path, None, lambda _: next(self._record_indices) < 0, self._sources)
            summary.file_count -= 1
            summary.duplicate_count += 1
            return
        replacement_count = summary.replacement_counts.total()
        rewrite_file(file.path, output_path, partial(self._edit_record, file), self._sources)
        summary.changed_record_count += summary.replacement_counts.total() > replacement_count

    def _edit_record(self, file: SourceFile, record: EditableRecord) -> bool:
        """Add the edits to the fields of `record` in `file`, and return whether it is kept."""
        record_index = next(self._record_indices)
        get_value = None if file.is_metadata else record.get_value
        if get_value:
            self._summary.record_count += 1
            if self._deduplicate and self._is_duplicate(_remove_ids(get_value())):
                self._summary.duplicate_count += 1
                return False

        matches_by_field = defaultdict[int, list[Match]](list)
        query = "SELECT field, start, end, kind FROM matches WHERE record = ?"
        for field_index, *match in self._connection.execute(query, [record_index]):
            matches_by_field[field_index].append(Match(*match))
        for field_index, field in _iter_searchable_fields(record):
            if field.type is not FieldType.JSON_TEXT:
                for term_match, _ in self._terms.find_terms(field.text):
                    if _starts_in_window(term_match, record):
                        matches_by_field[field_index].append(term_match)

        for field_index, matches in matches_by_field.items():
            field = record.fields[field_index]
            ranges = resolve_overlaps(field.text, matches, self._allowlist)
            field.edits += build_edits(field, ranges, self._generator, self._mask)
            self._summary.replacement_counts.update(match.kind for match in ranges)
        self._summary.changed_record_count += bool(get_value) and any(field.edits for field in record.fields)
        return True

    def _is_duplicate(self, value: Any) -> bool:
        """Return whether an earlier call received an equal `value`."""
        record_hash = hashlib.blake2b(encode_text(json.dumps(value, sort_keys=True, default=repr)), digest_size=16)
        query = "INSERT OR IGNORE INTO written_records VALUES (?)"
        return not self._connection.execute(query, [record_hash.digest()]).rowcount


def _iter_searchable_fields(record: EditableRecord) -> Iterator[tuple[int, Field]]:
    """Yield the index and the field of each field of `record` that can hold a private value."""
    for field_index, field in enumerate(record.fields):
        if field.text and not is_structural(field) and not is_trivial_number(field):
            yield field_index, field


def _starts_in_window(match: Match, record: EditableRecord) -> bool:
    """Return whether `match` belongs to `record`, and not to the context that it shares with another window."""
    return record.window is None or record.window.start <= match.start < record.window.end


def _remove_ids(value: Any) -> Any:
    """Return the record `value` without its ids and row indices, unless it has no other field."""
    if not isinstance(value, dict):
        return value
    names = {key: key.strip().lower() for key in value}
    kept_keys = [key for key, name in names.items() if name not in ROW_INDEX_FIELDS and not ID_FIELD.fullmatch(name)]
    return {key: value[key] for key in kept_keys} or value


def _is_index_file(file: SourceFile) -> bool:
    return file.is_metadata and file.path.name in DATASETS_INDEX_FILES


def _get_file_versions(files: list[SourceFile]) -> list[tuple[int, int]]:
    """Return the size and the modification time of each of `files`."""
    with wrap_errors("cannot read a source", OSError):
        return [(status.st_size, status.st_mtime_ns) for status in (file.path.stat() for file in files)]
