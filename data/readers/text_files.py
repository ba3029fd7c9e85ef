"""Opening of text files and normalization of field names, which all readers share."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lmextract.base import InputError, wrap_errors

RawRecord = dict[str, Any]
# Each item is a location for messages, and the record there or a predicate such as "is not JSON". The predicates are
# part of the keys of `skipped` in stored summaries, so they must not be reworded.
type RecordStream = Iterator[tuple[str, RawRecord | str]]

MAX_LINE_LENGTH = 16_000_000  # Characters.
COMPRESSION_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
NOT_UTF8_MESSAGE = "cannot read {} as UTF-8 text; save it with that encoding, which a spreadsheet calls CSV UTF-8"
IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z_.-]{0,39}(_?\d)?")
MASKED_NAME = "…"
MAX_LISTED_NAMES = 20


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[IO[str]]:
    """Open the possibly compressed file `path` as UTF-8 text. Raise InputError if reading or decoding fails."""
    with wrap_errors(f"cannot read {path}", OSError):
        try:
            with io.TextIOWrapper(open_binary(path), "utf-8-sig", newline=newline) as file:
                yield file
        except UnicodeDecodeError:
            raise InputError(NOT_UTF8_MESSAGE.format(path)) from None


def open_binary(path: Path) -> Any:
    """Open `path` as a binary stream, which decompresses if the extension names a compression."""
    compression = COMPRESSION_CODECS.get(path.suffix.lower())
    if compression is None:
        return path.open("rb")
    import pyarrow as pa

    return pa.input_stream(path.open("rb"), compression, buffer_size=2**16)


def read_lines(file: IO[str], path: Path) -> Iterator[str]:
    """Yield the lines of `file`. Raise an InputError that names `path` for an overlong line or for UTF-16 text."""
    is_first_line = True
    while line := file.readline(MAX_LINE_LENGTH + 1):
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(f"{path} has a line of more than {MAX_LINE_LENGTH:,} characters")
        if is_first_line and "\0" in line:
            raise InputError(NOT_UTF8_MESSAGE.format(path))
        is_first_line = False
        yield line


def normalize_field_name(name: str) -> str:
    """Return the field name `name` in lowercase and without surrounding whitespace."""
    return name.strip().lower()


def build_record(fields: Iterable[tuple[str, Any]]) -> RawRecord:
    """Return `fields` by their normalized names. A repeated name gets a numeric suffix, so that no value is lost."""
    record: RawRecord = {}
    repeat_counts: Counter[str] | None = None
    for raw_name, value in fields:
        name = unique_name = normalize_field_name(raw_name)
        while unique_name in record:
            repeat_counts = repeat_counts or Counter()
            repeat_counts[name] += 1
            unique_name = f"{name}_{repeat_counts[name] + 1}"
        record[unique_name] = value
    return record


def is_identifier(name: str) -> bool:
    """Return whether `name` looks like the name of a field in a program, and not like data."""
    return IDENTIFIER.fullmatch(name) is not None


def mask_field_names(names: Iterable[str], allow_spaces: bool = False) -> list[str]:
    """Return the first `names` for a message. Mask those that are not identifiers, since they may be private text."""
    masked_names = (
        name if is_identifier(name.replace(" ", "_") if allow_spaces else name) else MASKED_NAME for name in names
    )
    return list(dict.fromkeys(masked_names))[:MAX_LISTED_NAMES]
