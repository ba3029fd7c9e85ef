"""The memory plan, which derives a batch size from a model's dimensions and a memory limit, for the worst case."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple, Self

from lmextract.base import ceil_div, require, split_range

from ..constants import NO_SLOT, SCRATCH_BYTES, get_padded_batch_size
from ..device import CPU_COMPILER_BYTES, Device
from ..job import GenerationJob
from ..models.config import ModelDimensions
from ..outputs import PROJECTION_SIZE


@dataclass(frozen=True)
class BatchLimits:
    """The sizes beyond which a device type gets no faster."""

    max_requests: int  # The most requests in a batch.
    max_step_tokens: int
    min_step_tokens: int  # A step of fewer tokens is bound by reading the weights.
    micro_batch_count: int  # The micro-batches that take turns on the device.
    chunk_size: int  # The most tokens in one forward pass.
    logits_bytes: int  # The most bytes of logits that exist at once.


# glibc reuses freed blocks of up to 32 MB, and maps larger ones afresh each time.
CPU_LIMITS = BatchLimits(
    max_requests=128,
    max_step_tokens=256,
    min_step_tokens=18,
    micro_batch_count=1,
    chunk_size=512,
    logits_bytes=30 * 10**6,
)
GPU_LIMITS = BatchLimits(
    max_requests=1024,
    max_step_tokens=8192,
    min_step_tokens=256,
    micro_batch_count=2,
    chunk_size=4096,
    logits_bytes=128 * 10**6,
)


def get_batch_limits(device_type: str) -> BatchLimits:
    """Return the batch limits of `device_type`. Every type but "cpu" counts as a GPU."""
    return CPU_LIMITS if device_type == "cpu" else GPU_LIMITS


def get_logits_budget(device_type: str, dimensions: ModelDimensions) -> int:
    """Return the most bytes of logits that may exist at once on `device_type`.

    On a GPU, each chunk of the LM head costs many small kernel launches, so a large vocabulary gets a larger budget.
    """
    scale = 1 if device_type == "cpu" else max(1, dimensions.vocab_size // 40_000)
    return get_batch_limits(device_type).logits_bytes * scale


@dataclass(frozen=True)
class BufferSizes:
    """The sizes of the buffers that a `ModelRunner` allocates."""

    slot_count: int  # In the KV cache.
    chunk_size: int  # The most tokens in one forward pass.
    max_sequence_length: int
    stores_hidden_states: bool
    memory: int  # The limit, in bytes, that the sizes were planned for.
    runner_bytes: int = field(default=0, kw_only=True)  # The KV cache, and the working memory of any CUDA graphs.
    spare_bytes: int = field(default=0, kw_only=True)  # The part of `memory` that the job leaves unused.

    def can_fit_sizes(self, other: "BufferSizes") -> bool:
        """Return whether buffers of these sizes can run a job that was planned with `other`."""
        return (
            self.slot_count >= other.slot_count
            and self.chunk_size >= other.chunk_size
            and self.max_sequence_length >= other.max_sequence_length
            and self.stores_hidden_states == other.stores_hidden_states
        )

    def copy_sizes(self) -> "BufferSizes":
        """Return a plain `BufferSizes`, which unlike a memory plan keeps no job and no proposer alive."""
        return BufferSizes(**{size.name: getattr(self, size.name) for size in fields(BufferSizes)})

    def with_usage(self, bytes_by_category: dict[str, int]) -> Self:
        """Return a copy with `runner_bytes` and `spare_bytes` set from the result of `estimate_memory`."""
        runner_bytes = sum(bytes_by_category[category] for category in ("kv", "hidden states", "activations"))
        return replace(self, runner_bytes=runner_bytes, spare_bytes=self.memory - sum(bytes_by_category.values()))

    def estimate_memory(
        self, dimensions: ModelDimensions, device: Device, sequence_count: int, extra_bytes: dict[str, int]
    ) -> dict[str, int]:
        """Return the peak bytes by category, largest first, with `sequence_count` live sequences and `extra_bytes`.

        The categories are keys of the `--dry-run` JSON output.
        """
        item_bytes = device.dtype_bytes
        chunk_size = self.chunk_size if device.device_type == "cpu" else get_padded_batch_size(self.chunk_size)
        mlp_and_attention_size = dimensions.num_mlp_matrices * dimensions.intermediate_size + 4 * dimensions.query_size
        activation_bytes_per_token = 8 * dimensions.hidden_size * 4 + mlp_and_attention_size * item_bytes
        cached_state_count = self.slot_count if self.stores_hidden_states else 0
        usage = Counter(extra_bytes) + Counter(
            {
                "runtime": device.reserved_bytes,
                "weights": dimensions.compute_weight_bytes(item_bytes),
                "kv": self.slot_count * dimensions.kv_elements_per_token * item_bytes,
                "hidden states": (cached_state_count + 3 * sequence_count + chunk_size) * dimensions.hidden_size * 4,
                "activations": chunk_size * activation_bytes_per_token + 2 * SCRATCH_BYTES,
                "logits": get_logits_budget(device.device_type, dimensions),
                "tables": max(sequence_count, chunk_size) * self.max_sequence_length * 32,
            }
        )
        if device.device_type == "cpu":
            # Loading also holds one matrix as stored, as merged and as unpacked, but none of the job's buffers yet.
            matrix_bytes = max(
                dimensions.lm_head_parameter_count, dimensions.decoder_parameter_count // dimensions.num_layers
            ) * (8 + 2 * item_bytes)
            loading_peak = device.reserved_bytes - CPU_COMPILER_BYTES + usage["weights"] + matrix_bytes
            usage["loading"] = max(0, loading_peak - usage.total())
        return dict(usage.most_common())


class MicroBatch(NamedTuple):
    """The share of a job's requests and KV cache slots that one decode loop owns."""

    max_requests: int
    slots: range


@dataclass(frozen=True)
class MemoryPlan(BufferSizes):
    """The batch sizes and the peak memory of a generation job."""

    job: GenerationJob
    batch_size: int  # The most requests that run at once.
    initial_batch_size: int  # The requests that are expected to take `BATCH_SECONDS`.
    max_concurrent_samples: int  # Per request and step. It is below `max_sequences` only if memory is short.
    min_step_tokens: int
    micro_batches: tuple[MicroBatch, ...]
    bytes_by_category: dict[str, int]  # The peak bytes by category.

    @property
    def peak_bytes(self) -> int:
        """The most memory that the job can use."""
        return sum(self.bytes_by_category.values())


def plan_generation(dimensions: ModelDimensions, device: Device, job: GenerationJob) -> MemoryPlan:
    """Plan the largest useful batch of `job` that fits `device`.

    If not even one request fits, plan to run a few of its samples at a time. Raise `InputError` if that fails too.
    """
    strategy = job.strategy
    limits = get_batch_limits(device.device_type)
    smallest_plan = create_plan(dimensions, device, job, 1, 1 if strategy.is_stochastic else strategy.max_sequences)
    check_memory(smallest_plan.peak_bytes, device)

    def find_largest_size(max_size: int, plan_for_size: Callable[[int], MemoryPlan]) -> int:
        """Return the largest size up to `max_size` whose plan fits the device, or 0."""
        return bisect_left(range(1, max_size + 1), True, key=lambda size: plan_for_size(size).spare_bytes < 0)

    useful_size = min(
        ceil_div(limits.max_step_tokens, strategy.typical_step_tokens), limits.max_requests, job.prefix_count
    )
    batch_size = find_largest_size(
        useful_size, lambda size: create_plan(dimensions, device, job, size, strategy.max_sequences)
    )
    if batch_size:
        return create_plan(dimensions, device, job, batch_size, strategy.max_sequences)
    sample_count = find_largest_size(strategy.max_sequences, lambda size: create_plan(dimensions, device, job, 1, size))
    return create_plan(dimensions, device, job, 1, sample_count)


def check_memory(required_bytes: int, device: Device) -> None:
    """Raise `InputError`, with a `memory` value that would suffice, if `device` has fewer than `required_bytes`."""
    required_gigabytes = ceil_div(required_bytes, 10**8) / 10 + 0.1
    require(
        required_bytes <= device.memory,
        f"this model and job need `memory={required_gigabytes:.1f}GB`,"
        f" and have {device.memory / 1e9:.2f}GB on {device.name}",
    )


def create_plan(
    dimensions: ModelDimensions, device: Device, job: GenerationJob, batch_size: int, max_concurrent_samples: int
) -> MemoryPlan:
    """Return the plan for `batch_size` requests with `max_concurrent_samples` each, whether or not it fits."""
    strategy = job.strategy
    limits = get_batch_limits(device.device_type)
    sequence_count = batch_size * max_concurrent_samples
    step_tokens = sequence_count * max(strategy.look_ahead_count, 1)
    prefill_tokens = len(job.soft_prompt_ids) + batch_size * job.max_prefix_length

    # The look-ahead tokens of one sequence are scheduled together, and each may become a sequence of its own.
    path_count = min(strategy.max_sequences, max(max_concurrent_samples, strategy.look_ahead_count))
    suffix_slots = path_count * (job.suffix_length - 1) + max_concurrent_samples * strategy.look_ahead_count
    micro_batches = _split_into_micro_batches(device, job, batch_size, job.max_prefix_length + suffix_slots)
    sizes = BufferSizes(
        slot_count=micro_batches[-1].slots.stop,
        chunk_size=min(limits.chunk_size, max(step_tokens, prefill_tokens)),
        max_sequence_length=job.max_sequence_length,
        stores_hidden_states=strategy.look_ahead_count > 0,
        memory=device.memory,
    )

    extra_bytes = {
        "sketches": (sizes.slot_count + sequence_count * job.suffix_length) * PROJECTION_SIZE * 2,
        "logits": sequence_count * strategy.top_token_count * 170,
    }
    if device.device_type == "cpu":  # The outputs are on the host.
        bytes_per_position = strategy.max_sequences * 512 + strategy.top_token_count * 32
        extra_bytes["candidates"] = batch_size * job.suffix_length * bytes_per_position
    usage = sizes.estimate_memory(dimensions, device, step_tokens, extra_bytes)

    decode_tokens = strategy.typical_step_tokens * job.suffix_length
    layer_flops = 2 * (job.max_prefix_length + decode_tokens) * dimensions.decoder_parameter_count
    flops_per_request = layer_flops + 2 * decode_tokens * dimensions.lm_head_parameter_count
    return MemoryPlan(
        **vars(sizes.with_usage(usage)),
        job=job,
        batch_size=batch_size,
        initial_batch_size=max(job.min_batch_size, int(device.batch_flops / flops_per_request)),
        max_concurrent_samples=max_concurrent_samples,
        min_step_tokens=limits.min_step_tokens,
        micro_batches=micro_batches,
        bytes_by_category=usage,
    )


def _split_into_micro_batches(
    device: Device, job: GenerationJob, batch_size: int, slots_per_request: int
) -> tuple[MicroBatch, ...]:
    """Divide `batch_size` requests among the micro-batches of `device`, each with a contiguous range of slots."""
    micro_batches = []
    start = NO_SLOT + 1
    for requests in split_range(
        batch_size, ceil_div(batch_size, get_batch_limits(device.device_type).micro_batch_count)
    ):
        request_count = requests.stop - requests.start
        end = start + len(job.soft_prompt_ids) + request_count * slots_per_request
        micro_batches.append(MicroBatch(request_count, range(start, end)))
        start = end
    return tuple(micro_batches)
