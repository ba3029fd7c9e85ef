"""Reading of the files that `values` names: a list with one value per line, or one column of a table."""

import os
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, Self

from lmextract.base import InputError, require

from ..readers import get_format_extension, is_record_file, open_text, read_csv_rows, read_records
from ..readers.columnar import open_parquet_file
from ..readers.text_files import normalize_field_name, read_lines

MAX_EXACT_FLOAT = 2**53
_COLUMN_NAME = re.compile(
    r"(?:[a-z]+[ _-]?){0,2}(?:name|e-?mail|phone|number|address|value|secret|password)s?|(?:\w+[ _])?(?:id|key|ssn)s?",
    re.IGNORECASE,
)
_ROUNDED_NUMBER = re.compile(r"\d(?:[.,]\d+)?[Ee]\+\d\d")
_FORMATTED_INTEGER = re.compile(r"""(\d+)[.,]00?|(\d{1,3}(?:[,.' \u00a0\u202f]\d{3})+)(?:[.,]00?)?|'(\d+)|="(.*)\"""")


class ValueFile(NamedTuple):
    path: Path
    column: str | None

    @classmethod
    def from_argument(cls, argument: str | Path) -> Self:
        """Parse `FILE[:COLUMN]`. A file or a column may have a colon in its name."""
        argument = str(argument)
        path_ends = [len(argument), *(match.start() for match in re.finditer(":", argument))]
        for end in path_ends:
            if os.path.isfile(argument[:end]):
                return cls(Path(argument[:end]), normalize_field_name(argument[end + 1 :]) or None)
        # The argument is not printed, since a user may have passed the value itself.
        raise InputError("`values` names a file that does not exist; expected FILE or FILE:COLUMN")

    def read_values(self) -> Iterator[str]:
        """Yield the text of each cell. A number that a spreadsheet has formatted also yields its plain digits."""
        for cell in self._read_cells():
            if isinstance(cell, str) and not cell[-1:].isdigit() and not cell.endswith(('"', " ")):
                yield cell  # Most cells are not numbers.
            else:
                yield from self._convert_cell(cell)

    def _read_cells(self) -> Iterator[Any]:
        """Yield the lines of a text file, or the cells of a table's column in their stored types."""
        if not is_record_file(self.path):
            require(self.column is None, f"{self.path} is a text file with no columns; pass it to `values` without one")
            with open_text(self.path) as file:
                yield from map(str.strip, read_lines(file, self.path))
        elif get_format_extension(self.path) == ".parquet":
            yield from self._read_parquet_column()
        elif self.column is not None:
            yield from self._read_named_column(self.column)
        elif get_format_extension(self.path) in (".csv", ".tsv"):
            yield from self._read_only_csv_column()
        else:
            yield from self._read_only_field()

    def _read_parquet_column(self) -> Iterator[Any]:
        """Yield the cells of the named column, or of the only column, without building a record per row."""
        with open_parquet_file(self.path) as file:
            names = [name for name in file.schema_arrow.names if self.column in (None, normalize_field_name(name))]
            require(names, f"{self.path} has no column {self.column}")
            if len(names) > 1:
                raise self._build_column_error()
            for batch in file.iter_batches(columns=names):
                yield from batch.column(0).to_pylist()

    def _read_named_column(self, column: str) -> Iterator[Any]:
        """Yield the cell of each record that has `column`. Raise InputError if none has it, or one is malformed."""
        has_column = False
        for location, record in read_records(self.path, [column]):
            if isinstance(record, str):
                raise InputError(f"{location} {record}")
            if column in record:
                has_column = True
                yield record[column]
        require(has_column, f"{self.path} has no record with a column {column}")

    def _read_only_csv_column(self) -> Iterator[str]:
        """Yield the cells of a CSV file with one column. The first is a value too, unless it is a usual column name."""
        for row_index, (_, row) in enumerate(read_csv_rows(self.path, strict=True)):
            if any(row[1:]) or re.search("[;\t|]", row[0]):
                raise self._build_column_error()
            if row_index > 0 or not _COLUMN_NAME.fullmatch(row[0].strip()):
                yield row[0]

    def _read_only_field(self) -> Iterator[Any]:
        """Yield the cells of a JSON file whose records have one field each."""
        if get_format_extension(self.path) == ".arrow":
            raise self._build_column_error()
        for location, record in read_records(self.path, [], None):
            if isinstance(record, str):
                raise InputError(f"{location} {record}")
            if len(record) > 1:
                raise self._build_column_error()
            yield from record.values()

    def _build_column_error(self) -> InputError:
        """Build the error for a table that needs a column name. It lists none, since the first row may be data."""
        return InputError(f"`values` needs one column of the table {self.path}; name it as {self.path}:COLUMN")

    def _convert_cell(self, cell: Any) -> Iterator[str]:
        """Yield the spellings of `cell`, or of each item in a nested one. A null or a Boolean has none."""
        if isinstance(cell, list | dict):
            for item in cell.values() if isinstance(cell, dict) else cell:
                yield from self._convert_cell(item)
            return
        if cell is None or isinstance(cell, bool):
            return

        text = (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()
        if _ROUNDED_NUMBER.fullmatch(text) or (isinstance(cell, float) and abs(cell) > MAX_EXACT_FLOAT):
            raise InputError(f"{self.path} has a number that was rounded to a float; export its column as text")
        if isinstance(cell, Decimal) and cell == cell.to_integral_value():
            text = str(int(cell))
        yield text
        if match := _FORMATTED_INTEGER.fullmatch(text):
            yield match[1] or match[3] or match[4] or re.sub(r"\D", "", match[2] or "")
