import sqlite3

import pytest

from lmextract.storage import open_temporary_database


def test_scratch_database_names_directory_and_cause_when_full(tmp_path, monkeypatch):
    monkeypatch.delenv("SQLITE_TMPDIR", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    schema = "CREATE TABLE blobs (content); PRAGMA max_page_count = 4"
    with pytest.raises(OSError, match="set TMPDIR") as raised, open_temporary_database(schema) as database:
        database.execute("INSERT INTO blobs VALUES (zeroblob(1000000))")
    assert f"in {tmp_path}: database or disk is full" in str(raised.value)


def test_scratch_database_does_not_report_invalid_query_as_disk_error():
    with pytest.raises(sqlite3.OperationalError, match="no such table"), open_temporary_database("") as database:
        database.execute("SELECT * FROM missing")
