"""The part of a run that a ranker may read. It excludes the true suffixes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from lmextract.data import hash_prefixes
from lmextract.engine import Candidates, Checkpoint

from .retrieval.known_text import KnownText

BLOCK_TOKENS = 500_000  # Enough to amortize NumPy's overhead, and few enough to bound memory.
MAX_THREADS = 4  # Each thread holds one block in memory.


@dataclass(frozen=True, eq=False)
class RankerInputs:
    """The candidates of a run, which are streamed from its shards, with their prefixes and any known text."""

    read_shards: Callable[[], Iterable[Candidates]]  # Reads the shards. No example spans two of them.
    prefixes: Sequence[np.ndarray]  # Indexed by example id.
    checkpoint: Checkpoint  # Its tokenizer is loaded only for text features.
    known: KnownText | None = None
    is_guided: bool = False  # Whether the candidates' scores already include `known`.
    embedding_cache: dict[str, np.ndarray] = field(default_factory=dict)  # Keyed by text.

    @cached_property
    def prefix_groups(self) -> np.ndarray:
        """A hash of each example's prefix, which examples with equal prefixes share."""
        return hash_prefixes(self.prefixes)

    def select_examples(self, mask: np.ndarray) -> Self:
        """Return a view with only the candidates of the examples that the boolean `mask` selects. Ids are kept."""
        return replace(self, read_shards=lambda: (shard[mask[shard.example_id]] for shard in self.read_shards()))

    def select_first_examples(self, count: int | None) -> Self:
        """Return a view of the first `count` examples, or of all of them if `count` is None."""
        prefixes = self.prefixes[:count]
        mask = np.arange(len(self.prefixes)) < len(prefixes)
        return replace(self.select_examples(mask), prefixes=prefixes)

    def map_blocks[Result](self, function: Callable[[Candidates], Result]) -> Iterator[Result]:
        """Yield `function(block)` for each block of candidates, in order, computed on a thread pool."""
        from joblib import Parallel, cpu_count, delayed
        from threadpoolctl import threadpool_limits

        pool = Parallel(min(cpu_count(), MAX_THREADS), backend="threading", batch_size=1, return_as="generator")
        with threadpool_limits(1):
            yield from pool(delayed(function)(block) for block in self.iter_blocks())

    def iter_blocks(self) -> Iterator[Candidates]:
        """Yield the candidates in blocks of whole examples with about `BLOCK_TOKENS` tokens.

        Each block is sorted by example id, then by descending score. The last one may be empty.
        """
        pending_shards: list[Candidates] = []
        token_count = 0
        for shard in self.read_shards():
            if token_count >= BLOCK_TOKENS:
                yield self._merge_shards(pending_shards)
                pending_shards = []
                token_count = 0
            pending_shards.append(shard)
            token_count += shard.tokens.size
        yield self._merge_shards(pending_shards)

    def _merge_shards(self, shards: list[Candidates]) -> Candidates:
        """Concatenate and sort `shards`, after rescoring them with the known text if that did not guide them."""
        block = Candidates.concatenate(shards)
        if self.known and not self.is_guided:
            block = self.known.rescore_candidates(block, self.prefixes)
        return block.sort_by_score()
