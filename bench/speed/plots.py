"""Plots of the speed benchmarks. Each public function draws a report on an empty matplotlib figure."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from ..results import format_model_settings
from .engines import BASELINE_ENGINES, NATIVE_ENGINE
from .reports import (
    OUT_OF_MEMORY,
    AuditReport,
    GpuReport,
    MemoryPoint,
    MemoryReport,
    ProbeReport,
    ThroughputReport,
    get_method_label,
    get_reports_by_title,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

ENGINE_COLORS = {name: f"C{index}" for index, name in enumerate([NATIVE_ENGINE.name, *BASELINE_ENGINES])}
# The report key, label and line style of each memory curve.
MEMORY_CURVES: list[tuple[Literal["peak_bytes", "kv_bytes", "planned_bytes"], str, str]] = [
    ("peak_bytes", "peak", "o-"),
    ("kv_bytes", "KV cache in use", ".--"),
    ("planned_bytes", "planned", ":"),
]


def plot_throughput(figure: "Figure", report: ThroughputReport) -> None:
    figure.set_size_inches(8, 5.5)
    _plot_relative_times(figure.subplots(), format_model_settings(report), report)


def plot_gpu(figure: "Figure", report: GpuReport) -> None:
    """Draw one throughput panel for each memory limit in `report`."""
    reports = get_reports_by_title(report)
    figure.set_size_inches(8 * len(reports), 5.5)
    panels = figure.subplots(1, len(reports), squeeze=False)[0]
    for axes, (title, throughput_report) in zip(panels, reports.items(), strict=True):
        _plot_relative_times(axes, title, throughput_report)


def _plot_relative_times(axes: "Axes", title: str, report: ThroughputReport) -> None:
    """Draw a bar per engine and workload. Times are relative to lmextract, so that all workloads share one scale."""
    position = 0.0
    tick_positions = []
    for workload in report["workloads"].values():
        timings = {name: result["large"] for name, result in workload["contenders"].items() if "large" in result}
        tick_positions.append(position + (len(timings) - 1) / 2)
        for name, timing in timings.items():
            ratios = np.array(timing["all"]) * timing["ratio"] / timing["seconds"]
            error_bar = np.abs(np.array([[ratios.min()], [ratios.max()]]) - timing["ratio"])
            bar = axes.barh(position, timing["ratio"], 0.9, xerr=error_bar, color=ENGINE_COLORS[name])
            label = f"{name}: {timing['seconds']:.3g} s"
            if name != NATIVE_ENGINE.name:
                label += f", {timing['ratio']:.1f}×"
            axes.bar_label(bar, [label], padding=3, fontsize="small")
            position += 1
        position += 0.7
    axes.set(yticks=tick_positions, yticklabels=list(report["workloads"]))
    axes.set_xlabel("time per prefix, relative to lmextract")
    axes.set_xlim(0, 1.45 * axes.get_xlim()[1])  # Leaves space for the bar labels.
    axes.set_title(title, parse_math=False)
    axes.invert_yaxis()


def plot_memory(figure: "Figure", report: MemoryReport) -> None:
    """Draw one column for each sweep in `report`, with memory above and time below."""
    figure.set_size_inches(12, 7.5)
    figure.suptitle(f"{format_model_settings(report)}, {report['prefixes']} prefixes", parse_math=False)
    columns = figure.subplots(2, 2).T
    for (memory_axes, time_axes), (sweep, points) in zip(columns, report["sweeps"].items(), strict=True):
        for name in dict.fromkeys(point["contender"] for point in points):
            engine_points = [point for point in points if point["contender"] == name]
            _plot_memory_curves(memory_axes, name, engine_points, report["memory"])
            seconds_by_size = {point["size"]: point["seconds"] for point in engine_points if "seconds" in point}
            time_axes.plot(list(seconds_by_size), list(seconds_by_size.values()), "o-", color=ENGINE_COLORS[name])
        memory_axes.set(ylabel="GB", ylim=(0, None))
        memory_axes.legend()
        time_axes.sharex(memory_axes)
        time_axes.set(xlabel=sweep, ylabel="seconds", ylim=(0, None))


def _plot_memory_curves(axes: "Axes", engine_name: str, points: list[MemoryPoint], limit_bytes: int) -> None:
    """Draw the memory usage in `points`, with a cross at `limit_bytes` for each size that ran out of memory."""
    color = ENGINE_COLORS[engine_name]
    for key, label, style in MEMORY_CURVES:
        gigabytes = {point["size"]: byte_count / 1e9 for point in points if (byte_count := point.get(key))}
        if gigabytes:
            axes.plot(list(gigabytes), list(gigabytes.values()), style, color=color, label=f"{engine_name}: {label}")
    failed_sizes = [point["size"] for point in points if point.get("absent") == OUT_OF_MEMORY]
    if failed_sizes:
        limits = [limit_bytes / 1e9] * len(failed_sizes)
        axes.plot(failed_sizes, limits, "X", color=color, markersize=10, label=f"{engine_name}: out of memory")


def plot_audit(figure: "Figure", report: AuditReport) -> None:
    figure.set_size_inches(9, 3)
    figure.suptitle(format_model_settings(report), parse_math=False)
    panels = figure.subplots(1, len(report["texts"]), squeeze=False)[0]
    for axes, (text_name, result) in zip(panels, report["texts"].items(), strict=True):
        throughputs = result["tokens_a_second"]
        axes.barh([get_method_label(key) for key in throughputs], list(throughputs.values()))
        axes.set(title=text_name, xlabel="tokens/s")


def plot_probe_benchmark(figure: "Figure", report: ProbeReport) -> None:
    """Draw on `figure` the generated tokens per second of each engine in `report`, and the seconds of each stage."""
    figure.set_size_inches(11, 3)
    figure.suptitle(format_model_settings(report), parse_math=False)
    series = {"generated tokens/s": report["tokens_a_second"], "seconds": report["seconds"]}
    for axes, (label, values) in zip(figure.subplots(1, 2), series.items(), strict=True):
        axes.barh(list(values), list(values.values()))
        axes.set(xlabel=label)
