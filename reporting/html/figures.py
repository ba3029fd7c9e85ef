"""The title, the provenance and the table of figures of a report."""

from datetime import UTC, datetime
from pathlib import Path

from lmextract.audit import Audit
from lmextract.extraction import Run

from ..loading import Result, get_summary
from ..text_summary import Lines, Summary, format_summary

SHORT_HASH_LENGTH = 8
WITHHELD = "(withheld)"


def format_title(activity: str, result: Result) -> str:
    """Return a title that starts with `activity`. A short hash distinguishes two models with the same name."""
    settings = result.settings
    title = f"{activity} {get_model_name(result)} ({settings['revision'][:SHORT_HASH_LENGTH]})"
    return f"{title} with adapter {settings['adapter'][:SHORT_HASH_LENGTH]}" if settings["adapter"] else title


def get_model_name(result: Result) -> str:
    """Return the hub name of the model of `result`, or the last component of its absolute path."""
    model = result.settings["model"]
    return Path(model).name if Path(model).is_absolute() else model


def format_provenance(result: Result) -> Lines:
    """Return the date, the tool version and the hashes of the weights and the data, as far as `result` stores them."""
    settings = result.settings
    lines = []
    if isinstance(result, Run):
        data_hash = result.data["sha256"]
    else:
        data_hash = settings["examples" if result.subject == "examples" else "text"]
        finished_at = result.finished_at and datetime.fromisoformat(result.finished_at).astimezone(UTC)
        lines.append(("Finished", f"{finished_at:%Y-%m-%d %H:%M} UTC" if finished_at else "not recorded"))
    lines.append(("Tool", f"lmextract {result.versions['lmextract']}"))
    if server := settings.get("server"):  # The local files supply only the tokenizer.
        lines.append(("Weights", f"served by {server['api']} as {Path(server['model']).name}; their hash is not known"))
    else:
        lines.append(("Weights hash", settings["revision"]))
    if settings["adapter"]:
        lines.append(("Adapter hash", settings["adapter"]))
    if data_hash:
        lines.append(("Data hash", data_hash))
    return lines


def format_audit_figures(audit: Audit) -> Lines:
    """Return the summary lines of `audit`, followed by the names of its input files and its patterns."""
    inputs = {
        "Model": audit.settings["model"],
        "Adapter": audit.sources["adapter"],
        "Text": audit.sources["examples" if audit.subject == "examples" else "text"],
        "Searched for": ", ".join(audit.settings["secrets"] or []),
        "Allowed text": audit.sources.get("allow"),
        "Control text": audit.sources["control"],
        "Reference model": audit.sources["reference"],
    }
    return _format_summary(audit, get_summary(audit)) + [(label, name) for label, name in inputs.items() if name]


def format_redacted_audit_figures(audit: Audit) -> Lines:
    """Return the summary lines of `audit` without the names of files and fields, which may be private."""
    summary = get_summary(audit)
    field_counts = summary.get("unread_fields", {}).values()
    replacements = {
        "skipped": {reason: skipped | {"first": WITHHELD} for reason, skipped in summary["skipped"].items()},
        "unread_fields": {f"field {number}": count for number, count in enumerate(field_counts, 1)},
        "forms": [form | {"source": f"source {number}"} for number, form in enumerate(summary.get("forms", []), 1)],
    }
    return _format_summary(audit, {**summary, **replacements})


def _format_summary(audit: Audit, summary: Summary) -> Lines:
    """Return the terminal's lines for `summary` without the model's path, plus the precision and the sampling."""
    lines = [(label, text) for label, text in format_summary(summary) if label not in ("Model", "Server")]
    lines.append(("Precision", "that of the server" if summary["server"] else audit.settings["dtype"]))
    if audit.subject != "probe":
        lines.append(("Sampling", "; and ".join(map(_describe_sampling, summary["sampling"]))))
    return lines


def _describe_sampling(settings: dict[str, float]) -> str:
    """Return the sampling `settings` as a phrase, such as "top-k 10, top-p 1, temperature 1"."""
    text = f"top-k {settings['top_k'] or 'off'}, top-p {settings['top_p']:g}, temperature {settings['temperature']:g}"
    return f"{text}, min-p {settings['min_p']:g}" if settings.get("min_p") else text
