"""Selection of a reader by the extension of a file."""

from collections.abc import Collection
from itertools import islice
from pathlib import Path

from .columnar import open_parquet_file, read_arrow, read_parquet
from .delimited import read_csv, read_csv_rows
from .json_files import read_json
from .text_files import COMPRESSION_CODECS, RecordStream, open_text, read_lines

READERS = {
    ".jsonl": read_json,
    ".jsonlines": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
}


def get_format_extension(path: Path) -> str:
    """Return the lowercase extension of `path` without that of its compression, such as `.jsonl` for `a.jsonl.gz`."""
    extension = path.suffix.lower()
    return Path(path.stem).suffix.lower() if extension in COMPRESSION_CODECS else extension


def is_record_file(path: Path) -> bool:
    """Return whether the extension of `path` is that of a record format, and not of plain text."""
    return get_format_extension(path) in READERS


def read_records(path: Path, required_names: Collection[str], extra_names: Collection[str] | None = ()) -> RecordStream:
    """Yield the location and the fields of each record in `path`, or an error text in place of invalid fields.

    Field names are lowercase. A table must have a column among `required_names`. A reader may omit the columns that
    are in neither collection, unless `extra_names` is None. A file of an unknown format is read as JSON Lines.
    """
    reader = READERS.get(get_format_extension(path), read_json)
    selected_names = None if extra_names is None else [*required_names, *extra_names]
    return reader(path, required_names, selected_names)


def has_more_records(path: Path, limit: int) -> bool:
    """Return whether a quick count finds more than `limit` records in `path`. A CSV's titles and header count too."""
    reader = READERS[get_format_extension(path)]
    if reader is read_parquet:
        with open_parquet_file(path) as file:
            return bool(file.metadata.num_rows > limit)
    if get_format_extension(path) != ".json" and reader in (read_json, read_csv) and path.stat().st_size > 2 * limit:
        with open_text(path) as file:
            rows = read_csv_rows(path) if reader is read_csv else filter(str.strip, read_lines(file, path))
            return next(islice(rows, limit, None), None) is not None
    return False
