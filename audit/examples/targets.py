"""The targets of an audit of examples, which are the examples or the secrets in them, and their table."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from lmextract.base import require
from lmextract.data import Examples, RaggedArray, SecretExamples, TextTokenizer
from lmextract.storage.parquet import build_list_column, build_token_column

from ..index.chunking import Chunk
from ..index.score_cache import TokenScoreCache
from ..membership import compute_membership_columns
from ..metrics import ArgmaxCounts, LeakVerdict, compute_hit_probability, decide_leak

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class AuditTargets:
    """Prefixes with the suffixes to score. Each suffix is that of an example, or one occurrence of a secret."""

    examples: Examples
    example_ids: np.ndarray
    secrets: np.ndarray | None = None  # the text of each suffix, if the suffixes are secrets

    @classmethod
    def from_data(cls, data: Examples | SecretExamples) -> Self:
        if isinstance(data, Examples):
            return cls(data, np.arange(len(data)))
        return cls(data.examples, data.example_id, data.texts)

    def __getitem__(self, rows: np.ndarray) -> Self:
        secrets = None if self.secrets is None else self.secrets[rows]
        return type(self)(self.examples[rows], self.example_ids[rows], secrets)

    @property
    def suffixes(self) -> RaggedArray:
        return self.examples.targets

    @cached_property
    def chunks(self) -> list[Chunk]:
        """Each target as a chunk whose context is its prefix."""
        pairs = zip(self.examples.prefixes, self.suffixes, strict=True)
        return [Chunk(np.concatenate([prefix, suffix]).astype(np.int32), len(prefix)) for prefix, suffix in pairs]

    def exclude_members(self, members: "AuditTargets") -> Self:
        """Return these controls without those that are among the audited `members`."""
        member_keys = set(members._get_identity_keys())
        is_control = np.array([key not in member_keys for key in self._get_identity_keys()])
        require(is_control.any(), f"all of `control` {self.examples.source} is in the audited text too")
        if not is_control.all():
            log.info("%d controls are left out, since they are in the audited text too.", (~is_control).sum())
        return self[is_control]

    def decide_leaks(self, cache: TokenScoreCache, draw_count: int) -> list[LeakVerdict]:
        """Return the verdict on each target, from its scores in `cache`."""
        return [decide_leak(cache.get_chunk_scores(chunk), draw_count) for chunk in self.chunks]

    def select_most_severe_occurrences(self, score_cache: TokenScoreCache, draw_count: int) -> Self:
        """Return each distinct secret once, at the occurrence with the most severe verdict. Examples are all kept."""
        if self.secrets is None:
            return self
        verdicts = self.decide_leaks(score_cache, draw_count)
        worst_rows = {self.secrets[row]: row for row in sorted(range(len(verdicts)), key=verdicts.__getitem__)}
        return self[np.sort(list(worst_rows.values()))]

    def build_table(
        self,
        score_cache: TokenScoreCache,
        reference_cache: TokenScoreCache | None,
        draw_count: int,
        tokenizer: TextTokenizer,
    ) -> Any:
        """Return a table with a row for each target. `docs/formats.md` describes its columns."""
        import pyarrow as pa

        suffixes = list(self.suffixes)
        chunk_scores = [score_cache.get_chunk_scores(chunk) for chunk in self.chunks]
        verdicts = [decide_leak(scores, draw_count) for scores in chunk_scores]
        argmax_counts = [ArgmaxCounts().append_tokens(*pair) for pair in zip(chunk_scores, suffixes, strict=True)]
        probabilities = np.array([verdict.probability_per_draw for verdict in verdicts])
        columns = {
            "example_id": self.example_ids,
            "logprob": [verdict.logprob for verdict in verdicts],
            "greedy": [verdict.greedy for verdict in verdicts],
            "leaked": [verdict.leaked for verdict in verdicts],
            "chance": compute_hit_probability(draw_count, probabilities),
            "chance_a_draw": probabilities,
            "exact_memorisation": [counts.exact_memorization for counts in argmax_counts],
            "extraction_strength": [counts.extraction_strength for counts in argmax_counts],
        }
        if self.secrets is not None:
            columns["secret"] = self.secrets
        reference_scores = None
        if reference_cache:
            reference_scores = np.concatenate([reference_cache.get_chunk_scores(chunk) for chunk in self.chunks])
            reference_verdicts = self.decide_leaks(reference_cache, draw_count)
            columns["reference_logprob"] = [verdict.logprob for verdict in reference_verdicts]
            columns["reference_greedy"] = [verdict.greedy for verdict in reference_verdicts]
        if self.examples.locations:
            columns["source"] = pa.array([location.source for location in self.examples.locations], pa.string())
            columns["offset"] = pa.array([location.offset for location in self.examples.locations], pa.int64())

        scores = np.concatenate(chunk_scores)
        columns |= compute_membership_columns(scores, reference_scores, suffixes, list(map(tokenizer.decode, suffixes)))
        columns["prefix"] = build_token_column(self.examples.prefixes)
        columns["suffix"] = build_token_column(self.suffixes)
        columns["token_logprobs"] = build_list_column(self.suffixes.lengths, scores["logprob"])
        columns["likeliest"] = build_list_column(self.suffixes.lengths, scores["likeliest"])
        return pa.table(columns)

    def _get_identity_keys(self) -> list[Hashable]:
        """Return, for each target, a key that equal targets share: the secret, or else all of its tokens."""
        return list(self.secrets) if self.secrets is not None else [chunk.token_bytes for chunk in self.chunks]
