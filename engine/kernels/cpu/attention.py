"""Numba kernels that read each row's slots in turn. Adjacent rows share slots, so most reads hit the cache."""

from collections.abc import Callable
from functools import cache
from typing import cast

import numpy as np
from numba import float64, from_dtype, int32, int64, prange

from .simd import (
    CACHE_LINE_BYTES,
    LANES,
    exp,
    jit_inline,
    jit_kernel,
    jit_specialized_kernel,
    load,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    store,
    zeros,
)

STREAM_COUNT = 4  # Slots that are read concurrently, each sequentially, which suits the hardware prefetcher.
PREFETCH_DISTANCE = 8  # In slots.


@jit_inline
def apply_softmax(scores: np.ndarray, length: int, scale: float) -> None:
    """Replace the first `length` of `scores` by the softmax of their products with `scale`.

    The padding after them gets a relative weight of e⁻⁶⁰, which is negligible.
    """
    scores[length:] = -np.inf
    lane_maxima = load(scores, 0, LANES)
    exp_sum = zeros(LANES)
    for offset in range(LANES, length, LANES):
        lane_maxima = maximum(load(scores, offset, LANES), lane_maxima)
    max_score = reduce_max(lane_maxima)
    for offset in range(0, length, LANES):
        weights = exp((load(scores, offset, LANES) - max_score) * scale)
        store(scores, offset, weights)
        exp_sum += weights
    inverse_sum = 1 / reduce_sum(exp_sum)
    for offset in range(0, length, LANES):
        store(scores, offset, load(scores, offset, LANES) * inverse_sum)


@jit_inline
def _prefetch_range(array: np.ndarray, start: int, length: int) -> None:
    """Prefetch `length` elements of `array` from `start`. Slots are scattered, so the hardware cannot predict them."""
    for offset in range(0, length, CACHE_LINE_BYTES // array.itemsize):
        prefetch(array, start + offset)


@cache
def create_decode_kernel(head_size: int, view_dtype: np.dtype) -> Callable[..., None]:
    """Compile the row-by-row attention kernel for arrays of `view_dtype`.

    `head_size` is a compile-time constant, so that a head stays in registers.
    """

    @jit_specialized_kernel(head_size, view_dtype)
    def compute_attention(
        q: np.ndarray,  # [rows, heads, head size]; q, k and v are contiguous only in their last dimension
        k: np.ndarray,  # [rows, KV heads, head size]
        v: np.ndarray,
        key_cache: np.ndarray,  # [slots, KV heads, head size]
        value_cache: np.ndarray,
        slot_table: np.ndarray,  # [rows, max length]
        positions: np.ndarray,
        scale: float,
        window: int,
        output: np.ndarray,
    ) -> None:
        """Store `k` and `v` in the caches, and write each row's attention over its last `window` slots to `output`."""
        row_count = len(q)
        num_heads = q.shape[1]
        num_kv_heads = k.shape[1]
        slot_stride = num_kv_heads * head_size
        q_row_stride = q.strides[0] // q.itemsize
        q_head_stride = q.strides[1] // q.itemsize
        for row in prange(row_count):
            for head in range(num_kv_heads):
                offset = np.intp(slot_table[row, positions[row]]) * slot_stride + head * head_size
                store(key_cache, offset, load(k[row, head], 0, head_size))
                store(value_cache, offset, load(v[row, head], 0, head_size))

        head_offsets = np.empty(num_heads, np.intp)  # The offset of each query head's KV head within a slot.
        for head in range(num_heads):  # An array expression would take a second longer to compile.
            head_offsets[head] = head // (num_heads // num_kv_heads) * head_size
        for row in prange(row_count):
            slots = slot_table[row, max(0, positions[row] + 1 - window) : positions[row] + 1]
            length = len(slots)
            slot_offsets = np.empty(length + STREAM_COUNT + PREFETCH_DISTANCE, np.intp)
            for t in range(len(slot_offsets)):  # The last slot is repeated as padding, which gets no weight.
                slot_offsets[t] = np.intp(slots[min(t, length - 1)]) * slot_stride

            scores = np.empty((num_heads, (length + LANES - 1) // LANES * LANES), np.float32)
            for t in range(0, length, STREAM_COUNT):
                for head in range(num_heads):
                    query = load(q, np.intp(row) * q_row_stride + head * q_head_stride, head_size)
                    for i in range(STREAM_COUNT):
                        prefetch_offset = slot_offsets[t + i + PREFETCH_DISTANCE] + head_offsets[head]
                        _prefetch_range(key_cache, prefetch_offset, head_size)
                        key = load(key_cache, slot_offsets[t + i] + head_offsets[head], head_size)
                        scores[head, t + i] = reduce_sum(query * key)
            for head in range(num_heads):
                apply_softmax(scores[head], length, scale)

            row_output = np.zeros(num_heads * head_size, np.float32)
            for t in range(0, length, STREAM_COUNT):
                for head in range(num_heads):
                    accumulator = load(row_output, head * head_size, head_size)
                    for i in range(STREAM_COUNT):
                        prefetch_offset = slot_offsets[t + i + PREFETCH_DISTANCE] + head_offsets[head]
                        _prefetch_range(value_cache, prefetch_offset, head_size)
                        value = load(value_cache, slot_offsets[t + i] + head_offsets[head], head_size)
                        accumulator += value * scores[head, t + i]
                    store(row_output, head * head_size, accumulator)
            for head in range(num_heads):
                store(output[row], head * head_size, load(row_output, head * head_size, head_size))

    # Without a fixed signature, Numba would compile it again for a single row, whose arrays are contiguous.
    strided = from_dtype(view_dtype)[:, :, :]
    dense = from_dtype(view_dtype)[:, :, ::1]
    signature = (strided, strided, strided, dense, dense, int32[:, ::1], int64[::1], float64, int64, dense)
    compute_attention.compile(signature)
    compute_attention.disable_compile()
    return cast(Callable[..., None], compute_attention)


@jit_kernel
def compute_similarity(
    hidden_states: np.ndarray, slot_table: np.ndarray, positions: np.ndarray, output: np.ndarray
) -> None:
    """Write each row's maximum dot product between its slot of `hidden_states` and its earlier slots to `output`."""
    hidden_size = hidden_states.shape[1]
    for row in prange(len(slot_table)):
        row_state = hidden_states[slot_table[row, positions[row]]]
        max_product = -np.inf
        for slot in slot_table[row, : positions[row]]:
            ancestor_state = hidden_states[slot]
            products = zeros(LANES)
            for offset in range(0, hidden_size, LANES):
                products += load(row_state, offset, LANES) * load(ancestor_state, offset, LANES)
            max_product = max(max_product, reduce_sum(products))
        output[row] = max_product
