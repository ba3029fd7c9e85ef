"""Linear layers whose weights are packed once, in the order in which the matrix multiplication reads them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from ...device import has_native_bfloat16
from .simd import (
    CPU_FEATURES,
    allocate_aligned_tensor,
    get_lane_count,
    jit_inline,
    jit_specialized_kernel,
    load,
    multiply_add,
    prefetch,
    store,
    view_as_array,
    view_as_pairs,
)

# The microkernel multiplies a block of rows by a panel of output features.
BLOCK_ROWS = 6
PANEL_WIDTH = 16  # The accumulators take 12 of the 16 AVX2 registers.
AVX512_PANEL_WIDTH = 64  # The accumulators take 24 of the 32 AVX-512 registers.
PREFETCH_ELEMENTS = 2048  # How far the first block of rows prefetches ahead within its panel.
ONEDNN_ROW_MULTIPLE = 16


def should_use_onednn(dtype: torch.dtype) -> bool:
    """Return whether oneDNN is faster for `dtype` on this CPU. Only oneDNN uses AMX, which multiplies bfloat16."""
    return dtype == torch.bfloat16 and has_native_bfloat16() and torch.cpu._is_amx_tile_supported()


class OneDnnLinear(nn.Module):
    """A linear layer that runs on oneDNN with a reordered weight."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), 256)
        self.bias = None if bias is None else bias.to(dtype, copy=True)

    def forward(self, x: Tensor) -> Tensor:
        padded_input = pad_rows(x.to(self.packed_weight.dtype))
        output = torch.ops.mkldnn._linear_pointwise(padded_input, self.packed_weight, self.bias, "none", [], "")
        return output[..., : x.shape[-2], :]


def pad_rows(x: Tensor) -> Tensor:
    """Pad `x` with rows of zeros to a multiple of `ONEDNN_ROW_MULTIPLE`, or return `x` itself if none are needed.

    oneDNN compiles and caches a kernel for every row count, and a trie has a different row count at each step.
    """
    padding = -x.shape[-2] % ONEDNN_ROW_MULTIPLE
    return nn.functional.pad(x, (0, 0, 0, padding)) if padding else x


def select_panel_width(out_features: int) -> int:
    """Return how many of `out_features` the microkernel computes at once on this CPU."""
    if "+avx512f" in CPU_FEATURES and out_features % AVX512_PANEL_WIDTH == 0:
        return AVX512_PANEL_WIDTH
    return PANEL_WIDTH


def supports_pairs(dtype: torch.dtype) -> bool:
    """Return whether this CPU multiplies two values of `dtype` in each lane, as AVX-512 BF16 does."""
    return dtype == torch.bfloat16 and "+avx512bf16" in CPU_FEATURES


class PackedLinear(nn.Module):
    """A linear layer whose weight is packed as [panels, input features, panel width] for a Numba kernel.

    It is faster than oneDNN on AVX2, and on AVX-512 for few rows, where memory bandwidth is the bottleneck.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        out_features, in_features = weight.shape
        panel_width = select_panel_width(out_features)
        self.dtype = dtype
        self.uses_pairs = supports_pairs(dtype) and in_features % 2 == 0
        values_per_lane = 2 if self.uses_pairs else 1
        reordered = weight.unflatten(0, (-1, panel_width)).unflatten(2, (-1, values_per_lane)).transpose(1, 2)
        panels = allocate_aligned_tensor(reordered.shape, dtype).copy_(reordered).flatten(2)
        self.panels = view_as_pairs(panels) if self.uses_pairs else view_as_array(panels)
        self.bias = np.zeros(out_features, np.float32) if bias is None else bias.float().numpy().copy()
        self.kernel = _create_matmul_kernel(panel_width)

    def forward(self, x: Tensor) -> Tensor:
        output = x.new_empty((*x.shape[:-1], len(self.bias)), dtype=self.dtype)
        rows = x.flatten(0, -2).to(self.dtype).contiguous()
        inputs = view_as_pairs(rows) if self.uses_pairs else rows.float().numpy()
        self.kernel(inputs, self.panels, self.bias, view_as_array(output.flatten(0, -2)))
        return output


@cache
def _create_matmul_kernel(panel_width: int) -> Callable[..., None]:
    """Create the matrix multiplication kernel for weights that are packed in panels of `panel_width` outputs."""

    @jit_specialized_kernel(panel_width)
    def multiply_panels(x: np.ndarray, panels: np.ndarray, bias: np.ndarray, output: np.ndarray) -> None:
        """Write `x` times the packed weight `panels`, plus `bias`, to `output`. Threads take separate panels."""
        for panel in prange(len(panels)):
            column = np.intp(panel) * panel_width
            multiply_panel(x, panels[panel], load(bias, column, panel_width), output, column, True)

    return multiply_panels


@jit_inline
def multiply_panel(
    x: np.ndarray, panel: np.ndarray, bias: Any, output: np.ndarray, column: Any, should_prefetch: bool
) -> None:
    """Write `x` [rows, inputs] times `panel` [inputs, width] plus the vector `bias` to `output`, from `column` on.

    `should_prefetch` is for weights that are in no cache. Each block of rows then prefetches its fraction of the next
    panel while it multiplies.
    """
    row_count, in_features = x.shape
    row_stride = output.strides[0] // output.itemsize
    panel_width = get_lane_count(bias)
    block_count = (row_count + BLOCK_ROWS - 1) // BLOCK_ROWS
    prefetch_stride = (panel_width + block_count - 1) // block_count
    # The rows of a block are unrolled so that their accumulators stay in registers.
    for r0 in range(0, row_count, BLOCK_ROWS):
        r1 = min(r0 + 1, row_count - 1)  # A partial block repeats its last row.
        r2 = min(r0 + 2, row_count - 1)
        r3 = min(r0 + 3, row_count - 1)
        r4 = min(r0 + 4, row_count - 1)
        r5 = min(r0 + 5, row_count - 1)
        x0, x1, x2, x3, x4, x5 = x[r0], x[r1], x[r2], x[r3], x[r4], x[r5]
        y0 = y1 = y2 = y3 = y4 = y5 = bias
        prefetch_start = (panel_width + r0 // BLOCK_ROWS * prefetch_stride) * in_features
        for i in range(in_features):
            if should_prefetch:
                prefetch(panel, prefetch_start + i * prefetch_stride)
            if should_prefetch and r0 == 0:
                for offset in range(0, panel_width, 16):  # One cache line of float32 values at a time.
                    prefetch(panel, i * panel_width + PREFETCH_ELEMENTS + offset)
            weights = load(panel, i * panel_width, bias)
            y0 = multiply_add(y0, weights, x0[i])
            y1 = multiply_add(y1, weights, x1[i])
            y2 = multiply_add(y2, weights, x2[i])
            y3 = multiply_add(y3, weights, x3[i])
            y4 = multiply_add(y4, weights, x4[i])
            y5 = multiply_add(y5, weights, x5[i])
        store(output, r0 * row_stride + column, y0)
        store(output, r1 * row_stride + column, y1)
        store(output, r2 * row_stride + column, y2)
        store(output, r3 * row_stride + column, y3)
        store(output, r4 * row_stride + column, y4)
        store(output, r5 * row_stride + column, y5)
