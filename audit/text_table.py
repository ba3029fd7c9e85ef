"""Readable forms of an audit's tables: with text in place of token ids, and grouped by record."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lmextract.data import TextTokenizer
from lmextract.storage import parquet, schemas

MAX_LISTED_LOCATIONS = 3
TEXT_COLUMNS = {"prefix": "prompt", "suffix": "text", "guess": "guess"}  # keyed by the column of token ids
PER_TOKEN_COLUMNS = "token_logprobs", "likeliest", "next_token", "next_likeliest"


def decode_token_columns(table: Any, tokenizer: TextTokenizer) -> Any:
    """Return `table` with text in place of token ids, without per-token columns, and numbered as in the report."""
    import pyarrow as pa

    if "example_id" in table.column_names:
        columns = {"example_id": table["example_id"]}
    else:
        columns = {"number": np.arange(1, len(table) + 1)}
    for id_column, text_column in TEXT_COLUMNS.items():
        if text_column in table.column_names and text_column != id_column:
            columns[text_column] = table[text_column]
        elif id_column in table.column_names:
            columns[text_column] = pa.array(map(tokenizer.decode, table[id_column].to_numpy()), pa.string())
    for name in table.column_names:
        if name not in (*columns, *TEXT_COLUMNS, *PER_TOKEN_COLUMNS):
            columns[name] = table[name]
    if "guess" in columns:
        columns["guess"] = columns.pop("guess")  # Move it to the end.
    return pa.table(columns)


def group_findings_by_record(findings: Any, label_kind: Callable[[str], str]) -> Any:
    """Return a table of the records that contain one of the `findings`, in the order of their first finding.

    `label_kind` maps a kind to a name that does not reveal its pattern.
    """
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    for number, finding in enumerate(findings.select(["kind", "records"]).to_pylist(), 1):
        kind = label_kind(finding["kind"])
        for location in finding["records"]:
            empty_row = location | {"kinds": [], "findings": [], "spans": []}
            row = rows.setdefault((location["source"], location["record"]), empty_row)
            if kind not in row["kinds"]:
                row["kinds"].append(kind)
            if row["findings"][-1:] != [number]:
                row["findings"].append(number)
            row["spans"].append(location)
    return parquet.build_table(list(rows.values()), schemas.TO_REMOVE)


def format_location(location: Mapping[str, Any]) -> str:
    """Format `location` as its source, its record number and, if it has one, the record's id."""
    name = f"{location['source']} record {location['record']}"
    return f"{name} (id {location['id']})" if location["id"] else name


def format_locations(locations: Sequence[Mapping[str, Any]]) -> str:
    """Format the first few distinct records among `locations`, followed by the number of the others."""
    names = list(dict.fromkeys(map(format_location, locations)))
    listed = ", ".join(names[:MAX_LISTED_LOCATIONS])
    remaining_count = len(names) - MAX_LISTED_LOCATIONS
    return f"{listed} and {remaining_count:,} more" if remaining_count > 0 else listed
