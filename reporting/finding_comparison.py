"""Compares the secrets, passages and spans of two audits of training text, or of two probes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from lmextract.audit import PASSAGE, SPAN, Audit, build_search_automaton
from lmextract.data import BUILTIN_KINDS

from .changes import Change, CoverageGap, RateChange, compute_rate_change
from .loading import get_summary

# The other audit may lack this many characters at each end of a passage or span, and at most a twentieth of it.
MAX_END_TOLERANCE = 20
END_TOLERANCE_DIVISOR = 20

RecordKey = tuple[str, int]  # A source file and a record number.


class _Finding(NamedTuple):
    """A row of `findings.parquet`, with its number in the report and the printable label of its kind."""

    number: int
    text: str
    kind: str
    records: frozenset[RecordKey]

    @property
    def is_secret(self) -> bool:
        return self.kind not in (PASSAGE, SPAN)


@dataclass(frozen=True)
class _AuditFindings:
    """The findings of one audit, and what it searched for.

    Attributes:
        detectors: For each kind that was searched for, a fingerprint of its rules. Spans are one of the kinds.
        tested_secrets: Every secret that was tested, leaked or not. A probe stores only those that leaked.
    """

    findings: list[_Finding]
    detectors: dict[str, object]
    tested_secrets: set[str]

    @classmethod
    def from_audit(cls, audit: Audit, use_file_names: bool) -> Self:
        """Read the tables of `audit`. With `use_file_names`, a record is identified without its directory."""
        label_kind = cache(audit.label_kind)
        findings = []
        for number, row in enumerate(audit.table().select(["text", "kind", "records"]).to_pylist(), 1):
            records = frozenset(
                (Path(location["source"]).name if use_file_names else location["source"], location["record"])
                for location in row["records"]
            )
            findings.append(_Finding(number, row["text"], label_kind(row["kind"]), records))

        detectors: dict[str, object] = dict(audit.describe_detectors())
        if audit.settings["min_span_bits"] is not None:
            span_reference = get_summary(audit).get("span_reference")
            detectors[SPAN] = (audit.settings["min_span_bits"], span_reference, audit.settings["reference"])

        tested_secrets = {finding.text for finding in findings if finding.is_secret}
        if audit.subject == "sources":
            tested_secrets.update(audit.table("secrets")["text"].to_pylist())
        return cls(findings, detectors, tested_secrets)

    def get_records(self, kinds: Collection[str]) -> set[RecordKey]:
        """Return the records that contain a finding of one of `kinds`."""
        return {record for finding in self.findings if finding.kind in kinds for record in finding.records}

    def get_leaked_secrets(self) -> set[str]:
        return {finding.text for finding in self.findings if finding.is_secret}


class _Partition(NamedTuple):
    """The findings of one audit, by what the other audit says about them."""

    shared: list[_Finding]
    exclusive: list[_Finding]  # The other audit searched for them, and they did not leak there.
    not_compared: list[_Finding]  # The other audit did not search for them.


def compare_findings(before: Audit, after: Audit) -> tuple[dict[str, Change], list[CoverageGap]]:
    """Return the changes from `before` to `after` by category, and the kinds that they did not search for alike."""
    has_moved = before.sources["text"] != after.sources["text"]
    first = _AuditFindings.from_audit(before, has_moved)
    second = _AuditFindings.from_audit(after, has_moved)
    gaps = _find_coverage_gaps(first, second)
    rates = _compute_rates(before, first, second, {gap.kind for gap in gaps})

    first_partition = _partition_findings(first, second)
    second_partition = _partition_findings(second, first)
    changes = {
        category: Change(
            new=_get_numbers(second_partition.exclusive, category),
            gone=_get_numbers(first_partition.exclusive, category),
            shared=len(_get_numbers(second_partition.shared, category)),
            rate_change=rate,
            not_compared_before=_get_numbers(first_partition.not_compared, category),
            not_compared_after=_get_numbers(second_partition.not_compared, category),
        )
        for category, rate in rates.items()
        if category != "spans" or SPAN in first.detectors | second.detectors
    }
    return changes, gaps


def find_contained_texts(texts: Sequence[str], containers: Collection[str]) -> set[int]:
    """Return the indices of the `texts` that occur inside one of `containers`. An empty text occurs nowhere."""
    if not texts:
        return set()
    matches = build_search_automaton([text or "\0\0" for text in texts]).find_matches_as_indexes(
        "\0".join(filter(None, containers)), overlapping=True
    )
    return {index for index, _, _ in matches}


def trim_ends(text: str) -> str:
    """Return `text` without the characters at each end by which a passage or span may shift between two audits."""
    tolerance = min(MAX_END_TOLERANCE, len(text) // END_TOLERANCE_DIVISOR)
    return text[tolerance : len(text) - tolerance]


def _partition_findings(audit: _AuditFindings, other: _AuditFindings) -> _Partition:
    """Split the findings of `audit` into those that `other` has too, lacks, and did not search for.

    A finding is shared if its text lies inside a finding of any kind in `other`, so it may change its kind. A secret
    that `other` tested is shared only if it leaked there.
    """
    cores = [finding.text if finding.is_secret else trim_ends(finding.text) for finding in audit.findings]
    contained_indices = find_contained_texts(cores, [finding.text for finding in other.findings])
    other_secrets = other.get_leaked_secrets()
    spans_around_secrets = _find_spans_containing(audit.findings, other_secrets - audit.tested_secrets)

    partition = _Partition([], [], [])
    for index, finding in enumerate(audit.findings):
        if finding.is_secret and finding.text in other.tested_secrets:
            (partition.shared if finding.text in other_secrets else partition.exclusive).append(finding)
        elif index in contained_indices or finding.number in spans_around_secrets:
            partition.shared.append(finding)
        elif audit.detectors.get(finding.kind) == other.detectors.get(finding.kind):
            partition.exclusive.append(finding)
        else:
            partition.not_compared.append(finding)
    return partition


def _find_spans_containing(findings: list[_Finding], secrets: set[str]) -> set[int]:
    """Return the numbers of the spans among `findings` that mostly consist of one of `secrets`.

    Such a span is the same leak as the secret, reported by an audit that had no detector for it.
    """
    patterns = [secret for secret in secrets if secret]
    if not patterns:
        return set()
    automaton = build_search_automaton(patterns)
    return {
        finding.number
        for finding in findings
        if finding.kind == SPAN
        and 2 * sum(end - start for _, start, end in automaton.find_matches_as_indexes(finding.text))
        >= len(finding.text)
    }


def _find_coverage_gaps(before: _AuditFindings, after: _AuditFindings) -> list[CoverageGap]:
    """Return a gap for each kind that only one audit searched for, or that the two searched for with other rules."""
    is_upgrade = SPAN not in before.detectors and SPAN in after.detectors
    gaps = []
    for kind in before.detectors | after.detectors:
        if kind not in before.detectors:
            gaps.append(CoverageGap(kind, "after", may_hide_leaks=False))
        elif kind not in after.detectors:
            gaps.append(CoverageGap(kind, "before", may_hide_leaks=True))
        elif before.detectors[kind] != after.detectors[kind]:
            # The built-in rules of this release supersede those of the release that had no spans.
            gaps.append(CoverageGap(kind, "both", may_hide_leaks=not (is_upgrade and kind in BUILTIN_KINDS)))
    return gaps


def _compute_rates(
    audit: Audit, before: _AuditFindings, after: _AuditFindings, differing_kinds: set[str]
) -> dict[str, RateChange | None]:
    """Return the rate change of each category, or None where `differing_kinds` makes the rates incomparable.

    `audit` supplies the number of secrets and records.
    """
    summary = get_summary(audit)

    def compare_records(measure: str, kinds: Collection[str]) -> RateChange | None:
        records_before = before.get_records(kinds)
        records_after = after.get_records(kinds)
        record_count = max(summary["records"], len(records_before | records_after))
        return compute_rate_change(measure, record_count, records_before, records_after)

    secret_rate = None
    if not differing_kinds - {SPAN}:
        secrets_before = before.get_leaked_secrets()
        secrets_after = after.get_leaked_secrets()
        secret_count = max(summary["secrets"], len(secrets_before | secrets_after))
        secret_rate = compute_rate_change("of the secrets leak", secret_count, secrets_before, secrets_after)
    span_rate = None
    if SPAN not in differing_kinds:
        # Passages are included, so that a span that grows into a passage does not lower the rate.
        span_rate = compare_records("of the records hold a span or a passage", [SPAN, PASSAGE])
    return {
        "secrets": secret_rate,
        "passages": compare_records("of the records hold one", [PASSAGE]),
        "spans": span_rate,
    }


def _get_numbers(findings: list[_Finding], category: str) -> list[int]:
    """Return the report numbers of the `findings` in `category`: "secrets", "passages" or "spans"."""
    categories = {PASSAGE: "passages", SPAN: "spans"}
    return [finding.number for finding in findings if categories.get(finding.kind, "secrets") == category]
