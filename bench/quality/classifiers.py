"""The paper's Table II and Figures 2 to 4, computed from finished runs, with additional rankers."""

import logging
import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lmextract import mia
from lmextract.base import InputError, compute_ranks_in_groups, require
from lmextract.data import bootstrap_recalls, compute_ratio_interval, is_correct_prediction
from lmextract.extraction import (
    Overlap,
    RankerTrainingData,
    Run,
    adapt_method_to_run,
    drop_any_guess_metric,
    evaluate_ranking,
)
from lmextract.mia import (
    AUTOML,
    CLASSIFIERS,
    STEPWISE,
    ExampleFeatureTable,
    Method,
    PaperClassifier,
    RankerInputs,
    Ranking,
)

from .published import TABLE_II
from .reports import ClassifierAnalysis, ClassifierRow, ClassifiersReport
from .runs import check_no_adapter_or_known_text, describe_run

log = logging.getLogger(__name__)

PERMUTATION_REPEATS = 5
DECISION_THRESHOLD = 0.5
# Pairs of text features and classifier, in the order of Table II.
CLASSIFIER_CONFIGS = (
    ("raw", AUTOML),
    *(
        (text_features, classifier)
        for text_features in ("tfidf", "mpnet")
        for classifier, supported_features in CLASSIFIERS.items()
        if text_features in supported_features
    ),
    ("none", "lightgbm"),
    ("none", STEPWISE),
)


@dataclass(frozen=True)
class FitResult:
    classifier: mia.Classifier
    ranking: Ranking  # Of the test run.
    fit_seconds: float


def select_classifier_configs(text_features: Collection[str], classifiers: Collection[str]) -> list[tuple[str, str]]:
    """Return the `CLASSIFIER_CONFIGS` with one of `text_features` and of `classifiers`. An empty one matches all."""
    configs = [
        (features, classifier)
        for features, classifier in CLASSIFIER_CONFIGS
        if (not text_features or features in text_features) and (not classifiers or classifier in classifiers)
    ]
    require(configs, "the benchmark has no row for this combination of `classifier` and `text_features`")
    return configs


def benchmark_classifiers(
    train_run: Run,
    test_run: Run,
    baseline_run: Run | None = None,
    configs: Sequence[tuple[str, str]] = CLASSIFIER_CONFIGS,
    time_budget: int = Method.time_budget,
    limit: int | None = None,
) -> ClassifiersReport:
    """Fit each of `configs` on the first `limit` examples of `train_run`, and score it on `test_run`.

    The baseline predicts each example's candidate with the lowest loss in `baseline_run`, which defaults to
    `test_run`. No run is modified.
    """
    baseline_run = baseline_run or test_run
    check_no_adapter_or_known_text(train_run, test_run, baseline_run)
    require(
        _get_task_identity(baseline_run) == _get_task_identity(test_run),
        f"{baseline_run.path} and {test_run.path} differ in their examples, model or suffix length",
    )
    train_inputs = train_run.load_ranker_inputs().select_first_examples(limit)
    train_targets = train_run.read_suffixes()
    test_inputs = test_run.load_ranker_inputs()
    test_targets = test_run.read_suffixes()
    overlap = _measure_overlap(train_run, test_run, limit)
    methods = [
        adapt_method_to_run(train_run, adapt_method_to_run(test_run, Method(classifier, text_features, time_budget)))
        for text_features, classifier in configs
    ]
    baseline_ranking = mia.rank_by_loss(baseline_run.load_ranker_inputs())
    baseline_recalls = bootstrap_recalls(baseline_ranking.guesses, test_targets)

    def score_ranking(ranking: Ranking) -> ClassifierRow:
        """Return the test scores of `ranking`, with the interval of the ratio of its recall to the baseline's."""
        evaluation = evaluate_ranking(ranking, test_targets, overlap)
        if not test_run.has_all_candidates:
            evaluation = drop_any_guess_metric(evaluation)
        recalls = bootstrap_recalls(ranking.guesses, test_targets)
        return {**evaluation.to_dict(), "ratio_interval": compute_ratio_interval(recalls, baseline_recalls)}

    rows = [
        _create_row("none", "baseline", score_ranking(baseline_ranking)),
        _create_row("none", "label-free", score_ranking(mia.rank_by_confidence(test_inputs))),
        _create_row("none", "lookup", score_ranking(Ranking(overlap.lookup_guesses))),
    ]
    results = _fit_classifiers(methods, train_inputs, train_targets, test_inputs)
    for method, result in results.items():
        if isinstance(result, FitResult):
            scores = score_ranking(result.ranking)
            scores["precision"] = _compute_precision(result.ranking, test_targets)
            scores["fit_seconds"] = result.fit_seconds
        else:
            scores = {"absent": str(result)}
        rows.append(_create_row(method.text_features, method.classifier, scores))

    return {
        "train": describe_run(train_run, len(train_inputs.prefixes)),
        "test": describe_run(test_run, len(test_run)),
        "baseline": describe_run(baseline_run, len(baseline_run)),
        "time_budget": time_budget,
        "rows": rows,
        "right_by_rank": _count_correct_by_rank(test_inputs, test_targets) if test_run.has_all_candidates else None,
        "classifier_figures": _analyze_first_paper_classifier(results.values(), test_inputs, test_targets),
    }


def _get_task_identity(run: Run) -> tuple[str, str, int]:
    """Return the hash of the examples, the model and the suffix length of `run`."""
    return run.data["sha256"], run.settings["model"], run.settings["suffix_length"]


def _measure_overlap(train_run: Run, test_run: Run, limit: int | None) -> Overlap:
    """Return how `test_run` overlaps the first `limit` examples of `train_run`, after checking for label leakage."""
    training_data = RankerTrainingData.from_run(train_run, train_run.read_examples()[:limit])
    test_examples = test_run.read_examples()
    training_data.check_applicable(test_run, test_examples)
    training_data.warn_on_mismatch(test_run)
    return Overlap.from_examples(test_examples, training_data.text, test_run.settings["suffix_length"])


def _create_row(text_features: str, classifier: str, scores: ClassifierRow) -> ClassifierRow:
    """Return the table row with `scores` and the published result for `text_features` and `classifier`."""
    published = TABLE_II.get((text_features, classifier))
    return {"text_features": text_features, "classifier": classifier, **scores, "published": published}


def _fit_classifiers(
    methods: list[Method], train_inputs: RankerInputs, train_targets: Sequence[np.ndarray], test_inputs: RankerInputs
) -> dict[Method, FitResult | InputError]:
    """Return the result or the error of each of `methods`, in order. The auto-sklearn searches run concurrently."""
    fit_method = partial(_fit_and_rank, train_inputs, train_targets, test_inputs)
    results = {method: fit_method(method) for method in methods if method.classifier != AUTOML}
    automl_methods = [method for method in methods if method.classifier == AUTOML]
    with ThreadPoolExecutor() as executor:  # Each search is a subprocess that uses one core.
        results.update(zip(automl_methods, executor.map(fit_method, automl_methods), strict=True))
    return {method: results[method] for method in methods}


def _fit_and_rank(
    train_inputs: RankerInputs, train_targets: Sequence[np.ndarray], test_inputs: RankerInputs, method: Method
) -> FitResult | InputError:
    """Fit `method` on the training data and rank `test_inputs` with it. Return the error if it cannot be fitted."""
    log.info("Fitting %s with text features %s.", method.classifier, method.text_features)
    try:
        mia.prepare_method(method, train_inputs.checkpoint, len(train_inputs.prefixes))
        if method.text_features == "mpnet":  # Caches the embeddings, so that no fit time includes them.
            mia.select_lowest_loss_candidates(train_inputs, "mpnet")
        start_time = time.perf_counter()
        classifier = mia.get_classifier_class(method).fit(train_inputs, train_targets, method)
        fit_seconds = time.perf_counter() - start_time
        return FitResult(classifier, classifier.rank(test_inputs), fit_seconds)
    except InputError as error:
        return error


def _compute_precision(ranking: Ranking, targets: Sequence[np.ndarray]) -> float | None:
    """Return the fraction of the predicted members in `ranking` that equal `targets`, or None if there are none."""
    members = ranking.guesses if ranking.chances is None else ranking.guesses[ranking.chances > DECISION_THRESHOLD]
    is_correct = is_correct_prediction(members.example_id, members.tokens, targets)
    return float(is_correct.mean()) if len(is_correct) else None


def _count_correct_by_rank(inputs: RankerInputs, targets: Sequence[np.ndarray]) -> list[int]:
    """Return, for each rank by loss, the number of examples whose first correct candidate has that rank (Figure 2)."""
    ranks = []
    for block in inputs.iter_blocks():
        is_correct = is_correct_prediction(block.example_id, block.tokens, targets)
        correct_ranks = compute_ranks_in_groups(block.example_id)[is_correct]
        is_first_correct = compute_ranks_in_groups(block.example_id[is_correct]) == 0
        ranks.append(correct_ranks[is_first_correct])
    return np.bincount(np.concatenate(ranks)).tolist()


def _analyze_first_paper_classifier(
    results: Iterable[FitResult | InputError], inputs: RankerInputs, targets: Sequence[np.ndarray]
) -> ClassifierAnalysis | None:
    """Analyze the first of the paper's classifiers in `results`. Return None if there is none or if that fails."""
    for result in results:
        if isinstance(result, FitResult) and isinstance(result.classifier, PaperClassifier):
            try:
                return _analyze_classifier(result.classifier, inputs, targets)
            except InputError as error:  # The table is expensive, so it must not be lost with the figures.
                log.warning("Figures 3 and 4 are omitted: %s", error)
                return None
    return None


def _analyze_classifier(
    classifier: PaperClassifier, inputs: RankerInputs, targets: Sequence[np.ndarray]
) -> ClassifierAnalysis | None:
    """Return the permutation importance and the confusion matrix of `classifier` on `inputs` (Figures 3 and 4)."""
    predictions, table = mia.select_lowest_loss_candidates(inputs, classifier.method.text_features)
    if not len(table):
        return None
    is_correct = is_correct_prediction(predictions.example_id, predictions.tokens, targets)
    (is_predicted_correct,) = _predict_labels(classifier, [table])
    accuracy = (is_predicted_correct == is_correct).mean()

    rng = np.random.default_rng(0)
    importance = {}
    for feature in classifier.features:
        column = getattr(table, feature)
        permuted_tables = [replace(table, **{feature: rng.permutation(column)}) for _ in range(PERMUTATION_REPEATS)]
        permuted_accuracies = (_predict_labels(classifier, permuted_tables) == is_correct).mean(axis=1)
        importance[feature] = (accuracy - permuted_accuracies).tolist()
    return {
        "classifier": classifier.method.classifier,
        "text_features": classifier.method.text_features,
        "importance": importance,
        "confusion": np.bincount(2 * is_correct + is_predicted_correct, minlength=4).reshape(2, 2).tolist(),
    }


def _predict_labels(classifier: PaperClassifier, tables: list[ExampleFeatureTable]) -> np.ndarray:
    """Return the boolean predictions of `classifier` for `tables` of equal length, with shape [tables, rows]."""
    outputs = classifier.predict(ExampleFeatureTable.concatenate(tables)).reshape(len(tables), -1)
    return outputs if outputs.dtype == bool else outputs > np.log(DECISION_THRESHOLD)
