"""Streaming readers for the records in JSON, CSV, Parquet and Arrow files."""

from .columnar import open_parquet_file
from .delimited import read_csv_rows
from .formats import get_format_extension, has_more_records, is_record_file, read_records
from .json_files import ARRAY_START, decode_json_text, parse_json_record
from .text_files import (
    MASKED_NAME,
    MAX_LISTED_NAMES,
    NOT_UTF8_MESSAGE,
    RawRecord,
    is_identifier,
    mask_field_names,
    normalize_field_name,
    open_text,
    read_lines,
)
