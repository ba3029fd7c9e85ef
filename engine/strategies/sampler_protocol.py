"""The view of the model that a strategy gets: arrays on the host, and never a tensor or a device."""

from typing import Protocol

import numpy as np

from ..deferred import Deferred
from ..outputs import SamplerOutput
from ..sampling_params import SamplingParams


class Sampler(Protocol):
    """Selects tokens from the next-token distributions of one step, which has one row for each sequence."""

    def select_top_k(self, k: int, extra_tokens: np.ndarray | None = None) -> Deferred[SamplerOutput]:
        """Return, row by row, the top `k` tokens in descending order and then the row's [rows, n] `extra_tokens`."""

    def sample_tokens(
        self, row_indices: np.ndarray, uniforms: np.ndarray, params: SamplingParams
    ) -> Deferred[SamplerOutput]:
        """Sample one token for each of `row_indices` under `params`, by inverting the CDF at `uniforms`."""
