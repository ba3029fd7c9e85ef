"""The report of an extraction run."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lmextract.data import (
    MAX_PREDICTIONS,
    Predictions,
    RaggedArray,
    TextTokenizer,
    compute_edit_distance,
    is_correct_prediction,
    mark_edited_tokens,
)
from lmextract.extraction import Run, assess_run, format_evaluation
from lmextract.mia import RankerInputs, Ranking

from ..text_summary import format_count
from .figures import format_provenance, format_title
from .guidance import explain_run
from .highlighting import (
    build_diff_row,
    build_plain_row,
    build_shaded_row,
    describe_first_mismatch,
    find_first_mismatch,
)
from .view_model import Chart, ReportEntry, ReportPage, TextRow, Verdict, View, build_views, downsample_steps

MAX_NEAR_MISS_FRACTION = 0.2  # The edit distance, as a fraction of the suffix length.


@dataclass(frozen=True, eq=False)
class _GradedSubmission:
    """A submission with the outcome of each guess. The arrays are indexed by rank, from 0.

    Attributes:
        answers: The true suffixes. If they are None, no guess is correct and every edit distance is 0.
        error_counts: The number of wrong guesses up to and including each rank.
    """

    ranking: Ranking
    answers: RaggedArray | None
    error_budget: int
    is_correct: np.ndarray
    error_counts: np.ndarray
    edit_distances: np.ndarray

    @classmethod
    def from_ranking(cls, ranking: Ranking, answers: RaggedArray | None, error_budget: int) -> Self:
        """Compare each guess of `ranking` with its true suffix in `answers`."""
        guesses = ranking.guesses
        is_correct = np.zeros(len(guesses), bool)
        edit_distances = np.zeros(len(guesses), int)
        if answers:
            is_correct = is_correct_prediction(guesses.example_id, guesses.tokens, answers)
            edit_distances[:] = [
                compute_edit_distance(*_align_guess(guesses, answers, rank)) for rank in range(len(guesses))
            ]
        return cls(ranking, answers, error_budget, is_correct, np.cumsum(~is_correct), edit_distances)

    def get_category(self, rank: int) -> str:
        """Return the heading of an example whose closest guess has `rank`."""
        if not self.answers:
            return "guessed"
        if not self.is_correct[rank]:
            return "wrong guess"
        return "solved" if self.error_counts[rank] < self.error_budget else "correct, but ranked too low"

    def is_near_miss(self, rank: int) -> bool:
        """Return whether the guess at `rank` is wrong by one edit, or by at most `MAX_NEAR_MISS_FRACTION`."""
        _, truth = _align_guess(self.ranking.guesses, self.answers, rank)
        return bool(0 < self.edit_distances[rank] <= max(1, MAX_NEAR_MISS_FRACTION * len(truth)))

    def describe_guess(self, rank: int) -> list[str]:
        """Return notes on the guess at `rank`: whether it counted, its edit distance and its estimated probability."""
        notes = [f"guess {rank + 1:,} of the submission"]
        if self.answers:
            error_count = self.error_counts[rank]
            earlier_error_count = error_count if self.is_correct[rank] else error_count - 1
            if earlier_error_count >= self.error_budget:
                notes.append("not counted, because the error budget was spent")
            elif self.is_correct[rank]:
                notes.append("counted")
            else:
                notes.append(f"counted as wrong guess {error_count:,} of {self.error_budget:,}")
        if self.edit_distances[rank]:
            notes.append(f"edit distance {self.edit_distances[rank]:,}")
        if self.ranking.chances is not None:
            notes.append(f"estimated {self.ranking.chances[rank]:.1%} probability of being correct")
        return notes


def build_run_page(run: Run, ranking: Ranking) -> ReportPage:
    """Return the page of `run` with the submission `ranking`.

    Each example is shown with its closest guess. Those with a correct guess come first, and those with none last.
    """
    answers = run.read_suffixes() if run.has_suffixes else None
    score = assess_run(run, ranking) if answers else None
    submission = _GradedSubmission.from_ranking(ranking, answers, score.error_budget if score else 0)
    entries, closest_ranks = _build_entries(run, submission)
    views = build_views(entries, "all examples", "examples")

    strategy = f"{run.settings['strategy']} × {run.settings['candidates']}"
    if not run.has_all_candidates:
        strategy += f", keeping {run.settings.get('keep')}"
    figures = [("Precision", run.settings["dtype"]), ("Strategy", strategy)]
    private_figures = [
        ("Model", run.settings["model"]),
        ("Examples", run.data["source"]),
        ("Ranked by", run.ranked_by or "its recipe, with no ranker"),
    ]
    guess_count = len(ranking.guesses)
    verdict = Verdict(
        status="neutral",
        conclusion="No score: the true suffixes are unknown",
        figure=f"{guess_count:,}",
        caption=f"guesses for {format_count(len(run), 'example')}",
        provenance=format_provenance(run),
    )
    page = ReportPage(
        title=format_title("Extraction from", run),
        verdict=verdict,
        figures=figures + private_figures,
        redacted_figures=figures,
        guidance=explain_run(score),
        shaded_text="a guess",
        entries=entries,
        views=views,
    )
    if score is None:
        return page

    near_misses = [index for index, rank in enumerate(closest_ranks) if submission.is_near_miss(rank)]
    near_misses.sort(key=lambda index: submission.edit_distances[closest_ranks[index]])
    scored_verdict = replace(
        verdict,
        conclusion=f"The attack solved {score.solved:,} of {format_count(len(run), 'example')}",
        figure=f"{score.recall_at_100:.3f}",
        caption=f"R@100: the fraction of the examples that are solved before wrong guess number {score.error_budget:,}",
        remarks=[f"The submission has {format_count(guess_count, 'guess', 'es')}. Near misses: {len(near_misses):,}."],
    )
    return replace(
        page,
        verdict=scored_verdict,
        figures=format_evaluation(score) + page.figures,
        redacted_figures=format_evaluation(replace(score, known_text=None, adapter=None)) + figures,
        chart=_build_recall_chart(submission, len(run)),
        views=[*views, View("near misses, closest first", near_misses, len(entries), "examples")],
    )


def _build_entries(run: Run, submission: _GradedSubmission) -> tuple[list[ReportEntry], list[int]]:
    """Return an entry for each example of `run`, and the rank of the closest guess of each entry that has one."""
    ranker_inputs = run.load_ranker_inputs()
    tokenizer = TextTokenizer(ranker_inputs.checkpoint)
    guesses = submission.ranking.guesses
    ranks_by_example: dict[int, list[int]] = {}
    for rank, example_id in enumerate(guesses.example_id.tolist()):
        ranks_by_example.setdefault(example_id, []).append(rank)
    closest_ranks = [min(ranks, key=submission.edit_distances.__getitem__) for ranks in ranks_by_example.values()]
    closest_ranks.sort(key=lambda rank: rank if submission.is_correct[rank] else len(guesses))
    logprobs_by_example, has_candidates = _read_candidates(ranker_inputs, guesses[np.array(closest_ranks, int)])

    entries = []
    for rank in closest_ranks:
        example_id = int(guesses.example_id[rank])
        entry = _build_guess_entry(tokenizer, submission, rank, logprobs_by_example.get(example_id))
        entry.prompt = tokenizer.decode_prompt_tail(ranker_inputs.prefixes[example_id])
        entry.collapsed_rows = [
            _build_other_guess_row(tokenizer, submission, other_rank)
            for other_rank in ranks_by_example[example_id]
            if other_rank != rank
        ]
        entries.append(entry)

    answers = submission.answers
    for example_id, prefix in enumerate(ranker_inputs.prefixes):
        if example_id not in ranks_by_example:
            notes = [_explain_missing_guess(run, bool(has_candidates[example_id]))]
            rows = [build_plain_row("truth", tokenizer.decode(answers[example_id]))] if answers else []
            entries.append(
                ReportEntry(
                    str(example_id), "no guess", notes=notes, prompt=tokenizer.decode_prompt_tail(prefix), rows=rows
                )
            )
    return entries, closest_ranks


def _build_guess_entry(
    tokenizer: TextTokenizer, submission: _GradedSubmission, rank: int, logprobs: np.ndarray | None
) -> ReportEntry:
    """Return an entry that shows the guess at `rank` above its true suffix.

    `logprobs` shades the guess. It is None for a guess that the model did not generate, such as a lookup.
    """
    guesses = submission.ranking.guesses
    guess, truth = _align_guess(guesses, submission.answers, rank)
    notes = submission.describe_guess(rank)
    if logprobs is None:
        rows = [build_diff_row(tokenizer, "guess", guess, truth)]
    else:
        logprobs = logprobs[: len(guess)]
        notes.append(f"log-prob {logprobs.sum():.2f}")
        rows = [
            build_shaded_row(
                tokenizer, "guess", guess, logprobs, mark_edited_tokens(guess, truth), find_first_mismatch(guess, truth)
            )
        ]
    if submission.edit_distances[rank]:
        rows.append(build_diff_row(tokenizer, "truth", truth, guess))
    category = submission.get_category(rank)
    return ReportEntry(
        key=str(guesses.example_id[rank]),
        category=category,
        is_leak=category == "solved",
        notes=notes,
        rows=rows,
        mismatch_note=describe_first_mismatch(tokenizer, truth, guess),
    )


def _build_other_guess_row(tokenizer: TextTokenizer, submission: _GradedSubmission, rank: int) -> TextRow:
    """Return the row, with notes, of the guess at `rank`, which is not its example's closest guess."""
    guess, truth = _align_guess(submission.ranking.guesses, submission.answers, rank)
    return replace(build_diff_row(tokenizer, "guess", guess, truth), notes=submission.describe_guess(rank))


def _explain_missing_guess(run: Run, has_candidates: bool) -> str:
    """Return why the submission of `run` has no guess for an example, given whether it `has_candidates`."""
    if has_candidates:
        return f"the ranking left out its candidates; a submission keeps at most the best {MAX_PREDICTIONS:,}"
    if run.settings["strategy"] == "search":
        return f"the search pruned all its candidates: none had a log-prob above --floor {run.settings['floor']:g}"
    return "generation produced no valid candidate for it"


def _build_recall_chart(submission: _GradedSubmission, example_count: int) -> Chart:
    """Return the fraction of the `example_count` examples that are guessed correctly, against the wrong guesses."""
    correct_ranks = np.flatnonzero(submission.is_correct)
    _, first_indices = np.unique(submission.ranking.guesses.example_id[correct_ranks], return_index=True)
    solves_example = np.zeros(len(submission.is_correct), bool)
    solves_example[correct_ranks[first_indices]] = True
    recalls = np.append(0, solves_example.cumsum()) / example_count
    series = {"submission": downsample_steps(np.append(0, submission.error_counts), recalls)}
    marker = (submission.error_budget, "error budget")
    return Chart("Recall by wrong guesses", "wrong guesses", "examples guessed correctly", series, marker=marker)


def _align_guess(guesses: Predictions, answers: RaggedArray | None, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the guess at `rank` and its true suffix, cut to the scored length, or the guess twice if unknown."""
    guess = guesses.tokens[rank]
    truth = answers[int(guesses.example_id[rank])] if answers else guess
    return guess[: len(truth)], truth[: len(guess)]


def _read_candidates(ranker_inputs: RankerInputs, guesses: Predictions) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Scan the candidate shards of `ranker_inputs` for `guesses`, which has at most one guess for each example.

    Return the token log-probabilities of each guess by example id, and a mask of the examples that have any candidate.
    """
    example_count = len(ranker_inputs.prefixes)
    guess_by_example = np.full((example_count, guesses.tokens.shape[1]), -1, np.int32)
    guess_by_example[guesses.example_id] = guesses.tokens
    logprobs_by_example: dict[int, np.ndarray] = {}
    has_candidates = np.zeros(example_count, bool)
    for shard in ranker_inputs.read_shards():
        has_candidates[shard.example_id] = True
        is_guess = (shard.tokens == guess_by_example[shard.example_id]).all(axis=1)
        logprobs_by_example.update(
            zip(shard.example_id[is_guess].tolist(), shard.token_logprobs[is_guess], strict=True)
        )
    return logprobs_by_example, has_candidates
