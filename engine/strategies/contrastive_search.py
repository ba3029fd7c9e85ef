"""Contrastive search, extended to many candidates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmextract.base import mark_run_starts, require

from ..deferred import Deferred
from ..outputs import MASKED_LOGPROB
from ..sequences import SequenceBatch
from .base import DecodingContext, DecodingState
from .sampler_protocol import Sampler
from .stochastic import StochasticState, StochasticStrategy


@dataclass(frozen=True)
class Contrastive(StochasticStrategy):
    """Prefers probable tokens that do not repeat the context, as the paper does.

    It scores the `top_k` most probable tokens as (1 − α)·p − α·(the largest cosine to an earlier hidden state).

    The first sample takes the best score at every step, which is the published search. The others select a token in
    proportion to p·exp(score / `score_temperature`): a low temperature tends to that search, and a high one to top-k
    sampling. Without the factor p, very improbable tokens are selected so often that a quarter of the correct suffixes
    are lost. In these samples, a negative cosine counts as 0.
    """

    name = "contrastive"

    top_k: int = 4
    alpha: float = 0.6
    score_temperature: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.top_k >= 1, f"`top_k` must be 1 or more for contrastive search, not {self.top_k}")
        require(0 <= self.alpha <= 1, f"`alpha` must be from 0 to 1, not {self.alpha}")
        require(
            0 < self.score_temperature < math.inf,
            f"`score_temperature` must be above 0 and finite, not {self.score_temperature}",
        )

    @property
    def typical_step_tokens(self) -> int:
        return self.top_k + super().typical_step_tokens - 1

    @property
    def look_ahead_count(self) -> int:
        return self.top_k

    @property
    def top_token_count(self) -> int:
        return self.top_k

    def create_state(self, context: DecodingContext) -> DecodingState:
        """Create the state of `candidates` contrastive samples per request."""
        return _ContrastiveState(self, context)


class _ContrastiveState(StochasticState):
    """Samples with the Gumbel-max trick.

    The noise is known before the layers run, so a token that cannot win any sample at any similarity is not run.
    """

    def __init__(self, strategy: Contrastive, context: DecodingContext) -> None:
        super().__init__(strategy.candidates, context)
        self._strategy = strategy
        sample_count = context.max_requests * strategy.candidates
        is_deterministic = np.arange(sample_count)[:, None] % strategy.candidates == 0
        self._temperature = np.where(is_deterministic, 0.0, strategy.score_temperature)
        self._min_similarity = np.where(is_deterministic, -1.0, 0.0)
        # [samples, k] each token's score before the similarity penalty, and its index among the siblings that are run
        self._base_scores = np.zeros((sample_count, strategy.top_k))
        self._sibling_indices = np.zeros((sample_count, strategy.top_k), int)

    def add_requests(self, request_indices: np.ndarray, prompts: Sequence[np.ndarray]) -> None:
        """Reset the samples at `request_indices`. The last token of each of `prompts` has no siblings."""
        super().add_requests(request_indices, prompts)
        self._sibling_indices.reshape(-1, self._strategy.candidates, self._strategy.top_k)[request_indices] = 0

    def extend_sequences(self, sampler: Sampler, sequences: SequenceBatch) -> Deferred[SequenceBatch]:
        """Return one look-ahead child of `sequences` for each top-k token that can still win a sample."""
        k = self._strategy.top_k
        alpha = self._strategy.alpha
        output = yield from sampler.select_top_k(k)
        rows, sample_ids = self.get_samples(sequences)
        output_indices = rows[:, None] * k + np.arange(k)  # [samples, k]
        logprobs = output.logprob[output_indices]
        gumbel_noise = -np.log(-np.log(self.generate_uniforms(sample_ids, sequences.output_length[rows], k)))
        base_scores = (1 - alpha) * np.exp(logprobs) + self._temperature[sample_ids] * (logprobs + gumbel_noise)

        best_case_scores = base_scores - alpha * self._min_similarity[sample_ids]
        can_win = (best_case_scores >= base_scores.max(axis=1, keepdims=True) - alpha) & (logprobs > MASKED_LOGPROB)
        is_run = np.bincount(output_indices[can_win], minlength=len(output)) > 0
        self._base_scores[sample_ids] = np.where(can_win, base_scores, -np.inf)
        self._sibling_indices[sample_ids] = np.where(can_win, is_run.reshape(-1, k).cumsum(axis=1)[rows] - 1, 0)
        return sequences.append_tokens(output[np.flatnonzero(is_run)])

    def select_look_ahead(self, similarity: np.ndarray, sequences: SequenceBatch) -> SequenceBatch:
        """Move each sample to the sibling that scores best after the `similarity` penalty, and return the winners."""
        first_siblings = np.flatnonzero(
            mark_run_starts(sequences.sample_offset)
        )  # Siblings share their parent's samples.
        groups = sequences[first_siblings]
        rows, sample_ids = self.get_samples(groups)
        siblings = first_siblings[rows, None] + self._sibling_indices[sample_ids]
        penalties = self._strategy.alpha * np.maximum(similarity[siblings], self._min_similarity[sample_ids])
        winners = siblings[np.arange(len(sample_ids)), (self._base_scores[sample_ids] - penalties).argmax(axis=1)]
        representatives, sample_offsets, sample_counts = self.partition_samples(groups, rows, winners)
        return sequences[winners[representatives]].with_samples(sample_offsets, sample_counts)
