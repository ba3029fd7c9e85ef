"""Edits of the values in JSON text that keep its whitespace, its escapes and the spelling of its numbers."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from ..readers import decode_json_text
from .fields import Field, FieldType, TextEdit, apply_edits

MAX_LABEL_LENGTH = 100
VALUE_KEY = "value"  # In `{"name": "password", "value": …}`, the preceding string is the label.

_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*+:)?"""
    r"|(?P<number>\d++(?:\.(?!0++(?!\d))\d++)?)[\d.]*+(?:[eE][+-]?\d++)?|(?P<open>[\[{])|[\]}]"
)
_ESCAPE = re.compile(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.")  # Each decodes to one character.


@dataclass(slots=True)
class _Container:
    """An object or an array that the lexer is inside of."""

    labels: tuple[str, ...]
    value_labels: tuple[str, ...]  # Those of the next value.
    previous_string: str = ""


def parse_string(text: str, labels: tuple[str, ...] = ()) -> Field:
    """Return the field for the string `text`, with children if it is a JSON object or array."""
    return Field(text, labels) if isinstance(decode_json_text(text), str) else parse_json(text, labels)


def parse_json(json_text: str, labels: tuple[str, ...] = ()) -> Field:
    """Return a field with a child for each key, string and number in the valid `json_text`."""
    children = []
    stack = [_Container(labels, labels)]
    for token in _TOKEN.finditer(json_text):
        container = stack[-1]
        if literal := token["string"]:
            text = json.loads(literal) if "\\" in literal else literal[1:-1]
            if token["colon"]:
                child = Field(text, type=FieldType.KEY)
                container.value_labels = extend_labels(container.labels, text, container.previous_string)
            else:
                child = parse_string(text, container.value_labels)
                container.previous_string = text
            children.append((token.start() + 1, token.end("string") - 1, child))
        elif token["number"]:
            children.append((*token.span("number"), Field(token["number"], container.value_labels, FieldType.NUMBER)))
        elif token["open"]:
            stack.append(_Container(container.value_labels, container.value_labels))
        else:
            stack.pop()
    return Field(json_text, labels, FieldType.JSON_TEXT, children=children)


def extend_labels(labels: tuple[str, ...], key: str, previous_value: object) -> tuple[str, ...]:
    """Return the labels of the value of `key`, in an object with `labels` where it follows `previous_value`."""
    if key.lower() == VALUE_KEY and isinstance(previous_value, str) and 0 < len(previous_value) <= MAX_LABEL_LENGTH:
        return previous_value, key
    return *labels[-1:], key


def render_field(field: Field) -> str:
    """Return the text of `field` after its edits and those of its descendants."""
    return apply_edits(field.text, collect_edits(field))


def collect_edits(field: Field) -> list[TextEdit]:
    """Return the edits of `field`, or for JSON text those of its descendants, in offsets of its own text."""
    if not field.children:
        return field.edits
    edits: list[TextEdit] = []
    for start, end, child in field.children:
        if child_edits := collect_edits(child):
            edits += _encode_edits(child_edits, field.text[start:end], start)
    return edits


def _encode_edits(edits: list[TextEdit], encoded_text: str, offset: int) -> Iterator[TextEdit]:
    """Convert `edits` of a decoded string to edits of its JSON spelling `encoded_text`, which starts at `offset`."""
    escape_offsets = []  # In the decoded string.
    extra_lengths = [0]  # Item n is the number of characters that the first n escapes add.
    for escape in _ESCAPE.finditer(encoded_text):
        escape_offsets.append(escape.start() - extra_lengths[-1])
        extra_lengths.append(extra_lengths[-1] + len(escape[0]) - 1)

    def convert_offset(decoded_offset: int) -> int:
        return offset + decoded_offset + extra_lengths[bisect_left(escape_offsets, decoded_offset)]

    is_ascii = encoded_text.isascii()
    for start, end, replacement in edits:
        yield TextEdit(convert_offset(start), convert_offset(end), json.dumps(replacement, ensure_ascii=is_ascii)[1:-1])
