"""Readers for CSV and TSV, as programs and spreadsheets save them."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lmextract.base import InputError, require

from .text_files import MAX_LINE_LENGTH, RecordStream, build_record, normalize_field_name, open_text, read_lines

MAX_HEADER_SEARCH_ROWS = 30
SEPARATORS = ",;\t|"
TITLE_FIELD = "rows above the header"  # The field of the first record that holds those rows.
EXCEL_SEPARATOR_HINT = "sep="  # The first line that tells Excel the separator, which is no title.
UNUSED_SEPARATOR = "\x1f"  # In a table of one column, any comma or semicolon is part of the text.


class _Header(NamedTuple):
    """A row that may be the header of a table, under one separator."""

    row_index: int
    separator: str
    names: list[str]
    is_padded: bool  # A space follows each separator.

    @property
    def name_count(self) -> int:
        """The number of cells that are not blank."""
        return sum(map(bool, self.names))


def read_csv_rows(path: Path, separator: str = ",", **dialect: Any) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the cells of each non-blank row of `path`. `dialect` is passed to `csv.reader`."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    with open_text(path, newline="") as file:
        reader = csv.reader(read_lines(file, path), delimiter=separator, **dialect)
        line_number = 1
        try:
            for row in reader:
                if any(cell.strip() for cell in row):
                    yield f"{path} line {line_number}", row
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path} line {line_number} starts a broken row ({error}); check its quotes") from error


class TableLayout(NamedTuple):
    """The dialect and the header of a CSV or TSV file."""

    separator: str
    quoting: int  # A constant of the `csv` module.
    header_index: int  # Among the rows that are not blank.
    names: list[str]


def detect_table_layout(path: Path, required_names: Collection[str]) -> TableLayout:
    """Return the layout of `path`, whose header must have one of `required_names`."""
    header = _find_header(path, required_names)
    separator = header.separator
    column_count = len(header.names)
    require(
        not header.is_padded, f"{path} has a space after each {separator!r}, which would count as text; remove those"
    )
    is_tsv = separator == "\t" or (column_count == 1 and ".tsv" in path.name.lower())
    is_unquoted = is_tsv and not _is_quoted_tsv(path, separator, column_count)
    return TableLayout(separator, csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL, header.row_index, header.names)


def read_csv(path: Path, required_names: Collection[str], selected_names: Collection[str] | None) -> RecordStream:
    """Yield each row of `path` below the header, which must have one of `required_names`. All columns are returned."""
    layout = detect_table_layout(path, required_names)
    separator = layout.separator
    column_count = len(layout.names)
    for name in selected_names or required_names:
        require(layout.names.count(name) <= 1, f"the header of {path} has more than one {name}")

    rows = read_csv_rows(path, separator, strict=True, quoting=layout.quoting)
    title_cells = [cell for _, row in islice(rows, layout.header_index) for cell in row if cell != EXCEL_SEPARATOR_HINT]
    next(rows, None)  # The header.
    for location, row in rows:
        if any(row[column_count:]):
            yield location, f"has more cells than the header; quote text that holds a {separator!r}"
            continue
        record = build_record(zip(layout.names, row, strict=False))
        if title_cells:
            record[TITLE_FIELD] = title_cells
            title_cells = []
        yield location, record


def _is_quoted_tsv(path: Path, separator: str, column_count: int) -> bool:
    """Return whether the TSV `path` quotes its cells, as spreadsheets and pandas do. Otherwise a quote is text.

    It is unquoted if its quotes do not parse, or would join several complete rows of `column_count` cells.
    """
    try:
        for _, row in read_csv_rows(path, separator, strict=True):
            lines = list(filter(None, separator.join(row).splitlines()))
            are_complete_rows = all(line.count("\t") == column_count - 1 and line[0] != "\t" for line in lines)
            if column_count > 1 and len(lines) > 1 and are_complete_rows:
                return False
    except InputError as error:
        if isinstance(error.__cause__, csv.Error):
            return False
        raise
    return True


def _find_header(path: Path, required_names: Collection[str]) -> _Header:
    """Return the first row of `path` that has one of `required_names`, under the separator that gives most columns."""
    candidates = []
    has_ambiguous_row = False
    for separator in SEPARATORS:
        max_name_count = 0
        for row_index, (_, row) in enumerate(islice(read_csv_rows(path, separator), MAX_HEADER_SEARCH_ROWS)):
            is_padded = {cell[:1] for cell in row[1:]} == {" "}
            header = _Header(row_index, separator, list(map(normalize_field_name, row)), is_padded)
            if set(header.names).intersection(required_names):
                if 1 < header.name_count <= max_name_count:  # An earlier row is as wide, so this may be a record.
                    has_ambiguous_row = True
                else:
                    candidates.append(header)
            max_name_count = max(max_name_count, header.name_count)
    hint = ", unless a row as wide as the header is a title above it; then remove that" if has_ambiguous_row else ""
    require(candidates, f"{path} has no header with a column {' or '.join(required_names)}{hint}")

    candidates.sort(key=lambda candidate: (candidate.row_index, -len(candidate.names)))
    header = candidates[0]
    if header.name_count == 1:  # A title can be such a name too.
        next_row_headers = [candidate for candidate in candidates if candidate.row_index == header.row_index + 1]
        header = next((candidate for candidate in next_row_headers if candidate.name_count > 1), header)
    return header if len(header.names) > 1 else header._replace(separator=UNUSED_SEPARATOR)
