"""The findings and secrets of a stored audit, indexed by the records of the sources that hold them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from lmextract.base import InputError, require
from lmextract.data import Sources, escape_unprintable
from lmextract.data.rewriters import EditableRecord, Field, FieldType
from lmextract.data.secrets import Match
from lmextract.storage import parquet

from ..findings.phrase_matcher import PhraseMatcher
from ..index.builder import hash_sources
from ..result import Audit
from .alignment import FieldSpan, align_finding, extend_to_words, locate_literal
from .field_detection import find_crlf_offsets, is_structural, restore_offset
from .replacements import TEXT_KINDS
from .term_index import TermIndex, decode_text, encode_text

EXCERPT_WORDS = 16  # A part of a finding with this many words is searched for in all records.
MAX_FRAGMENT_FIELDS = 20  # A fragment of a finding that more distinct fields hold is common text, and is kept.
MIN_SAMPLED_PART_LENGTH = 16
ROWS_PER_BATCH = 64

SCHEMA = """
CREATE TABLE findings (id INTEGER PRIMARY KEY, text BLOB, kind TEXT);
CREATE TABLE locations (file INTEGER, record INTEGER, start INTEGER, end INTEGER, finding INTEGER);
CREATE INDEX locations_by_record ON locations (file, record);
CREATE INDEX locations_by_start ON locations (file, start);
CREATE TABLE located (finding INTEGER PRIMARY KEY);
CREATE TABLE fragment_fields (text BLOB, field_hash INTEGER, kind TEXT, PRIMARY KEY (text, field_hash)) WITHOUT ROWID;
"""

_WORD = re.compile(r"[^\W_]+")
_IDENTIFIER = re.compile(r"[a-z_][A-Za-z_]*")


class AuditFindings:
    """Locates the findings of `audit` in the records of `paths`, and adds what other records may share to `terms`.

    `connection` has the tables of `SCHEMA`, and `fragments` is an empty index for the parts of the findings.
    """

    def __init__(
        self, audit: Audit, paths: Sequence[Path], connection: Connection, terms: TermIndex, fragments: TermIndex
    ) -> None:
        self._audit = audit
        self._paths = paths
        self._connection = connection
        self._terms = terms
        self._fragments = fragments
        self._is_sampled = bool((audit.summary or {}).get("sampled"))
        self._max_length = 0
        self.finding_count = 0

    def load_tables(self, allowlist: PhraseMatcher) -> None:
        """Read the audit's findings and all its secrets, leaked or not, except those in the `allowlist`."""
        find_file = cache(lambda source: _find_matching_path(source, self._paths))
        get_label = cache(self._audit.label_kind)

        def add_finding(text: str, kind: str, locations: list[dict[str, Any]]) -> bool:
            if not text or allowlist.contains_value(text.strip()) or text.isspace():
                return False
            query = "INSERT INTO findings (text, kind) VALUES (?, ?)"
            finding_id = self._connection.execute(query, (encode_text(text), get_label(kind))).lastrowid
            for location in locations:
                file_index = find_file(location["source"])
                require(file_index is not None, f"the audit has a finding in {location['source']}, which is no source")
                row = file_index, location["record"], location.get("start"), location.get("end"), finding_id
                self._connection.execute("INSERT INTO locations VALUES (?, ?, ?, ?, ?)", row)
            self._max_length = max(self._max_length, len(text))
            if kind in TEXT_KINDS:
                for fragment in _iter_fragments(text):
                    self._fragments.add_term(fragment, kind)
            else:
                self._terms.add_term(text, get_label(kind))
            return True

        for row in _iter_rows(self._audit.path / "findings.parquet", ["text", "kind", "records"]):
            self.finding_count += add_finding(row["text"], row["kind"], row["records"])
        if self._audit.subject == "sources":
            for row in _iter_rows(self._audit.path / "secrets.parquet", ["text", "kind", "source", "record"]):
                add_finding(row["text"], row["kind"], [row])

    def locate_findings(self, file_index: int, record: EditableRecord) -> Iterator[tuple[int, Match]]:
        """Yield the field index and the range of each finding in `record`. Raise InputError if one is not there."""
        for field in record.fields:
            for (_, _, kind), fragment in self._fragments.find_terms(field.text):
                row = encode_text(fragment), hash(field.text), kind
                self._connection.execute("INSERT OR IGNORE INTO fragment_fields VALUES (?, ?, ?)", row)
        if record.window:
            yield from ((0, match) for match in self._locate_in_window(file_index, record))
        elif record.number:
            yield from self._locate_in_record(file_index, record)

    def finish(self) -> None:
        """Add the rare fragments to the terms. Raise InputError if a listed record was never visited."""
        query = """SELECT file, record FROM locations WHERE start IS NOT NULL
            AND finding NOT IN (SELECT finding FROM located) LIMIT 1"""
        for file_index, record_number in self._connection.execute(query):
            raise self._build_location_error(file_index, record_number)
        query = "SELECT text, kind FROM fragment_fields GROUP BY text HAVING count(*) <= ?"
        for data, kind in self._connection.execute(query, [MAX_FRAGMENT_FIELDS]):
            self._terms.add_term(decode_text(data), kind)

    def _locate_in_record(self, file_index: int, record: EditableRecord) -> Iterator[tuple[int, Match]]:
        """Yield the ranges of the findings that the audit lists for `record`, whose fields a form has rendered."""
        query = """SELECT id, text, kind, min(start) IS NULL FROM locations INDEXED BY locations_by_record
            JOIN findings ON id = finding WHERE file = ? AND record = ? GROUP BY id"""
        rows = self._connection.execute(query, (file_index, record.number)).fetchall()
        if not rows:
            return
        field_texts = {
            index: field.text
            for index, field in enumerate(record.fields)
            if field.type is not FieldType.JSON_TEXT and not is_structural(field)
        }
        for finding_id, data, kind, is_detection_site in rows:
            text = decode_text(data).strip()
            spans: list[FieldSpan] = locate_literal(text, field_texts)
            is_literal = bool(spans)
            spans = spans or align_finding(text, field_texts)
            if not spans:
                if kind in TEXT_KINDS or is_detection_site:
                    raise self._build_location_error(file_index, record.number)
                continue  # The text of a secret can also occur in a template's markup. `finish` checks the others.
            self._connection.execute("INSERT OR IGNORE INTO located VALUES (?)", [finding_id])
            for index, start, end in spans:
                field = record.fields[index]
                if kind not in TEXT_KINDS:
                    yield index, Match(start, end, kind)
                elif not _is_identifier_key(field):
                    start, end = extend_to_words(field.text, start, end)
                    # A sampled audit does not list all the records that hold a finding.
                    if is_literal or (self._is_sampled and end - start >= MIN_SAMPLED_PART_LENGTH):
                        self._add_excerpts(field.text[start:end], kind)
                    yield index, Match(start, end, kind)

    def _locate_in_window(self, file_index: int, record: EditableRecord) -> Iterator[Match]:
        """Yield the parts of the findings that lie in the window of a text file that `record` holds."""
        assert record.window
        raw_text = record.fields[0].text
        offset = record.window.offset
        query = """SELECT id, text, kind, record, start FROM locations INDEXED BY locations_by_start
            JOIN findings ON id = finding WHERE file = ? AND start BETWEEN ? AND ? AND end > ?"""
        bounds = offset - self._max_length, offset + len(raw_text), offset
        text = re.sub("\r\n?", "\n", raw_text)
        crlf_offsets = find_crlf_offsets(raw_text)
        for finding_id, data, kind, record_number, file_start in self._connection.execute(query, (file_index, *bounds)):
            finding = decode_text(data)
            finding_start = file_start - offset
            start = max(0, finding_start)
            end = min(len(text), finding_start + len(finding))
            if start >= end:
                continue
            if text[start:end] != finding[start - finding_start : end - finding_start]:
                if kind in TEXT_KINDS:
                    raise self._build_location_error(file_index, record_number)
                end = start  # A secret's range can include a token's leading space. It is among the terms.
            self._connection.execute("INSERT OR IGNORE INTO located VALUES (?)", [finding_id])
            start = max(restore_offset(start, crlf_offsets), record.window.start)
            end = restore_offset(end, crlf_offsets)
            if kind in TEXT_KINDS:
                end = min(end, record.window.end)
            if start < min(end, record.window.end):
                if kind in TEXT_KINDS:
                    start, end = extend_to_words(raw_text, start, end)
                    self._add_excerpts(raw_text[start:end], kind)
                yield Match(start, end, kind)

    def _add_excerpts(self, text: str, kind: str) -> None:
        """Add the located `text` of a finding to the terms, so that it is also replaced where no audit has read it."""
        words = list(_WORD.finditer(text))
        if len(words) > 1 or len(text) >= MIN_SAMPLED_PART_LENGTH:
            for token_span in _iter_excerpts(text, words, 2 * EXCERPT_WORDS, 2 * EXCERPT_WORDS - 1):
                self._terms.add_term(token_span, kind)

    def _build_location_error(self, file_index: int, record_number: int | None) -> InputError:
        return InputError(
            f"cannot locate a finding of the audit {self._audit.path} in {self._paths[file_index]} record"
            f" {record_number}; if it is text of the chat template, add it to `allow`"
        )


def open_audit(audit: Audit | str | Path, sources: Sources) -> Audit:
    """Open `audit` if it is a path. Raise InputError unless it is finished and has read `sources`, or some of them."""
    audit = audit if isinstance(audit, Audit) else Audit.open(audit)
    require(audit.summary, f"the {audit.label} in {audit.path} is unfinished; repeat its command to finish it")
    require(audit.has_findings, f"{audit.path} has read no training text, so it lists no findings to replace")
    indices = [_find_matching_path(name, sources.paths) for name in audit.sources["text"].split(", ")]
    audited_paths = tuple(sources.paths[index] for index in indices if index is not None)
    for paths in dict.fromkeys([audited_paths or sources.paths, sources.paths]):
        if hash_sources(replace(sources, paths=paths), audit.path) == audit.settings["text"]:
            return audit
    raise InputError(
        f"the {audit.label} in {audit.path} is of other text than {sources}; pass the sources that it read,"
        " with the same `field`, `ignore_fields` and `form`"
    )


def _find_matching_path(stored_path: str, paths: Sequence[Path]) -> int | None:
    """Return the index in `paths` of the file that an audit stored as `stored_path`, or None if that is ambiguous.

    The audit may have run in another directory, so the path with the most equal trailing components is chosen.
    """
    names = [escape_unprintable(str(path)) for path in paths]
    if stored_path in names:
        return names.index(stored_path)
    stored_parts = Path(stored_path).parts[::-1]
    comparisons = (map(str.__eq__, stored_parts, Path(name).absolute().parts[::-1]) for name in names)
    lengths = [sum(takewhile(bool, is_equal)) for is_equal in comparisons]
    return lengths.index(max(lengths)) if lengths.count(max(lengths)) == 1 else None


def _iter_rows(path: Path, columns: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the `columns` of each row of the audit's table `path`, with few rows in memory."""
    import pyarrow.parquet as pq

    with parquet.wrap_read_errors(path):
        for batch in pq.ParquetFile(path, page_checksum_verification=True).iter_batches(ROWS_PER_BATCH, None, columns):
            yield from batch.to_pylist()


def _iter_fragments(text: str) -> Iterator[str]:
    """Yield the parts of a finding's `text` that could leak from another record: long excerpts, names and addresses."""
    words = list(_WORD.finditer(text))
    if len(words) >= EXCERPT_WORDS:
        yield from _iter_excerpts(text, words, EXCERPT_WORDS, EXCERPT_WORDS // 4)
    for first, second in pairwise(words):
        is_name = (first[0].istitle() or first[0].isdigit()) and second[0].istitle() and len(second[0]) > 1
        if is_name and text[first.end() : second.start()] == " ":
            yield text[first.start() : second.end()]


def _iter_excerpts(text: str, words: list[re.Match[str]], word_count: int, step: int) -> Iterator[str]:
    """Cover `text`, which has these `words`, with excerpts of `word_count` words that start `step` words apart."""
    last_start = max(0, len(words) - word_count)
    for start in [*range(0, last_start, step), last_start] if words else []:
        excerpt_words = words[start : start + word_count]
        yield text[excerpt_words[0].start() : excerpt_words[-1].end()]


def _is_identifier_key(field: Field) -> bool:
    """Return whether `field` is a key such as the parameter name of a tool, which a finding leaves as it is."""
    return field.type is FieldType.KEY and bool(_IDENTIFIER.fullmatch(field.text))
