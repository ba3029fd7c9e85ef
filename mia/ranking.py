"""The output of every ranker: guesses in submission order."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from lmextract.base import require
from lmextract.data import MAX_PREDICTIONS, Predictions

PRUNING_FACTOR = 1.2  # Buffered guesses are pruned once they exceed this multiple of `MAX_PREDICTIONS`.


@dataclass(frozen=True, eq=False)
class Ranking:
    """Guesses in descending order of confidence, truncated to the size limit of a submission."""

    guesses: Predictions
    chances: np.ndarray | None = None  # The probability that each guess is correct, if the ranker estimates one.

    def __post_init__(self) -> None:
        object.__setattr__(self, "guesses", self.guesses[:MAX_PREDICTIONS])
        if self.chances is not None:
            object.__setattr__(self, "chances", self.chances[:MAX_PREDICTIONS])

    @classmethod
    def from_scores(cls, guesses: Predictions, scores: np.ndarray) -> Self:
        """Rank `guesses` by descending `scores`, which are not probabilities."""
        return cls(guesses[_argsort_descending(guesses, scores)])

    @classmethod
    def from_logprobs(cls, guesses: Predictions, logprobs: np.ndarray) -> Self:
        """Rank `guesses` by `logprobs`, the log-probabilities that they are correct."""
        order = _argsort_descending(guesses, logprobs)
        return cls(guesses[order], np.exp(logprobs[order]))


def collect_top_guesses(blocks: Iterable[tuple[Predictions, np.ndarray]]) -> tuple[Predictions, np.ndarray]:
    """Concatenate `blocks` of guesses and scores, keeping only the top `MAX_PREDICTIONS` to bound memory."""
    guess_blocks: list[Predictions] = []
    score_blocks: list[np.ndarray] = []
    for guesses, scores in blocks:
        guess_blocks.append(guesses)
        score_blocks.append(scores)
        if sum(map(len, score_blocks)) > PRUNING_FACTOR * MAX_PREDICTIONS:
            threshold = np.partition(np.concatenate(score_blocks), -MAX_PREDICTIONS)[-MAX_PREDICTIONS]
            for index, block_scores in enumerate(score_blocks):
                is_kept = ~(block_scores < threshold)  # This keeps NaN, so that it is reported later.
                guess_blocks[index] = guess_blocks[index][is_kept]
                score_blocks[index] = block_scores[is_kept]
    return Predictions.concatenate(guess_blocks), np.concatenate(score_blocks)


def require_both_classes(is_correct: np.ndarray) -> None:
    """Raise an InputError unless the training labels `is_correct` contain both true and false values."""
    require(
        0 < is_correct.sum() < len(is_correct),
        f"a ranker needs both correct and incorrect candidates, but {is_correct.sum()} of {len(is_correct)} are"
        " correct; fit on more examples",
    )


def _argsort_descending(guesses: Predictions, scores: np.ndarray) -> np.ndarray:
    """Return the indices of the top `MAX_PREDICTIONS` `scores`. Ties go by example id, so shard order has no effect."""
    require(not np.isnan(scores).any(), "the ranker gives NaN for these candidates; fit it on more varied examples")
    return np.lexsort((guesses.example_id, -scores))[:MAX_PREDICTIONS]
