"""The types of an audit's summary and plan. `docs/formats.md` describes the keys, which are part of the format."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from lmextract.data import SkippedJson
from lmextract.engine.server import ServerDescription


class KindCounts(TypedDict):
    count: int
    leaked: int


class SummaryHeader(TypedDict):
    """What an audit of sources or a probe searched for."""

    model: str
    adapter: str | None
    dtype: str
    server: ServerDescription | None
    draws: int
    sampling: list[dict[str, float]]
    min_tokens: int
    min_span_bits: float | None  # None if a stored audit did not search for spans
    searched_kinds: list[str]
    excluded_kinds: list[str]
    gated: list[str]


class FindingCounts(TypedDict):
    """The findings in one index. The optional counts are None in audits of format versions 1 and 2."""

    records: int
    tokens_read: int
    tokens_reproduced: int
    passages: int
    spans: int | None
    records_with_spans: int | None
    records_with_findings: int | None
    secrets: int
    secrets_leaked: int
    secrets_greedy: int
    kinds: dict[str, KindCounts]


class MembershipSummary(TypedDict):
    count: int
    membership: dict[str, dict[str, float]]
    reversed: list[str]


class SourcesControlSummary(FindingCounts, MembershipSummary):
    findings: int


class MemorizationMeans(TypedDict):
    """Both are None after an audit by generation, which does not score every token."""

    exact_memorisation: float | None
    extraction_strength: float | None


class ExposureSummary(TypedDict):
    decoys: int
    secrets: int
    exposed: int
    median: float | None
    control_median: float | None
    reference_median: float | None


class NearVerbatimCounts(TypedDict):
    secrets: int
    stretches: int


class SourcesReferenceSummary(TypedDict):
    findings: int


class SourcesSummary(SummaryHeader, FindingCounts, MemorizationMeans):
    subject: str
    sampled: bool
    skipped: dict[str, SkippedJson]
    unread_fields: dict[str, int]
    forms: list[dict[str, str]]
    openings: int
    span_reference: str | None
    tokens_rescored: int
    rounding: int
    exposure: ExposureSummary | None
    reference: SourcesReferenceSummary | None
    control: SourcesControlSummary | None
    near_verbatim: NearVerbatimCounts | None


class ExampleCounts(TypedDict):
    count: int
    reproduced: int
    leaked: int
    rate: float
    rate_interval: list[float]
    expected_in_draws: float


class ExamplesControlSummary(ExampleCounts):
    membership: dict[str, dict[str, float]]
    reversed: list[str]


class ExamplesReferenceSummary(TypedDict):
    reproduced: int
    added: int


class ExamplesSummary(ExampleCounts):
    subject: str
    model: str
    server: ServerDescription | None
    draws: int
    sampling: list[dict[str, float]]
    skipped: dict[str, SkippedJson]
    tokens_rescored: int
    reference: ExamplesReferenceSummary | None
    near_verbatim: int | None
    control: ExamplesControlSummary | None


class TimeEstimate(TypedDict):
    projection: bool
    model: str
    device: str
    dtype: str
    work: dict[str, int]
    seconds: float


class AuditPlan(TimeEstimate):
    records: int
    tokens: int
    secrets: int | None
    skipped: dict[str, SkippedJson]
    unread_fields: NotRequired[dict[str, int]]  # only for sources


def compute_gate_fractions(counts: Mapping[str, Any], gated_categories: Sequence[str]) -> dict[str, float]:
    """Return the fraction that leaks in each of the `gated_categories`, from the `FindingCounts` in `counts`."""
    fractions = {
        "secrets": counts["secrets_leaked"] / max(1, counts["secrets"]),
        "passages": counts["tokens_reproduced"] / counts["tokens_read"],
        "spans": (counts["records_with_spans"] or 0) / counts["records"],
    }
    return {name: fractions[name] for name in gated_categories}
