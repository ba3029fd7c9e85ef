"""The tasks that run on a Dask worker. A worker holds one engine at a time."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Reschedule, Status, get_worker

from lmextract.base import InputError, require

from ..device import Device
from ..engine import Engine
from ..job import GenerationJob, ScoringRequest
from ..models.adapter import Adapter
from ..models.checkpoint import Checkpoint
from ..outputs import Batch, ScoredBatch
from ..sampling_params import SamplingParams
from ..unique_prefixes import UniquePrefixes
from .artifacts import ArtifactMissingError, ArtifactReference, EngineSpec

_task_lock = threading.Lock()  # A worker may have several threads, but its device has memory for one batch.
_engines: dict[EngineSpec, Engine] = {}


class GenerationResult(NamedTuple):
    """The batches of one generation task, and the time that its prefixes took."""

    batches: list[Batch]
    prefix_count: int
    seconds: float


def run_task(task: Callable[..., Any], *arguments: Any) -> Any:
    """Call `task` with `arguments`, and return rather than raise an error that is meant for the user.

    Dask would log a raised error together with the task's private text.
    """
    try:
        with _task_lock:
            return task(*arguments)
    except (ArtifactMissingError, InputError, FloatingPointError, MemoryError, OSError) as error:
        return error


def resolve_device(settings: tuple[str | None, str | None, str | int | None], half_dtype: str) -> Device:
    """Resolve the device, dtype and memory in `settings` on this worker. A GPU defaults to `half_dtype`."""
    unload_engines()  # Their memory would count as taken.
    return Device.resolve(*settings, lambda: half_dtype)


def load_engine(spec: EngineSpec, worker_address: str | None) -> None:
    """Load the weights of the engine for `spec`. `worker_address` only routes the task."""
    _get_engine(spec).load_model()


def generate_batches(
    spec: EngineSpec,
    unique_prefixes: UniquePrefixes,
    job: GenerationJob,
    proposer_name: str | None,
    constraint_name: str | None,
    seed: int,
) -> GenerationResult:
    """Run `job` on `unique_prefixes`, with the proposer and the constraint that were broadcast under these names."""
    engine = _get_engine(spec)
    proposer = _get_broadcast_value(proposer_name)
    constraint = _get_broadcast_value(constraint_name)
    job = GenerationJob.from_prefixes(
        engine.checkpoint, unique_prefixes.prefixes, job.strategy, job.suffix_length, proposer, constraint
    )
    batches = engine.generate_for_unique_prefixes(job, unique_prefixes, seed, _reschedule_if_closing)
    start_time = time.perf_counter()  # Loading the model is not timed.
    return GenerationResult(list(batches), len(unique_prefixes), time.perf_counter() - start_time)


def score_requests(
    spec: EngineSpec, requests: list[ScoringRequest], samplings: Sequence[SamplingParams]
) -> list[ScoredBatch]:
    """Score `requests` under `samplings`, in the dtype of `spec`."""
    return list(_get_engine(spec).score_requests(requests, samplings, _reschedule_if_closing))


def stream_requests(
    spec: EngineSpec, requests: list[ScoringRequest], samplings: Sequence[SamplingParams]
) -> list[ScoredBatch]:
    """Score `requests` under `samplings` in float32, one layer at a time."""
    return list(_get_engine(spec).stream_requests(requests, samplings, _reschedule_if_closing))


def unload_engines() -> None:
    """Free this worker's engine. A task that is still running keeps its model until it ends."""
    while _engines:
        _, engine = _engines.popitem()
        engine.unload_model()


def _get_engine(spec: EngineSpec) -> Engine:
    """Return the engine for `spec`. If the worker holds another one, replace that."""
    import torch

    if spec.thread_count:
        torch.set_num_threads(spec.thread_count)
    if spec not in _engines:
        unload_engines()
        model = _locate_artifact(spec.model, lambda name: Checkpoint(name).revision)
        adapter = _locate_artifact(spec.adapter, lambda name: Adapter(name).digest) if spec.adapter else None
        device = f"cuda:{get_worker().name}" if spec.selects_gpu_by_name else spec.device
        _engines[spec] = Engine(model, device, spec.dtype, spec.memory, adapter)
    return _engines[spec]


def _locate_artifact(artifact: ArtifactReference, get_revision: Callable[[str], str]) -> str:
    """Return the hub name or the directory of `artifact` on this worker, after checking it with `get_revision`.

    Raise `ArtifactMissingError` if the client must send the directory first.
    """
    if not artifact.sender:
        revision = get_revision(artifact.name)
        require(
            revision == artifact.revision,
            f"a worker has revision {revision} of {artifact.name}, not {artifact.revision}",
        )
        return artifact.name
    plugin = get_worker().plugins.get(artifact.plugin_name)
    if plugin:
        gguf_path = plugin.directory / Path(artifact.name).name  # A single file arrives in a directory of its name.
        return str(gguf_path if gguf_path.is_file() else plugin.directory)
    with suppress(InputError, OSError):
        if Path(artifact.name).exists() and get_revision(artifact.name) == artifact.revision:
            return artifact.name
    raise ArtifactMissingError(artifact)


def _get_broadcast_value(name: str | None) -> Any:
    """Return the value that was broadcast under `name`, or None if there is no name."""
    return get_worker().plugins[name].value if name else None


def _reschedule_if_closing(example_count: float, token_count: int) -> None:
    """Serve as a progress callback that hands the task back to Dask, since a closing worker would wait for it."""
    if get_worker().status in (Status.closing, Status.closed):
        raise Reschedule
