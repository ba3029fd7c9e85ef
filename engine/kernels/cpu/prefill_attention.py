"""Attention for prefill and scoring, where consecutive rows of one sequence are multiplied as a matrix."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numba import prange

from ..reference import DeviceTokenBatch
from .attention import apply_softmax
from .linear import multiply_panel
from .simd import LANES, jit_inline, jit_specialized_kernel, load, store, zeros

# Below either of these means, the row-by-row kernel is faster.
MIN_MEAN_POSITION = 16
MIN_MEAN_SEGMENT_LENGTH = 24
BLOCK_ROWS = 24  # Rows that are processed together. Their scores stay in the cache.


def find_segments(batch: DeviceTokenBatch) -> list[slice]:
    """Split the rows of `batch` into segments in which each row is the child of the previous one.

    Return no segments if they are too short for the prefill kernel to be faster than the row-by-row kernel.
    """
    positions = batch.position.numpy()
    slot_table = batch.slot_table.numpy()
    row_count = len(slot_table)
    parent_slots = slot_table[np.arange(1, row_count), positions[1:] - 1]
    starts_segment = (parent_slots != batch.slot.numpy()[:-1]) | (positions[1:] == 0)
    boundaries = [0, *np.flatnonzero(starts_segment) + 1, row_count]
    if row_count < MIN_MEAN_SEGMENT_LENGTH * (len(boundaries) - 1) or positions.mean() < MIN_MEAN_POSITION:
        return []
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


@cache
def create_prefill_kernel(panel_width: int, uses_pairs: bool) -> Callable[..., None]:
    """Create the attention kernel for one segment, which packs keys and values in panels of `panel_width`.

    With `uses_pairs`, queries and keys are multiplied as pairs of bfloat16 values, which loses no precision.
    """
    qk_dtype = np.int32 if uses_pairs else np.float32

    @jit_specialized_kernel(panel_width, uses_pairs)
    def compute_segment_attention(
        q: np.ndarray,  # [rows, heads, head size or pair count]; q, k and v are contiguous only in their last dimension
        k: np.ndarray,  # [rows, KV heads, head size or pair count]
        v: np.ndarray,  # [rows, KV heads, head size]
        key_cache: np.ndarray,  # [slots, KV heads, head size or pair count]
        value_cache: np.ndarray,  # [slots, KV heads, head size]
        slots: np.ndarray,  # The slots that the segment attends to. The last ones are those of its rows.
        start: int,
        stop: int,
        scale: float,
        window: int,
        output: np.ndarray,
    ) -> None:
        """Store rows `start` to `stop` of `k` and `v` in the caches, and write their attention to `output`."""
        _, num_heads, qk_size = q.shape
        _, num_kv_heads, head_size = v.shape
        panel_count = (len(slots) + panel_width - 1) // panel_width
        block_count = (stop - start + BLOCK_ROWS - 1) // BLOCK_ROWS
        row_offset = len(slots) - stop  # Row r fills slots[row_offset + r].
        for row in prange(start, stop):
            for head in range(num_kv_heads):
                _copy_vector(k[row, head], key_cache[slots[row_offset + np.intp(row)], head])
                _copy_vector(v[row, head], value_cache[slots[row_offset + np.intp(row)], head])

        # Both are packed like the weight of a linear layer. A slot is an output feature of the keys, and an input
        # feature of the values.
        packed_keys = np.empty((num_kv_heads, panel_count, qk_size, panel_width), qk_dtype)
        padded_length = panel_count * panel_width
        packed_values = np.empty((num_kv_heads, head_size // panel_width, padded_length, panel_width), np.float32)
        for task in prange(panel_count * num_kv_heads):
            panel, head = divmod(np.intp(task), num_kv_heads)
            key = np.empty(qk_size, qk_dtype)
            for t in range(panel * panel_width, (panel + 1) * panel_width):
                slot = slots[min(t, len(slots) - 1)]  # The last slot is repeated as padding, which gets no weight.
                _copy_vector(key_cache[slot, head], key)
                for i in range(qk_size):
                    packed_keys[head, panel, i, t % panel_width] = key[i]
                for i in range(0, head_size, panel_width):
                    value = load(value_cache[slot, head], i, panel_width)
                    store(packed_values[head, i // panel_width], t * panel_width, value)

        for task in prange(num_heads * block_count):
            task_index: Any = np.intp(task)  # The counter of `prange` is unsigned.
            head = task_index // block_count
            kv_head = head // (num_heads // num_kv_heads)
            first_row = start + task_index % block_count * BLOCK_ROWS
            row_count = min(BLOCK_ROWS, stop - first_row)
            first_panel = max(0, row_offset + first_row + 1 - window) // panel_width
            end_panel = (row_offset + first_row + row_count + panel_width - 1) // panel_width
            queries = np.empty((row_count, qk_size), qk_dtype)
            scores = np.empty((row_count, (end_panel - first_panel) * panel_width), np.float32)
            for row in range(row_count):
                _copy_vector(q[first_row + row, head], queries[row])
            for panel in range(first_panel, end_panel):
                column = (panel - first_panel) * panel_width
                multiply_panel(queries, packed_keys[kv_head, panel], zeros(panel_width), scores, column, False)
            for row in range(row_count):
                length = row_offset + first_row + row + 1 - first_panel * panel_width
                vector_end = (length + LANES - 1) // LANES * LANES
                scores[row, : max(0, length - window)] = -np.inf
                scores[row, vector_end:] = 0
                apply_softmax(scores[row, :vector_end], length, scale)
            for i in range(0, head_size, panel_width):
                values = packed_values[kv_head, i // panel_width, first_panel * panel_width :]
                multiply_panel(scores, values, zeros(panel_width), output[first_row:], head * head_size + i, False)

    return compute_segment_attention


@jit_inline
def _copy_vector(source: np.ndarray, target: np.ndarray) -> None:
    """Copy `source`, whose length is a multiple of `LANES`, to `target` and convert it to that dtype."""
    for offset in range(0, len(source), LANES):
        store(target, offset, load(source, offset, LANES))
