"""The decode loop, which every strategy shares on every device."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from torch import Tensor

from lmextract.base import ProgressCallback, split_range

from ..deferred import Deferred, await_transfer
from ..executor.model import LoadedModel
from ..executor.model_runner import ModelRunner, open_model_runner
from ..executor.sampler import DeviceSampler
from ..outputs import Batch
from ..planning.memory import MemoryPlan, MicroBatch
from ..sequences import SequenceBatch
from ..strategies import DecodingContext
from ..unique_prefixes import UniquePrefixes
from .request_queue import RequestQueue
from .scheduler import Prefill, Scheduler
from .speculative import NgramSpeculator


def generate_batches(
    model: LoadedModel, unique_prefixes: UniquePrefixes, plan: MemoryPlan, seed: int, on_progress: ProgressCallback
) -> Iterator[Batch]:
    """Run the job of `plan` on `unique_prefixes`, and yield the examples in batches as they finish.

    The micro-batches take turns: while the device runs the step of one, the host schedules that of the other.
    """
    with open_model_runner(model, plan) as runner:
        queue = RequestQueue(unique_prefixes, plan, on_progress)
        loops = deque(DecodeLoop(runner, queue, plan, batch, seed).run_steps() for batch in plan.micro_batches)
        while loops:
            with model.kernels.enter_inference_mode(plan.memory):
                while loops and not queue.should_flush():
                    loop = loops.popleft()
                    with suppress(StopIteration):
                        next(loop)
                        loops.append(loop)
                batch = queue.flush_batch() if queue.should_flush() else None
            if batch:
                yield batch
                queue.restart_timer()


class DecodeLoop:
    """Connects the scheduler of one micro-batch to the model and to the strategy."""

    def __init__(
        self, runner: ModelRunner, queue: RequestQueue, plan: MemoryPlan, micro_batch: MicroBatch, seed: int
    ) -> None:
        job = plan.job
        self._runner = runner
        self._queue = queue
        self._micro_batch = micro_batch
        self._uses_look_ahead = job.strategy.look_ahead_count > 0
        self._scheduler = Scheduler(plan, micro_batch)
        context = DecodingContext(micro_batch.max_requests, job.suffix_length, seed, job.proposer)
        self._state = job.strategy.create_state(context)
        self._speculator = NgramSpeculator(runner, self._scheduler, queue.stats, job.strategy.supports_speculation)

    def run_steps(self) -> Deferred[None]:
        """Schedule, execute, sample and update until no request is left. Yield before each wait for the device."""
        while (yield from self._admit_requests()):
            sequences = self._scheduler.schedule_step()
            self._queue.record_live_slots(self._micro_batch, self._scheduler.live_slot_count)
            if self._uses_look_ahead:
                children = yield from self._run_look_ahead_step(sequences)
            else:
                hidden_states, logits = self._speculator.execute_step(sequences)
                children = yield from self._sample_children(sequences, hidden_states, logits)
                children = self._collect_finished_sequences(children)
            self._update_sequences(children)

    def _admit_requests(self) -> Deferred[bool]:
        """Replace finished requests with new ones and prefill those. Return whether any sequence is left to run."""
        scheduler = self._scheduler
        if self._queue.should_flush(is_idle=not len(scheduler.sequences)):
            yield  # The caller stores the finished requests before more work starts.
        prefix_indices, prefixes = self._queue.pop_requests(self._micro_batch, scheduler.running_request_count)
        if prefixes:
            prefill = scheduler.add_requests(prefix_indices, prefixes)
            self._state.add_requests(prefill.request_indices, prefill.prompts)
            self._queue.record_admitted_requests(prefix_indices, len(prefill.trie) - prefill.cached_node_count)
            self._run_prefill(prefill)
        return len(scheduler.sequences) > 0

    def _run_prefill(self, prefill: Prefill) -> None:
        """Write the KV cache for the uncached nodes of `prefill`. Only a look-ahead needs their hidden states."""
        only_kv = not self._uses_look_ahead
        start = prefill.cached_node_count
        for nodes in split_range(len(prefill.trie) - start, self._runner.buffer_sizes.chunk_size):
            tokens = prefill.trie[start + nodes.start : start + nodes.stop]
            self._runner.execute_model(tokens, only_kv)
            self._queue.stats.record_forward(tokens, only_kv)

    def _run_look_ahead_step(self, sequences: SequenceBatch) -> Deferred[SequenceBatch]:
        """Run the tentative last tokens of `sequences`, keep those that the strategy selects, and extend them."""
        hidden_states, similarity = self._runner.execute_model(sequences)
        self._queue.stats.record_forward(sequences)
        host_similarity = yield from await_transfer(self._runner.kernels.copy_to_host_async(similarity))
        # A tentative token is final only once it is selected, so only now can it end a sequence.
        selected = self._collect_finished_sequences(self._state.select_look_ahead(host_similarity, sequences))
        if not len(selected):
            return selected
        self._queue.stats.record_lm_head(len(selected))
        hidden_states = self._runner.select_rows(hidden_states, sequences.trie_order.searchsorted(selected.trie_order))
        return (yield from self._sample_children(selected, hidden_states))

    def _sample_children(
        self, sequences: SequenceBatch, hidden_states: Tensor, logits: Tensor | None = None
    ) -> Deferred[SequenceBatch]:
        """Have the strategy extend `sequences`, from their `hidden_states` and, if they are known, their `logits`."""
        sampler = DeviceSampler(self._runner.head, hidden_states, logits, self._scheduler.get_allowed_tokens(sequences))
        return self._state.extend_sequences(sampler, sequences)

    def _collect_finished_sequences(self, sequences: SequenceBatch) -> SequenceBatch:
        """Queue those of `sequences` that have ended as outputs, and return those that continue."""
        finished, running = self._scheduler.split_finished_sequences(sequences)
        if finished:
            self._queue.add_outputs(finished, self._runner.copy_projections_async(finished.state_slots))
        return running

    def _update_sequences(self, children: SequenceBatch) -> None:
        """Give `children` to the scheduler, and report the requests that have thereby finished to the queue."""
        requests = self._scheduler.update_sequences(children)
        if requests:
            alternatives = self._state.get_alternatives(requests.request_indices, requests.prefix_indices)
            self._queue.finish_requests(requests, alternatives)
