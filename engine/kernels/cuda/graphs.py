"""CUDA graphs of the forward pass. Launching its kernels one by one takes longer than running them."""

from functools import cache

import torch
from torch import Tensor

from ...constants import PACKED_HEADER_COLUMNS, get_padded_batch_size
from ..reference import Forward


class CudaGraphRunner:
    """A replacement for `forward` that replays CUDA graphs, for batches of up to [`max_rows`, `max_columns`].

    Row counts are padded to a few sizes, and each size is captured on first use.
    """

    def __init__(self, forward: Forward, max_rows: int, max_columns: int, device: torch.device) -> None:
        self._forward = forward
        self._graphs: dict[tuple[int, bool], torch.cuda.CUDAGraph] = {}  # By padded row count and `kv_only`.
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._capture_stream = _get_capture_stream(device)
        self._input = torch.zeros((get_padded_batch_size(max_rows), max_columns), dtype=torch.int32, device=device)
        # The warm-up compiles the Triton kernels, and makes cuBLAS allocate its workspace for the capture stream.
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            warmup_outputs = forward(self._input[: get_padded_batch_size(1)], False)
        torch.cuda.current_stream().wait_stream(self._capture_stream)
        self._outputs = [output.new_empty((len(self._input), *output.shape[1:])) for output in warmup_outputs]
        self._capture_graph(len(self._input), False)  # The largest is first, so that the others reuse its memory.

    def __call__(self, packed_batch: Tensor, kv_only: bool) -> tuple[Tensor, ...]:
        """Run the forward pass on `packed_batch`. Return copies of its outputs, or nothing if `kv_only`."""
        row_count, column_count = packed_batch.shape
        graph_size = get_padded_batch_size(row_count)
        self._input[:row_count, :column_count] = packed_batch
        self._input[row_count:graph_size, : PACKED_HEADER_COLUMNS + 1] = 0  # A padding row has position 0 and no slot.
        if (graph_size, kv_only) not in self._graphs:
            self._capture_graph(graph_size, kv_only)
        self._graphs[graph_size, kv_only].replay()
        return () if kv_only else tuple(output[:row_count].clone() for output in self._outputs)

    def _capture_graph(self, graph_size: int, kv_only: bool) -> None:
        """Capture the forward pass for `graph_size` rows.

        It does not use `torch.cuda.graph`, which would synchronize and empty the allocator's cache each time.
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                outputs = self._forward(self._input[:graph_size], kv_only)
                for static_output, output in zip(self._outputs, outputs, strict=not kv_only):
                    static_output[:graph_size] = output
            finally:
                graph.capture_end()
        self._graphs[graph_size, kv_only] = graph


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream on which all jobs capture graphs on `device`, since cuBLAS keeps a workspace per stream."""
    return torch.cuda.Stream(device)
