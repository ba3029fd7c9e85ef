"""What the backend needs from a server's API, and the checks that apply to every response."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from lmextract.base import require

from .client import ServerClient, UnsupportedRequestError

UNKNOWN_TOKEN = -1
TOP_LOGPROB_COUNT = 20  # The most that vLLM and Ollama return by default.
TIE_MARGIN = 0.03  # In nats. Batching and prompt caching can reorder tokens that are this close.


class Step(NamedTuple):
    """The model's prediction for one position."""

    argmax_token: int  # `UNKNOWN_TOKEN` if the server's text does not identify it.
    logprobs: dict[int, float]  # Of the most probable tokens. It is empty if the server reports none.


class ServerProtocol(ABC):
    """The requests and responses of one kind of server. Every method may be called from several threads."""

    name: ClassVar[str]
    default_concurrency: ClassVar[int]

    def __init__(self, client: ServerClient, model_name: str, tokenizer: Any) -> None:
        """Address the model `model_name` through `client`. `tokenizer` is the transformers tokenizer of that model."""
        self.client = client
        self.model_name = model_name
        self.tokenizer = tokenizer

    def generate(self, prompt: list[int], max_tokens: int, expected: Sequence[int] = ()) -> list[Step]:
        """Decode greedily after `prompt`, and return at least one step. The server may stop before `max_tokens`.

        `expected` is the true continuation. It is never sent: it only helps to interpret the response.
        """
        steps = self._request_steps(prompt, max_tokens, expected)[:max_tokens]
        require(steps, f"`server={self.client.url}` generated no token")
        for token, logprobs in steps:
            require(
                token not in logprobs or logprobs[token] >= max(logprobs.values()) - TIE_MARGIN,
                f"`server={self.client.url}` does not select the most probable token at temperature 0",
            )
        return steps

    def score_prompt(self, token_ids: list[int], start: int) -> list[Step]:
        """Return the steps that predict `token_ids[start:]`. Each holds the log-probability of the true token."""
        raise UnsupportedRequestError(f"the {self.name} API has no prompt log-probabilities")

    def get_concurrency(self) -> int:
        """Return the number of requests that the server is expected to process at once."""
        return self.default_concurrency

    @abstractmethod
    def check_tokenizer(self, texts: Sequence[str]) -> None:
        """Raise `InputError` unless the server tokenizes `texts` as `self.tokenizer` does."""

    @abstractmethod
    def _request_steps(self, prompt: list[int], max_tokens: int, expected: Sequence[int]) -> list[Step]:
        """Send the request for `generate`, and return its steps unchecked."""

    def _encode_text(self, text: str) -> list[int]:
        """Return the token ids of `text`, with no BOS token."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _check_prompt_length(self, reported_count: int, expected_count: int) -> None:
        """Raise `InputError` unless the server's `reported_count` of prompt tokens equals `expected_count`."""
        cause = "truncates prompts" if reported_count < expected_count else "adds a template or a BOS token"
        require(
            reported_count == expected_count,
            f"`server={self.client.url}` read {reported_count:,} tokens of a prompt of {expected_count:,}, so it"
            f" {cause}, or has another tokenizer than `model`",
        )
