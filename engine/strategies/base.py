"""The base classes of a strategy's settings and of its state during decoding."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from lmextract.base import require

from ..deferred import Deferred
from ..outputs import AlternativeTokens
from ..sequences import SequenceBatch
from .proposers import TokenProposer
from .sampler_protocol import Sampler

MAX_CANDIDATES = 100_000


class DecodingContext(NamedTuple):
    """What a strategy needs to know of a job."""

    max_requests: int  # The requests that run at once. A new request reuses the index of a finished one.
    suffix_length: int
    seed: int
    proposer: TokenProposer | None = None


class DecodingState(ABC):
    """The state of a strategy while it decodes one micro-batch."""

    @abstractmethod
    def add_requests(self, request_indices: np.ndarray, prompts: Sequence[np.ndarray]) -> None:
        """Reset the state at `request_indices` for new requests with `prompts`."""

    @abstractmethod
    def extend_sequences(self, sampler: Sampler, sequences: SequenceBatch) -> Deferred[SequenceBatch]:
        """Select next tokens with `sampler`, and return the children of `sequences`, sorted by parent."""

    def select_look_ahead(self, similarity: np.ndarray, sequences: SequenceBatch) -> SequenceBatch:
        """Return the look-ahead `sequences` to keep, given each one's largest cosine `similarity` to its context."""
        raise NotImplementedError

    def get_alternatives(self, request_indices: np.ndarray, prefix_indices: np.ndarray) -> AlternativeTokens | None:
        """Return the alternative tokens of finished requests, with `prefix_indices` as ids, if they are recorded."""
        return None


@dataclass(frozen=True)
class Strategy(ABC):
    """The settings of a way to select suffixes. The fields are public names, and are stored with each run."""

    name: ClassVar[str]
    is_stochastic: ClassVar[bool] = False  # Independent samples can be scheduled apart, unlike the sequences of a beam.
    supports_proposer: ClassVar[bool] = False
    supports_speculation: ClassVar[bool] = True  # Whether extra tokens may be computed to save steps.

    candidates: int = 10
    stop_at_end: bool = field(default=False, kw_only=True)  # Whether an end-of-text token ends a suffix.

    def __post_init__(self) -> None:
        require(
            1 <= self.candidates <= MAX_CANDIDATES,
            f"`candidates` must be from 1 to {MAX_CANDIDATES:,}, not {self.candidates}",
        )

    @property
    def max_outputs(self) -> int:
        """The most candidates that are returned for one prefix."""
        return self.candidates

    @property
    def prunes_samples(self) -> bool:
        """Whether only the most probable samples are returned, so that the others can be pruned."""
        return self.max_outputs < self.candidates

    @property
    def max_sequences(self) -> int:
        """The most sequences that one request keeps from step to step."""
        return self.candidates

    @property
    def typical_step_tokens(self) -> int:
        """The typical number of tokens that one request adds to a step. It sizes batches for speed, not for memory."""
        return self.max_sequences

    @property
    def look_ahead_count(self) -> int:
        """The most next tokens of a sequence that go through the layers before one is selected, or 0."""
        return 0

    @property
    @abstractmethod
    def top_token_count(self) -> int:
        """How many of the most probable next tokens of a sequence are considered, or 0 for all."""

    @abstractmethod
    def create_state(self, context: DecodingContext) -> DecodingState:
        """Create the decoding state of one micro-batch."""
