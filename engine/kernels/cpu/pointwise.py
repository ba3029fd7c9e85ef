"""Numba kernels that process each row independently: activations, norms, rotary embeddings and the LM head."""

import math

import numpy as np
from numba import prange

from .simd import LANES, exp, jit_kernel, load, reduce_max, reduce_sum, store, zeros

ROTARY_LANES = 8  # Pairs that are rotated at once. A head of the smallest Pythia models has no more.
GELU_SCALE = -2 * math.sqrt(2 / math.pi)


@jit_kernel
def apply_gelu(x: np.ndarray) -> None:
    """Apply the tanh approximation of GELU to `x` [rows, size] in place. ½(1 + tanh u) is written as 1/(1 + e^−2u)."""
    for row in prange(len(x)):
        x_row = x[row]
        for offset in range(0, len(x_row), LANES):
            v = load(x_row, offset, LANES)
            store(x_row, offset, v / (1.0 + exp(v * (GELU_SCALE + (0.044715 * GELU_SCALE) * v * v))))


@jit_kernel
def silu_and_mul(x: np.ndarray, output: np.ndarray) -> None:
    """Write the SiLU of the first half of each row of `x`, multiplied by its second half, to `output`."""
    size = output.shape[1]
    for row in prange(len(x)):
        x_row = x[row]
        output_row = output[row]
        for offset in range(0, size, LANES):
            gate = load(x_row, offset, LANES)
            store(output_row, offset, gate * load(x_row, size + offset, LANES) / (1.0 + exp(0.0 - gate)))


@jit_kernel
def apply_norm(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, is_layer_norm: bool, eps: float, output: np.ndarray
) -> None:
    """Write the layer norm of each row of `x` to `output`, or unless `is_layer_norm` its RMS norm without `bias`."""
    size = len(weight)
    for row in prange(len(x)):
        x_row = x[row]
        output_row = output[row]
        sums = zeros(LANES)
        squares = zeros(LANES)
        for offset in range(0, size if is_layer_norm else 0, LANES):
            sums += load(x_row, offset, LANES)
        mean = reduce_sum(sums) / size
        for offset in range(0, size, LANES):
            centered = load(x_row, offset, LANES) - mean
            squares += centered * centered
        inverse_std = 1 / np.sqrt(reduce_sum(squares) / size + eps)
        for offset in range(0, size, LANES):
            scaled = (load(x_row, offset, LANES) - mean) * inverse_std * load(weight, offset, LANES)
            store(output_row, offset, scaled + load(bias, offset, LANES) if is_layer_norm else scaled)


@jit_kernel
def apply_rotary_embedding(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    """Rotate `x` [rows, heads, head size] in place by `cos` and `sin` [rows, 2n], pairing elements i and n + i."""
    row_count, num_heads, head_size = x.shape
    pair_count = cos.shape[1] // 2
    for row in prange(row_count):
        x_row = x[row]
        for pair in range(0, pair_count, ROTARY_LANES):
            cosines = load(cos[row], pair, ROTARY_LANES)
            sines = load(sin[row], pair, ROTARY_LANES)
            for offset in range(pair, num_heads * head_size, head_size):
                x1 = load(x_row, offset, ROTARY_LANES)
                x2 = load(x_row, offset + pair_count, ROTARY_LANES)
                store(x_row, offset, x1 * cosines - x2 * sines)
                store(x_row, offset + pair_count, x2 * cosines + x1 * sines)


@jit_kernel
def summarize_logits(logits: np.ndarray, values: np.ndarray, tokens: np.ndarray, sums: np.ndarray) -> None:
    """Write the top k of each row of `logits` to `values` and `tokens`, and its three softmax sums to `sums`.

    It takes one pass. The sums are relative to the running maximum, and are rescaled when that changes.
    """
    k = values.shape[1]
    for row in prange(len(logits)):
        logits_row = logits[row]
        top_values = values[row]
        top_tokens = tokens[row]
        top_values[:] = -np.inf
        top_tokens[:] = 0
        block = np.empty(LANES, np.float32)
        running_max = reduce_max(load(logits_row, 0, LANES))
        exp_sum = zeros(LANES)
        first_moment = zeros(LANES)
        second_moment = zeros(LANES)
        for offset in range(0, len(logits_row), LANES):
            vector = load(logits_row, offset, LANES)
            if reduce_max(vector) > top_values[k - 1]:  # This is rare after the first few vectors.
                store(block, 0, vector)
                for lane in range(LANES):  # Insertion sort into the top k.
                    rank = k
                    while rank > 0 and block[lane] > top_values[rank - 1]:
                        rank -= 1
                        if rank + 1 < k:
                            top_values[rank + 1] = top_values[rank]
                            top_tokens[rank + 1] = top_tokens[rank]
                    if rank < k:
                        top_values[rank] = block[lane]
                        top_tokens[rank] = offset + lane
                shift = running_max - top_values[0]
                running_max = top_values[0]
                second_moment = (second_moment + (first_moment * 2 + exp_sum * shift) * shift) * np.exp(shift)
                first_moment = (first_moment + exp_sum * shift) * np.exp(shift)
                exp_sum *= np.exp(shift)
            shifted = vector - running_max
            weights = exp(shifted)
            exp_sum += weights
            first_moment += weights * shifted
            second_moment += weights * shifted * shifted
        sums[row, 0] = reduce_sum(exp_sum)
        sums[row, 1] = reduce_sum(first_moment)
        sums[row, 2] = reduce_sum(second_moment)


@jit_kernel
def compute_token_logits(
    hidden_states: np.ndarray, tokens: np.ndarray, weight: np.ndarray, weight_mean: np.ndarray, output: np.ndarray
) -> None:
    """Write (`weight`[token] − `weight_mean`) · `hidden_states`[row] to `output` for each of `tokens` [rows, k]."""
    for row in prange(len(hidden_states)):
        hidden_state = hidden_states[row]
        for column, token in enumerate(tokens[row]):
            weight_row = weight[min(token, len(weight) - 1)]  # A padding token reaches the top k only among NaNs.
            products = zeros(LANES)
            for offset in range(0, len(weight_mean), LANES):
                centered = load(weight_row, offset, LANES) - load(weight_mean, offset, LANES)
                products += centered * load(hidden_state, offset, LANES)
            output[row, column] = reduce_sum(products)
