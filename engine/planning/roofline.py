"""Roofline estimates of a job's run time, from its floating-point operations and memory traffic. Nothing is run."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from lmextract.base import require, split_range

from ..constants import ATTENTION_TILE_SIZE
from ..device import CUDA_CONTEXT_BYTES, CUDA_OVERHEAD_BYTES, Device, parse_size
from ..job import GenerationJob
from ..metrics import EngineStats
from ..models.checkpoint import Checkpoint
from ..models.config import ModelDimensions
from .memory import MemoryPlan, get_batch_limits, get_logits_budget, plan_generation

ROOFLINE_EFFICIENCY = 0.8  # The fraction of the peak throughput that a kernel is assumed to reach.


class PeakThroughput(NamedTuple):
    """The peak throughput of a device."""

    flops: float  # FLOP/s in a matrix multiplication
    bandwidth: float  # bytes/s

    def get_roofline_seconds(self, flop_count: float, byte_count: float) -> float:
        """Return the time for `flop_count` operations or for moving `byte_count` bytes, whichever is longer."""
        return max(flop_count / self.flops, byte_count / self.bandwidth)

    def to_dict(self) -> dict[str, float]:
        """Return the rates under their JSON keys."""
        return {"flops": self.flops, "bandwidth": self.bandwidth}

    @classmethod
    def from_dict(cls, rates: Mapping[str, float]) -> Self:
        """Read the `rates` that `to_dict` returned."""
        return cls(rates["flops"], rates["bandwidth"])


class GpuSpec(NamedTuple):
    """The published memory and peak throughput of a GPU model."""

    memory: float
    half_flops: float  # On tensor cores, dense, with float32 accumulation.
    float32_flops: float
    bandwidth: float


GPU_SPECS = {
    "rtx-3080": GpuSpec(10e9, 59.5e12, 29.8e12, 760e9),
    "rtx-4090": GpuSpec(24e9, 165.2e12, 82.6e12, 1008e9),
    "a100": GpuSpec(40e9, 312e12, 19.5e12, 1555e9),
    "h100": GpuSpec(80e9, 989e12, 67e12, 3350e9),  # SXM
}


@dataclass(frozen=True)
class RuntimeEstimate:
    """The estimated cost of a generation job."""

    plan: MemoryPlan
    token_count: int  # The tokens that go through the layers.
    seconds_by_category: dict[
        str, float
    ]  # The seconds by category. The categories are keys of the `--dry-run` JSON output.


def describe_gpu(name: str, dtype: str = "float16", memory: str | int | None = None) -> tuple[Device, PeakThroughput]:
    """Describe the GPU model `name`, which need not be present, with `dtype` and at most `memory`."""
    require(name in GPU_SPECS, f"unknown GPU {name!r}; choose from {', '.join(GPU_SPECS)}")
    gpu = GPU_SPECS[name]
    memory_limit = int(gpu.memory if memory is None else min(gpu.memory, parse_size(memory)))
    device = Device("cuda", dtype, memory_limit, CUDA_CONTEXT_BYTES + CUDA_OVERHEAD_BYTES)
    return device, PeakThroughput(gpu.half_flops if device.dtype_bytes == 2 else gpu.float32_flops, gpu.bandwidth)


def compute_roofline_seconds(
    dimensions: ModelDimensions, device: Device, peak_throughput: PeakThroughput, stats: EngineStats
) -> float:
    """Return the roofline time of the matrix multiplications and the attention that `stats` counted."""
    qkv_weights = dimensions.hidden_size * (dimensions.query_size + 2 * dimensions.kv_size)
    # A KV-only token skips the rest of the last layer.
    skipped_weights = dimensions.decoder_parameter_count // dimensions.num_layers - qkv_weights
    matmul_flops = 2 * (
        stats.token_count * dimensions.decoder_parameter_count
        - stats.kv_only_token_count * skipped_weights
        + stats.lm_head_token_count * dimensions.lm_head_parameter_count
    )
    weight_bytes = (
        stats.step_count
        * (dimensions.decoder_parameter_count + dimensions.lm_head_parameter_count)
        * device.dtype_bytes
    )
    attention_flops = 4 * stats.attention_pair_count * dimensions.query_size * dimensions.num_layers
    kv_bytes = (stats.slot_read_count + stats.token_count) * dimensions.kv_elements_per_token * device.dtype_bytes
    matmul_seconds = peak_throughput.get_roofline_seconds(matmul_flops, weight_bytes)
    return matmul_seconds + peak_throughput.get_roofline_seconds(attention_flops, kv_bytes)


def estimate_scoring_seconds(
    checkpoint: Checkpoint, device: Device, peak_throughput: PeakThroughput, stats: EngineStats
) -> float:
    """Estimate the time of a teacher-forced pass that does the work in `stats`.

    For a model that transformers scores, only the matrix multiplications are counted.
    """
    if checkpoint.is_native:
        return compute_roofline_seconds(checkpoint.dimensions, device, peak_throughput, stats) / ROOFLINE_EFFICIENCY
    return 2 * checkpoint.count_parameters() * stats.token_count / peak_throughput.flops / ROOFLINE_EFFICIENCY


def estimate_runtime(
    dimensions: ModelDimensions, device: Device, peak_throughput: PeakThroughput, job: GenerationJob
) -> RuntimeEstimate:
    """Estimate the worst-case run time of `job`: samples share only what they must, and no sequence is pruned.

    Loading the model and the time on the host are left out.
    """
    plan = plan_generation(dimensions, device, job)
    estimator = _RuntimeEstimator(dimensions, device, peak_throughput, job)
    for requests in split_range(job.prefix_count, plan.micro_batches[-1].max_requests):
        batch_size = requests.stop - requests.start
        estimator.add_prefill(batch_size)
        for samples in split_range(job.strategy.max_sequences, plan.max_concurrent_samples):
            estimator.add_decode_steps(batch_size, samples.stop - samples.start)
    return RuntimeEstimate(plan, estimator.token_count, dict(estimator.seconds_by_category))


class _RuntimeEstimator:
    """Adds up the roofline time of a job's kernels, by category."""

    def __init__(
        self, dimensions: ModelDimensions, device: Device, peak_throughput: PeakThroughput, job: GenerationJob
    ) -> None:
        self.seconds_by_category: dict[str, float] = defaultdict(float)
        self.token_count = 0
        self._shape = dimensions
        self._device = device
        self._rates = peak_throughput
        self._job = job
        self._prompt_length = len(job.soft_prompt_ids) + job.max_prefix_length

    def add_prefill(self, batch_size: int) -> None:
        """Add the prefill of `batch_size` requests."""
        token_count = len(self._job.soft_prompt_ids) + batch_size * self._job.max_prefix_length
        self._add_forward("prefill", token_count, token_count * (1 + self._prompt_length / ATTENTION_TILE_SIZE / 2))

    def add_decode_steps(self, batch_size: int, max_sequences: int) -> None:
        """Add all decode steps of `batch_size` requests, each of which branches into up to `max_sequences`."""
        strategy = self._job.strategy
        branching_factor = strategy.top_token_count or self._shape.vocab_size
        sequence_count = 1  # Per request, as is `token_count`.
        for step in range(self._job.suffix_length):
            self._add_lm_head(batch_size * sequence_count)
            child_count = min(sequence_count * branching_factor, max_sequences)
            if strategy.look_ahead_count:
                token_count = sequence_count * strategy.look_ahead_count
            else:
                token_count = child_count if step < self._job.suffix_length - 1 else 0

            slots_read = 0.0
            if token_count:
                # Each tile reads its prompts once.
                tile_count = batch_size + batch_size * (token_count - 1) / ATTENTION_TILE_SIZE
                suffix_slots = token_count / max(strategy.look_ahead_count, 1) * step + token_count
                slots_read = tile_count * self._prompt_length + batch_size * suffix_slots
            self._add_forward("layers", batch_size * token_count, slots_read)
            if strategy.look_ahead_count:
                self._add_kernel(
                    "similarity", 0, (slots_read + 8 * batch_size * token_count) * self._shape.hidden_size * 4
                )
            sequence_count = child_count

    def _add_lm_head(self, token_count: int) -> None:
        """Add computing the logits of `token_count` tokens, and reading them back."""
        shape = self._shape
        logits_bytes = token_count * shape.padded_vocab_size * self._device.dtype_bytes
        chunk_count = len(split_range(logits_bytes, get_logits_budget(self._device.device_type, shape)))
        weight_bytes = chunk_count * shape.lm_head_parameter_count * self._device.dtype_bytes
        self._add_kernel("head", 2 * token_count * shape.lm_head_parameter_count, weight_bytes + logits_bytes)
        self._add_kernel("head", 0, logits_bytes)

    def _add_forward(self, category: str, token_count: int, slots_read: float) -> None:
        """Add a forward pass of `token_count` tokens that reads `slots_read` slots. Its matmuls go to `category`."""
        shape = self._shape
        item_bytes = self._device.dtype_bytes
        self.token_count += token_count
        chunk_count = len(split_range(token_count, get_batch_limits(self._device.device_type).chunk_size))
        self._add_kernel(
            category,
            2 * token_count * shape.decoder_parameter_count,
            chunk_count * shape.decoder_parameter_count * item_bytes,
        )

        # A GPU multiplies each slot with every query of its tile. A CPU does so only for the queries that attend to it.
        if self._device.device_type == "cpu":
            pair_count = token_count * (self._prompt_length + self._job.suffix_length / 2)
        else:
            pair_count = slots_read * ATTENTION_TILE_SIZE
        attention_items = 2 * slots_read * shape.kv_size + token_count * (4 * shape.kv_size + 2 * shape.query_size)
        attention_flops = 4 * pair_count * shape.query_size * shape.num_layers
        self._add_kernel("attention", attention_flops, attention_items * item_bytes * shape.num_layers)

        # Each layer has two norms and two residual additions.
        elementwise_bytes = 2 * shape.hidden_size * (4 + item_bytes) + 2 * shape.hidden_size * (8 + item_bytes)
        self._add_kernel("norms and sums", 0, token_count * elementwise_bytes * shape.num_layers)

    def _add_kernel(self, category: str, flop_count: float, byte_count: float) -> None:
        """Add the time of a kernel with `flop_count` operations and `byte_count` bytes of traffic to `category`."""
        self.seconds_by_category[category] += (
            self._rates.get_roofline_seconds(flop_count, byte_count) / ROOFLINE_EFFICIENCY
        )
