"""The scikit-learn estimators of the paper, and LightGBM. To add one, add an entry to `ESTIMATORS`."""

import math
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lmextract.base import split_range

MAX_DENSE_ELEMENTS = 2**23  # Per batch of a sparse matrix that is converted to a dense one.
MIN_PROBABILITY = 1e-300  # Keeps logarithms finite.


@dataclass(frozen=True)
class Estimator:
    """The specification of a scikit-learn classifier, whose class is imported on first use."""

    class_path: str
    parameters: dict[str, Any] = field(default_factory=dict)
    max_examples: float = math.inf

    def create_model(self) -> Any:
        """Import the classifier's class, and return an unfitted instance."""
        return pkgutil.resolve_name(self.class_path)(**self.parameters)

    def fit(self, features: Any, labels: np.ndarray) -> Any:
        """Return a new model, fitted on the dense or sparse matrix `features` and its binary `labels`."""
        return self.create_model().fit(features, labels)

    def predict(self, model: Any, features: Any) -> np.ndarray:
        """Return the positive class's log-probability for each row of `features`, or booleans if `model` has none."""
        if not hasattr(model, "predict_proba"):
            return model.predict(features) == 1
        return np.log(model.predict_proba(features)[:, 1].clip(min=MIN_PROBABILITY))


class NaiveBayesEstimator(Estimator):
    """Gaussian naive Bayes in batches. It needs dense input, and a dense TF-IDF matrix would take gigabytes."""

    def fit(self, features: Any, labels: np.ndarray) -> Any:
        """Return a new model, fitted incrementally on batches of `features` and their binary `labels`."""
        model = self.create_model()
        for rows, batch in _iter_dense_batches(features):
            model.partial_fit(batch, labels[rows], classes=[0, 1])
        model.var_ += 1e-9 * max(model.var_.max(), 1)  # The built-in smoothing would differ between batches.
        return model

    def predict(self, model: Any, features: Any) -> np.ndarray:
        """Return the log-probability of the positive class under `model` for each row of `features`."""
        return np.concatenate([model.predict_log_proba(batch)[:, 1] for _, batch in _iter_dense_batches(features)])


def _iter_dense_batches(features: Any) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield row ranges of the dense or sparse matrix `features`, each with its rows as a dense array."""
    row_count, column_count = features.shape
    for rows in split_range(row_count, MAX_DENSE_ELEMENTS // column_count):
        yield rows, features[rows] if isinstance(features, np.ndarray) else features[rows].toarray()


_SGD = "sklearn.linear_model.SGDClassifier"
ESTIMATORS = {
    "logistic": Estimator("sklearn.linear_model.LogisticRegression", {"max_iter": 10_000}),
    "sgd-huber": Estimator(_SGD, {"loss": "huber", "max_iter": 10_000, "random_state": 0}),
    "sgd-perceptron": Estimator(_SGD, {"loss": "perceptron", "max_iter": 10_000, "random_state": 0}),
    "svm": Estimator("sklearn.svm.SVC", max_examples=30_000),  # Its training time is quadratic.
    "naive-bayes": NaiveBayesEstimator("sklearn.naive_bayes.GaussianNB", {"var_smoothing": 0}),
    "gradient-boosting": Estimator("sklearn.ensemble.GradientBoostingClassifier", {"random_state": 0}),
    "lightgbm": Estimator("lightgbm.LGBMClassifier", {"deterministic": True, "force_col_wise": True, "verbosity": -1}),
}
