"""The text in the fields of a record that no form renders."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..readers import is_identifier
from ..tokenizer import escape_unprintable
from .contents import Content
from .json_values import replace_surrogates

ID_FIELD = re.compile(r"(.*[_ .-])?(id|uuid|guid)")
ROW_INDEX_FIELDS = "", "index", "idx", "unnamed: 0", "__index_level_0__"  # As pandas and datasets write them.
ID_VALUE = re.compile(r"[^\s@+]{1,100}")
MAX_LABEL_VALUE = 999  # An integer up to this is a label, a weight or a count, and not text.
MIN_QUOTATION_LENGTH = 40  # A shorter string can occur inside other text by chance, outside its own context.


def get_record_id(fields: Mapping[str, Any]) -> str | None:
    """Return the value of the field `id`, or else that of the first field whose name ends in `id`, or None."""
    value = fields.get("id", next((value for name, value in fields.items() if ID_FIELD.fullmatch(name)), None))
    return None if value is None else escape_unprintable(str(value))


def find_unread_fields(unused_fields: Mapping[str, Any], contents: Sequence[Content]) -> dict[str, list[str]]:
    """Return the strings of each of the `unused_fields` that has text, except ids and repetitions of `contents`."""
    strings_by_name = {name: list(_iter_field_strings(name, value)) for name, value in unused_fields.items()}
    if not any(strings_by_name.values()):
        return {}
    read_strings = {text.strip() for content in contents for text in content.get_strings()}

    def is_read(text: str) -> bool:
        is_quotable = len(text) >= MIN_QUOTATION_LENGTH
        return text in read_strings or (is_quotable and any(text in read_string for read_string in read_strings))

    return {name: texts for name, texts in strings_by_name.items() if not all(is_read(text.strip()) for text in texts)}


def _iter_field_strings(name: str, value: Any) -> Iterator[str]:
    """Yield the text in `value`, which is stored under the key `name`.

    Ids, nulls, booleans, floats, small integers and binary data are not text. A nested key is text unless it looks
    like an identifier.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            if item is not None and key.strip() and not is_identifier(key):
                yield replace_surrogates(key)
            yield from _iter_field_strings(key.lower(), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_field_strings(name, item)
    elif value is not None and not isinstance(value, bool | float | bytes):
        text = replace_surrogates(str(value))
        is_label = isinstance(value, int) and abs(value) <= MAX_LABEL_VALUE
        is_row_index = name in ROW_INDEX_FIELDS and text.isdigit()
        is_id = is_row_index or (ID_FIELD.fullmatch(name) and ID_VALUE.fullmatch(text))
        if text.strip() and not is_label and not is_id:
            yield text
