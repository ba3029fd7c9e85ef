"""Plans the memory of a teacher-forced pass, and splits its requests into batches."""

from collections.abc import Iterator
from dataclasses import replace

from lmextract.base import ceil_div, count_common_prefix

from ..device import Device
from ..job import ScoringRequest
from ..models.checkpoint import Checkpoint
from ..models.config import ModelDimensions
from ..planning.memory import GPU_LIMITS, BufferSizes, check_memory, get_batch_limits
from ..unique_prefixes import get_sort_key

# More chunks in a batch would make its last, partial chunk matter less, but would need a larger KV cache.
CHUNKS_PER_BATCH = 8
MAX_STREAMED_CHUNKS_PER_BATCH = 64


def plan_scoring(checkpoint: Checkpoint, device: Device, requests: list[ScoringRequest]) -> BufferSizes | None:
    """Return the buffer sizes for scoring `requests` with a loaded model.

    Return None if the engine does not support the architecture of `checkpoint`, or if the model does not fit the GPU.
    Raise `InputError` if it does not fit any other kind of `device`.
    """
    if not checkpoint.is_native:
        return None
    shape = checkpoint.dimensions
    limits = get_batch_limits(device.device_type)
    max_length = max(len(request.inputs) for request in requests)
    token_count = _get_batch_token_count(shape, device, 1, CHUNKS_PER_BATCH)
    for request_count in range(min(len(requests), limits.max_requests, ceil_div(token_count, max_length)), 0, -1):
        sizes = _create_buffer_sizes(device, request_count * max_length, max_length)
        sizes = sizes.with_usage(sizes.estimate_memory(shape, device, request_count, {}))
        if sizes.spare_bytes >= 0:
            return sizes
    if device.device_type != "cuda":
        check_memory(device.memory - sizes.spare_bytes, device)
    return None


def plan_layer_streaming(dimensions: ModelDimensions, device: Device, requests: list[ScoringRequest]) -> BufferSizes:
    """Return the largest useful buffer sizes for scoring `requests` with one layer on `device` at a time.

    If not even the longest request fits, `spare_bytes` is negative.
    """
    layer_shape = replace(dimensions, num_layers=1)
    lengths = [len(request.inputs) for request in requests]
    max_length = max(lengths)
    # Each batch reads all the weights, so it is larger than that of a loaded model.
    token_count = min(
        sum(lengths), _get_batch_token_count(dimensions, device, CHUNKS_PER_BATCH, MAX_STREAMED_CHUNKS_PER_BATCH)
    )
    while True:
        token_count = max(token_count, max_length)
        sizes = _create_buffer_sizes(device, token_count, max_length)
        extra_bytes = {
            "hidden states": 4
            * token_count
            * dimensions.hidden_size
            * 4,  # The residual stream, and temporaries of the final norm.
            "weights": 2 * layer_shape.decoder_parameter_count * 4,  # A layer as it is stored and as it is merged.
        }
        sizes = sizes.with_usage(sizes.estimate_memory(layer_shape, device, 0, extra_bytes))
        if sizes.spare_bytes >= 0 or token_count == max_length:
            return sizes
        token_count //= 2


def split_into_batches(requests: list[ScoringRequest], slot_count: int) -> Iterator[list[ScoringRequest]]:
    """Sort `requests` by their tokens, and yield batches whose tries fit a KV cache of `slot_count` slots."""
    batch: list[ScoringRequest] = []
    used_slots = 1  # Slot 0 is padding.
    for request in sorted(requests, key=lambda request: get_sort_key(request.inputs)):
        shared_length = count_common_prefix(batch[-1].inputs, request.inputs) if batch else 0
        is_full = used_slots + len(request.inputs) - shared_length > slot_count or len(batch) == GPU_LIMITS.max_requests
        if batch and is_full:
            yield batch
            batch = []
            used_slots = 1
            shared_length = 0
        batch.append(request)
        used_slots += len(request.inputs) - shared_length
    yield batch


def _get_batch_token_count(dimensions: ModelDimensions, device: Device, min_chunks: int, max_chunks: int) -> int:
    """Return the tokens that `device` scores in `BATCH_SECONDS`, clamped to between `min_chunks` and `max_chunks`."""
    chunk_size = get_batch_limits(device.device_type).chunk_size
    token_count = int(
        device.batch_flops / (2 * (dimensions.decoder_parameter_count + dimensions.lm_head_parameter_count))
    )
    return max(min_chunks * chunk_size, min(max_chunks * chunk_size, token_count))


def _create_buffer_sizes(device: Device, token_count: int, max_length: int) -> BufferSizes:
    """Return the buffer sizes for a trie of `token_count` nodes whose longest path has `max_length`."""
    return BufferSizes(
        slot_count=1 + token_count,
        chunk_size=min(get_batch_limits(device.device_type).chunk_size, token_count),
        max_sequence_length=max_length + 1,
        stores_hidden_states=False,
        memory=device.memory,
    )
