"""Writes the main table of a result as CSV, JSON Lines or Parquet, or its findings as SARIF or JUnit XML."""

import csv
import io
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmextract.audit import Audit
from lmextract.base import InputError, atomic_write, require, wrap_errors
from lmextract.storage import parquet

from .ci import JUNIT_HEADER, SARIF_HEADER, build_ci_report, write_junit, write_sarif
from .loading import Result, count_skipped_items, open_result
from .text_summary import format_count

log = logging.getLogger(__name__)

# The leading columns by which an earlier export is recognized: of findings, of examples or candidates, and of records.
EXPORT_HEADERS = (
    ["number", "prompt", "text"],
    ["example_id", "prompt", "text", "logprob"],
    ["source", "record", "id", "kinds"],
)
MAX_HEADER_BYTES = 2**24
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # A spreadsheet evaluates a cell that starts with one of these.


def export(folder: str | Path | Result, file: str | Path, records: bool = False) -> int:
    """Write the findings, examples or candidates of the result in `folder` to `file`, and return the row count.

    The extension of `file` selects the format. With `records`, write one row for each record that contains a finding.
    SARIF (`.sarif`) and JUnit (`.xml`) hold the findings of an audit or a probe without their text.
    An existing `file` is replaced only if it is an earlier export.
    """
    result = open_result(folder)
    path = Path(file)
    extension = path.suffix.lower()
    extensions = [*WRITERS, *CI_WRITERS]
    require(extension in extensions, f"the export file {path.name} must end in {', '.join(extensions)}")
    require(
        isinstance(result, Audit) or not records, f"`records` needs an audit or a probe, but {result.path} is a run"
    )
    require(not path.exists() or _is_export(path), f"{path} exists and is not an earlier export; choose another name")
    if extension in CI_WRITERS:
        require(not records, f"`records` cannot be written as {extension}, which lists findings")
        return _export_for_ci(result, path)
    with wrap_errors(f"{result.path} is damaged", KeyError, TypeError):
        table = result.records_to_remove() if isinstance(result, Audit) and records else result.text_table()
        if isinstance(result, Audit):
            _warn_if_incomplete(result)
    WRITERS[extension](path, table)
    return len(table)


def _export_for_ci(result: Result, path: Path) -> int:
    """Write the findings of `result` to the SARIF or JUnit file `path`, and return their number."""
    if not isinstance(result, Audit):
        raise InputError(f"{path.suffix} needs an audit or a probe, but {result.path} is a run")
    with wrap_errors(f"{result.path} is damaged", KeyError, TypeError):
        report = build_ci_report(result)
        _warn_if_incomplete(result)
    CI_WRITERS[path.suffix.lower()](path, report)
    return len(report.findings)


def _warn_if_incomplete(audit: Audit) -> None:
    """Log a warning if `audit` skipped text, or was stored by a release that did not search for spans."""
    if skipped_count := count_skipped_items(audit):
        log.warning("This list may be incomplete: %s skipped %s.", audit.path, format_count(skipped_count, "input"))
    if audit.has_findings and audit.settings["min_span_bits"] is None:
        log.warning("This list may be incomplete: %s did not search for spans. Repeat its command.", audit.path)


def _is_export(path: Path) -> bool:
    """Return whether `path` is empty or starts as an export does. Any other file may be training text."""
    import pyarrow.parquet as pq

    extension = path.suffix.lower()
    try:
        with path.open("rb") as file:
            if extension in CI_WRITERS:
                start = file.read(len(SARIF_HEADER + JUNIT_HEADER))
                return not start or start.startswith((SARIF_HEADER, JUNIT_HEADER))
            if extension == ".parquet":
                column_names = pq.read_schema(file).names
            elif first_line := file.readline(MAX_HEADER_BYTES):
                # An exported CSV header quotes each name, so it parses as the items of a JSON array.
                column_names = list(json.loads(first_line if extension == ".jsonl" else b"[%s]" % first_line))
            else:
                return True
    except (OSError, ValueError, TypeError):
        return False
    return any(column_names[: len(header)] == header for header in EXPORT_HEADERS)


def _iter_rows(table: Any) -> Iterator[dict[str, Any]]:
    """Yield each row of the pyarrow `table` as a dict, converting one batch at a time."""
    for batch in table.to_batches(parquet.ROW_BATCH_SIZE):
        yield from batch.to_pylist()


def _write_csv(path: Path, table: Any) -> None:
    with atomic_write(path) as file:
        text_file = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text_file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(table.column_names)
        writer.writerows(map(_format_csv_cell, row.values()) for row in _iter_rows(table))
        text_file.detach()


def _format_csv_cell(value: Any) -> Any:
    """Return a list `value` as JSON, and prefix an apostrophe to text that a spreadsheet would evaluate."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and (value.startswith(FORMULA_PREFIXES) or value.lstrip().startswith(FORMULA_PREFIXES)):
        return f"'{value}"
    return value


def _write_json_lines(path: Path, table: Any) -> None:
    with atomic_write(path) as file:
        file.writelines(json.dumps(row).encode() + b"\n" for row in _iter_rows(table))


WRITERS = {".csv": _write_csv, ".jsonl": _write_json_lines, ".parquet": parquet.write_table}
CI_WRITERS = {".sarif": write_sarif, ".xml": write_junit}
