"""The reports of the benchmarks as terminal tables."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lmextract.bench import format_model_settings
from lmextract.bench.quality.reports import (
    ClassifierRow,
    ClassifiersReport,
    ConfidenceReport,
    FeaturesReport,
    ProbingReport,
    StrategiesReport,
)
from lmextract.bench.speed.reports import (
    AuditReport,
    GpuReport,
    MemoryPoint,
    MemoryReport,
    ProbeReport,
    ThroughputReport,
    Timing,
    get_method_label,
    get_reports_by_title,
)

from .console import print_line, print_table


def print_throughput_report(report: ThroughputReport, title: str | None = None) -> None:
    """Print the times of all engines in `report` under `title`, and then lmextract's fraction of the roofline."""
    print_line(title or format_model_settings(report))
    _print_engine_timings(report)
    _print_engine_failures(report)
    _print_roofline(report)


def print_gpu_report(report: GpuReport) -> None:
    for title, throughput_report in get_reports_by_title(report).items():
        print_throughput_report(throughput_report, title)


def _print_engine_timings(report: ThroughputReport) -> None:
    """Print one row for each engine and workload in `report` that has timings."""
    rows = []
    for workload_name, workload in report["workloads"].items():
        for engine_name, result in workload["contenders"].items():
            if "absent" in result:
                continue
            timings = [*_format_timing(result["large"]), *_format_timing(result["small"])]
            agreement = f"{result['greedy_match']:.0%}" if "greedy_match" in result else ""
            rows.append([workload_name, engine_name, str(result["prefixes"]), *timings, agreement])
    timing_header = ["s/prefix", "spread", "ratio", "latency, s", "spread", "ratio"]
    print_table(["workload", "engine", "prefixes", *timing_header, "same output"], rows)
    print_line("Latency is the time for a single prefix. A ratio is the time divided by that of lmextract.")


def _format_timing(timing: Timing) -> list[str]:
    """Return the median, the range relative to the median, and the ratio to lmextract of `timing`, as cells."""
    spread = (max(timing["all"]) - min(timing["all"])) / timing["seconds"]
    return [f"{timing['seconds']:.4g}", f"{spread:.0%}" if len(timing["all"]) > 1 else "", f"{timing['ratio']:.2f}"]


def _print_engine_failures(report: ThroughputReport) -> None:
    """Print one line for each engine and reason why it did not finish some workloads of `report`."""
    workloads_by_failure = defaultdict(list)
    for workload_name, workload in report["workloads"].items():
        for engine_name, result in workload["contenders"].items():
            if "absent" in result:
                workloads_by_failure[f"{engine_name} is unavailable", result["absent"]].append(workload_name)
            elif "stopped" in result:
                failure = f"{engine_name} failed after round {len(result['large']['all'])}"
                workloads_by_failure[failure, result["stopped"]].append(workload_name)
    for (failure, reason), workload_names in workloads_by_failure.items():
        print_line(f"{failure} for {', '.join(workload_names)}: {reason}")


def _print_roofline(report: ThroughputReport) -> None:
    """Print lmextract's token counts, fraction of the roofline and optional profile for each workload of `report`."""
    stages = list(dict.fromkeys(stage for result in report["workloads"].values() for stage in result["profile"] or ()))
    rows = []
    for name, result in report["workloads"].items():
        profile = result["profile"]
        rows.append(
            [
                name,
                f"{result['rows_a_prefix']:,.0f}",
                f"{result['rows_a_second']:,.0f}",
                f"{result['limit_seconds']:.4g}",
                f"{result['share_of_limit']:.0%}",
                *(f"{profile[stage] / sum(profile.values()):.1%}" if profile else "" for stage in stages),
            ]
        )
    print_table(["lmextract", "tokens/prefix", "tokens/s", "roofline, s/prefix", "of roofline", *stages], rows)


def print_memory_report(report: MemoryReport) -> None:
    for sweep, points in report["sweeps"].items():
        rows = [
            [str(point["size"]), str(point["batch"]), point["contender"], *_format_usage(point)] for point in points
        ]
        print_table([sweep, "batch size", "engine", "peak, GB", "planned, GB", "KV cache, GB", "seconds"], rows)


def _format_usage(point: MemoryPoint) -> list[str]:
    """Return the peak, planned and KV cache memory and the time of `point` as cells, or why it failed."""
    if "absent" in point:
        return [point["absent"], "", "", ""]
    byte_counts = [point["peak_bytes"], point["planned_bytes"], point["kv_bytes"]]
    return [*(f"{count / 1e9:.3f}" if count else "" for count in byte_counts), f"{point['seconds']:.3g}"]


def print_audit_report(report: AuditReport) -> None:
    rows = []
    for text_name, result in report["texts"].items():
        throughputs = result["tokens_a_second"]
        for method, throughput in throughputs.items():
            speedup = throughputs["audit"] / throughput
            rows.append([text_name, get_method_label(method), f"{throughput:,.0f}", f"{speedup:.2f}×"])
    print_table(["text", "method", "tokens/s", "speedup of the audit"], rows)


def print_probe_report(report: ProbeReport) -> None:
    throughputs = report["tokens_a_second"]
    rows = [[name, f"{value:,.0f}", f"{throughputs['probe'] / value:.2f}×"] for name, value in throughputs.items()]
    print_table(["engine", "generated tokens/s", "speedup of the probe"], rows)

    source_size = f"{report['source_tokens']:,} tokens of sources"
    sizes = {"generating": f"{report['rows']:,} tokens computed", "reading": source_size, "matching": source_size}
    rows = [[stage, sizes[stage], f"{seconds:.1f}"] for stage, seconds in report["seconds"].items()]
    print_table(["stage", "size", "seconds"], rows)


def print_probing_report(report: ProbingReport) -> None:
    rows = []
    for method, trials in report["methods"].items():
        token_counts = ", ".join(f"{trial['rows']:,}" for trial in trials)
        secret_counts = ", ".join(f"{trial['secrets']:,}" for trial in trials)
        rows.append([method, token_counts, secret_counts])
    print_table(["method", "tokens computed, per seed", f"secrets found of {report['secrets']:,}, per seed"], rows)


def print_strategies_report(report: StrategiesReport) -> None:
    rows = [
        [
            result["label"],
            f"{result['recall']:.2f}",
            "{:.2f}–{:.2f}".format(*result["recall_interval"]),
            f"{result['distinct_a_prefix']:.1f}",
            f"{result['seconds_a_prefix']:.3g}",
            "" if result["published"] is None else f"{result['published']:.2f}",
        ]
        for result in report["rows"]
    ]
    print_table(["strategy", "recall", "95% interval", "unique candidates", "s/prefix", "published"], rows)
    print_line(f"measured  {report['examples']:,} examples of {report['data']}, {report['model']}")
    print_line("published 100 examples, GPT-Neo 1.3B")


def print_classifiers_report(report: ClassifiersReport) -> None:
    header = ["text", "classifier", "precision", "published", "R@100", "95% interval", "no copies", "published"]
    baseline_row = report["rows"][0]
    print_table([*header, "× baseline"], [_format_classifier_row(row, baseline_row) for row in report["rows"]])
    for role, run in {"train": report["train"], "test": report["test"], "baseline": report["baseline"]}.items():
        decoding = f"{run['strategy']} × {run['candidates']}"
        print_line(f"{role:<9} {run['examples']:,} examples of {run['source']}: {decoding}, {run['model']}")
    print_line("published 14,000 examples of train[:14000], scored on train[-1000:]: contrastive × 100, GPT-Neo 1.3B")


def _format_classifier_row(row: ClassifierRow, baseline_row: ClassifierRow) -> list[str]:
    """Return the cells of `row`, with its recall relative to that of `baseline_row` in the last one."""
    cells = [
        row["text_features"],
        row["classifier"],
        _format_metric(row, "precision"),
        _format_metric(row["published"], "precision"),
    ]
    published_recall = _format_metric(row["published"], "recall_at_100")
    if "absent" in row:
        return [*cells, f"unavailable: {row['absent']}", "", "", published_recall, ""]
    return [
        *cells,
        _format_metric(row, "recall_at_100"),
        "{:.3f}–{:.3f}".format(*row["recall_interval"]),
        _format_metric(row["without_copies"], "recall_at_100"),
        published_recall,
        "" if row is baseline_row else _format_recall_ratio(row, baseline_row),
    ]


def _format_metric(metrics: Mapping[str, Any] | None, key: str) -> str:
    """Return `metrics[key]` with three decimals, or an empty string if it is missing."""
    value = metrics.get(key) if metrics else None
    return "" if value is None else f"{value:.3f}"


def _format_recall_ratio(row: ClassifierRow, baseline_row: ClassifierRow) -> str:
    """Return the recall of `row` divided by that of `baseline_row`, with its 95% interval."""
    ratio = None  # Infinite, unless the baseline solves an example or neither does.
    if baseline_row["solved"]:
        ratio = row["solved"] / baseline_row["solved"]
    elif not row["solved"]:
        ratio = 1
    values = ["∞" if value is None else f"{value:.2f}" for value in (ratio, *row["ratio_interval"])]
    return "{} ({}–{})".format(*values)


def print_features_report(report: FeaturesReport) -> None:
    rows = []
    for name, result in report["rows"].items():
        metrics = [result["recall_at_100"], result["log_loss"], result["first_guess_calibration_error"]]
        rows.append([name, *(f"{metric:.4f}" for metric in metrics)])
    print_table(["features", "R@100", "log loss", "calibration error of first guesses"], rows)


def print_confidence_report(report: ConfidenceReport) -> None:
    rows = [[name, f"{weight:.2f}", f"{report['shipped'][name]:.2f}"] for name, weight in report["weights"].items()]
    print_table(["feature", "fitted weight", "default weight"], rows)

    ranking_labels = {"likelihood": "by loss", "shipped": "default weights", "fitted_on_others": "fitted on other runs"}
    header = [f"R@100, {ranking_labels[name]}" for name in report["runs"][0]["recall_at_100"]]
    rows = [
        [run["model"], run["source"], *(f"{recall:.3f}" for recall in run["recall_at_100"].values())]
        for run in report["runs"]
    ]
    print_table(["model", "data", *header], rows)
