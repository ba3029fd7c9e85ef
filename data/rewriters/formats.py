"""Selection of the rewriter that matches the way in which `Sources` reads a file."""

import codecs
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from lmextract.base import InputError, atomic_write

from ..readers import get_format_extension
from ..readers.text_files import COMPRESSION_CODECS, open_binary
from ..sources import Sources
from .columnar import rewrite_arrow, rewrite_parquet
from .fields import RecordEditor
from .text_files import rewrite_csv, rewrite_json, rewrite_text, rewrite_text_lines

COLUMNAR_REWRITERS = {".parquet": rewrite_parquet, ".arrow": rewrite_arrow}


def rewrite_file(path: Path, output_path: Path | None, edit_record: RecordEditor, sources: Sources) -> None:
    """Pass each record of `path`, a file of `sources`, to `edit_record`, and write the result to `output_path`.

    The output has the format, the compression and the byte order mark of the input. With no `output_path`, the records
    are only visited. Raise InputError if any part of the file cannot be read.
    """
    try:
        if rewrite_columns := COLUMNAR_REWRITERS.get(get_format_extension(path)):
            with atomic_write(output_path) if output_path else nullcontext() as output:
                rewrite_columns(path, output, edit_record)
        elif output_path:
            _write_text(path, output_path, _rewrite_text_format(path, edit_record, sources))
        else:
            deque(_rewrite_text_format(path, edit_record, sources), maxlen=0)
    except RecursionError:
        raise InputError(f"{path} has a record that is nested too deeply") from None


def _rewrite_text_format(path: Path, edit_record: RecordEditor, sources: Sources) -> Iterator[str]:
    """Return the segments of the edited text of `path`, which holds CSV, JSON or plain text."""
    if get_format_extension(path) in (".csv", ".tsv"):
        return rewrite_csv(path, edit_record, sources.content_fields)
    if not sources.is_plain_text(path):
        return rewrite_json(path, edit_record)
    return rewrite_text_lines(path, edit_record) if sources.form == "lines" else rewrite_text(path, edit_record)


def _write_text(path: Path, output_path: Path, segments: Iterator[str]) -> None:
    """Write `segments` to `output_path` as UTF-8, with the compression and the byte order mark of `path`."""
    import pyarrow as pa

    with open_binary(path) as file:
        has_byte_order_mark = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    compression = COMPRESSION_CODECS.get(path.suffix.lower())
    # Closing a compressed stream closes its file, so the stream gets a second handle.
    with (
        atomic_write(output_path) as file,
        pa.output_stream(open(file.fileno(), "wb", closefd=False), compression, 2**16) as stream,
    ):
        if has_byte_order_mark:
            stream.write(codecs.BOM_UTF8)
        for segment in segments:
            stream.write(segment.encode(errors="backslashreplace"))  # Only a JSON string can hold a lone surrogate.
