"""Conversion of the message formats of OpenAI, Anthropic, Gemini and ShareGPT to that of transformers."""

from dataclasses import dataclass, field
from typing import Any

from ..readers import decode_json_text
from .contents import REASONING_FIELDS, TOOL_CALL_FIELDS, Message, get_message_strings
from .json_values import dump_json

BODY_FIELDS = "content", "value", "text", "parts", "message"
RENDERED_FIELDS = "role", "content", *REASONING_FIELDS, *TOOL_CALL_FIELDS
MEDIA_TYPES = "image", "audio", "video"
ROLE_ALIASES = {  # The roles of ShareGPT and Gemini.
    "system": "system",
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bot", "ai", "model", "function_call"], "assistant"),
    "observation": "tool",
}


@dataclass
class ParsedMessages:
    """Messages with a role and one string as content, and the values in them that no template is relied on to print."""

    messages: list[Message] = field(default_factory=list)
    unused_values: list[tuple[str, Any]] = field(default_factory=list)  # Each with the name of its field.

    def __add__(self, other: "ParsedMessages") -> "ParsedMessages":
        return ParsedMessages(self.messages + other.messages, self.unused_values + other.unused_values)


def parse_messages(value: Any) -> ParsedMessages | None:
    """Parse `value`, a list of messages or its JSON text. Return None if it is empty or any item is not a message."""
    items = decode_json_text(value)
    if not isinstance(items, list) or not items:
        return None
    parsed = ParsedMessages()
    for item in items:
        message = _parse_message(item, parsed.unused_values)
        if message is None:
            return None
        parsed.messages.append(message)
    return parsed


def _parse_message(value: Any, unused_values: list[tuple[str, Any]]) -> Message | None:
    """Return `value` as a message, or None if it is not one. Append the values that are not read to `unused_values`."""
    value = decode_json_text(value)
    if not isinstance(value, dict):
        return None
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is not None:
            if key.lower() in fields:
                unused_values.append((key.lower(), fields[key.lower()]))
            fields[key.lower()] = item

    role = fields.get("role") or fields.get("from")
    body_name = next((name for name in BODY_FIELDS if name in fields), None)
    other_fields = {key: item for key, item in fields.items() if key not in ("role", "from", body_name)}
    unknown_fields = {key: item for key, item in other_fields.items() if key not in RENDERED_FIELDS}
    body = fields[body_name] if body_name else ""
    if not body and "audio" in unknown_fields:  # OpenAI stores a spoken answer beside an empty content.
        body = [{"type": "audio", "audio": unknown_fields.pop("audio")}]
    if not isinstance(role, str) or (body_name is None and unknown_fields and not get_message_strings(other_fields)):
        return None
    unused_values += unknown_fields.items()
    if fields.get("from", role) != role:
        unused_values.append(("from", fields["from"]))

    thoughts = [part for part in body if _is_thinking_part(part)] if isinstance(body, list) else []
    if thoughts:
        reasoning = "".join(part["thinking"] for part in thoughts)
        if other_fields.setdefault(REASONING_FIELDS[0], reasoning) != reasoning:
            unused_values.append(("thinking", reasoning))
        for part in thoughts:
            unused_values += _get_other_items(part, "thinking")
    uses_aliases = "role" not in fields or "parts" in fields
    return {"role": _normalize_role(role, uses_aliases), "content": _flatten_body(body, unused_values)} | other_fields


def _normalize_role(role: str, uses_aliases: bool) -> str:
    """Return the standard spelling of `role`. With `uses_aliases`, translate the roles of ShareGPT and Gemini too."""
    lowercase_role = role.strip().lower()
    if lowercase_role in ROLE_ALIASES.values():
        return lowercase_role
    return ROLE_ALIASES.get(lowercase_role, role) if uses_aliases else role


def _flatten_body(body: Any, unused_values: list[tuple[str, Any]], is_part: bool = False) -> str:
    """Return the text of a message `body` or of one of its parts. A part of an unknown type is read as its JSON.

    Append the other values of text and media parts to `unused_values`.
    """
    if isinstance(body, str):
        return body
    if isinstance(body, list):
        return "".join(_flatten_body(part, unused_values, is_part=True) for part in body if not _is_thinking_part(part))
    if not isinstance(body, dict):
        return dump_json(body)

    part_type = str(body.get("type") or "text")
    text_name = next((name for name in BODY_FIELDS if body.get(name) is not None), None)
    if any(media_type in part_type for media_type in MEDIA_TYPES):
        return _extract_media_text(body, unused_values)
    # An object with no type and several keys, such as the result of a tool, is data and not a text part.
    is_text_part = "type" in body or len(body) == 1 or (is_part and text_name == "text")
    if part_type.endswith("text") and is_text_part and text_name:
        unused_values += _get_other_items(body, text_name)
        return _flatten_body(body[text_name], unused_values)
    return dump_json(body)


def _extract_media_text(part: dict[str, Any], unused_values: list[tuple[str, Any]]) -> str:
    """Return the transcript or caption in a media `part`, and append its other values to `unused_values`."""
    texts = []
    for key, value in _get_other_items(part):
        if key in ("transcript", "text") and isinstance(value, str):
            texts.append(value)
        elif isinstance(value, dict) and isinstance(value.get("transcript"), str):
            texts.append(value["transcript"])
            unused_values.append((key, value | {"transcript": None}))
        else:
            unused_values.append((key, value))
    return "\n".join(dict.fromkeys(filter(None, texts)))


def _get_other_items(part: dict[str, Any], used_name: str | None = None) -> list[tuple[str, Any]]:
    """Return the items of a content `part` except its type and the one named `used_name`."""
    return [(key.lower(), value) for key, value in part.items() if key not in ("type", used_name)]


def _is_thinking_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("thinking"), str)
