"""A comparison as labeled lines of text. No line contains audited text."""

from pathlib import Path

from .changes import Change, Comparison, CoverageGap
from .text_summary import Lines, format_count

MAX_SHOWN_IDS = 10


def format_comparison(comparison: Comparison, before: str | Path, after: str | Path) -> Lines:
    """Return the lines that describe `comparison`, with `before` and `after` as the names of the two results."""
    lines = []
    for category, change in comparison.changes.items():
        lines += _format_change(category, change, before, after)
    lines += _format_coverage_gaps(comparison.coverage_gaps, before, after)
    if comparison.skipped:
        lines.append(("Not read", f"{after} skipped {format_count(comparison.skipped, 'input')}"))
    return lines


def _format_change(category: str, change: Change, before: str | Path, after: str | Path) -> Lines:
    """Return the counts, the rate change and the first ids of the `change` in one `category`."""
    counts = f"{len(change.new):,} new, {len(change.gone):,} gone, {change.shared:,} shared"
    if uncompared_count := len(change.not_compared_before) + len(change.not_compared_after):
        counts += f", {uncompared_count:,} not compared"
    lines = [(category.capitalize(), counts)]
    if rate := change.rate_change:
        low, high = (f"{100 * bound:+.1f}" for bound in rate.interval)
        rates = f"from {rate.before:.1%} to {rate.after:.1%} {rate.measure}"
        lines.append(("  change", f"{rates} (95% interval {low} to {high} percentage points)"))
    id_groups = [
        ("  new", change.new, after),
        ("  gone", change.gone, before),
        ("  not compared", change.not_compared_after, after),
        ("  not compared", change.not_compared_before, before),
    ]
    return lines + [(label, f"{_format_ids(ids)} in {name}") for label, ids, name in id_groups if ids]


def _format_ids(ids: list[int]) -> str:
    """Return the first `ids` as report anchors, such as "#1, #4, …"."""
    shown = ", ".join(f"#{item_id}" for item_id in ids[:MAX_SHOWN_IDS])
    return f"{shown}, …" if len(ids) > MAX_SHOWN_IDS else shown


def _format_coverage_gaps(gaps: list[CoverageGap], before: str | Path, after: str | Path) -> Lines:
    """Return a line for the kinds that `before` did not search for, one for `after`, and one for differing rules."""
    explanations = {
        "after": f"{before} did not search for",
        "before": f"{after} did not search for",
        "both": "the two used different rules for",
    }
    lines = []
    for searched_by, explanation in explanations.items():
        if kinds := [gap.kind for gap in gaps if gap.searched_by == searched_by]:
            lines.append(("Not compared", f"{explanation} {', '.join(kinds)}"))
    return lines
