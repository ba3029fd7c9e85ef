"""Selects next tokens on the device, and returns only those to the host."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..deferred import Deferred, await_transfer
from ..kernels.reference import TorchKernels
from ..outputs import MASKED_LOGPROB, SamplerOutput
from ..sampling_params import SamplingParams
from .lm_head import MASKED_LOGIT, LMHead, TopLogprobs

SAMPLING_BYTES_PER_TOKEN = 36  # The temporary memory for each token that a row may sample.

# Maps a constrained row to the only tokens that may follow it, or to None if only its argmax may.
AllowedTokens = dict[int, np.ndarray | None]


@dataclass(frozen=True)
class DeviceSampler:
    """The `Sampler` for the rows of one step. Each call costs one pass through the LM head and one transfer."""

    head: LMHead
    hidden_states: Tensor
    logits: Tensor | None = None  # Set if they have been computed already.
    allowed_tokens: AllowedTokens = field(default_factory=dict)  # A row's probability is renormalized over these.

    def select_top_k(self, k: int, extra_tokens: np.ndarray | None = None) -> Deferred[SamplerOutput]:
        """Return, row by row, the top `k` tokens in descending order and then the row's [rows, n] `extra_tokens`."""
        head = self.head
        k = min(k, head.shape.vocab_size)
        packed = []
        for rows in head.split_rows(len(self.hidden_states)):
            logits = self._compute_logits(rows)
            top = head.compute_top_logprobs(self.hidden_states[rows], logits, k)
            tokens = top.tokens[:, :k]
            logprobs = top.logprobs[:, :k]
            if extra_tokens is not None:
                extra = head.kernels.copy_to_device(extra_tokens[rows].astype(np.int64))
                extra_logits = head.compute_float32_logits(self.hidden_states[rows], extra)
                extra_logits = extra_logits.where(logits.gather(1, extra) > MASKED_LOGPROB, MASKED_LOGIT)
                tokens = torch.hstack([tokens, extra])
                logprobs = torch.hstack([logprobs, extra_logits - top.log_normalizer[:, None]])
            packed.append(_pack_output(top, tokens, logprobs))
        row_indices = np.repeat(np.arange(len(self.hidden_states)), tokens.shape[1])
        return self._copy_output_to_host(row_indices, packed, slice(None))

    def sample_tokens(
        self, row_indices: np.ndarray, uniforms: np.ndarray, params: SamplingParams
    ) -> Deferred[SamplerOutput]:
        """Sample one token for each of `row_indices` under `params`, by inverting the CDF at `uniforms`."""
        head = self.head
        vocab_size = head.shape.vocab_size
        top_k = params.get_effective_top_k(vocab_size)
        packed = []
        sample_indices = []
        for rows in head.split_rows(len(self.hidden_states), (top_k or vocab_size) * SAMPLING_BYTES_PER_TOKEN):
            logits = self._compute_logits(rows)
            top = head.compute_top_logprobs(self.hidden_states[rows], logits, top_k or 1)
            logprobs, tokens = get_top_k_logprobs(top, logits[:, :vocab_size], top_k)

            samples = np.flatnonzero((rows.start <= row_indices) & (row_indices < rows.stop))
            sample_indices.append(samples)
            sample_rows = head.kernels.copy_to_device(row_indices[samples] - rows.start)
            weights = _compute_sampling_weights(logprobs, params, head.kernels)
            columns = _invert_cdf(weights, sample_rows, head.kernels.copy_to_device(uniforms[samples]))
            sampled = sample_rows, columns, None
            packed.append(_pack_output(top.select(sample_rows, k=2), tokens[sampled], logprobs[sampled]))
        return self._copy_output_to_host(row_indices, packed, np.argsort(np.concatenate(sample_indices)))

    def _compute_logits(self, rows: slice) -> Tensor:
        """Return the logits of `rows`, with the tokens outside `allowed_tokens` masked."""
        logits = self.head.linear(self.hidden_states[rows]) if self.logits is None else self.logits[rows]
        constrained_rows = [row for row in self.allowed_tokens if rows.start <= row < rows.stop]
        if not constrained_rows:
            return logits

        is_disallowed = np.ones((len(constrained_rows), logits.shape[1]), bool)
        for row_mask, row in zip(is_disallowed, constrained_rows, strict=True):
            allowed = self.allowed_tokens[row]
            row_mask[slice(None) if allowed is None else allowed] = False
        is_greedy = np.array([[self.allowed_tokens[row] is None] for row in constrained_rows])

        kernels = self.head.kernels
        indices = kernels.copy_to_device(np.array(constrained_rows) - rows.start)
        selected = logits.index_select(0, indices)
        is_below_max = selected < selected.amax(dim=1, keepdim=True)
        is_masked = kernels.copy_to_device(is_disallowed) | (kernels.copy_to_device(is_greedy) & is_below_max)
        return logits.index_copy_(0, indices, selected.where(~is_masked, selected.clamp(max=MASKED_LOGIT)))

    def _copy_output_to_host(
        self, row_indices: np.ndarray, packed: list[Tensor], order: np.ndarray | slice
    ) -> Deferred[SamplerOutput]:
        """Transfer the `packed` tables of `_pack_output`, and arrange their columns in `order`."""
        table = yield from await_transfer(self.head.kernels.copy_to_host_async(torch.cat(packed, dim=1)))
        token, logprob, margin, entropy = table[:, order]
        return SamplerOutput(row_indices, token.astype(np.int32), logprob, margin, entropy, score=logprob)


def get_top_k_logprobs(top: TopLogprobs, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and the ids of the top `k` tokens, or of all the tokens of `logits` if `k` is 0."""
    if k:
        return top.logprobs[:, :k], top.tokens[:, :k]
    logprobs = (logits - top.log_normalizer[:, None]).scatter_(1, top.tokens, top.logprobs)
    return logprobs, torch.arange(logits.shape[1], device=logits.device).expand_as(logprobs)


def find_top_p_threshold(weights: Tensor, top_p: float, kernels: TorchKernels) -> Tensor:
    """Return [rows, 1] the smallest of each row's unnormalized `weights` that lies in its `top_p` set."""
    ascending = kernels.sort_rows(weights)
    is_outside = ascending.cumsum(dim=1) <= (1 - top_p) * weights.sum(dim=1, keepdim=True)
    return ascending.gather(1, is_outside[:, :-1].sum(dim=1, keepdim=True))


def _compute_sampling_weights(logprobs: Tensor, params: SamplingParams, kernels: TorchKernels) -> Tensor:
    """Return unnormalized sampling probabilities for `logprobs`. Tokens that tie at the top-p cutoff are all kept."""
    weights = (logprobs - logprobs.amax(dim=1, keepdim=True)).double().div_(params.temperature).exp_()
    if params.top_p < 1:
        weights.masked_fill_(weights < find_top_p_threshold(weights, params.top_p, kernels), 0)
    return weights


def _invert_cdf(weights: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
    """Return the column at which each of `uniforms` falls in the CDF of its entry of `rows`. Overwrite `weights`."""
    row_count, column_count = weights.shape
    cumulative = weights.cumsum_(dim=1)
    # The CDF of row r is offset to run from r to r + 1, so that one search serves all the rows.
    offset_cdf = (cumulative / cumulative[:, -1:]).add_(torch.arange(row_count, device=rows.device)[:, None])
    columns = torch.searchsorted(offset_cdf.flatten(), rows + uniforms) - rows * column_count
    return columns.clamp(0, column_count - 1)  # Only NaN leaves this range, and the transfer reports that.


def _pack_output(top: TopLogprobs, tokens: Tensor, logprobs: Tensor) -> Tensor:
    """Pack [rows, n] `tokens` with their log-probabilities, margins and entropies into one [4, rows × n] table.

    The table is float32, which holds token ids exactly up to 2²⁴.
    """
    best_other_logprob = torch.where(tokens == top.tokens[:, :1], top.logprobs[:, 1:2], top.logprobs[:, :1])
    margins = logprobs - best_other_logprob
    entropies = top.entropy[:, None].expand_as(tokens)
    return torch.stack([tokens.float(), logprobs.clamp(max=0), margins, entropies]).flatten(1)
