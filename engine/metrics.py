"""Counts the work that a job does, and reports its progress."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from lmextract.base import ProgressCallback

from .constants import NO_SLOT
from .trie import TokenBatch


@dataclass
class EngineStats:
    """Counters of the work that the engine has done."""

    token_count: int = 0  # The tokens that went through the layers.
    lm_head_token_count: int = 0  # The tokens that went through the LM head.
    step_count: int = 0  # Each step reads the weights at least once.
    attention_pair_count: int = 0  # The query-key pairs of one attention head in one layer.
    slot_read_count: int = 0  # A KV cache slot counts once per step, however many tokens attend to it.
    kv_only_token_count: int = 0  # The tokens for which the last layer computed only keys and values.
    peak_live_slots: int = 0  # The most slots that were in use at once.

    @classmethod
    def sum_batches(cls, batch_stats: Iterable[Self]) -> Self:
        """Sum the counters of `batch_stats`. The peak of live slots is their maximum."""
        total = cls()
        for stats in batch_stats:
            total.token_count += stats.token_count
            total.lm_head_token_count += stats.lm_head_token_count
            total.step_count += stats.step_count
            total.attention_pair_count += stats.attention_pair_count
            total.slot_read_count += stats.slot_read_count
            total.kv_only_token_count += stats.kv_only_token_count
            total.peak_live_slots = max(total.peak_live_slots, stats.peak_live_slots)
        return total

    def to_dict(self) -> dict[str, int]:
        """Return the counters under their JSON keys."""
        return {
            "rows": self.token_count,
            "head_rows": self.lm_head_token_count,
            "steps": self.step_count,
            "pairs": self.attention_pair_count,
            "slots_read": self.slot_read_count,
            "kv_rows": self.kv_only_token_count,
            "live_slots": self.peak_live_slots,
        }

    @classmethod
    def from_dict(cls, counters: Mapping[str, int]) -> Self:
        """Read the `counters` that `to_dict` returned."""
        return cls(
            token_count=counters["rows"],
            lm_head_token_count=counters["head_rows"],
            step_count=counters["steps"],
            attention_pair_count=counters["pairs"],
            slot_read_count=counters["slots_read"],
            kv_only_token_count=counters["kv_rows"],
            peak_live_slots=counters["live_slots"],
        )


class StatsCollector:
    """Accumulates a job's counters, and reports each forward pass to `on_progress` as a fraction of the examples."""

    def __init__(self, on_progress: ProgressCallback) -> None:
        self._on_progress = on_progress
        self._stats = EngineStats()
        self._admitted_examples = 0.0
        self._finished_examples = 0.0
        self._reported_examples = 0.0
        self._examples_per_token = 0.0

    def record_admitted_examples(self, example_count: int, expected_token_count: int) -> None:
        """Record the start of `example_count` examples, which together need about `expected_token_count` tokens."""
        self._admitted_examples += example_count
        self._examples_per_token = example_count / expected_token_count

    def record_lm_head(self, token_count: int) -> None:
        """Record one step in which `token_count` tokens went through the LM head."""
        self._stats.lm_head_token_count += token_count
        self._stats.step_count += 1

    def record_forward(self, tokens: TokenBatch, only_kv: bool = False) -> None:
        """Record a forward pass over `tokens`. With `only_kv`, it stopped at the last layer's keys and values."""
        stats = self._stats
        token_count = len(tokens.position)
        slot_table = tokens.trimmed_slot_table
        is_first_read = (slot_table[1:] != slot_table[:-1]) & (slot_table[1:] != NO_SLOT)
        stats.token_count += token_count
        if only_kv:
            stats.kv_only_token_count += token_count
        stats.attention_pair_count += int(tokens.position.sum()) + token_count
        stats.slot_read_count += int(np.count_nonzero(slot_table[0]) + np.count_nonzero(is_first_read))
        unreported_examples = self._admitted_examples - self._reported_examples
        self._report_progress(min(token_count * self._examples_per_token, unreported_examples), token_count)

    def record_live_slots(self, slot_count: int) -> None:
        """Record that `slot_count` slots of the KV cache are in use."""
        self._stats.peak_live_slots = max(self._stats.peak_live_slots, slot_count)

    def flush(self, finished_example_count: int) -> EngineStats:
        """Return and reset the counters, after `finished_example_count` more examples have finished."""
        self._finished_examples += finished_example_count
        self._report_progress(max(0, self._finished_examples - self._reported_examples), 0)
        stats = self._stats
        self._stats = EngineStats()
        return stats

    def _report_progress(self, example_count: float, token_count: int) -> None:
        """Pass `example_count` more examples and `token_count` more tokens to the progress callback."""
        self._reported_examples += example_count
        self._on_progress(example_count, token_count)
