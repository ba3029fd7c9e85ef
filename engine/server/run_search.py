"""Finds the reproduced parts of a text by generation, with far fewer requests than tokens.

A greedy request from any position reveals which tokens are the model's argmax, up to the first one that is not. A run
matters only if it is long or informative enough, so one mismatch near the end of the shortest such window rules out the
whole window, as in Boyer–Moore string search.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .protocol import Step

FIRST_BLOCK_TOKENS = 3  # Of the first request in a window. Each request that matches doubles it.
MAX_BLOCK_TOKENS = 256
ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class SearchHints:
    """The parts of one suffix whose scores are needed. All positions count from the start of the suffix."""

    # Half-open ranges that are scored until greedy decoding and sampling are both ruled out.
    ranges: list[tuple[int, int]]
    # [criteria, suffix length] A run of argmax tokens is scored in full if its weights sum to 1 in any criterion.
    run_weights: np.ndarray
    min_probability: float = 0.0  # Sampling is ruled out once the probability of a range is below this.

    @cached_property
    def digest(self) -> bytes:
        """A hash of the hints, under which the partial scores that they lead to can be cached."""
        arrays = np.array(self.ranges, np.int64), self.run_weights.astype(np.float16), np.array(self.min_probability)
        return hashlib.blake2b(b"/".join(array.tobytes() for array in arrays), digest_size=16).digest()


class RunSearch:
    """The search in one suffix. `steps` holds the prediction for each position, or None where it was not needed."""

    def __init__(
        self,
        suffix: list[int],
        generate: Callable[[int, int], list[Step]],
        get_sampling_probabilities: Callable[[list[Step], list[int]], np.ndarray],
    ) -> None:
        """Prepare to search `suffix`.

        `generate(start, count)` decodes greedily after the true text before position `start`.
        `get_sampling_probabilities(steps, targets)` returns an array of shape [targets, sampling settings].
        """
        self.steps: list[Step | None] = [None] * len(suffix)
        self._suffix = suffix
        self._generate = generate
        self._get_sampling_probabilities = get_sampling_probabilities

    def request_hinted_steps(self, hints: SearchHints) -> list[Step | None]:
        """Request all the steps that `hints` asks for, and return `steps`."""
        for start, end in hints.ranges:
            self._resolve_range(start, end, hints.min_probability)

        cumulative_weights = np.pad(hints.run_weights.cumsum(axis=1, dtype=float), ((0, 0), (1, 0)))
        start = 0  # The token before it is always a mismatch.
        while True:
            ends = (row.searchsorted(row[start] + 1 - ROUNDING_TOLERANCE) for row in cumulative_weights)
            end = int(min(ends, default=len(self._suffix) + 1))
            if end > len(self._suffix):
                return self.steps
            mismatch = self._search_backward(start, end)
            if mismatch is None:
                mismatch = self._search_forward(end, len(self._suffix), FIRST_BLOCK_TOKENS * 4)
            start = min(mismatch + 1, len(self._suffix))

    def _resolve_range(self, start: int, end: int, min_probability: float) -> None:
        """Request the steps from `start` to `end` for as long as the range can be sampled with `min_probability`."""
        position = start
        while (position := self._search_forward(position, end, MAX_BLOCK_TOKENS) + 1) < end:
            steps = [step for step in self.steps[start:position] if step]
            probability = self._get_sampling_probabilities(steps, self._suffix[start:position]).prod(axis=0).max()
            if probability == 0 or probability < min_probability:
                return

    def _search_forward(self, start: int, end: int, block_size: int) -> int:
        """Return the first mismatch from `start`, or `end` if there is none. The first request has `block_size`."""
        for position in range(start, end):
            if self.steps[position] is None:
                self._request_block(position, min(end, position + block_size))
                block_size = min(2 * block_size, MAX_BLOCK_TOKENS)
            if self._is_mismatch(position):
                return position
        return end

    def _search_backward(self, start: int, end: int) -> int | None:
        """Return a mismatch between `start` and `end`, close to `end`, or None if every token there matches."""
        known_mismatch = next(filter(self._is_mismatch, reversed(range(start, end))), None)
        if known_mismatch is not None:
            return known_mismatch
        block_size = FIRST_BLOCK_TOKENS
        while end > start:
            block_start = max(start, end - block_size)
            mismatch = self._search_forward(block_start, end, block_size)
            if mismatch < end:
                return mismatch
            end = block_start
            block_size = min(2 * block_size, MAX_BLOCK_TOKENS)
        return None

    def _request_block(self, start: int, end: int) -> None:
        """Generate from `start` to `end`, and store the steps up to the first mismatch, which ends the true text."""
        for position, step in enumerate(self._generate(start, end - start), start):
            self.steps[position] = self.steps[position] or step
            if step.argmax_token != self._suffix[position]:
                return

    def _is_mismatch(self, position: int) -> bool:
        """Return whether the token at `position` is known not to be the argmax."""
        step = self.steps[position]
        return step is not None and step.argmax_token != self._suffix[position]
