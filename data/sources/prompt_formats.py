"""The forms in which a record may have been turned into training text, and the variants in which it is served."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmextract.base import InputError, require
from lmextract.engine import Checkpoint

from ..readers import decode_json_text
from ..tokenizer import TextTokenizer
from . import skip_reasons
from .chat_renderer import ChatRenderer, build_system_rendering, is_text_dropped, iter_template_strings
from .chat_template import ChatTemplate
from .contents import (
    SYSTEM_ROLES,
    TOOL_CALL_FIELDS,
    Content,
    Conversation,
    PromptCompletion,
    RenderedText,
    Span,
    Text,
    TokenIds,
    TokenizedText,
)
from .read_stats import ReadStats
from .records import Record
from .sources import Sources
from .token_ids import copy_layout, decode_input_ids, tokenize_prompt_separately

FORMS = {
    "whole": "each text as one document",
    "lines": "each line of a text file as a record",
    "joined": "the prompt, directly followed by the completion",
    "newline": "the prompt, a newline, and the completion",
    "alpaca": "in Alpaca's prompt, under its headings",
    "chat": "through the chat template",
    "every-turn": "through the chat template, with the reasoning of every turn kept",
    "raw-arguments": "through the chat template, with the arguments of tool calls left as JSON text",
    "input-ids": "as the token ids that the trainer cached",
}
TEMPLATED_FORMS = "chat", "every-turn", "raw-arguments"
# The fixed text of the Alpaca format (Taori et al. 2023).
ALPACA_HEADER = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
)
ALPACA_HEADER_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context."
    " Write a response that appropriately completes the request.\n\n"
)


class PromptFormatter:
    """Renders the records of `sources` with the tokenizer and chat template of `checkpoint`."""

    def __init__(self, sources: Sources, checkpoint: Checkpoint) -> None:
        require(sources.form in (None, *FORMS), f"`form={sources.form}` must be one of {', '.join(FORMS)}")
        self._sources = sources
        self._checkpoint = checkpoint
        self._tokenizer = TextTokenizer(checkpoint)
        self._template = ChatTemplate.from_checkpoint(checkpoint, sources.chat_template, sources.template_args)
        self._renderer = ChatRenderer(self._template)
        self._is_form_used = False
        self._has_chats = False

    def read_records(self, stats: ReadStats, output_path: Path | None = None) -> Iterator[Record]:
        """Yield the records of the sources, except those in `output_path`, with their token ids decoded."""
        for record in self._sources.read(stats, output_path):
            yield from self.decode_token_ids(record, stats)

    def decode_token_ids(self, record: Record, stats: ReadStats) -> Iterator[Record]:
        """Yield `record`, decoded if it holds token ids, and then its text fields that those ids do not contain."""
        content = record.content
        if not isinstance(content, TokenIds):
            yield record
            return
        contents: list[Content]
        if min(content.input_ids) >= 0 and max(content.input_ids) < self._checkpoint.vocab_size:
            decoded_text, missing_contents = decode_input_ids(content, self._tokenizer)
            contents = [self._restore_layout(record, content, decoded_text)]
            if self._sources.reads_text_outside_ids:
                contents += missing_contents
        else:
            stats.record_skipped_items(skip_reasons.INVALID_TOKEN_IDS, record.location)
            contents = list(content.original_contents)
        for index, decoded_content in enumerate(contents):
            yield record._replace(content=decoded_content, unread_fields={} if index else record.unread_fields)

    def get_candidate_forms(self, record: Record) -> list[str]:
        """Return the requested form if it fits `record`, and otherwise its likely forms, the most likely first."""
        likely_forms, unlikely_forms = self._list_forms(record)
        self._has_chats |= "chat" in likely_forms
        if self._sources.form in likely_forms + unlikely_forms:
            self._is_form_used = True
            return [self._sources.form]
        return ["chat"] if self._template.is_custom and "chat" in likely_forms else likely_forms

    def check_options_used(self) -> None:
        """Raise InputError if `form` or `system` applied to none of the records. Call it after the last record."""
        require(self._is_form_used or not self._sources.form, f"`form={self._sources.form}` fits none of the records")
        require(self._has_chats or not self._sources.system, "`system` needs chats or pairs, and a chat template")

    def render_record(self, record: Record, form: str, stats: ReadStats) -> Iterator[RenderedText]:
        """Yield the renderings of `record` in `form`, which together hold all its text, and count gaps in `stats`."""
        content = record.content
        assert not isinstance(content, TokenIds), "token ids must be decoded first"
        if isinstance(content, TokenizedText):
            yield content.rendering
        elif isinstance(content, Text):
            yield from _render_lines(content) if form == "lines" else [RenderedText(content)]
        elif isinstance(content, PromptCompletion) and form not in TEMPLATED_FORMS:
            yield _render_plain_pair(content, form)
            if content.system:
                yield build_system_rendering(content.system)
            if content.template_args:
                self._count_unprinted_fields(record, content.to_chat(), "", stats)
        else:
            yield from self._render_chat(record, _prepare_chat(content, form), form, stats)

    def render_variants(self, record: Record, form: str, stats: ReadStats) -> Iterator[tuple[str, RenderedText]]:
        """Yield the name and rendering of each variant of `record` whose tokens differ from those in its `form`.

        `served` follows the template's generation prompt, `separate` has the prompt tokenized separately, and `system`
        follows the production system prompt.
        """
        content = record.content
        if not isinstance(content, Conversation | PromptCompletion):
            return
        if form in TEMPLATED_FORMS:
            for rendering in self.render_served_prompts(record, form):
                yield "served", rendering
        if isinstance(content, PromptCompletion):
            for rendering in self._render_separate_prompts(record, content, form):
                yield "separate", rendering
        if self._sources.system and self._template.exists:
            for rendering in self._render_after_system_prompt(record, _prepare_chat(content, form), stats):
                yield "system", rendering

    def render_served_prompts(self, record: Record, form: str) -> Iterator[RenderedText]:
        """Yield each answer of `record` after the prompt that a server sends, where the templated `form` lacks it."""
        assert isinstance(record.content, Conversation | PromptCompletion)
        with suppress(InputError):  # RenderedText the form itself counts the error.
            yield from self._render_served_turns(_prepare_chat(record.content, form))

    def _restore_layout(self, record: Record, token_ids: TokenIds, decoded_text: TokenizedText) -> TokenizedText:
        """Return `decoded_text` with the turns and answers of the chat or pair that `token_ids` encode, if it is known.

        The ids alone do not mark them, so their findings would differ from those of the original `record`.
        """
        for original in token_ids.original_contents:
            if isinstance(original, Text) or (isinstance(original, Conversation) and not self._template.exists):
                continue
            original_record = record._replace(content=original)
            likely_forms, _ = self._list_forms(original_record)
            for form in likely_forms:
                rendering = next(self.render_record(original_record, form, ReadStats()), None)
                if rendering and (restored_text := copy_layout(rendering, decoded_text)):
                    return restored_text
        return decoded_text

    def _list_forms(self, record: Record) -> tuple[list[str], list[str]]:
        """Return the likely forms of `record` in descending order, and the forms that fit it only on request."""
        match record.content:
            case TokenizedText() | TokenIds():
                return ["input-ids"], []
            case Text(has_lines=has_lines):
                return ["whole", "lines"] if has_lines else ["whole"], []
            case Conversation() as chat:
                if not self._template.exists:
                    raise InputError(
                        f"{record.location} is a chat, and {self._checkpoint.name} has no template;"
                        " pass `chat_template`"
                    )
                if _parse_tool_arguments(chat) == chat:
                    return ["chat", "every-turn"], ["raw-arguments"]
                return list(TEMPLATED_FORMS), []
            case PromptCompletion() as pair:
                is_instruction = pair.context is not None
                structured_forms = ["chat"] if self._template.exists else []
                if is_instruction:
                    structured_forms.append("alpaca")
                if is_instruction or pair.system or pair.history or pair.template_args:
                    return [*structured_forms, "joined", "newline"], ["alpaca"]
                return ["joined", "newline", *structured_forms], ["alpaca"]

    def _render_chat(self, record: Record, chat: Conversation, form: str, stats: ReadStats) -> Iterator[RenderedText]:
        """Yield the renderings of `chat` in a templated `form`. Count `record` in `stats` if the template fails."""
        self._template.used_default_date = False
        try:
            rendered = self._renderer.render_chat(chat)
            if self._template.used_default_date:
                stats.record_skipped_items(skip_reasons.UNKNOWN_DATE, record.location)
            self._count_unprinted_fields(record, chat, rendered.locator.text, stats)
            yield from (
                rendered.iter_every_turn_renderings() if form == "every-turn" else rendered.iter_saved_renderings()
            )
        except InputError as error:
            stats.record_skipped_items(skip_reasons.TEMPLATE_ERROR, f"{record.location}: {error}")

    def _count_unprinted_fields(self, record: Record, chat: Conversation, text: str, stats: ReadStats) -> None:
        """Count the template variables and nonstandard roles of `chat` that are missing from `text` as unread."""
        names = {
            name
            for name, string in iter_template_strings(chat)
            if not self._sources.is_ignored(name) and is_text_dropped([string], text)
        }
        if names:
            stats.add_unread_fields(sorted(names), record.get_key())
            if not record.unread_fields:  # Otherwise the record is counted for those.
                stats.record_skipped_items(skip_reasons.UNREAD_FIELD, record.location)

    def _render_served_turns(self, chat: Conversation) -> Iterator[RenderedText]:
        """Yield the assistant turns of `chat` whose generation prompt has other tokens than the rendered chat."""
        rendered = self._renderer.render_chat(chat)
        for rendering in rendered.iter_served_renderings():
            separate = tokenize_prompt_separately(rendering, rendering.context_length, self._tokenizer)
            if separate or not rendered.locator.text.startswith(str(rendering.text.body), rendering.offset):
                yield separate or rendering

    def _render_separate_prompts(self, record: Record, pair: PromptCompletion, form: str) -> Iterator[RenderedText]:
        """Yield `pair` in its plain `form` with the prompt tokenized separately, if that changes the prompt's tokens.

        A prompt that ends in a space is also read in the form `joined`. If it was trained with that space as a token,
        the joined text is improbable, so another form may have been chosen.
        """
        plain_forms = [] if form in TEMPLATED_FORMS else [form]
        if form != "joined" and pair.user_message.endswith(" ") and "joined" in self.get_candidate_forms(record):
            plain_forms.append("joined")
        for plain_form in plain_forms:
            rendering = _render_plain_pair(pair, plain_form)
            boundary = len(str(rendering.text.body)) - len(pair.completion)
            if separate := tokenize_prompt_separately(rendering, boundary, self._tokenizer):
                yield separate

    def _render_after_system_prompt(
        self, record: Record, chat: Conversation, stats: ReadStats
    ) -> Iterator[RenderedText]:
        """Yield the renderings of `chat` with the production system prompt in place of its own, unless they agree."""
        has_system_prompt = chat.messages[0]["role"] in SYSTEM_ROLES
        turns = chat.messages[1:] if has_system_prompt else chat.messages
        served_chat = replace(chat, messages=[{"role": "system", "content": self._sources.system}, *turns])
        if served_chat == chat or not turns:
            return
        try:
            for rendering in self._renderer.render_chat(served_chat).iter_saved_renderings():
                if rendering.content_spans:  # The production system prompt is context, and no finding.
                    yield replace(rendering, context_length=min(rendering.content_spans)[0])
            yield from self._render_served_turns(served_chat)
        except InputError as error:
            stats.record_skipped_items(
                skip_reasons.TEMPLATE_ERROR, f"{record.location} after the production system prompt: {error}"
            )


def _render_lines(text: Text) -> Iterator[RenderedText]:
    """Yield each non-blank line of `text` as a rendering of its own."""
    line_index = 0
    offset = 0
    for line in text.iter_lines():
        if line.strip():
            yield RenderedText(Text(line.removesuffix("\n")), line_index=line_index, offset=offset)
        line_index += line.endswith("\n")
        offset += len(line)


def _render_plain_pair(pair: PromptCompletion, form: str) -> RenderedText:
    """Render the history, prompt and completion of `pair` in a `form` that uses no chat template."""
    text = ""
    if form == "alpaca":
        text = ALPACA_HEADER_WITH_INPUT if pair.context else ALPACA_HEADER
    content_spans = []
    answers: list[Span] = []

    def append_content(markup: str, content: str) -> None:
        nonlocal text
        text += markup + content
        content_spans.append((len(text) - len(content), len(text)))

    exchanges = [(prompt, None, completion) for prompt, completion in pair.history]
    for prompt, context, completion in (*exchanges, (pair.prompt, pair.context, pair.completion)):
        if form == "alpaca":
            append_content("\n\n### Instruction:\n" if answers else "### Instruction:\n", prompt)
            if context:
                append_content("\n\n### Input:\n", context)
            append_content("\n\n### Response:\n", completion)
        else:
            append_content("\n" if answers else "", f"{prompt}\n{context}" if context else prompt)
            append_content("\n" if form == "newline" else "", completion)
        answers.append(content_spans[-1])
    return RenderedText(Text(text), tuple(answers), tuple(content_spans))


def _prepare_chat(content: Conversation | PromptCompletion, form: str) -> Conversation:
    """Return `content` as the chat that is passed to the template in `form`."""
    if isinstance(content, PromptCompletion):
        return content.to_chat()
    return content if form == "raw-arguments" else _parse_tool_arguments(content)


def _parse_tool_arguments(chat: Conversation) -> Conversation:
    """Parse the arguments of each tool call in `chat`. OpenAI stores JSON text, and templates expect an object."""
    if not any(name in message for message in chat.messages for name in TOOL_CALL_FIELDS):
        return chat

    def parse_calls(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: decode_json_text(item) if key == "arguments" else parse_calls(item) for key, item in value.items()
            }
        return [parse_calls(decode_json_text(item)) for item in value] if isinstance(value, list) else value

    messages = [
        message | {name: parse_calls(decode_json_text(message[name])) for name in TOOL_CALL_FIELDS if name in message}
        for message in chat.messages
    ]
    return replace(chat, messages=messages)
