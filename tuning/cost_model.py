"""Upper bounds on the memory and the FLOPs of tuning, from the model's config alone."""

from typing import NamedTuple

from lmextract.base import require
from lmextract.data import Examples
from lmextract.engine import Device, ModelDimensions

from .config import TuningConfig
from .trainer_state import Schedule

MAX_MICRO_BATCH_TOKENS = 1600  # Larger micro-batches are no faster on a CPU.
OVERHEAD_BYTES = 400 * 10**6  # For peft, the logits, and a checkpoint while it is serialized.
FLOAT32_BYTES = 4
ADAPTER_COPIES = 4  # The weights, their gradients, their momentum buffers, and the best weights so far.


class TuningMemoryPlan(NamedTuple):
    """The largest micro-batch that fits in memory, and the peak memory with it."""

    micro_batch_size: int  # Examples per forward pass. A step accumulates the gradients of its micro-batches.
    peak_bytes: int


def plan_tuning_memory(
    dimensions: ModelDimensions, device: Device, examples: Examples, tuning: TuningConfig
) -> TuningMemoryPlan:
    """Choose the micro-batch size for `tuning` on `examples`, or raise an InputError if `device` cannot fit one."""
    fixed_bytes = device.reserved_bytes + OVERHEAD_BYTES + dimensions.compute_weight_bytes(device.dtype_bytes)
    fixed_bytes += tuning.count_parameters(dimensions) * FLOAT32_BYTES * ADAPTER_COPIES
    if device.device_type == "cpu" and device.dtype_bytes < FLOAT32_BYTES:
        fixed_bytes += dimensions.decoder_parameter_count * FLOAT32_BYTES  # The float32 checkpoint stays memory-mapped.

    sequence_length = _get_max_sequence_length(examples, tuning)
    mlp_activations = 2 * (dimensions.num_mlp_matrices - 1) * dimensions.intermediate_size
    attention_scores = 2 * dimensions.num_heads * sequence_length
    activations_per_token = dimensions.num_layers * (8 * dimensions.hidden_size + mlp_activations + attention_scores)
    example_bytes = sequence_length * activations_per_token * FLOAT32_BYTES

    min_bytes = fixed_bytes + example_bytes
    require(
        min_bytes <= device.memory,
        f"tuning this model needs `memory={min_bytes / 1e9 + 0.1:.1f}GB`, but has {device.memory / 1e9:.2f}GB",
    )
    max_examples = (device.memory - fixed_bytes) // example_bytes
    micro_batch_size = max(1, min(tuning.batch, MAX_MICRO_BATCH_TOKENS // sequence_length, max_examples))
    return TuningMemoryPlan(micro_batch_size, fixed_bytes + micro_batch_size * example_bytes)


def estimate_tuning_flops(dimensions: ModelDimensions, examples: Examples, tuning: TuningConfig) -> float:
    """Return the FLOPs of `tuning` on `examples` if every layer and token needs a gradient and it never stops early."""
    training_examples = examples[~examples.get_holdout_mask()].drop_duplicates()
    total_examples = Schedule(tuning, len(training_examples), seed=0).total_examples
    layer_products = _get_max_sequence_length(examples, tuning) * dimensions.decoder_parameter_count
    head_products = examples.resolve_suffix_length() * dimensions.lm_head_parameter_count
    return 4.0 * total_examples * (layer_products + head_products)


def _get_max_sequence_length(examples: Examples, tuning: TuningConfig) -> int:
    """Return the total length of the virtual tokens of `tuning` and the longest prefix and suffix in `examples`."""
    return tuning.virtual_token_count + int(examples.prefixes.lengths.max()) + examples.resolve_suffix_length()
