"""Converts the completions of another inference engine into this engine's outputs."""

from typing import NamedTuple

import numpy as np

from lmextract.base import ProgressCallback

from .job import GenerationJob
from .metrics import EngineStats
from .outputs import PROJECTION_SIZE, AlternativeTokens, Batch, Candidates
from .strategies import GreedyWithAlternatives
from .unique_prefixes import UniquePrefixes


class ExternalCompletion(NamedTuple):
    """One suffix that another engine has generated."""

    tokens: list[int]
    top_logprobs: list[dict[int, float]]  # For each step, those of the top tokens and of the selected one.


def build_batch(
    job: GenerationJob,
    unique_prefixes: UniquePrefixes,
    completions: list[list[ExternalCompletion]],
    on_progress: ProgressCallback,
) -> Batch:
    """Return the batch of `job` for the `completions` of each of `unique_prefixes`, and report it to `on_progress`."""
    candidates = Candidates.concatenate(
        [
            _build_candidate(prefix_index, completion)
            for prefix_index, prefix_completions in enumerate(completions)
            for completion in prefix_completions
        ]
    )
    example_ids = np.sort(unique_prefixes.example_ids)
    stats = EngineStats(token_count=candidates.tokens.size)
    on_progress(len(example_ids), stats.token_count)
    candidates = candidates.merge_duplicates(recount=True).select_best_candidates(job.strategy.max_outputs)
    alternatives = None
    if isinstance(job.strategy, GreedyWithAlternatives):
        greedy_completions = [prefix_completions[0] for prefix_completions in completions]
        alternatives = _build_alternatives(greedy_completions, job.strategy.alternative_count)
        alternatives = unique_prefixes.expand_to_examples(alternatives)
    return Batch(example_ids, unique_prefixes.expand_to_examples(candidates), stats, alternatives)


def _build_alternatives(completions: list[ExternalCompletion], alternative_count: int) -> AlternativeTokens:
    """Return the best `alternative_count` unselected tokens at each step of one greedy completion per prefix."""
    shape = len(completions), len(completions[0].tokens), alternative_count
    alternatives = AlternativeTokens(
        np.arange(len(completions)), np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32)
    )
    for prefix_index, completion in enumerate(completions):
        for step, (selected, top) in enumerate(zip(completion.tokens, completion.top_logprobs, strict=True)):
            others = sorted(((logprob, token) for token, logprob in top.items() if token != selected), reverse=True)
            for rank, (logprob, token) in enumerate(others[:alternative_count]):
                alternatives.tokens[prefix_index, step, rank] = token
                alternatives.logprobs[prefix_index, step, rank] = logprob
    return alternatives


def _build_candidate(prefix_index: int, completion: ExternalCompletion) -> Candidates:
    """Convert `completion` into a table of one candidate, whose example id is `prefix_index`."""
    steps = list(zip(completion.tokens, completion.top_logprobs, strict=True))
    logprobs = np.array([[top[selected] for selected, top in steps]], np.float32)
    if not np.isfinite(logprobs).all():
        raise FloatingPointError("the model gave NaN or infinity: run it in bfloat16 or float32")
    best_other_logprobs = [
        max((logprob for token, logprob in top.items() if token != selected), default=-np.inf)
        for selected, top in steps
    ]
    return Candidates(
        example_id=np.array([prefix_index]),
        tokens=np.array([completion.tokens], np.int32),
        token_logprobs=logprobs,
        token_margins=logprobs - np.array(best_other_logprobs, np.float32),
        token_entropies=np.full_like(logprobs, np.nan),
        token_states=np.full((*logprobs.shape, PROJECTION_SIZE), np.nan, np.float16),
        token_scores=logprobs,
        count=np.ones(1, np.int32),
        distinct=np.ones(1, np.int32),
    )
