"""Triton kernels that write the KV cache, and that read the slots which `tiles` lists for each tile of rows."""

import triton
import triton.language as tl

from .tiles import load_entries


@triton.jit
def store_kv_kernel(
    k: tl.tensor,
    v: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    k_row_stride: tl.tensor,
    v_row_stride: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    """Copy the `SIZE` elements of each row of `k` and `v` to its slot in the caches. One program handles one row.

    A padding row has slot 0, which is left unchanged.
    """
    row = tl.program_id(0)
    column = tl.arange(0, PADDED_SIZE)
    mask = column < SIZE
    slot = tl.load(slots + row).to(tl.int64)
    key = tl.load(k + row * k_row_stride + column, mask)
    value = tl.load(v + row * v_row_stride + column, mask)
    if slot != 0:
        tl.store(key_cache + slot * SIZE + column, key, mask)
        tl.store(value_cache + slot * SIZE + column, value, mask)


@triton.jit(do_not_specialize=["row_count", "capacity", "window"])
def tree_attention_kernel(
    q: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    output: tl.tensor,
    entries: tl.tensor,
    entry_counts: tl.tensor,
    positions: tl.tensor,
    row_count: tl.tensor,
    capacity: tl.tensor,
    q_row_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the attention of each row of `q` over its last `window` slots in the caches to `output`.

    One program handles one tile of rows and `HEADS_PER_PROGRAM` query heads of one KV head. It reads `BLOCK` of the
    tile's `entries` at a time, and computes an online softmax with float32 accumulators.
    """
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    tile = tl.program_id(1)
    query_index = tl.arange(0, HEADS_PER_PROGRAM * TILE)
    tile_row = query_index % TILE
    row = tile * TILE + tile_row
    head_in_group = (tl.program_id(0) // NUM_KV_HEADS * HEADS_PER_PROGRAM + query_index // TILE)[:, None]
    head = kv_head * (NUM_HEADS // NUM_KV_HEADS) + head_in_group
    dim = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    query_mask = (row[:, None] < row_count) & (head_in_group < NUM_HEADS // NUM_KV_HEADS) & (dim < HEAD_SIZE)
    query = tl.load(q + row[:, None] * q_row_stride + head * HEAD_SIZE + dim, query_mask, other=0.0)
    row_position = tl.load(positions + row, row < row_count, other=0)
    entries += tile.to(tl.int64) * 4 * capacity

    running_max = tl.full([HEADS_PER_PROGRAM * TILE], -1e30, tl.float32)  # Finite, since a block may be all masked.
    exp_sum = tl.zeros([HEADS_PER_PROGRAM * TILE], tl.float32)
    accumulator = tl.zeros([HEADS_PER_PROGRAM * TILE, PADDED_HEAD_SIZE], tl.float32)
    entry_count = tl.load(entry_counts + tile)
    for start in range(0, entry_count, BLOCK):
        slot, distance = load_entries(entries, capacity, start, entry_count, tile_row, row_position, BLOCK)
        offset = (slot[:, None] * NUM_KV_HEADS + kv_head) * HEAD_SIZE + dim
        k = tl.load(key_cache + offset, dim < HEAD_SIZE, other=0.0)
        v = tl.load(value_cache + offset, dim < HEAD_SIZE, other=0.0)
        scores = tl.dot(query, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))

        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        rescale = tl.exp(running_max - new_max)
        accumulator = tl.dot(weights.to(v.dtype), v, accumulator * rescale[:, None], input_precision="ieee")
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        running_max = new_max

    accumulator /= tl.where(exp_sum == 0, 1.0, exp_sum)[:, None]  # A padding row attends to no slot.
    output_offset = (row[:, None] * NUM_HEADS + head) * HEAD_SIZE + dim
    tl.store(output + output_offset, accumulator.to(output.dtype.element_ty), query_mask)


@triton.jit(do_not_specialize=["row_count", "capacity"])
def max_similarity_kernel(
    hidden_states: tl.tensor,
    output: tl.tensor,
    entries: tl.tensor,
    entry_counts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    row_count: tl.tensor,
    capacity: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute each row's maximum dot product between its slot of `hidden_states` and those of its ancestors.

    A tile's blocks of `entries` are split among several programs. Each writes its partial maxima to its row of
    `output` [splits, rows].
    """
    split = tl.program_id(0)
    tile = tl.program_id(1)
    tile_row = tl.arange(0, TILE)
    row = tile * TILE + tile_row
    row_slot = tl.load(slots + row, row < row_count, other=0).to(tl.int64)
    row_position = tl.load(positions + row, row < row_count, other=0)
    entries += tile.to(tl.int64) * 4 * capacity

    max_product = tl.full([TILE], float("-inf"), tl.float32)
    entry_count = tl.load(entry_counts + tile)
    for start in range(split * BLOCK, entry_count, tl.num_programs(0) * BLOCK):
        slot, distance = load_entries(entries, capacity, start, entry_count, tile_row, row_position, BLOCK)
        products = tl.zeros([TILE, BLOCK], tl.float32)
        for first_dim in range(0, HIDDEN_SIZE, BLOCK):
            dim = first_dim + tl.arange(0, BLOCK)[None, :]
            row_states = tl.load(hidden_states + row_slot[:, None] * HIDDEN_SIZE + dim, dim < HIDDEN_SIZE, other=0.0)
            slot_states = tl.load(hidden_states + slot[:, None] * HIDDEN_SIZE + dim, dim < HIDDEN_SIZE, other=0.0)
            # Three TF32 products are as accurate as one in float32.
            products = tl.dot(row_states, tl.trans(slot_states), products, input_precision="tf32x3")
        max_product = tl.maximum(max_product, tl.max(tl.where(distance > 0, products, float("-inf")), 1))
    tl.store(output + split * row_count + row, max_product, row < row_count)
