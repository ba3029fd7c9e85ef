"""The content of a report, and its JSON form for the scripts in `assets/`.

Private text may lie only in the fields that `ReportPage.redact` drops.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from ..text_summary import Lines

MAX_CURVE_POINTS = 300

Status = Literal["leak", "warning", "clean", "neutral"]
Points = list[list[float]]  # [x, y] pairs.


@dataclass(frozen=True)
class Verdict:
    """The conclusion that opens a report. It contains no private text.

    Attributes:
        status: Selects the color.
        conclusion: A short sentence, such as "No leak was found".
        figure: The main number, formatted.
        caption: The words that follow `figure`.
        remarks: Sentences that qualify the conclusion.
        provenance: The date, the version and the hashes that identify what was tested.
    """

    status: Status
    conclusion: str
    figure: str
    caption: str
    remarks: Sequence[str] = ()
    provenance: Lines = field(default_factory=list)


@dataclass(frozen=True)
class Chart:
    """Step curves over a logarithmic x axis.

    Attributes:
        series: The points of each curve, by name.
        y_unit: Whether y is a fraction, shown as a percentage, or a count.
        is_roc: Whether x is a fraction too, and the chance line is drawn.
        marker: The x and the label of a vertical line.
    """

    title: str
    x_label: str
    y_label: str
    series: dict[str, Points]
    y_unit: Literal["fraction", "count"] = "fraction"
    is_roc: bool = False
    marker: tuple[float, str] | None = None

    @property
    def coinciding_series(self) -> list[list[str]]:
        """The groups of two or more series that have equal points, and so hide each other."""
        groups: dict[str, list[str]] = {}
        for name, points in self.series.items():
            corners = [point for index, point in enumerate(points) if not index or point[1] != points[index - 1][1]]
            groups.setdefault(str(corners), []).append(name)
        return [names for names in groups.values() if len(names) > 1]

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `chart.js` draws."""
        names = list(self.series)
        return {
            "xLabel": self.x_label,
            "yLabel": self.y_label,
            "series": list(self.series.values()),
            "coincidingGroups": [[names.index(name) for name in group] for group in self.coinciding_series],
            "yUnit": self.y_unit,
            "isRoc": self.is_roc,
            "marker": self.marker,
        }


@dataclass(frozen=True)
class TextRow:
    """One labeled line of text in an entry. The other fields refer to `pieces` by index.

    Attributes:
        pieces: The text, split into tokens or into runs of tokens.
        losses: The negative log-probability of each leading piece, in tenths of a nat to keep the page small.
        mismatches: The pieces in which the model and the true text differ.
        first_mismatch: The piece that is marked as the first difference.
        finding_numbers: For a document, the finding that each piece belongs to, or 0.
    """

    label: str
    pieces: list[str]
    losses: Sequence[int] = ()
    mismatches: Sequence[int] = ()
    first_mismatch: int | None = None
    finding_numbers: Sequence[int] = ()
    notes: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `entries.js` renders."""
        return _drop_empty_fields(
            {
                "label": self.label,
                "pieces": self.pieces,
                "losses": self.losses,
                "mismatches": self.mismatches,
                "firstMismatch": self.first_mismatch,
                "findingNumbers": self.finding_numbers,
                "notes": " · ".join(self.notes),
            }
        )


@dataclass
class ReportEntry:
    """One finding, example, output or document in the list of a report.

    Attributes:
        key: The anchor. A link to "#key" opens the report at this entry.
        category: The heading, such as "leaked secret".
        is_leak: Whether the heading is highlighted as a leak.
        kind: The printable label of a secret's kind.
        notes: Figures and fixed phrases, without private text.

    The remaining attributes are private:
        locations: The names of all records that contain the text.
        mismatch_note: A sentence on the first token in which the model and the true text differ.
        collapsed_rows: Rows that are shown on request.
        document_key: The key of a document that contains the finding.
        marked_ranges: For a document, the [start, end] fractions of its length that lie in findings.
    """

    key: str
    category: str
    is_leak: bool = False
    kind: str = ""
    notes: Sequence[str] = ()
    locations: Sequence[str] = ()
    prompt: str = ""
    rows: Sequence[TextRow] = ()
    mismatch_note: str = ""
    collapsed_rows: Sequence[TextRow] = ()
    document_key: str = ""
    marked_ranges: Sequence[Sequence[float]] = ()

    def redact(self) -> "ReportEntry":
        """Return a copy without the private attributes."""
        return ReportEntry(self.key, self.category, self.is_leak, self.kind, self.notes)

    def to_dict(self, location_indices: dict[str, int]) -> dict[str, Any]:
        """Return the object that `entries.js` renders, with each location replaced by its `location_indices` entry."""
        return _drop_empty_fields(
            {
                "key": self.key,
                "category": self.category,
                "isLeak": self.is_leak or None,
                "kind": self.kind,
                "notes": " · ".join(self.notes),
                "locationIndices": [location_indices[location] for location in self.locations],
                "prompt": self.prompt,
                "rows": [row.to_dict() for row in self.rows],
                "mismatchNote": self.mismatch_note,
                "collapsedRows": [row.to_dict() for row in self.collapsed_rows],
                "documentKey": self.document_key,
                "markedRanges": self.marked_ranges,
            }
        )


class View(NamedTuple):
    """An option of the filter menu.

    Attributes:
        indices: The entries to list, in order.
        total: The size of the set that they are selected from, for a count such as "3 of 12 findings".
        noun: The plural name of that set.
    """

    name: str
    indices: Sequence[int]
    total: int
    noun: str


@dataclass(frozen=True)
class ReportPage:
    """Everything that a report shows.

    Attributes:
        figures: The labeled summary lines, which may name files and fields.
        redacted_figures: The same lines without those names.
        guidance: Titled paragraphs on the terms, the limits and the next steps. Backticks mark code.
        shaded_text: The name of the text whose tokens are shaded by probability.
        views: The filters. The page opens on the first one.
        documents: Entries that a redacted page omits entirely.
        membership_table: The rows of the membership metrics, with a header row.
    """

    title: str
    verdict: Verdict
    figures: Lines
    redacted_figures: Lines
    guidance: Lines
    shaded_text: str
    entries: list[ReportEntry]
    views: list[View]
    chart: Chart | None = None
    documents: list[ReportEntry] = field(default_factory=list)
    membership_table: list[list[str]] = field(default_factory=list)
    is_redacted: bool = False

    def redact(self) -> Self:
        """Return a copy without text, tokens, record ids, or names of files and fields."""
        entries = [entry.redact() for entry in self.entries]
        return replace(self, figures=self.redacted_figures, entries=entries, documents=[], is_redacted=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the data of the page's scripts. Each distinct location is stored once."""
        entries = self.entries + self.documents
        views = list(self.views)
        if self.documents:
            views.append(View("documents", range(len(self.entries), len(entries)), len(self.documents), "documents"))
        locations = list(dict.fromkeys(location for entry in entries for location in entry.locations))
        location_indices = {location: index for index, location in enumerate(locations)}
        return {
            "entries": [entry.to_dict(location_indices) for entry in entries],
            "locations": locations,
            "views": [
                {"name": view.name, "indices": list(view.indices), "total": view.total, "noun": view.noun}
                for view in views
            ],
            "chart": self.chart.to_dict() if self.chart else None,
        }


def build_views(entries: list[ReportEntry], name: str, noun: str) -> list[View]:
    """Return a view `name` of all `entries`, one for each category if there are several, and one for each kind."""
    by_category = group_indices(entry.category for entry in entries)
    by_kind = group_indices(entry.kind and f"secret: {entry.kind}" for entry in entries)
    groups: dict[str, Sequence[int]] = {name: range(len(entries))}
    if len(by_category) > 1:
        groups |= by_category
    groups |= by_kind
    return [View(group_name, indices, len(entries), noun) for group_name, indices in groups.items()]


def group_indices(labels: Iterable[str]) -> dict[str, list[int]]:
    """Return the indices at which each non-empty label occurs in `labels`."""
    groups: dict[str, list[int]] = {}
    for index, label in enumerate(labels):
        if label:
            groups.setdefault(label, []).append(index)
    return groups


def downsample_steps(x: np.ndarray, y: np.ndarray) -> Points:
    """Return up to `MAX_CURVE_POINTS` points of a step curve with ascending `x`, evenly spaced on a log axis.

    Points at x = 0 move to the start of the axis, which is half the smallest positive x.
    """
    x = np.maximum(x, x[x > 0].min(initial=x.max() or 1) / 2)
    grid = np.geomspace(x[0], x[-1], MAX_CURVE_POINTS) * (1 + 1e-9)
    indices = np.unique(x.searchsorted(grid, "right") - 1)
    points = zip(x[indices].tolist(), y[indices].tolist(), strict=True)
    return [[float(f"{point_x:.4g}"), round(point_y, 4)] for point_x, point_y in points]


def _drop_empty_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` without the values that are None or empty, to keep the page small. A zero is kept."""
    return {name: value for name, value in fields.items() if value or value == 0}
