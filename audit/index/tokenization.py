"""Tokenization of the documents in an index, and their division into chunks."""

from collections.abc import Iterator
from itertools import chain, groupby, takewhile

import numpy as np

from lmextract.base import batch_by_weight, require
from lmextract.data import TextTokenizer, Tokens, iter_windows

from .chunking import split_into_chunks
from .database import Document, DocumentIndex

WINDOW_CHARACTERS = 2**15  # Characters of a document that are tokenized as one text.
WINDOW_MARGIN = 512  # Within this many characters, a tokenizer converges to the tokens of the whole text.
BATCH_CHARACTERS = 2**18  # Characters per call of the tokenizer.
WINDOW_OVERHEAD = 100  # The cost of one more text in a call, in characters.


def tokenize_documents(index: DocumentIndex, tokenizer: TextTokenizer) -> None:
    """Tokenize every document in `index`, and store its chunks and token counts."""
    for document, rows in groupby(_iter_token_blocks(index, tokenizer), key=lambda row: row[0]):
        _store_chunks(index, tokenizer, document, (tokens for _, tokens in rows))
    for document in index.iter_all_documents():
        if document.has_token_ids:
            _store_chunks(index, tokenizer, document, iter([index.get_given_tokens(document.id)]))


def _iter_token_blocks(index: DocumentIndex, tokenizer: TextTokenizer) -> Iterator[tuple[Document, Tokens]]:
    """Yield consecutive blocks of tokens, each with its document, for the documents whose ids were not given."""
    checkpoint = tokenizer.checkpoint
    windows = (
        (document, window)
        for document in index.iter_all_documents()
        if not document.has_token_ids
        for window in iter_windows(index.iter_text_blocks(document.id), WINDOW_CHARACTERS, WINDOW_MARGIN, WINDOW_MARGIN)
    )
    for batch in batch_by_weight(windows, BATCH_CHARACTERS, lambda row: len(row[1].text) + WINDOW_OVERHEAD):
        vocab_size = checkpoint.vocab_size
        encodings = tokenizer.tokenize([window.text for _, window in batch])
        for (document, window), tokens in zip(batch, encodings, strict=True):
            is_in_vocabulary = tokens.ids.max(initial=0) < vocab_size
            require(is_in_vocabulary, f"the tokenizer of {checkpoint.name} has ids that the model lacks")
            is_last_window = window.end == len(window.text)
            mask = (window.start <= tokens.starts) & ((tokens.starts < window.end) | is_last_window)
            starts = tokens.starts[mask] + window.offset
            ends = tokens.ends[mask] + window.offset
            yield document, Tokens(tokens.ids[mask], starts, ends)


def _store_chunks(
    index: DocumentIndex, tokenizer: TextTokenizer, document: Document, token_blocks: Iterator[Tokens]
) -> None:
    """Split the `token_blocks` of `document` into chunks, and store those that must be scored.

    A document that is neither in the chosen form nor a variant keeps only the chunks that overlap a secret.
    """
    first_block = next(token_blocks)
    bos_count = tokenizer.count_bos_tokens(first_block.ids)
    bos_ids = tokenizer.bos_ids if bos_count or not document.is_templated else []
    blocks = (block for block in chain([first_block.get_range(bos_count)], token_blocks) if len(block.ids))
    leading_tokens = next(blocks, None)
    if leading_tokens is None:
        return

    content_start = index.get_content_start(document.id)
    token_count = 0 if bos_ids else 1  # Without a BOS token, the first token is in no chunk's scored range.
    context_token_count = token_count if document.context_length else 0
    preamble_token_count = token_count if leading_tokens.ends[0] <= content_start else 0
    secret_spans = index.iter_secret_spans(document.id)
    next_secret = next(secret_spans, None)
    secrets_end = 0  # The largest end offset of the secrets that have started.
    for part in split_into_chunks(chain([leading_tokens], blocks), bos_ids, tokenizer.checkpoint.max_length):
        token_count = part.end_token
        context_token_count += int(part.starts.searchsorted(document.context_length))
        preamble_token_count += int(part.ends.searchsorted(content_start, "right"))
        while next_secret and next_secret[0] < part.ends[-1]:
            secrets_end = max(secrets_end, next_secret[1])
            next_secret = next(secret_spans, None)
        if document.copies or document.variant_copies or secrets_end > part.starts[0]:
            index.add_document_chunk(document.id, part)
    index.set_token_counts(document.id, token_count, context_token_count, preamble_token_count)
    if not bos_ids:
        _store_leading_secret(index, tokenizer, document.id, leading_tokens)


def _store_leading_secret(
    index: DocumentIndex, tokenizer: TextTokenizer, document_id: int, leading_tokens: Tokens
) -> None:
    """Store a secret that overlaps the first of `leading_tokens` after an end-of-text token, which prompts it."""
    first_token_end = leading_tokens.ends[0]
    spans = takewhile(lambda span: span[0] < first_token_end, index.iter_secret_spans(document_id))
    secret_end = max((end for _, end in spans), default=0)
    if not secret_end:
        return
    eos_token_id = tokenizer.checkpoint.tokenizer.eos_token_id
    if eos_token_id is None:
        return
    secret_tokens = leading_tokens.get_range(0, int(np.sum(leading_tokens.starts < secret_end)))
    for part in split_into_chunks([secret_tokens], [eos_token_id], tokenizer.checkpoint.max_length):
        index.add_document_chunk(-document_id, part)
