"""Writes a `CiReport` as SARIF 2.1.0."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lmextract.base import atomic_write

from .report import RULE_DESCRIPTIONS, UNREAD_RULE, CiFinding, CiReport, Location

SCHEMA_URI = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
SARIF_HEADER = b'{"version": "2.1.0", "runs": [{"tool": {"driver": {"name": "lmextract"'  # It marks an earlier export.
FINGERPRINT_NAME = "lmextractFinding/v1"
LEAK_HELP = "Scrub and deduplicate the training text, train for fewer epochs, and audit again."
UNREAD_DESCRIPTION = "Some input was not read, and is not known to be safe."
UNREAD_HELP = "Fix the input that the audit lists as not read, and audit again."


def write_sarif(path: Path, report: CiReport) -> None:
    """Write `report` to `path` with one result for each finding, and one for each cause of unread input."""
    rules = [_build_rule(rule, RULE_DESCRIPTIONS[rule], LEAK_HELP) for rule in report.searched_rules]
    rules.append(_build_rule(UNREAD_RULE, UNREAD_DESCRIPTION, UNREAD_HELP))
    level = "warning" if report.is_within_threshold else "error"
    results = [_build_result(finding, level) for finding in report.findings]
    source_locations = list(map(_build_location, report.source_locations[:1]))
    results += [
        {"ruleId": UNREAD_RULE, "level": "error", "message": {"text": message}, "locations": source_locations}
        for message in report.unread_messages
    ]
    invocation = {
        "executionSuccessful": not report.unread_messages,
        "toolExecutionNotifications": [{"level": "warning", "message": {"text": text}} for text in report.caveats],
    }
    run = {
        "tool": {"driver": {"name": "lmextract", "version": version("lmextract"), "rules": rules}},
        "invocations": [invocation],
        "results": results,
    }
    with atomic_write(path) as file:
        file.write(json.dumps({"version": "2.1.0", "runs": [run], "$schema": SCHEMA_URI}).encode() + b"\n")


def _build_rule(rule: str, description: str, help_text: str) -> dict[str, Any]:
    """Return the SARIF `reportingDescriptor` of `rule`."""
    return {
        "id": rule,
        "shortDescription": {"text": description},
        "fullDescription": {"text": description},
        "help": {"text": help_text},
    }


def _build_result(finding: CiFinding, level: str) -> dict[str, Any]:
    """Return the SARIF `result` of `finding`. Its first location is the primary one, and the others are related."""
    locations = list(map(_build_location, finding.locations))
    return {
        "ruleId": finding.rule,
        "level": level,
        "message": {"text": finding.message},
        "locations": locations[:1],
        "relatedLocations": [{"id": index, **location} for index, location in enumerate(locations[1:], 1)],
        "fingerprints": {FINGERPRINT_NAME: finding.fingerprint},
        "partialFingerprints": {FINGERPRINT_NAME: finding.fingerprint},
        "properties": {"kind": finding.label},
    }


def _build_location(location: Location) -> dict[str, Any]:
    """Return the SARIF form of `location`, which has a region only if its line is known."""
    physical_location: dict[str, Any] = {"artifactLocation": {"uri": location.uri}}
    if location.line_number:
        physical_location["region"] = {"startLine": location.line_number}
    record_message = {"message": {"text": f"record {location.record_number}"}} if location.record_number else {}
    return {"physicalLocation": physical_location, **record_message}
