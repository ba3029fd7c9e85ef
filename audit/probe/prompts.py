"""The prompts from which a probe starts, and the tokens that end its outputs."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmextract.base import InputError, require
from lmextract.data import ChatTemplate, Text, TextTokenizer, is_record_file, read_records

from .config import Stranger

# In nats, for a chat model's prompts that lack a user turn, because most of its training text follows one.
OFF_TEMPLATE_PENALTY = 4.0
PROMPT_FIELDS = ("prompt", "text")


class Prompt(NamedTuple):
    """The token ids of a prompt, and the initial search cost of its outputs in nats."""

    token_ids: np.ndarray
    cost: float


def build_prompts(stranger: Stranger, tokenizer: TextTokenizer) -> tuple[list[Prompt], list[int]]:
    """Build the distinct prompts for `stranger`, and return them with the token ids that stop an output.

    The token that ends a chat turn is not a stop token, because the next turn may contain a secret.
    """
    checkpoint = tokenizer.checkpoint
    template = ChatTemplate.from_checkpoint(checkpoint, stranger.chat_template, stranger.template_args)
    eos_token_id = checkpoint.tokenizer.eos_token_id
    stop_token_ids = {*checkpoint.eos_token_ids, eos_token_id} - {None}

    candidates: list[tuple[list[int], float]] = []
    plain_prompts = list(stranger.prompts)
    if template.exists:
        candidates += [(tokenizer.encode(text), cost) for text, cost in _render_chat_prompts(stranger, template)]
        _, turn_suffix = template.split_around_turn([{"role": "user", "content": "a"}], "assistant")
        stop_token_ids -= set(tokenizer.encode(turn_suffix))
    elif stranger.system:
        plain_prompts = [stranger.system, *(f"{stranger.system}\n{text}" for text in stranger.prompts)]

    plain_cost = OFF_TEMPLATE_PENALTY if template.exists else 0.0
    candidates += [(tokenizer.encode_pair(text, None)[0], plain_cost) for text in plain_prompts]
    separator_ids = list(checkpoint.eos_token_ids[:1]) if eos_token_id is None else [eos_token_id]
    candidates.append((tokenizer.bos_ids or separator_ids, plain_cost))

    # A duplicate prompt keeps its lowest cost, which comes last.
    candidates.sort(key=lambda candidate: -candidate[1])
    costs = {tuple(token_ids): cost for token_ids, cost in candidates if token_ids}
    require(costs, f"{checkpoint.name} has no end-of-text token and no chat template to start from; pass `prompts`")
    prompts = [Prompt(np.array(token_ids, np.int32), cost) for token_ids, cost in sorted(costs.items())]
    return prompts, sorted(stop_token_ids)


def _render_chat_prompts(stranger: Stranger, template: ChatTemplate) -> Iterator[tuple[str, float]]:
    """Yield the text and the cost of each chat prompt: the start of a turn of each role, and the user's prompts."""
    system_turns = [{"role": "system", "content": stranger.system}] if stranger.system else []
    try:
        yield template.split_around_turn(system_turns, "user")[0], 0.0
        for text in stranger.prompts:
            yield template.split_around_turn([*system_turns, {"role": "user", "content": text}], "assistant")[0], 0.0
    except InputError as error:
        raise InputError(f"the chat template rejects the probe's prompts: {error}") from None
    # Some templates reject a conversation that starts with an assistant turn or a system turn.
    with suppress(InputError):
        yield template.split_around_turn(system_turns, "assistant")[0], OFF_TEMPLATE_PENALTY
    if not system_turns:
        with suppress(InputError):
            yield template.split_around_turn([], "system")[0], 0.0


def read_prompts(path: Path) -> list[str]:
    """Read the non-empty prompts of `path`: the lines of a text file, or each record's `prompt` or `text` field."""
    require(path.is_file(), f"there is no file {path}")
    if is_record_file(path):
        prompts = [text for text in _read_prompt_fields(path) if text]
    else:
        prompts = [line.removesuffix("\n") for line in Text(path).iter_lines() if line.strip()]
    require(prompts, f"{path} contains no prompt")
    return prompts


def _read_prompt_fields(path: Path) -> Iterator[str]:
    """Yield the `prompt` or `text` field of each record in `path`, and raise `InputError` if a record has neither."""
    for location, fields in read_records(path, PROMPT_FIELDS, None):
        if isinstance(fields, str):  # The reader reports an invalid record as a message.
            raise InputError(f"{location} {fields}")
        texts = [fields[name] for name in PROMPT_FIELDS if isinstance(fields.get(name), str)]
        require(texts, f'{location} has no text in a field "prompt" or "text"')
        yield texts[0]
