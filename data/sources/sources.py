"""Reading of files and directories into records, with a count of what is not read."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from lmextract.base import InputError, require, require_utf8

from ..readers import (
    ARRAY_START,
    MAX_LISTED_NAMES,
    get_format_extension,
    is_record_file,
    normalize_field_name,
    parse_json_record,
    read_records,
)
from ..tokenizer import escape_unprintable
from . import skip_reasons
from .contents import Text, compute_record_key
from .json_values import dump_json
from .read_stats import ReadStats
from .record_parser import CHAT_FIELDS, CONTENT_FIELDS, TOKEN_ID_FIELDS, RecordParser, split_packed_sequences
from .records import Record
from .unread_fields import find_unread_fields, get_record_id

DATASETS_METADATA_FILE = re.compile(r"state\.json|dataset_info\.json|dataset_dict\.json|cache-\w+\.arrow")
SNIFFED_LINE_COUNT = 5


@dataclass(frozen=True)
class Sources:
    """Training text, and what is known about the form in which the model was trained on it.

    A file in `paths` must be readable. A file that is found in a directory is skipped and counted if it is not.
    """

    paths: Any  # One file or directory, or a list of them.
    field: str | None = None  # The only field to read of each record.
    form: str | None = None
    chat_template: str | Path | None = None  # A Jinja file that replaces the model's template.
    template_args: Mapping[str, Any] | None = None
    ignore_fields: str | Sequence[str] = ()  # Names or globs of fields that were not trained on.
    system: str | None = None  # A production system prompt, after which each chat is also read.

    reads_text_outside_ids: ClassVar[bool] = True  # Whether a record's text is read if its `input_ids` lack some of it.

    def __post_init__(self) -> None:
        paths = [self.paths] if isinstance(self.paths, str | Path) else self.paths
        ignore_fields = [self.ignore_fields] if isinstance(self.ignore_fields, str) else self.ignore_fields
        object.__setattr__(self, "paths", tuple(dict.fromkeys(map(Path, paths))))
        object.__setattr__(self, "field", self.field and normalize_field_name(self.field))
        object.__setattr__(self, "ignore_fields", tuple(map(normalize_field_name, ignore_fields)))
        require(self.paths, "there is no file or directory to read")
        require(not (self.field and self.is_ignored(self.field)), f"`ignore_fields` excludes `field={self.field}`")
        require(self.system != "", "`system` is empty")
        require_utf8(self.system or "", "`system`")

    def __str__(self) -> str:
        return ", ".join(map(str, self.paths))

    def is_ignored(self, name: str) -> bool:
        """Return whether `ignore_fields` excludes the field `name`."""
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in self.ignore_fields)

    @property
    def content_fields(self) -> list[str]:
        """The names of the fields of which a record needs at least one."""
        return [self.field] if self.field else [*CONTENT_FIELDS, *TOKEN_ID_FIELDS]

    def is_plain_text(self, path: Path) -> bool:
        """Return whether the file `path` is read as text: it has no record format, and starts with no JSON records.

        Read as plain text, such records would keep their escapes, and a model that leaks them would pass.
        """
        if is_record_file(path):
            return False
        first_block = next(Text(path).iter_blocks(), "")
        lines = list(islice(filter(str.strip, first_block.split("\n")), SNIFFED_LINE_COUNT))
        records = [record for record in map(parse_json_record, lines) if isinstance(record, dict)]
        if any(record.keys() & self.content_fields for record in records):
            return False
        is_json = ARRAY_START.match(first_block) or first_block.startswith('{"') or 0 < len(records) == len(lines)
        return not is_json or self.form == "whole"

    def read(self, stats: ReadStats, output_path: Path | None = None) -> Iterator[Record]:
        """Yield the records of all paths, and count in `stats` what is skipped.

        `output_path` is the file or directory that the command writes, which is not read.
        """
        for path in self.paths:
            require(os.path.isfile(path) or os.path.isdir(path), f"there is no file or directory {path}")
        reader = _RecordReader(self, stats)
        for path in self.paths:
            if not path.is_dir():
                yield from reader.read_file(path, str(path))
                continue
            for file_path in walk_directory(path, output_path and output_path.resolve(), stats):
                try:
                    yield from reader.read_file(file_path, str(path / f"*{get_format_extension(file_path)}"))
                except InputError as error:
                    stats.record_skipped_items(skip_reasons.UNREADABLE_FILE, str(error))
        reader.list_unknown_fields()


class _RecordReader:
    """Parses the files of one pass over `sources`, and updates `stats`."""

    def __init__(self, sources: Sources, stats: ReadStats) -> None:
        self._sources = sources
        self._stats = stats
        self._content_fields = sources.content_fields
        self._unknown_field_names: list[str] | None = None  # Those of the first record that has no text.

    def read_file(self, path: Path, group: str) -> Iterator[Record]:
        """Yield the contents of each record in the file `path`, or one record for a text file, as part of `group`."""
        source = escape_unprintable(str(path))
        group = escape_unprintable(group)
        text = Text(path, has_lines=True)
        if self._sources.is_plain_text(path):
            for _ in text.iter_blocks():  # Reject a binary file before any of it is used.
                pass
            self._stats.record_count += 1
            yield Record(source, 1, None, text, group, is_file=True)
            return
        for number, (location, fields) in enumerate(read_records(path, self._content_fields, None), 1):
            if isinstance(fields, str):
                self._stats.record_skipped_items(skip_reasons.INVALID_LINE.format(fields), location)
            else:
                for sequence_fields in split_packed_sequences(fields):
                    yield from self._parse_record(sequence_fields, source, number, group)

    def list_unknown_fields(self) -> None:
        """Add the printable field names of the first record without text to its location, once all are counted."""
        if self._unknown_field_names is not None:
            names = list(dict.fromkeys(map(self._stats.mask_field_name, self._unknown_field_names)))
            self._stats.skipped[skip_reasons.NO_TEXT].first += f", with {names[:MAX_LISTED_NAMES]}"

    def _parse_record(self, fields: dict[str, Any], source: str, number: int, group: str) -> Iterator[Record]:
        """Yield each content in the `fields` of record `number` of `source`. The first carries the unread fields."""
        sources = self._sources
        record_id = get_record_id(fields)
        if sources.ignore_fields:
            fields = {name: value for name, value in fields.items() if not sources.is_ignored(name)}
        parser = RecordParser(fields)
        contents = list(parser.iter_contents(sources.field))
        message_fields = {
            name: values for name, values in parser.get_unused_message_fields().items() if not sources.is_ignored(name)
        }
        unread_fields = find_unread_fields(parser.get_unused_fields() | message_fields, contents)
        if not contents:
            self._skip_record(fields, unread_fields, f"{source} record {number}")
            return

        key = compute_record_key(content.serialize() for content in contents)
        self._stats.record_count += 1
        self._stats.add_unread_fields(unread_fields, key)
        if sources.field:  # That excludes the other fields of the record, but not those of its messages.
            unread_fields = {name: texts for name, texts in unread_fields.items() if name in message_fields}
        for index, content in enumerate(contents):
            yield Record(source, number, record_id, content, group, {} if index else unread_fields, key)

    def _skip_record(self, fields: dict[str, Any], unread_fields: Mapping[str, list[str]], location: str) -> None:
        """Count the record at `location`, which has no content, as skipped unless its text is merely blank."""
        if any(isinstance(fields.get(name), str) for name in unread_fields.keys() & CHAT_FIELDS):
            self._stats.record_skipped_items(skip_reasons.INVALID_MESSAGES, location)
        elif unread_fields or not any(isinstance(fields.get(name), str) for name in self._content_fields):
            self._stats.record_skipped_items(skip_reasons.NO_TEXT, location)
            self._stats.track_field_names(fields, compute_record_key([dump_json(fields).encode()]))
            if self._unknown_field_names is None:
                self._unknown_field_names = list(fields)


def walk_directory(
    directory: Path, output_path: Path | None, stats: ReadStats, metadata_paths: list[Path] | None = None
) -> Iterator[Path]:
    """Yield the regular files below `directory` except `output_path`, and count the other entries in `stats`.

    The metadata and cache files of a saved dataset are appended to `metadata_paths` instead, if it is given.
    """

    def skip_directory(error: OSError) -> None:
        stats.record_skipped_items(skip_reasons.UNREADABLE_DIRECTORY, error.filename)

    for parent, directory_names, file_names in os.walk(directory, onerror=skip_directory):
        is_saved_dataset = "dataset_dict.json" in file_names or {"state.json", "dataset_info.json"} <= set(file_names)
        if is_saved_dataset:
            metadata_names = sorted(filter(DATASETS_METADATA_FILE.fullmatch, file_names))
            file_names = [name for name in file_names if name not in metadata_names]
            if metadata_paths is not None:
                metadata_paths += [Path(parent, name) for name in metadata_names]
        subdirectory_names = []
        for name in sorted(file_names) + sorted(directory_names):
            path = Path(parent, name)
            if Path(os.path.realpath(path)) == output_path:
                continue
            if name.startswith("."):
                stats.record_skipped_items(skip_reasons.HIDDEN_PATH, path)
            elif path.is_file():
                yield path
            elif path.is_symlink() or not path.is_dir():
                stats.record_skipped_items(skip_reasons.IRREGULAR_PATH, path)
            else:
                subdirectory_names.append(name)
        directory_names[:] = subdirectory_names
