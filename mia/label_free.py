"""Rankings that need no labels: by loss alone, or by a fixed linear model of the model's confidence."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from lmextract.data import Predictions, is_correct_prediction

from .calibration import compute_concentration, fit_calibration_weights, normalize_log_odds
from .inputs import RankerInputs
from .ngram_features import CrossExampleFeatures
from .paper.table import select_lowest_loss_candidates
from .ranking import Ranking, collect_top_guesses, require_both_classes
from .repeats import compute_repeat_fractions, compute_repeat_lengths

# The output of `lmextract bench confidence`, whose JSON has these keys. `docs/rankers.md` defines each feature.
CONFIDENCE_WEIGHTS = {
    "constant": 0.94,
    "logprob": 0.2,
    "duels": 0.92,
    "concentration": 2.27,
    "short_repeats": 1.49,
    "long_repeats": -3.53,
    "copied_loss": -0.49,
    "common": -1.78,
    "guessed_loss": 0.24,
    "contradicted_loss": -1.2,
}
FEATURE_STD = 3  # Features are scaled to this standard deviation during the fit, which sets the L2 penalty's strength.


def rank_by_loss(ranker_inputs: RankerInputs) -> Ranking:
    """Rank the lowest-loss candidate of each example by ascending loss, as the challenge's baseline does."""
    guesses, table = select_lowest_loss_candidates(ranker_inputs)
    return Ranking.from_scores(guesses, -table.loss)


def rank_by_confidence(ranker_inputs: RankerInputs, weights: Mapping[str, float] = CONFIDENCE_WEIGHTS) -> Ranking:
    """Rank all candidates by the sum of their confidence features times `weights`, normalized per example.

    The scores are not calibrated, so the ranking has no probabilities.
    """
    weight_vector = np.array([weights[name] for name in CONFIDENCE_WEIGHTS])
    scored_blocks = (
        (guesses, normalize_log_odds(guesses.example_id, features @ weight_vector))
        for guesses, features in _iter_confidence_features(ranker_inputs)
    )
    return Ranking.from_scores(*collect_top_guesses(scored_blocks))


def fit_confidence_weights(runs: Iterable[tuple[RankerInputs, Sequence[np.ndarray]]]) -> dict[str, float]:
    """Fit the weights of `rank_by_confidence` by maximum likelihood on `runs`, each paired with its true suffixes."""
    id_blocks = []
    feature_blocks = []
    label_blocks = []
    id_offset = 0
    for ranker_inputs, suffixes in runs:
        for guesses, features in _iter_confidence_features(ranker_inputs):
            id_blocks.append(id_offset + guesses.example_id)
            feature_blocks.append(features)
            label_blocks.append(is_correct_prediction(guesses.example_id, guesses.tokens, suffixes))
        id_offset += len(suffixes)

    example_ids = np.concatenate(id_blocks)
    order = np.argsort(example_ids, kind="stable")
    features = np.concatenate(feature_blocks)[order]
    is_correct = np.concatenate(label_blocks)[order]
    require_both_classes(is_correct)

    stds = features.std(axis=0)
    scales = FEATURE_STD / np.where(stds > 0, stds, 1)
    weights = fit_calibration_weights(example_ids[order], features * scales, is_correct, np.zeros(len(scales)))
    return dict(zip(CONFIDENCE_WEIGHTS, (weights * scales).round(2).tolist(), strict=True))


def _iter_confidence_features(ranker_inputs: RankerInputs) -> Iterator[tuple[Predictions, np.ndarray]]:
    """Yield each block's candidates, and their features as [candidates, features] in `CONFIDENCE_WEIGHTS` order."""
    cross_example_features = CrossExampleFeatures(ranker_inputs)
    for block in ranker_inputs.iter_blocks():
        losses = -block.token_scores
        repeat_lengths = compute_repeat_lengths(block, ranker_inputs.prefixes)
        short_repeats, long_repeats = compute_repeat_fractions(repeat_lengths)
        masks = cross_example_features.compute_masks(block)
        pairwise_logprobs = -np.logaddexp(0, -block.token_margins)  # Against the best alternative token alone.
        features = {
            "constant": np.ones(len(block)),
            "logprob": block.score,
            # Known text can give a high score to a token that the model finds unlikely.
            "duels": np.maximum(pairwise_logprobs, -losses).sum(axis=1),
            "concentration": compute_concentration(block.example_id, block.score),
            "short_repeats": short_repeats,
            "long_repeats": long_repeats,
            "copied_loss": (losses * (repeat_lengths[:, 1:] >= 2)).sum(axis=1),
            "common": masks.is_common.mean(axis=1),
            "guessed_loss": (losses * masks.is_predicted).sum(axis=1),
            "contradicted_loss": (losses.clip(max=0.5) * masks.is_contradicted).sum(axis=1),
        }
        yield (
            Predictions(block.example_id, block.tokens),
            np.column_stack([features[name] for name in CONFIDENCE_WEIGHTS]),
        )
