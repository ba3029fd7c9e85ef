"""The entry points for audits of sources and of examples."""

from pathlib import Path
from typing import Any

from lmextract.base import ProgressFactory, ignore_progress, require
from lmextract.data import Examples, Sources
from lmextract.engine import Engine

from .config import Questions
from .examples import audit_examples, plan_examples
from .result import Audit
from .server_support import check_server_support
from .sources import audit_sources, plan_sources


def run_audit(
    engine: Engine,
    text: Sources | Examples,
    out: str | Path,
    questions: Questions | None = None,
    seed: int = 0,
    progress: ProgressFactory = ignore_progress,
) -> Audit:
    """Audit the engine's model on `text`, and write the results to the directory `out`.

    The same call resumes an interrupted audit, and a call with other `questions` reuses the cached scores.
    """
    output_directory = Path(out)
    engine = _get_scoring_engine(Audit.apply_stored_dtype(engine, output_directory))
    questions = questions or Questions()
    check_server_support(engine, questions, isinstance(text, Examples))
    if isinstance(text, Examples):
        return audit_examples(engine, text, output_directory, questions, seed, progress)
    return audit_sources(engine, text, output_directory, questions, seed, progress)


def plan_audit(
    engine: Engine, text: Sources | Examples, out: str | Path, questions: Questions | None = None, seed: int = 0
) -> dict[str, Any]:
    """Return the size and the estimated time of `run_audit` as an `AuditPlan`, without loading weights or writing."""
    engine = _get_scoring_engine(engine)
    questions = questions or Questions()
    if isinstance(text, Examples):
        return dict(plan_examples(engine, text, questions))
    return dict(plan_sources(engine, text, Path(out), questions, seed))


def _get_scoring_engine(engine: Engine) -> Engine:
    """Return `engine` in the dtype that scoring uses, or raise `InputError` if its backend cannot score text."""
    require(engine.can_score, "vLLM only generates; `Engine` audits any causal model")
    return engine.with_scoring_dtype()
