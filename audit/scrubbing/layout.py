"""The input files, their paths in the output, and the output directory, which appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lmextract.base import InputError, require, wrap_errors
from lmextract.base.atomic import TEMPORARY_SUFFIX
from lmextract.data import ReadStats, Sources, describe_skip_reason, skip_reasons
from lmextract.data.sources.sources import walk_directory

# These files of a saved dataset only list its files, splits and columns.
DATASETS_INDEX_FILES = "state.json", "dataset_dict.json"


class SourceFile(NamedTuple):
    path: Path
    relative_path: Path  # In the output directory.
    is_metadata: bool  # It describes a saved dataset, and holds no records.


def list_source_files(sources: Sources) -> tuple[list[SourceFile], int]:
    """Return the files of `sources`, and the number of hidden paths and dataset caches, which are not copied."""
    files = []
    omitted_count = 0
    paths_by_name: dict[str, Path] = {}
    for path in sources.paths:
        require(os.path.isfile(path) or os.path.isdir(path), f"there is no file or directory {path}")
        name = Path(os.path.abspath(path)).name  # noqa: PTH100 - A link keeps its own name.
        first_path = paths_by_name.setdefault(name, path)
        require(first_path == path, f"{first_path} and {path} have the same name; scrub them separately")
        if not path.is_dir():
            files.append(SourceFile(path, Path(name), is_metadata=False))
            continue
        stats = ReadStats()
        metadata_paths: list[Path] = []
        record_paths = list(walk_directory(path, None, stats, metadata_paths))
        for reason, skipped in stats.skipped.items():
            if reason != skip_reasons.HIDDEN_PATH:
                raise InputError(f"cannot scrub {skipped.first}, which is {describe_skip_reason(reason)}")
            omitted_count += skipped.count
        files += [SourceFile(file, name / file.relative_to(path), is_metadata=False) for file in record_paths]
        for file in metadata_paths:
            if file.suffix == ".json":
                files.append(SourceFile(file, name / file.relative_to(path), is_metadata=True))
            else:
                omitted_count += 1
    require(files, f"found no file to scrub in {sources}")
    return files, omitted_count


def check_output_directory(output_directory: Path, sources: Sources) -> None:
    """Raise InputError unless `output_directory` is new or empty, and lies outside all `sources`."""
    resolved = Path(os.path.realpath(output_directory))
    for path in sources.paths:
        require(
            not resolved.is_relative_to(os.path.realpath(path)),
            f"`output_directory={output_directory}` is the source {path} or lies inside it; choose another directory",
        )
    with wrap_errors(f"cannot write {output_directory}", OSError):
        require(
            not resolved.exists() or (resolved.is_dir() and not any(resolved.iterdir())),
            f"`output_directory={output_directory}` exists and is not an empty directory; choose a new one",
        )


@contextmanager
def stage_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a hidden directory that only its owner can open, which becomes `output_directory` if the block succeeds."""
    resolved = Path(os.path.realpath(output_directory))
    with wrap_errors(f"cannot write {output_directory}", OSError):
        resolved.parent.mkdir(0o700, parents=True, exist_ok=True)
        staging_directory = Path(tempfile.mkdtemp(TEMPORARY_SUFFIX, f".{resolved.name}.", resolved.parent))
    try:
        yield staging_directory
        with wrap_errors(f"cannot write {output_directory}", OSError):
            for parent, _, _ in os.walk(staging_directory):
                Path(parent).chmod(0o700)
            staging_directory.replace(resolved)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
