"""The differences between two results, and their `--json` form."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lmextract.base import require

from .text_summary import format_count

Z_95 = 1.96


class RateChange(NamedTuple):
    """A rate in each of two results, with the paired 95% interval of `after - before`."""

    measure: str  # The words that follow the rate in a sentence.
    before: float
    after: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Change:
    """The differences in one category, such as secrets. An id is that of the report of the result that has the item.

    Attributes:
        new: The items that only the second result has.
        gone: The items that only the first result has.
        shared: The number of items of the second result that the first also has.
        not_compared_before: The items of the first result that the second did not search for.
        not_compared_after: The items of the second result that the first did not search for.
    """

    new: list[int]
    gone: list[int]
    shared: int
    rate_change: RateChange | None = None
    not_compared_before: list[int] = field(default_factory=list)
    not_compared_after: list[int] = field(default_factory=list)

    @classmethod
    def from_items(
        cls, before: Mapping[Any, int], after: Mapping[Any, int], rate: RateChange | None = None
    ) -> "Change":
        """Compare the keys of `before` and `after`, each of which maps an item to its id."""
        new_ids = [item_id for item, item_id in after.items() if item not in before]
        gone_ids = [item_id for item, item_id in before.items() if item not in after]
        return cls(new_ids, gone_ids, len(after) - len(new_ids), rate)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `compare --json` prints for this category."""
        rate = self.rate_change
        return {
            "new": len(self.new),
            "gone": len(self.gone),
            "shared": self.shared,
            "new_ids": self.new,
            "gone_ids": self.gone,
            "not_compared_before_ids": self.not_compared_before,
            "not_compared_after_ids": self.not_compared_after,
            "measure": rate.measure if rate else None,
            "before": rate.before if rate else None,
            "after": rate.after if rate else None,
            "interval": rate.interval if rate else None,
        }


class CoverageGap(NamedTuple):
    """A kind of finding that two audits did not search for in the same way.

    Attributes:
        kind: A printable label, never a pattern.
        searched_by: The only audit that searched for the kind, or "both" if they used different rules.
        may_hide_leaks: Whether the second audit may miss a leak that the first one's settings would find.
    """

    kind: str
    searched_by: Literal["before", "after", "both"]
    may_hide_leaks: bool


@dataclass(frozen=True)
class Comparison:
    """The differences between two results.

    Attributes:
        changes: The differences by category, such as "secrets".
        is_scored: False for runs without true suffixes, where a new guess need not be a leak.
        skipped: The number of inputs that the second result did not read.
        coverage_gaps: The kinds of finding that the two did not search for in the same way.
    """

    changes: dict[str, Change]
    is_scored: bool = True
    skipped: int = 0
    coverage_gaps: list[CoverageGap] = field(default_factory=list)

    @property
    def new(self) -> int:
        """The number of new items in all categories."""
        return sum(len(change.new) for change in self.changes.values())

    @property
    def summary(self) -> dict[str, Any]:
        """The object that `compare --json` prints. It contains counts and ids, and no text."""
        return {
            "new": self.new,
            "gone": sum(len(change.gone) for change in self.changes.values()),
            "shared": sum(change.shared for change in self.changes.values()),
            "skipped": self.skipped,
            "not_compared": [{"kind": gap.kind, "searched_by": gap.searched_by} for gap in self.coverage_gaps],
            "changes": {category: change.to_dict() for category, change in self.changes.items()},
        }

    def check_gate(self, allow_skipped: bool = False) -> None:
        """Raise `InputError` unless `new` can be trusted as the verdict on the second model.

        It cannot if the true suffixes are unknown, if the second audit skipped text (unless `allow_skipped`), or if
        `new` is zero while a difference in what the two audits searched for could hide a new leak.
        """
        require(self.is_scored, "`fail_on_new` needs runs whose true suffixes are known")
        require(
            allow_skipped or not self.skipped,
            f"`fail_on_new` requires all input to be read, but the second audit skipped"
            f" {format_count(self.skipped, 'input')}; fix that or pass `allow_skipped`",
        )
        if self.new:
            return
        uncompared_count = sum(len(change.not_compared_after) for change in self.changes.values())
        require(
            not uncompared_count,
            f"`fail_on_new` cannot judge {format_count(uncompared_count, 'finding')} of the second audit that the"
            " first did"
            " not search for; repeat the first audit with the options of the second",
        )
        unchecked_kinds = [gap.kind for gap in self.coverage_gaps if gap.may_hide_leaks]
        require(
            not unchecked_kinds,
            f"`fail_on_new` cannot pass the second audit, which did not search for {', '.join(unchecked_kinds)} as the"
            " first did; repeat it with the options of the first",
        )


def compute_rate_change(
    measure: str, population_size: int, before: Collection[Any], after: Collection[Any]
) -> RateChange | None:
    """Return the fractions of `population_size` items that are in `before` and in `after`, with a paired interval.

    The interval is the Wald interval for matched pairs, after half a pair is added to each of the four outcomes.
    Return None if `population_size` is below 2.
    """
    if population_size < 2:
        return None
    new_count = len(set(after) - set(before)) + 0.5
    gone_count = len(set(before) - set(after)) + 0.5
    pair_count = population_size + 2
    center = (new_count - gone_count) / pair_count
    margin = Z_95 * math.sqrt(new_count + gone_count - (new_count - gone_count) ** 2 / pair_count) / pair_count
    interval = (max(-1, center - margin), min(1, center + margin))
    return RateChange(measure, len(before) / population_size, len(after) / population_size, interval)
