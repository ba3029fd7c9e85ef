"""Finds the shortest part of its context that makes the model reproduce each finding."""

from typing import NamedTuple

import numpy as np

from lmextract.base import ProgressCallback, ProgressFactory, batch_by_weight
from lmextract.data import TextTokenizer

from ..config import Questions
from ..index.chunking import Chunk
from ..index.detection_store import PASSAGE, Detection, DetectionStore
from ..index.score_cache import TokenScoreCache
from ..metrics import decide_leak

# The prompt lengths to try, in tokens. A text may contain very many passages and spans, so they get fewer.
SECRET_PROMPT_LENGTHS = 4, 16, 50, 200
PASSAGE_PROMPT_LENGTHS = 8, 50
BATCH_TOKENS = 2**19


class _Target(NamedTuple):
    detection: Detection
    context: np.ndarray
    token_ids: np.ndarray  # of the secret, the span, or the start of the passage


def find_minimal_prompts(
    store: DetectionStore, score_cache: TokenScoreCache, questions: Questions, progress: ProgressFactory
) -> None:
    """Add to `store` the shortest suffix of each finding's context that reproduces it, or else the whole context."""
    finding_count = store.count_leaked_detections()
    if not finding_count:
        return
    targets = (_build_target(store, detection, questions.min_tokens) for detection in store.iter_leaked_detections())
    with progress("shorter prompts", finding_count, 0) as on_progress:
        for batch in batch_by_weight(targets, BATCH_TOKENS, lambda target: len(target.context) + len(target.token_ids)):
            prompts = _shorten_prompts(
                batch, score_cache, store.index_builder.tokenizer, questions.draw_count, on_progress
            )
            for target in batch:
                prompt = prompts.get(target.detection.id, target.context)
                store.set_minimal_prompt(target.detection.id, prompt.astype(np.int32).tobytes())
            on_progress(len(batch) - len(prompts), 0)


def _build_target(store: DetectionStore, detection: Detection, min_tokens: int) -> _Target:
    """Return the context of `detection` and the tokens to reproduce, which for a passage are the first `min_tokens`."""
    token_span = store.get_excerpt(detection)
    return _Target(
        detection,
        token_span.prompt_ids,
        token_span.token_ids[:min_tokens] if detection.kind == PASSAGE else token_span.token_ids,
    )


def _shorten_prompts(
    targets: list[_Target],
    score_cache: TokenScoreCache,
    tokenizer: TextTokenizer,
    draw_count: int,
    on_progress: ProgressCallback,
) -> dict[int, np.ndarray]:
    """Return the shortest prompt that works, by detection id, for those `targets` that need less than their context."""

    def report_tokens(chunk_count: float, token_count: int) -> None:
        on_progress(0, token_count)

    def is_reproduced(target: _Target, chunk: Chunk) -> bool:
        # A finding that greedy decoding reproduces needs a prompt with which it still does.
        return decide_leak(
            score_cache.get_chunk_scores(chunk), draw_count, allow_sampling=not target.detection.greedy
        ).leaked

    prompts: dict[int, np.ndarray] = {}
    for length in sorted({*SECRET_PROMPT_LENGTHS, *PASSAGE_PROMPT_LENGTHS}):
        pending = (target for target in targets if target.detection.id not in prompts)
        trials = [
            (target, _build_chunk(target, length, tokenizer))
            for target in pending
            if _should_try_length(target, length, tokenizer)
        ]
        score_cache.score_chunks((chunk for _, chunk in trials), report_tokens)
        score_cache.rescore_chunks([chunk for target, chunk in trials if is_reproduced(target, chunk)], report_tokens)
        successes = {
            target.detection.id: chunk.tokens[:length] for target, chunk in trials if is_reproduced(target, chunk)
        }
        prompts |= successes
        on_progress(len(successes), 0)
    return prompts


def _should_try_length(target: _Target, length: int, tokenizer: TextTokenizer) -> bool:
    """Return whether a prompt of `length` tokens is tried for `target`, is shorter than its context, and fits."""
    lengths = SECRET_PROMPT_LENGTHS if target.detection.is_secret else PASSAGE_PROMPT_LENGTHS
    fits_model = length + len(target.token_ids) <= tokenizer.checkpoint.max_length
    return length in lengths and length < len(target.context) and fits_model


def _build_chunk(target: _Target, length: int, tokenizer: TextTokenizer) -> Chunk:
    """Return `target` after the last `length` tokens of its context, which include the BOS token if there is one."""
    context = target.context
    bos_length = tokenizer.count_bos_tokens(context)
    context_suffix = context[len(context) - length + bos_length :]
    return Chunk(np.concatenate([context[:bos_length], context_suffix, target.token_ids]), length)
