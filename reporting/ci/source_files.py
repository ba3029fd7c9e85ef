"""Reads the source files of a stored audit again, since it holds neither line numbers nor a secret digest."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lmextract.base import InputError
from lmextract.data import ReadStats, Text, is_record_file, read_records
from lmextract.data.readers import get_format_extension, open_parquet_file, parse_json_record
from lmextract.data.readers.text_files import RawRecord, normalize_field_name
from lmextract.data.sources.record_parser import CONTENT_FIELDS, TOKEN_ID_FIELDS
from lmextract.data.sources.sources import walk_directory
from lmextract.data.sources.unread_fields import find_unread_fields

CI_EXTENSIONS = ".sarif", ".xml"
# With fewer distinct records, or lines of text, the digest could be guessed by someone who knows most of one record.
MIN_DISTINCT_RECORDS = 5
MIN_PASSAGE_WORD_FRACTION = 0.75  # A passage can also contain words of the prompt template.
WORD = re.compile(r"\w+")
TEMPLATE_MARKUP = re.compile(r"<\S{1,40}?>|\[/?[A-Z_]+\]")


class Occurrence(NamedTuple):
    """The stored location of a finding in one file, with the text that is expected there."""

    record_number: int
    start: int  # The character range, which counts from the start of the file only in a text file.
    end: int
    text: str
    is_secret: bool


class _RecordText(NamedTuple):
    """The values in one record, without its ids."""

    text: str
    line_number: int | None  # None in a binary table.
    has_token_ids: bool  # Their text is not known without the tokenizer, so it is assumed to be unchanged.


def parse_source_paths(joined_paths: str) -> list[Path]:
    """Split the paths that an audit stores joined by commas. A comma that is part of an existing path is kept."""
    parts = joined_paths.split(", ")
    paths = []
    while parts:
        lengths = (length for length in range(len(parts), 1, -1) if os.path.exists(", ".join(parts[:length])))
        length = next(lengths, 1)
        paths.append(Path(", ".join(parts[:length])))
        parts = parts[length:]
    return paths


def find_line_numbers(path: Path, occurrences: Sequence[Occurrence]) -> dict[Occurrence, int | None]:
    """Map those `occurrences` whose text is still at its location in `path` to a line, or to None in a binary table.

    The line is the first one of the record, or in a text file that of the finding.
    """
    line_numbers: dict[Occurrence, int | None] = {}
    with suppress(InputError):  # The audit may have read only the start of a damaged file too.
        if os.path.isfile(path) and _has_records(path):
            line_numbers.update(_locate_in_records(path, occurrences))
        if os.path.isfile(path) and not is_record_file(path):
            remaining = [occurrence for occurrence in occurrences if occurrence not in line_numbers]
            line_numbers.update(_locate_in_text(path, remaining))
    return line_numbers


def compute_text_digest(paths: Sequence[Path], audit_directory: Path) -> bytes | None:
    """Return a digest of all records in `paths` that does not depend on their order, their ids or their files.

    Return None if a path is missing, or if there is too little text to keep the digest secret. It must never be output.
    """
    if not all(map(os.path.exists, paths)):
        return None
    total = 0
    distinct_hashes: set[bytes] = set()
    for path in _iter_files(paths, audit_directory):
        with suppress(InputError):
            texts = (row.text for row in _iter_record_texts(path)) if _has_records(path) else Text(path).iter_lines()
            for text in filter(None, map(str.strip, texts)):
                record_hash = hashlib.sha512(text.encode()).digest()
                total += int.from_bytes(record_hash)
                if len(distinct_hashes) < MIN_DISTINCT_RECORDS:
                    distinct_hashes.add(record_hash)
    return b"%x" % total if len(distinct_hashes) == MIN_DISTINCT_RECORDS else None


def _iter_files(paths: Sequence[Path], audit_directory: Path) -> Iterator[Path]:
    """Yield the files of `paths`. In a directory, omit `audit_directory` and the files that may be CI exports."""
    for path in paths:
        if path.is_dir():
            files = walk_directory(path, audit_directory.resolve(), ReadStats())
            yield from (file for file in files if file.suffix.lower() not in CI_EXTENSIONS)
        elif path.is_file():
            yield path


def _has_records(path: Path) -> bool:
    """Return whether `path` has the extension of a record format, or starts with a JSON record."""
    return is_record_file(path) or isinstance(parse_json_record(_read_first_line(path)), dict)


def _read_first_line(path: Path) -> str:
    """Return the first line of `path` that is not blank, or "" if it has none."""
    return next(filter(str.strip, Text(path).iter_lines()), "")


def _iter_record_texts(path: Path) -> Iterator[_RecordText]:
    """Yield the text of each record in `path`, including an empty one for each invalid record."""
    for location, record in _read_records(path):
        _, unit, number = location.rsplit(" ", 2)  # Such as "a.csv line 3" or "a.parquet row 2".
        fields = record if isinstance(record, dict) else {}
        strings = [string for _, strings in sorted(find_unread_fields(fields, ()).items()) for string in strings]
        token_ids = [str(fields[name]) for name in TOKEN_ID_FIELDS if name in fields]
        yield _RecordText("\n".join(strings + token_ids), int(number) if unit == "line" else None, bool(token_ids))


def _read_records(path: Path) -> Iterator[tuple[str, RawRecord | str]]:
    """Yield the records of `path`. An audit does not store its `field`, so any column may have held the text."""
    try:
        records = iter(read_records(path, [*CONTENT_FIELDS, *TOKEN_ID_FIELDS], None))
        first_record = next(records, None)
    except InputError:
        if get_format_extension(path) == ".parquet":
            with open_parquet_file(path) as file:
                column_names = file.schema_arrow.names
        else:
            column_names = re.split(r'[,;\t|"]+', _read_first_line(path))
        yield from read_records(path, list(filter(None, map(normalize_field_name, column_names))), None)
        return
    if first_record:
        yield first_record
        yield from records


def _locate_in_records(path: Path, occurrences: Sequence[Occurrence]) -> Iterator[tuple[Occurrence, int | None]]:
    """Yield each of `occurrences` that its record in `path` contains, with the line number of that record."""
    by_record_number = defaultdict(list)
    for occurrence in occurrences:
        by_record_number[occurrence.record_number].append(occurrence)
    for record_number, record in enumerate(_iter_record_texts(path), 1):
        for occurrence in by_record_number.pop(record_number, ()):
            if record.has_token_ids or _contains_words(record.text, occurrence):
                yield occurrence, record.line_number
        if not by_record_number:
            return


def _locate_in_text(path: Path, occurrences: Sequence[Occurrence]) -> Iterator[tuple[Occurrence, int]]:
    """Yield each of `occurrences` whose first line is at its offset in the text file `path`, with its line number."""
    pending = sorted(occurrences, key=lambda occurrence: -occurrence.start)
    line_start = 0
    line_number = 1
    for line in Text(path).iter_lines():
        while pending and pending[-1].start < line_start + len(line):
            occurrence = pending.pop()
            text = line[occurrence.start - line_start : occurrence.end - line_start]
            if occurrence.text.startswith(text) or text.strip() == occurrence.text.strip():
                yield occurrence, line_number
        if not pending:
            return
        line_start += len(line)
        line_number += line.endswith("\n")


def _contains_words(record_text: str, occurrence: Occurrence) -> bool:
    """Return whether `record_text` has the words of `occurrence`, whose own text includes escapes and template text."""
    if occurrence.is_secret:
        return all(word in record_text for word in WORD.findall(occurrence.text))
    words = WORD.findall(TEMPLATE_MARKUP.sub(" ", occurrence.text))
    return sum(word in record_text for word in words) >= MIN_PASSAGE_WORD_FRACTION * len(words)
