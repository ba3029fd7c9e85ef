"""The base of the strategies that sample. Each random number is a hash of the seed, prefix, sample and step alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lmextract.base import compute_ranks_in_groups, require

from ..hashing import hash_prefix, splitmix64
from ..sequences import SequenceBatch
from .base import DecodingContext, DecodingState, Strategy


@dataclass(frozen=True)
class StochasticStrategy(Strategy):
    """Generates `candidates` independent samples per prefix."""

    is_stochastic = True

    keep: int | None = field(default=None, kw_only=True)  # If set, only this many of the most probable are returned.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            1 <= self.max_outputs <= self.candidates,
            f"`keep` must be from 1 to `candidates` ({self.candidates}), not {self.keep}",
        )

    @property
    def max_outputs(self) -> int:
        """The most candidates that are returned for one prefix: `keep` if it is set, and otherwise `candidates`."""
        return self.candidates if self.keep is None else self.keep

    @property
    def typical_step_tokens(self) -> int:
        return min(self.candidates, self.max_outputs + self.candidates // 5)


class StochasticState(DecodingState):
    """Tracks the samples of each sequence. Samples that have generated the same tokens so far share one sequence.

    Sample s of request r has the id r × `samples_per_request` + s.
    """

    def __init__(self, samples_per_request: int, context: DecodingContext) -> None:
        self._samples_per_request = samples_per_request
        self._seed = context.seed
        self._random_keys = np.zeros((context.max_requests, samples_per_request), np.uint64)
        # A sequence owns the `sample_count` ids that start at its `sample_offset`.
        self._sample_ids = np.zeros(context.max_requests * samples_per_request, int)

    def add_requests(self, request_indices: np.ndarray, prompts: Sequence[np.ndarray]) -> None:
        """Seed the samples at `request_indices` from the tokens of `prompts`."""
        prompt_keys = np.array([hash_prefix(prompt, self._seed) for prompt in prompts])
        samples = np.arange(self._samples_per_request)
        self._random_keys[request_indices] = splitmix64(prompt_keys[:, None], samples)
        sample_ids = request_indices[:, None] * self._samples_per_request + samples
        self._sample_ids.reshape(self._random_keys.shape)[request_indices] = sample_ids

    def get_samples(self, sequences: SequenceBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return, for every sample of `sequences`, the index of its sequence and its sample id."""
        rows = np.repeat(np.arange(len(sequences)), sequences.sample_count)
        return rows, self._sample_ids[sequences.sample_offset[rows] + compute_ranks_in_groups(rows)]

    def generate_uniforms(self, sample_ids: np.ndarray, steps: np.ndarray, count: int) -> np.ndarray:
        """Return [samples, `count`] uniform numbers in (0, 1), for each of `sample_ids` at its entry of `steps`."""
        bits = splitmix64(self._random_keys.ravel()[sample_ids, None], steps[:, None] * count + np.arange(count))
        return ((bits >> np.uint64(24)) + 0.5) / 2.0**40

    def partition_samples(
        self, parents: SequenceBatch, rows: np.ndarray, child_keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Divide the samples of `parents` among their children, by reordering the sample ids.

        `rows` comes from `get_samples`. `child_keys` names each sample's child, and must increase with the parent.
        Return for each child the index of one of its samples, its `sample_offset` and its `sample_count`.
        """
        positions = parents.sample_offset[rows] + compute_ranks_in_groups(rows)
        order = np.argsort(child_keys, kind="stable")
        self._sample_ids[positions] = self._sample_ids[positions[order]]
        _, starts, counts = np.unique(child_keys[order], return_index=True, return_counts=True)
        return order[starts], positions[starts], counts
