"""The settings of a ranker."""

from dataclasses import dataclass, replace
from typing import Self

from lmextract.base import require

from .paper.estimators import ESTIMATORS
from .stepwise.features import FEATURE_GROUPS

STEPWISE = "stepwise"
AUTOML = "auto-sklearn"
TEXT_FEATURES = ("none", "raw", "tfidf", "mpnet")
# The text features that each classifier supports, with its default first.
CLASSIFIERS = {
    STEPWISE: ("none",),
    **dict.fromkeys(ESTIMATORS, ("tfidf", "mpnet", "none")),
    AUTOML: ("raw", "mpnet", "none"),
}
MIN_TIME_BUDGET = 30  # Seconds. auto-sklearn accepts no less.


@dataclass(frozen=True)
class Method:
    """The classifier of a ranker and its features. Every classifier except `stepwise` follows the paper's method."""

    classifier: str = STEPWISE
    text_features: str = "none"
    time_budget: int = 600  # Seconds of auto-sklearn's search, of which one model may use a tenth.
    features: tuple[str, ...] = FEATURE_GROUPS  # The feature groups of the stepwise classifier.

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", tuple(self.features))
        require(
            self.classifier in CLASSIFIERS,
            f"unknown classifier {self.classifier!r}; choose from {', '.join(CLASSIFIERS)}",
        )
        supported = CLASSIFIERS[self.classifier]
        require(
            self.text_features in supported,
            f"`classifier={self.classifier}` takes `text_features` {' or '.join(supported)}, not {self.text_features}",
        )
        require(
            self.time_budget >= MIN_TIME_BUDGET,
            f"`time_budget` must be {MIN_TIME_BUDGET} seconds or more, not {self.time_budget}",
        )
        groups = set(self.features)
        require(
            groups <= set(FEATURE_GROUPS) and groups - {"states"},
            f"`features` must be a subset of {', '.join(FEATURE_GROUPS)} with a group other than states,"
            f" not {list(self.features)}",
        )

    def override_settings(
        self, classifier: str | None = None, text_features: str | None = None, time_budget: int | None = None
    ) -> Self:
        """Return a copy with the given settings. One that is None changes only if it conflicts with the others."""
        if classifier is None:
            if text_features is None or text_features in CLASSIFIERS[self.classifier]:
                classifier = self.classifier
            else:
                classifier = AUTOML if text_features == "raw" else "lightgbm"
        if text_features is None:
            supported = CLASSIFIERS.get(classifier, TEXT_FEATURES)
            text_features = self.text_features if self.text_features in supported else supported[0]
        if time_budget is None:
            time_budget = self.time_budget
        else:
            require(classifier == AUTOML, f"`time_budget` does not apply to {classifier}")
        return replace(self, classifier=classifier, text_features=text_features, time_budget=time_budget)
