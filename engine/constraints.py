"""Constraints that restrict a suffix's tokens, or end it on a condition other than its length."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from .sequences import SequenceBatch


class SequenceStatus(IntEnum):
    """The status of a sequence under a decoding constraint."""

    RUNNING = 0  # Any token may follow.
    COMPLETING_PREFIX = 1  # It is regenerating the end of its prefix (token healing), so only some tokens may follow.
    FINALIZING = 2  # It is long enough, but its last token may still change. The argmax follows, with probability 1.
    FINISHED = 3


class DecodingConstraint(ABC):
    """A constraint on decoding. Its methods always receive whole prefixes."""

    is_required = (
        True  # If False, a backend may ignore the constraint, and the caller truncates the suffixes afterwards.
    )

    def get_prompt_length(self, prefix: np.ndarray) -> int:
        """Return how many tokens of `prefix` the model reads. The suffix starts by regenerating the others."""
        return len(prefix)

    def get_allowed_tokens(self, prefix: np.ndarray, suffix: np.ndarray) -> np.ndarray:
        """Return the ids of the tokens that may follow `suffix`, which is still regenerating the end of `prefix`."""
        raise NotImplementedError

    @abstractmethod
    def get_statuses(self, prefixes: Mapping[int, np.ndarray], sequences: SequenceBatch) -> np.ndarray:
        """Return the status of each sequence, which still holds that of its parent.

        `prefixes` maps each request index to its prefix.
        """
