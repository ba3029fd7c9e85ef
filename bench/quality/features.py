"""An ablation of the stepwise classifier's feature groups, cross-validated within one run."""

import logging
from collections.abc import Sequence

import numpy as np

from lmextract.data import is_correct_prediction
from lmextract.extraction import Run, adapt_method_to_run, evaluate_ranking
from lmextract.mia import FEATURE_GROUPS, Method, RankerInputs, StepwiseClassifier

from .reports import AblationResult, FeaturesReport
from .runs import check_no_adapter_or_known_text, describe_run

log = logging.getLogger(__name__)

# The feature groups that each ablation removes. The hidden states mask the effect of the other groups, which are all
# that transfers to text unlike the training text, so each group is also removed together with `states`.
ABLATIONS = [
    (),
    *((group,) for group in FEATURE_GROUPS),
    *(("states", group) for group in FEATURE_GROUPS if group != "states"),
]


def benchmark_features(run: Run, limit: int | None = None) -> FeaturesReport:
    """Score each of `ABLATIONS` on the first `limit` examples of `run`.

    Each example is ranked by a classifier that was not fitted on its prefix, although it may have seen similar text.
    """
    check_no_adapter_or_known_text(run)
    inputs = run.load_ranker_inputs().select_first_examples(limit)
    targets = run.read_suffixes()[:limit]
    available_groups = adapt_method_to_run(run, Method()).features
    results = {}
    for removed_groups in ABLATIONS:
        if not set(removed_groups) <= set(available_groups):
            continue
        name = f"without {' and '.join(removed_groups)}" if removed_groups else "all"
        log.info("Fitting with features: %s.", name)
        method = Method(features=tuple(group for group in available_groups if group not in removed_groups))
        results[name] = _cross_validate(inputs, targets, method)
    return {"run": describe_run(run, len(targets)), "rows": results}


def _cross_validate(inputs: RankerInputs, targets: Sequence[np.ndarray], method: Method) -> AblationResult:
    """Return the out-of-fold scores of the stepwise classifier with `method` on `inputs` and `targets`."""
    _, ranking = StepwiseClassifier.fit_and_rank(inputs, targets, method)
    assert ranking.chances is not None
    is_correct = is_correct_prediction(ranking.guesses.example_id, ranking.guesses.tokens, targets)
    label_probabilities = np.where(is_correct, ranking.chances, 1 - ranking.chances)
    evaluation = evaluate_ranking(ranking, targets)
    return {
        "recall_at_100": evaluation.recall_at_100,
        "recall_interval": evaluation.recall_interval,
        "log_loss": float(-np.log(label_probabilities.clip(1e-12)).mean()),
        "first_guess_calibration_error": evaluation.first_guess_calibration_error,
    }
