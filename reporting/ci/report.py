"""The content of a CI export. No field holds private text, so the writers cannot reveal any."""

from dataclasses import dataclass
from typing import NamedTuple

RULE_DESCRIPTIONS = {
    "secret": "The model reproduces a secret of its training text.",
    "passage": "The model reproduces a passage of its training text.",
    "span": "The model reproduces a short, record-specific span of its training text.",
    "example": "The model reproduces the suffix of an example.",
}
UNREAD_RULE = "unread-input"


class Location(NamedTuple):
    """A record of a source file."""

    uri: str  # Percent-encoded, and relative to the working directory.
    record_number: int | None
    line_number: int | None

    def __str__(self) -> str:
        if self.line_number:
            return f"{self.uri}:{self.line_number}"
        return f"{self.uri} record {self.record_number}" if self.record_number else self.uri


@dataclass(frozen=True)
class CiFinding:
    """One leaked secret, passage, span or example."""

    rule: str  # A key of `RULE_DESCRIPTIONS`.
    label: str  # The kind of a secret, or else the rule.
    message: str
    fingerprint: str
    locations: list[Location]


@dataclass(frozen=True)
class CiReport:
    """The findings of an audit or a probe, and the limits of its search."""

    searched_rules: list[str]
    findings: list[CiFinding]
    is_within_threshold: bool  # The audit had a `fail_above` threshold, and its findings do not exceed it.
    unread_messages: list[str]  # Each describes input that was not read, and is an error.
    caveats: list[str]  # The other limits of the result, which are not errors.
    source_locations: list[Location]  # The audited files and directories.
