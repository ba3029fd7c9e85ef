"""The kinds of content in a record, and the text that a form renders from them."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmextract.base import require

from ..readers import NOT_UTF8_MESSAGE, open_text
from ..tokenizer import Tokens
from .json_values import dump_json, iter_strings, replace_surrogates

type Message = dict[str, Any]
type Span = tuple[int, int]  # A character range with an exclusive end.

BLOCK_CHARACTERS = 2**18  # Characters per read of a text file.
REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"
TOOL_CALL_FIELDS = "tool_calls", "function_call"
SYSTEM_ROLES = "system", "developer"


@dataclass(frozen=True, slots=True)
class Text:
    """Plain text, given as a string or as the path of a file that is read on demand."""

    body: str | Path
    has_lines: bool = False  # It comes from a text file, in which each line may have been a record.

    def iter_blocks(self) -> Iterator[str]:
        """Yield the text in consecutive blocks. A string is one block."""
        if isinstance(self.body, str):
            yield replace_surrogates(self.body)
            return
        with open_text(self.body) as file:
            while block := file.read(BLOCK_CHARACTERS):
                require("\0" not in block, NOT_UTF8_MESSAGE.format(self.body))
                yield block

    def iter_lines(self) -> Iterator[str]:
        """Yield each line with its newline. A very long line is yielded in several parts."""
        remainder = ""
        for block in self.iter_blocks():
            *complete_lines, remainder = (remainder + block).split("\n")
            for line in complete_lines:
                yield f"{line}\n"
            if len(remainder) >= 4 * BLOCK_CHARACTERS:
                yield remainder
                remainder = ""
        yield remainder

    def get_strings(self) -> list[str]:
        """Return the whole text as a list of one string."""
        return ["".join(self.iter_blocks())]

    def serialize(self) -> bytes:
        """Return the bytes that identify this text in the hash of an audit."""
        return "".join(self.iter_blocks()).encode()

    def compute_key(self) -> int:
        """Return a 64-bit hash of the text, without loading a whole file."""
        return compute_record_key(block.encode() for block in self.iter_blocks())


@dataclass(frozen=True, slots=True)
class Conversation:
    """A conversation in the message format of transformers, with its tools and template variables."""

    messages: list[Message]
    tools: Any = None
    template_args: dict[str, Any] = field(default_factory=dict)

    def get_strings(self) -> list[str]:
        """Return each string in the tool definitions and in the messages."""
        message_strings = [text for message in self.messages for text in get_message_strings(message)]
        return [*iter_strings(self.tools), *message_strings]

    def get_json_strings(self) -> list[str]:
        """Return the tools, and each message without its role and content, as the JSON that templates print."""
        message_fields = [
            {key: value for key, value in message.items() if key not in ("role", "content")}
            for message in self.messages
        ]
        return [dump_json(value) for value in (self.tools, *message_fields) if value]

    def serialize(self) -> bytes:
        """Return the bytes that identify this chat in stored audit hashes and seeded samples. The layout is fixed."""
        text = f"Chat(messages={self.messages!r}, tools={self.tools!r}, template_args={self.template_args!r})"
        return text.encode(errors="surrogatepass")


@dataclass(frozen=True, slots=True)
class PromptCompletion:
    """A prompt and its completion, which may or may not have been trained through a chat template."""

    prompt: str
    completion: str
    system: str = ""
    context: str | None = None  # Alpaca's `input`. It is None unless the prompt is an `instruction`.
    template_args: dict[str, Any] = field(default_factory=dict)
    history: tuple[tuple[str, str], ...] = ()  # Earlier prompts, each with its completion.

    @property
    def user_message(self) -> str:
        """The prompt, followed by the context on a new line if there is one."""
        return f"{self.prompt}\n{self.context}" if self.context else self.prompt

    def get_strings(self) -> list[str]:
        """Return each non-empty string in this pair."""
        history_strings = [text for exchange in self.history for text in exchange]
        return [text for text in (self.system, *history_strings, self.prompt, self.context, self.completion) if text]

    def get_json_strings(self) -> list[str]:
        """Return no strings, since a pair has nothing that a template prints as JSON."""
        return []

    def to_chat(self) -> Conversation:
        """Return the equivalent conversation."""
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for prompt, completion in (*self.history, (self.user_message, self.completion)):
            messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        return Conversation(messages, template_args=self.template_args)

    def serialize(self) -> bytes:
        """Return the bytes that identify this pair in stored audit hashes and seeded samples. The layout is fixed."""
        history = f", history={self.history!r}" if self.history else ""
        text = (
            f"Pair(prompt={self.prompt!r}, completion={self.completion!r}, system={self.system!r},"
            f" context={self.context!r}, template_args={self.template_args!r}{history})"
        )
        return text.encode(errors="surrogatepass")


@dataclass(frozen=True, slots=True)
class TokenIds:
    """The `input_ids` that a trainer cached, before a tokenizer has decoded them."""

    input_ids: list[int]
    answer_mask: list[bool] | None = None  # The tokens that the loss was computed on, unless those are all.
    original_contents: tuple[
        Text | Conversation | PromptCompletion, ...
    ] = ()  # The text columns that the trainer kept beside the ids.

    def get_strings(self) -> list[str]:
        """Return each string in the original contents."""
        return [text for content in self.original_contents for text in content.get_strings()]

    def serialize(self) -> bytes:
        """Return the bytes that identify these ids in the hash of an audit."""
        return f"input_ids={self.input_ids}".encode()


@dataclass(frozen=True, slots=True)
class RenderedText:
    """One text as the model would have read it in training."""

    text: Text
    answers: tuple[Span, ...] | None = None  # The assistant turns or the completion. Plain text has None.
    content_spans: tuple[Span, ...] | None = None  # The record's own text, answers included. None means all of it.
    system_spans: tuple[Span, ...] = ()  # System prompts and tool definitions. The remainder is template markup.
    is_templated: bool = False  # The text contains its own BOS token, if the model needs one.
    context_length: int = 0  # Leading characters that are only context, because another rendering contains them.
    tokens: Tokens | None = None  # The tokens, where tokenizing the text would give others.
    line_index: int = 0  # Lines before this one, in a text file that is read by lines.
    offset: int = 0  # Characters before this text in its file or conversation.


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenizedText(Text):
    """The decoded text of cached `input_ids`, with the rendering that preserves those ids."""

    rendering: RenderedText
    searched_spans: tuple[Span, ...]  # The ranges in which secrets are detected. They exclude the special tokens.


type Content = Text | Conversation | PromptCompletion | TokenIds


def get_message_strings(message: Message) -> list[str]:
    """Return the strings in the reasoning, the content and the tool calls of `message`."""
    field_names = (*REASONING_FIELDS, "content", *TOOL_CALL_FIELDS)
    return [text for name in field_names if name in message for text in iter_strings(message[name])]


def compute_record_key(blocks: Iterable[bytes]) -> int:
    """Hash the concatenation of `blocks` to a signed 64-bit integer."""
    hasher = hashlib.blake2b(digest_size=8)
    for block in blocks:
        hasher.update(block)
    return int.from_bytes(hasher.digest(), signed=True)
