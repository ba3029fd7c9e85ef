"""Exclusive access to the output directory of a run, an audit or an adapter."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from lmextract.base import InputError, require, wrap_errors
from lmextract.engine import Checkpoint

Settings = Mapping[str, Any]

# Maps a setting that is only a name to the setting that identifies its content. A name alone may change.
CONTENT_SETTING_BY_NAME = {"model": "revision", "data": "examples"}
# Messages omit the values of these settings, which are hashes or may be private.
REDACTED_SETTINGS = ("examples", "text", "prompts", "secrets", "detectors", "sample", "form", "allow")


class DirectoryLock(NamedTuple):
    """A lock on a directory that must be empty, or contain earlier work with the same settings."""

    directory: Path
    label: str  # The kind of work, such as "run", for messages.
    settings: Settings
    # Returns the settings of the earlier work, {} if that has no results, or None if the directory has no manifest.
    read_stored_settings: Callable[[], Settings | None]

    def check_contents(self) -> None:
        """Raise an InputError if the directory contains unrelated files, or results with other settings."""
        stored_settings = self.read_stored_settings()
        if stored_settings is None:
            require(not self.directory.is_file(), f"`out={self.directory}` is a file, not a directory")
            has_files = any(self.directory.glob("[!.]*"))
            require(not has_files, f"`out={self.directory}` contains other files; choose an empty directory")
        elif mismatch := describe_differences(stored_settings, self.settings):
            raise InputError(
                f"{self.directory} contains another {self.label} ({mismatch});"
                " choose another `out`, or remove that directory"
            )

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Validate the directory, then create it and lock it for the duration of the block."""
        self.check_contents()  # An unrelated directory must be rejected before its permissions change.
        with lock_directory(self.directory):
            self.check_contents()  # Another process may have written to it before the lock was acquired.
            yield


def get_model_identity(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the stored settings that identify `checkpoint`: its model name, revision and adapter digest."""
    adapter_digest = checkpoint.adapter.digest[:16] if checkpoint.adapter else None
    return {"model": checkpoint.name, "revision": checkpoint.revision, "adapter": adapter_digest}


def describe_differences(old: Settings, new: Settings) -> str:
    """Describe the keys whose values differ between `old` and `new`, as in "seed 0, not 1".

    Return an empty string if none differs. A key that only one side has is ignored, and so is a changed name of
    unchanged content, as when a model directory was moved.
    """
    changed_keys = [key for key in old if key in new and old[key] != new[key]]
    return "; ".join(
        f"other {key}" if key in REDACTED_SETTINGS else f"{key} {old[key]}, not {new[key]}"
        for key in changed_keys
        if CONTENT_SETTING_BY_NAME.get(key, key) in changed_keys
    )


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, make it private, and hold its reentrant file lock. Fail if another process holds that.

    Two writers would form different batches, and an example could then be stored in two shards.
    """
    import filelock

    lock = filelock.FileLock(directory.absolute() / ".lock", mode=0o600, blocking=False, is_singleton=True)
    with wrap_errors(f"cannot write to {directory}", OSError):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(PermissionError):  # It belongs to another user. The files in it are private in any case.
            directory.chmod(directory.stat().st_mode & ~0o077)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another process is working in {directory}") from None
    try:
        yield
    finally:
        lock.release()
