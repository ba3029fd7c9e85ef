"""Estimates the time that an audit's scoring passes take."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from lmextract.base import count_common_prefix
from lmextract.engine import (
    BATCH_SECONDS,
    Checkpoint,
    Engine,
    EngineStats,
    PeakThroughput,
    estimate_scoring_seconds,
    measure_peak_throughput,
)

from .summary import TimeEstimate

TOKENS_PER_STEP = 512
MIN_SECONDS_TO_MEASURE = 60


def estimate_scoring_work(sequences: Iterable[tuple[np.ndarray, int]]) -> EngineStats:
    """Count the work of scoring `sequences`, which are sorted (token ids, context length) pairs.

    The prefix that a sequence shares with the previous one is computed once.
    """
    work = EngineStats()
    previous_inputs = np.zeros(0, int)
    for token_ids, context_length in sequences:
        inputs = token_ids[:-1]
        shared_length = count_common_prefix(previous_inputs, inputs)
        work.token_count += len(inputs) - shared_length
        work.lm_head_token_count += len(token_ids) - max(context_length, shared_length)
        work.attention_pair_count += (len(inputs) * (len(inputs) + 1) - shared_length * (shared_length + 1)) // 2
        previous_inputs = inputs
    work.step_count = work.token_count // TOKENS_PER_STEP + 1
    work.slot_read_count = work.attention_pair_count // TOKENS_PER_STEP
    return work


def estimate_time(
    engine: Engine, reference: Checkpoint | None, workloads: Sequence[EngineStats], always_measure: bool
) -> TimeEstimate:
    """Estimate the time for the model and the `reference` to do all `workloads` on the engine's device.

    Unless `always_measure` is set, a short job uses the device's nominal throughput, since measuring it would take a
    large part of the job's time.
    """
    device = engine.device
    work = EngineStats.sum_batches(workloads)
    checkpoints = [engine.checkpoint, reference] if reference else [engine.checkpoint]

    def compute_seconds(peak_throughput: PeakThroughput) -> float:
        return sum(estimate_scoring_seconds(checkpoint, device, peak_throughput, work) for checkpoint in checkpoints)

    seconds = compute_seconds(PeakThroughput(device.batch_flops / BATCH_SECONDS, np.inf))
    if engine.is_local and (always_measure or seconds > MIN_SECONDS_TO_MEASURE):
        seconds = compute_seconds(measure_peak_throughput(device))
    return {
        "projection": True,
        "model": engine.checkpoint.name,
        "device": device.name,
        "dtype": device.dtype,
        "work": work.to_dict(),
        "seconds": seconds,
    }


def format_estimated_time(plan: Mapping[str, Any]) -> str:
    """Format the estimated time of `plan`, with its device and dtype."""
    return f"{timedelta(seconds=round(plan['seconds']))} on one {plan['device']} device in {plan['dtype']}"
