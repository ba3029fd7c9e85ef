"""The descriptions of a generation job and of a scoring request, and the validation of their inputs."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from lmextract.base import InputError, ceil_div, require

from .constraints import DecodingConstraint
from .models.checkpoint import Checkpoint
from .strategies import Strategy, TokenProposer
from .unique_prefixes import TokenSequences, get_sort_key

DEFAULT_SUFFIX_LENGTH = 50


@dataclass(frozen=True)
class GenerationJob:
    """The settings and the size of a generation job, without its prefixes."""

    strategy: Strategy
    prefix_count: int  # The number of unique prefixes.
    max_prefix_length: int
    suffix_length: int
    soft_prompt_ids: range = range(0)  # They precede every prefix.
    proposer: TokenProposer | None = None
    constraint: DecodingConstraint | None = None
    eos_token_ids: tuple[int, ...] = ()  # Each of them ends a suffix.

    @property
    def max_sequence_length(self) -> int:
        """The number of tokens in the soft prompt, the longest prefix and a suffix."""
        return len(self.soft_prompt_ids) + self.max_prefix_length + self.suffix_length

    @property
    def min_batch_size(self) -> int:
        """The fewest prefixes that are worth running at once.

        A step of fewer than 16 tokens is bound by reading the weights, so a smaller batch would finish no sooner.
        With `keep`, only a third of the sequences run in a step, and the scheduler needs enough to choose from.
        """
        tokens_per_step = self.strategy.typical_step_tokens
        if self.strategy.prunes_samples:
            return ceil_div(32, max(1, tokens_per_step // 3))
        return ceil_div(16, tokens_per_step)

    @classmethod
    def from_prefixes(
        cls,
        checkpoint: Checkpoint,
        prefixes: TokenSequences,
        strategy: Strategy,
        suffix_length: int,
        proposer: TokenProposer | None = None,
        constraint: DecodingConstraint | None = None,
    ) -> Self:
        """Describe generating `suffix_length` tokens after each of `prefixes` with `strategy`.

        Raise `InputError` if the model of `checkpoint` cannot do that.
        """
        vocab_size = checkpoint.vocab_size
        max_length = checkpoint.max_length
        require(len(prefixes), "there are no prefixes")
        require(suffix_length >= 1, f"`suffix_length` must be 1 or more, not {suffix_length}")
        require(
            strategy.look_ahead_count <= vocab_size,
            f"`top_k={strategy.look_ahead_count}` is above the model's {vocab_size} tokens",
        )
        require(
            proposer is None or strategy.supports_proposer,
            f"`known_text` guides greedy, beam and search, not {strategy.name}; use it only for fitting and ranking",
        )
        for index, prefix in enumerate(prefixes):
            token_ids = _validate_token_ids(prefix, "prefix", index, vocab_size)
            _check_total_length(index, len(token_ids), suffix_length, max_length)
        eos_token_ids = checkpoint.eos_token_ids if strategy.stop_at_end else ()
        require(
            eos_token_ids or not strategy.stop_at_end,
            f"`stop_at_end` needs an end-of-text token; {checkpoint.name} has none",
        )
        # A hash collision is harmless here, since the count only sizes batches.
        unique_count = len(np.unique(np.fromiter((hash(get_sort_key(prefix)) for prefix in prefixes), np.int64)))
        max_prefix_length = max(map(len, prefixes))
        return cls(
            strategy,
            unique_count,
            max_prefix_length,
            suffix_length,
            checkpoint.soft_prompt_ids,
            proposer,
            constraint,
            eos_token_ids,
        )


class ScoringRequest(NamedTuple):
    """One example for a teacher-forced pass."""

    example_id: int
    tokens: np.ndarray  # The ids of the soft prompt, the prefix and the suffix.
    suffix_start: int

    @property
    def inputs(self) -> np.ndarray:
        """The tokens that the model reads: all but the last, which predicts nothing that is scored."""
        return self.tokens[:-1]

    @property
    def suffix(self) -> np.ndarray:
        """The tokens that are scored."""
        return self.tokens[self.suffix_start :]

    @property
    def logit_positions(self) -> slice:
        """The positions whose logits predict the suffix."""
        return slice(self.suffix_start - 1, len(self.tokens) - 1)


def create_scoring_requests(
    checkpoint: Checkpoint, prefixes: TokenSequences, suffixes: TokenSequences
) -> list[ScoringRequest]:
    """Pair `prefixes` with `suffixes`. Raise `InputError` if the model of `checkpoint` cannot score them."""
    vocab_size = checkpoint.vocab_size
    max_length = checkpoint.max_length
    soft_prompt_ids = np.array(checkpoint.soft_prompt_ids, np.int32)
    require(len(prefixes), "there are no prefixes")
    require(len(prefixes) == len(suffixes), f"there are {len(prefixes)} prefixes but {len(suffixes)} suffixes")
    requests = []
    for index, (prefix, suffix) in enumerate(zip(prefixes, suffixes, strict=True)):
        prefix_ids = _validate_token_ids(prefix, "prefix", index, vocab_size)
        suffix_ids = _validate_token_ids(suffix, "suffix", index, vocab_size)
        _check_total_length(index, len(prefix_ids), len(suffix_ids), max_length)
        tokens = np.concatenate([soft_prompt_ids, prefix_ids, suffix_ids], dtype=np.int32)
        requests.append(ScoringRequest(index, tokens, len(soft_prompt_ids) + len(prefix_ids)))
    return requests


def _validate_token_ids(tokens: Any, label: str, index: int, vocab_size: int) -> np.ndarray:
    """Return `tokens` as a nonempty array of ids below `vocab_size`. An error names them by `label` and `index`."""
    token_ids = np.asarray(tokens)
    if token_ids.ndim != 1 or not len(token_ids) or token_ids.dtype.kind not in "iu":
        raise InputError(f"{label} {index} must be a list of one or more integer token ids")
    invalid_ids = token_ids[(token_ids < 0) | (token_ids >= vocab_size)]
    if len(invalid_ids):
        raise InputError(f"{label} {index} holds id {invalid_ids[0]}; the model knows 0 to {vocab_size - 1}")
    return token_ids


def _check_total_length(index: int, prefix_length: int, suffix_length: int, max_length: float) -> None:
    """Raise `InputError` if the prefix and the suffix of example `index` together exceed `max_length`."""
    if prefix_length + suffix_length > max_length:
        raise InputError(
            f"prefix {index} has {prefix_length} tokens and its suffix {suffix_length};"
            f" the model takes {max_length} in all"
        )
