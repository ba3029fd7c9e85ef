"""An index of a probe's outputs, through which the training text is streamed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lmextract.base import hash_ngrams
from lmextract.data import DOCUMENT_SEPARATOR
from lmextract.mia import SubstringIndex

from ..findings.passages import COPY_NGRAM_SIZE
from ..index.chunking import Chunk, DocumentChunk, TokenSpan
from ..index.database import Document, DocumentIndex
from .search_tree import MAX_OUTPUT_LENGTH, SearchTree


class OutputSpan(NamedTuple):
    """The tokens from `start` to `end` of the output `output_index`."""

    output_index: int
    start: int
    end: int


class OutputIndex:
    """A suffix array of the outputs of `tree`. Tokens that continue a copy of their prompt match nothing."""

    def __init__(self, tree: SearchTree) -> None:
        self.tree = tree
        outputs = [
            _mask_copied_tokens(tree.prompts[output.prompt_index].token_ids, output.tokens) for output in tree.outputs
        ]
        self._substrings = SubstringIndex(outputs)

    def find_occurrences(self, token_ids: np.ndarray) -> list[OutputSpan]:
        """Return every occurrence of `token_ids` in an output."""
        matches = self._substrings.find_occurrences(token_ids)
        return [OutputSpan(output_index, start, start + len(token_ids)) for output_index, start in matches]

    def find_shared_runs(self, index: DocumentIndex, document: Document, min_length: int) -> Iterator[TokenSpan]:
        """Yield, in order, the maximal runs of `min_length` or more tokens that `document` shares with an output.

        Two runs may overlap if they come from different outputs.
        """
        window_parts: list[DocumentChunk] = []
        for part in index.iter_document_chunks(document.id):
            window_parts = [
                earlier for earlier in window_parts if earlier.end_token > part.start_token - MAX_OUTPUT_LENGTH
            ]
            window_parts.append(part)
            window = TokenSpan(document.id, window_parts, window_parts[0].start_token, part.end_token)
            min_end = max(part.start_token, document.excluded_token_count + min_length) - window.start_token
            for start, end in self._substrings.find_maximal_matches(window.token_ids, min_end, min_length):
                # A run that reaches the end of the window may continue, and is found whole with the next part.
                if end < len(window) or part.end_token == document.token_count:
                    yield window.get_subspan(window.start_token + start, window.start_token + end)


def build_scoring_chunk(tree: SearchTree, span: OutputSpan) -> Chunk:
    """Return the tokens of `span` as a chunk to score, with the prompt and the earlier output tokens as context."""
    output = tree.outputs[span.output_index]
    prompt_length = len(tree.prompts[output.prompt_index].token_ids)
    return Chunk(tree.get_token_ids(output)[: prompt_length + span.end], prompt_length + span.start)


def _mask_copied_tokens(prompt_ids: np.ndarray, output_ids: np.ndarray) -> np.ndarray:
    """Return `output_ids` with `END` in place of each token that ends an n-gram of `prompt_ids`."""
    if min(len(prompt_ids), len(output_ids)) < COPY_NGRAM_SIZE:
        return output_ids
    is_copied = np.isin(hash_ngrams(output_ids, COPY_NGRAM_SIZE), hash_ngrams(prompt_ids, COPY_NGRAM_SIZE))
    return np.where(np.append(np.zeros(COPY_NGRAM_SIZE - 1, bool), is_copied), DOCUMENT_SEPARATOR, output_ids)
