"""The paper's membership inference: a classifier on the lowest-loss candidate of each example."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lmextract.base import wrap_errors
from lmextract.data import is_correct_prediction

from ..config import Method
from ..inputs import RankerInputs
from ..ranking import Ranking, require_both_classes
from .estimators import ESTIMATORS
from .table import ExampleFeatureTable, select_lowest_loss_candidates

# The types that skops may load in addition to its own safe list. None of them runs code that the file names.
TRUSTED_TYPES = [
    "collections.OrderedDict",
    "lightgbm.basic.Booster",
    "lightgbm.sklearn.LGBMClassifier",
    "scipy.sparse._csr.csr_matrix",
    "sklearn.tree._tree.Tree",
]


@dataclass(frozen=True, eq=False)
class PaperClassifier(ABC):
    """The base class of the classifiers that make one guess per example."""

    method: Method

    @property
    def features(self) -> list[str]:
        """The names of the input columns that the classifier uses."""
        return ["loss", "count"] if self.method.text_features == "none" else ["loss", "count", "prefix", "suffix"]

    @classmethod
    def fit(cls, ranker_inputs: RankerInputs, suffixes: Sequence[np.ndarray], method: Method) -> Self:
        """Fit the classifier on the lowest-loss candidates in `ranker_inputs`, labeled by the true `suffixes`."""
        guesses, table = select_lowest_loss_candidates(ranker_inputs, method.text_features)
        is_correct = is_correct_prediction(guesses.example_id, guesses.tokens, suffixes)
        require_both_classes(is_correct)
        return cls.fit_table(table, is_correct.astype(int), ranker_inputs.prefix_groups[guesses.example_id], method)

    def rank(self, ranker_inputs: RankerInputs) -> Ranking:
        """Rank the lowest-loss candidates in `ranker_inputs` by their predicted probability of being correct.

        A classifier without probabilities drops its predicted negatives, and ranks the rest by loss.
        """
        guesses, table = select_lowest_loss_candidates(ranker_inputs, self.method.text_features)
        predictions: np.ndarray = self.predict(table) if len(table) else np.zeros(0)
        if predictions.dtype == bool:
            return Ranking.from_scores(guesses[predictions], -table.loss[predictions])
        return Ranking.from_logprobs(guesses, predictions)

    @classmethod
    @abstractmethod
    def fit_table(cls, table: ExampleFeatureTable, labels: np.ndarray, groups: np.ndarray, method: Method) -> Self:
        """Fit `method` on `table` and its binary `labels`. Rows with the same prefix have equal `groups`."""

    @abstractmethod
    def predict(self, table: ExampleFeatureTable) -> np.ndarray:
        """Return the log-probability that each row of `table` is correct, or booleans if the model has none."""


@dataclass(frozen=True, eq=False)
class SklearnClassifier(PaperClassifier):
    """One of `ESTIMATORS`, on the standardized loss and count, and on embeddings or a TF-IDF of each text column."""

    scaler: Any  # A `StandardScaler` for the loss and the count.
    vocabularies: dict[str, tuple[str, np.ndarray]]  # For each text column: its words, one per line, and their IDF.
    model: Any = None

    @classmethod
    def fit_table(cls, table: ExampleFeatureTable, labels: np.ndarray, groups: np.ndarray, method: Method) -> Self:
        """Fit the preprocessing and the estimator of `method` on `table` and its `labels`. `groups` is unused."""
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.preprocessing import StandardScaler

        vocabularies = {}
        for name, texts in table.text_columns.items():
            with wrap_errors(f"cannot fit TF-IDF on the {name} texts", ValueError):
                vectorizer = TfidfVectorizer().fit(texts)
            vocabularies[name] = ("\n".join(vectorizer.get_feature_names_out()), vectorizer.idf_)
        classifier = cls(method, StandardScaler().fit(table.numeric_features[:, :2]), vocabularies)
        with wrap_errors(f"cannot fit {method.classifier}", ValueError):
            model = ESTIMATORS[method.classifier].fit(classifier._encode_features(table), labels)
        return replace(classifier, model=model)

    def predict(self, table: ExampleFeatureTable) -> np.ndarray:
        """Return the log-probability that each row of `table` is correct, or booleans if the model has none."""
        return ESTIMATORS[self.method.classifier].predict(self.model, self._encode_features(table))

    def to_artifacts(self) -> dict[str, bytes]:
        """Serialize the fitted state as the named binary parts of a ranker file."""
        import skops.io

        # skops stores the import path of each type, so this list must contain no class of lmextract.
        return {"skops": skops.io.dumps([self.scaler, self.vocabularies, self.model])}

    @classmethod
    def from_artifacts(cls, method: Method, artifacts: Mapping[str, bytes]) -> Self:
        """Restore a classifier that was fitted with `method` from the output of `to_artifacts`."""
        import skops.io

        scaler, vocabularies, model = skops.io.loads(artifacts["skops"], TRUSTED_TYPES)
        return cls(method, scaler, vocabularies, model)

    def _encode_features(self, table: ExampleFeatureTable) -> Any:
        """Convert `table` to the estimator's input matrix, which is sparse if it has TF-IDF columns."""
        from scipy import sparse
        from sklearn.feature_extraction.text import TfidfVectorizer

        numeric_features = table.numeric_features
        numeric_features[:, :2] = self.scaler.transform(numeric_features[:, :2])
        if not self.vocabularies:
            return numeric_features
        matrices = [numeric_features]
        for name, (words, idf) in self.vocabularies.items():
            vectorizer = TfidfVectorizer(vocabulary=words.split("\n"))
            vectorizer.idf_ = idf
            matrices.append(vectorizer.transform(table.text_columns[name]))
        return sparse.hstack(matrices, format="csr")
