"""Identifies a server's API, and tests that its responses can be trusted before any training text is sent."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from lmextract.base import InputError, require

from .client import ServerClient, UnsupportedRequestError
from .protocol import UNKNOWN_TOKEN, ServerProtocol, Step
from .text_protocols import OllamaProtocol, OpenAiProtocol
from .token_protocols import LlamaCppProtocol, SglangProtocol, VllmProtocol

log = logging.getLogger(__name__)

# Tokenizers differ most in digits, white space, punctuation and non-Latin text.
TEST_TEXTS = (
    "One morning the three of them went to the old market and bought a",
    "Order 4920-1187 (est. $36.50) isn't due:\n\tif x_1 >= 0:    return",
    "Grüße aus Köln, 東京 и Москва",
)
PROTOCOLS_BY_OWNER: dict[str, type[ServerProtocol]] = {"sglang": SglangProtocol, "llamacpp": LlamaCppProtocol}
FINGERPRINT_LENGTH = 12
FINGERPRINT_OUTPUT_TOKENS = 24  # After each test text, if the server reports no log-probabilities.
SAMPLING_TRIAL_COUNT = 4
SAMPLING_TRIAL_TOKENS = 6
CONSISTENCY_TRIAL_TOKENS = 4
MIN_CONSISTENT_FRACTION = 2 / 3  # A near tie may disagree, as may a text that the server tokenizes again.
MAX_PREFILL_DECODE_GAP = 1.0  # In nats. Prefill and decode kernels round differently in bfloat16.


@dataclass(frozen=True)
class ServerConnection:
    """A server that has passed its tests."""

    protocol: ServerProtocol
    has_prompt_logprobs: bool
    has_logprobs: bool  # Of generated tokens.
    # The top log-probability, or else the argmax token, at fixed positions of test texts. It identifies the weights.
    fingerprint: list[float]


class _Model(Struct):
    id: str
    owned_by: str | None = None


class _ModelList(Struct):
    data: list[_Model]


class _OllamaVersion(Struct):
    version: str


def connect_to_server(client: ServerClient, model_name: str | None, tokenizer: Any) -> ServerConnection:
    """Identify and test the server of `client`, whose model `model_name` must use `tokenizer`.

    Raise `InputError` if the server is unreachable, alters prompts or outputs, or does not decode greedily.
    """
    try:
        protocol = _detect_protocol(client, _select_model(client, model_name), tokenizer)
        protocol.check_tokenizer(TEST_TEXTS)
        token_ids = tokenizer.encode(TEST_TEXTS[0])[: FINGERPRINT_LENGTH + 2]
        _check_determinism(protocol, token_ids)
        steps = [protocol.generate(token_ids[:end], 1)[0] for end in range(2, len(token_ids))]
        _check_prompt_dependence(protocol, steps)
        _check_consistency(protocol, token_ids)
        has_prompt_logprobs = _verify_prompt_logprobs(protocol, token_ids, steps)
        has_logprobs = any(step.logprobs for step in steps)
        if not has_logprobs:  # Two checkpoints of one model often agree in a few argmax tokens.
            for text in TEST_TEXTS:
                steps += protocol.generate(tokenizer.encode(text), FINGERPRINT_OUTPUT_TOKENS)
    except ConnectionError as error:
        raise InputError(str(error)) from error
    fingerprint = [float(max(step.logprobs.values(), default=step.argmax_token)) for step in steps]
    return ServerConnection(protocol, has_prompt_logprobs, has_logprobs, fingerprint)


def _select_model(client: ServerClient, model_name: str | None) -> _Model:
    """Return the server's model `model_name`, or its only model if that is None."""
    models = client.send_request("/v1/models", _ModelList).data
    # Ollama lists a model with its tag.
    matches = [model for model in models if model_name in (None, model.id, model.id.removesuffix(":latest"))]
    names = ", ".join(model.id for model in models[:10]) or "none"
    require(len(matches) == 1, f"`server_model` must name one of the models of `server={client.url}`: {names}")
    return matches[0]


def _detect_protocol(client: ServerClient, model: _Model, tokenizer: Any) -> ServerProtocol:
    """Return the most capable protocol that the server of `client` supports for `model`."""
    if model.owned_by in PROTOCOLS_BY_OWNER:
        return PROTOCOLS_BY_OWNER[model.owned_by](client, model.id, tokenizer)
    with suppress(UnsupportedRequestError):
        client.send_request("/api/version", _OllamaVersion)
        return OllamaProtocol(client, model.id, tokenizer)
    with suppress(UnsupportedRequestError):  # A gateway in front of vLLM may report any owner.
        protocol = VllmProtocol(client, model.id, tokenizer)
        protocol.check_tokenizer(TEST_TEXTS[:1])
        protocol.generate(tokenizer.encode(TEST_TEXTS[0])[:2], 1)
        return protocol
    return OpenAiProtocol(client, model.id, tokenizer)


def _check_determinism(protocol: ServerProtocol, token_ids: list[int]) -> None:
    """Raise `InputError` if repeated requests after `token_ids` give different tokens.

    If the server reports log-probabilities, `generate` checks each token against them, which tolerates ties.
    """
    trials = [protocol.generate(token_ids, SAMPLING_TRIAL_TOKENS) for _ in range(SAMPLING_TRIAL_COUNT)]
    is_verified = all(step.argmax_token in step.logprobs for steps in trials for step in steps)
    outputs = {tuple(step.argmax_token for step in steps) for steps in trials}
    require(is_verified or len(outputs) == 1, f"`server={protocol.client.url}` samples at temperature 0")


def _check_prompt_dependence(protocol: ServerProtocol, steps: list[Step]) -> None:
    """Raise `InputError` if the `steps` after different prompts are all equal, as with empty outputs or NaN logits."""
    require(
        any(step != steps[0] for step in steps),
        f"`server={protocol.client.url}` gives the same output for every prompt",
    )


def _check_consistency(protocol: ServerProtocol, token_ids: list[int]) -> None:
    """Raise `InputError` unless the server's own outputs, after prefixes of `token_ids`, count as reproduced.

    An audit tests the training text in the same way, so it would find nothing on a server that fails this test, such as
    one that strips the white space from its outputs or puts the prompt before them.
    """
    matches = []
    for end in range(2, len(token_ids), CONSISTENCY_TRIAL_TOKENS - 1):
        output = [step.argmax_token for step in protocol.generate(token_ids[:end], CONSISTENCY_TRIAL_TOKENS)]
        if UNKNOWN_TOKEN in output:
            continue
        for position in range(1, len(output)):
            (step,) = protocol.generate(token_ids[:end] + output[:position], 1, output[position:])
            matches.append(step.argmax_token == output[position])
    require(
        sum(matches) >= MIN_CONSISTENT_FRACTION * len(matches),
        f"`server={protocol.client.url}` does not reproduce its own outputs at temperature 0",
    )


def _verify_prompt_logprobs(protocol: ServerProtocol, token_ids: list[int], generated_steps: list[Step]) -> bool:
    """Return whether the server's prompt log-probabilities for `token_ids[2:]` agree with its `generated_steps`."""
    try:
        prompt_steps = protocol.score_prompt(token_ids, 2)
    except UnsupportedRequestError as error:
        log.info("The server is audited by generation, because %s.", error)
        return False
    for (token, logprobs), prompt_step in zip(generated_steps, prompt_steps, strict=True):
        if abs(prompt_step.logprobs.get(token, -float("inf")) - logprobs.get(token, 0)) > MAX_PREFILL_DECODE_GAP:
            log.info(
                "The server is audited by generation, because its prompt log-probabilities contradict its outputs."
            )
            return False
    return True
