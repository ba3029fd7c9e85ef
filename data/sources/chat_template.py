"""Application of a Jinja chat template, independent of the clock and with errors that quote no private text."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, Self

from lmextract.base import InputError, require
from lmextract.engine import Checkpoint

from ..readers import open_text
from .contents import Conversation, Message
from .json_values import replace_surrogates

PLACEHOLDER = "\U0010fffd"  # A private-use character that stands for the content of a message.
DEFAULT_DATE = datetime(2024, 7, 26)  # The date that Llama 3's templates print when they have no clock.
CLOCK_CALL = re.compile(r"""strftime_now\s*\(\s*(?:(["'])(?P<date_format>.*?)\1|[^()]*)\s*\)""")
MAX_TEMPLATE_CHARACTERS = 10**6


class ChatTemplate:
    """The chat template of `tokenizer`, or the Jinja `source` if given, with default `template_args`."""

    def __init__(self, tokenizer: Any, source: str | None, template_args: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._template_args = template_args
        self.is_custom = bool(source)
        self.exists = bool(source or tokenizer.chat_template)
        self.used_default_date = False  # A rendering printed a date, and none was given.

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, path: str | Path | None, template_args: Mapping[str, Any] | None
    ) -> Self:
        """Load the template in the file `path`, or that of `checkpoint` if `path` is None."""
        source = None
        if path is not None:
            with open_text(Path(path)) as file:
                source = file.read(MAX_TEMPLATE_CHARACTERS)
            require("messages" in source, f"`chat_template={path}` prints no messages")
        return cls(checkpoint.tokenizer, source, template_args or {})

    def split_around_turn(self, messages: list[Message], role: str) -> tuple[str, str]:
        """Return the text before and the text after the content of a turn of `role` that follows `messages`."""
        chat = Conversation([*messages, {"role": role, "content": PLACEHOLDER}])
        before, placeholder, after = self.render_messages(chat, chat.messages).rpartition(PLACEHOLDER)
        require(placeholder, f"it prints no {role} turn")
        return before.removesuffix(" "), after  # A tokenizer joins a space to the word that follows it.

    def render_messages(self, chat: Conversation, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """Render `messages` with the tools and template variables of `chat`. Raise InputError if the template fails."""
        template_args = {**self._template_args, **chat.template_args}
        source = ""
        try:
            source, default_dates = _remove_clock(self._tokenizer.get_chat_template(self._source, chat.tools))
            options = {"tools": chat.tools, "chat_template": source, "tokenize": False}
            if add_generation_prompt:
                options["add_generation_prompt"] = True
            text = replace_surrogates(self._tokenizer.apply_chat_template(messages, **template_args | options))
        except Exception as error:  # A template can raise anything, and its message can quote the chat.
            is_literal_message = str(error) and str(error) in source
            raise InputError(str(error) if is_literal_message else f"it raises {type(error).__name__}") from None
        if "date_string" not in template_args and any(date in text for date in default_dates):
            self.used_default_date = True
        return text


@cache
def _remove_clock(source: str) -> tuple[str, list[str]]:
    """Rewrite the template `source` to print `date_string`, or else the default date, in place of today's date.

    Return the new source, and the default date in each format in which it prints it.
    """
    default_dates = []

    def replace_call(call: re.Match[str]) -> str:
        default_dates.append(DEFAULT_DATE.strftime(call["date_format"] or "%Y-%m-%d"))
        return f"(date_string if date_string is defined else {json.dumps(default_dates[-1])})"

    return CLOCK_CALL.sub(replace_call, source), default_dates
