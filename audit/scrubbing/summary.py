"""The result of scrubbing, which holds counts and no private text."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class ScrubSummary:
    """What `scrub` wrote to `path`. A text file counts as one record, unless it is read by lines."""

    path: Path
    file_count: int = 0
    record_count: int = 0  # Read, including the duplicates.
    changed_record_count: int = 0
    duplicate_count: int = 0
    replacement_counts: Counter[str] = field(default_factory=Counter)  # Occurrences, by the printable kind.
    finding_count: int | None = None  # None without an audit.
    omitted_count: int = 0  # Hidden files and directories, and caches of `datasets`.

    def to_json(self) -> dict[str, Any]:
        """Return the object that `scrub --json` prints."""
        return {
            "out": str(self.path),
            "files": self.file_count,
            "records": self.record_count,
            "records_changed": self.changed_record_count,
            "duplicates_dropped": self.duplicate_count,
            "replacements": dict(sorted(self.replacement_counts.items())),
            "findings": self.finding_count,
            "paths_omitted": self.omitted_count,
        }
