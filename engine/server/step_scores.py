"""Converts the top log-probabilities that a server reports into the engine's token scores."""

from collections.abc import Sequence

import numpy as np
import torch

from ..executor.lm_head import TopLogprobs
from ..kernels.reference import TorchKernels
from ..sampling_params import SamplingParams
from ..scoring.token_scores import FIXED_COLUMN_COUNT, get_required_top_k, score_targets
from .protocol import TOP_LOGPROB_COUNT, UNKNOWN_TOKEN, Step

ABSENT_LOGIT = -1e4
LOGIT_COLUMN_COUNT = 1 + TOP_LOGPROB_COUNT  # Column 0 holds the target.


def score_steps(
    steps: Sequence[Step | None], targets: Sequence[int], samplings: Sequence[SamplingParams]
) -> np.ndarray:
    """Return the table of `score_targets` for the true tokens `targets`, from the server's `steps`.

    A log-probability that the server did not report is NaN, as is every z-score. Sampling is normalized over the
    reported tokens, which is exact for a `top_k` up to their number and an upper bound otherwise. A target that is not
    among them has sampling probability 0, unless it is the argmax.
    """
    logits = np.full((len(steps), LOGIT_COLUMN_COUNT), ABSENT_LOGIT, np.float32)
    logprobs = np.full(len(steps), np.nan, np.float32)
    argmax_tokens = np.full(len(steps), UNKNOWN_TOKEN)
    for row, (step, target) in enumerate(zip(steps, targets, strict=True)):
        argmax_tokens[row], reported = step or (UNKNOWN_TOKEN, {})
        logprobs[row] = reported.get(target, np.nan)
        logits[row, 0] = reported.get(target, 0 if argmax_tokens[row] == target else 2 * ABSENT_LOGIT)
        others = sorted((logprob for token, logprob in reported.items() if token != target), reverse=True)
        others = others[:TOP_LOGPROB_COUNT]
        logits[row, 1 : 1 + len(others)] = others

    kernels = TorchKernels(torch.device("cpu"), torch.float32)
    tensor = torch.from_numpy(logits)
    top = TopLogprobs.from_summary(kernels.summarize_logits(tensor, get_required_top_k(samplings, LOGIT_COLUMN_COUNT)))
    target_columns = torch.zeros((len(steps), 1), dtype=torch.int64)
    scores = score_targets(top, tensor, target_columns, tensor[:, :1], samplings, kernels).numpy()
    is_argmax = argmax_tokens == np.asarray(targets)
    scores[:, :FIXED_COLUMN_COUNT] = np.column_stack(
        [logprobs, np.full_like(logprobs, np.nan), argmax_tokens, is_argmax]
    )
    return scores
