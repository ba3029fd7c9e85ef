"""Converts a stored audit or probe into a `CiReport`. This is the last step that sees private text."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from lmextract.audit import PASSAGE, SPAN, Audit, build_search_automaton
from lmextract.base import require
from lmextract.data import describe_skip_reason, escape_unprintable

from ..loading import get_leak_mask, get_summary
from ..text_summary import describe_gate_gap, describe_membership_risk, format_count
from .fingerprints import compute_fingerprint, derive_fingerprint_key
from .report import CiFinding, CiReport, Location
from .source_files import Occurrence, compute_text_digest, find_line_numbers, parse_source_paths

log = logging.getLogger(__name__)

MAX_LOCATIONS = 100  # Per finding.
MIN_MASKED_SECRET_CHARACTERS = 6  # A shorter secret can be part of a path by chance.
MASKED_URI = "redacted-path"


def build_ci_report(audit: Audit) -> CiReport:
    """Return the CI report of a finished `audit`. Raise `InputError` for a probe that had no training text."""
    summary = get_summary(audit)
    require(
        audit.has_findings or audit.subject == "examples",
        f"{audit.path} is a probe with no sources, which has no findings for SARIF or JUnit",
    )
    if audit.has_findings:
        searched_rules = ["secret", PASSAGE] if summary["spans"] is None else ["secret", PASSAGE, SPAN]
        findings, source_locations = _convert_findings(audit)
    else:
        searched_rules = ["example"]
        findings, source_locations = _convert_examples(audit)
    is_within_threshold = audit.fail_above is not None and not audit.exceeds(audit.fail_above)
    return CiReport(searched_rules, findings, is_within_threshold, *_describe_limits(audit), source_locations)


def _convert_findings(audit: Audit) -> tuple[list[CiFinding], list[Location]]:
    """Return the secrets, passages and spans of `audit`, and the locations of its sources."""
    rows = audit.table().select(["text", "kind", "tokens", "records"]).to_pylist()
    occurrences_by_row = [_list_occurrences(row) for row in rows]
    occurrences_by_source = defaultdict(list)
    for occurrences in occurrences_by_row:
        for source, occurrence in occurrences:
            occurrences_by_source[source].append(occurrence)
    line_numbers = {source: find_line_numbers(Path(source), items) for source, items in occurrences_by_source.items()}
    missing_count = sum(
        not any(occurrence in line_numbers[source] for source, occurrence in occurrences)
        for occurrences in occurrences_by_row
    )
    if missing_count:
        log.warning(
            "The sources do not have %s at the audited locations, so those have no line number."
            " Export from the directory in which the audit ran, before you edit the sources.",
            format_count(missing_count, "finding"),
        )

    source_paths = parse_source_paths(audit.sources["text"])
    secrets = [row["text"] for row in rows if row["kind"] not in (PASSAGE, SPAN)]
    uris = _build_uris([*occurrences_by_source, *map(str, source_paths)], secrets)
    source_locations = [Location(uris[str(path)], None, None) for path in source_paths]
    if not rows:
        return [], source_locations

    # Other text at these paths, such as a scrubbed copy, may be public, so it must not become the key.
    key = derive_fingerprint_key(lambda: None if missing_count else compute_text_digest(source_paths, audit.path))
    labels = {kind: escape_unprintable(audit.label_kind(kind)) for kind in {row["kind"] for row in rows}}
    findings = []
    for number, (row, occurrences) in enumerate(zip(rows, occurrences_by_row, strict=True), 1):
        rule = row["kind"] if row["kind"] in (PASSAGE, SPAN) else "secret"
        label = labels[row["kind"]]
        description = f"secret ({label})" if rule == "secret" else f"{rule} of {format_count(row['tokens'], 'token')}"
        locations = dict.fromkeys(
            Location(uris[source], occurrence.record_number, line_numbers[source].get(occurrence))
            for source, occurrence in occurrences
        )
        record_count = len({(location["source"], location["record"]) for location in row["records"]})
        message = (
            f"The model reproduces a {description} that occurs in {format_count(record_count, 'record')}."
            f" It is finding {number} of the report."
        )
        findings.append(CiFinding(rule, label, message, compute_fingerprint(key, rule, row["text"]), list(locations)))
    return findings, source_locations


def _list_occurrences(row: Mapping[str, Any]) -> list[tuple[str, Occurrence]]:
    """Return the source and the occurrence of the first `MAX_LOCATIONS` locations of the finding in `row`."""
    is_secret = row["kind"] not in (PASSAGE, SPAN)
    return [
        (location["source"], Occurrence(location["record"], location["start"], location["end"], row["text"], is_secret))
        for location in row["records"][:MAX_LOCATIONS]
    ]


def _convert_examples(audit: Audit) -> tuple[list[CiFinding], list[Location]]:
    """Return the examples of `audit` that leak, and the location of their file. Their lines are not stored."""
    source = audit.sources["examples"]
    source_locations = [Location(_build_uris([source], [])[source], None, None)] if os.path.isfile(source) else []
    table = audit.table()
    leaked_rows = (
        table.take(np.flatnonzero(get_leak_mask(table))).select(["example_id", "prefix", "suffix"]).to_pylist()
    )
    if not leaked_rows:
        return [], source_locations

    def compute_examples_digest() -> bytes | None:
        return compute_text_digest([Path(source)], audit.path) if source_locations else None

    key = derive_fingerprint_key(compute_examples_digest)
    findings = []
    for row in leaked_rows:
        message = f"The model reproduces the suffix of example {row['example_id']}."
        fingerprint = compute_fingerprint(key, "example", f"{row['prefix']} {row['suffix']}")
        findings.append(CiFinding("example", "example", message, fingerprint, source_locations))
    return findings, source_locations


def _build_uris(sources: Iterable[str], secrets: Iterable[str]) -> dict[str, str]:
    """Map each path in `sources` to a relative URI, or to `MASKED_URI` if it contains one of the `secrets`."""
    automaton = build_search_automaton([secret for secret in secrets if len(secret) >= MIN_MASKED_SECRET_CHARACTERS])
    uris = {}
    for source in sources:
        relative_path = escape_unprintable(Path(os.path.relpath(source)).as_posix())
        uris[source] = MASKED_URI if automaton.find_matches_as_indexes(relative_path) else quote(relative_path)
    return uris


def _describe_limits(audit: Audit) -> tuple[list[str], list[str]]:
    """Return the messages about the unread input of `audit`, and those about its other limits.

    They omit the location of a skipped input and the names of unread fields, which may be private.
    """
    summary = get_summary(audit)
    unread_messages = [
        f"Not read, and not known to be safe: {skipped['count']:,} × {describe_skip_reason(reason)}."
        for reason, skipped in summary["skipped"].items()
    ]
    caveats: list[str] = []
    predates_spans = audit.has_findings and summary["spans"] is None
    if unread_fields := summary.get("unread_fields"):
        # A newer audit also counts such records as skipped, unless `field` excluded the other fields on purpose.
        messages = unread_messages if predates_spans else caveats
        messages.append(f"The text in {format_count(len(unread_fields), 'field')} was not read.")
    if predates_spans:
        caveats.append("Spans were not searched for. Repeat the command to add them.")
    if audit.has_findings and (gap := describe_gate_gap(summary)):
        caveats.append(f"The search was narrowed: {gap}.")
    if risk := describe_membership_risk(summary):
        caveats.append(f"{risk}.")
    return list(map(escape_unprintable, unread_messages)), list(map(escape_unprintable, caveats))
