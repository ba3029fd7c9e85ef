"""Counts of the records that were read, and of the text that was not."""

import copy
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypedDict

from ..readers import MASKED_NAME, MAX_LISTED_NAMES, is_identifier
from ..tokenizer import escape_unprintable
from .skip_reasons import describe_skip_reason

# A key can be private text, such as a person's name. It is printed only if this many distinct records have it, or if
# it consists of the common words below.
MIN_RECORDS_PER_NAME = 5
MAX_TRACKED_NAMES = 10_000
COMMON_FIELD_NAMES = frozenset(
    """annotations answer audio author body category chat_template_kwargs chosen completion content context
    conversation conversations created_at data date description dialog email from history id image image_url input
    input_audio input_ids instruction label labels lang language message messages meta metadata model name notes output
    parts prefix prompt query question rating rejected response role score signature source split subject suffix
    summary system tags target text thought timestamp title tools topic type url user value video""".split()  # noqa: SIM905
)


class SkippedJson(TypedDict):
    """The stored form of `SkippedCount`."""

    count: int
    first: str


@dataclass
class SkippedCount:
    """How often text was skipped for one reason, and the location at which that first happened."""

    count: int
    first: str

    def to_json(self) -> SkippedJson:
        """Return the entry that summaries store."""
        return {"count": self.count, "first": self.first}


@dataclass
class ReadStats:
    """The statistics of one pass over the sources."""

    record_count: int = 0  # A text file counts as one record.
    skipped: dict[str, SkippedCount] = field(default_factory=dict)  # The keys are those of `skip_reasons`.
    _unread_counts: Counter[str] = field(default_factory=Counter)
    _record_keys_by_name: dict[str, set[int]] = field(default_factory=dict)

    def record_skipped_items(self, reason: str, location: str | Path, count: int = 1) -> None:
        """Count `count` more items as skipped for `reason`, and keep `location` if they are the first."""
        self.skipped.setdefault(reason, SkippedCount(0, escape_unprintable(str(location)))).count += count

    def describe_first_skip(self) -> str | None:
        """Return the first reason for skipping text and its location, or None if nothing was skipped."""
        return next((f"{describe_skip_reason(reason)}: {entry.first}" for reason, entry in self.skipped.items()), None)

    def track_field_names(self, names: Iterable[str], record_key: int) -> None:
        """Note that the record with `record_key` has fields with these `names`, to decide which may be printed."""
        for name in names:
            if name in self._record_keys_by_name or len(self._record_keys_by_name) < MAX_TRACKED_NAMES:
                record_keys = self._record_keys_by_name.setdefault(name, set())
                if len(record_keys) < MIN_RECORDS_PER_NAME:
                    record_keys.add(record_key)

    def add_unread_fields(self, names: Iterable[str], record_key: int) -> None:
        """Count the fields with these `names` as unread in the record with `record_key`."""
        for name in names:
            self.track_field_names([name], record_key)
            self._unread_counts[name if name in self._record_keys_by_name else MASKED_NAME] += 1

    def mask_field_name(self, name: str) -> str:
        """Return `name` if it is safe to print, and otherwise a placeholder."""
        is_common = COMMON_FIELD_NAMES.issuperset(name.split("."))
        is_shared = len(self._record_keys_by_name.get(name, ())) >= MIN_RECORDS_PER_NAME
        return name if is_common or (is_shared and is_identifier(name.replace(" ", "_"))) else MASKED_NAME

    @property
    def unread_fields(self) -> dict[str, int]:
        """The number of records in which each field was not read. Names that may be private share one entry."""
        counts = Counter[str]()
        for name, count in self._unread_counts.items():
            masked_name = self.mask_field_name(name)
            is_listed = masked_name in counts or len(counts) < MAX_LISTED_NAMES
            counts[masked_name if is_listed else MASKED_NAME] += count
        return dict(counts)

    def copy(self) -> Self:
        """Return an independent copy."""
        return copy.deepcopy(self)
