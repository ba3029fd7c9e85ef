"""Splitting of documents into chunks, each of which the model scores in one forward pass."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from lmextract.data import Tokens

MAX_UNSPLIT_TOKENS = 8192  # A document of at most this many tokens is one chunk, if it fits the model's context.
CHUNK_TOKENS = 2048  # Tokens per chunk of a longer document.
MIN_OVERLAP_TOKENS = 128  # Context that a chunk repeats from the previous one, if the model's context allows it.


@dataclass(frozen=True, eq=False)
class Chunk:
    """A chunk of token ids. The ids from index `context_length` on are scored, and the earlier ones are context."""

    tokens: np.ndarray
    context_length: int

    @cached_property
    def key(self) -> bytes:
        """The hash under which the scores of this chunk are stored."""
        return hashlib.blake2b(b"%d:" % self.context_length + self.token_bytes, digest_size=16).digest()

    @property
    def token_bytes(self) -> bytes:
        """The token ids as big-endian bytes, which sort in the same order as the ids."""
        return self.tokens.astype(">u4").tobytes()

    @classmethod
    def from_bytes(cls, token_bytes: bytes, context_length: int) -> Self:
        """Load a chunk from big-endian `token_bytes`, whose first `context_length` tokens are not scored."""
        return cls(np.frombuffer(token_bytes, ">u4").astype(np.int32), context_length)


class DocumentChunk(NamedTuple):
    """A chunk and its position in one document. Several documents can share a chunk."""

    chunk: Chunk
    start_token: int  # Index of the first scored token among the document's tokens.
    context_start: int  # Character offset at which the chunk's context starts.
    starts: np.ndarray  # Character offsets of the scored tokens.
    ends: np.ndarray

    @property
    def end_token(self) -> int:
        """The index after the last scored token, among the document's tokens."""
        return self.start_token + len(self.starts)


@dataclass(frozen=True, eq=False)
class TokenSpan:
    """A range of a document's tokens, with an exclusive end, and the chunks that contain it."""

    document_id: int
    document_chunks: list[DocumentChunk]
    start_token: int
    end_token: int

    def __len__(self) -> int:
        return self.end_token - self.start_token

    def get_subspan(self, start: int, end: int) -> Self:
        """Return the range from token `start` to token `end` of the document, which must lie in these chunks."""
        overlapping_parts = [part for part in self.document_chunks if part.start_token < end and start < part.end_token]
        return replace(self, document_chunks=overlapping_parts, start_token=start, end_token=end)

    def gather_values(self, get_values: Callable[[DocumentChunk], np.ndarray]) -> np.ndarray:
        """Return one value per token of this range. `get_values` returns one value per scored token of a chunk."""
        return np.concatenate(
            [
                get_values(part)[max(0, self.start_token - part.start_token) : self.end_token - part.start_token]
                for part in self.document_chunks
            ]
        )

    @property
    def token_ids(self) -> np.ndarray:
        """The token ids of this range."""
        return self.gather_values(lambda part: part.chunk.tokens[part.chunk.context_length :])

    @property
    def character_span(self) -> tuple[int, int]:
        """The start and end of this range as character offsets in the document."""
        first_part = self.document_chunks[0]
        last_part = self.document_chunks[-1]
        start = first_part.starts[self.start_token - first_part.start_token]
        end = last_part.ends[self.end_token - 1 - last_part.start_token]
        return int(start), int(end)

    @property
    def location(self) -> tuple[int, int, int, int, int]:
        """The document id, the start and end token, and the start and end character."""
        return self.document_id, self.start_token, self.end_token, *self.character_span

    @property
    def prompt_ids(self) -> np.ndarray:
        """The token ids that precede the first token of this range in its chunk."""
        part = self.document_chunks[0]
        return part.chunk.tokens[: part.chunk.context_length + self.start_token - part.start_token]


def split_into_chunks(
    token_blocks: Iterable[Tokens], bos_ids: list[int], max_positions: float
) -> Iterator[DocumentChunk]:
    """Split a document, given as consecutive `token_blocks`, into overlapping chunks of at most `max_positions`.

    Each chunk starts with `bos_ids`, as each training sequence did. Each token is scored in exactly one chunk, except
    the document's first token when `bos_ids` is empty, since nothing precedes it.
    """
    max_unsplit_length = int(min(max_positions, MAX_UNSPLIT_TOKENS)) - len(bos_ids)
    chunk_length = int(min(max_positions, CHUNK_TOKENS)) - len(bos_ids)
    overlap = max(1, min(chunk_length // 4, max(MIN_OVERLAP_TOKENS, chunk_length // 8)))
    stride = chunk_length - overlap

    pending: Tokens | None = None
    pending_offset = 0  # Index of the first pending token in the document.
    context_length = 0 if bos_ids else 1

    def build_part(tokens: Tokens) -> DocumentChunk:
        chunk = Chunk(np.concatenate([bos_ids, tokens.ids]).astype(np.int32), len(bos_ids) + context_length)
        scored = tokens.get_range(context_length)
        return DocumentChunk(chunk, pending_offset + context_length, int(tokens.starts[0]), scored.starts, scored.ends)

    for block in token_blocks:
        pending = block if pending is None else pending.concatenate(block)
        while len(pending.ids) > (chunk_length if pending_offset else max_unsplit_length):
            yield build_part(pending.get_range(0, chunk_length))
            pending = pending.get_range(stride)
            pending_offset += stride
            context_length = overlap
    if pending is not None and len(pending.ids) > context_length:
        yield build_part(pending)
