"""Feeds a job's prefixes to the schedulers, and collects their outputs into batches."""

from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import numpy as np

from lmextract.base import ProgressCallback

from ..metrics import StatsCollector
from ..outputs import AlternativeTokens, Batch, Candidates
from ..planning.batch_sizer import AdaptiveBatchSizer
from ..planning.memory import MemoryPlan, MicroBatch
from ..unique_prefixes import UniquePrefixes
from .scheduler import FinishedRequests, FinishedSequences

FLUSH_INTERVAL_SECONDS = 5  # The longest that a finished request waits for others, apart from the current step.


class RequestQueue:
    """The pending and the finished requests of one job, shared by its micro-batches."""

    def __init__(self, unique_prefixes: UniquePrefixes, plan: MemoryPlan, on_progress: ProgressCallback) -> None:
        self.stats = StatsCollector(on_progress)
        self._unique_prefixes = unique_prefixes
        self._plan = plan
        self._batch_sizer = AdaptiveBatchSizer(plan, max(batch.max_requests for batch in plan.micro_batches))
        self._live_slot_counts: dict[MicroBatch, int] = {}
        self._admitted_count = 0
        self._flushed_count = 0

        self._pending_outputs: list[tuple[FinishedSequences, Callable[[], np.ndarray]]] = []
        self._early_candidates = Candidates.create_empty(plan.job.suffix_length)  # Their requests are still running.
        self._alternatives: list[AlternativeTokens] = []
        self._unique_counts: dict[int, int] = {}  # By prefix index, for the requests that await the next flush.
        self._is_flush_due = False
        self._total_seconds = 0.0
        self._timer_start = perf_counter()

    def pop_requests(self, micro_batch: MicroBatch, running_count: int) -> tuple[range, list[np.ndarray]]:
        """Return the indices and the tokens of the next prefixes for `micro_batch`, which has `running_count` already.

        A prefill is a forward pass of its own, so none is returned until a quarter of the micro-batch is free.
        """
        start = self._admitted_count
        pending_count = len(self._unique_prefixes) - start
        if not pending_count:
            return range(0), []
        micro_batch_count = len(self._plan.micro_batches)
        unfinished_count = pending_count + running_count * micro_batch_count
        size = min(micro_batch.max_requests, self._batch_sizer.get_batch_size(unfinished_count, micro_batch_count))
        if 4 * (size - running_count) < size:
            return range(0), []
        self._admitted_count = end = start + min(pending_count, size - running_count)
        return range(start, end), self._unique_prefixes[start:end].prefixes

    def record_admitted_requests(self, prefix_indices: range, prefill_token_count: int) -> None:
        """Set the rate of progress for the requests at `prefix_indices`, which prefill `prefill_token_count` tokens."""
        job = self._plan.job
        example_count = len(self._unique_prefixes.get_example_ids(np.array(prefix_indices)))
        decode_token_count = len(prefix_indices) * job.strategy.typical_step_tokens * job.suffix_length
        self.stats.record_admitted_examples(example_count, prefill_token_count + decode_token_count)

    def record_live_slots(self, micro_batch: MicroBatch, slot_count: int) -> None:
        """Record that `micro_batch` is using `slot_count` slots of the KV cache."""
        self._live_slot_counts[micro_batch] = slot_count
        self.stats.record_live_slots(sum(self._live_slot_counts.values()))

    def add_outputs(self, finished: FinishedSequences, wait_for_projections: Callable[[], np.ndarray]) -> None:
        """Queue `finished` sequences, whose hidden state projections are still being copied from the device."""
        self._pending_outputs.append((finished, wait_for_projections))

    def finish_requests(self, requests: FinishedRequests, alternatives: AlternativeTokens | None) -> None:
        """Mark `requests` for the next flush, with their `alternatives` if the strategy records any."""
        self._unique_counts.update(zip(requests.prefix_indices.tolist(), requests.unique_counts.tolist(), strict=True))
        if alternatives:
            self._alternatives.append(alternatives)

    def should_flush(self, is_idle: bool = False) -> bool:
        """Return whether the finished requests should be yielded now. Once true, it stays so until `flush_batch`.

        That is when a micro-batch `is_idle`, a whole batch has finished, or the flush interval has passed.
        """
        if self._unique_counts and not self._is_flush_due:
            is_full = len(self._unique_counts) >= self._plan.batch_size
            self._is_flush_due = is_idle or is_full or perf_counter() - self._timer_start >= FLUSH_INTERVAL_SECONDS
        return self._is_flush_due

    def flush_batch(self) -> Batch:
        """Remove the finished requests, and return their examples and candidates."""
        strategy = self._plan.job.strategy
        prefix_indices, unique_counts = np.array(sorted(self._unique_counts.items()), np.int32).T
        new_candidates = [_build_candidates(finished, wait()) for finished, wait in self._pending_outputs]
        candidates = Candidates.concatenate([self._early_candidates, *new_candidates])
        is_finished = np.isin(candidates.example_id, prefix_indices)
        self._early_candidates = candidates[~is_finished]
        candidates = candidates[is_finished].select_best_candidates(strategy.max_outputs)
        unique_counts = unique_counts.clip(max=strategy.candidates)
        candidates = replace(candidates, distinct=unique_counts[prefix_indices.searchsorted(candidates.example_id)])
        alternatives = None
        if self._alternatives:
            alternatives = self._unique_prefixes.expand_to_examples(AlternativeTokens.concatenate(self._alternatives))

        self._pending_outputs = []
        self._alternatives = []
        self._unique_counts = {}
        self._is_flush_due = False
        self._total_seconds += perf_counter() - self._timer_start
        self._flushed_count += len(prefix_indices)
        # The running requests count as half done.
        self._batch_sizer.record_throughput((self._flushed_count + self._admitted_count) / 2, self._total_seconds)

        example_ids = np.sort(self._unique_prefixes.get_example_ids(prefix_indices))
        candidates = self._unique_prefixes.expand_to_examples(candidates)
        return Batch(example_ids, candidates, self.stats.flush(len(example_ids)), alternatives)

    def restart_timer(self) -> None:
        """Restart the timer after a flush, so that the time that the caller spent on the batch is not counted."""
        self._timer_start = perf_counter()


def _build_candidates(finished: FinishedSequences, projections: np.ndarray) -> Candidates:
    """Combine `finished` with its hidden state `projections`. The ids are prefix indices, and `distinct` is unset."""
    logprobs, margins, entropies, scores = np.moveaxis(finished.token_metrics, 2, 0)
    sample_counts = finished.sequences.sample_count.astype(np.int32)
    candidates = Candidates(
        example_id=finished.prefix_indices,
        tokens=finished.sequences.suffix,
        token_logprobs=logprobs,
        token_margins=margins,
        token_entropies=entropies,
        token_states=projections,
        token_scores=scores,
        count=sample_counts,
        distinct=np.zeros_like(sample_counts),
    )
    return candidates.truncate_suffixes(finished.sequences.output_length)
