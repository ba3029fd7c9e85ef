"""The KV cache."""

import torch

from ..constants import NO_SLOT
from ..kernels.reference import TorchKernels
from ..models.config import ModelDimensions
from ..outputs import PROJECTION_SIZE


class KVCache:
    """Holds each slot's keys, values and hidden state projection. It is allocated once for a whole job."""

    def __init__(
        self, dimensions: ModelDimensions, kernels: TorchKernels, slot_count: int, stores_hidden_states: bool
    ) -> None:
        self.kv = kernels.allocate_tensor(
            (dimensions.num_layers, 2, slot_count, dimensions.num_kv_heads, dimensions.head_size), kernels.dtype
        )
        self.kv[:, :, NO_SLOT].zero_()  # Padding is read with a weight of 0, so it must not be NaN.
        self.projections = kernels.allocate_tensor((slot_count, PROJECTION_SIZE), torch.float16)
        self.projections[NO_SLOT].zero_()
        # Contrastive search also needs the final hidden states, normalized to unit length.
        self.hidden_states = (
            kernels.allocate_tensor((slot_count, dimensions.hidden_size), torch.float32)
            if stores_hidden_states
            else None
        )
        if self.hidden_states is not None:
            self.hidden_states[NO_SLOT].zero_()
