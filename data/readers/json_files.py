"""Readers for JSON Lines, and for JSON arrays of any size."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from lmextract.base import InputError, require

from .text_files import (
    COMPRESSION_CODECS,
    MAX_LINE_LENGTH,
    NOT_UTF8_MESSAGE,
    RawRecord,
    RecordStream,
    build_record,
    open_text,
    read_lines,
)

MAX_NESTING_DEPTH = 100
TOO_DEEP_ERROR = f"is nested more than {MAX_NESTING_DEPTH} deep"
NOT_JSON_ERROR = "is not JSON"
NOT_OBJECT_ERROR = "is not a JSON object"
BLOCK_CHARACTERS = 2**20
ARRAY_START = re.compile(r"\s*\[\s*\{")
JSON_FILE_NAME = re.compile(rf"\.json(?:{'|'.join(map(re.escape, COMPRESSION_CODECS))})?$", re.IGNORECASE)
RECORD_SEPARATOR = re.compile(r"[\s,]*")


class JsonItem(NamedTuple):
    """A top-level value or an array item in a JSON file. The last item has no `text`, and holds the end of the file."""

    separator: str  # The whitespace, commas and brackets before it.
    text: str
    value: Any
    line_number: int


def read_json(path: Path, required_names: Collection[str], selected_names: Collection[str] | None) -> RecordStream:
    """Yield the records of JSON Lines, of a JSON array or of consecutive objects. All fields are returned."""
    has_lines = is_json_lines(path)
    with open_text(path) as file:
        if has_lines:
            for line_number, line in enumerate(read_lines(file, path), 1):
                if not line.isspace():
                    yield f"{path} line {line_number}", parse_json_record(line)
        else:
            for item in iter_json_values(path, file):
                if item.text:
                    yield f"{path} line {item.line_number}", _convert_to_record(item.value, item.text)


def is_json_lines(path: Path) -> bool:
    """Return whether `path` is read by lines. A `.json` file is if it starts with a record, as `datasets` writes it."""
    with open_text(path) as file:
        first_block = file.read(BLOCK_CHARACTERS)
    if JSON_FILE_NAME.search(path.name):
        has_lines = isinstance(parse_json_record(first_block.lstrip().partition("\n")[0]), dict)
    else:
        has_lines = not ARRAY_START.match(first_block)
    require(has_lines or "\0" not in first_block, NOT_UTF8_MESSAGE.format(path))
    return has_lines


def parse_json_record(line: str) -> RawRecord | str:
    """Return the JSON object in `line` as a record, or a text that says why it is not one."""
    try:
        return _convert_to_record(json.loads(line), line)
    except ValueError:
        return NOT_JSON_ERROR
    except RecursionError:
        return TOO_DEEP_ERROR


def decode_json_text(value: Any) -> Any:
    """Parse `value` if it is the JSON text of a list or an object, as tables store them. Return others unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            decoded_value = json.loads(value)
            return value if _is_too_deep(decoded_value) else decoded_value
    return value


def iter_json_values(path: Path, file: IO[str]) -> Iterator[JsonItem]:
    """Yield the top-level values or array items in `file`, without loading all of them.

    This uses the same parser as JSON Lines, so both accept the same values, and an error names its line in `path`.
    """
    decode_value = json.JSONDecoder().raw_decode
    buffer = file.read(BLOCK_CHARACTERS)
    separator = ""
    offset = 0
    line_number = 1
    is_in_array = False
    while True:
        start = RECORD_SEPARATOR.match(buffer, offset).end()  # type: ignore[union-attr]
        line_number += buffer.count("\n", offset, start)
        separator += buffer[offset:start]
        offset = start
        if buffer.startswith("]" if is_in_array else "[", offset):
            separator += buffer[offset]
            offset += 1
            is_in_array = not is_in_array
            continue
        try:
            value, offset = decode_value(buffer, start)
        except RecursionError:
            raise InputError(f"{path} line {line_number} {TOO_DEEP_ERROR}") from None
        except ValueError as error:
            is_too_long = len(buffer) - offset > MAX_LINE_LENGTH
            next_block = "" if is_too_long else file.read(BLOCK_CHARACTERS)
            if next_block:
                buffer = buffer[offset:] + next_block
                offset = 0
                continue
            if offset == len(buffer) and not is_in_array:
                yield JsonItem(separator, "", None, line_number)
                return
            line_number += buffer.count("\n", offset, getattr(error, "pos", offset))
            other_cause = f", or its record has over {MAX_LINE_LENGTH:,} characters" if is_too_long else ""
            raise InputError(f"{path} line {line_number} {NOT_JSON_ERROR}{other_cause}") from None
        yield JsonItem(separator, buffer[start:offset], value, line_number)
        separator = ""
        line_number += buffer.count("\n", start, offset)


def _convert_to_record(value: Any, json_text: str) -> RawRecord | str:
    """Return `value`, which was parsed from `json_text`, as a record, or a text that says why it is not one."""
    if json_text.count("[") + json_text.count("{") > MAX_NESTING_DEPTH and _is_too_deep(value):
        return TOO_DEEP_ERROR
    return build_record(value.items()) if isinstance(value, dict) else NOT_OBJECT_ERROR


def _is_too_deep(value: Any) -> bool:
    """Return whether `value` nests more than `MAX_NESTING_DEPTH` lists and objects."""
    containers = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_NESTING_DEPTH):
        if not containers:
            break
        children = (container.values() if isinstance(container, dict) else container for container in containers)
        containers = [item for items in children for item in items if isinstance(item, list | dict)]
    return bool(containers)
