"""The editable view of a record that all formats share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple


class TextEdit(NamedTuple):
    """The replacement of `text[start:end]` in some text."""

    start: int
    end: int
    replacement: str


class FieldType(Enum):
    STRING = auto()
    KEY = auto()  # A JSON key or a column name.
    NUMBER = auto()  # Its text is unsigned, and must remain a number.
    JSON_TEXT = auto()  # A string that holds a JSON object or array. Only its children take edits.


@dataclass(slots=True, eq=False)
class Field:
    """One decoded value of a record. An editor appends sorted, disjoint `edits` to it."""

    text: str
    labels: tuple[str, ...] = ()  # The innermost two keys above the value, or its column name.
    type: FieldType = FieldType.STRING
    edits: list[TextEdit] = field(default_factory=list)
    children: Sequence[tuple[int, int, "Field"]] = ()  # For JSON text, each key and value with its range in `text`.


class FileWindow(NamedTuple):
    """The part of a text file that a field holds. An edit must start in `text[start:end]`; the rest is context."""

    offset: int  # Of the field's text in the file, with each line ending as one character.
    start: int
    end: int


class EditableRecord(NamedTuple):
    """A record, or another part of a file that can hold text, such as a header."""

    fields: list[Field]
    number: int | None = None  # As `Sources` counts the records of a file. Other parts have None.
    get_value: Callable[[], Any] | None = None  # Returns the whole record for comparison, if it may be dropped.
    window: FileWindow | None = None


type RecordEditor = Callable[[EditableRecord], bool]  # Adds edits to the fields, and returns whether to keep them.


def flatten_fields(fields: Iterable[Field]) -> Iterator[Field]:
    """Yield each of `fields`, followed by its descendants."""
    for parent in fields:
        yield parent
        if parent.children:
            yield from flatten_fields(child for _, _, child in parent.children)


def apply_edits(text: str, edits: Iterable[TextEdit]) -> str:
    """Return `text` after the sorted, disjoint `edits`."""
    segments = []
    copied_end = 0
    for start, end, replacement in edits:
        segments += [text[copied_end:start], replacement]
        copied_end = end
    return "".join(segments) + text[copied_end:]
