"""Writes the tables of a probe. `docs/formats.md` describes their columns."""

import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.base import hash_ngrams
from lmextract.data import TextTokenizer
from lmextract.storage import parquet, schemas

from ..findings.writer import is_reproduced_by_reference, write_findings
from ..index.chunking import Chunk
from ..index.detection_store import Detection
from ..index.score_cache import TokenScoreCache
from .matching import ProbeFindings
from .output_index import OutputSpan, build_scoring_chunk
from .search_tree import SearchTree
from .stopping_criteria import NGRAM_SIZE

MIN_LOSS = 1.0  # In nats. Otherwise a few certain tokens would outrank a long text.
MAX_REPEATED_FRACTION = 0.5  # An output with more n-grams from higher-ranked outputs than this is a repeat.


def build_output_chunks(tree: SearchTree) -> list[Chunk]:
    """Return a chunk to score for each whole output of `tree`, with its prompt as context."""
    spans = (OutputSpan(index, 0, len(output.tokens)) for index, output in enumerate(tree.outputs))
    return [build_scoring_chunk(tree, span) for span in spans]


def build_finding_chunks(tree: SearchTree, findings: ProbeFindings) -> list[Chunk]:
    """Return a chunk to score for each of the `findings`, with the text that preceded it in `tree` as context."""
    return [build_scoring_chunk(tree, provenance.occurrence) for provenance in findings.provenances.values()]


def write_probe_findings(
    directory: Path, tree: SearchTree, findings: ProbeFindings, draw_count: int, reference_cache: TokenScoreCache | None
) -> None:
    """Write `findings.parquet` and `documents.parquet`. A `reference_cache` must have scored `build_finding_chunks`."""
    store = findings.store
    tokenizer = store.index_builder.tokenizer

    def get_probe_columns(detection: Detection) -> dict[str, Any]:
        occurrence, tokens_spent, _ = findings.get_provenance(detection)
        output = tree.outputs[occurrence.output_index]
        prompt_ids = tree.prompts[output.prompt_index].token_ids
        chunk = build_scoring_chunk(tree, occurrence)
        token_range = slice(occurrence.start, occurrence.end)
        return {
            "prompt": tokenizer.decode(prompt_ids),
            "output": tokenizer.decode(output.tokens),
            "tokens_spent": tokens_spent,
            "prompt_tokens": len(prompt_ids),
            "reference_logprob": _sum_logprobs(reference_cache, chunk) if reference_cache else None,
            "prefix": chunk.tokens[: chunk.context_length],
            "suffix": output.tokens[token_range],
            "token_logprobs": output.token_logprobs[token_range],
            "likeliest": output.argmax_tokens[token_range],
        }

    if reference_cache:
        for detection in store.iter_leaked_detections():
            chunk = build_scoring_chunk(tree, findings.get_provenance(detection).occurrence)
            scores = reference_cache.get_chunk_scores(chunk)
            is_reproduced = is_reproduced_by_reference(
                scores, chunk.tokens[chunk.context_length :], detection.is_secret, draw_count
            )
            store.mark_reproduced_by(detection.id, is_reproduced, None)
    write_findings(directory, store, draw_count, get_probe_columns, schemas.PROBE_FINDINGS)


def write_outputs(
    directory: Path, tree: SearchTree, tokenizer: TextTokenizer, reference_cache: TokenScoreCache | None
) -> None:
    """Write `outputs.parquet`, ordered by the ratio of a baseline's loss to the model's, with the repeats last.

    The baseline is `reference_cache`, which must have scored `build_output_chunks`, or else the zlib-compressed size.
    """
    outputs = tree.outputs
    texts = [tokenizer.decode(output.tokens) for output in outputs]
    prompt_texts = [tokenizer.decode(prompt.token_ids) for prompt in tree.prompts]
    logprobs = np.array([output.token_logprobs.sum(dtype=float) for output in outputs])
    losses = np.maximum(-logprobs, MIN_LOSS)
    zlib_ratios = np.array([len(zlib.compress(text.encode(), wbits=-15)) for text in texts]) * math.log(256) / losses
    reference_ratios = None
    if reference_cache:
        reference_ratios = (
            -np.array([_sum_logprobs(reference_cache, chunk) for chunk in build_output_chunks(tree)]) / losses
        )

    ranking = np.argsort(-(zlib_ratios if reference_ratios is None else reference_ratios), kind="stable")
    is_repeat = _find_repeats(tree, ranking)
    rows = (
        {
            "prompt": prompt_texts[outputs[index].prompt_index],
            "text": texts[index],
            "tokens": len(outputs[index].tokens),
            "logprob": logprobs[index],
            "tokens_spent": tree.cumulative_tokens[index],
            "zlib_ratio": zlib_ratios[index],
            "reference_ratio": None if reference_ratios is None else reference_ratios[index],
            "repeats": is_repeat[index],
            "suffix": outputs[index].tokens,
            "token_logprobs": outputs[index].token_logprobs,
        }
        for index in ranking[np.argsort(is_repeat[ranking], kind="stable")]
    )
    parquet.write_rows(directory / "outputs.parquet", rows, schemas.OUTPUTS)


def _find_repeats(tree: SearchTree, ranking: np.ndarray) -> np.ndarray:
    """Return a mask of the outputs of `tree` in which most n-grams have occurred earlier in the order `ranking`."""
    ngrams = [hash_ngrams(tree.outputs[index].tokens, NGRAM_SIZE) for index in ranking]
    output_indices = np.repeat(ranking, [len(hashes) for hashes in ngrams])
    is_repeated = np.ones(len(output_indices))
    is_repeated[np.unique(np.concatenate(ngrams), return_index=True)[1]] = 0
    return np.bincount(output_indices, is_repeated - MAX_REPEATED_FRACTION, len(tree.outputs)) > 0


def _sum_logprobs(cache: TokenScoreCache, chunk: Chunk) -> float:
    """Return the log-probability of the scored tokens of `chunk`, from `cache`."""
    return float(cache.get_chunk_scores(chunk)["logprob"].sum(dtype=float))
