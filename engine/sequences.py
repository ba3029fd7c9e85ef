"""The sequences that are being decoded, which are the leaves of the trie."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .outputs import SamplerOutput
from .trie import TokenBatch

TOKEN_METRIC_COUNT = 4  # The `logprob`, `margin`, `entropy` and `score` of a `SamplerOutput`.


@dataclass(frozen=True, eq=False)
class SequenceBatch(TokenBatch):
    """A batch of sequences, each with a last token that is selected but has not gone through the model yet.

    The sequences may differ in length. A last token gets its slot when its sequence is scheduled.
    """

    request_index: np.ndarray  # The index of its request among those that are running.
    trie_order: np.ndarray  # Its own or its parent's index in the depth-first order of the current step.
    output_length: np.ndarray  # The number of generated tokens, the last one included.
    suffix: np.ndarray  # [sequences, suffix length] the generated tokens, padded with zeros
    score: np.ndarray  # The sum of the tokens' scores. It never increases.
    token_metrics: np.ndarray  # [sequences, TOKEN_METRIC_COUNT] for the last token
    sample_offset: np.ndarray  # Where its samples start in the decoding state's list of sample ids.
    sample_count: np.ndarray  # The samples that have generated these tokens. It is 1 for deterministic strategies.
    status: np.ndarray  # Its status under the job's constraint.

    @classmethod
    def from_prompts(
        cls,
        last_tokens: TokenBatch,
        request_indices: np.ndarray,
        statuses: np.ndarray,
        sample_count: int,
        suffix_length: int,
    ) -> Self:
        """Create one sequence with an empty suffix and `sample_count` samples for each prompt's `last_tokens`."""
        count = len(last_tokens)
        return cls(
            token=last_tokens.token,
            position=last_tokens.position,
            slot_table=last_tokens.slot_table,
            request_index=request_indices,
            trie_order=np.zeros(count, int),
            output_length=np.zeros(count, int),
            suffix=np.zeros((count, suffix_length), np.int32),
            score=np.zeros(count),
            token_metrics=np.zeros((count, TOKEN_METRIC_COUNT), np.float32),
            sample_offset=request_indices * sample_count,
            sample_count=np.full(count, sample_count),
            status=statuses,
        )

    @classmethod
    def create_empty(cls, max_sequence_length: int, suffix_length: int) -> Self:
        """Create an empty batch, with slot tables of `max_sequence_length` and suffixes of `suffix_length`."""
        nodes = TokenBatch(np.zeros(0, np.int32), np.zeros(0, int), np.zeros((0, max_sequence_length), np.int32))
        return cls.from_prompts(nodes, np.zeros(0, int), np.zeros(0, np.int8), 1, suffix_length)

    def append_tokens(self, output: SamplerOutput) -> Self:
        """Return one child sequence for each token in `output`. Each inherits all the samples of its parent."""
        parents = output.row
        nodes = self.create_children(parents, output.token)
        parent_lengths = self.output_length[parents]
        suffix = self.suffix[parents]
        suffix[np.arange(len(parents)), parent_lengths] = output.token
        return type(self)(
            token=nodes.token,
            position=nodes.position,
            slot_table=nodes.slot_table,
            request_index=self.request_index[parents],
            trie_order=self.trie_order[parents],
            output_length=parent_lengths + 1,
            suffix=suffix,
            score=self.score[parents] + output.score,
            token_metrics=np.column_stack([output.logprob, output.margin, output.entropy, output.score]),
            sample_offset=self.sample_offset[parents],
            sample_count=self.sample_count[parents],
            status=self.status[parents],
        )

    def with_samples(self, sample_offset: np.ndarray, sample_count: np.ndarray) -> Self:
        """Return a copy in which each sequence has the `sample_count` samples that start at its `sample_offset`."""
        return replace(self, sample_offset=sample_offset, sample_count=sample_count)
