"""An engine whose batches run on Dask workers. The modules that need Dask are imported inside its methods."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from lmextract.base import ProgressCallback, require, require_extra

from ..device import Device
from ..engine import Engine
from ..job import GenerationJob, ScoringRequest
from ..models.checkpoint import DEFAULT_MODEL, Checkpoint
from ..outputs import Batch, ScoredBatch
from ..planning.batch_sizer import AdaptiveBatchSizer
from ..planning.memory import MemoryPlan
from ..sampling_params import SamplingParams
from ..scoring.plan import plan_layer_streaming, plan_scoring, split_into_batches
from ..unique_prefixes import UniquePrefixes

if TYPE_CHECKING:
    from .artifacts import EngineSpec

MAX_WORKERS = 256
GPU_BATCHES_PER_TASK = 4  # On a GPU, a task starts by capturing its CUDA graphs.
# The tokens in one task, for a model that transformers scores.
CPU_TRANSFORMERS_TASK_TOKENS = 2**11
GPU_TRANSFORMERS_TASK_TOKENS = 2**17


class Cluster(Engine):
    """Runs on `workers` processes of this machine, or on the workers of the scheduler at `address`.

    Use it as a context manager. `device`, `dtype` and `memory` apply to each worker.
    """

    is_local = False

    def __init__(
        self,
        model: str | Path | Checkpoint = DEFAULT_MODEL,
        device: str | None = None,
        dtype: str | None = None,
        memory: str | int | None = None,
        adapter: str | Path | None = None,
        *,
        workers: int | None = None,
        address: str | None = None,
    ) -> None:
        require((workers is None) != (address is None), "give `workers` or a cluster address, not both")
        require(address != "", "the cluster address is empty")
        require(
            workers is None or 1 <= workers <= MAX_WORKERS, f"`workers` must be from 1 to {MAX_WORKERS}, not {workers}"
        )
        require_extra("dask", "running on several workers", "distributed", "cryptography")

        from .dask_client import DaskConnection

        self._requested_device = device
        self._requested_dtype = dtype
        self._requested_memory = memory
        self._local_worker_count = workers
        self._connection = DaskConnection(workers, address)
        try:
            super().__init__(model, device, dtype, memory, adapter)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers that this cluster started. Other workers keep running, with their memory freed."""
        self._connection.close()

    def get_local_engine(self) -> Engine:
        """Return an engine for the same model and settings that runs in this process."""
        return Engine(self.checkpoint, self._requested_device, self._requested_dtype, self._requested_memory)

    def load_model(self, job: GenerationJob | None = None) -> Any:
        """Load the model on every worker that is present."""
        from . import worker

        self._connection.run_on_each_worker(worker.load_engine, self._create_engine_spec())

    def unload_model(self) -> None:
        """Free the model on every worker."""
        self._connection.unload_engines()

    def generate_for_unique_prefixes(
        self, job: GenerationJob, unique_prefixes: UniquePrefixes, seed: int, on_progress: ProgressCallback
    ) -> Iterator[Batch]:
        """Plan `job` for one worker, and return the iterator that distributes `unique_prefixes` over all of them."""
        return self._distribute_generation(self._plan_job(job), unique_prefixes, seed, on_progress)

    def score_requests(
        self, requests: list[ScoringRequest], samplings: Sequence[SamplingParams], on_progress: ProgressCallback
    ) -> Iterator[ScoredBatch]:
        """Score validated `requests` on the workers, in the cluster's dtype."""
        from . import worker

        buffer_sizes = plan_scoring(self.checkpoint, self.device, requests)
        if buffer_sizes:
            slot_count = buffer_sizes.slot_count * self._batches_per_task
        else:
            slot_count = (
                GPU_TRANSFORMERS_TASK_TOKENS if self.device.device_type == "cuda" else CPU_TRANSFORMERS_TASK_TOKENS
            )
        return self._distribute_scoring(worker.score_requests, requests, slot_count, samplings, on_progress)

    def stream_requests(
        self, requests: list[ScoringRequest], samplings: Sequence[SamplingParams], on_progress: ProgressCallback
    ) -> Iterator[ScoredBatch]:
        """Score validated `requests` on the workers in float32, one layer at a time."""
        from . import worker

        slot_count = plan_layer_streaming(
            self.checkpoint.dimensions, replace(self.device, dtype="float32"), requests
        ).slot_count
        return self._distribute_scoring(worker.stream_requests, requests, slot_count, samplings, on_progress)

    @property
    def _batches_per_task(self) -> int:
        """The most planned batches that one task holds."""
        return GPU_BATCHES_PER_TASK if self.device.device_type == "cuda" else 1

    def _distribute_generation(
        self, plan: MemoryPlan, unique_prefixes: UniquePrefixes, seed: int, on_progress: ProgressCallback
    ) -> Iterator[Batch]:
        """Run the job of `plan` in tasks of about `BATCH_SECONDS`, and yield their batches as they finish."""
        from . import worker

        connection = self._connection
        batch_sizer = AdaptiveBatchSizer(plan, plan.batch_size * self._batches_per_task)
        slices = batch_sizer.iter_batches(len(unique_prefixes), connection.get_worker_count)
        results = connection.map_tasks(
            worker.generate_batches,
            self._create_engine_spec(),
            (unique_prefixes[indices] for indices in slices),
            replace(plan.job, proposer=None, constraint=None),  # These two can be large, so each is sent only once.
            connection.broadcast_value(plan.job.proposer),
            connection.broadcast_value(plan.job.constraint),
            seed,
        )
        for result in results:
            batch_sizer.record_throughput(result.prefix_count, result.seconds)
            for batch in result.batches:
                on_progress(len(batch.example_ids), batch.work.token_count)
                yield batch

    def _distribute_scoring(
        self,
        task: Callable[..., list[ScoredBatch]],
        requests: list[ScoringRequest],
        slot_count: int,
        samplings: Sequence[SamplingParams],
        on_progress: ProgressCallback,
    ) -> Iterator[ScoredBatch]:
        """Run `task` on groups of `requests` that fit `slot_count` slots, and yield the batches as they finish."""
        groups = split_into_batches(requests, slot_count)
        for batches in self._connection.map_tasks(task, self._create_engine_spec(), groups, samplings):
            for batch in batches:
                on_progress(len(batch.example_ids), batch.work.token_count)
                yield batch

    def _resolve_device(self, name: str | None, dtype: str | None, memory: str | int | None) -> Device:
        """Return the device of one worker. A remote cluster is asked, since this machine may have no GPU."""
        from . import worker

        worker_count = self._local_worker_count
        if worker_count is None:
            (device,) = self._connection.map_tasks(
                worker.resolve_device, (name, dtype, memory), [self.checkpoint.half_dtype]
            )
            return device
        device = super()._resolve_device(name, dtype, memory)
        if device.device_type == "cuda":
            import torch

            gpu_count = torch.cuda.device_count()
            require(device.name == "cuda", "`workers` uses one GPU per worker; select them in CUDA_VISIBLE_DEVICES")
            require(
                worker_count <= gpu_count, f"`workers={worker_count}` needs as many GPUs, and torch finds {gpu_count}"
            )
        elif memory is None:
            device = replace(device, memory=device.memory // worker_count)
        return replace(device, thread_count=max(1, device.thread_count // worker_count))

    def _create_engine_spec(self) -> "EngineSpec":
        """Return the settings from which each worker builds its engine."""
        from .artifacts import ArtifactReference, EngineSpec

        checkpoint = self.checkpoint
        adapter = checkpoint.adapter
        sender = self._connection.name
        is_local = self._local_worker_count is not None
        return EngineSpec(
            model=ArtifactReference(checkpoint.name, checkpoint.revision, sender if checkpoint.is_local else None),
            adapter=ArtifactReference(str(adapter.path), adapter.digest, sender) if adapter else None,
            device=self._requested_device,
            dtype=self.device.dtype,
            memory=self.device.memory if is_local and self.device.device_type != "cuda" else self._requested_memory,
            thread_count=self.device.thread_count if is_local else None,
            selects_gpu_by_name=is_local and self.device.device_type == "cuda",
        )
