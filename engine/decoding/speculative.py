"""N-gram speculative decoding for a single sequence, whose step is bound by reading the weights.

A few draft tokens go through the layers and the LM head behind the sequence's last token, at almost no cost. If the
strategy then selects a draft token, its logits are ready. So the output does not change.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..executor.model_runner import ModelRunner
from ..metrics import StatsCollector
from ..sequences import SequenceBatch
from ..trie import TokenBatch
from .scheduler import Scheduler

MAX_DRAFT_TOKENS = 5  # With the sequence's own token, they fill one block of the CPU matmul.
MAX_NGRAM_SIZE = 4


class _DraftResult(NamedTuple):
    """The model's outputs for one draft token."""

    packed_token: bytes  # Its token, position and slots, which a later step must match exactly.
    hidden_states: Tensor
    logits: Tensor


class NgramSpeculator:
    """Runs the forward pass of a step. If `is_enabled`, it adds draft tokens when there is only one sequence."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, stats: StatsCollector, is_enabled: bool) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._stats = stats
        self._is_enabled = is_enabled
        self._draft_results: deque[_DraftResult] = deque()

    def execute_step(self, sequences: SequenceBatch) -> tuple[Tensor, Tensor | None]:
        """Return the final hidden states of `sequences`, and their logits if a draft has computed those already."""
        is_speculating = self._is_enabled and len(self._scheduler.sequences) == 1
        if not (is_speculating and self._matches_draft(sequences)):
            self._draft_results.clear()
            tokens = self._append_draft_tokens(sequences) if is_speculating else sequences
            hidden_states = self._runner.execute_model(tokens)[0]
            self._stats.record_forward(tokens)
            self._stats.record_lm_head(len(tokens))
            if len(tokens) == len(sequences):
                return hidden_states, None
            logits = self._runner.head.linear(hidden_states)
            for index in range(len(tokens)):
                row = slice(index, index + 1)
                self._draft_results.append(
                    _DraftResult(tokens[row].pack_for_transfer().tobytes(), hidden_states[row], logits[row])
                )
        result = self._draft_results.popleft()
        return result.hidden_states, result.logits

    def _matches_draft(self, sequence: SequenceBatch) -> bool:
        """Return whether the last token of the single `sequence` is the next draft token, in the same slots."""
        # A new request can occupy the very slots that the previous request's drafts had.
        if not self._draft_results or sequence.output_length[0] == 0:
            return False
        return self._draft_results[0].packed_token == sequence.pack_for_transfer().tobytes()

    def _append_draft_tokens(self, sequence: SequenceBatch) -> TokenBatch:
        """Return the last token of `sequence` and its draft tokens, in the slots that the scheduler would give them."""
        output_length = sequence.output_length[0]
        free_slots = self._scheduler.step_free_slots
        context = np.append(self._scheduler.prefixes[sequence.request_index[0]], sequence.suffix[0, :output_length])
        max_count = min(MAX_DRAFT_TOKENS, sequence.suffix.shape[1] - 1 - output_length, len(free_slots) - 1)
        draft_tokens = propose_ngram_draft(context, max_count)

        steps = np.arange(1 + len(draft_tokens))
        positions = sequence.position[0] + steps
        slot_table = sequence.slot_table.repeat(len(steps), axis=0)
        slot_table[:, positions] = np.tril(np.tile(free_slots[steps], (len(steps), 1)))
        return TokenBatch(np.append(sequence.token, draft_tokens), positions, slot_table)


def propose_ngram_draft(context: np.ndarray, count: int) -> np.ndarray:
    """Return `count` tokens that followed the latest, longest earlier match of the end of `context`, or none.

    If fewer than `count` tokens follow the match, they are repeated, so a loop is predicted to continue.
    """
    match_ends = np.flatnonzero(context[:-1] == context[-1])
    for offset in range(1, min(MAX_NGRAM_SIZE, len(context))):
        longer_matches = match_ends[(match_ends >= offset) & (context[match_ends - offset] == context[-1 - offset])]
        if not len(longer_matches):
            break
        match_ends = longer_matches
    return np.resize(context[match_ends[-1] + 1 :], count) if len(match_ends) else context[:0]
