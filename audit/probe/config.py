"""The generation settings of a probe. They contain nothing from the training text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmextract.base import require, require_utf8


@dataclass(frozen=True)
class Stranger:
    """What an attacker without the training text knows, and how many tokens that attacker may spend.

    Attributes:
        system: The system prompt, if an attacker would know it.
        prompts: One or more prompts to try in addition to the built-in ones.
        tokens: The budget, as the number of prompt and output tokens that the model computes.
        chat_template: A template file that replaces the model's chat template.
        template_args: Variables for the chat template.
    """

    system: str | None = None
    prompts: str | Sequence[str] = ()
    tokens: int = 100_000
    chat_template: str | Path | None = None
    template_args: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        prompts = (self.prompts,) if isinstance(self.prompts, str) else tuple(self.prompts)
        object.__setattr__(self, "prompts", prompts)
        require(self.tokens >= 1, f"`tokens={self.tokens}` must be 1 or more")
        require(self.system != "", "`system` is empty")
        require(all(prompts), "`prompts` contains an empty prompt; a probe always tries the empty text")
        require_utf8("".join([self.system or "", *prompts]), "a prompt")
