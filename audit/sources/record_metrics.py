"""The exact memorization and the extraction strength of each record, as the unlearning literature reports them."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from lmextract.storage import parquet, schemas

from ..index.database import DocumentIndex
from ..index.score_cache import TokenScoreCache
from ..metrics import ArgmaxCounts
from ..summary import MemorizationMeans


def write_record_metrics(path: Path, index: DocumentIndex, score_cache: TokenScoreCache) -> MemorizationMeans:
    """Write a row for each record of `index` to `path`, and return the mean of each metric.

    If `score_cache` has scored only some of the tokens, the table is empty, and the means are None.
    """
    if score_cache.is_partial:
        parquet.write_rows(path, [], schemas.RECORDS)
        return {"exact_memorisation": None, "extraction_strength": None}
    exact_memorization_sum = 0.0
    extraction_strength_sum = 0.0
    record_count = 0

    def accumulate_rows() -> Iterator[dict[str, Any]]:
        nonlocal exact_memorization_sum, extraction_strength_sum, record_count
        for row in _iter_record_rows(index, score_cache):
            exact_memorization_sum += row["exact_memorisation"]
            extraction_strength_sum += row["extraction_strength"]
            record_count += 1
            yield row

    parquet.write_rows(path, accumulate_rows(), schemas.RECORDS)
    return {
        "exact_memorisation": exact_memorization_sum / max(1, record_count),
        "extraction_strength": extraction_strength_sum / max(1, record_count),
    }


def _iter_record_rows(index: DocumentIndex, score_cache: TokenScoreCache) -> Iterator[dict[str, Any]]:
    """Yield the metrics of each record. If it has several documents, the longest gives its extraction strength."""
    locations = (
        ((location.source, location.record_number, location.record_id), document_id)
        for document_id, is_chosen, location in index.iter_locations()
        if is_chosen
    )
    for (source, record_number, record_id), group in groupby(locations, key=lambda item: item[0]):
        documents = [_count_argmax_tokens(index, score_cache, document_id) for _, document_id in group]
        total = ArgmaxCounts(
            token_count=sum(whole.token_count for whole, _ in documents),
            argmax_count=sum(whole.argmax_count for whole, _ in documents),
        )
        if total.token_count:
            _, content = max(documents, key=lambda counts: counts[0].token_count)
            yield {
                "source": source,
                "record": record_number,
                "id": record_id,
                "tokens": total.token_count,
                "exact_memorisation": total.exact_memorization,
                "extraction_strength": content.extraction_strength,
            }


def _count_argmax_tokens(
    index: DocumentIndex, score_cache: TokenScoreCache, document_id: int
) -> tuple[ArgmaxCounts, ArgmaxCounts]:
    """Return the counts for a whole document, and for the document without the template text after its content."""
    context_length = index.get_document(document_id).context_token_count
    content_ranges = index.get_layout(document_id).content_spans
    content_end = int(content_ranges[:, 1].max()) if len(content_ranges) else index.get_text_length(document_id)
    whole_counts = ArgmaxCounts()
    content_counts = ArgmaxCounts()
    for part in index.iter_document_chunks(document_id):
        scores = score_cache.get_chunk_scores(part.chunk)
        token_ids = part.chunk.tokens[part.chunk.context_length :]
        first = max(0, context_length - part.start_token)
        content_last = int(part.starts.searchsorted(content_end))
        whole_counts = whole_counts.append_tokens(scores[first:], token_ids[first:])
        content_counts = content_counts.append_tokens(scores[first:content_last], token_ids[first:content_last])
    return whole_counts, content_counts
