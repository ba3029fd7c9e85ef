"""The text inside JSON values, and the ways in which a template can print it."""

import json
import re
from collections.abc import Iterator
from typing import Any

TOOL_CALL_METADATA_KEYS = "id", "type"  # Most templates omit them.
SURROGATE = re.compile("[\ud800-\udfff]")


def iter_strings(value: Any, skipped_keys: tuple[str, ...] = TOOL_CALL_METADATA_KEYS) -> Iterator[str]:
    """Yield the non-blank strings and the integers in the JSON `value` as text, except those under `skipped_keys`."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in skipped_keys]
    if isinstance(value, list | tuple):
        for item in value:
            yield from iter_strings(item, skipped_keys)
    elif type(value) in (str, int) and str(value).strip():
        yield replace_surrogates(str(value))


def dump_json(value: Any) -> str:
    """Serialize `value` as chat templates do, without escaping non-ASCII characters."""
    return replace_surrogates(json.dumps(value, ensure_ascii=False, default=str))


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate in `text` with U+FFFD. JSON can encode one, but no tokenizer accepts it."""
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def iter_escaped_variants(text: str) -> Iterator[str]:
    """Yield `text` as it is, then JSON-escaped, JSON-escaped as ASCII, and JSON-escaped twice."""
    yield text
    escaped = json.dumps(text, ensure_ascii=False)[1:-1]
    yield escaped
    yield json.dumps(text)[1:-1]
    yield json.dumps(escaped, ensure_ascii=False)[1:-1]
