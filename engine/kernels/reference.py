"""The engine's kernels in plain torch. They run on any device and are the reference for the optimized kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from lmextract.base import split_range

from ..constants import PACKED_HEADER_COLUMNS, SCRATCH_BYTES
from ..device import limit_device_memory

NO_WINDOW = 2**30  # The sliding window of a layer with full attention.

# The model's forward pass, bound to one KV cache. It takes a packed token batch, and whether only to fill the cache.
Forward = Callable[[Tensor, bool], tuple[Tensor, ...]]


class LogitsSummary(NamedTuple):
    """The top k of each row of logits, and the sums from which its log-sum-exp and entropy follow."""

    values: Tensor  # [rows, k] float32, in descending order
    tokens: Tensor  # [rows, k] int64
    sums: Tensor  # [rows, 3] Σ exp(d), Σ exp(d)·d and Σ exp(d)·d², where d = logit − the row's maximum


def compute_softmax_sums(shifted_logits: Tensor) -> Tensor:
    """Return Σ exp(d), Σ exp(d)·d and Σ exp(d)·d² for each row of `shifted_logits` d ≤ 0, as [rows, 3]."""
    shifted_logits = shifted_logits.clamp(min=-1e4)  # A model may mask a token with −∞, and 0·∞ is NaN.
    terms = shifted_logits.exp()
    exp_sum = terms.sum(dim=1)
    first_moment = terms.mul_(shifted_logits).sum(dim=1)
    second_moment = terms.mul_(shifted_logits).sum(dim=1)
    return torch.stack([exp_sum, first_moment, second_moment], dim=1)


class DeviceTokenBatch(NamedTuple):
    """The tokens of one forward pass on the device. Each row is a node of the token trie."""

    token: Tensor  # [rows] int64
    position: Tensor  # [rows] int64
    slot: Tensor  # [rows] int64, the KV cache slot that the row fills
    slot_table: Tensor  # [rows, max length] int32, the slots from the root to the row; its rows are not contiguous

    @classmethod
    def from_packed(cls, packed_batch: Tensor) -> Self:
        """Split `packed_batch`, whose columns are the token, the position, the slot and then the slot table."""
        token, position, slot = packed_batch[:, :PACKED_HEADER_COLUMNS].T.long().contiguous()
        return cls(token, position, slot, packed_batch[:, PACKED_HEADER_COLUMNS:])


class CastingLinear(nn.Module):
    """A linear layer that casts its input to the dtype of its weight."""

    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = weight.to(device, dtype, copy=True).contiguous()
        self.bias = None if bias is None else bias.to(device, dtype, copy=True)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.to(self.weight.dtype), self.weight, self.bias)


class LinearWithActivation(nn.Module):
    """A linear layer followed by an activation function."""

    def __init__(self, linear: nn.Module, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.linear = linear
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.linear(x))


class TorchKernels:
    """The operations that the engine runs on a device. A subclass overrides those that it can do faster."""

    name = "Kernels"  # Benchmark reports store it.
    # Whether the forward pass is captured in graphs, which is slow enough that they are cached between jobs.
    uses_graphs = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    @contextmanager
    def enter_inference_mode(self, memory_limit: int) -> Iterator[None]:
        """Enter inference mode on the device, with the process limited to `memory_limit` bytes of GPU memory."""
        with torch.inference_mode(), limit_device_memory(str(self.device), memory_limit):
            yield

    def empty_cache(self) -> None:
        """Return torch's cached GPU blocks to the driver.

        Otherwise one small tensor that is allocated inside the block of a freed KV cache would pin the whole block.
        """
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def wrap_forward(self, forward: Forward, max_rows: int, max_columns: int) -> Forward:
        """Wrap `forward` for repeated calls with packed token batches of up to [`max_rows`, `max_columns`].

        This implementation returns `forward` unchanged.
        """
        return forward

    def allocate_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate an uninitialized tensor of `shape` and `dtype` on the device."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def copy_to_device(self, array: np.ndarray) -> Tensor:
        """Copy `array` to the device without synchronizing. On a CPU the result may share its memory."""
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def copy_to_host_async(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Start to copy `tensor` to the host, and return a function that waits for the copy and returns the array.

        That function does not wait for work that was queued after this call.
        """
        if self.device.type != "cuda":
            return partial(self.copy_to_host, tensor)
        pinned_tensor = tensor.to("cpu", non_blocking=True)
        copy_event = torch.cuda.Event()
        copy_event.record()

        def wait_for_copy() -> np.ndarray:
            copy_event.synchronize()
            return self.copy_to_host(pinned_tensor)

        return wait_for_copy

    def copy_to_host(self, tensor: Tensor) -> np.ndarray:
        """Copy `tensor` to the host and wait for it. Raise `FloatingPointError` if it holds NaN or infinity.

        Every result of the decode loop passes through this check.
        """
        array = tensor.cpu().numpy()
        if not np.isfinite(array).all():
            dtype_name = str(self.dtype).removeprefix("torch.")
            remedy = "check its weights"
            if self.dtype == torch.float16:
                remedy = "it overflows, so use `dtype=bfloat16` or `dtype=float32`"
            raise FloatingPointError(f"the model produced NaN or infinity in {dtype_name}: {remedy}")
        return array

    def create_linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        """Create a linear layer from copies of `weight` [outputs, inputs] and `bias`, in the kernels' dtype."""
        return CastingLinear(weight, bias, self.device, self.dtype)

    def create_gelu_linear(self, weight: Tensor, bias: Tensor) -> nn.Module:
        """Create a linear layer from `weight` and `bias` that is followed by `apply_gelu`."""
        return LinearWithActivation(self.create_linear(weight, bias), self.apply_gelu)

    def create_gated_linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        """Create a linear layer from the stacked gate and up projections that is followed by `silu_and_mul`."""
        return LinearWithActivation(self.create_linear(weight, bias), self.silu_and_mul)

    def apply_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        """Apply layer norm over the last dimension of `x`, or RMS norm if `bias` is None.

        The arithmetic is float32. An override may return the result in the dtype of the linear layers.
        """
        if bias is None:
            return nn.functional.rms_norm(x.float(), weight.shape, weight, eps)
        return nn.functional.layer_norm(x, weight.shape, weight, bias, eps)

    def apply_gelu(self, x: Tensor) -> Tensor:
        """Return the tanh approximation of GELU of `x`. An override may overwrite `x`."""
        return nn.functional.gelu(x, approximate="tanh")

    def silu_and_mul(self, x: Tensor) -> Tensor:
        """Return the SiLU of the first half of the last dimension of `x`, multiplied by the second half."""
        gate, up = x.chunk(2, dim=-1)
        return nn.functional.silu(gate).mul_(up)

    def apply_rotary_embedding(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotate `x` [rows, heads, head size] in place by `cos` and `sin` [rows, 2n].

        Element i of a head is paired with element n + i, and the elements from 2n on are unchanged.
        """
        pair_count = cos.shape[1] // 2
        x1 = x[..., :pair_count]
        x2 = x[..., pair_count : 2 * pair_count]
        cos = cos[:, None, :pair_count]
        sin = sin[:, None, :pair_count]
        x[..., : 2 * pair_count] = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=2)

    def build_attention_metadata(self, batch: DeviceTokenBatch) -> Any:
        """Build the attention metadata of `batch`, which all layers and the similarity kernel share."""
        return batch

    def compute_attention(
        self, q: Tensor, k: Tensor, v: Tensor, kv_cache: Tensor, metadata: Any, scale: float, window: int
    ) -> Tensor:
        """Store each row's `k` and `v` in `kv_cache`, and attend over the last `window` slots of its slot table.

        `q` and the result are [rows, heads, head size], `k` and `v` are [rows, KV heads, head size], and `kv_cache`
        is [2, slots, KV heads, head size]. `scale` multiplies the scores before the softmax.
        """
        key_cache = kv_cache[0].index_copy_(0, metadata.slot, k)
        value_cache = kv_cache[1].index_copy_(0, metadata.slot, v)
        output = self.allocate_tensor(q.shape, q.dtype)
        row_bytes = metadata.slot_table.shape[1] * key_cache[0].numel() * 12  # Three float32 copies of its slots.
        for rows in split_range(len(q), SCRATCH_BYTES // row_bytes):
            slot_table = metadata.slot_table[rows]
            distances = self._compute_distances(metadata, rows)
            is_masked = (distances < 0) | (distances >= window)
            grouped_q = q[rows].float().unflatten(1, (k.shape[1], -1))
            scores = torch.einsum("rhgd,rthd->rhgt", grouped_q, key_cache[slot_table].float()) * scale
            weights = scores.masked_fill(is_masked[:, None, None], -torch.inf).softmax(dim=-1)
            values = value_cache[slot_table].float().masked_fill_(is_masked[:, :, None, None], 0)
            output[rows] = torch.einsum("rhgt,rthd->rhgd", weights, values).flatten(1, 2)
        return output

    def compute_similarity(self, hidden_states: Tensor, metadata: Any) -> Tensor:
        """Return each row's maximum dot product between its hidden state and those of its ancestors.

        `hidden_states` is [slots, hidden size]. A row with no ancestor gets −∞.
        """
        maxima = []
        row_bytes = metadata.slot_table.shape[1] * hidden_states.shape[1] * 4
        for rows in split_range(len(metadata.slot), SCRATCH_BYTES // row_bytes):
            row_states = hidden_states[metadata.slot[rows]]
            products = torch.einsum("rd,rtd->rt", row_states, hidden_states[metadata.slot_table[rows]])
            is_masked = self._compute_distances(metadata, rows) <= 0
            maxima.append(products.masked_fill(is_masked, -torch.inf).amax(dim=1))
        return torch.cat(maxima)

    def summarize_logits(self, logits: Tensor, k: int) -> LogitsSummary:
        """Reduce `logits` [rows, vocabulary] to the top `k` and the softmax sums of each row.

        The optimized kernels require contiguous logits and a vocabulary that is a multiple of 64.
        """
        chunks = []
        for rows in split_range(len(logits), SCRATCH_BYTES // (logits.shape[1] * 16)):
            values, tokens = logits[rows].float().topk(k)
            chunks.append((values, tokens, compute_softmax_sums(logits[rows] - values[:, :1])))
        return LogitsSummary(*map(torch.cat, zip(*chunks, strict=True)))

    def compute_token_logits(
        self, hidden_states: Tensor, tokens: Tensor, weight: Tensor, weight_mean: Tensor
    ) -> Tensor:
        """Compute the float32 logits of `tokens` [rows, k] from `hidden_states` [rows, hidden size].

        `weight` is the LM head [vocabulary, hidden size], and `weight_mean` is subtracted from each of its rows.
        """
        chunks = []
        for rows in split_range(len(hidden_states), SCRATCH_BYTES // (tokens.shape[1] * weight_mean.nbytes)):
            chunks.append(weight[tokens[rows]].sub_(weight_mean) @ hidden_states[rows, :, None])
        return torch.cat(chunks)[:, :, 0]

    def sort_rows(self, x: Tensor) -> Tensor:
        """Return the values of each row of `x` in ascending order."""
        return x.sort(dim=1).values

    def _compute_distances(self, batch: DeviceTokenBatch, rows: slice) -> Tensor:
        """Return how many positions each slot table entry precedes its row, for `rows` of `batch`."""
        return batch.position[rows, None] - torch.arange(batch.slot_table.shape[1], device=self.device)
