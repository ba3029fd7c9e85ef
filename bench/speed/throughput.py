"""Seconds per prefix of lmextract and of the baseline engines, compared with the roofline."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import numpy as np

from lmextract.base import InputError, ceil_div
from lmextract.engine import DEFAULT_SUFFIX_LENGTH, EngineStats, Greedy, PeakThroughput, compute_roofline_seconds

from .engines import BASELINE_ENGINES, NATIVE_ENGINE, BenchmarkEngine
from .process import EngineProcess, EngineUnavailableError, GenerationResponse
from .reports import EngineResult, ThroughputReport, Timing, WorkloadResult
from .setup import BenchmarkSetup
from .workloads import (
    KEEP_INFIX,
    WORKLOADS,
    ScoringWorkload,
    Workload,
    get_tokens_per_step,
    is_pruning_workload,
    select_workloads,
    serialize_workload,
)

log = logging.getLogger(__name__)

# lmextract is timed on whole batches of its memory plan, which together reach both of these minimums.
NATIVE_MIN_TOKENS_PER_STEP = {"cpu": 1, "cuda": 10_000}
NATIVE_MIN_PREFIXES = 12  # How many tokens the samples share depends on the prefix.
NATIVE_MIN_PREFIXES_WITH_KEEP = 36

# The batch size search of a baseline engine.
INITIAL_TOKENS_PER_STEP = {"cpu": 32, "cuda": 256}
MIN_SPEEDUP = 1.05
MIN_BATCH_GROWTH = 1.15
MAX_BATCH_SECONDS = 45  # No larger batch is tried after one that took this long.

WARMUP_LENGTH = 2


@dataclass(frozen=True)
class ThroughputConfig:
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    baselines: tuple[str, ...] = tuple(BASELINE_ENGINES)
    limit: int | None = None  # The maximum number of prefixes in one timing.
    repeats: int = 3  # The number of rounds.
    profile: bool = False
    keep: int = 1  # Each workload with many samples is also timed with this `keep`.


@dataclass
class Measurement:
    """The timings of one engine on one workload, in seconds per prefix."""

    failure_reason: str | None = None
    prefix_count: int = 0  # In each batch timing, or 0 until the batch size is chosen.
    single_prefix_seconds: list[float] = field(default_factory=list)  # One per round.
    batch_seconds: list[float] = field(default_factory=list)  # One per round.
    seconds_by_batch_size: dict[int, float] = field(default_factory=dict)
    last_response: GenerationResponse = field(default_factory=GenerationResponse)
    argmax_tokens: dict[bytes, list[int]] = field(default_factory=dict)  # By prefix.

    def to_dict(self, native: "Measurement") -> EngineResult:
        """Return the report entry, with time ratios and output agreement relative to the `native` measurement."""
        if not self.batch_seconds:  # A failure in a later round does not discard the earlier rounds.
            return {"absent": self.failure_reason}
        result: EngineResult = {
            "version": self.last_response["version"],
            "prefixes": self.prefix_count,
            "tried": self.seconds_by_batch_size,
            "small": _summarize_timings(self.single_prefix_seconds, native.single_prefix_seconds),
            "large": _summarize_timings(self.batch_seconds, native.batch_seconds),
        }
        if self.failure_reason:
            result["stopped"] = self.failure_reason
        common_prefixes = self.argmax_tokens.keys() & native.argmax_tokens.keys()
        if self is not native and common_prefixes:
            match_count = sum(self.argmax_tokens[prefix] == native.argmax_tokens[prefix] for prefix in common_prefixes)
            result["greedy_compared"] = len(common_prefixes)
            result["greedy_match"] = match_count / len(common_prefixes)
        return result


def benchmark_throughput(setup: BenchmarkSetup, config: ThroughputConfig = ThroughputConfig()) -> ThroughputReport:
    """Time the workloads in `config` on lmextract and on the baseline engines, under the conditions of `setup`.

    Each round runs one engine at a time, each in a new process.
    """
    benchmark = _ThroughputBenchmark(setup, config)
    for round_number in range(1, config.repeats + 1):
        for engine in benchmark.engines:
            log.info("Round %d of %d: %s", round_number, config.repeats, engine.name)
            benchmark.run_round(engine, profile=config.profile and round_number == config.repeats)
    return benchmark.build_report()


def search_batch_sizes(
    time_batch: Callable[[int], float], single_prefix_seconds: float, initial_size: int, max_size: int
) -> dict[int, float]:
    """Return the seconds per prefix that `time_batch` reports for each batch size tried, including size 1.

    The size doubles from `initial_size` up to `max_size` while throughput improves. After a failure, the search
    bisects between the largest size that ran and the smallest that failed.
    """
    seconds_by_size = {1: single_prefix_seconds}
    largest_size = 1
    failed_size = None
    size = min(initial_size, max_size)
    while size > MIN_BATCH_GROWTH * largest_size and largest_size * seconds_by_size[largest_size] < MAX_BATCH_SECONDS:
        best_seconds = min(seconds_by_size.values())
        try:
            seconds_by_size[size] = time_batch(size)
        except EngineUnavailableError:  # Engines report a lack of memory in many ways, so any failure counts.
            failed_size = size
        else:
            largest_size = size
            if seconds_by_size[size] * MIN_SPEEDUP > best_seconds:
                break
        size = min(2 * size, max_size) if failed_size is None else (largest_size + failed_size) // 2
    return seconds_by_size


class _ThroughputBenchmark:
    """Accumulates the measurements of all engines and workloads over the rounds."""

    def __init__(self, setup: BenchmarkSetup, config: ThroughputConfig) -> None:
        self.engines = [NATIVE_ENGINE, *(BASELINE_ENGINES[name] for name in dict.fromkeys(config.baselines))]
        self._setup = setup
        self._workloads = select_workloads(config.workloads, config.keep)
        self._max_prefix_count = min(config.limit or len(setup.prefixes), len(setup.prefixes))
        self._device_type = "cpu" if setup.engine.device.device_type == "cpu" else "cuda"
        self._measurements = {engine.name: self._create_measurements(engine) for engine in self.engines}
        self._peak_throughputs: list[PeakThroughput] = []  # One per round.
        self._profiles: dict[str, dict[str, float]] = {}
        self._used_prefix_count = 0  # By the current process.

    def run_round(self, engine: BenchmarkEngine, profile: bool) -> None:
        """Time each workload that `engine` can run once, in a new process. If `profile`, also profile lmextract."""
        is_native = engine is NATIVE_ENGINE
        measurements = {
            name: measurement
            for name, measurement in self._measurements[engine.name].items()
            if not measurement.failure_reason and (is_native or not is_pruning_workload(self._workloads[name]))
        }
        if not measurements:
            return
        self._used_prefix_count = 0
        with _record_failure(engine, measurements.values()), self._setup.start_engine(engine) as process:
            for name, measurement in measurements.items():
                workload = self._workloads[name]
                with _record_failure(engine, [measurement]):
                    self._measure_workload(process, engine, workload, measurement)
                if is_native and profile and not isinstance(workload, ScoringWorkload):
                    self._profiles[name] = self._profile_workload(process, workload, measurement)
            if is_native:
                response = process.call_driver("measure_peak_throughput")
                self._peak_throughputs.append(PeakThroughput.from_dict(response["peak_throughput"]))

    def build_report(self) -> ThroughputReport:
        """Return the results of all rounds. The roofline uses the highest peak throughput of any round."""
        peak_flops = max(peak.flops for peak in self._peak_throughputs)
        peak_bandwidth = max(peak.bandwidth for peak in self._peak_throughputs)
        peak_throughput = PeakThroughput(peak_flops, peak_bandwidth)
        return {
            **self._setup.settings,
            "rates": peak_throughput.to_dict(),
            "workloads": {name: self._summarize_workload(name, peak_throughput) for name in self._workloads},
        }

    def _create_measurements(self, engine: BenchmarkEngine) -> dict[str, Measurement]:
        """Return an empty measurement of `engine` for each workload name."""
        measurements: dict[str, Measurement] = {}
        for name, workload in self._workloads.items():
            if engine is NATIVE_ENGINE:
                measurements[name] = Measurement(prefix_count=self._get_native_prefix_count(workload))
            elif is_pruning_workload(workload):
                # A baseline engine must finish every sample to find the best ones, so its time is the same.
                measurements[name] = measurements[name.partition(KEEP_INFIX)[0]]
            else:
                measurements[name] = Measurement(engine.get_unsupported_reason(workload))
        return measurements

    def _get_native_prefix_count(self, workload: Workload) -> int:
        """Return the number of prefixes on which lmextract is timed for `workload`: a multiple of its batch size."""
        if isinstance(workload, ScoringWorkload):
            batch_size = workload.native_batch_sizes[self._device_type]
        else:
            batch_size = self._setup.engine.plan(self._setup.prefixes, workload).batch_size
        min_prefix_count = max(
            NATIVE_MIN_TOKENS_PER_STEP[self._device_type] / get_tokens_per_step(workload),
            NATIVE_MIN_PREFIXES_WITH_KEEP if is_pruning_workload(workload) else NATIVE_MIN_PREFIXES,
        )
        return min(math.ceil(min_prefix_count / batch_size) * batch_size, self._max_prefix_count)

    def _measure_workload(
        self, process: EngineProcess, engine: BenchmarkEngine, workload: Workload, measurement: Measurement
    ) -> None:
        """Append a single-prefix timing and a batch timing of `workload` to `measurement`.

        The first round of a baseline engine also searches for its best batch size.
        """
        time_batch = partial(self._time_batch, process, engine, workload, measurement)
        single_prefix_seconds = time_batch(1)
        measurement.single_prefix_seconds.append(single_prefix_seconds)
        if measurement.prefix_count == 1:
            batch_seconds = single_prefix_seconds
        elif measurement.prefix_count:
            batch_seconds = time_batch(measurement.prefix_count)
        else:
            initial_size = max(2, ceil_div(INITIAL_TOKENS_PER_STEP[self._device_type], get_tokens_per_step(workload)))
            timings = search_batch_sizes(time_batch, single_prefix_seconds, initial_size, self._max_prefix_count)
            measurement.seconds_by_batch_size = timings
            measurement.prefix_count = min(timings, key=lambda size: timings[size])
            batch_seconds = timings[measurement.prefix_count]
        measurement.batch_seconds.append(batch_seconds)

    def _time_batch(
        self,
        process: EngineProcess,
        engine: BenchmarkEngine,
        workload: Workload,
        measurement: Measurement,
        prefix_count: int,
    ) -> float:
        """Return the seconds per prefix of `workload` on `prefix_count` prefixes; store its output in `measurement`."""
        is_native = engine is NATIVE_ENGINE
        # A baseline engine's prefix cache must not see a prefix twice. lmextract caches nothing between jobs.
        prefixes = self._setup.prefixes[:prefix_count] if is_native else self._take_unused_prefixes(prefix_count)
        # The warm-up loads and compiles, also after a restart. On a GPU it also warms the allocator at this size.
        warmup_count = prefix_count if self._device_type == "cuda" else 1
        process.generate(prefixes[:warmup_count, ::-1], workload, WARMUP_LENGTH)
        response = process.generate(prefixes, workload)

        expected_lengths = [DEFAULT_SUFFIX_LENGTH] * (prefix_count * workload.candidates)
        if not is_native and [len(suffix) for suffix in response["suffixes"]] != expected_lengths:
            raise EngineUnavailableError(f"it did not return {workload.candidates} full-length suffixes per prefix")
        if workload.name in (Greedy.name, ScoringWorkload.name):
            for prefix, suffix in zip(prefixes, response["suffixes"], strict=True):
                measurement.argmax_tokens[prefix.tobytes()] = suffix
        measurement.last_response = response
        return response["seconds"] / prefix_count

    def _take_unused_prefixes(self, count: int) -> np.ndarray:
        """Return `count` prefixes that the current process has not seen.

        Once all prefixes are used, they repeat with a different first token.
        """
        positions = np.arange(self._used_prefix_count, self._used_prefix_count + count)
        self._used_prefix_count += count
        repetitions, indices = np.divmod(positions, len(self._setup.prefixes))
        prefixes = self._setup.prefixes[indices]
        prefixes[:, 0] = (prefixes[:, 0] + repetitions) % self._setup.engine.checkpoint.vocab_size
        return prefixes

    def _profile_workload(
        self, process: EngineProcess, workload: Workload, measurement: Measurement
    ) -> dict[str, float]:
        """Return the seconds per stage that lmextract takes for one batch of `workload`."""
        batch_size = min(measurement.prefix_count, measurement.last_response["batch_size"])
        prefixes = self._setup.prefixes[:batch_size].tolist()
        response = process.call_driver("profile", prefixes=prefixes, workload=serialize_workload(workload))
        return dict(response["seconds_by_stage"])

    def _summarize_workload(self, name: str, peak_throughput: PeakThroughput) -> WorkloadResult:
        """Return the result of each engine on the workload `name`, and the roofline at `peak_throughput`."""
        native = self._measurements[NATIVE_ENGINE.name][name]
        engine = self._setup.engine
        stats = EngineStats.from_dict(native.last_response["stats"])
        seconds = median(native.batch_seconds)
        total_roofline_seconds = compute_roofline_seconds(
            engine.checkpoint.dimensions, engine.device, peak_throughput, stats
        )
        roofline_seconds = total_roofline_seconds / native.prefix_count
        tokens_per_prefix = stats.token_count / native.prefix_count
        return {
            "limit_seconds": roofline_seconds,
            "share_of_limit": roofline_seconds / seconds,
            "batch": native.last_response["batch_size"],
            "rows_a_prefix": tokens_per_prefix,
            "rows_a_second": tokens_per_prefix / seconds,
            "profile": self._profiles.get(name),
            "contenders": {
                engine_name: measurements[name].to_dict(native)
                for engine_name, measurements in self._measurements.items()
            },
        }


@contextmanager
def _record_failure(engine: BenchmarkEngine, measurements: Iterable[Measurement]) -> Iterator[None]:
    """Record a failure of a baseline `engine` in `measurements`. A failure of lmextract raises `InputError` instead."""
    try:
        yield
    except EngineUnavailableError as error:
        if engine is NATIVE_ENGINE:
            raise InputError(f"the engine failed: {error}") from error
        for measurement in measurements:
            measurement.failure_reason = str(error)


def _summarize_timings(seconds: list[float], native_seconds: list[float]) -> Timing:
    """Return the median of `seconds`, and its ratio to the median of `native_seconds`."""
    return {"seconds": median(seconds), "all": seconds, "ratio": median(seconds) / median(native_seconds)}
