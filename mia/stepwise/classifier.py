"""The stepwise classifier: the probability that each uncertain token is correct, given that all earlier ones are.

The product of these is the probability of the candidate. Every candidate therefore provides training labels up to its
first incorrect token, even in the many examples that have no correct candidate.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy

from lmextract.base import require
from lmextract.data import Predictions, count_correct_tokens, is_correct_prediction
from lmextract.engine import Candidates

from ..calibration import fit_calibration_weights, normalize_log_odds
from ..config import Method
from ..inputs import RankerInputs
from ..ranking import Ranking, collect_top_guesses, require_both_classes
from .feature_table import TokenFeatureTable, compute_log_odds
from .features import UNCERTAIN_TOKEN_COUNT
from .neighbors import NearestNeighborIndex
from .trees import fit_booster, load_booster, predict_corrections

FOLD_COUNT = 3
MAX_CALIBRATION_CANDIDATES = 100_000  # More would barely change the four calibration weights.
INITIAL_CALIBRATION_WEIGHTS = np.array([1.0, 1.0, 1.0, 0.0])  # For the columns of `_iter_log_odds_terms`.

# Maps a token table and its feature names to an additive correction of each token's prior log-odds.
CorrectionFunction = Callable[[TokenFeatureTable, list[str]], np.ndarray]


class TrainingSet(NamedTuple):
    """The uncertain tokens that follow only correct tokens, with each trie node included once."""

    table: TokenFeatureTable
    labels: np.ndarray  # Whether each token is correct.
    feature_names: list[str]
    is_correct: np.ndarray  # Whether each candidate is entirely correct.


@dataclass(frozen=True, eq=False)
class StepwiseClassifier:
    """Boosted trees that correct the probabilities of uncertain tokens, with a calibration of their product."""

    method: Method
    booster: Any  # A `lightgbm.Booster`.
    calibration_weights: np.ndarray
    neighbor_index: NearestNeighborIndex | None  # None without the feature group "states".

    @property
    def features(self) -> list[str]:
        """The names of the booster's input columns."""
        return self.booster.feature_name()

    @classmethod
    def fit(cls, ranker_inputs: RankerInputs, suffixes: Sequence[np.ndarray], method: Method) -> Self:
        """Fit the classifier on the candidates in `ranker_inputs`, labeled by the true `suffixes`."""
        return cls.fit_and_rank(ranker_inputs, suffixes, method, MAX_CALIBRATION_CANDIDATES)[0]

    @classmethod
    def fit_and_rank(
        cls, ranker_inputs: RankerInputs, suffixes: Sequence[np.ndarray], method: Method, max_candidates: float = np.inf
    ) -> tuple[Self, Ranking]:
        """Fit the classifier like `fit`, and also return the cross-validated ranking that it was calibrated on.

        That ranking covers a sample of examples with about `max_candidates` candidates. Folds are grouped by prefix.
        """
        training = _collect_training_set(ranker_inputs, suffixes, method)
        groups = training.table.prefix_group
        priors = training.table.prior_log_odds
        neighbor_index = None
        point_groups = None
        if "states" in method.features:
            neighbor_index, point_rows = NearestNeighborIndex.fit(training.table.hidden_states, training.labels)
            point_groups = groups[point_rows]
        features, names = _add_neighbor_features(training.table, training.feature_names, neighbor_index, point_groups)

        fold_boosters = {}
        for fold in range(FOLD_COUNT):
            in_training = groups % FOLD_COUNT != fold
            if in_training.any():
                labels = training.labels[in_training]
                fold_boosters[fold] = fit_booster(features[in_training], labels, priors[in_training], names)

        def predict_out_of_fold(table: TokenFeatureTable, feature_names: list[str]) -> np.ndarray:
            block_features, _ = _add_neighbor_features(table, feature_names, neighbor_index, point_groups)
            corrections = np.zeros(len(table))
            for fold, booster in fold_boosters.items():
                in_fold = table.prefix_group % FOLD_COUNT == fold
                corrections[in_fold] = predict_corrections(booster, block_features[in_fold])
            return corrections

        stride = 1 + int(len(training.is_correct) / max_candidates)
        sample = ranker_inputs.select_examples(ranker_inputs.prefix_groups // FOLD_COUNT % stride == 0)
        weights, ranking = _calibrate_and_rank(sample, suffixes, method, predict_out_of_fold)
        return cls(method, fit_booster(features, training.labels, priors, names), weights, neighbor_index), ranking

    def rank(self, ranker_inputs: RankerInputs) -> Ranking:
        """Rank all candidates in `ranker_inputs` by their calibrated probability of being correct."""

        def predict_scores(table: TokenFeatureTable, feature_names: list[str]) -> np.ndarray:
            features, names = _add_neighbor_features(table, feature_names, self.neighbor_index)
            require(names == self.features, "the ranker was fitted on features that differ from those of this release")
            return predict_corrections(self.booster, features)

        scored_blocks = (
            (guesses, normalize_log_odds(guesses.example_id, terms @ self.calibration_weights))
            for guesses, terms in _iter_log_odds_terms(ranker_inputs, self.method, predict_scores)
        )
        return Ranking.from_logprobs(*collect_top_guesses(scored_blocks))

    def to_artifacts(self) -> dict[str, bytes]:
        """Serialize the fitted state as the named binary parts of a ranker file."""
        artifacts = {
            "trees": self.booster.model_to_string().encode(),
            "calibration": safetensors.numpy.save({"weights": np.ascontiguousarray(self.calibration_weights)}),
        }
        if self.neighbor_index:
            artifacts["neighbours"] = self.neighbor_index.to_bytes()
        return artifacts

    @classmethod
    def from_artifacts(cls, method: Method, artifacts: Mapping[str, bytes]) -> Self:
        """Restore a classifier that was fitted with `method` from the output of `to_artifacts`."""
        has_neighbors = "states" in method.features
        neighbor_index = NearestNeighborIndex.from_bytes(artifacts["neighbours"]) if has_neighbors else None
        weights = safetensors.numpy.load(artifacts["calibration"])["weights"]
        return cls(method, load_booster(artifacts["trees"]), weights, neighbor_index)


def _collect_training_set(ranker_inputs: RankerInputs, suffixes: Sequence[np.ndarray], method: Method) -> TrainingSet:
    """Label the uncertain tokens in `ranker_inputs` by the true `suffixes`, up to each candidate's first error."""
    suffix_lengths = np.array([len(suffix) for suffix in suffixes])

    def label_block(block: Candidates) -> TrainingSet:
        """Return the training set of the candidates in `block`."""
        table, feature_names = TokenFeatureTable.from_candidates(block, ranker_inputs, method.features)
        length = block.tokens.shape[1]
        correct_lengths = count_correct_tokens(block.example_id, block.tokens, suffixes)
        last_labeled_positions = np.minimum(correct_lengths, suffix_lengths[block.example_id] - 1)
        candidate_indices = np.arange(len(table)) // min(UNCERTAIN_TOKEN_COUNT, length)
        rows = np.flatnonzero(table.position <= last_labeled_positions[candidate_indices])
        rows = rows[table[rows].find_unique_nodes()[0]]
        labels = table.position < correct_lengths[candidate_indices]
        return TrainingSet(table[rows], labels[rows], feature_names, correct_lengths == length)

    blocks = list(ranker_inputs.map_blocks(label_block))
    is_correct = np.concatenate([block.is_correct for block in blocks])
    require_both_classes(is_correct)
    table = TokenFeatureTable.concatenate([block.table for block in blocks])
    require(len(table), "no candidate is correct up to its first uncertain token; fit on more examples")
    labels = np.concatenate([block.labels for block in blocks])
    rows, _ = table.find_unique_nodes()
    return TrainingSet(table[rows], labels[rows], blocks[0].feature_names, is_correct)


def _add_neighbor_features(
    table: TokenFeatureTable,
    feature_names: list[str],
    neighbor_index: NearestNeighborIndex | None,
    point_groups: np.ndarray | None = None,
) -> tuple[np.ndarray, list[str]]:
    """Return the feature matrix of `table` and its column names, extended by distances from `neighbor_index`, if any.

    If `point_groups` gives the prefix group of each indexed point, a token is not compared with its own group.
    """
    if neighbor_index is None:
        return table.features, feature_names
    rows, node_indices = table.find_unique_nodes()
    groups = None if point_groups is None else (table.prefix_group[rows], point_groups)
    distances = neighbor_index.compute_distances(table.hidden_states[rows], groups)
    columns = [values[node_indices] for values in distances.values()]
    return np.column_stack([table.features, *columns]), [*feature_names, *distances]


def _calibrate_and_rank(
    ranker_inputs: RankerInputs, suffixes: Sequence[np.ndarray], method: Method, predict: CorrectionFunction
) -> tuple[np.ndarray, Ranking]:
    """Fit the calibration weights to the true `suffixes` under the corrections of `predict`, and rank with them."""
    guess_blocks, term_blocks = zip(*_iter_log_odds_terms(ranker_inputs, method, predict), strict=True)
    guesses = Predictions.concatenate(guess_blocks)
    order = np.argsort(guesses.example_id, kind="stable")
    guesses = guesses[order]
    terms = np.concatenate(term_blocks)[order]
    is_correct = is_correct_prediction(guesses.example_id, guesses.tokens, suffixes)
    weights = fit_calibration_weights(guesses.example_id, terms, is_correct, INITIAL_CALIBRATION_WEIGHTS)
    return weights, Ranking.from_logprobs(guesses, normalize_log_odds(guesses.example_id, terms @ weights))


def _iter_log_odds_terms(
    ranker_inputs: RankerInputs, method: Method, predict: CorrectionFunction
) -> Iterator[tuple[Predictions, np.ndarray]]:
    """Yield each block's candidates, and the [candidates, 4] terms whose weighted sum is their log-odds.

    With p as the joint probability of the uncertain tokens after the corrections of `predict`, the terms are log(p),
    -log(1 - p), the log-prob of the remaining tokens, and a constant.
    """

    def compute_terms(block: Candidates) -> tuple[Predictions, np.ndarray]:
        table, feature_names = TokenFeatureTable.from_candidates(block, ranker_inputs, method.features)
        shape = (len(block), min(UNCERTAIN_TOKEN_COUNT, block.tokens.shape[1]))
        token_losses = np.logaddexp(0, -table.prior_log_odds - predict(table, feature_names))
        joint_logprobs = -token_losses.reshape(shape).sum(axis=1).clip(min=1e-6)
        remaining_logprobs = block.score - table.logprob.reshape(shape).sum(axis=1)
        terms = [
            joint_logprobs,
            compute_log_odds(joint_logprobs) - joint_logprobs,
            remaining_logprobs,
            np.ones(len(block)),
        ]
        return Predictions(block.example_id, block.tokens), np.column_stack(terms)

    return ranker_inputs.map_blocks(compute_terms)
