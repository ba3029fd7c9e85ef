"""The LM head, which reduces hidden states to the log-probabilities of the top tokens."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lmextract.base import split_range

from ..hashing import splitmix64
from ..kernels.reference import LogitsSummary, TorchKernels, compute_softmax_sums
from ..models.config import ModelDimensions
from ..outputs import MASKED_LOGPROB, PROJECTION_SIZE
from ..planning.memory import get_logits_budget

# Both are finite in float16. A padding token has no weights to recompute, so it must rank below a masked token.
MASKED_LOGIT = 2 * MASKED_LOGPROB
PADDING_LOGIT = 3 * MASKED_LOGPROB
# In half precision, this many tokens beyond the top k are recomputed, since they may belong in it.
EXTRA_TOP_TOKENS = 6


class TopLogprobs(NamedTuple):
    """The most probable tokens of each row, and statistics of its whole distribution."""

    logprobs: Tensor  # [rows, k or more], descending
    tokens: Tensor
    log_normalizer: Tensor  # [rows] the log-sum-exp of the logits
    moments: Tensor  # [rows, 2] the means of d and of d², where d is a logit minus the largest of its row

    @classmethod
    def from_summary(cls, summary: LogitsSummary) -> Self:
        """Normalize the top logits in `summary`."""
        logits, tokens, sums = summary
        log_exp_sum = sums[:, :1].log()
        logprobs = logits - logits[:, :1] - log_exp_sum
        return cls(logprobs, tokens, logits[:, 0] + log_exp_sum[:, 0], sums[:, 1:] / sums[:, :1])

    @property
    def entropy(self) -> Tensor:
        """The entropy of each row, in nats."""
        return -self.logprobs[:, 0] - self.moments[:, 0]

    def select(self, rows: Tensor | slice, k: int | None = None) -> Self:
        """Return `rows`, with only their top `k` tokens if `k` is given."""
        return type(self)(self.logprobs[rows, :k], self.tokens[rows, :k], self.log_normalizer[rows], self.moments[rows])


def create_projection_matrix(hidden_size: int) -> np.ndarray:
    """Return [`hidden_size`, PROJECTION_SIZE] pseudorandom signs. Stored runs and rankers depend on their values."""
    bits = splitmix64(np.zeros(1, np.uint64), np.arange(hidden_size * PROJECTION_SIZE)) >> np.uint64(63)
    return (1 - 2 * bits.astype(np.float32)).reshape(hidden_size, PROJECTION_SIZE)


class LMHead:
    """Computes logits in the dtype of `kernels`, from a [vocab_size, hidden_size] float32 `weight` on the device."""

    def __init__(self, weight: Tensor, dimensions: ModelDimensions, kernels: TorchKernels) -> None:
        self.shape = dimensions
        self.kernels = kernels
        self.float32_weight = weight
        # Subtracting the mean row changes no probability. It moves the logits from as far out as −100 to around 0,
        # where half precision is several times finer.
        self.mean_weight = weight.mean(dim=0)
        centered = weight.new_zeros((dimensions.padded_vocab_size, dimensions.hidden_size), dtype=kernels.dtype)
        for rows in split_range(dimensions.vocab_size, 4096):
            centered[rows] = weight[rows] - self.mean_weight
        bias = weight.new_zeros(dimensions.padded_vocab_size)
        bias[dimensions.vocab_size :] = PADDING_LOGIT
        self.linear = kernels.create_linear(centered, bias)
        self._projection_matrix = torch.tensor(create_projection_matrix(dimensions.hidden_size), device=weight.device)

    def project_hidden_states(self, hidden_states: Tensor) -> Tensor:
        """Return the [rows, PROJECTION_SIZE] float16 random projection of the normalized `hidden_states`."""
        norms = hidden_states.norm(dim=1, keepdim=True).clamp(min=1e-12)
        return (hidden_states @ self._projection_matrix).div_(norms).half()

    def split_rows(self, row_count: int, extra_bytes: int = 0) -> list[slice]:
        """Split `row_count` rows into chunks whose logits, plus `extra_bytes` per row, fit the logits budget."""
        row_bytes = self.shape.padded_vocab_size * self.kernels.dtype.itemsize + extra_bytes
        return split_range(row_count, get_logits_budget(self.kernels.device.type, self.shape) // row_bytes)

    def compute_float32_logits(self, hidden_states: Tensor, tokens: Tensor) -> Tensor:
        """Return the logits of the [rows, k] `tokens`, computed from the float32 weights."""
        return self.kernels.compute_token_logits(hidden_states, tokens, self.float32_weight, self.mean_weight)

    def compute_top_logprobs(self, hidden_states: Tensor, logits: Tensor, k: int) -> TopLogprobs:
        """Return at least the top `k` tokens of `logits`, which came from `hidden_states`, in float32 accuracy."""
        if self.kernels.dtype == torch.float32:
            return TopLogprobs.from_summary(
                self.kernels.summarize_logits(logits, min(max(k, 2), self.shape.vocab_size))
            )
        summary = self.kernels.summarize_logits(logits, min(k + EXTRA_TOP_TOKENS, self.shape.vocab_size))
        return TopLogprobs.from_summary(self._refine_summary(hidden_states, summary))

    def _refine_summary(self, hidden_states: Tensor, summary: LogitsSummary) -> LogitsSummary:
        """Recompute the top logits of `summary` in float32, since half-precision logits tie, and correct its sums."""
        rounded_logits, tokens, sums = summary
        logits = self.compute_float32_logits(hidden_states, tokens).where(rounded_logits > MASKED_LOGPROB, MASKED_LOGIT)
        logits, order = logits.sort(dim=1, descending=True, stable=True)

        # The sums over the remaining tokens are relative to the rounded maximum, and must move to the exact one.
        exp_sum, first_moment, second_moment = (sums - compute_softmax_sums(rounded_logits - rounded_logits[:, :1])).T
        exp_sum = exp_sum.clamp(min=0)
        first_moment = first_moment.clamp(max=0)
        shift = rounded_logits[:, 0] - logits[:, 0]
        shifted_first_moment = first_moment + exp_sum * shift
        shifted_second_moment = second_moment + (first_moment + shifted_first_moment) * shift
        remaining = torch.stack([exp_sum, shifted_first_moment, shifted_second_moment], dim=1) * shift.exp()[:, None]
        return LogitsSummary(logits, tokens.gather(1, order), compute_softmax_sums(logits - logits[:, :1]) + remaining)
