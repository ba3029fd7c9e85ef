"""Numbered Parquet shards, written as a job proceeds so that it can resume after an interruption."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from lmextract.base import InputError, ProgressCallback, ProgressFactory

from .parquet import write_table

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger(__name__)

# Buffered tables are written once either limit is reached.
SAVE_SECONDS = 5
SAVE_BYTES = 2**22


def list_shards(directory: Path) -> list[Path]:
    """Return the paths of the shards in `directory`, in numerical order."""
    return sorted(directory.glob("[0-9]*.parquet"))


def read_valid_shards[Content](directory: Path, read_shard: Callable[[Path], Content]) -> Iterator[Content]:
    """Yield `read_shard(path)` for each shard in `directory`. Rename a damaged shard, so that it is recomputed."""
    for path in list_shards(directory):
        try:
            yield read_shard(path)
        except InputError as error:
            if isinstance(error.__cause__, MemoryError | PermissionError):
                raise
            damaged_path = path.with_name(f".{path.name}.damaged")
            path.replace(damaged_path)
            log.warning(
                "%s is damaged. It was renamed to %s, and its examples are recomputed.", path, damaged_path.name
            )


def write_missing_shards(
    directory: Path,
    example_count: int,
    read_example_ids: Callable[[Path], list[int]],
    compute_shards: Callable[[list[int], ProgressCallback], Iterable[tuple[int, pa.Table]]],
    progress: ProgressFactory,
    label: str,
) -> bool:
    """Write shards to `directory` until they cover `example_count` examples, and return whether any was missing.

    `read_example_ids` returns the ids in an existing shard. `compute_shards` receives the finished ids, and yields
    the first example id and the table of each remaining batch. `label` names the job in the `progress` display.
    """
    finished_ids = [example_id for ids in read_valid_shards(directory, read_example_ids) for example_id in ids]
    if finished_ids:
        log.info("%s already has %d of %d examples (%s).", directory.parent, len(finished_ids), example_count, label)
    if len(finished_ids) >= example_count:
        return False
    with progress(label, example_count, len(finished_ids)) as on_progress:
        for first_id, table in compute_shards(finished_ids, on_progress):
            write_table(next(_iter_unused_paths(directory, first_id)), table)
    return True


def stream_to_shards(directory: Path, tables: Iterable[pa.Table]) -> Generator[pa.Table]:
    """Yield each of `tables`, and append them to the shards in `directory` periodically and on exit or error."""
    import pyarrow as pa

    unused_paths = _iter_unused_paths(directory)
    pending_tables: list[pa.Table] = []
    pending_bytes = 0
    last_flush_time = time.perf_counter()

    def flush_tables() -> None:
        shard = pa.concat_tables(pending_tables)
        pending_tables.clear()  # Clear first, so that a failed write is not repeated on exit.
        write_table(next(unused_paths), shard)

    try:
        for table in tables:
            pending_tables.append(table)
            pending_bytes += table.nbytes
            if pending_bytes >= SAVE_BYTES or time.perf_counter() - last_flush_time >= SAVE_SECONDS:
                pending_bytes = 0
                last_flush_time = time.perf_counter()
                flush_tables()
            yield table
    finally:
        if pending_tables:
            flush_tables()


def _iter_unused_paths(directory: Path, first_number: int = 0) -> Iterator[Path]:
    """Yield the shard paths in `directory` that do not exist yet, numbered from `first_number`."""
    for number in count(first_number):
        path = directory / f"{number:07d}.parquet"
        if not path.exists():
            yield path
