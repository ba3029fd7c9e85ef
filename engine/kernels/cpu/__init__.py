"""Numba kernels for the CPU. Sizes that are not a multiple of the vector length use the reference kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor, nn

from ...constants import NO_SLOT
from ..reference import DeviceTokenBatch, Forward, LogitsSummary, TorchKernels
from . import attention, pointwise, prefill_attention
from .linear import (
    PANEL_WIDTH,
    OneDnnLinear,
    PackedLinear,
    pad_rows,
    select_panel_width,
    should_use_onednn,
    supports_pairs,
)
from .simd import LANES, allocate_aligned_tensor, view_as_array, view_as_pairs

MAX_TOP_K = 512  # The kernel keeps the top k by insertion sort. For a larger k, torch's selection is faster.


class CpuAttentionMetadata(NamedTuple):
    batch: DeviceTokenBatch  # With a contiguous slot table.
    segments: list[slice]  # The rows for each call of the prefill kernel. Empty selects the row-by-row kernel.


def _synchronize_thread_count() -> None:
    """Make Numba use as many threads as torch does, and leave torch's thread count unchanged."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(thread_count)  # They share OpenMP, which Numba sets to all cores when it starts.


class NumbaKernels(TorchKernels):
    """The CPU kernels. The base class documents the tensor shapes."""

    name = "NumbaKernels"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        _synchronize_thread_count()
        self.uses_onednn = should_use_onednn(dtype)

    @contextmanager
    def enter_inference_mode(self, memory_limit: int) -> Iterator[None]:
        """Enter inference mode as the base class does, with Numba set to torch's current thread count."""
        _synchronize_thread_count()
        with super().enter_inference_mode(memory_limit):
            yield

    def wrap_forward(self, forward: Forward, max_rows: int, max_columns: int) -> Forward:
        """Wrap `forward` so that oneDNN gets a batch that is padded once, and no linear layer copies its input."""
        if not self.uses_onednn:
            return forward

        def forward_padded(packed_batch: Tensor, kv_only: bool) -> tuple[Tensor, ...]:
            """Run `forward` on `packed_batch` with padding rows, and remove those from its outputs."""
            return tuple(output[: len(packed_batch)] for output in forward(pad_rows(packed_batch), kv_only))

        return forward_padded

    def allocate_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate an uninitialized tensor of `shape` and `dtype` that starts on a cache line."""
        return allocate_aligned_tensor(shape, dtype)

    def create_linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        """Create the fastest linear layer for `weight` [outputs, inputs] and `bias` on this CPU."""
        if self.uses_onednn:
            return OneDnnLinear(weight, bias, self.dtype)
        if len(weight) % PANEL_WIDTH:
            return super().create_linear(weight, bias)
        return PackedLinear(weight, bias, self.dtype)

    def apply_gelu(self, x: Tensor) -> Tensor:
        """Return the tanh approximation of GELU of `x`, which may be overwritten."""
        if x.shape[-1] % LANES:
            return super().apply_gelu(x)
        pointwise.apply_gelu(view_as_array(x.view(-1, x.shape[-1])))
        return x

    def silu_and_mul(self, x: Tensor) -> Tensor:
        """Return the SiLU of the first half of the last dimension of `x`, multiplied by the second half."""
        if x.shape[-1] % (2 * LANES):
            return super().silu_and_mul(x)
        output = x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
        pointwise.silu_and_mul(view_as_array(x.flatten(0, -2)), view_as_array(output.flatten(0, -2)))
        return output

    def apply_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        """Return the layer norm of `x`, or its RMS norm if `bias` is None, in the dtype of the linear layers."""
        if len(weight) % LANES:
            return super().apply_norm(x, weight, bias, eps)
        output = x.new_empty(x.shape, dtype=self.dtype)
        rows = view_as_array(x.contiguous().flatten(0, -2))
        bias_array = (weight if bias is None else bias).numpy()  # RMS norm ignores it, but Numba needs an array.
        output_rows = view_as_array(output.flatten(0, -2))
        pointwise.apply_norm(rows, weight.numpy(), bias_array, bias is not None, eps, output_rows)
        return output

    def apply_rotary_embedding(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotate `x` [rows, heads, head size] in place by `cos` and `sin` [rows, rotary size]."""
        if cos.shape[1] % (2 * pointwise.ROTARY_LANES):
            super().apply_rotary_embedding(x, cos, sin)
        else:
            pointwise.apply_rotary_embedding(view_as_array(x), cos.contiguous().numpy(), sin.contiguous().numpy())

    def build_attention_metadata(self, batch: DeviceTokenBatch) -> CpuAttentionMetadata:
        """Build the attention metadata of `batch`, which may end with padding rows."""
        row_count = int(np.count_nonzero(batch.slot.numpy() != NO_SLOT))
        unpadded_batch = DeviceTokenBatch(*(field[:row_count] for field in batch))
        contiguous_batch = batch._replace(slot_table=batch.slot_table.contiguous())
        return CpuAttentionMetadata(contiguous_batch, prefill_attention.find_segments(unpadded_batch))

    def compute_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_cache: Tensor,
        metadata: CpuAttentionMetadata,
        scale: float,
        window: int,
    ) -> Tensor:
        """Store `k` and `v` in `kv_cache` and return the attention of `q`, computed by segment or else row by row."""
        output = q.new_empty(q.shape)
        output_array = view_as_array(output)
        slot_table = metadata.batch.slot_table.numpy()
        positions = metadata.batch.position.numpy()
        head_size = q.shape[2]
        if not metadata.segments or head_size % PANEL_WIDTH:
            kernel = attention.create_decode_kernel(head_size, output_array.dtype)
            kernel(*map(view_as_array, (q, k, v, *kv_cache)), slot_table, positions, scale, window, output_array)
            return output

        uses_pairs = supports_pairs(q.dtype) and head_size % (2 * PANEL_WIDTH) == 0
        kernel = prefill_attention.create_prefill_kernel(select_panel_width(head_size), uses_pairs)
        view_qk = view_as_pairs if uses_pairs else view_as_array
        arrays = (view_qk(q), view_qk(k), view_as_array(v), view_qk(kv_cache[0]), view_as_array(kv_cache[1]))
        output_array[metadata.segments[-1].stop :] = 0  # The padding rows.
        for segment in metadata.segments:
            last_row = segment.stop - 1
            slots = slot_table[last_row, max(0, positions[segment.start] + 1 - window) : positions[last_row] + 1]
            kernel(*arrays, slots, segment.start, segment.stop, scale, window, output_array)
        return output

    def compute_similarity(self, hidden_states: Tensor, metadata: CpuAttentionMetadata) -> Tensor:
        """Return each row's maximum dot product between its slot of `hidden_states` and those of its ancestors."""
        batch = metadata.batch
        if hidden_states.shape[1] % LANES:
            return super().compute_similarity(hidden_states, batch)
        output = hidden_states.new_empty(len(batch.slot))
        arrays = (tensor.numpy() for tensor in (hidden_states, batch.slot_table, batch.position, output))
        attention.compute_similarity(*arrays)
        return output

    def compute_token_logits(
        self, hidden_states: Tensor, tokens: Tensor, weight: Tensor, weight_mean: Tensor
    ) -> Tensor:
        """Compute the float32 logits of `tokens` [rows, k] under the LM head `weight` minus `weight_mean`."""
        if len(weight_mean) % LANES:
            return super().compute_token_logits(hidden_states, tokens, weight, weight_mean)
        output = hidden_states.new_empty(tokens.shape)
        arrays = (tensor.contiguous().numpy() for tensor in (hidden_states, tokens, weight, weight_mean, output))
        pointwise.compute_token_logits(*arrays)
        return output

    def sort_rows(self, x: Tensor) -> Tensor:
        """Return the values of each row of `x` in ascending order, with NumPy's sort because it is vectorized."""
        return torch.from_numpy(np.sort(x.numpy(), axis=1))

    def summarize_logits(self, logits: Tensor, k: int) -> LogitsSummary:
        """Reduce `logits` [rows, vocabulary] to the top `k` and the softmax sums of each row, in one pass."""
        if k > MAX_TOP_K:
            return super().summarize_logits(logits, k)
        values = logits.new_empty((len(logits), k), dtype=torch.float32)
        tokens = torch.empty_like(values, dtype=torch.int64)
        sums = values.new_empty((len(logits), 3))
        pointwise.summarize_logits(view_as_array(logits), values.numpy(), tokens.numpy(), sums.numpy())
        return LogitsSummary(values, tokens, sums)
