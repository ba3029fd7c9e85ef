"""Beam search, and its two special cases: greedy decoding and search with a log-probability floor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmextract.base import ceil_div, compute_ranks_in_groups, mark_run_starts, require

from ..deferred import Deferred
from ..outputs import MASKED_LOGPROB
from ..sequences import SequenceBatch
from .base import MAX_CANDIDATES, DecodingContext, DecodingState, Strategy
from .proposers import ProposerState, select_top_k_and_proposals
from .sampler_protocol import Sampler


@dataclass(frozen=True)
class Greedy(Strategy):
    """Selects the argmax token at each step."""

    name = "greedy"
    supports_proposer = True

    candidates: int = 1

    def __post_init__(self) -> None:
        require(self.candidates == 1, f"greedy decoding gives one candidate, not `candidates={self.candidates}`")

    @property
    def top_token_count(self) -> int:
        return 1

    def create_state(self, context: DecodingContext) -> DecodingState:
        """Create the state of a beam search with one beam."""
        return _BeamSearchState(context, beam_width=1)


@dataclass(frozen=True)
class Beam(Strategy):
    """Keeps the `beams` most probable sequences at each step, and returns the best `candidates` of them."""

    name = "beam"
    supports_proposer = True

    beams: int | None = None  # It defaults to `candidates`.

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "beams", self.max_sequences)
        require(
            self.candidates <= self.max_sequences <= MAX_CANDIDATES,
            f"`beams` must be from `candidates` ({self.candidates}) to {MAX_CANDIDATES:,}, not {self.beams}",
        )

    @property
    def max_sequences(self) -> int:
        return self.candidates if self.beams is None else self.beams

    @property
    def top_token_count(self) -> int:
        return self.max_sequences

    def create_state(self, context: DecodingContext) -> DecodingState:
        """Create the state of a beam search with `beams` beams."""
        return _BeamSearchState(context, self.max_sequences)


@dataclass(frozen=True)
class Search(Beam):
    """A beam search that prunes each sequence whose log-probability falls below `floor`, so a prefix may get none.

    It also prunes a sequence that is more than `gap` behind the best of its prefix, so the beam is wide only where the
    model is uncertain.
    """

    name = "search"

    candidates: int = 2
    floor: float = -8.0
    gap: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(-math.inf < self.floor < 0, f"`floor` is a log-probability, so below 0 and finite, not {self.floor}")
        require(self.gap is None or 0 < self.gap < math.inf, f"`gap` must be above 0 and finite, not {self.gap}")

    @property
    def typical_step_tokens(self) -> int:
        return max(1, self.max_sequences // 4)

    def create_state(self, context: DecodingContext) -> DecodingState:
        """Create the state of a beam search that prunes by `floor` and `gap`."""
        return _BeamSearchState(context, self.max_sequences, self.floor, self.gap or math.inf)


class _BeamSearchState(DecodingState):
    """All the sequences of a request advance in the same step."""

    def __init__(
        self, context: DecodingContext, beam_width: int, floor: float = -math.inf, gap: float = math.inf
    ) -> None:
        self._beam_width = beam_width
        self._floor = floor
        self._gap = gap
        self._proposer = context.proposer
        self._proposer_state: ProposerState | None = None
        self._prompts = [np.zeros(1, np.int32)] * context.max_requests

    def add_requests(self, request_indices: np.ndarray, prompts: Sequence[np.ndarray]) -> None:
        """Store `prompts` at `request_indices`, and look up all running prompts in the proposer, if there is one."""
        for request_index, prompt in zip(request_indices, prompts, strict=True):
            self._prompts[request_index] = prompt
        if self._proposer:
            self._proposer_state = self._proposer.match_prefixes(self._prompts)

    def extend_sequences(self, sampler: Sampler, sequences: SequenceBatch) -> Deferred[SequenceBatch]:
        """Return the best children of each request's `sequences`, without those below the floor or beyond the gap."""
        if self._proposer_state:
            state = self._proposer_state.append_tokens(
                sequences.request_index, sequences.suffix, sequences.output_length
            )
            output = yield from select_top_k_and_proposals(sampler, self._beam_width, state.proposals)
        else:
            output = yield from sampler.select_top_k(self._beam_width)
        groups = mark_run_starts(sequences.request_index).cumsum() - 1  # The requests, numbered from 0.
        scores = sequences.score[output.row] + output.score
        selected = _select_top_k_per_group(groups, scores.reshape(len(sequences), -1), self._beam_width)

        selected_groups = groups[output.row[selected]]
        best_scores = np.full(groups[-1] + 1, -np.inf)
        np.maximum.at(best_scores, selected_groups, scores[selected])
        min_scores = np.maximum(self._floor, best_scores[selected_groups] - self._gap)
        is_kept = (scores[selected] > min_scores) & (output.logprob[selected] > MASKED_LOGPROB)
        return sequences.append_tokens(output[selected[is_kept]])


def _select_top_k_per_group(groups: np.ndarray, scores: np.ndarray, k: int) -> np.ndarray:
    """Return the ascending flat indices of the `k` largest [rows, n] `scores` in each of the rows' sorted `groups`.

    Among equal scores, the first is selected.
    """
    column_count = scores.shape[1]
    ranks = compute_ranks_in_groups(groups)
    padded = np.full((groups[-1] + 1, max(ranks.max() + 1, ceil_div(k, column_count)), column_count), -np.inf)
    padded[groups, ranks] = scores
    thresholds = np.partition(padded.reshape(len(padded), -1), -k, axis=1)[:, -k]
    indices = np.flatnonzero(scores >= thresholds[groups, None])  # A group has more than k only if some tie.
    index_groups = groups[indices // column_count]
    ranked = indices[np.lexsort((-scores.ravel()[indices], index_groups))]
    return np.sort(ranked[compute_ranks_in_groups(index_groups) < k])
