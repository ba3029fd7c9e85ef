"""Readers for files of examples: NumPy arrays of token ids, and records with a prefix and a suffix."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from lmextract.base import InputError, require, wrap_errors
from lmextract.engine import Checkpoint

from .ragged import RaggedArray, RaggedArrayBuilder
from .readers import RawRecord, get_format_extension, has_more_records, is_record_file, mask_field_names, read_records
from .tokenizer import TextTokenizer, escape_unprintable

MAX_TOKEN_ID = 2**31 - 1
MAX_EXAMPLES = 2_000_000
MAX_TOKENS = 500_000_000  # Per file. Each takes up to four bytes in memory.
MAX_FILE_BYTES = 2 * 10**9
TOKENIZER_CHECK_EXAMPLES = 20  # The suffix text of this many examples is compared with their token ids.

# Columns that `data build` writes beside the token ids.
SUFFIX_TEXT_COLUMN = "suffix_text"
WHOLE_SOURCES_COLUMN = (
    "whole"  # Whether the examples name every source, and those sources can be read with default options.
)

_TOKEN_ID_LIST = re.compile(r"\s*\[\s*[-+.\d][-+.\d,\s]*\]\s*")


class ExampleLocation(NamedTuple):
    """The source file and the character offset from which an example was built."""

    source: str
    offset: int | None


UNKNOWN_LOCATION = ExampleLocation("", None)


class ExampleFile(NamedTuple):
    """The content of a file of examples."""

    prefixes: Sequence[np.ndarray]
    suffixes: Sequence[np.ndarray] | None
    locations: list[ExampleLocation] | None = None
    source_coverage: str | None = None  # "whole" or "part" if `data build` wrote the file.


def read_examples(path: Path, checkpoint: Checkpoint | None) -> ExampleFile:
    """Read the examples in `path`. Text is tokenized for `checkpoint`, or for the default model if that is None."""
    if path.suffix.lower() == ".npy":
        return ExampleFile(_read_token_array(path), read_sibling_array(path, "suffix"))
    require(
        is_record_file(path) and not path.is_dir(),
        f"cannot read {path}: expected a .npy, .jsonl, .csv or .parquet file. `data build` makes one from plain text",
    )
    check_file_size(path)
    require(not has_more_records(path, MAX_EXAMPLES), f"{path} has more than {MAX_EXAMPLES:,} examples")
    return _read_example_records(
        path, TextTokenizer(checkpoint or Checkpoint()), check_tokenizer=checkpoint is not None
    )


def check_file_size(path: Path) -> None:
    """Raise InputError if the file at `path` is larger than `MAX_FILE_BYTES`."""
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} has more than {MAX_FILE_BYTES // 10**9}GB")


def read_sibling_array(prefix_path: Path, part: str) -> RaggedArray | None:
    """Read `x_{part}.npy` if `prefix_path` is `x_prefix.npy` and that sibling exists. Otherwise return None."""
    if not prefix_path.name.endswith("prefix.npy"):
        return None
    sibling_path = prefix_path.with_name(f"{prefix_path.name.removesuffix('prefix.npy')}{part}.npy")
    return _read_token_array(sibling_path) if sibling_path.exists() else None


def parse_token_ids(value: Any, description: str) -> np.ndarray:
    """Convert `value`, a list of token ids or its JSON text, to an array. Errors refer to it by `description`."""
    if isinstance(value, str):
        with wrap_errors(f"{description} is not a list of ids such as [3,6,9]", ValueError, RecursionError):
            value = json.loads(value)
    require(isinstance(value, list) and value, f"{description} must hold one or more tokens")
    if set(map(type, value)) != {int} or min(value) < 0 or max(value) > MAX_TOKEN_ID:
        invalid = next(item for item in value if type(item) is not int or not 0 <= item <= MAX_TOKEN_ID)
        is_printable = isinstance(invalid, int | float | None)  # Anything else may be private text.
        item_description = f"{invalid!r:.40}" if is_printable else "text or a list"
        raise InputError(f"{description} holds {item_description}, which is not a token id")
    return np.array(value, np.int32)


def _read_token_array(path: Path) -> RaggedArray:
    """Read and validate the `.npy` file at `path`, which holds token ids with the shape [examples, tokens]."""
    with wrap_errors(f"{path} is damaged or not a .npy file", OSError, ValueError, SyntaxError, TokenError):
        array = np.lib.format.open_memmap(path, mode="r")  # This checks the file size against the header first.
    require(array.ndim == 2 and array.size, f"{path} has shape {array.shape}; expected [examples, tokens]")
    require(array.dtype.kind in "iu", f"{path} holds {array.dtype} values; token ids are integers")
    require(len(array) <= MAX_EXAMPLES, f"{path} has more than {MAX_EXAMPLES:,} examples")
    require(array.size <= MAX_TOKENS, f"{path} has more than {MAX_TOKENS:,} tokens")
    for token_id in (int(array.min()), int(array.max())):
        require(0 <= token_id <= MAX_TOKEN_ID, f"{path} holds {token_id}, which is not a token id")
    return RaggedArray.from_sequences(array)


def _read_example_records(path: Path, tokenizer: TextTokenizer, check_tokenizer: bool) -> ExampleFile:
    """Read one example from each record in `path`, and encode any text with `tokenizer`.

    With `check_tokenizer`, raise InputError if `data build` wrote the token ids with another tokenizer.
    """
    prefixes = RaggedArrayBuilder()
    suffixes = RaggedArrayBuilder()
    locations = []
    source_coverage = None
    token_count = 0
    is_csv = get_format_extension(path) in (".csv", ".tsv")
    for location, record in read_records(
        path, ["prefix"], ["suffix", "source", "offset", SUFFIX_TEXT_COLUMN, WHOLE_SOURCES_COLUMN]
    ):
        if isinstance(record, str):
            raise InputError(f"{location} {record}")
        prefix, suffix = _encode_record(record, location, tokenizer, is_csv)
        token_count += len(prefix) + (0 if suffix is None else len(suffix))
        require(token_count <= MAX_TOKENS, f"{path} has more than {MAX_TOKENS:,} tokens")
        prefixes.append(prefix)
        require(len(prefixes) <= MAX_EXAMPLES, f"{path} has more than {MAX_EXAMPLES:,} examples")
        if SUFFIX_TEXT_COLUMN in record:
            source_coverage = (
                "whole" if record.get(WHOLE_SOURCES_COLUMN) is True and source_coverage != "part" else "part"
            )
        if suffix is not None:
            suffixes.append(suffix)
            if check_tokenizer and len(suffixes) <= TOKENIZER_CHECK_EXAMPLES and SUFFIX_TEXT_COLUMN in record:
                require(
                    tokenizer.decodes_to(suffix, record[SUFFIX_TEXT_COLUMN]),
                    f"{path} was built with another tokenizer than that of {tokenizer.checkpoint.name}",
                )
        require(len(suffixes) in (0, len(prefixes)), f"{location}: give a suffix for every example or for none")
        locations.append(_parse_source_location(record))
    has_locations = any(source for source, _ in locations)
    return ExampleFile(
        prefixes.build(), suffixes.build() or None, locations if has_locations else None, source_coverage
    )


def _parse_source_location(record: RawRecord) -> ExampleLocation:
    """Return the location in the `source` and `offset` fields of `record`. An invalid offset becomes None."""
    source = escape_unprintable(str(record.get("source") or ""))  # A file name need not be valid Unicode.
    if not source:
        return UNKNOWN_LOCATION
    offset = str(record.get("offset"))
    return ExampleLocation(source, int(offset) if re.fullmatch("[0-9]{1,18}", offset) else None)


def _encode_record(
    record: RawRecord, location: str, tokenizer: TextTokenizer, is_csv: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the token ids of the prefix and the optional suffix of `record`, each of which is text or a list of ids.

    With `is_csv`, a cell that looks like a list of ids is parsed as one. Errors refer to the record by `location`.
    """
    if "prefix" not in record:
        raise InputError(
            f"{location} has no prefix, but {mask_field_names(record)}. `data build` makes examples of text"
        )
    prefix_description = f"{location}: the prefix"
    suffix_description = f"{location}: the suffix"
    prefix = record["prefix"]
    suffix = None if record.get("suffix") == "" else record.get("suffix")
    if is_csv:
        prefix = _parse_csv_cell(prefix, prefix_description)
        suffix = _parse_csv_cell(suffix, suffix_description)
    require(prefix != "", f"{prefix_description} is empty")
    with wrap_errors(f"{location} is not valid text", TypeError):  # JSON can encode a lone surrogate.
        prefix, suffix = tokenizer.encode_pair(prefix, suffix)
    prefix_ids = parse_token_ids(prefix, prefix_description)
    return prefix_ids, None if suffix is None else parse_token_ids(suffix, suffix_description)


def _parse_csv_cell(cell: str | None, description: str) -> list[int] | str | None:
    """Return the token ids in `cell` if it looks like a list of numbers, and otherwise `cell` itself."""
    return parse_token_ids(cell, description).tolist() if _TOKEN_ID_LIST.fullmatch(cell or "") else cell
