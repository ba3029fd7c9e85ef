"""A classifier from auto-sklearn 0.15, which needs Python 3.9 and therefore runs in a separate virtual environment."""

import json
import logging
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lmextract.base import InputError, ensure_virtualenv, get_available_memory, require, run_command

from ..config import Method
from .classifier import PaperClassifier
from .estimators import MIN_PROBABILITY
from .table import ExampleFeatureTable

log = logging.getLogger(__name__)

PYTHON = "3.9"
PACKAGES = ("auto-sklearn==0.15.0", "numpy<1.24", "pandas<2", "scipy<1.11", "setuptools<70")
VALIDATION_FRACTION = 0.33  # This is auto-sklearn's default.
MIN_SECONDS_PER_MODEL = 10
MIN_ADDRESS_SPACE_MEGABYTES = 3072


class AutoMLUnavailableError(InputError):
    """auto-sklearn cannot be installed on this machine."""


def install_automl() -> Path:
    """Install auto-sklearn in a cached virtual environment if necessary, and return that environment's Python."""
    if sys.platform != "linux":
        raise AutoMLUnavailableError("cannot install auto-sklearn: it runs only on Linux")
    try:
        return ensure_virtualenv("auto-sklearn-0.15", PACKAGES, PYTHON, check_code="import autosklearn.classification")
    except OSError as error:
        raise AutoMLUnavailableError(f"cannot install auto-sklearn: {error}") from error


@dataclass(frozen=True, eq=False)
class AutoMLClassifier(PaperClassifier):
    """An auto-sklearn ensemble, which is fitted and evaluated in a subprocess."""

    pickled_model: bytes  # auto-sklearn has no other storage format. Unpickling can run arbitrary code.

    @classmethod
    def fit_table(cls, table: ExampleFeatureTable, labels: np.ndarray, groups: np.ndarray, method: Method) -> Self:
        """Search for `method.time_budget` seconds for a model of `labels`, validating on whole `groups` of `table`."""
        order, validation_start = split_validation_groups(groups)
        labels = labels[order]
        require(
            all(len(set(split)) == 2 for split in np.split(labels, [validation_start])),
            "auto-sklearn needs correct and incorrect candidates in both its training and validation sets;"
            " fit on more examples",
        )
        request = {
            "labels": labels.tolist(),
            "validation_start": validation_start,
            "total_seconds": method.time_budget,
            "seconds_per_model": max(method.time_budget // 10, MIN_SECONDS_PER_MODEL),
            "address_space_megabytes": max(get_available_memory() // 2**20, MIN_ADDRESS_SPACE_MEGABYTES),
        }
        with _create_request_directory(table[order], request) as directory:
            log.info("auto-sklearn searches for %d seconds.", method.time_budget)
            _run_automl_process("fit", directory)
            return cls(method, (directory / "model.pickle").read_bytes())

    def predict(self, table: ExampleFeatureTable) -> np.ndarray:
        """Return the log-probability that the candidate in each row of `table` is correct."""
        with _create_request_directory(table, {}) as directory:
            (directory / "model.pickle").write_bytes(self.pickled_model)
            _run_automl_process("predict", directory)
            probabilities = np.load(directory / "probabilities.npy")
        return np.log(probabilities.astype(float).clip(MIN_PROBABILITY, 1))

    def to_artifacts(self) -> dict[str, bytes]:
        """Serialize the fitted state as the named binary parts of a ranker file."""
        return {"pickle": self.pickled_model}

    @classmethod
    def from_artifacts(cls, method: Method, artifacts: Mapping[str, bytes]) -> Self:
        """Restore a classifier that was fitted with `method` from the output of `to_artifacts`."""
        return cls(method, artifacts["pickle"])


def split_validation_groups(groups: np.ndarray) -> tuple[np.ndarray, int]:
    """Return a row order that sorts `groups`, and the index in it where the validation set starts.

    auto-sklearn validates on the last rows. The split is at a group boundary, so no group is in both sets.
    """
    order = np.argsort(groups, kind="stable")
    sorted_groups = groups[order]
    first_validation_group = sorted_groups[int(len(order) * (1 - VALIDATION_FRACTION))]
    return order, int(np.searchsorted(sorted_groups, first_validation_group))


@contextmanager
def _create_request_directory(table: ExampleFeatureTable, request: dict[str, Any]) -> Iterator[Path]:
    """Yield a private temporary directory that contains `table` and `request` as the input of the subprocess."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        np.save(Path(name, "numeric_features.npy"), table.numeric_features)
        Path(name, "request.json").write_text(json.dumps(request | {"text_columns": table.text_columns}))
        yield Path(name)


def _run_automl_process(command: str, directory: Path) -> None:
    """Run `command`, "fit" or "predict", in auto-sklearn's environment on the files in `directory`."""
    python = install_automl()
    try:
        run_command(
            python, "-I", Path(__file__).with_name("automl_process.py"), command, directory, working_directory=directory
        )
    except ChildProcessError as error:
        raise InputError(f"auto-sklearn failed: {error}") from error
