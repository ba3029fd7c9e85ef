"""Runs a loaded model for one job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lmextract.base import split_range

from ..constants import PACKED_HEADER_COLUMNS
from ..planning.memory import BufferSizes
from ..trie import TokenBatch
from .kv_cache import KVCache
from .model import LoadedModel

# A runner is cached after its job only if it holds at most this fraction of the memory.
MAX_CACHED_MEMORY_FRACTION = 0.1


class ModelRunner:
    """Owns the KV cache and the CUDA graphs of a job, and sends token batches through the model."""

    def __init__(self, model: LoadedModel, buffer_sizes: BufferSizes) -> None:
        self.head = model.head
        self.kernels = model.kernels
        self.buffer_sizes = buffer_sizes
        self._kv_cache = KVCache(model.shape, model.kernels, buffer_sizes.slot_count, buffer_sizes.stores_hidden_states)
        column_count = PACKED_HEADER_COLUMNS + buffer_sizes.max_sequence_length
        forward = partial(model.forward, self._kv_cache)
        self._forward = self.kernels.wrap_forward(forward, buffer_sizes.chunk_size, column_count)

    def close(self) -> None:
        """Free the KV cache and the CUDA graphs."""
        del self._kv_cache, self._forward

    def execute_model(self, tokens: TokenBatch, only_kv: bool = False) -> tuple[Tensor, ...]:
        """Write the KV cache slots of `tokens`, in chunks, and return the outputs of `LoadedModel.forward` for them."""
        packed = tokens.pack_for_transfer()
        if len(packed) <= self.buffer_sizes.chunk_size:
            return self._forward(self.kernels.copy_to_device(packed), only_kv)
        outputs = []
        for rows in split_range(len(packed), self.buffer_sizes.chunk_size):
            column_count = PACKED_HEADER_COLUMNS + tokens.position[rows].max() + 1
            outputs.append(self._forward(self.kernels.copy_to_device(packed[rows, :column_count]), only_kv))
        return tuple(torch.cat(chunks) for chunks in zip(*outputs, strict=True))

    def select_rows(self, tensor: Tensor, indices: np.ndarray) -> Tensor:
        """Return the rows of the device `tensor` at the host `indices`."""
        return tensor.index_select(0, self.kernels.copy_to_device(indices))

    def copy_projections_async(self, slots: np.ndarray) -> Callable[[], np.ndarray]:
        """Start copying the hidden state projections of `slots` to the host. Return a function that waits for them."""
        projections = self.select_rows(self._kv_cache.projections, slots.ravel())
        return self.kernels.copy_to_host_async(projections.unflatten(0, slots.shape))


@contextmanager
def open_model_runner(model: LoadedModel, buffer_sizes: BufferSizes) -> Iterator[ModelRunner]:
    """Provide a runner of at least `buffer_sizes` for one job, and free its memory afterwards.

    Capturing CUDA graphs is slow, so a small runner that has some stays cached on `model` for the jobs that it covers.
    """
    runner = model.cached_runner
    model.cached_runner = None
    is_reusable = (
        runner is not None
        and runner.buffer_sizes.can_fit_sizes(buffer_sizes)
        and runner.buffer_sizes.runner_bytes <= buffer_sizes.spare_bytes
    )
    if not is_reusable:
        if runner is not None:
            runner.close()
        model.kernels.empty_cache()
        with model.kernels.enter_inference_mode(buffer_sizes.memory):
            runner = ModelRunner(model, buffer_sizes.copy_sizes())
    try:
        yield runner
    finally:
        if (
            model.kernels.uses_graphs
            and runner.buffer_sizes.runner_bytes <= MAX_CACHED_MEMORY_FRACTION * runner.buffer_sizes.memory
        ):
            model.cached_runner = runner
        else:
            runner.close()
        model.kernels.empty_cache()
