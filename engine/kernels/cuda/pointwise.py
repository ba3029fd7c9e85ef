"""Triton kernels that process each row independently: norms, activations, rotary embeddings and the LM head."""

import triton
import triton.language as tl


@triton.jit
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    IS_LAYER_NORM: tl.constexpr,
) -> None:
    """Write the layer norm or RMS norm of `x`, computed in float32, to `output`. One program handles one row."""
    column = tl.arange(0, PADDED_SIZE)
    offset = tl.program_id(0) * SIZE + column
    mask = column < SIZE
    values = tl.load(x + offset, mask, other=0.0).to(tl.float32)
    if IS_LAYER_NORM:
        values = tl.where(mask, values - tl.sum(values) / SIZE, 0.0)
    result = values * tl.rsqrt(tl.sum(values * values) / SIZE + eps) * tl.load(weight + column, mask)
    if IS_LAYER_NORM:
        result += tl.load(bias + column, mask)
    tl.store(output + offset, result.to(output.dtype.element_ty), mask)


@triton.jit
def silu_and_mul_kernel(x: tl.tensor, output: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Write the SiLU of the first `SIZE` elements of each row of `x`, times the other `SIZE`, to `output`.

    One program handles `BLOCK` elements of one row.
    """
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < SIZE
    gate_pointer = x + row * 2 * SIZE + column
    gate = tl.load(gate_pointer, mask, other=0.0).to(tl.float32)
    up = tl.load(gate_pointer + SIZE, mask, other=0.0)
    tl.store(output + row * SIZE + column, (gate * tl.sigmoid(gate) * up).to(output.dtype.element_ty), mask)


@triton.jit
def rotary_embedding_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    row_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    PADDED_NUM_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAIR_COUNT: tl.constexpr,
    PADDED_PAIR_COUNT: tl.constexpr,
) -> None:
    """Rotate elements i and `PAIR_COUNT` + i of each head of `x` in place. One program handles one row."""
    row = tl.program_id(0)
    head = tl.arange(0, PADDED_NUM_HEADS)[:, None]
    pair = tl.arange(0, PADDED_PAIR_COUNT)[None, :]
    pointer = x + row * row_stride + head * HEAD_SIZE + pair
    mask = (head < NUM_HEADS) & (pair < PAIR_COUNT)
    cosines = tl.load(cos + row * 2 * PAIR_COUNT + pair, pair < PAIR_COUNT, other=0.0)
    sines = tl.load(sin + row * 2 * PAIR_COUNT + pair, pair < PAIR_COUNT, other=0.0)
    x1 = tl.load(pointer, mask, other=0.0)
    x2 = tl.load(pointer + PAIR_COUNT, mask, other=0.0)
    tl.store(pointer, (x1 * cosines - x2 * sines).to(x.dtype.element_ty), mask)
    tl.store(pointer + PAIR_COUNT, (x2 * cosines + x1 * sines).to(x.dtype.element_ty), mask)


@triton.jit
def summarize_logits_kernel(
    logits: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    sums: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the top `K` of each row of `logits` to `values` and `tokens`, and its three softmax sums to `sums`.

    One program handles one row in one pass. The sums are relative to the running maximum.
    """
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, BLOCK)
    top_index = tl.arange(0, PADDED_K)
    top_values = tl.where(top_index < K, float("-inf"), float("inf"))  # Unordered. Padding is never the minimum.
    top_tokens = tl.zeros([PADDED_K], tl.int32)
    running_max = tl.full([], -1e30, tl.float32)
    exp_sum = tl.zeros([BLOCK], tl.float32)
    first_moment = tl.zeros([BLOCK], tl.float32)
    second_moment = tl.zeros([BLOCK], tl.float32)

    for start in range(0, VOCAB_SIZE, BLOCK):
        mask = start + lane < VOCAB_SIZE
        block = tl.load(logits + row * VOCAB_SIZE + start + lane, mask, other=float("-inf")).to(tl.float32)
        block_max = tl.max(block)
        new_max = tl.maximum(running_max, block_max)
        shift = running_max - new_max
        shifted = tl.where(mask, block - new_max, -1e30)
        weights = tl.exp(shifted)
        rescale = tl.exp(shift)
        second_moment = (
            second_moment + (2 * first_moment + exp_sum * shift) * shift
        ) * rescale + weights * shifted * shifted
        first_moment = (first_moment + exp_sum * shift) * rescale + weights * shifted
        exp_sum = exp_sum * rescale + weights
        running_max = new_max

        while block_max > tl.min(top_values):  # This is rare after the first few blocks.
            max_lane = tl.min(tl.where(block == block_max, lane, BLOCK))
            evicted_index = tl.argmin(top_values, 0)
            top_values = tl.where(top_index == evicted_index, block_max, top_values)
            top_tokens = tl.where(top_index == evicted_index, start + max_lane, top_tokens)
            block = tl.where(lane == max_lane, float("-inf"), block)
            block_max = tl.max(block)

    # Sort the top K by counting, for each value, the values that precede it.
    wins_tie = (top_values[None, :] == top_values[:, None]) & (top_index[None, :] < top_index[:, None])
    precedes = ((top_values[None, :] > top_values[:, None]) | wins_tie) & (top_index[None, :] < K)
    rank = tl.sum(precedes.to(tl.int32), 1)
    tl.store(values + row * K + rank, top_values, top_index < K)
    tl.store(tokens + row * K + rank, top_tokens.to(tl.int64), top_index < K)
    tl.store(sums + row * 3, tl.sum(exp_sum))
    tl.store(sums + row * 3 + 1, tl.sum(first_moment))
    tl.store(sums + row * 3 + 2, tl.sum(second_moment))


@triton.jit(do_not_specialize=["k"])
def token_logits_kernel(
    hidden_states: tl.tensor,
    tokens: tl.tensor,
    weight: tl.tensor,
    weight_mean: tl.tensor,
    output: tl.tensor,
    k: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    """Write (`weight`[token] − `weight_mean`) · `hidden_states`[row] to `output`.

    One program handles one of `tokens` [rows, `k`].
    """
    index = tl.program_id(0)
    column = tl.arange(0, PADDED_SIZE)
    mask = column < SIZE
    weight_row = tl.load(weight + tl.load(tokens + index) * SIZE + column, mask, other=0.0)
    hidden_state = tl.load(hidden_states + index // k * SIZE + column, mask, other=0.0)
    tl.store(output + index, tl.sum((weight_row - tl.load(weight_mean + column, mask, other=0.0)) * hidden_state))
