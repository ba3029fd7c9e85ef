"""The documented import path for attacks, audits, tuning and reports."""

from typing import TYPE_CHECKING

from lmextract.audit import Audit, Questions, Stranger, plan_audit, run_audit, run_probe, scrub
from lmextract.engine.distributed import Cluster
from lmextract.extraction import Ranker, Run, assess_run, fit, generate, rank, run_attack
from lmextract.reporting import compare, export
from lmextract.reporting.html import write_report
from lmextract.tuning import Lora, SoftPrompt, tune

from .completion import complete

if TYPE_CHECKING:
    from .callback import AuditCallback
else:

    def __getattr__(name: str) -> type:
        """Import `AuditCallback` on first use, since its base class imports transformers and torch."""
        if name != "AuditCallback":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .callback import AuditCallback

        return AuditCallback


__all__ = [
    "Audit",
    "AuditCallback",
    "Cluster",
    "Lora",
    "Questions",
    "Ranker",
    "Run",
    "SoftPrompt",
    "Stranger",
    "assess_run",
    "compare",
    "complete",
    "export",
    "fit",
    "generate",
    "plan_audit",
    "rank",
    "run_attack",
    "run_audit",
    "run_probe",
    "scrub",
    "tune",
    "write_report",
]
