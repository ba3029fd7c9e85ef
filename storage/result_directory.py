"""The base class of runs and audits: a directory with a manifest, which a job can resume or update."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from lmextract.base import require, wrap_errors
from lmextract.engine import Backend

from .directory_lock import DirectoryLock, Settings
from .manifest import read_document, write_document
from .schemas import FIELDS, get_stored_fields

REPORT_FILES = ("report.html", "report-redacted.html")
STAGING_DIRECTORY = ".staging"


@dataclass
class ResultDirectory:
    """A directory of results. All fields except `path` are stored in its manifest, `<kind>.json`."""

    kind: ClassVar[str]
    result_patterns: ClassVar[tuple[str, ...]]  # Glob patterns of the files that another job must not overwrite.
    manifest_schema: ClassVar[type] = dict  # A TypedDict that `open` validates the manifest against.
    completion_file: ClassVar[str | None] = None  # Marks the results as finished, if the manifest does not.

    path: Path
    settings: dict[str, Any]  # Everything that determines the results.

    @classmethod
    def has_manifest(cls, directory: str | Path) -> bool:
        """Return whether `directory` contains a manifest of this kind."""
        return Path(directory, f"{cls.kind}.json").is_file()

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Read and validate the manifest in the directory `path`."""
        require(cls.has_manifest(path), f"{path} is not a stored {cls.kind}: it contains no {cls.kind}.json")
        manifest_path = Path(path, f"{cls.kind}.json")
        manifest = read_document(manifest_path, cls.kind, cls.manifest_schema)
        with wrap_errors(f"{manifest_path} lacks a key", KeyError):
            return cls(Path(path), **{key: manifest[key] for key in FIELDS[cls.kind]})

    @classmethod
    def open_if_started(cls, path: Path) -> Self | None:
        """Open the directory `path`, or return None if it has no manifest or no results."""
        if not cls.has_manifest(path):
            return None
        opened = cls.open(path)
        has_results = any(any(path.glob(pattern)) for pattern in cls.result_patterns)
        return opened if has_results else None

    @classmethod
    def apply_stored_dtype[EngineType: Backend](cls, engine: EngineType, path: Path) -> EngineType:
        """Return `engine` in the dtype of the results in `path`, unless there are none or its dtype was explicit."""
        started = cls.open_if_started(path)
        return engine if started is None else engine.with_resumed_dtype(started.settings["dtype"])

    @property
    def label(self) -> str:
        """The noun that messages use for these results."""
        return self.kind

    def get_identity(self) -> Settings:
        """Return the settings that are compared with those of earlier results in the directory."""
        return self.settings

    def select_fixed_settings(self, stored: Self) -> Settings:
        """Return the settings of the `stored` results that this job must match in order to resume them."""
        return stored.get_identity()

    def check_resumable(self) -> None:
        """Raise an InputError unless the directory is empty or has results with matching settings. Write nothing."""
        self._create_lock().check_contents()

    @contextmanager
    def lock_directory(self) -> Iterator[Self | None]:
        """Validate, create and lock the directory, and yield the results to resume, or None if there are none."""
        with self._create_lock().acquire_lock():
            yield self.open_if_started(self.path)

    def save(self) -> None:
        """Write the manifest atomically."""
        self._write_manifest(self.path / f"{self.kind}.json")

    @contextmanager
    def stage_results(self, stale_files: Iterable[str] = ()) -> Iterator[Path]:
        """Yield a staging directory whose files replace the stored results when the block succeeds.

        The manifest is saved with them, and `stale_files` and the reports are deleted. The commit only renames and
        unlinks, so an error in the block or a full disk leaves the earlier results intact. The caller holds the lock.
        """
        staging_directory = self.path / STAGING_DIRECTORY
        manifest_path = self.path / f"{self.kind}.json"
        initial_manifest = staging_directory / ".initial-manifest"
        final_manifest = staging_directory / ".final-manifest"
        shutil.rmtree(staging_directory, ignore_errors=True)  # A killed process may have left it.
        try:
            self._write_manifest(initial_manifest)
            yield staging_directory
            self._write_manifest(final_manifest)

            # Mark the results as unfinished first and as finished last, so that a kill leaves no finished mixture.
            with wrap_errors(f"cannot write to {self.path}", OSError):
                initial_manifest.replace(manifest_path)
                for name in filter(None, (self.completion_file, *REPORT_FILES, *stale_files)):
                    (self.path / name).unlink(missing_ok=True)
                for staged_file in sorted(staging_directory.glob("[!.]*")):
                    if staged_file.name != self.completion_file:
                        staged_file.replace(self.path / staged_file.name)
                final_manifest.replace(manifest_path)
                if self.completion_file:
                    (staging_directory / self.completion_file).replace(self.path / self.completion_file)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def _create_lock(self) -> DirectoryLock:
        """Return the unacquired lock that compares this job's settings with those stored in the directory."""
        return DirectoryLock(self.path, self.label, self.get_identity(), self._read_fixed_settings)

    def _read_fixed_settings(self) -> Settings | None:
        """Return the stored settings that this job must match, {} if there are no results, or None if no manifest."""
        if not self.has_manifest(self.path):
            return None
        started = self.open_if_started(self.path)
        return {} if started is None else self.select_fixed_settings(started)

    def _write_manifest(self, path: Path) -> None:
        write_document(path, self.kind, get_stored_fields(self, self.kind))
