"""The keys of the JSON files that the speed benchmarks write."""

from typing import NotRequired, TypedDict

from ..results import ModelSettings, format_model_settings

OUT_OF_MEMORY = "out of memory"  # The value of `absent` for an engine that exceeded the memory limit.


class SharedSettings(ModelSettings):
    """The settings that are equal for all engines."""

    memory: int  # The limit, in bytes.
    threads: int
    seed: int


class Timing(TypedDict):
    seconds: float  # The median per prefix.
    all: list[float]  # Seconds per prefix in each round.
    ratio: float  # The median divided by that of lmextract.


class EngineResult(TypedDict, total=False):
    """The result of one engine on one workload. It has either `absent` alone, or the timings."""

    absent: str | None  # Why the engine could not run the workload.
    version: str
    prefixes: int  # The number of prefixes in a `large` timing.
    tried: dict[int, float]  # Seconds per prefix by batch size.
    stopped: str  # Why the engine failed in a later round.
    small: Timing  # Of a single prefix.
    large: Timing  # Of a full batch.
    greedy_compared: int  # The number of prefixes that lmextract also decoded.
    greedy_match: float  # The fraction of those with identical output.


class WorkloadResult(TypedDict):
    limit_seconds: float  # The roofline, per prefix.
    share_of_limit: float  # The fraction of the roofline that lmextract achieved.
    batch: int
    rows_a_prefix: float  # Tokens through the layers, per prefix.
    rows_a_second: float
    profile: dict[str, float] | None  # Seconds by stage.
    contenders: dict[str, EngineResult]  # By engine name.


class ThroughputReport(SharedSettings):
    rates: dict[str, float]  # The measured peaks: `flops` in FLOP/s, and `bandwidth` in bytes/s.
    workloads: dict[str, WorkloadResult]
    config: NotRequired[dict[str, object]]  # Of a model with random weights.


class GpuReport(TypedDict):
    kernels: str
    kernel_errors: dict[str, float]
    memory: dict[str, ThroughputReport]  # By memory limit.


class MemoryUsage(TypedDict, total=False):
    """The result of one engine at one size. It has either `absent` alone, or all other keys."""

    absent: str
    version: str
    seconds: float
    peak_bytes: int
    kv_bytes: int
    planned_bytes: int | None  # Only lmextract has a memory plan.


class MemoryPoint(MemoryUsage):
    contender: str  # The engine name.
    size: int  # The beam width or the number of samples.
    batch: int


class MemoryReport(SharedSettings):
    prefixes: int
    sweeps: dict[str, list[MemoryPoint]]  # By the varied parameter.


class AuditTextResult(TypedDict):
    tokens: int
    work: dict[str, int]
    tokens_a_second: dict[str, float]  # By method.


class AuditReport(ModelSettings):
    texts: dict[str, AuditTextResult]


class ProbeReport(ModelSettings):
    rows: int  # Tokens through the layers.
    source_tokens: int
    seconds: dict[str, float]  # By stage.
    tokens_a_second: dict[str, float]  # Generated tokens per second, by engine.


ROOFLINE_KEY = "the limit"  # In `AuditTextResult.tokens_a_second`.


def get_method_label(key: str) -> str:
    """Return the display name of a `key` of `AuditTextResult.tokens_a_second`."""
    return "roofline" if key == ROOFLINE_KEY else key


def get_reports_by_title(report: GpuReport) -> dict[str, ThroughputReport]:
    """Return the throughput report of each memory limit in `report`, under a title that names its settings."""
    return {f"{format_model_settings(result)}, memory {limit}": result for limit, result in report["memory"].items()}
