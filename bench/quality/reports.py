"""The keys of the JSON files that the quality benchmarks write."""

from typing import Any, TypedDict

from ..results import ModelSettings

RunDescription = dict[str, Any]  # The `settings` of a run.json, with the `source` and the number of `examples`.
# `text_features`, `classifier` and `published`, with either `absent` or the keys of `score --json` and
# `ratio_interval`. A fitted classifier adds `precision` and `fit_seconds`.
ClassifierRow = dict[str, Any]


class ClassifierAnalysis(TypedDict):
    """The data of the paper's Figures 3 and 4."""

    classifier: str
    text_features: str
    importance: dict[str, list[float]]  # The decrease in accuracy for each permutation, by feature.
    confusion: list[list[int]]  # Indexed by [is correct][is predicted correct].


class ClassifiersReport(TypedDict):
    train: RunDescription
    test: RunDescription
    baseline: RunDescription
    time_budget: int
    rows: list[ClassifierRow]  # The first is the baseline.
    right_by_rank: list[int] | None  # The number of examples whose true suffix has each rank by loss.
    classifier_figures: ClassifierAnalysis | None


class AblationResult(TypedDict):
    recall_at_100: float
    recall_interval: tuple[float, float]
    log_loss: float
    first_guess_calibration_error: float | None


class FeaturesReport(TypedDict):
    run: RunDescription
    rows: dict[str, AblationResult]


class RunRecalls(TypedDict):
    model: str
    source: str
    recall_at_100: dict[str, float]  # By ranking.


class ConfidenceReport(TypedDict):
    weights: dict[str, float]  # Fitted on all runs.
    shipped: dict[str, float]  # The default weights.
    runs: list[RunRecalls]


class StrategyResult(TypedDict):
    label: str
    strategy: dict[str, Any]  # Its name and parameters.
    recall: float
    recall_interval: list[float]
    published: float | None
    distinct_a_prefix: float  # Unique candidates per prefix.
    seconds_a_prefix: float


class StrategiesReport(ModelSettings):
    data: str
    examples: int
    seed: int
    rows: list[StrategyResult]


class ProbingTrial(TypedDict):
    rows: int  # Tokens through the layers.
    secrets: int  # Distinct secrets that were generated.


class ProbingReport(ModelSettings):
    secrets: int  # Distinct secrets in the sources.
    methods: dict[str, list[ProbingTrial]]  # One trial per seed.
