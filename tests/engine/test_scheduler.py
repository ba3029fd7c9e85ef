"""The scheduler, driven by hand with made-up tokens. No test needs a model."""

from dataclasses import replace

import numpy as np

from lmextract.engine import Beam, Device, GenerationJob, Greedy, ModelDimensions, Sample
from lmextract.engine.decoding.scheduler import Scheduler
from lmextract.engine.outputs import SamplerOutput
from lmextract.engine.planning.memory import create_plan

SHAPE = ModelDimensions(1, 16, 16, 1, 1, 16, 2, 100, 0, True)
DEVICE = Device("cpu", "float32", 10**10, 0)


def create_scheduler(strategy, batch_size=2, max_concurrent_samples=None, eos_token_ids=()):
    """Return a scheduler for prefixes of up to 4 tokens and suffixes of 3."""
    job = GenerationJob(strategy, batch_size, max_prefix_length=4, suffix_length=3, eos_token_ids=eos_token_ids)
    plan = create_plan(SHAPE, DEVICE, job, batch_size, max_concurrent_samples or strategy.max_sequences)
    return Scheduler(replace(plan, min_step_tokens=1), plan.micro_batches[0])


def run_step(scheduler, parent_indices, tokens, logprobs=None, sample_offsets=None):
    """Schedule a step, and append `tokens` to its sequences at `parent_indices`.

    With `sample_offsets`, each child takes the single sample at its offset. Return the scheduled sequences, the
    finished sequences and the finished requests.
    """
    scheduled = scheduler.schedule_step()
    logprobs = np.array(logprobs or [-1] * len(tokens), np.float32)
    output = SamplerOutput(np.array(parent_indices), np.array(tokens, np.int32), *[logprobs] * 4)
    children = scheduled.append_tokens(output)
    if sample_offsets:
        children = children.with_samples(np.array(sample_offsets), np.ones(len(tokens), int))
    finished_sequences, running = scheduler.split_finished_sequences(children)
    return scheduled, finished_sequences, scheduler.update_sequences(running)


def test_add_requests_prefills_a_shared_prefix_once():
    scheduler = create_scheduler(Greedy())
    prefill = scheduler.add_requests(range(2), [np.array([5, 6, 7, 1]), np.array([5, 6, 8, 2])])
    assert prefill.trie[:].token.tolist() == [5, 6, 7, 8]
    assert scheduler.sequences.token.tolist() == [1, 2]
    assert scheduler.running_request_count == 2


def test_add_requests_reuses_the_cached_prompt_of_a_finished_request():
    scheduler = create_scheduler(Greedy(), batch_size=1, eos_token_ids=(0,))
    first_prefill = scheduler.add_requests(range(1), [np.array([5, 6, 7, 1])])
    run_step(scheduler, [0], [0])
    prefill = scheduler.add_requests(range(1, 2), [np.array([5, 6, 8, 2])])
    assert prefill.request_indices.tolist() == [0]
    assert prefill.cached_node_count == 2
    assert prefill.trie[:2].slot.tolist() == first_prefill.trie[:2].slot.tolist()


def test_schedule_step_reuses_the_slot_of_a_dropped_beam():
    scheduler = create_scheduler(Beam(2), batch_size=1)
    scheduler.add_requests(range(1), [np.array([5, 6])])
    run_step(scheduler, [0, 0], [1, 2])
    beams, _, _ = run_step(scheduler, [0, 0], [3, 4])  # Both children descend from the first beam.
    slots = scheduler.schedule_step().slot.tolist()
    assert beams.slot[0] not in slots
    assert beams.slot[1] in slots


def test_update_sequences_releases_a_request_at_its_end_of_text_token():
    scheduler = create_scheduler(Greedy(), eos_token_ids=(9,))
    scheduler.add_requests(range(7, 9), [np.array([1]), np.array([2])])
    run_step(scheduler, [0, 1], [3, 4], [-1, -2])
    _, finished_sequences, finished_requests = run_step(scheduler, [0, 1], [5, 9], [-3, -4])
    assert finished_sequences.sequences.suffix.tolist() == [[4, 9, 0]]
    assert finished_sequences.token_metrics[0, :2, 0].tolist() == [-2, -4]
    assert finished_requests.prefix_indices.tolist() == [8]
    assert scheduler.running_request_count == 1


def test_scheduler_with_keep_prunes_samples_below_the_best_finished_one():
    scheduler = create_scheduler(Sample(3, keep=1), batch_size=1)
    scheduler.add_requests(range(1), [np.array([1])])
    run_step(scheduler, [0, 0, 0], [2, 3, 4], [-5, -1, -9], sample_offsets=[0, 1, 2])
    scheduled, _, _ = run_step(scheduler, [0], [5])
    assert scheduled.token.tolist() == [3]
    _, finished_sequences, finished_requests = run_step(scheduler, [0], [6])
    assert finished_sequences.sequences.suffix.tolist() == [[3, 5, 6]]
    assert finished_requests.unique_counts.tolist() == [3]


def test_schedule_step_runs_the_longest_sample_first_when_memory_is_short():
    scheduler = create_scheduler(Sample(2), batch_size=1, max_concurrent_samples=1)
    scheduler.add_requests(range(1), [np.array([1])])
    run_step(scheduler, [0, 0], [2, 3], sample_offsets=[0, 1])
    scheduled_tokens = [run_step(scheduler, [0], [token])[0].token.tolist() for token in (4, 5, 6, 7)]
    assert scheduled_tokens == [[2], [4], [3], [6]]
    assert scheduler.running_request_count == 0
