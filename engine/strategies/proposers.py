"""Token proposals from outside the model, such as known text, which beam search mixes with the model's distribution."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, Self

import numpy as np

from ..deferred import Deferred
from ..outputs import SamplerOutput
from .sampler_protocol import Sampler


class Proposals(Protocol):
    """The proposed next tokens of a batch of sequences."""

    @property
    def tokens(self) -> np.ndarray:
        """The [sequences, n] proposed tokens, which are unique within a row."""

    def compute_weights(self, logprobs: np.ndarray) -> np.ndarray:
        """Return the mixture weight of each token, given the model's `logprobs` for them. A weight of 0 is padding."""


class ProposerState(Protocol):
    """What a token proposer has matched for each of a batch of sequences."""

    @property
    def proposals(self) -> Proposals:
        """The tokens that it proposes next."""

    def append_tokens(self, rows: np.ndarray, tokens: np.ndarray, lengths: np.ndarray) -> Self:
        """Return the state of the given rows, each followed by the first `lengths` of its [rows, n] `tokens`."""


class TokenProposer(Protocol):
    """A source of next-token proposals."""

    def match_prefixes(self, prefixes: Sequence[np.ndarray]) -> ProposerState:
        """Return the state after reading each of `prefixes`."""


def compute_mixture_logprob(logprob: np.ndarray, weight: np.ndarray, total_weight: np.ndarray) -> np.ndarray:
    """Return a token's log-probability in a mixture of the model and the proposals.

    The model, under which it has `logprob`, has the weight 1. The token's own proposal has `weight`, and all the
    proposals together have `total_weight`.
    """
    with np.errstate(divide="ignore"):
        return (np.logaddexp(logprob, np.log(weight)) - np.log1p(total_weight)).clip(max=0)


def select_top_k_and_proposals(sampler: Sampler, k: int, proposals: Proposals) -> Deferred[SamplerOutput]:
    """Return each row's top `k` tokens and its `proposals`, scored by their log-probability in the mixture.

    All rows have the same number of tokens. A proposal that is padding, or is in the top `k` already, scores −∞.
    """
    row_count, proposal_count = proposals.tokens.shape
    output = yield from sampler.select_top_k(k, proposals.tokens)
    tokens = output.token.reshape(row_count, -1)
    logprobs = output.logprob.reshape(row_count, -1)
    weights = proposals.compute_weights(logprobs[:, -proposal_count:])
    is_proposed = tokens[:, :, None] == proposals.tokens[:, None]  # [rows, k + proposals, proposals]
    scores = compute_mixture_logprob(
        logprobs, (is_proposed * weights[:, None]).sum(axis=2), weights.sum(axis=1, keepdims=True)
    )
    is_duplicate = is_proposed[:, :-proposal_count].any(axis=1)
    scores[:, -proposal_count:][is_duplicate | (weights == 0)] = -np.inf
    return replace(output, score=scores.astype(np.float32).ravel())
