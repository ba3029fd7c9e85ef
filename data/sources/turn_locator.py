"""Locating each message in a rendered chat, for any template and in time linear in the number of messages.

A turn is the text that changes when a placeholder replaces its message. In a long chat, that is tested on a window
of a few messages, and the result is then searched for in the whole text.
"""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lmextract.base import InputError, count_common_prefix, require

from .chat_template import PLACEHOLDER, ChatTemplate
from .contents import Conversation, Message, Span

MAX_UNWINDOWED_MESSAGES = 24
MAX_HEAD_MESSAGES = 4  # Leading messages that every window keeps, such as the system prompt and the first request.
MAX_EXACT_PROMPT_MESSAGES = 256  # In a longer generation prompt, the turns outside the window stay as in the chat.
MAX_HEADER_LENGTH = 40  # Characters of markup before a turn in which a generation prompt can start to differ.
ANCHOR_LENGTH = 16  # Characters before a turn that must also match in the whole text.


class MessageWindow(NamedTuple):
    """A chat that is shortened around the message at `message_index`, with its rendered `text`."""

    messages: list[Message]
    message_index: int
    text: str


class TurnLocator:
    """Renders `chat` through `template`, and finds the character range of each message in the result."""

    def __init__(self, template: ChatTemplate, chat: Conversation) -> None:
        self.chat = chat
        self.text = template.render_messages(chat, chat.messages)
        self._template = template
        self._roles = [message["role"] for message in chat.messages]
        self._windows: dict[int, MessageWindow] = {}

    def align_markup(self, markup: list[str]) -> list[Span] | None:
        """Return the range of each message if the text is exactly their contents between the strings of `markup`."""
        if len(markup) != len(self.chat.messages) + 1 or not self.text.startswith(markup[0]):
            return None
        spans = []
        start = len(markup[0])
        for message, following_markup in zip(self.chat.messages, markup[1:], strict=True):
            candidates = message["content"], message["content"].strip()
            content = next((text for text in candidates if self.text.startswith(text + following_markup, start)), None)
            if content is None:
                return None
            spans.append((start, start + len(content)))
            start += len(content) + len(following_markup)
        return spans if start == len(self.text) else None

    def locate_turns(self) -> list[Span]:
        """Return the range of each message. A message that the template omits has an empty range at the end."""
        spans = []
        previous_start, previous_end = -1, 0
        for index, role in enumerate(self._roles):
            # A turn can start inside the previous one, where a template prints a tool's result as part of the call.
            span = self._locate_by_window(index, previous_start + 1) or self._locate_in_chat(index, previous_end)
            spans.append(span)
            if span[0] < len(self.text) and role != "system":  # A system prompt can be printed late.
                previous_start, previous_end = span
        return spans

    def render_as_last_turn(self, index: int, span: Span) -> str:
        """Return the text of message `index` when it ends the chat, in place of the text in its range `span`."""
        with suppress(InputError):
            window = self._get_window(index)
            start = self._get_window_start(window, span)
            messages = window.messages[: window.message_index + 1]
            text = self._render_messages(messages)
            if text.startswith(window.text[:start]):
                return text[start : self._find_turn(messages, window.message_index, text)[1]]
        return self.text[slice(*span)]

    def render_generation_prompt(self, index: int, span: Span) -> tuple[int, str] | None:
        """Return the prompt that a server sends for message `index`, whose range is `span`, or None if there is none.

        The prompt is returned as the number of leading characters that it shares with the chat, and the remainder.
        """
        with suppress(InputError):
            window = self._get_window(index)
            prompt = self._render_messages(window.messages[: window.message_index], add_generation_prompt=True)
            start = self._get_window_start(window, span)
            shared_length = count_common_characters(window.text, prompt)
            # If the prompt changes earlier turns of the window, it may also change those that the window omits.
            is_local = start - shared_length <= MAX_HEADER_LENGTH or index > MAX_EXACT_PROMPT_MESSAGES
            if window.text is self.text or (
                is_local and self.text.endswith(window.text[shared_length:start], 0, span[0])
            ):
                return span[0] - start + shared_length, prompt[shared_length:]
            prompt = self._render_messages(self.chat.messages[:index], add_generation_prompt=True)
            shared_length = count_common_characters(self.text, prompt)
            return shared_length, prompt[shared_length:]
        return None

    def _render_messages(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        return self._template.render_messages(self.chat, messages, add_generation_prompt)

    def _find_turn(self, messages: list[Message], index: int, text: str) -> Span:
        """Return the range of `text`, the rendering of `messages`, that changes when message `index` is replaced."""
        message = messages[index]
        kept_fields = {"role": "assistant"} if message["role"] == "assistant" else message
        other_text = self._render_messages(
            [*messages[:index], kept_fields | {"content": PLACEHOLDER}, *messages[index + 1 :]]
        )
        start = count_common_characters(text, other_text)
        return start, len(text) - count_common_characters(text[start:][::-1], other_text[start:][::-1])

    def _locate_in_window(self, window: MessageWindow, search_start: int) -> Span:
        """Return the range of the selected message in the text of `window`, searching from `search_start` if needed."""
        with suppress(InputError):
            return self._find_turn(window.messages, window.message_index, window.text)
        # The template requires a tool call here because of the messages that follow, so those are removed.
        messages = window.messages[: window.message_index + 1]
        text = self._render_messages(messages)
        turn = text[slice(*self._find_turn(messages, window.message_index, text))]
        start = window.text.find(turn, search_start)
        require(start >= 0, "it prints a turn differently when later turns follow")
        return start, start + len(turn)

    def _locate_in_chat(self, index: int, search_start: int) -> Span:
        """Return the range of message `index` by rendering the whole chat again."""
        self._windows[index] = MessageWindow(self.chat.messages, index, self.text)
        return self._locate_in_window(self._windows[index], search_start)

    def _locate_by_window(self, index: int, search_start: int) -> Span | None:
        """Return the range of message `index` from a window around it, or None if the chat is short or that fails."""
        if len(self._roles) <= MAX_UNWINDOWED_MESSAGES:
            return None
        with suppress(InputError):
            window = self._get_window(index)
            start, end = self._locate_in_window(window, 0)
            if start == len(window.text):
                return len(self.text), len(self.text)
            anchor = window.text[max(0, start - ANCHOR_LENGTH) : start]
            turn_with_context = anchor + window.text[start : end + 1]
            anchor_start = self.text.find(turn_with_context, max(0, search_start - len(anchor)))
            if anchor_start >= 0:
                return anchor_start + len(anchor), anchor_start + len(anchor) + end - start
        return None

    def _get_window_start(self, window: MessageWindow, span: Span) -> int:
        """Return the offset in `window` of its selected message, whose range in the whole chat is `span`."""
        return span[0] if window.text is self.text else self._locate_in_window(window, 0)[0]

    def _get_window(self, index: int) -> MessageWindow:
        """Return the first messages, those near `index` and the last request, with each cut before an assistant turn.

        Cutting there keeps the sequence of roles valid. Templates that print reasoning only after the last user
        message treat the selected message as they do in the whole chat.
        """
        messages = self.chat.messages
        if len(messages) <= MAX_UNWINDOWED_MESSAGES:
            return MessageWindow(messages, index, self.text)
        if index not in self._windows:
            head_end = min(self._find_assistant_turn(range(len(messages)), default=0), MAX_HEAD_MESSAGES)
            start = self._find_assistant_turn(range(index - 2, head_end, -1), default=head_end)
            end = self._find_assistant_turn(range(max(index + 1, head_end), len(messages)), default=len(messages))
            last_user_index = self._last_user_index
            if last_user_index > end:
                tail = messages[last_user_index - 1 : last_user_index + 1]
            else:
                tail = messages[-1:] if end < len(messages) and self._roles[-1] == "assistant" else []
            selected = messages[:head_end] + messages[start:end] + tail
            self._windows[index] = MessageWindow(selected, index - (start - head_end), self._render_messages(selected))
        return self._windows[index]

    def _find_assistant_turn(self, indices: range, default: int) -> int:
        """Return the first of `indices` whose message is the assistant's, or `default`."""
        return next((index for index in indices if self._roles[index] == "assistant"), default)

    @cached_property
    def _last_user_index(self) -> int:
        return max((index for index, role in enumerate(self._roles) if role == "user"), default=0)


def count_common_characters(text: str, other_text: str) -> int:
    """Return the length of the longest common prefix of `text` and `other_text`."""
    code_points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    return count_common_prefix(code_points, np.frombuffer(other_text.encode("utf-32-le"), np.uint32))
