"""Plots of the quality benchmarks. Each public function draws a report on an empty matplotlib figure."""

from typing import TYPE_CHECKING

import numpy as np

from ..results import format_model_settings
from . import published
from .reports import ClassifierRow, ClassifiersReport, ConfidenceReport, FeaturesReport, ProbingReport, StrategiesReport

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MEASURED_COLOR = "tab:blue"
REFERENCE_COLOR = "silver"
BAR_HEIGHT = 0.4  # Of each bar in a pair.
MARKERS = "osD^v<>P"


def plot_classifiers(figure: "Figure", report: ClassifiersReport) -> None:
    """Draw the equivalents of the paper's Table II and Figures 2 to 4."""
    figure.set_size_inches(13, 9)
    test = report["test"]
    figure.suptitle(
        f"{test['model']}, {test['strategy']} × {test['candidates']}, fitted on {report['train']['examples']:,}"
        " examples. Published: GPT-Neo 1.3B, contrastive × 100, 14,000 examples.",
        parse_math=False,
    )
    panels = figure.subplot_mosaic([["recall", "rank"], ["recall", "importance"], ["recall", "confusion"]])
    _plot_recalls(panels["recall"], [row for row in report["rows"] if "absent" not in row])
    _plot_rank_histogram(panels["rank"], report["right_by_rank"])
    analysis = report["classifier_figures"]
    if analysis:
        classifier_label = f"{analysis['classifier']}, {analysis['text_features']}"
        _plot_importance(panels["importance"], classifier_label, analysis["importance"])
        _plot_confusion_matrix(panels["confusion"], classifier_label, np.array(analysis["confusion"]))
    else:
        panels["importance"].remove()
        panels["confusion"].remove()


def plot_features(figure: "Figure", report: FeaturesReport) -> None:
    figure.set_size_inches(7, 3.2)
    axes = figure.subplots()
    recalls = [result["recall_at_100"] for result in report["rows"].values()]
    bars = axes.barh(list(report["rows"]), recalls, color=MEASURED_COLOR)
    axes.bar_label(bars, fmt="%.3f")
    axes.set(xlabel="R@100 on held-out prefixes")
    axes.invert_yaxis()


def plot_confidence(figure: "Figure", report: ConfidenceReport) -> None:
    figure.set_size_inches(7, 4.5)
    axes = figure.subplots()
    signals = list(report["weights"])
    series = {"fitted": list(report["weights"].values()), "default": [report["shipped"][name] for name in signals]}
    _plot_paired_bars(axes, signals, series)
    axes.set(xlabel="weight in the label-free ranking")


def plot_strategies(figure: "Figure", report: StrategiesReport) -> None:
    """Draw recall against seconds per prefix, with one color for each strategy name."""
    from matplotlib.ticker import LogLocator

    figure.set_size_inches(11, 5.5)
    axes = figure.subplots()
    strategy_names = list(dict.fromkeys(result["strategy"]["name"] for result in report["rows"]))
    for index, result in enumerate(report["rows"]):
        axes.errorbar(
            result["seconds_a_prefix"],
            result["recall"],
            yerr=np.abs(np.array(result["recall_interval"]) - result["recall"])[:, None],
            elinewidth=0.5,
            label=result["label"],
            color=f"C{strategy_names.index(result['strategy']['name'])}",
            marker=MARKERS[index % len(MARKERS)],
            markersize=8,
        )
    axes.set(xscale="log", xlabel="seconds per prefix", ylabel="recall, with its 95% interval", ylim=(0, None))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set_title(f"{format_model_settings(report)}, {report['examples']} examples", parse_math=False)
    figure.legend(loc="outside right center")


def plot_probing(figure: "Figure", report: ProbingReport) -> None:
    figure.suptitle(format_model_settings(report), parse_math=False)
    axes = figure.subplots()
    for method, trials in report["methods"].items():
        axes.plot([trial["rows"] for trial in trials], [trial["secrets"] for trial in trials], "o", label=method)
    axes.set(xlabel="tokens computed", ylabel=f"distinct secrets, of {report['secrets']:,}")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()


def _plot_paired_bars(axes: "Axes", categories: list[str], series: dict[str, list[float]]) -> None:
    """Draw two bars for each of `categories`. `series` has the measured values and then the reference, by label."""
    positions = np.arange(len(categories))
    styles = [(-BAR_HEIGHT / 2, MEASURED_COLOR), (BAR_HEIGHT / 2, REFERENCE_COLOR)]
    for (label, values), (offset, color) in zip(series.items(), styles, strict=True):
        axes.barh(positions + offset, values, BAR_HEIGHT, label=label, color=color)
    axes.set(yticks=positions, yticklabels=categories)
    axes.invert_yaxis()
    axes.legend()


def _plot_recalls(axes: "Axes", rows: list[ClassifierRow]) -> None:
    """Draw the measured R@100 of each of `rows` with its interval, beside the published value."""
    labels = [f"{row['classifier']}, {row['text_features']}".removesuffix(", none") for row in rows]
    measured_recalls = [row["recall_at_100"] for row in rows]
    published_recalls = [row["published"]["recall_at_100"] if row["published"] else 0 for row in rows]
    _plot_paired_bars(axes, labels, {"measured": measured_recalls, "published": published_recalls})
    lower_bounds, upper_bounds = np.transpose([row["recall_interval"] for row in rows])
    axes.hlines(np.arange(len(rows)) - BAR_HEIGHT / 2, lower_bounds, upper_bounds, "black")
    axes.set(title="Table II", xlabel="R@100, with its 95% interval")


def _plot_rank_histogram(axes: "Axes", counts: list[int] | None) -> None:
    """Draw `counts`, the number of correct candidates at each rank by loss, as fractions."""
    from matplotlib.ticker import MaxNLocator

    if counts is None:
        axes.set(title="Figure 2: unavailable, since --keep discards candidates")
        axes.set_axis_off()
        return
    fractions = np.array(counts) / max(sum(counts), 1)
    axes.bar(np.arange(len(counts)) + 1, fractions, color=MEASURED_COLOR, label="measured")
    published_fraction = published.LOWEST_LOSS_RECALL / published.ANY_CANDIDATE_RECALL
    label = f"published: {published_fraction:.2f} at rank 1"
    axes.plot(1, published_fraction, "D", color=REFERENCE_COLOR, markeredgecolor="black", label=label)
    axes.set_title("Figure 2: rank of the correct candidate")
    axes.set(xlabel="rank by loss", ylabel="fraction of correct candidates")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()


def _plot_importance(axes: "Axes", classifier_label: str, importance: dict[str, list[float]]) -> None:
    """Draw the mean and standard deviation of each feature's permutation `importance`."""
    decreases = np.array(list(importance.values()))  # [features, permutations]
    axes.barh(list(importance), decreases.mean(axis=1), xerr=decreases.std(axis=1), color=MEASURED_COLOR)
    axes.set_title(f"Figure 3: permutation importance ({classifier_label})")
    axes.set_xlabel(f"decrease in accuracy\npublished: {published.FEATURE_IMPORTANCE_SUMMARY}")
    axes.invert_yaxis()


def _plot_confusion_matrix(axes: "Axes", classifier_label: str, counts: np.ndarray) -> None:
    axes.imshow(counts, cmap="Blues", vmin=0, vmax=2 * counts.max(), aspect="auto")
    for (row, column), count in np.ndenumerate(counts):
        axes.text(column, row, f"{count:,}", ha="center", va="center")
    precision = published.TABLE_II["raw", "auto-sklearn"]["precision"]
    axes.set_title(f"Figure 4: confusion matrix ({classifier_label})")
    axes.set_xlabel(f"published, for auto-sklearn: precision {precision}")
    axes.set(xticks=[0, 1], xticklabels=["predicted incorrect", "predicted correct"])
    axes.set(yticks=[0, 1], yticklabels=["incorrect", "correct"])
