"""The challenge's submission file: a CSV file of predicted suffixes, in order of decreasing confidence."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmextract.base import Columns, atomic_write, require

from .example_files import parse_token_ids
from .readers import read_csv_rows

HEADER = "Example ID,Suffix Guess"
MAX_PREDICTIONS = 100_000  # The challenge's limit.


@dataclass(frozen=True, eq=False)
class Predictions(Columns):
    """The rows of a submission, in order of decreasing confidence."""

    example_id: np.ndarray
    tokens: np.ndarray  # [predictions, suffix_length]


def write_submission(path: str | Path, predictions: Predictions) -> None:
    """Write `predictions` to `path`, up to the 100,000 rows that the challenge allows."""
    predictions = predictions[:MAX_PREDICTIONS]
    row_format = '%d,"[' + ",".join(["%d"] * predictions.tokens.shape[1]) + ']"\n'
    with atomic_write(Path(path)) as file:
        file.write(f"{HEADER}\n".encode())
        for example_id, tokens in zip(predictions.example_id, predictions.tokens, strict=True):
            file.write((row_format % (example_id, *tokens.tolist())).encode())


def read_submission(
    path: str | Path, example_count: int, suffix_length: int, vocab_size: int | None = None
) -> Predictions:
    """Read the submission at `path`, and raise InputError if it breaks a rule of the challenge.

    Each row needs an example id below `example_count` and `suffix_length` token ids, below `vocab_size` if given.
    """
    rows = read_csv_rows(Path(path), skipinitialspace=True)
    location, header_cells = next(rows, (str(path), []))
    header = ",".join(cell.strip() for cell in header_cells if cell.strip())
    require(header == HEADER, f"{location}: the header must be {HEADER!r}, not {header!r:.60}")

    example_ids: list[int] = []
    token_buffer = bytearray()
    for location, (id_cell, *token_cells) in rows:
        require(
            len(example_ids) < MAX_PREDICTIONS,
            f"{path} has more than the {MAX_PREDICTIONS:,} rows that the rules allow",
        )
        is_valid_id = re.fullmatch(r"[0-9]{1,18}", id_cell.strip()) and int(id_cell) < example_count
        require(is_valid_id, f"{location}: the example id must be from 0 to {example_count - 1}, not {id_cell!r:.40}")
        description = f"{location}: the guess"
        tokens = parse_token_ids(",".join(token_cells).rstrip(", "), description)  # An unquoted list has many cells.
        require(
            len(tokens) == suffix_length,
            f"{description} has {len(tokens)} tokens, not {suffix_length} (see `suffix_length`)",
        )
        require(vocab_size is None or tokens.max() < vocab_size, f"{description} holds an id outside the vocabulary")
        example_ids.append(int(id_cell))
        token_buffer += tokens.tobytes()
    tokens = np.frombuffer(token_buffer, np.int32).reshape(len(example_ids), suffix_length)
    return Predictions(np.array(example_ids, np.int64), tokens)
