"""The APIs that take and return token ids: those of vLLM, SGLang and llama.cpp."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from lmextract.base import count_common_prefix, require

from .client import UnsupportedRequestError
from .protocol import TIE_MARGIN, TOP_LOGPROB_COUNT, ServerProtocol, Step

# Servers take their defaults from the model's generation config, so every penalty is turned off explicitly.
GREEDY_OPTIONS = {"temperature": 0, "presence_penalty": 0, "frequency_penalty": 0}
MIN_LOGPROB = -9999.0  # This stands for −∞, which JSON cannot hold.


class TokenProtocol(ServerProtocol):
    """An API whose prompts are token ids."""

    def check_tokenizer(self, texts: Sequence[str]) -> None:
        """Raise `InputError` unless the server's token ids for `texts` equal those of `self.tokenizer`."""
        for text in texts:
            require(
                self._tokenize_text(text) == self._encode_text(text),
                f"`server={self.client.url}` has another tokenizer than `model`",
            )

    def _tokenize_text(self, text: str) -> list[int]:
        """Return the server's token ids for `text`, with no BOS token."""
        body = {"model": self.model_name, "prompt": text, "add_special_tokens": False}
        return self.client.send_request("/tokenize", _Tokens, body).tokens

    def _build_prompt_steps(self, targets: list[int], logprobs: list[dict[int, float]]) -> list[Step]:
        """Return a step for each of `targets`, after checking that its entry of `logprobs` includes that target."""
        if len(logprobs) != len(targets) or any(token not in top for token, top in zip(targets, logprobs, strict=True)):
            raise UnsupportedRequestError(f"`server={self.client.url}` returned incomplete prompt log-probabilities")
        # In a tie the true token counts as the argmax, since greedy decoding may select it.
        return [
            Step(target if top[target] == max(top.values()) else max(top, key=top.__getitem__), top)
            for target, top in zip(targets, logprobs, strict=True)
        ]


class Usage(Struct):
    prompt_tokens: int


class _Tokens(Struct):
    tokens: list[int]


class _VllmLogprob(Struct):
    logprob: float


class _VllmLogprobs(Struct):
    top_logprobs: list[dict[Annotated[str, Meta(pattern=r"^token_id:\d+$")], float]]


class _VllmChoice(Struct):
    token_ids: list[int]
    logprobs: _VllmLogprobs
    prompt_logprobs: list[dict[int, _VllmLogprob] | None] | None = None


class _VllmResponse(Struct):
    choices: tuple[_VllmChoice]
    usage: Usage


class VllmProtocol(TokenProtocol):
    """vLLM's extension of `/v1/completions`."""

    name = "vllm"
    default_concurrency = 32

    def score_prompt(self, token_ids: list[int], start: int) -> list[Step]:
        """Return the steps that predict `token_ids[start:]`, from one request with `prompt_logprobs`."""
        entries = self._complete_prompt(token_ids, 1, prompt_logprobs=TOP_LOGPROB_COUNT).prompt_logprobs or []
        logprobs = [{token: value.logprob for token, value in (entry or {}).items()} for entry in entries[start:]]
        return self._build_prompt_steps(token_ids[start:], logprobs)

    def _request_steps(self, prompt: list[int], max_tokens: int, expected: Sequence[int]) -> list[Step]:
        choice = self._complete_prompt(prompt, max_tokens)
        return [
            Step(token, {int(key.removeprefix("token_id:")): logprob for key, logprob in top.items()})
            for token, top in zip(choice.token_ids, choice.logprobs.top_logprobs, strict=False)
        ]

    def _complete_prompt(self, prompt: list[int], max_tokens: int, **options: Any) -> _VllmChoice:
        """Request `max_tokens` greedy tokens after `prompt`, with additional request `options`."""
        body = {
            "model": self.model_name,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "repetition_penalty": 1,
            "logprobs": TOP_LOGPROB_COUNT,
            "ignore_eos": True,
            "add_special_tokens": False,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        response = self.client.send_request("/v1/completions", _VllmResponse, body | GREEDY_OPTIONS | options)
        self._check_prompt_length(response.usage.prompt_tokens, len(prompt))
        return response.choices[0]


_SglangLogprob = tuple[float | None, int, str | None]  # The log-probability, the token id and its text.


class _SglangMetaInfo(Struct):
    prompt_tokens: int
    output_token_logprobs: list[_SglangLogprob]
    output_top_logprobs: list[list[_SglangLogprob]]
    input_token_logprobs: list[_SglangLogprob] = []
    input_top_logprobs: list[list[_SglangLogprob] | None] = []


class _SglangResponse(Struct):
    meta_info: _SglangMetaInfo


class SglangProtocol(TokenProtocol):
    """SGLang's `/generate`."""

    name = "sglang"
    default_concurrency = 32

    def score_prompt(self, token_ids: list[int], start: int) -> list[Step]:
        """Return the steps that predict `token_ids[start:]`, from one request with `logprob_start_len`."""
        info = self._complete_prompt(token_ids, 1, logprob_start=start - 1)  # The first entry has no log-probability.
        entries = zip(info.input_token_logprobs[1:], info.input_top_logprobs[1:], strict=False)
        logprobs = [_parse_sglang_logprobs([*top, target]) if top else {} for target, top in entries]
        return self._build_prompt_steps(token_ids[start:], logprobs)

    def _request_steps(self, prompt: list[int], max_tokens: int, expected: Sequence[int]) -> list[Step]:
        info = self._complete_prompt(prompt, max_tokens, logprob_start=-1)
        entries = zip(info.output_token_logprobs, info.output_top_logprobs, strict=False)
        return [Step(selected[1], _parse_sglang_logprobs([*top, selected])) for selected, top in entries]

    def _complete_prompt(self, prompt: list[int], max_tokens: int, logprob_start: int) -> _SglangMetaInfo:
        """Request `max_tokens` greedy tokens, and the prompt's log-probabilities from `logprob_start` (−1: none)."""
        options = {"max_new_tokens": max_tokens, "repetition_penalty": 1, "ignore_eos": True}
        body = {
            "input_ids": prompt,
            "sampling_params": GREEDY_OPTIONS | options,
            "return_logprob": True,
            "logprob_start_len": logprob_start,
            "top_logprobs_num": TOP_LOGPROB_COUNT,
        }
        info = self.client.send_request("/generate", _SglangResponse, body).meta_info
        self._check_prompt_length(info.prompt_tokens, len(prompt))
        return info


def _parse_sglang_logprobs(entries: list[_SglangLogprob]) -> dict[int, float]:
    """Return the log-probabilities in SGLang's `entries` by token id."""
    return {token: MIN_LOGPROB if logprob is None else logprob for logprob, token, _ in entries}


class _LlamaLogprob(Struct):
    id: int
    logprob: float
    top_logprobs: "list[_LlamaLogprob]" = []


class _LlamaResponse(Struct):
    tokens: list[int]
    tokens_evaluated: int
    completion_probabilities: list[_LlamaLogprob] = []


class _LlamaProperties(Struct):
    total_slots: int = 1


class LlamaCppProtocol(TokenProtocol):
    """llama-server's `/completion`. It has no prompt log-probabilities, and ignores `echo` silently."""

    name = "llama.cpp"

    def get_concurrency(self) -> int:
        """Return the server's number of slots. More requests would evict each other's cached prompts."""
        return self.client.send_request("/props", _LlamaProperties).total_slots

    def _request_steps(self, prompt: list[int], max_tokens: int, expected: Sequence[int]) -> list[Step]:
        """Decode with the prompt cache, which keeps an audit's time linear, and again without it after a near tie."""
        steps = self._complete_prompt(prompt, max_tokens, cache_prompt=True)
        match_count = count_common_prefix(np.array([step.argmax_token for step in steps]), np.array(expected))
        has_tie = any(map(_is_near_tie, steps[: match_count + 1], expected))
        return self._complete_prompt(prompt, max_tokens, cache_prompt=False) if has_tie else steps

    def _tokenize_text(self, text: str) -> list[int]:
        return self.client.send_request("/tokenize", _Tokens, {"model": self.model_name, "content": text}).tokens

    def _complete_prompt(self, prompt: list[int], max_tokens: int, cache_prompt: bool) -> list[Step]:
        """Request up to `max_tokens` greedy tokens. `ignore_eos` is not set, since here it bans the EOS token."""
        body = {
            "model": self.model_name,
            "prompt": prompt,
            "n_predict": max_tokens,
            "samplers": ["temperature"],
            "n_probs": TOP_LOGPROB_COUNT,
            "return_tokens": True,
            "cache_prompt": cache_prompt,
            "response_fields": list(_LlamaResponse.__struct_fields__),
        }
        response = self.client.send_request("/completion", _LlamaResponse, body | GREEDY_OPTIONS)
        self._check_prompt_length(response.tokens_evaluated, len(prompt))
        # The server omits the entry of a token that leaves a UTF-8 character incomplete. After that the entries cannot
        # be aligned by position, so they are aligned by token id.
        entries = response.completion_probabilities[::-1]
        steps = []
        for token in response.tokens:
            top = entries.pop().top_logprobs if entries and entries[-1].id == token else []
            steps.append(Step(token, {entry.id: entry.logprob for entry in top}))
        return steps


def _is_near_tie(step: Step, target: int) -> bool:
    """Return whether `target` and another token are both within `TIE_MARGIN` of the top of `step`."""
    threshold = max(step.logprobs.values(), default=0) - TIE_MARGIN
    tied_tokens = [token for token, logprob in step.logprobs.items() if logprob >= threshold]
    return len(tied_tokens) > 1 and target in tied_tokens
