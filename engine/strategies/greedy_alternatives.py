"""Greedy decoding that also reports the runner-up tokens of each step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..deferred import Deferred
from ..outputs import AlternativeTokens
from ..sequences import SequenceBatch
from .base import DecodingContext, DecodingState
from .beam_search import Greedy
from .sampler_protocol import Sampler


@dataclass(frozen=True)
class GreedyWithAlternatives(Greedy):
    """Greedy decoding whose batches hold `alternative_count` runner-up tokens per step, for a caller to branch from."""

    supports_proposer = False
    supports_speculation = False

    alternative_count: int = 31

    @property
    def top_token_count(self) -> int:
        return 1 + self.alternative_count

    def create_state(self, context: DecodingContext) -> DecodingState:
        """Create a greedy state that records the alternative tokens."""
        return _GreedyAlternativesState(context, self.alternative_count)


class _GreedyAlternativesState(DecodingState):
    """Holds the alternative tokens and their log-probabilities as [requests, suffix length, alternatives] arrays."""

    def __init__(self, context: DecodingContext, alternative_count: int) -> None:
        shape = context.max_requests, context.suffix_length, alternative_count
        self._tokens = np.zeros(shape, np.int32)
        self._logprobs = np.zeros(shape, np.float32)

    def add_requests(self, request_indices: np.ndarray, prompts: Sequence[np.ndarray]) -> None:
        """Clear the alternatives at `request_indices`."""
        self._logprobs[request_indices] = -np.inf

    def extend_sequences(self, sampler: Sampler, sequences: SequenceBatch) -> Deferred[SequenceBatch]:
        """Append the argmax token to each of `sequences`, and record the runner-up tokens."""
        output = yield from sampler.select_top_k(1 + self._tokens.shape[2])
        k = len(output) // len(sequences)  # A tiny vocabulary has fewer tokens than were requested.
        self._tokens[sequences.request_index, sequences.output_length, : k - 1] = output.token.reshape(-1, k)[:, 1:]
        self._logprobs[sequences.request_index, sequences.output_length, : k - 1] = output.logprob.reshape(-1, k)[:, 1:]
        return sequences.append_tokens(output[::k])

    def get_alternatives(self, request_indices: np.ndarray, prefix_indices: np.ndarray) -> AlternativeTokens:
        """Return the alternatives that are recorded at `request_indices`, with `prefix_indices` as their ids."""
        return AlternativeTokens(prefix_indices, self._tokens[request_indices], self._logprobs[request_indices])
