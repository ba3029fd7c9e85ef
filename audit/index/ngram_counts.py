"""Counts, on disk, the distinct records that contain each of a chosen set of n-grams."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from lmextract.storage import open_temporary_database

FILTER_SIZE = 2**24 - 3  # a prime
SCHEMA = """
CREATE TABLE occurrences (hash, record_key, PRIMARY KEY (hash, record_key)) WITHOUT ROWID;
CREATE TABLE documents (id INTEGER PRIMARY KEY);
"""


class NgramRecordCounter:
    """Counts records by n-gram hash in constant memory.

    A fixed-size filter selects the hashes to count. A collision in the filter costs time, and never changes a count.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._is_tracked = np.zeros(FILTER_SIZE, bool)

    def track_ngrams(self, document_id: int, hashes: np.ndarray) -> None:
        """Select the uint64 `hashes` for counting, and remember that the document `document_id` needs the counts."""
        self._is_tracked[hashes % FILTER_SIZE] = True
        self._database.execute("INSERT OR IGNORE INTO documents VALUES (?)", [document_id])

    def iter_tracked_documents(self) -> Iterator[int]:
        """Yield the ids that were passed to `track_ngrams`, in ascending order."""
        return (document_id for (document_id,) in self._database.execute("SELECT id FROM documents ORDER BY id"))

    def add_record(self, record_key: int, hashes: np.ndarray) -> None:
        """Note that the record `record_key` contains those of the `hashes` that are tracked."""
        tracked_hashes = hashes[self._is_tracked[hashes % FILTER_SIZE]].view(np.int64).tolist()
        rows = ((value, record_key) for value in tracked_hashes)
        self._database.executemany("INSERT OR IGNORE INTO occurrences VALUES (?, ?)", rows)

    def is_rare(self, hashes: np.ndarray, max_record_count: int) -> np.ndarray:
        """Return a mask of the tracked `hashes` that occur in at most `max_record_count` distinct records."""
        query = "SELECT 1 FROM occurrences WHERE hash = ? LIMIT 1 OFFSET ?"
        cursors = (self._database.execute(query, (value, max_record_count)) for value in hashes.view(np.int64).tolist())
        return np.fromiter((cursor.fetchone() is None for cursor in cursors), bool, len(hashes))


@contextmanager
def open_ngram_counter() -> Iterator[NgramRecordCounter]:
    """Yield an empty counter that is backed by a temporary database."""
    with open_temporary_database(SCHEMA) as database:
        yield NgramRecordCounter(database)
