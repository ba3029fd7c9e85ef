"""The APIs that take and return text: Ollama's, and the plain OpenAI completions API."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from msgspec import Struct

from .client import UnsupportedRequestError
from .protocol import TOP_LOGPROB_COUNT, UNKNOWN_TOKEN, ServerProtocol, Step
from .token_protocols import GREEDY_OPTIONS, Usage

MAX_CHARACTER_TOKENS = 4  # A UTF-8 character has at most four bytes, so at most as many tokens.
REPLACEMENT_CHARACTER = "\ufffd"


class TextCompletion(NamedTuple):
    """A greedy completion as a text API returns it."""

    text: str
    prompt_token_count: int
    steps: list[tuple[str, dict[str, float]]]  # Each token's text, and the top log-probabilities by token text.


class TextProtocol(ServerProtocol):
    """An API whose server tokenizes the prompts itself, and omits special tokens from its outputs."""

    _adds_bos_token = False

    def check_tokenizer(self, texts: Sequence[str]) -> None:
        """Raise `InputError` unless the server counts as many tokens in `texts` as `self.tokenizer` does.

        A server may add the BOS token only if the tokenizer does too. Prompts are then sent without theirs.
        """
        lengths = [len(self._encode_text(text)) for text in texts]
        reported_counts = [self._complete_prompt(text, 1).prompt_token_count for text in texts]
        has_bos_token = self.tokenizer.encode(texts[0])[:1] == [self.tokenizer.bos_token_id]
        self._adds_bos_token = has_bos_token and reported_counts[0] == lengths[0] + 1
        for reported_count, length in zip(reported_counts, lengths, strict=True):
            self._check_prompt_length(reported_count, length + self._adds_bos_token)

    @abstractmethod
    def _complete_prompt(self, prompt: str, max_tokens: int) -> TextCompletion:
        """Request up to `max_tokens` greedy tokens after the text `prompt`."""

    def _request_steps(self, prompt: list[int], max_tokens: int, expected: Sequence[int]) -> list[Step]:
        """Move the ends of the request to character boundaries, since text cannot hold a part of a character."""
        tokens = [*prompt, *expected[: max_tokens + MAX_CHARACTER_TOKENS]]
        start = self._find_character_boundary(tokens, len(prompt), -1)
        end = self._find_character_boundary(tokens, len(prompt) + max_tokens, 1)
        completion = self._complete_token_ids(tokens[:start], end - start)
        steps = self._convert_to_steps(completion, tokens[start:end])
        return steps[len(prompt) - start :] or [Step(UNKNOWN_TOKEN, {})]

    def _find_character_boundary(self, tokens: list[int], position: int, direction: int) -> int:
        """Return the nearest index from `position` in `direction` (±1) at which `tokens` split no character."""
        for index in range(position, position + direction * MAX_CHARACTER_TOKENS, direction):
            tail = tokens[max(0, index - MAX_CHARACTER_TOKENS) : index]
            if index > 0 and not self.tokenizer.decode(tail).endswith(REPLACEMENT_CHARACTER):
                return index
        return position

    def _complete_token_ids(self, prompt: list[int], max_tokens: int) -> TextCompletion:
        """Send the text of `prompt`, and check the number of tokens that the server reads."""
        # An empty prompt is rejected, so a prompt that is only the BOS token keeps it.
        if self._adds_bos_token and prompt[0] == self.tokenizer.bos_token_id and len(prompt) > 1:
            prompt = prompt[1:]
        text = self.tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
        completion = self._complete_prompt(text, max_tokens)
        self._check_prompt_length(completion.prompt_token_count, len(self._encode_text(text)) + self._adds_bos_token)
        return completion

    def _convert_to_steps(self, completion: TextCompletion, expected: list[int]) -> list[Step]:
        """Return the steps of `completion`. Its text is split into the `expected` tokens for as long as it matches."""
        reported_steps = [
            Step(self._token_ids_by_text.get(text, UNKNOWN_TOKEN), self._convert_logprobs(top))
            for text, top in completion.steps
        ]
        if not expected:
            known_steps = list(takewhile(lambda step: step.argmax_token != UNKNOWN_TOKEN, reported_steps))
            return known_steps or [Step(token, {}) for token in self._encode_text(completion.text)]

        match_count, matched_text = self._match_text(completion.text, expected)
        tokens = expected[:match_count]
        # A server stops at a special token without printing it, so that says nothing about the tokens after it.
        is_cut_short = completion.text == matched_text and match_count > 0
        if match_count < len(expected) and not is_cut_short:
            tokens.append(UNKNOWN_TOKEN)

        steps = [Step(token, {}) for token in tokens]
        for index, (token, reported) in enumerate(zip(tokens, reported_steps, strict=False)):
            if token not in (reported.argmax_token, UNKNOWN_TOKEN):
                break
            steps[index] = reported
        return steps

    def _match_text(self, text: str, expected: list[int]) -> tuple[int, str]:
        """Return the number of `expected` tokens that begin `text`, with or without special tokens, and their text."""
        for count in range(len(expected), 0, -1):
            for skip_special_tokens in (False, True):
                expected_text = self._decode_continuation(expected[:count], skip_special_tokens)
                if text.startswith(expected_text):
                    return count, expected_text
        return 0, ""

    def _decode_continuation(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        """Return the text of `token_ids` in the middle of a text. Some tokenizers drop a space at the start of one."""
        return self.tokenizer.backend_tokenizer.decode([self._anchor_id, *token_ids], skip_special_tokens).partition(
            "a"
        )[2]

    def _convert_logprobs(self, logprobs: dict[str, float]) -> dict[int, float]:
        """Return `logprobs` by token id, without the entries whose text identifies no single token."""
        token_ids = self._token_ids_by_text
        return {token_ids[text]: logprob for text, logprob in logprobs.items() if text in token_ids}

    @cached_property
    def _anchor_id(self) -> int:
        """The id of the token for "a", which `_decode_continuation` puts first."""
        return self._encode_text("a")[-1]

    @cached_property
    def _token_ids_by_text(self) -> dict[str, int]:
        """The id of each token that consists of whole characters. The highest id wins, since byte tokens come first."""
        texts = (self._decode_continuation([token_id]) for token_id in range(len(self.tokenizer)))
        return {text: token_id for token_id, text in enumerate(texts) if text and REPLACEMENT_CHARACTER not in text}


class _TokenLogprob(Struct):
    token: str
    logprob: float
    top_logprobs: "list[_TokenLogprob]" = []


def _parse_token_logprobs(entries: list[_TokenLogprob]) -> list[tuple[str, dict[str, float]]]:
    """Return the `steps` of a `TextCompletion` from `entries` in the layout of the chat completions API."""
    return [(entry.token, {top.token: top.logprob for top in entry.top_logprobs[::-1]}) for entry in entries]


class _OllamaResponse(Struct):
    response: str
    prompt_eval_count: int
    logprobs: list[_TokenLogprob] = []


class OllamaProtocol(TextProtocol):
    """Ollama's `/api/generate`. Its OpenAI-compatible endpoint would apply the chat template."""

    name = "ollama"
    default_concurrency = 1  # Ollama has one slot unless OLLAMA_NUM_PARALLEL is set.

    def _complete_prompt(self, prompt: str, max_tokens: int) -> TextCompletion:
        body = {
            "model": self.model_name,
            "prompt": prompt,
            "raw": True,
            "stream": False,
            "truncate": False,
            "shift": False,
            "logprobs": True,
            "top_logprobs": TOP_LOGPROB_COUNT,
            "options": GREEDY_OPTIONS | {"num_predict": max_tokens, "repeat_penalty": 1, "stop": []},
        }
        response = self.client.send_request("/api/generate", _OllamaResponse, body)
        return TextCompletion(response.response, response.prompt_eval_count, _parse_token_logprobs(response.logprobs))


class _OpenAiLogprobs(Struct):
    tokens: list[str] = []
    top_logprobs: list[dict[str, float] | None] | None = None
    content: list[_TokenLogprob] | None = None  # Some servers use the layout of the chat completions API.


class _OpenAiChoice(Struct):
    text: str
    logprobs: _OpenAiLogprobs | None = None


class _OpenAiResponse(Struct):
    choices: tuple[_OpenAiChoice]
    usage: Usage


class OpenAiProtocol(TextProtocol):
    """`/v1/completions` with only the standard fields. `echo` is not used, since many servers ignore it silently."""

    name = "openai"
    default_concurrency = 8

    @cached_property
    def _logprob_count(self) -> int | None:
        """The largest usual number of top log-probabilities that the server accepts, or None if it accepts none."""
        for count in (TOP_LOGPROB_COUNT, 5):
            try:
                self._request_completion("a", 1, count)
            except UnsupportedRequestError:
                continue
            return count
        return None

    def _complete_prompt(self, prompt: str, max_tokens: int) -> TextCompletion:
        response = self._request_completion(prompt, max_tokens, self._logprob_count)
        (choice,) = response.choices
        logprobs = choice.logprobs or _OpenAiLogprobs()
        steps = [(token, top or {}) for token, top in zip(logprobs.tokens, logprobs.top_logprobs or [], strict=False)]
        steps = steps or _parse_token_logprobs(logprobs.content or [])
        return TextCompletion(choice.text, response.usage.prompt_tokens, steps)

    def _request_completion(self, prompt: str, max_tokens: int, logprob_count: int | None) -> _OpenAiResponse:
        """Request `max_tokens` greedy tokens after `prompt`, with `logprob_count` top log-probabilities for each."""
        body = {"model": self.model_name, "prompt": prompt, "max_tokens": max_tokens}
        logprob_option = {"logprobs": logprob_count} if logprob_count else {}
        return self.client.send_request("/v1/completions", _OpenAiResponse, body | GREEDY_OPTIONS | logprob_option)
