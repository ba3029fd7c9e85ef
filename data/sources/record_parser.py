"""Parsing of a record's fields into texts, chats and pairs, in the shapes that fine-tuning tools accept."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

from ..readers import RawRecord, decode_json_text
from .contents import Content, Conversation, PromptCompletion, Text, TokenIds
from .messages import ParsedMessages, parse_messages

CHAT_FIELDS = "messages", "conversations", "conversation"
TEXT_FIELDS = "text", "content"
PREFERENCE_FIELDS = "chosen", "rejected"
# The order decides the order of a record's contents, on which the hash of an audit depends.
PAIR_FIELDS = [
    *(("prompt", answer) for answer in ("completion", "chosen", "rejected", "response")),
    *(("instruction", answer) for answer in ("output", "response")),
    *(("question", answer) for answer in ("answer", "chosen", "rejected")),
    ("input", "output"),
    ("prefix", "suffix"),
    *((prompt, answer) for prompt in ("instruction", *CHAT_FIELDS, "input") for answer in PREFERENCE_FIELDS),
]
# A record needs at least one of these.
CONTENT_FIELDS = tuple(
    dict.fromkeys(
        [CHAT_FIELDS[0], *TEXT_FIELDS, *CHAT_FIELDS, *(prompt for prompt, _ in PAIR_FIELDS), *PREFERENCE_FIELDS]
    )
)
TOKEN_ID_FIELDS = "input_ids", "chosen_input_ids", "rejected_input_ids"
ANSWER_MASK_FIELDS = "completion_mask", "assistant_masks"
TRAINER_FIELDS = "attention_mask", "position_ids", "token_type_ids", "seq_lengths", "length"
IGNORED_LABEL = -100  # The label of a token that is excluded from the loss.
SCALAR_TYPES = str, int, float


class RecordParser:
    """Parses one record, and tracks which of its fields were used."""

    def __init__(self, record: RawRecord) -> None:
        self._record = record
        self._used_names: set[str] = set()
        self._unused_message_values: dict[str, list[Any]] = {}

    def get_unused_fields(self) -> RawRecord:
        """Return the fields of the record that parsing has not used."""
        return {name: value for name, value in self._record.items() if name not in self._used_names}

    def get_unused_message_fields(self) -> dict[str, list[Any]]:
        """Return the unused values in the parsed messages and their parts, under names such as `message.name`."""
        return self._unused_message_values

    def iter_contents(self, field_name: str | None) -> Iterator[Content]:
        """Yield every content of the record, so that none hides another, or only that of the field `field_name`."""
        if field_name:
            content = self._parse_token_ids(field_name) or self._parse_single_field(field_name)
            if content:
                yield content
            return
        text_contents = tuple(self._iter_text_contents())
        for name in TOKEN_ID_FIELDS:
            if token_ids := self._parse_token_ids(name, text_contents):
                yield token_ids
                text_contents = ()
        yield from text_contents

    def _iter_text_contents(self) -> Iterator[Text | Conversation | PromptCompletion]:
        """Yield the contents that consist of a prompt field and an answer field, and then those of single fields."""
        for prompt_name, answer_name in PAIR_FIELDS:
            if answer_name in self._record and answer_name not in self._used_names:
                pair = self._parse_pair(prompt_name, answer_name)
                if pair:
                    yield pair
        # A record with a role is one message of a chat whose other turns are unknown.
        text_names = TEXT_FIELDS[:1] if "role" in self._record else TEXT_FIELDS
        for name in (*CHAT_FIELDS, *text_names, *PREFERENCE_FIELDS):
            if name in self._record and name not in self._used_names:
                content = self._parse_single_field(name)
                if content:
                    yield content

    def _parse_single_field(self, name: str) -> Text | Conversation | None:
        """Parse the field `name` as a whole chat or a whole text, or return None if it is neither."""
        value = self._record.get(name)
        may_be_chat = name in CHAT_FIELDS + PREFERENCE_FIELDS or isinstance(value, list)
        messages = parse_messages(value) if may_be_chat else None
        if messages:
            self._used_names.add(name)
            return self._build_chat(messages)
        if isinstance(value, str) and value.strip() and name not in CHAT_FIELDS:
            self._used_names.add(name)
            return Text(value)
        return None

    def _parse_pair(self, prompt_name: str, answer_name: str) -> Conversation | PromptCompletion | None:
        """Parse two fields as a prompt and its answer, or return None if they are not. Messages give a chat."""
        prompt = self._record.get(prompt_name)
        answer = self._record.get(answer_name)
        if prompt is None or answer is None:
            return None
        prompt_messages = parse_messages(prompt)
        answer_messages = parse_messages(answer)
        if answer_name in PREFERENCE_FIELDS:  # LLaMA-Factory stores each answer as one message.
            answer_messages = answer_messages or parse_messages([answer])
        elif not prompt_messages and not isinstance(answer, list):
            answer_messages = None  # A completion can be JSON text that looks like messages.

        if prompt_messages or answer_messages:
            answer_messages = answer_messages or _wrap_scalar("assistant", answer)
            if not answer_messages:
                return None
            return self._join_messages(prompt_name, prompt_messages, answer_name, answer_messages)
        are_scalars = isinstance(prompt, SCALAR_TYPES) and isinstance(answer, SCALAR_TYPES)
        if prompt_name in CHAT_FIELDS or not are_scalars or not f"{prompt}{answer}".strip():
            return None
        self._used_names |= {prompt_name, answer_name}
        return self._build_pair(prompt_name, str(answer))

    def _build_pair(self, prompt_name: str, completion: str) -> PromptCompletion:
        """Combine the field `prompt_name` and `completion` with the record's system prompt, context and history."""
        context = None
        if prompt_name == "instruction":
            context = self._use_scalar("input") or self._use_scalar("context")
        prompt = str(self._record[prompt_name])
        system = self._use_scalar("system")
        return PromptCompletion(prompt, completion, system, context, self._use_template_args(), self._use_history())

    def _join_messages(
        self, prompt_name: str, prompt: ParsedMessages | None, answer_name: str, answer: ParsedMessages
    ) -> Conversation | None:
        """Return the chat of `answer` after `prompt`, which is None if the field `prompt_name` holds no messages."""
        if prompt is None:
            if prompt_name in CHAT_FIELDS or not isinstance(self._record[prompt_name], SCALAR_TYPES):
                return None
            messages = self._build_pair(prompt_name, "").to_chat().messages[:-1]
            system_messages = [message for message in messages if message["role"] == "system"]
            if system_messages and answer.messages[0]["role"] == "system":
                self._used_names.discard("system")
            prompt = ParsedMessages(messages[len(system_messages) :])

        starts_with_prompt = answer.messages[0]["role"] != "assistant"
        if prompt_name in CHAT_FIELDS and starts_with_prompt:
            return None  # The answer is a whole chat, which is read as a single field.
        self._used_names.add(answer_name)
        if prompt_name in CHAT_FIELDS and prompt.messages[-1]["role"] == "assistant":
            # The answer is an alternative to the last turn. The field stays unused, so it is also read as it is.
            return self._build_chat(ParsedMessages(prompt.messages[:-1]) + answer)
        self._used_names.add(prompt_name)
        if starts_with_prompt and all(message in answer.messages for message in prompt.messages):
            return self._build_chat(ParsedMessages([], prompt.unused_values) + answer)
        return self._build_chat(prompt + answer)

    def _build_chat(self, parsed: ParsedMessages) -> Conversation:
        """Combine the `parsed` messages with the record's system prompt, tools and template variables."""
        for name, value in parsed.unused_values:
            self._unused_message_values.setdefault(f"message.{name}", []).append(value)
        messages = parsed.messages
        if messages[0]["role"] != "system" and (system := self._use_scalar("system")):
            messages = [{"role": "system", "content": system}, *messages]
        tools = decode_json_text(self._record.get("tools"))
        if not isinstance(tools, list | dict):
            return Conversation(messages, None, self._use_template_args())
        self._used_names.add("tools")
        tools = [decode_json_text(tool) for tool in tools] if isinstance(tools, list) else [tools]
        return Conversation(messages, tools or None, self._use_template_args())

    def _parse_token_ids(
        self, name: str, text_contents: tuple[Text | Conversation | PromptCompletion, ...] = ()
    ) -> TokenIds | None:
        """Parse the field `name` as the token ids of `text_contents`, without padding, or return None."""
        input_ids = _parse_integers(self._record.get(name)) if name.endswith("input_ids") else None
        if not input_ids:
            return None
        self._used_names.add(name)
        prefix = name.removesuffix("input_ids")
        columns = {}
        for column_name in ("labels", *ANSWER_MASK_FIELDS, *TRAINER_FIELDS):
            values = _parse_integers(self._record.get(prefix + column_name))
            if column_name in TRAINER_FIELDS or (values and len(values) == len(input_ids)):
                self._used_names.add(prefix + column_name)
            if values and len(values) == len(input_ids):
                columns[column_name] = values

        attention_mask = columns.get("attention_mask")
        indices = [index for index in range(len(input_ids)) if not attention_mask or attention_mask[index]]
        masks = [columns[mask_name] for mask_name in ANSWER_MASK_FIELDS if mask_name in columns]
        if "labels" in columns:
            masks.append([label != IGNORED_LABEL for label in columns["labels"]])
        answer_mask = [all(mask[index] for mask in masks) for index in indices] if masks else []
        unpadded_ids = [input_ids[index] for index in indices] or input_ids
        return TokenIds(unpadded_ids, None if all(answer_mask) else answer_mask, text_contents)

    def _use_scalar(self, name: str) -> str:
        """Return the field `name` as text and mark it as used, or return "" if it is not a string or a number."""
        value = self._record.get(name)
        if not isinstance(value, SCALAR_TYPES):
            return ""
        self._used_names.add(name)
        return str(value)

    def _use_template_args(self) -> dict[str, Any]:
        """Return the record's `chat_template_kwargs` and mark them as used, or return {} if they are not an object."""
        template_args = decode_json_text(self._record.get("chat_template_kwargs"))
        if not isinstance(template_args, dict):
            return {}
        self._used_names.add("chat_template_kwargs")
        return template_args

    def _use_history(self) -> tuple[tuple[str, str], ...]:
        """Return the record's `history` and mark it as used, or return () if it is not a list of pairs of strings."""
        history = decode_json_text(self._record.get("history"))
        if not isinstance(history, list) or not all(map(_is_exchange, history)):
            return ()
        self._used_names.add("history")
        return tuple((str(prompt), str(completion)) for prompt, completion in history)


def split_packed_sequences(record: RawRecord) -> list[RawRecord]:
    """Split `record` at its `seq_lengths`, or where its `position_ids` restart. Return any other record unchanged.

    In training, a packed sequence does not attend to those before it, so each must be scored alone.
    """
    if "seq_lengths" not in record and "position_ids" not in record:
        return [record]
    token_count = len(_parse_integers(record.get("input_ids")) or ())
    sequence_lengths = _parse_integers(record.get("seq_lengths")) or []
    position_ids = _parse_integers(record.get("position_ids")) or []
    starts = {*accumulate(sequence_lengths), *(index for index, position in enumerate(position_ids) if position == 0)}
    starts = {start for start in starts if 0 < start < token_count}
    if not starts:
        return [record]

    columns = {
        name: values
        for name in ("input_ids", "labels", *ANSWER_MASK_FIELDS, *TRAINER_FIELDS)
        if (values := _parse_integers(record.get(name))) and len(values) == token_count
    }
    sequences = [
        {name: values[start:end] for name, values in columns.items()}
        for start, end in pairwise([0, *sorted(starts), token_count])
    ]
    sequences = [sequence for sequence in sequences if any(sequence.get("attention_mask", [1]))] or sequences
    return [record | sequences[0], *sequences[1:]]  # The first keeps the other fields, so that they are read once.


def _is_exchange(value: Any) -> bool:
    """Return whether `value` is a list of one prompt and one completion."""
    return isinstance(value, list) and len(value) == 2 and all(isinstance(item, SCALAR_TYPES) for item in value)


def _wrap_scalar(role: str, value: Any) -> ParsedMessages | None:
    """Return one message of `role` with `value` as its content, or None if `value` is not a string or a number."""
    return parse_messages([{"role": role, "content": value}]) if isinstance(value, SCALAR_TYPES) else None


def _parse_integers(value: Any) -> list[int] | None:
    """Return `value`, a list of integers or its JSON text, as a list. Return None for anything else."""
    items = decode_json_text(value)
    return items if isinstance(items, list) and set(map(type, items)) <= {int, bool} else None
