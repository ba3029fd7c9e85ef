"""Describes the engine that a task needs, and sends model directories to workers that share no disk."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from distributed import WorkerPlugin

ARTIFACT_SUFFIXES = ".json", ".safetensors", ".bin"  # The files of a directory that a worker needs.
FILE_CHUNK_BYTES = 2**28  # Dask sends less than 4 GiB at once.


class ArtifactReference(NamedTuple):
    """Identifies a model or an adapter."""

    name: str  # A hub name, or a directory or a GGUF file on the client.
    revision: str
    sender: str | None  # For a directory or a file, the name of the connection that can send it.

    @property
    def plugin_name(self) -> str:
        """The name of the worker plugin whose presence shows that the whole directory has arrived."""
        return f"{self.sender}-{self.revision}"


class EngineSpec(NamedTuple):
    """The settings from which a worker builds its engine."""

    model: ArtifactReference
    adapter: ArtifactReference | None
    device: str | None
    dtype: str
    memory: str | int | None
    thread_count: int | None
    selects_gpu_by_name: bool  # If so, the worker named i uses GPU i.


class ArtifactMissingError(Exception):
    """The worker does not have a directory, or has other files in it. The argument is its `ArtifactReference`."""

    @property
    def artifact(self) -> ArtifactReference:
        """The model or the adapter that is missing."""
        return self.args[0]


class FileChunkPlugin(WorkerPlugin):
    """Writes `content` at `offset` of the file `file_name` of `artifact`, on every present and future worker."""

    def __init__(self, artifact: ArtifactReference, file_name: str, offset: int, content: bytes) -> None:
        # The directory keeps its name, since peft identifies a base model by that.
        self._relative_path = Path(artifact.plugin_name, Path(artifact.name).name, file_name)
        self._offset = offset
        self._content = content

    def setup(self, worker: Any) -> None:
        """Write the chunk below the local directory of `worker`, readable by its user only."""
        path = Path(worker.local_directory, self._relative_path)
        self.directory = path.parent
        self.directory.parent.mkdir(0o700, exist_ok=True)
        self.directory.mkdir(0o700, exist_ok=True)
        path.touch(0o600)
        with path.open("r+b") as file:
            file.seek(self._offset)
            file.write(self._content)
        self._content = b""

    def teardown(self, worker: Any) -> None:
        """Delete the whole artifact from `worker`."""
        shutil.rmtree(self.directory.parent, ignore_errors=True)


class BroadcastPlugin(WorkerPlugin):
    """Holds `value` on every worker, so that it is not sent with each task."""

    def __init__(self, value: Any) -> None:
        self.value = value


def iter_file_chunk_plugins(artifact: ArtifactReference) -> Iterator[tuple[str, FileChunkPlugin]]:
    """Yield the names and the plugins that copy the files of `artifact`. The last one marks it as complete."""
    source = Path(artifact.name)
    paths = [source] if source.is_file() else [path for path in source.iterdir() if path.suffix in ARTIFACT_SUFFIXES]
    for path in sorted(paths):
        with path.open("rb") as file:
            for offset in range(0, max(1, path.stat().st_size), FILE_CHUNK_BYTES):
                plugin = FileChunkPlugin(artifact, path.name, offset, file.read(FILE_CHUNK_BYTES))
                yield f"{artifact.plugin_name}-{path.name}-{offset}", plugin
    yield artifact.plugin_name, FileChunkPlugin(artifact, ".complete", 0, b"")
