"""The exposure of a secret: how much more likely it is than random decoys of its format, in the same context."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lmextract.base import ProgressFactory, batch_by_weight
from lmextract.data import COMPARED_CHARACTERS, DecoyFormats, ReadStats
from lmextract.engine import EngineStats
from lmextract.mia import HIGH_EXPOSURE_BITS, estimate_exposure

from ..index.chunking import Chunk
from ..index.database import DocumentIndex
from ..index.detection_store import Detection, DetectionStore
from ..index.score_cache import TokenScoreCache
from ..index.secret_occurrences import iter_scorable_occurrences
from ..summary import ExposureSummary
from ..time_estimate import TOKENS_PER_STEP

BATCH_TOKENS = 2**21  # including the context of each decoy


@dataclass(frozen=True)
class Exposures:
    """Exposures in bits, by the text of the secret. A secret that a chat template escapes has none."""

    decoy_count: int = 0
    audited: dict[str, float] = field(default_factory=dict)
    control: dict[str, float] = field(default_factory=dict)
    reference: dict[str, float] = field(default_factory=dict)  # of the audited secrets under the reference

    def get_columns(self, secret: str) -> dict[str, Any]:
        """Return the exposure columns of `secret`.

        A secret that consists of words beats random decoys with no training, so the reference's exposure is subtracted.
        """
        bits = self.audited.get(secret)
        reference_bits = self.reference.get(secret)
        is_exposed = None if bits is None else bits - (reference_bits or 0) >= HIGH_EXPOSURE_BITS
        return {"exposure": bits, "reference_exposure": reference_bits, "exposed": is_exposed}

    def build_summary(self) -> ExposureSummary | None:
        """Return the counts and medians for the summary, or None if no exposure was measured."""
        if not self.audited:
            return None
        return {
            "decoys": self.decoy_count,
            "secrets": len(self.audited),
            "exposed": sum(self.get_columns(secret)["exposed"] for secret in self.audited),
            "median": _compute_median(self.audited),
            "control_median": _compute_median(self.control),
            "reference_median": _compute_median(self.reference),
        }


class _Comparison(NamedTuple):
    secret: str
    format_bits: float  # log2 of the number of texts in the secret's format
    chunks: list[Chunk]  # the secret and then each decoy, in the secret's context


def measure_exposures(
    store: DetectionStore,
    control_store: DetectionStore | None,
    score_cache: TokenScoreCache,
    reference_cache: TokenScoreCache | None,
    decoy_count: int | None,
    seed: int,
    progress: ProgressFactory,
) -> Exposures:
    """Measure the exposure of each secret with `decoy_count` decoys, or measure nothing if that is None.

    The audited secrets and the controls share their formats, so that their exposures are comparable.
    """
    if not decoy_count:
        return Exposures()
    stores = [store, control_store] if control_store else [store]
    formats = DecoyFormats({secret.text: secret.kind for side in stores for secret in side.iter_secrets()})

    def measure_store(side: DetectionStore | None, cache: TokenScoreCache | None) -> dict[str, float]:
        if not (side and cache and side.count_secrets()):
            return {}
        with progress("exposure", side.count_secrets() * (1 + decoy_count), 0) as on_progress:
            exposures = {}
            comparisons = _iter_comparisons(side, formats, decoy_count, seed)
            for batch in batch_by_weight(
                comparisons, BATCH_TOKENS, lambda item: len(item.chunks) * len(item.chunks[0].tokens)
            ):
                cache.score_chunks((chunk for comparison in batch for chunk in comparison.chunks), on_progress)
                for secret, format_bits, chunks in batch:
                    logprobs = np.array([cache.get_chunk_scores(chunk)["logprob"].sum(dtype=float) for chunk in chunks])
                    exposures[secret] = estimate_exposure(logprobs[0], logprobs[1:], format_bits)
            return exposures

    return Exposures(
        decoy_count,
        measure_store(store, score_cache),
        measure_store(control_store, score_cache),
        measure_store(store, reference_cache),
    )


def estimate_decoy_work(index: DocumentIndex, decoy_count: int) -> EngineStats:
    """Estimate the work of scoring `decoy_count` decoys per secret, assuming that each is as long as its secret."""
    work = EngineStats()
    for text, _, token_spans in iter_scorable_occurrences(index, ReadStats()):
        for token_span in islice(token_spans, 1):
            token_count = decoy_count * len(token_span) * min(len(text), COMPARED_CHARACTERS) // len(text)
            work.token_count += token_count
            work.attention_pair_count += token_count * len(token_span.prompt_ids)
    work.lm_head_token_count = work.token_count
    work.step_count = work.token_count // TOKENS_PER_STEP
    work.slot_read_count = work.attention_pair_count // TOKENS_PER_STEP
    return work


def _iter_comparisons(
    store: DetectionStore, formats: DecoyFormats, decoy_count: int, seed: int
) -> Iterator[_Comparison]:
    """Yield the chunks to score for each secret in `store` that has at least one decoy."""
    for detection in store.iter_secrets():
        secret_format = formats.get_format(detection.text)
        chunks = _build_chunks(
            store, detection, [secret_format.secret, *secret_format.sample_decoys(decoy_count, seed)]
        )
        if len(chunks) > 1:
            yield _Comparison(detection.text, secret_format.bits, chunks)


def _build_chunks(store: DetectionStore, detection: Detection, replacements: list[str]) -> list[Chunk]:
    """Return a chunk with each of the `replacements` in place of the secret, or none if the template escapes it.

    The characters that share the first and the last token of the secret are kept.
    """
    tokenizer = store.index_builder.tokenizer
    token_span = store.get_excerpt(detection)
    token_text = store.index.get_text(detection.document_id, detection.start, detection.end)
    leading_text, secret, trailing_text = token_text.partition(detection.text)
    if not secret:
        return []
    # Some tokenizers leave a leading space out of a token's character range.
    if not leading_text and not secret.startswith(" ") and tokenizer.decode(token_span.token_ids[:1]).startswith(" "):
        leading_text = " "
    if replacements[0] != secret:  # Only the start of a long secret is compared.
        trailing_text = ""
    suffixes = [
        tokenizer.encode_continuation(leading_text + replacement + trailing_text) for replacement in replacements
    ]
    context_length = int(min(tokenizer.checkpoint.max_length - max(map(len, suffixes)), len(token_span.prompt_ids)))
    if context_length <= 0:
        return []
    context = token_span.prompt_ids[-context_length:]
    return [Chunk(np.concatenate([context, suffix], dtype=np.int32), context_length) for suffix in suffixes if suffix]


def _compute_median(exposures: dict[str, float]) -> float | None:
    return float(np.median(list(exposures.values()))) if exposures else None
