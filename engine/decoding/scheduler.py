"""The scheduler of one micro-batch. It handles arrays on the host only, and needs no model or device."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lmextract.base import count_common_prefix, mark_run_starts

from ..constraints import SequenceStatus
from ..planning.memory import MemoryPlan, MicroBatch
from ..sequences import TOKEN_METRIC_COUNT, SequenceBatch
from ..trie import PrefixTrie, TokenBatch, find_free_slots
from .pruning import CandidatePruner, group_siblings

NO_PREFIX = -1  # Marks a request index that is free.


class Prefill(NamedTuple):
    """The work that must precede the first step of newly added requests."""

    request_indices: np.ndarray
    prompts: list[np.ndarray]  # The part of each prefix that the model reads.
    trie: PrefixTrie  # Of the prompts without their last tokens.
    cached_node_count: int  # The trie's first nodes are in the KV cache already, from the previous request.


class FinishedSequences(NamedTuple):
    """Sequences that have ended, with what must be read from their slots before those are reused."""

    sequences: SequenceBatch
    prefix_indices: np.ndarray
    token_metrics: np.ndarray  # [sequences, suffix length, TOKEN_METRIC_COUNT]
    state_slots: np.ndarray  # [sequences, suffix length] the slot of the hidden state before each token


class FinishedRequests(NamedTuple):
    """Requests that have no sequence left."""

    request_indices: np.ndarray
    prefix_indices: np.ndarray
    unique_counts: np.ndarray  # The unique candidates of each, including those that were pruned.


class Scheduler:
    """Holds the running requests and their sequences, allocates KV cache slots, and selects what runs in each step."""

    def __init__(self, plan: MemoryPlan, micro_batch: MicroBatch) -> None:
        self.sequences = SequenceBatch.create_empty(plan.job.max_sequence_length, plan.job.suffix_length)
        self.prefixes: dict[int, np.ndarray] = {}  # By request index.
        self.step_free_slots = np.zeros(0, int)  # The slots that were free when the current step was scheduled.
        self.live_slot_count = 0
        self._plan = plan
        self._job = plan.job
        self._slots = micro_batch.slots
        self._prefix_indices = np.full(micro_batch.max_requests, NO_PREFIX)  # By request index.
        self._waiting = self.sequences
        self._pruner = CandidatePruner(micro_batch.max_requests, plan.job.strategy)
        self._token_metrics = np.zeros((micro_batch.slots.stop, TOKEN_METRIC_COUNT), np.float32)  # By slot.
        # The newest prompt stays pinned in the KV cache, since the next one in sorted order may start like it.
        self._pinned_tokens = np.zeros(0, np.int32)
        self._pinned_slots = np.zeros(0, np.int32)

    @property
    def running_request_count(self) -> int:
        """The number of requests that have been added and have not finished."""
        return int(np.count_nonzero(self._prefix_indices != NO_PREFIX))

    def add_requests(self, prefix_indices: range, prefixes: list[np.ndarray]) -> Prefill:
        """Start one request for each of the sorted `prefixes`, allocate their slots, and return the prefill to run."""
        job = self._job
        request_indices = np.flatnonzero(self._prefix_indices == NO_PREFIX)[: len(prefixes)]
        self._prefix_indices[request_indices] = prefix_indices
        self._pruner.reset_requests(request_indices)
        self.prefixes.update(zip(request_indices.tolist(), prefixes, strict=True))

        prompts = (
            [prefix[: job.constraint.get_prompt_length(prefix)] for prefix in prefixes] if job.constraint else prefixes
        )
        trie, cached_node_count = self._allocate_prompt_slots(prompts)
        last_tokens = TokenBatch(
            np.array([prompt[-1] for prompt in prompts], np.int32), trie.lengths[1:], trie.slot_table[1:]
        )
        is_truncated = [len(prompt) < len(prefix) for prompt, prefix in zip(prompts, prefixes, strict=True)]
        statuses = np.where(is_truncated, SequenceStatus.COMPLETING_PREFIX, SequenceStatus.RUNNING).astype(np.int8)
        sample_count = job.strategy.candidates if job.strategy.is_stochastic else 1
        sequences = SequenceBatch.from_prompts(last_tokens, request_indices, statuses, sample_count, job.suffix_length)
        self.sequences = SequenceBatch.concatenate([self.sequences, sequences])
        return Prefill(request_indices, prompts, trie, cached_node_count)

    def schedule_step(self) -> SequenceBatch:
        """Return the sequences that run in this step, with a slot for each one's last token. The others wait."""
        sequences = self.sequences
        self.step_free_slots = find_free_slots(self._slots, sequences, self._pinned_slots)
        sequences.trie_order[:] = np.arange(len(sequences))
        is_runnable = self._mask_runnable_sequences()
        if is_runnable.all():
            scheduled = sequences
            self._waiting = sequences[:0] if len(self._waiting) else self._waiting
        else:
            scheduled = sequences[is_runnable]
            self._waiting = sequences[~is_runnable]
        scheduled.assign_slots(self.step_free_slots)
        self._token_metrics[self.step_free_slots[: len(scheduled)]] = scheduled.token_metrics
        self.live_slot_count = len(self._slots) - len(self.step_free_slots) + len(scheduled)
        return scheduled

    def get_allowed_tokens(self, sequences: SequenceBatch) -> dict[int, np.ndarray | None]:
        """Map each constrained row of `sequences` to the tokens that may follow it, or to None for its argmax."""
        constraint = self._job.constraint
        if constraint is None:
            return {}
        allowed_tokens: dict[int, np.ndarray | None] = dict.fromkeys(
            np.flatnonzero(sequences.status == SequenceStatus.FINALIZING).tolist()
        )
        for row in np.flatnonzero(sequences.status == SequenceStatus.COMPLETING_PREFIX).tolist():
            prefix = self.prefixes[sequences.request_index[row]]
            allowed_tokens[row] = constraint.get_allowed_tokens(
                prefix, sequences.suffix[row, : sequences.output_length[row]]
            )
        return allowed_tokens

    def split_finished_sequences(self, sequences: SequenceBatch) -> tuple[FinishedSequences | None, SequenceBatch]:
        """Split `sequences` into those that have ended and those that continue. Leave out any that can be pruned."""
        job = self._job
        has_ended = sequences.output_length == job.suffix_length
        if job.eos_token_ids:
            has_ended |= np.isin(sequences.token, job.eos_token_ids) & (sequences.output_length > 0)
        if job.constraint:
            sequences = replace(sequences, status=job.constraint.get_statuses(self.prefixes, sequences))
            has_ended |= sequences.status == SequenceStatus.FINISHED
        if not has_ended.any():
            return None, sequences
        ended = self._pruner.add_candidates(sequences[has_ended])
        finished = self._gather_finished_outputs(ended) if len(ended) else None
        return finished, self._pruner.prune_sequences(sequences[~has_ended])

    def update_sequences(self, children: SequenceBatch) -> FinishedRequests | None:
        """Replace the scheduled sequences with their `children`, and release the requests that have none left."""
        if len(self._waiting):
            children = SequenceBatch.concatenate([self._waiting, children])
            children = children[np.argsort(children.trie_order, kind="stable")]
        self.sequences = self._pruner.prune_sequences(children)

        is_finished = self._prefix_indices != NO_PREFIX
        is_finished[self.sequences.request_index] = False
        if not is_finished.any():
            return None
        request_indices = np.flatnonzero(is_finished)
        prefix_indices = self._prefix_indices[request_indices]
        self._prefix_indices[request_indices] = NO_PREFIX
        return FinishedRequests(request_indices, prefix_indices, self._pruner.unique_counts[request_indices])

    def _allocate_prompt_slots(self, prompts: list[np.ndarray]) -> tuple[PrefixTrie, int]:
        """Build the trie of `prompts`, without their last tokens, on free slots. Also return its cached node count.

        Row 0 of the trie's table is the part that the first prompt shares with the pinned one.
        """
        soft_prompt_ids = np.array(self._job.soft_prompt_ids, np.int32)
        paths = [np.concatenate([soft_prompt_ids, prompt[:-1]], dtype=np.int32) for prompt in prompts]
        cached_slots = self._pinned_slots[: count_common_prefix(self._pinned_tokens, paths[0])]
        trie = PrefixTrie([paths[0][: len(cached_slots)], *paths], self._job.max_sequence_length)
        trie.remap_slots(np.append(cached_slots, find_free_slots(self._slots, self.sequences, cached_slots)))
        self._pinned_tokens = paths[-1]
        self._pinned_slots = trie.slot_table[-1, : len(paths[-1])]
        return trie, len(cached_slots)

    def _mask_runnable_sequences(self) -> np.ndarray:
        """Return a mask of the sequences to run now.

        A sequence waits if memory is short, or if a more probable one may finish first and allow it to be pruned.
        Look-ahead siblings run or wait together.
        """
        sequences = self.sequences
        plan = self._plan
        strategy = self._job.strategy
        is_memory_limited = plan.max_concurrent_samples < strategy.max_sequences
        if not (is_memory_limited or strategy.prunes_samples):
            return np.ones(len(sequences), bool)

        group_starts, group_indices, group_scores = group_siblings(sequences)
        is_request_start = mark_run_starts(sequences.request_index[group_starts])
        best_scores = np.maximum.reduceat(group_scores, np.flatnonzero(is_request_start))
        deficits = best_scores[is_request_start.cumsum() - 1] - group_scores
        # Samples that share a sequence must run until they diverge, so that the unique ones can be counted.
        deficits[sequences.sample_count[group_starts] > 1] = 0

        group_count = len(group_starts)
        if strategy.prunes_samples:  # A third of the usual tokens keeps the device busy, and seldom runs one in vain.
            group_count = max(plan.min_step_tokens, is_request_start.sum() * strategy.typical_step_tokens // 3)
        if is_memory_limited:  # The longest run first, so no position ever holds more slots than one step can add.
            selected = np.lexsort((deficits, -sequences.output_length[group_starts]))[:group_count]
            max_survivors = np.minimum(sequences.sample_count[group_starts], np.bincount(group_indices))
            fitting_count = max_survivors[selected].cumsum().searchsorted(plan.max_concurrent_samples, "right")
            selected = selected[: max(1, fitting_count)]
        else:
            selected = np.argsort(deficits, kind="stable")[: max(group_count, np.count_nonzero(deficits == 0))]
        is_selected = np.zeros(len(group_starts), bool)
        is_selected[selected] = True
        return is_selected[group_indices]

    def _gather_finished_outputs(self, sequences: SequenceBatch) -> FinishedSequences:
        """Collect the per-token metrics and the slots along the suffixes of the ended `sequences`."""
        steps = np.arange(self._job.suffix_length + 1)
        lengths = sequences.output_length[:, None]
        positions = sequences.position[:, None] - lengths + steps  # They start at the prompt's last token.
        slots = np.take_along_axis(sequences.slot_table, positions, axis=1) * (steps < lengths)
        token_metrics = self._token_metrics[slots[:, 1:]]
        token_metrics[np.arange(len(sequences)), sequences.output_length - 1] = sequences.token_metrics
        return FinishedSequences(sequences, self._prefix_indices[sequences.request_index], token_metrics, slots[:, :-1])
