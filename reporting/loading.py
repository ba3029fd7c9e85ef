"""Opens an output directory of any kind."""

from pathlib import Path
from typing import Any

import numpy as np

from lmextract.audit import Audit
from lmextract.audit.metrics import LEAK_PROBABILITY
from lmextract.base import InputError, require
from lmextract.extraction import Run

Result = Run | Audit


def open_result(directory: str | Path | Result) -> Result:
    """Open the run, audit or probe in `directory`. A result that is already open is returned unchanged."""
    if isinstance(directory, Result):
        return directory
    if Audit.has_manifest(directory):
        return Audit.open(directory)
    require(Run.has_manifest(directory), f"{directory} contains no run, audit or probe")
    return Run.open(directory)


def get_summary(audit: Audit) -> dict[str, Any]:
    """Return the summary of `audit`, or raise `InputError` if it is unfinished."""
    if audit.summary is None:
        raise InputError(f"the {audit.label} in {audit.path} is unfinished; repeat its command to finish it")
    return audit.summary


def count_skipped_items(audit: Audit) -> int:
    """Return the number of files, records and fields whose text `audit` did not read."""
    return sum(skipped["count"] for skipped in get_summary(audit)["skipped"].values())


def get_leak_mask(examples_table: Any) -> np.ndarray:
    """Return a mask of the rows of `examples_table` that leak. Earlier formats lack the column, so it is derived."""
    if "leaked" in examples_table.column_names:
        return examples_table["leaked"].to_numpy()
    return examples_table["greedy"].to_numpy() | (examples_table["chance"].to_numpy() >= LEAK_PROBABILITY)
