"""Overlapping windows over a text of any length, of which only a part is in memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Window(NamedTuple):
    """The range `text[start:end]` with a margin on each side. The ranges of consecutive windows do not overlap."""

    offset: int  # Offset of `text` in the whole text.
    text: str
    start: int
    end: int


def iter_windows(blocks: Iterable[str], size: int, left_margin: int, right_margin: int) -> Iterator[Window]:
    """Split the text in `blocks` into windows of `size` characters plus the two margins.

    The last window takes the remaining characters, and is the only one without a right margin.
    """
    buffer = ""
    buffer_offset = 0
    start = 0  # Offset of the next window in `buffer`.
    for block in blocks:
        buffer += block
        while len(buffer) - start >= size + right_margin:
            text_start = max(0, start - left_margin)
            text = buffer[text_start : start + size + right_margin]
            yield Window(buffer_offset + text_start, text, start - text_start, start - text_start + size)
            start += size
        consumed_length = max(0, start - left_margin)
        buffer = buffer[consumed_length:]
        buffer_offset += consumed_length
        start -= consumed_length
    yield Window(buffer_offset, buffer, start, len(buffer))
