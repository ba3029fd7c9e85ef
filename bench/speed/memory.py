"""Peak memory and time as functions of the beam width and of the number of samples."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from lmextract.base import InputError, split_range
from lmextract.engine import Beam, Greedy, Sample, Strategy

from .engines import NATIVE_ENGINE, TRANSFORMERS_ENGINE, BenchmarkEngine
from .process import EngineUnavailableError
from .reports import OUT_OF_MEMORY, MemoryPoint, MemoryReport, MemoryUsage
from .setup import BenchmarkSetup
from .throughput import WARMUP_LENGTH

log = logging.getLogger(__name__)

DEFAULT_BEAM_WIDTHS = (1, 5, 10, 25, 50, 100, 200)
DEFAULT_SAMPLE_COUNTS = (1, 10, 100, 300)
DEFAULT_PREFIX_COUNT = 2
POLL_INTERVAL_SECONDS = 0.05


def benchmark_memory(
    setup: BenchmarkSetup,
    beam_widths: Sequence[int] = DEFAULT_BEAM_WIDTHS,
    sample_counts: Sequence[int] = DEFAULT_SAMPLE_COUNTS,
    prefix_count: int = DEFAULT_PREFIX_COUNT,
) -> MemoryReport:
    """Measure lmextract and transformers at each of `beam_widths` and `sample_counts`.

    Each measurement runs in a new process, on the first `prefix_count` prefixes of `setup`.
    """
    prefixes = setup.prefixes[:prefix_count]
    setup.engine.plan(prefixes, Greedy())  # Raises if even the smallest job does not fit.
    strategies_by_sweep: dict[str, Sequence[Strategy]] = {
        "beams": [Beam(width) for width in sorted(beam_widths)],
        "candidates": [Sample(count) for count in sorted(sample_counts)],
    }
    sweeps = {
        sweep: [point for strategy in strategies for point in _measure_both_engines(setup, prefixes, strategy)]
        for sweep, strategies in strategies_by_sweep.items()
    }
    return {**setup.settings, "prefixes": len(prefixes), "sweeps": sweeps}


def _measure_both_engines(setup: BenchmarkSetup, prefixes: np.ndarray, strategy: Strategy) -> Iterator[MemoryPoint]:
    """Yield the memory usage of `strategy` in lmextract and in transformers, both at lmextract's batch size."""
    try:
        batch_size = setup.engine.plan(prefixes, strategy).batch_size
        fits_in_memory = True
    except InputError:
        batch_size = 1
        fits_in_memory = False
    batches = [prefixes[span] for span in split_range(len(prefixes), batch_size)]
    for engine in (NATIVE_ENGINE, TRANSFORMERS_ENGINE):
        log.info("%s × %d: %s", strategy.name, strategy.candidates, engine.name)
        usage: MemoryUsage = {"absent": OUT_OF_MEMORY}
        if fits_in_memory or engine is not NATIVE_ENGINE:
            usage = _measure_engine(setup, engine, batches, strategy)
        yield {"contender": engine.name, "size": strategy.candidates, "batch": batch_size, **usage}


def _measure_engine(
    setup: BenchmarkSetup, engine: BenchmarkEngine, batches: list[np.ndarray], strategy: Strategy
) -> MemoryUsage:
    """Run `strategy` on `batches` in a new process of `engine`, and return its usage or why it failed."""
    try:
        with setup.start_engine(engine) as process:
            process.poll_interval_seconds = POLL_INTERVAL_SECONDS
            process.generate(batches[0][:1], strategy, WARMUP_LENGTH)  # Loads and compiles.
            responses = [process.generate(batch, strategy) for batch in batches]
    except EngineUnavailableError as error:
        return {"absent": str(error)}
    return {
        "version": responses[0]["version"],
        "seconds": sum(response["seconds"] for response in responses),
        "peak_bytes": process.peak_bytes,
        "kv_bytes": max(response["kv_bytes"] for response in responses),
        "planned_bytes": max(response.get("planned_bytes", 0) for response in responses) or None,
    }
