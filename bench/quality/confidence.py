"""Refitting and cross-validation of the weights of the label-free ranking."""

from collections.abc import Sequence

from lmextract.data import score_predictions
from lmextract.extraction import Run
from lmextract.mia import CONFIDENCE_WEIGHTS, fit_confidence_weights, rank_by_confidence, rank_by_loss

from .reports import ConfidenceReport, RunRecalls
from .runs import check_no_adapter_or_known_text


def benchmark_confidence(runs: Sequence[Run]) -> ConfidenceReport:
    """Fit one set of weights on all `runs`, and score each run with weights that are fitted on the other runs."""
    check_no_adapter_or_known_text(*runs)
    datasets = [(run.load_ranker_inputs(), run.read_suffixes()) for run in runs]
    results: list[RunRecalls] = []
    for index, run in enumerate(runs):
        inputs, targets = datasets[index]
        rankings = {"likelihood": rank_by_loss(inputs), "shipped": rank_by_confidence(inputs)}
        other_datasets = datasets[:index] + datasets[index + 1 :]
        if other_datasets:
            rankings["fitted_on_others"] = rank_by_confidence(inputs, fit_confidence_weights(other_datasets))
        recalls = {
            name: score_predictions(ranking.guesses, targets).recall_at_100 for name, ranking in rankings.items()
        }
        results.append({"model": run.settings["model"], "source": run.data["source"], "recall_at_100": recalls})
    return {"weights": fit_confidence_weights(datasets), "shipped": CONFIDENCE_WEIGHTS, "runs": results}
