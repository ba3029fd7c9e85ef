"""A record's content with its location in the sources."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lmextract.base import batch_by_weight

from .contents import Content, Text, TokenIds


class Record(NamedTuple):
    """A text file, or one content of a record. A preference record, for example, gives one for each answer."""

    source: str  # The path of its file.
    number: int  # Its number in that file, from 1.
    id: str | None
    content: Content
    group: str  # The file that was named, or a glob for the files of this format in the directory that was named.
    unread_fields: Mapping[str, list[str]] = {}  # The strings of each field that is not read.
    key: int | None = None  # A hash of all contents of the record. A text file has None.
    offset: int = 0  # Characters before a segment of a text file.
    line_index: int = 0  # Lines before a segment of a text file.
    is_file: bool = False

    @property
    def location(self) -> str:
        """The file and the record number, for messages."""
        return self.source if self.is_file else f"{self.source} record {self.number}"

    def get_key(self) -> int:
        """Return a hash that is equal for all contents of this record and for its exact copies."""
        if self.key is not None:
            return self.key
        assert isinstance(self.content, Text)
        return self.content.compute_key()

    def serialize_contents(self) -> list[bytes]:
        """Return the bytes that this record adds to the hash of an audit.

        Token ids that are stored beside their text are identified by that text, as in stored audits.
        """
        original_contents = self.content.original_contents if isinstance(self.content, TokenIds) else ()
        return [content.serialize() for content in original_contents or [self.content]]

    def iter_segments(self, size: int) -> Iterator["Record"]:
        """Yield a text file in segments of whole lines and about `size` characters, or any other record unchanged."""
        if not (self.is_file and isinstance(self.content, Text)):
            yield self
            return
        offset = self.offset
        line_index = self.line_index
        for lines in batch_by_weight(self.content.iter_lines(), size, len):
            text = "".join(lines)
            if text:
                yield self._replace(content=Text(text, has_lines=True), offset=offset, line_index=line_index)
            offset += len(text)
            line_index += text.count("\n")


def get_location_path(location: str) -> str:
    """Return the file path in `location`, which is the value of `RawRecord.location`."""
    return re.sub(r" record \d+$", "", location)
