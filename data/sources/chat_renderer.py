"""Rendering of chats as they were trained and as they are served, including the text that a template drops."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lmextract.base import InputError

from .chat_template import PLACEHOLDER, ChatTemplate
from .contents import (
    REASONING_FIELDS,
    SYSTEM_ROLES,
    TOOL_CALL_FIELDS,
    Conversation,
    Message,
    RenderedText,
    Span,
    Text,
    get_message_strings,
)
from .json_values import dump_json, iter_escaped_variants, iter_strings, replace_surrogates
from .turn_locator import TurnLocator

TAG = re.compile(r"<[^<>\s]{1,20}>")
WORD = re.compile(r"\w+")
STANDARD_ROLES = *SYSTEM_ROLES, "user", "assistant", "model", "tool", "function", "ipython", "environment"
TEMPLATE_SETTINGS = "date_string", "reasoning_effort"  # Template variables that hold no record content.
MAX_CACHED_SKELETONS = 1024
MAX_OVERLAP_LENGTH = 64  # Characters of markup that both a generation prompt and its turn can contain.
# A turn that is rendered separately keeps between one and two times this many characters of context, which is more
# than a chunk of a long document has. Without a bound, the total length would be quadratic in the number of turns.
CONTEXT_STEP = 20_000


class Turn(NamedTuple):
    """A message and its character range in a rendered chat."""

    role: str
    start: int
    end: int


class Skeleton(NamedTuple):
    """What a template prints for one sequence of roles, whatever the messages say."""

    markup: list[str]  # The text before, between and after the contents.
    has_served_variants: bool


@dataclass(frozen=True)
class RenderedChat:
    """A chat with its rendered text and the range of each message."""

    locator: TurnLocator
    turns: list[Turn]
    skeleton: Skeleton | None  # Set if the text is exactly the message contents inside this skeleton.

    @cached_property
    def dropped_turns(self) -> dict[int, str]:
        """By message index, the complete text of each turn of which the template drops a part."""
        if self.skeleton:
            return {}
        complete_turns = {}
        for index, (message, turn) in enumerate(zip(self.locator.chat.messages, self.turns, strict=True)):
            strings = get_message_strings(message)
            if is_text_dropped(strings, self.locator.text[turn.start : turn.end]):
                last_turn = self.locator.render_as_last_turn(index, (turn.start, turn.end))
                complete_turns[index] = _format_message(message) if is_text_dropped(strings, last_turn) else last_turn
        return complete_turns

    def iter_saved_renderings(self) -> Iterator[RenderedText]:
        """Yield the whole chat, and then each turn that loses text there, complete and after its context."""
        # An incomplete assistant turn is content, but no answer.
        turns = [
            turn._replace(role="") if index in self.dropped_turns and turn.role == "assistant" else turn
            for index, turn in enumerate(self.turns)
        ]
        yield self._build_rendering(self.locator.text, turns)
        yield from self._iter_dropped_turns(self.dropped_turns)
        yield from self._iter_dropped_tools()

    def iter_every_turn_renderings(self) -> Iterator[RenderedText]:
        """Yield the chat with each turn as it is printed when it is the last, which keeps all earlier reasoning."""
        text = self.locator.text
        segments = []
        turns = []
        length = 0
        copied_end = 0
        for index, turn in sorted(enumerate(self.turns), key=lambda entry: entry[1].start):
            markup = text[copied_end : turn.start]
            turn_text = text[max(copied_end, turn.start) : turn.end]
            if (turn.role == "assistant" or index in self.dropped_turns) and not self._contains_next_turn(index):
                turn_text = self._get_complete_turn(index)
            segments += [markup, turn_text]
            length += len(markup) + len(turn_text)
            turns.append(Turn(turn.role, length - len(turn_text), length))
            copied_end = max(copied_end, turn.end)
        yield self._build_rendering("".join(segments) + text[copied_end:], turns)
        yield from self._iter_dropped_turns(filter(self._contains_next_turn, self.dropped_turns))
        yield from self._iter_dropped_tools()

    def iter_served_renderings(self) -> Iterator[RenderedText]:
        """Yield each assistant turn after the prompt that a server sends for it, unless the chat has that prompt.

        A prompt that ends in a space is always yielded, since a server tokenizes that space separately.
        """
        if self.skeleton and not self.skeleton.has_served_variants:
            return
        text = self.locator.text
        for index, turn in enumerate(self.turns):
            if turn.role != "assistant" or not index:
                continue
            prompt = self.locator.render_generation_prompt(index, (turn.start, turn.end))
            if prompt is None:
                continue
            shared_length, prompt_suffix = prompt
            if not prompt_suffix:
                if text[shared_length - 1 : shared_length] == " " and shared_length < turn.end:
                    yield self._build_branch(shared_length, "", text[shared_length : turn.end], turn.role)
                continue
            prompt_end = text[max(0, turn.start - MAX_OVERLAP_LENGTH) : shared_length] + prompt_suffix
            if completion := _remove_repeated_markup(prompt_end, self._get_complete_turn(index)):
                yield self._build_branch(shared_length, prompt_suffix, completion, turn.role)

    def _iter_dropped_turns(self, indices: Iterable[int]) -> Iterator[RenderedText]:
        """Yield the complete text of the dropped turn at each of `indices`, after all that precedes it in the chat."""
        for index in indices:
            turn = self.turns[index]
            yield self._build_branch(turn.start, "", self.dropped_turns[index], turn.role)

    def _contains_next_turn(self, index: int) -> bool:
        """Return whether the next message lies within turn `index`, as a tool's result does in some templates."""
        turn = self.turns[index]
        return index + 1 < len(self.turns) and turn.start <= self.turns[index + 1].start < turn.end

    def _get_complete_turn(self, index: int) -> str:
        """Return the text of message `index` as the model would generate it."""
        turn = self.turns[index]
        return self.dropped_turns.get(index) or self.locator.render_as_last_turn(index, (turn.start, turn.end))

    def _build_rendering(self, text: str, turns: list[Turn]) -> RenderedText:
        """Classify the ranges of `turns` in `text`, and find the tool definitions and template variables in it."""
        chat = self.locator.chat
        content_spans = [(turn.start, turn.end) for turn in turns if turn.role not in SYSTEM_ROLES]
        content_spans += _find_strings(text, (value for _, value in iter_template_strings(chat)))
        system_spans = [(turn.start, turn.end) for turn in turns if turn.role in SYSTEM_ROLES]
        system_spans += _find_strings(text, iter_strings(chat.tools))
        answers = [(turn.start, turn.end) for turn in turns if turn.role == "assistant" and turn.start < turn.end]
        return RenderedText(Text(text), tuple(answers), tuple(content_spans), tuple(system_spans), is_templated=True)

    def _build_branch(self, shared_length: int, markup: str, turn_text: str, role: str) -> RenderedText:
        """Render `markup` and a turn of `role` after the first `shared_length` characters of the chat, as context."""
        offset = max(0, shared_length // CONTEXT_STEP - 1) * CONTEXT_STEP
        context = self.locator.text[offset:shared_length] + markup
        spans = ((len(context), len(context) + len(turn_text)),)
        return RenderedText(
            Text(context + turn_text),
            answers=spans if role == "assistant" else (),
            content_spans=() if role in SYSTEM_ROLES else spans,
            system_spans=spans if role in SYSTEM_ROLES else (),
            is_templated=not offset,
            context_length=len(context),
            offset=offset,
        )

    def _iter_dropped_tools(self) -> Iterator[RenderedText]:
        """Yield the tool definitions as JSON if the template drops any of their text."""
        tools = self.locator.chat.tools
        if tools and is_text_dropped(list(iter_strings(tools)), self.locator.text):
            yield build_system_rendering(dump_json(tools))


class ChatRenderer:
    """Renders chats through `template`. Chats of plain messages share one analysis per sequence of roles."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._skeletons: dict[str, Skeleton | None] = {}
        self._last_chat: RenderedChat | None = None
        self._last_used_default_date = False

    def render_chat(self, chat: Conversation) -> RenderedChat:
        """Render `chat` and locate its messages. The last result is cached, since several forms use it."""
        if self._last_chat and self._last_chat.locator.chat == chat:
            self._template.used_default_date |= self._last_used_default_date
            return self._last_chat
        locator = TurnLocator(self._template, chat)
        skeleton = self._get_skeleton(chat)
        spans = locator.align_markup(skeleton.markup) if skeleton else None
        self._last_chat = _locate_messages(locator, spans, skeleton if spans else None)
        self._last_used_default_date = self._template.used_default_date
        return self._last_chat

    def _get_skeleton(self, chat: Conversation) -> Skeleton | None:
        """Return the skeleton for the roles of `chat`, or None if a message has more than a role and a content."""
        if any(len(message) > 2 for message in chat.messages):
            return None
        roles = [message["role"] for message in chat.messages]
        key = dump_json([roles, chat.tools, chat.template_args])
        if key not in self._skeletons:
            if len(self._skeletons) >= MAX_CACHED_SKELETONS:
                self._skeletons.clear()
            self._skeletons[key] = self._build_skeleton(chat, roles)
        return self._skeletons[key]

    def _build_skeleton(self, chat: Conversation, roles: list[str]) -> Skeleton | None:
        """Render one placeholder for each of `roles`. Return None unless the template prints each exactly once."""
        with suppress(InputError):
            messages = [{"role": role, "content": PLACEHOLDER} for role in roles]
            markup = self._template.render_messages(chat, messages).split(PLACEHOLDER)
            # Distinct contents show whether the template keeps the order, and give each turn something to locate.
            messages = [{"role": role, "content": f"m{index}."} for index, role in enumerate(roles)]
            locator = TurnLocator(self._template, replace(chat, messages=messages))
            if spans := locator.align_markup(markup):
                rendered = _locate_messages(locator, spans, Skeleton(markup, has_served_variants=True))
                return Skeleton(markup, has_served_variants=any(rendered.iter_served_renderings()))
        return None


def _locate_messages(locator: TurnLocator, spans: list[Span] | None, skeleton: Skeleton | None) -> RenderedChat:
    """Pair each message with its range in `spans`, or search for the ranges if `spans` is None."""
    messages = locator.chat.messages
    turns = [
        Turn(message["role"], *span) for message, span in zip(messages, spans or locator.locate_turns(), strict=True)
    ]
    return RenderedChat(locator, turns, skeleton)


def build_system_rendering(text: str) -> RenderedText:
    """Return a system prompt or tool definitions as a text of their own, for a form that has no position for them."""
    return RenderedText(Text(text), answers=(), content_spans=(), system_spans=((0, len(text)),))


def iter_template_strings(chat: Conversation) -> Iterator[tuple[str, str]]:
    """Yield the field name and the text of each template variable and nonstandard role of `chat`.

    These are record content that is read only if the template prints it.
    """
    for name, value in chat.template_args.items():
        if name not in TEMPLATE_SETTINGS and not isinstance(value, int):
            for text in iter_strings(value, skipped_keys=("id",)):
                yield "chat_template_kwargs", text
    for role in dict.fromkeys(message["role"] for message in chat.messages):
        if role.lower() not in STANDARD_ROLES:
            yield "message.role", role


def is_text_dropped(strings: list[str], rendered_text: str) -> bool:
    """Return whether `rendered_text` lacks a word of `strings`. A template may change whitespace, escapes and tags."""
    changed = [
        text for text in strings if not any(escaped in rendered_text for escaped in iter_escaped_variants(text.strip()))
    ]
    if not changed:
        return False
    words = WORD.findall(TAG.sub(" ", " ".join(changed)))
    return not set(WORD.findall(rendered_text)).issuperset(words)


def _remove_repeated_markup(prompt: str, turn_text: str) -> str:
    """Remove the tags at the start of `turn_text` with which `prompt` already ends, such as an opening `<think>`."""
    if not TAG.match(turn_text):
        return turn_text
    lengths = range(min(len(turn_text), MAX_OVERLAP_LENGTH), 1, -1)
    return turn_text[next((length for length in lengths if prompt.endswith(turn_text[:length])), 0) :]


def _find_strings(text: str, strings: Iterable[str]) -> list[Span]:
    """Return the range of the first occurrence in `text` of each of the `strings` that occurs there."""
    starts = ((text.find(string), len(string)) for string in strings)
    return [(start, start + length) for start, length in starts if start >= 0]


def _format_message(message: Message) -> str:
    """Return the reasoning, content and tool calls of `message` in a generic format, where no template prints them."""
    thoughts = [
        f"<think>\n{text}\n</think>\n\n" for name in REASONING_FIELDS for text in iter_strings(message.get(name))
    ]
    tool_calls = [dump_json(message[name]) for name in TOOL_CALL_FIELDS if message.get(name)]
    return replace_surrogates("".join([*thoughts, message["content"], *tool_calls]))
