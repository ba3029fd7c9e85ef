import pyarrow as pa
import pytest

from lmextract.storage import parquet

SCHEMA = pa.schema({"text": pa.string(), "spans": pa.list_(pa.struct({"start": pa.int64(), "end": pa.int64()}))})


@pytest.mark.parametrize("row_count", [0, 1, parquet.ROW_BATCH_SIZE + 1])
def test_write_rows_round_trips_rows_and_schema(tmp_path, row_count):
    rows = [{"text": str(index), "spans": [{"start": index, "end": None}]} for index in range(row_count)]
    parquet.write_rows(tmp_path / "rows.parquet", iter(rows), SCHEMA)
    table = parquet.read_table(tmp_path / "rows.parquet")
    assert table.to_pylist() == rows
    assert table.schema == SCHEMA


@pytest.mark.parametrize(
    ("row", "missing_key"), [({"spans": []}, "text"), ({"text": "", "spans": [{"start": 0}]}, "end")]
)
def test_write_rows_rejects_missing_field(tmp_path, row, missing_key):
    with pytest.raises(KeyError, match=missing_key):
        parquet.write_rows(tmp_path / "rows.parquet", [{"text": None, "spans": None}, row], SCHEMA)
    assert list(tmp_path.iterdir()) == []
