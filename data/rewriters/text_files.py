"""Rewriters for plain text, JSON and CSV. Each yields the new text of a file, in which only the edits differ."""

import csv
import json
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

from lmextract.base import InputError, require

from ..readers import NOT_UTF8_MESSAGE, normalize_field_name, open_text, parse_json_record, read_csv_rows, read_lines
from ..readers.delimited import MAX_HEADER_SEARCH_ROWS, SEPARATORS, TableLayout, detect_table_layout
from ..readers.json_files import is_json_lines, iter_json_values
from ..sources import iter_windows
from .fields import EditableRecord, Field, FieldType, FileWindow, RecordEditor, TextEdit, apply_edits, flatten_fields
from .json_text import parse_json, parse_string, render_field

WINDOW_CHARACTERS = 2**21
MARGIN_CHARACTERS = 2**18  # The length of the longest edit that may cross the end of a window.


def rewrite_text(path: Path, edit_record: RecordEditor) -> Iterator[str]:
    """Yield the edited text of `path`, which `edit_record` receives in overlapping windows."""
    crlf_count = 0  # Before the start of the current window.
    written_length = 0
    for offset, text, start, end in iter_windows(
        _read_blocks(path), WINDOW_CHARACTERS, MARGIN_CHARACTERS, MARGIN_CHARACTERS
    ):
        field = Field(text)
        window_offset = offset - crlf_count + text.count("\r\n", 0, start + 1)
        edit_record(EditableRecord([field], window=FileWindow(window_offset, start, end)))
        crlf_count += text.count("\r\n", start, end + 1)

        written_end = written_length - offset  # An edit in the previous window may have ended inside this one.
        edits = [TextEdit(0, written_end, "")]
        for edit in field.edits:
            if edit.end > written_end:
                is_aligned = len(edit.replacement) == edit.end - edit.start
                overlap = max(0, written_end - edit.start)
                edits.append(TextEdit(edit.start + overlap, edit.end, edit.replacement[overlap if is_aligned else 0 :]))
        output_end = max(end, edits[-1].end)
        yield apply_edits(text[:output_end], edits)
        written_length = offset + output_end


def rewrite_text_lines(path: Path, edit_record: RecordEditor) -> Iterator[str]:
    """Yield the edited lines of the text file `path`, each of which is a record."""
    offset = 0
    with open_text(path, newline="") as file:
        for line in read_lines(file, path):
            require("\0" not in line, NOT_UTF8_MESSAGE.format(path))
            field = Field(line)
            record = EditableRecord([field], None, partial(line.rstrip, "\r\n"), FileWindow(offset, 0, len(line)))
            if line.isspace() or edit_record(record):
                yield render_field(field)
            offset += len(line) - line.endswith("\r\n")


def rewrite_json(path: Path, edit_record: RecordEditor) -> Iterator[str]:
    """Yield the edited text of the JSON Lines, the JSON array or the consecutive JSON values in `path`."""
    record_numbers = count(1)

    def rewrite_record(json_text: str, line_number: int) -> str | None:
        if isinstance(error := parse_json_record(json_text), str):
            raise InputError(f"{path} line {line_number} {error}")
        root = parse_json(json_text)
        fields = list(flatten_fields(child for _, _, child in root.children))
        is_kept = edit_record(EditableRecord(fields, next(record_numbers), partial(json.loads, json_text)))
        return render_field(root) if is_kept else None

    with open_text(path, newline="") as file:
        if is_json_lines(path):
            for line_number, line in enumerate(read_lines(file, path), 1):
                if line.isspace():
                    yield line
                else:
                    yield rewrite_record(line, line_number) or ""
            return

        opening: str | None = None  # The separator before a dropped record that was the first of its array or file.
        for index, item in enumerate(iter_json_values(path, file)):
            starts_sequence = index == 0 or "[" in item.separator or "]" in item.separator
            if starts_sequence:
                opening = (opening or "") + item.separator
            new_text = rewrite_record(item.text, item.line_number) if item.text else ""
            if new_text is not None:
                yield (item.separator if opening is None else opening) + new_text
                opening = None


def rewrite_csv(path: Path, edit_record: RecordEditor, content_names: Collection[str]) -> Iterator[str]:
    """Yield the edited rows of the CSV or TSV `path`. Its header is the row that has one of `content_names`, if any."""
    layout = _detect_layout(path, content_names)
    column_names: list[str] = []
    row_index = 0
    for row_text, cells in _read_rows(path, layout.separator, layout.quoting):
        if not any(map(str.strip, cells)):
            yield row_text
            continue
        if row_index < layout.header_index:  # In a title row, a label precedes its value.
            fields = [Field(cell, (label,)) for cell, label in zip(cells, ["", *cells], strict=False)]
            record = EditableRecord(fields)
        elif row_index == layout.header_index:
            column_names = cells
            fields = [Field(cell, type=FieldType.KEY) for cell in cells]
            record = EditableRecord(fields)
        else:
            names = column_names + [""] * (len(cells) - len(column_names))
            items = list(zip(names, cells, strict=False))
            fields = [parse_string(cell, (name.strip(),)) for name, cell in items]
            get_value = partial(_group_cells, items)
            record = EditableRecord(list(flatten_fields(fields)), row_index - layout.header_index, get_value)
        row_index += 1
        if edit_record(record):
            yield apply_edits(row_text, _encode_cells(row_text, fields, layout.quoting))


def _read_blocks(path: Path) -> Iterator[str]:
    """Yield the text of `path` in blocks, with its original line endings. Raise InputError if it is binary."""
    with open_text(path, newline="") as file:
        while block := file.read(MARGIN_CHARACTERS):
            require("\0" not in block, NOT_UTF8_MESSAGE.format(path))
            yield block


def _detect_layout(path: Path, content_names: Collection[str]) -> TableLayout:
    """Return the layout that an audit finds by `content_names`, or else that whose header is the first widest row."""
    rows = [
        row for separator in SEPARATORS for _, row in islice(read_csv_rows(path, separator), MAX_HEADER_SEARCH_ROWS)
    ]
    if any(normalize_field_name(cell) in content_names for row in rows for cell in row):
        return detect_table_layout(path, content_names)
    if not rows:
        return TableLayout(SEPARATORS[0], csv.QUOTE_MINIMAL, 0, [])
    # A separator that occurs only in the text of a few cells gives rows of many different widths.
    widths = Counter(len(row) for row in rows if len(row) > 1)
    header = max(rows, key=lambda row: widths[len(row)])
    try:
        return detect_table_layout(path, list(filter(None, map(normalize_field_name, header))))
    except InputError:  # Its message would list the cells of the row, which may be data.
        raise InputError(f"cannot find the header of {path}; name one of its columns with `field`") from None


def _read_rows(path: Path, separator: str, quoting: int) -> Iterator[tuple[str, list[str]]]:
    """Yield the original text and the cells of each row of `path`, including the blank rows."""
    row_lines: list[str] = []
    line_number = 1

    def record_lines() -> Iterator[str]:
        with open_text(path, newline="") as file:
            for line in read_lines(file, path):
                row_lines.append(line)
                yield line

    try:
        for cells in csv.reader(record_lines(), delimiter=separator, quoting=quoting, strict=True):  # type: ignore[arg-type]
            yield "".join(row_lines), cells
            line_number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise InputError(f"{path} line {line_number} starts a broken row ({error}); check its quotes") from error


def _group_cells(items: list[tuple[str, str]]) -> dict[str, list[str]]:
    """Return the cells in `items` by their column name, which may repeat."""
    cells_by_name: dict[str, list[str]] = {}
    for name, cell in items:
        cells_by_name.setdefault(name, []).append(cell)
    return cells_by_name


def _encode_cells(row_text: str, fields: list[Field], quoting: int) -> Iterator[TextEdit]:
    """Yield an edit of `row_text` for each changed cell among its `fields`, quoted as the original cell is."""
    start = 0
    for field in fields:
        is_quoted = quoting != csv.QUOTE_NONE and row_text.startswith('"', start)
        end = start + len(field.text) + (field.text.count('"') + 2 if is_quoted else 0)
        new_text = render_field(field)
        if new_text != field.text:
            yield TextEdit(start, end, '"{}"'.format(new_text.replace('"', '""')) if is_quoted else new_text)
        start = end + 1
