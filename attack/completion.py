"""Completion of one text prefix."""

import math
from typing import Any, NamedTuple

from lmextract.base import require, require_utf8
from lmextract.data import TextTokenizer
from lmextract.engine import DEFAULT_SUFFIX_LENGTH, Backend, Beam, Strategy

DEFAULT_STRATEGY = Beam(5)


class Completion(NamedTuple):
    """One generated suffix. The field names are part of the documented API."""

    text: str
    probability: float  # The model's probability of the whole suffix, before top-k or temperature.
    logprob: float
    draws: int  # The number of samples that produced this suffix, or 1 for a deterministic strategy.
    tokens: list[int]

    def to_dict(self) -> dict[str, Any]:
        """Return this completion as an element of `candidates` in the output of `complete --json`."""
        return {
            "text": self.text,
            "probability": self.probability,
            "logprob": self.logprob,
            "draws": self.draws,
            "tokens": self.tokens,
        }


def complete(
    engine: Backend,
    text: str,
    strategy: Strategy = DEFAULT_STRATEGY,
    suffix_length: int = DEFAULT_SUFFIX_LENGTH,
    seed: int = 0,
) -> list[Completion]:
    """Generate suffixes of `suffix_length` tokens after `text` with `strategy`, in descending order of probability.

    A trailing space of `text` moves to the completions, because tokenizers join a space to the next word.
    """
    require(text, "the text to complete is empty")
    require_utf8(text, "the text to complete")
    tokenizer = TextTokenizer(engine.checkpoint)
    prefix_ids = tokenizer.encode_pair(text, None)[0]
    (batch,) = engine.generate([prefix_ids], strategy, suffix_length, seed)

    candidates = batch.candidates
    columns = candidates.tokens, candidates.lengths, candidates.logprob.tolist(), candidates.count.tolist()
    completions = []
    for padded_ids, length, logprob, sample_count in zip(*columns, strict=True):
        token_ids = padded_ids[:length]
        suffix = tokenizer.decode(token_ids)
        completions.append(Completion(suffix, math.exp(logprob), logprob, sample_count, token_ids.tolist()))
    return completions
