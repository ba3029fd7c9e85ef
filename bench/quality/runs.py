"""Validation and description of the finished runs on which rankers are compared."""

from lmextract.base import require
from lmextract.extraction import Run

from .reports import RunDescription


def check_no_adapter_or_known_text(*runs: Run) -> None:
    """Raise `InputError` if one of `runs` used an adapter or known text, which the overlap checks here would ignore."""
    for run in runs:
        require(
            not (run.settings["adapter"] or run.settings["known_text"]),
            f"rankers are compared on runs of the model alone, but {run.path} used an adapter or known text",
        )


def describe_run(run: Run, example_count: int) -> RunDescription:
    """Return the settings and the data source of `run`, of which a benchmark used `example_count` examples."""
    return {**run.settings, "source": run.data["source"], "examples": example_count}
