"""A temporary SQLite database, for data that would otherwise make memory grow with the size of a job."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

# Without a journal, a failed write cannot be rolled back, so SQLite may report it later as corruption.
DISK_ERROR_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_CORRUPT)


@contextmanager
def open_temporary_database(schema: str) -> Iterator[sqlite3.Connection]:
    """Yield a connection to a new temporary database, initialized with the SQL script `schema`.

    SQLite unlinks the file immediately, so other users cannot read it and a killed process cannot leave it behind.
    A disk error inside the block is raised as an OSError that names the temporary directory.
    """
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(f"PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; {schema}")
            yield database
    except sqlite3.DatabaseError as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if primary_code not in DISK_ERROR_CODES:
            raise
        variable = "SQLITE_TMPDIR" if "SQLITE_TMPDIR" in os.environ else "TMPDIR"
        raise OSError(
            f"cannot write a temporary database in {_get_temporary_directory()}: {error};"
            f" free some space there, or set {variable} to another directory"
        ) from error


def _get_temporary_directory() -> str:
    """Return the directory of SQLite's temporary files. Its search order differs from that of `tempfile`."""
    candidates = (os.getenv("SQLITE_TMPDIR"), os.getenv("TMPDIR"), "/var/tmp", "/usr/tmp", "/tmp")
    writable = (path for path in candidates if path and os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK))
    return next(writable, ".")
