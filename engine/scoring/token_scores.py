"""Turns the logits of a teacher-forced pass into the scores of the target tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lmextract.base import split_range

from ..constants import SCRATCH_BYTES
from ..device import ROUNDING_MARGIN
from ..executor.lm_head import LMHead, TopLogprobs
from ..executor.sampler import SAMPLING_BYTES_PER_TOKEN, find_top_p_threshold, get_top_k_logprobs
from ..job import ScoringRequest
from ..kernels.reference import TorchKernels
from ..metrics import EngineStats
from ..outputs import ScoreBounds, ScoredBatch, TokenScores
from ..sampling_params import SamplingParams

# A top-p set that lies within this many tokens is found without sorting the vocabulary.
TOP_P_SEARCH_SIZE = 50
FIXED_COLUMN_COUNT = 4  # Of `score_targets`, before the two columns of each sampling setting.


def get_required_top_k(samplings: Sequence[SamplingParams], vocab_size: int) -> int:
    """Return how many of each row's most probable tokens `score_targets` needs for `samplings`."""
    sizes = [
        params.get_effective_top_k(vocab_size) or (TOP_P_SEARCH_SIZE if params.top_p < 1 else 1) for params in samplings
    ]
    return min(max(sizes), vocab_size)


def score_hidden_states(
    head: LMHead, hidden_states: Tensor, targets: Tensor, samplings: Sequence[SamplingParams]
) -> Tensor:
    """Apply `head` to [rows, hidden_size] `hidden_states`, and return `score_targets` for the [rows, 1] `targets`."""
    vocab_size = head.shape.vocab_size
    logits = head.linear(hidden_states)
    top = head.compute_top_logprobs(hidden_states, logits, get_required_top_k(samplings, vocab_size))
    target_logits = head.compute_float32_logits(hidden_states, targets)
    return score_targets(top, logits[:, :vocab_size], targets, target_logits, samplings, head.kernels)


def score_targets(
    top: TopLogprobs,
    logits: Tensor,
    targets: Tensor,
    target_logits: Tensor,
    samplings: Sequence[SamplingParams],
    kernels: TorchKernels,
) -> Tensor:
    """Score [rows, 1] `targets`, whose float32 logits are `target_logits`, against `logits` and their `top` tokens.

    Return one float32 table, so that it takes one transfer. Its columns are the log-probability, the z-score, the
    argmax token, whether the target may be the argmax in float32, and then for each of `samplings` the probability of
    sampling the target and its upper bound in float32.
    """
    is_target = top.tokens == targets
    logprob = torch.where(
        is_target.any(dim=1), (top.logprobs * is_target).sum(dim=1), target_logits[:, 0] - top.log_normalizer
    ).clamp(max=0)
    margin = _get_rounding_margin(kernels)
    max_logprob = top.logprobs[:, 0]
    mean, mean_square = top.moments.T
    z_score = (logprob - max_logprob - mean) * (mean_square - mean * mean).clamp(min=1e-12).rsqrt()
    may_be_argmax = max_logprob - logprob < margin if margin else is_target[:, 0]
    tables = [torch.stack([logprob, z_score, top.tokens[:, 0].float(), may_be_argmax.float()], dim=1)]

    vocab_size = logits.shape[1]
    for params in samplings:
        if params.is_identity(vocab_size):
            probability = logprob.exp()
            upper_bound = 1 / (1 + (-logprob).clamp(max=80).expm1() * math.exp(-margin)) if margin else probability
            tables.append(torch.stack([probability, upper_bound], dim=1))
            continue
        row_bytes = SAMPLING_BYTES_PER_TOKEN * (params.get_effective_top_k(vocab_size) or vocab_size)
        chunks = [
            _compute_sampling_probability(top.select(rows), logits[rows], targets[rows], logprob[rows], params, kernels)
            for rows in split_range(len(logits), SCRATCH_BYTES // row_bytes)
        ]
        tables.append(torch.cat(chunks))
    return torch.hstack(tables)


def build_scored_batch(
    requests: list[ScoringRequest], scores: np.ndarray, stats: EngineStats, is_float32: bool
) -> ScoredBatch:
    """Unpack `scores`, the table of `score_targets` for the suffix tokens of `requests`, into a `ScoredBatch`."""
    logprob, z_score, argmax_token, may_be_argmax = scores[:, :FIXED_COLUMN_COUNT].T
    probabilities = scores[:, FIXED_COLUMN_COUNT::2]
    upper_bounds = scores[:, FIXED_COLUMN_COUNT + 1 :: 2]
    return ScoredBatch(
        example_ids=np.array([request.example_id for request in requests]),
        lengths=np.array([len(request.suffix) for request in requests]),
        verdicts=TokenScores(logprob, probabilities[:, 0], z_score, argmax_token.astype(np.int32)),
        bounds=ScoreBounds(may_be_argmax > 0, upper_bounds[:, 0]),
        work=stats,
        sampling_probabilities=probabilities,
        max_sampling_probabilities=upper_bounds,
        is_float32=is_float32,
    )


def _compute_sampling_probability(
    top: TopLogprobs, logits: Tensor, targets: Tensor, logprob: Tensor, params: SamplingParams, kernels: TorchKernels
) -> Tensor:
    """Return [rows, 2]: the probability of sampling each of `targets` under `params`, and its bound in float32.

    `logprob` holds the targets' own log-probabilities. A weight is a probability divided by the largest of its row.
    """
    top_k = params.get_effective_top_k(logits.shape[1])
    logprobs, tokens = get_top_k_logprobs(top, logits, top_k)
    max_logprob = top.logprobs[:, :1]
    # Over the whole vocabulary, float64 would take twice the time. MPS does not have it.
    dtype = torch.float64 if top_k and kernels.device.type != "mps" else torch.float32
    weights = (logprobs - max_logprob).to(dtype).div_(params.temperature).exp_()
    total = weights.sum(dim=1, keepdim=True)
    target_weight = (weights * (tokens == targets)).sum(dim=1, keepdim=True) if top_k else weights.gather(1, targets)

    threshold = torch.full_like(total, params.min_p)
    if params.top_p < 1:
        top_weights = weights if top_k else weights.gather(1, top.tokens)
        threshold = _search_top_p_threshold(weights, top_weights, total, params.top_p, kernels).clamp(min=params.min_p)
    is_truncated = params.top_p < 1 or params.min_p > 0
    kept_total = weights.where(weights >= threshold, 0).sum(dim=1, keepdim=True) if is_truncated else total
    probability = target_weight.where(target_weight >= threshold, 0) / kept_total

    margin = _get_rounding_margin(kernels)
    if not margin:
        return torch.hstack([probability, probability]).float()
    # In float32 the target may gain `margin` on every other token, which can also lift it over a cutoff.
    gain = math.exp(min(60, margin / params.temperature))
    max_weight = ((logprob[:, None] + margin - max_logprob).to(dtype) / params.temperature).clamp(max=60).exp()
    may_be_kept = max_weight >= (weights[:, -1:].clamp(min=params.min_p) if top_k else params.min_p)
    if params.top_p < 1:
        weight_above = weights.where(weights > max_weight, 0).sum(dim=1, keepdim=True)
        may_be_kept &= weight_above * (1 - params.top_p) <= (total - weight_above) * params.top_p * gain
    # Other tokens near a cutoff may drop out, so only the weight that is certain to stay competes with the target.
    min_kept_total = (total - target_weight + max_weight) * params.top_p
    if params.min_p > 0:
        safe_total = weights.where(weights >= params.min_p * gain, 0).sum(dim=1, keepdim=True)
        min_kept_total = torch.minimum(min_kept_total, max_weight + (safe_total - target_weight).clamp(min=0))
    upper_bound = (max_weight / min_kept_total).nan_to_num(0).clamp(0, 1).where(may_be_kept, 0)
    return torch.hstack([probability, torch.maximum(upper_bound, probability)]).float()


def _search_top_p_threshold(
    weights: Tensor, top_weights: Tensor, total: Tensor, top_p: float, kernels: TorchKernels
) -> Tensor:
    """Return [rows, 1] the smallest of each row's `weights` that lies in its top-p set.

    `top_weights` holds the largest weights in descending order, and `total` the sum of all. Only the rows whose set
    reaches beyond `top_weights` are sorted. Selecting those rows synchronizes with the device.
    """
    is_incomplete = top_weights.cumsum(dim=1) < top_p * total
    threshold = top_weights.gather(1, is_incomplete[:, :-1].sum(dim=1, keepdim=True))
    if top_weights.shape[1] < weights.shape[1]:
        rows = is_incomplete[:, -1].nonzero()[:, 0]
        if len(rows):
            threshold[rows] = find_top_p_threshold(weights[rows], top_p, kernels)
    return threshold


def _get_rounding_margin(kernels: TorchKernels) -> float:
    """Return how far, in nats, rounding in the dtype of `kernels` can put one token behind another."""
    return ROUNDING_MARGIN[str(kernels.dtype).removeprefix("torch.")]
