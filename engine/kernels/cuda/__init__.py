"""Triton kernels for CUDA. With TRITON_INTERPRET=1 they run, slowly, on a CPU."""

from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from triton import next_power_of_2

from lmextract.base import ceil_div

from ...constants import ATTENTION_TILE_SIZE
from ..reference import CastingLinear, DeviceTokenBatch, Forward, LogitsSummary, TorchKernels
from .attention import max_similarity_kernel, store_kv_kernel, tree_attention_kernel
from .graphs import CudaGraphRunner
from .pointwise import (
    norm_kernel,
    rotary_embedding_kernel,
    silu_and_mul_kernel,
    summarize_logits_kernel,
    token_logits_kernel,
)
from .tiles import TritonAttentionMetadata, build_tile_lists_kernel

# The names under which a profiler shows the kernels that belong to attention.
ATTENTION_KERNEL_NAMES = frozenset(
    kernel.__name__
    for kernel in (build_tile_lists_kernel, store_kv_kernel, tree_attention_kernel, max_similarity_kernel)
)
COMPILER_OPTIONS = {"enable_fp_fusion": True}  # The default differs between Triton versions, and 3.9 warns about it.
MAX_TOP_K = 64  # The kernel sorts the top k by comparing all pairs. A larger k uses the reference kernel.
MAX_HEADS_PER_PROGRAM = 4  # Query heads that share the loads of one KV head in half precision.
MIN_DOT_SIZE = 16  # The smallest dimension that `tl.dot` accepts.
SIMILARITY_SPLITS = 16  # Programs that share one tile.
SM_86_SHARED_MEMORY_BYTES = 99 * 1024  # Per block on an RTX 3080. The interpreter uses the same limit.


class AttentionConfig(NamedTuple):
    """The block sizes of the attention kernel."""

    padded_head_size: int
    heads_per_program: int
    block_size: int  # Slots that are loaded at once.

    def estimate_shared_memory(self, item_bytes: int) -> int:
        """Return the shared memory in bytes for the queries, keys, values and weights of one program."""
        query_count = self.heads_per_program * ATTENTION_TILE_SIZE
        item_count = (query_count + 2 * self.block_size) * self.padded_head_size + query_count * self.block_size
        return item_count * item_bytes + 1024  # The tile's entries take less than 1 KiB.


@cache
def select_attention_config(group_size: int, head_size: int, item_bytes: int, shared_memory: int) -> AttentionConfig:
    """Return the largest block sizes that fit in `shared_memory` bytes, for `group_size` query heads per KV head."""
    config = AttentionConfig(
        padded_head_size=max(MIN_DOT_SIZE, next_power_of_2(head_size)),
        heads_per_program=min(next_power_of_2(group_size), MAX_HEADS_PER_PROGRAM * 2 // item_bytes),
        block_size=128 // item_bytes,
    )
    while config.estimate_shared_memory(item_bytes) > shared_memory and config.block_size > MIN_DOT_SIZE:
        config = config._replace(block_size=config.block_size // 2)
    while config.estimate_shared_memory(item_bytes) > shared_memory and config.heads_per_program > 1:
        config = config._replace(heads_per_program=config.heads_per_program // 2)
    return config


class FusedGeluLinear(CastingLinear):
    """A linear layer that applies the tanh approximation of GELU in the epilogue of cuBLAS."""

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        rows = x.flatten(0, -2).to(self.weight.dtype)
        return torch._addmm_activation(self.bias, rows, self.weight.T, use_gelu=True).unflatten(0, x.shape[:-1])


class TritonKernels(TorchKernels):
    """The CUDA kernels. The base class documents the tensor shapes."""

    name = "TritonKernels"
    uses_graphs = True

    @cached_property
    def shared_memory_bytes(self) -> int:
        """The shared memory that one program may use on the device."""
        if self.device.type != "cuda":
            return SM_86_SHARED_MEMORY_BYTES
        return torch.cuda.get_device_properties(self.device).shared_memory_per_block_optin

    def launch_kernel(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        """Launch the Triton `kernel` on `grid` with `args`. `constants` are its constexprs and compiler options."""
        kernel[grid](*args, **constants, **COMPILER_OPTIONS)

    def wrap_forward(self, forward: Forward, max_rows: int, max_columns: int) -> Forward:
        """Wrap `forward` in CUDA graphs for packed token batches of up to [`max_rows`, `max_columns`]."""
        if self.device.type != "cuda":
            return forward
        return CudaGraphRunner(forward, max_rows, max_columns, self.device)

    def create_gelu_linear(self, weight: Tensor, bias: Tensor) -> nn.Module:
        """Create a linear layer from `weight` and `bias` that is fused with the tanh approximation of GELU."""
        if self.device.type != "cuda":  # On other devices, torch's fused operation computes the exact GELU.
            return super().create_gelu_linear(weight, bias)
        return FusedGeluLinear(weight, bias, self.device, self.dtype)

    def apply_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        """Return the layer norm of `x`, or its RMS norm if `bias` is None, in the dtype of the linear layers."""
        size = len(weight)
        output = self.allocate_tensor(x.shape, self.dtype)
        self.launch_kernel(
            norm_kernel,
            (x.numel() // size,),
            x.contiguous(),
            weight,
            weight if bias is None else bias,  # RMS norm ignores this pointer.
            output,
            eps,
            SIZE=size,
            PADDED_SIZE=next_power_of_2(size),
            IS_LAYER_NORM=bias is not None,
        )
        return output

    def silu_and_mul(self, x: Tensor) -> Tensor:
        """Return the SiLU of the first half of the last dimension of `x`, multiplied by the second half."""
        size = x.shape[-1] // 2
        block_size = 1024
        output = self.allocate_tensor((*x.shape[:-1], size), x.dtype)
        grid = (output.numel() // size, ceil_div(size, block_size))
        self.launch_kernel(silu_and_mul_kernel, grid, x, output, SIZE=size, BLOCK=block_size)
        return output

    def apply_rotary_embedding(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotate `x` [rows, heads, head size] in place by `cos` and `sin` [rows, rotary size]."""
        row_count, num_heads, head_size = x.shape
        pair_count = cos.shape[1] // 2
        self.launch_kernel(
            rotary_embedding_kernel,
            (row_count,),
            x,
            cos.contiguous(),
            sin.contiguous(),
            x.stride(0),
            NUM_HEADS=num_heads,
            PADDED_NUM_HEADS=next_power_of_2(num_heads),
            HEAD_SIZE=head_size,
            PAIR_COUNT=pair_count,
            PADDED_PAIR_COUNT=next_power_of_2(pair_count),
        )

    def build_attention_metadata(self, batch: DeviceTokenBatch) -> TritonAttentionMetadata:
        """Build the attention metadata of `batch`: the list of distinct slots for each tile of its rows."""
        row_count, max_length = batch.slot_table.shape
        tile_count = ceil_div(row_count, ATTENTION_TILE_SIZE)
        capacity = ATTENTION_TILE_SIZE * max_length
        metadata = TritonAttentionMetadata(
            entries=self.allocate_tensor((tile_count, 4, capacity), torch.int32),
            entry_counts=self.allocate_tensor((tile_count,), torch.int32),
            positions=batch.position.int(),
            slots=batch.slot,
        )
        self.launch_kernel(
            build_tile_lists_kernel,
            (tile_count,),
            metadata.entries,
            metadata.entry_counts,
            metadata.positions,
            batch.slot_table,
            row_count,
            batch.slot_table.stride(0),
            capacity,
            TILE=ATTENTION_TILE_SIZE,
            BLOCK=32,
        )
        return metadata

    def compute_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_cache: Tensor,
        metadata: TritonAttentionMetadata,
        scale: float,
        window: int,
    ) -> Tensor:
        """Store `k` and `v` in `kv_cache`, and return the attention of `q` over each row's last `window` slots."""
        row_count, num_heads, head_size = q.shape
        num_kv_heads = k.shape[1]
        group_size = num_heads // num_kv_heads
        tile_count, _, capacity = metadata.entries.shape
        key_cache, value_cache = kv_cache
        output = self.allocate_tensor(q.shape, q.dtype)
        q, k, v = (tensor.flatten(1) for tensor in (q, k, v))
        self.launch_kernel(
            store_kv_kernel,
            (row_count,),
            k,
            v,
            key_cache,
            value_cache,
            metadata.slots,
            k.stride(0),
            v.stride(0),
            SIZE=k.shape[1],
            PADDED_SIZE=next_power_of_2(k.shape[1]),
        )
        config = select_attention_config(group_size, head_size, q.itemsize, self.shared_memory_bytes)
        self.launch_kernel(
            tree_attention_kernel,
            (num_kv_heads * ceil_div(group_size, config.heads_per_program), tile_count),
            q,
            key_cache,
            value_cache,
            output,
            metadata.entries,
            metadata.entry_counts,
            metadata.positions,
            row_count,
            capacity,
            q.stride(0),
            scale,
            window,
            NUM_HEADS=num_heads,
            NUM_KV_HEADS=num_kv_heads,
            HEADS_PER_PROGRAM=config.heads_per_program,
            HEAD_SIZE=head_size,
            PADDED_HEAD_SIZE=config.padded_head_size,
            TILE=ATTENTION_TILE_SIZE,
            BLOCK=config.block_size,
            num_stages=2,
        )
        return output

    def compute_similarity(self, hidden_states: Tensor, metadata: TritonAttentionMetadata) -> Tensor:
        """Return each row's maximum dot product between its slot of `hidden_states` and those of its ancestors."""
        row_count = len(metadata.slots)
        tile_count, _, capacity = metadata.entries.shape
        partial_maxima = self.allocate_tensor((SIMILARITY_SPLITS, row_count), torch.float32)
        self.launch_kernel(
            max_similarity_kernel,
            (SIMILARITY_SPLITS, tile_count),
            hidden_states,
            partial_maxima,
            *metadata,
            row_count,
            capacity,
            HIDDEN_SIZE=hidden_states.shape[1],
            TILE=ATTENTION_TILE_SIZE,
            BLOCK=64,
        )
        return partial_maxima.amax(dim=0)

    def summarize_logits(self, logits: Tensor, k: int) -> LogitsSummary:
        """Reduce `logits` [rows, vocabulary] to the top `k` and the softmax sums of each row, in one pass."""
        if k > MAX_TOP_K:
            return super().summarize_logits(logits, k)
        row_count, vocab_size = logits.shape
        summary = LogitsSummary(
            values=self.allocate_tensor((row_count, k), torch.float32),
            tokens=self.allocate_tensor((row_count, k), torch.int64),
            sums=self.allocate_tensor((row_count, 3), torch.float32),
        )
        self.launch_kernel(
            summarize_logits_kernel,
            (row_count,),
            logits,
            *summary,
            VOCAB_SIZE=vocab_size,
            K=k,
            PADDED_K=next_power_of_2(k),
            BLOCK=2048,
        )
        return summary

    def compute_token_logits(
        self, hidden_states: Tensor, tokens: Tensor, weight: Tensor, weight_mean: Tensor
    ) -> Tensor:
        """Compute the float32 logits of `tokens` [rows, k] under the LM head `weight` minus `weight_mean`."""
        output = self.allocate_tensor(tokens.shape, torch.float32)
        self.launch_kernel(
            token_logits_kernel,
            (output.numel(),),
            hidden_states,
            tokens,
            weight,
            weight_mean,
            output,
            tokens.shape[1],
            SIZE=len(weight_mean),
            PADDED_SIZE=next_power_of_2(len(weight_mean)),
        )
        return output
