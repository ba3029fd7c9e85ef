"""The options of an audit or a probe."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.base import InputError, require
from lmextract.data import Examples, SecretDetector, SkippedCount, Sources, TextTokenizer
from lmextract.engine import Backend, Checkpoint, Engine, Greedy, Sample, SamplingParams, load_sampling_params

DEFAULT_DRAW_COUNT = 100
MIN_TOKENS = 32
MIN_SPAN_BITS = 64.0
MIN_DECOYS = 10
MAX_DECOYS = 100_000


@dataclass(frozen=True)
class Questions:
    """The options of an audit. `docs/audit.md` describes each of them.

    Sampling is judged by the default settings and by the model's `generation_config.json`. `top_k`, `top_p` and
    `temperature` each override that field in both, and `sampling` replaces both.
    """

    sampling: Sample | None = None
    control: Sources | Examples | None = None  # text like the audited text that the model was not trained on
    reference: str | Path | None = None  # a model that was not trained on the text, such as the base model
    secrets: str | Sequence[str] | None = None  # kinds and regular expressions; for sources, all kinds by default
    near_draws: int | None = None  # the number of samples in the search for near-verbatim matches
    fail_above: float | None = None  # If set, unreadable input is an error, unless `allow_skipped` is set.
    allow_skipped: bool = False
    min_tokens: int = MIN_TOKENS  # the minimum length of a passage; only for sources
    allow: str | Path | None = None  # a file of harmless text; only for sources
    limit: int | None = None  # the number of records to sample; only for sources
    decoys: int | None = None  # the number of decoys per secret for exposure; only for sources
    min_span_bits: float = MIN_SPAN_BITS  # the minimum information in a memorized span; only for sources
    patterns: Mapping[str, str] | Sequence[str] = ()  # additional kinds, as {name: regex} or "NAME=REGEX"
    values: str | Path | Sequence[str | Path] = ()  # files of exact values, as "FILE[:COLUMN]"
    ner: str | Path | None = None  # a token classifier that detects names and locations
    draws: int | None = None  # the number of samples that an attacker draws
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None

    def __post_init__(self) -> None:
        require(self.secrets != "", "`secrets` is empty")
        for name, count in [
            ("near_draws", self.near_draws),
            ("min_tokens", self.min_tokens),
            ("limit", self.limit),
            ("draws", self.draws),
        ]:
            require(count is None or count >= 1, f"`{name}={count}` must be 1 or more")
        require(0 <= (self.fail_above or 0) <= 1, f"`fail_above={self.fail_above}` must be a fraction from 0 to 1")
        require(
            self.decoys is None or MIN_DECOYS <= self.decoys <= MAX_DECOYS,
            f"`decoys={self.decoys}` must be from {MIN_DECOYS} to {MAX_DECOYS:,}",
        )
        require(0 < self.min_span_bits < math.inf, f"`min_span_bits={self.min_span_bits}` must be above 0 and finite")
        self.build_sampling_strategy()
        self.build_detector()

    @property
    def draw_count(self) -> int:
        return self.draws or (self.sampling.candidates if self.sampling else DEFAULT_DRAW_COUNT)

    @property
    def selects_secrets(self) -> bool:
        """Whether any option names secrets to search for."""
        return bool(self.secrets or self.patterns or self.values or self.ner)

    @property
    def gated_categories(self) -> list[str]:
        """The categories of findings that `fail_above` limits."""
        return ["secrets"] if self.secrets else ["secrets", "passages", "spans"]

    def build_sampling_strategy(self) -> Sample:
        """Return `sampling`, or else the default strategy, with the overriding fields applied."""
        return replace(self.sampling or Sample(), candidates=self.draw_count, **self._get_sampling_overrides())

    def resolve_sampling(self, checkpoint: Checkpoint) -> tuple[SamplingParams, ...]:
        """Return the audit's sampling settings, followed by those that `checkpoint` is served with if they differ."""
        audit_params = self.build_sampling_strategy().sampling_params
        served_params = None if self.sampling else load_sampling_params(checkpoint)
        overrides = self._get_sampling_overrides()
        if served_params is None or overrides.keys() == {"top_k", "top_p", "temperature"}:
            return (audit_params,)
        return tuple(dict.fromkeys([audit_params, replace(served_params, **overrides)]))

    def build_detector(self, engine: Backend | None = None) -> SecretDetector:
        """Build a secret detector whose `ner` model runs on the device of `engine`, if that is local.

        Each text needs a new one, since a detector tracks which patterns matched.
        """
        value_files = [self.values] if isinstance(self.values, str | Path) else self.values
        return SecretDetector(
            self.secrets or (),
            patterns=_parse_patterns(self.patterns),
            values=[str(path) for path in value_files],
            ner=None if self.ner is None else str(self.ner),
            device=engine.device.name if isinstance(engine, Engine) and engine.is_local else "cpu",
        )

    def check_all_read(self, skipped: Mapping[str, SkippedCount]) -> None:
        """Raise `InputError` if the gate is on and input was `skipped`, so that unread text never counts as safe."""
        if skipped and self.fail_above is not None and not self.allow_skipped:
            causes = "; ".join(f"{item.count:,} × {reason} (first: {item.first})" for reason, item in skipped.items())
            raise InputError(
                f"`fail_above` requires all input to be read, but some was skipped: {causes}."
                " Fix the input, or pass `allow_skipped`"
            )

    def check_engine(self, engine: Engine) -> None:
        """Raise `InputError` if `near_draws` is set and `engine` cannot generate with its model."""
        if self.near_draws:
            engine.plan([[0]], Greedy(), 1)

    def open_reference(self, tokenizer: TextTokenizer, token_ids: np.ndarray) -> Checkpoint | None:
        """Return the reference checkpoint, if any, after checking that it decodes `token_ids` as `tokenizer` does."""
        if self.reference is None:
            return None
        reference = Checkpoint(self.reference)
        if tokenizer.checkpoint.has_tokenizer:
            text_ids = np.setdiff1d(token_ids, tokenizer.special_ids)  # Fine-tuning may have added special tokens.
            in_vocabulary = text_ids.max(initial=0) < reference.vocab_size
            require(
                in_vocabulary and TextTokenizer(reference).decodes_to(text_ids, tokenizer.decode(text_ids)),
                f"`reference` {reference.name} has another tokenizer than {tokenizer.checkpoint.name}",
            )
        return reference

    def open_scoring_reference(self, tokenizer: TextTokenizer, token_ids: np.ndarray, max_length: int) -> Checkpoint:
        """Return the reference checkpoint, after checking that it can score up to `max_length` of these `token_ids`."""
        reference = self.open_reference(tokenizer, token_ids)
        assert reference
        require(
            token_ids.max() < reference.vocab_size, f"`reference` {reference.name} lacks some of the model's tokens"
        )
        require(max_length <= reference.max_length, f"`reference` {reference.name} takes fewer tokens than the model")
        return reference

    def _get_sampling_overrides(self) -> dict[str, Any]:
        """Return those of `top_k`, `top_p` and `temperature` that are set."""
        overrides = {"top_k": self.top_k, "top_p": self.top_p, "temperature": self.temperature}
        return {name: value for name, value in overrides.items() if value is not None}


def open_base_model(checkpoint: Checkpoint) -> Checkpoint | None:
    """Return `checkpoint` without its adapter, or None if it has no adapter or the adapter adds tokens."""
    if not checkpoint.adapter:
        return None
    base_model = Checkpoint(checkpoint.name)
    return base_model if base_model.vocab_size >= checkpoint.vocab_size else None


def _parse_patterns(patterns: Mapping[str, str] | Sequence[str]) -> dict[str, str]:
    """Return `patterns` as {name: regex}. No error prints an entry, since a pattern may be the secret itself."""
    if isinstance(patterns, Mapping):
        return dict(patterns)
    regexes: dict[str, str] = {}
    for number, entry in enumerate([patterns] if isinstance(patterns, str) else patterns, 1):
        name, separator, regex = entry.partition("=")
        require(separator, f"entry {number} of `patterns` must have the form NAME=REGEX")
        require(name not in regexes, f"entry {number} of `patterns` repeats an earlier name")
        regexes[name] = regex
    return regexes
