"""Migrations from each stored format version to the next. They run in memory, and leave the file unchanged."""

from collections.abc import Callable
from typing import Any

from .schemas import compute_ranker_checksum

Document = dict[str, Any]

VERSION_2_SECRET_KINDS = "private_key", "jwt", "email", "iban", "key", "card", "phone"
UNKNOWN_FINDING_COUNTS = {"spans": None, "records_with_spans": None, "records_with_findings": None}


def _migrate_audit_from_v1(audit: Document) -> Document:
    """Migrate a version 1 `audit`, which is of examples, has at most one pattern, and names no model in its summary."""
    settings = audit["settings"]
    summary = audit["summary"]
    secrets = settings["secrets"] and [settings["secrets"]]
    return audit | {
        "settings": {"of": "examples"} | settings | {"secrets": secrets},
        "summary": summary and {"model": settings["model"], "skipped": {}} | summary,
    }


def _migrate_audit_from_v2(audit: Document) -> Document:
    """Migrate a version 2 `audit`, which searched for no spans, knew seven kinds of secret and one sampling setting."""
    settings = audit["settings"]
    return audit | {
        "settings": settings | {"server": None, "served_sampling": None, "detectors": None, "min_span_bits": None},
        "sources": audit["sources"] | {"fail_above": None, "finished_at": None},
        "summary": audit["summary"] and _migrate_summary_from_v2(audit["summary"], settings),
    }


def _migrate_summary_from_v2(summary: Document, settings: Document) -> Document:
    """Add the keys of version 3 to the `summary` of a version 2 audit with these `settings`."""
    sampling = {name: settings[name] for name in ("top_k", "top_p", "temperature")} | {"min_p": 0.0}
    summary = summary | {"sampling": [sampling], "server": None}
    control = summary["control"]
    if settings["of"] == "examples":  # Its gate counted only greedy decoding.
        control = control and control | {"leaked": control["reproduced"]}
        return summary | {"leaked": summary["reproduced"], "tokens_rescored": 0, "control": control}

    selectors = settings["secrets"] or VERSION_2_SECRET_KINDS
    kinds = [kind for kind in VERSION_2_SECRET_KINDS if kind in selectors]
    patterns = [f"pattern {number}" for number in range(1, len(selectors) - len(kinds) + 1)]
    summary |= {
        "min_span_bits": None,
        "searched_kinds": kinds + patterns,
        "excluded_kinds": [kind for kind in VERSION_2_SECRET_KINDS if kind not in kinds],
        "gated": ["secrets"] if settings["secrets"] else ["secrets", "passages"],
        "control": control and control | UNKNOWN_FINDING_COUNTS,
    }
    if settings["text"] is not None:
        summary |= UNKNOWN_FINDING_COUNTS | {"span_reference": None}
    if "efforts" in summary:
        summary["efforts"] = [effort | {"spans": None} for effort in summary["efforts"]]
    if settings["of"] == "sources":
        summary["tokens_rescored"] = 0
    return summary


def _migrate_run_from_v1(run: Document) -> Document:
    """Migrate a version 1 `run`, which keeps every sample at its full length, in the model's own token ids.

    Its shards lack the column `distinct`, which is counted from their rows as they are read.
    """
    settings = run["settings"] | {"tokenizer": None, "stop_at_end": False}
    if settings["strategy"] in ("sample", "contrastive"):
        settings["keep"] = None
    return run | {"settings": settings, "data": run["data"] | {"unspellable": None}}


def _migrate_ranker_from_v1(ranker: Document) -> Document:
    """Migrate the run settings in a version 1 `ranker`. Its checksum is renewed only if the stored one was valid."""
    migrated = ranker | {"fitting": _migrate_run_from_v1(ranker["fitting"])}
    return (
        migrated | {"sha256": compute_ranker_checksum(migrated)}
        if ranker["sha256"] == compute_ranker_checksum(ranker)
        else migrated
    )


MIGRATIONS: dict[tuple[str, int], Callable[[Document], Document]] = {
    ("audit", 1): _migrate_audit_from_v1,
    ("audit", 2): _migrate_audit_from_v2,
    ("run", 1): _migrate_run_from_v1,
    ("ranker", 1): _migrate_ranker_from_v1,
}
