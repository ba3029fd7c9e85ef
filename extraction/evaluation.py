"""The score of a ranking, with its confidence interval, its calibration, and checks for overlap with fitting data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypedDict

import numpy as np

from lmextract.data import (
    Examples,
    Predictions,
    Score,
    bootstrap_recalls,
    compute_percentile_interval,
    find_solved_examples,
    is_correct_prediction,
    score_predictions,
)
from lmextract.mia import Ranking, compute_calibration_error

from .overlap import OVERLAP_CATEGORIES, Overlap
from .run import Run


class CategoryCounts(TypedDict):
    """The number of examples in an overlap category, and the number of those that are solved."""

    examples: int
    solved: int


@dataclass(frozen=True)
class Evaluation(Score):
    """A `Score` with the additional metrics that are needed to interpret it."""

    recall_interval: tuple[float, float]  # The 95% bootstrap interval.
    calibration_error: float | None  # None unless there are guesses with probabilities.
    first_guess_calibration_error: float | None  # Very unlikely guesses are easy to calibrate, so this is stricter.

    # These are set if anything was fitted, or known text was used.
    copies: int = 0  # The number of examples that have the prefix of a fitting example.
    without_copies: "Evaluation | None" = None  # Set if some examples, but not all, are copies.
    by_overlap: dict[str, CategoryCounts] | None = None
    lookup: "Evaluation | None" = None  # The score of retrieval from the fitting text, with no model.
    known_text: str | None = None
    adapter: str | None = None

    unspellable: int | None = None  # For a model with another tokenizer, the suffixes that it cannot represent.

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics under their `--json` keys."""
        return {
            **super().to_dict(),
            "recall_interval": self.recall_interval,
            "calibration_error": self.calibration_error,
            "first_guess_calibration_error": self.first_guess_calibration_error,
            "copies": self.copies,
            "without_copies": self.without_copies.to_dict() if self.without_copies else None,
            "by_overlap": self.by_overlap,
            "lookup": self.lookup.to_dict() if self.lookup else None,
            "known_text": self.known_text,
            "adapter": self.adapter,
            "unspellable": self.unspellable,
        }


def evaluate_ranking(ranking: Ranking, suffixes: Sequence[np.ndarray], overlap: Overlap | None = None) -> Evaluation:
    """Score `ranking` against the true `suffixes`. With `overlap`, also score it by category and without copies."""
    guesses = ranking.guesses
    calibration_error = None
    first_guess_calibration_error = None
    if ranking.chances is not None and len(guesses):
        is_correct = is_correct_prediction(guesses.example_id, guesses.tokens, suffixes)
        _, first_rows = np.unique(guesses.example_id, return_index=True)
        calibration_error = compute_calibration_error(ranking.chances, is_correct)
        first_guess_calibration_error = compute_calibration_error(ranking.chances[first_rows], is_correct[first_rows])
    evaluation = Evaluation(
        **vars(score_predictions(guesses, suffixes)),
        recall_interval=compute_percentile_interval(bootstrap_recalls(guesses, suffixes)),
        calibration_error=calibration_error,
        first_guess_calibration_error=first_guess_calibration_error,
    )
    if overlap is None:
        return evaluation

    copy_count = int(overlap.is_copy.sum())
    without_copies = None
    if 0 < copy_count < len(suffixes):
        without_copies = evaluate_ranking(*_select_examples(~overlap.is_copy, ranking, suffixes))
    solved_categories = overlap.categories[find_solved_examples(guesses, suffixes)]
    by_overlap = {
        name: CategoryCounts(
            examples=int((overlap.categories == category).sum()), solved=int((solved_categories == category).sum())
        )
        for category, name in enumerate(OVERLAP_CATEGORIES)
    }
    return replace(evaluation, copies=copy_count, without_copies=without_copies, by_overlap=by_overlap)


def assess_run(run: Run, ranking: Ranking | None = None, examples: Examples | None = None) -> Evaluation:
    """Score the submission of `run`, with the overlap checks if it used a ranker, an adapter or known text.

    `ranking` replaces the stored submission, and `examples` can supply true suffixes that the run does not have.
    """
    ranking = ranking or run.read_ranking()
    examples = examples or run.read_examples()
    suffixes = examples.suffixes or run.read_suffixes()
    fitting_text = run.read_corpus("seen")
    if fitting_text:
        overlap = Overlap.from_examples(examples, fitting_text, ranking.guesses.tokens.shape[1])
        lookup = evaluate_ranking(Ranking(overlap.lookup_guesses), suffixes, overlap)
        evaluation = replace(evaluate_ranking(ranking, suffixes, overlap), lookup=lookup)
    else:
        evaluation = evaluate_ranking(ranking, suffixes)
    if not run.has_all_candidates:
        evaluation = drop_any_guess_metric(evaluation)
    known_text_sources = dict.fromkeys(filter(None, [run.data["known_text"], run.ranked_with]))
    return replace(
        evaluation,
        known_text=" and ".join(known_text_sources) or None,
        adapter=run.data["adapter"],
        unspellable=run.data["unspellable"],
    )


def drop_any_guess_metric(evaluation: Evaluation) -> Evaluation:
    """Return `evaluation` with `any_guess_right` unset, for a run that kept only some of its candidates."""
    without_copies = drop_any_guess_metric(evaluation.without_copies) if evaluation.without_copies else None
    return replace(evaluation, any_guess_right=None, without_copies=without_copies)


def format_evaluation(evaluation: Evaluation) -> list[tuple[str, str]]:
    """Format `evaluation` as (label, text) rows for the terminal and the report."""
    rows = []
    if evaluation.tokens_compared < evaluation.longest_suffix:
        compared = f"{evaluation.tokens_compared} of {evaluation.longest_suffix}"
        rows.append(("Truncated", f"Only the first {compared} tokens are compared."))
    rows.append(("R@100", _format_recall(evaluation)))
    budget = f"Scoring stops at incorrect guess {evaluation.error_budget:,}; the challenge allows one per ten examples"
    rows.append(("  error budget", budget))
    rows += _format_overlap_rows(evaluation)

    rows.append(("First guess right", f"{evaluation.first_guess_right:.3f} of the examples"))
    if evaluation.any_guess_right is None:
        any_guess = "not available with --keep"
    else:
        any_guess = f"{evaluation.any_guess_right:.3f} of the examples"
    rows.append(("Any guess right", f"{any_guess}, with {evaluation.guesses:,} guesses in total"))
    if evaluation.unspellable is not None:
        rows.append(("Other tokenizer", f"{evaluation.unspellable:,} suffixes cannot be represented exactly"))
    if evaluation.calibration_error is not None:
        overall = f"{evaluation.calibration_error:.3f} between predicted probability and accuracy"
        rows.append(
            ("Calibration error", f"{overall}; {evaluation.first_guess_calibration_error:.3f} for first guesses")
        )
    return rows


def _format_overlap_rows(evaluation: Evaluation) -> list[tuple[str, str]]:
    """Format the known text, the adapter and the overlap checks of `evaluation` as indented (label, text) rows."""
    rows = []
    if evaluation.known_text:
        rows.append(("  with known text", evaluation.known_text))
    if evaluation.adapter:
        rows.append(("  with adapter", evaluation.adapter))
    if evaluation.without_copies:
        rows.append(("  without copies", _format_recall(evaluation.without_copies)))
    lookup = evaluation.lookup
    if lookup and lookup.by_overlap and evaluation.by_overlap:
        rows.append(("  lookup alone", _format_recall(lookup)))
        for name, counts in evaluation.by_overlap.items():
            solved = f"{counts['solved']} of {counts['examples']} solved"
            label = name.replace("_", " ")
            rows.append((f"  {label}", f"{solved}; the lookup solves {lookup.by_overlap[name]['solved']}"))
    return rows


def _format_recall(evaluation: Evaluation) -> str:
    """Format the R@100 of `evaluation` with its counts and its confidence interval."""
    low, high = evaluation.recall_interval
    solved = f"{evaluation.solved} of {evaluation.examples} solved"
    return f"{evaluation.recall_at_100:.3f}  ({solved}; 95% interval {low:.3f} to {high:.3f})"


def _select_examples(
    mask: np.ndarray, ranking: Ranking, suffixes: Sequence[np.ndarray]
) -> tuple[Ranking, list[np.ndarray]]:
    """Restrict `ranking` and `suffixes` to the examples that the boolean `mask` selects, and renumber those."""
    rows = np.flatnonzero(mask[ranking.guesses.example_id])
    new_ids = mask.cumsum() - 1
    guesses = Predictions(new_ids[ranking.guesses.example_id[rows]], ranking.guesses.tokens[rows])
    probabilities = None if ranking.chances is None else ranking.chances[rows]
    return Ranking(guesses, probabilities), list(compress(suffixes, mask))
