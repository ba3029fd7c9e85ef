"""The native backend, which plans a job and runs it batch by batch."""

import gc
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from lmextract.base import ProgressCallback, require

from .backend import Backend, ignore_progress
from .job import DEFAULT_SUFFIX_LENGTH, GenerationJob, ScoringRequest, create_scoring_requests
from .models.checkpoint import Checkpoint
from .outputs import Batch, ScoredBatch
from .planning.memory import MemoryPlan, check_memory, plan_generation
from .sampling_params import SamplingParams
from .scoring.plan import plan_layer_streaming, plan_scoring, split_into_batches
from .strategies import Sample, Strategy, TokenProposer
from .unique_prefixes import TokenSequences, UniquePrefixes

if TYPE_CHECKING:  # They import torch.
    from .executor.model import LoadedModel
    from .scoring.transformers_scorer import TransformersScorer

log = logging.getLogger(__name__)

Sampling = Sample | SamplingParams | Sequence[Sample | SamplingParams] | None


class Engine(Backend):
    """Generates candidate suffixes, and scores given ones. The weights load once a job has been validated."""

    name = "native"
    has_hidden_states = True
    can_score = True
    is_local = True  # Whether the model runs in this process.

    _model: "LoadedModel | None" = None
    _transformers_scorer: "TransformersScorer | None" = None

    def plan(
        self,
        prefixes: TokenSequences,
        strategy: Strategy,
        suffix_length: int = DEFAULT_SUFFIX_LENGTH,
        proposer: TokenProposer | None = None,
    ) -> MemoryPlan:
        """Return the batch size and the peak memory of `generate` with these arguments, without loading weights.

        Raise `InputError` if the model or the device cannot run the job.
        """
        return self._plan_job(GenerationJob.from_prefixes(self.checkpoint, prefixes, strategy, suffix_length, proposer))

    def get_batch_size(self, job: GenerationJob) -> int:
        """Return the most prefixes of `job` that fit the device at once and still make it faster."""
        return self._plan_job(job).batch_size

    def generate_for_unique_prefixes(
        self, job: GenerationJob, unique_prefixes: UniquePrefixes, seed: int, on_progress: ProgressCallback
    ) -> Iterator[Batch]:
        """Plan `job`, load the model, and return the iterator that runs the decode loop on `unique_prefixes`."""
        plan = self._plan_job(job)

        from .decoding.loop import generate_batches

        return generate_batches(self.load_model(), unique_prefixes, plan, seed, on_progress)

    def read(
        self,
        prefixes: TokenSequences,
        suffixes: TokenSequences,
        sampling: Sampling = None,
        skip: Iterable[int] = (),
        on_progress: ProgressCallback = ignore_progress,
    ) -> Iterator[ScoredBatch]:
        """Score each of `suffixes` after its prefix in one teacher-forced pass, and yield batches as `generate` does.

        It takes any causal model. `sampling` is one sampling setting or several, and defaults to `Sample()`.
        """
        requests = self._create_requests(prefixes, suffixes, skip)
        return self.score_requests(requests, _normalize_sampling(sampling), on_progress) if requests else iter(())

    def read_float32(
        self,
        prefixes: TokenSequences,
        suffixes: TokenSequences,
        sampling: Sampling = None,
        skip: Iterable[int] = (),
        on_progress: ProgressCallback = ignore_progress,
    ) -> Iterator[ScoredBatch]:
        """Do what `read` does on a float32 engine, whatever the dtype of this one.

        A half-precision engine streams the checkpoint through the device one layer at a time, so the float32 weights
        need not fit. Each batch costs about as much extra time as loading the model, so pass all examples in one call.
        """
        requests = self._create_requests(prefixes, suffixes, skip)
        samplings = _normalize_sampling(sampling)
        if not requests:
            return iter(())
        if self.device.dtype == "float32" or not self.checkpoint.is_native:
            return self.score_requests(requests, samplings, on_progress)
        return self.stream_requests(requests, samplings, on_progress)

    def score_requests(
        self, requests: list[ScoringRequest], samplings: Sequence[SamplingParams], on_progress: ProgressCallback
    ) -> Iterator[ScoredBatch]:
        """Score validated `requests` on the trie, or through transformers if the engine cannot run the model."""
        from .scoring.trie_scorer import score_on_trie

        buffer_sizes = None if self._transformers_scorer else plan_scoring(self.checkpoint, self.device, requests)
        if buffer_sizes is None:
            return self._load_transformers_scorer().score_requests(requests, samplings, on_progress)
        batches = split_into_batches(requests, buffer_sizes.slot_count)
        return score_on_trie(self.load_model(), batches, buffer_sizes, samplings, on_progress)

    def stream_requests(
        self, requests: list[ScoringRequest], samplings: Sequence[SamplingParams], on_progress: ProgressCallback
    ) -> Iterator[ScoredBatch]:
        """Score validated `requests` in float32, with one layer on the device at a time.

        A loaded model is unloaded only if there is not enough memory for both.
        """
        from .scoring.streaming_scorer import score_with_layer_streaming

        device = replace(self.device, dtype="float32")
        buffer_sizes = plan_layer_streaming(self.checkpoint.dimensions, device, requests)
        if self._transformers_scorer or (device.device_type == "cuda" and buffer_sizes.spare_bytes < 0):
            return self._load_transformers_scorer().score_requests(requests, samplings, on_progress)
        check_memory(device.memory - buffer_sizes.spare_bytes, device)
        if self._model is not None and self._model.allocated_bytes > buffer_sizes.spare_bytes:
            self.unload_model()
        batches = split_into_batches(requests, buffer_sizes.slot_count)
        return score_with_layer_streaming(self.checkpoint, device, batches, buffer_sizes, samplings, on_progress)

    def load_model(self, job: GenerationJob | None = None) -> "LoadedModel":
        """Load the model unless it is loaded already, and return it. It does not depend on `job`."""
        from .executor.model import LoadedModel, create_kernels

        if self._model is None:
            self._transformers_scorer = None
            self._model = LoadedModel(
                self.checkpoint.load_memory_mapped_model(), create_kernels(self.device, self.checkpoint.dimensions)
            )
        return self._model

    def unload_model(self) -> None:
        """Free the weights. The next job loads them again."""
        import torch

        self._model = None
        self._transformers_scorer = None
        gc.collect()
        torch.cuda.empty_cache()

    def with_adapter(self, adapter: str | Path) -> Self:
        """Unload this engine, and return one for the same model and device with the adapter in directory `adapter`."""
        return self.with_checkpoint(Checkpoint(self.checkpoint.name, adapter))

    def with_checkpoint(self, checkpoint: Checkpoint) -> Self:
        """Unload this engine, and return one for `checkpoint` on the same device."""
        engine = self._unload_and_copy()
        engine.checkpoint = checkpoint
        return engine

    def with_scoring_dtype(self) -> Self:
        """Return an engine whose dtype is the one that `read` uses: float32 for a model that transformers scores."""
        return self if self.checkpoint.is_native else self._with_dtype("float32")

    def get_local_engine(self) -> "Engine":
        """Return an engine for the same model that runs in this process."""
        return self

    def _plan_job(self, job: GenerationJob) -> MemoryPlan:
        """Return the memory plan of `job`, or raise `InputError` if the device cannot run it."""
        require(
            self.device.device_type != "mps" or job.strategy.name != "sample", "sampling needs float64, which MPS lacks"
        )
        return plan_generation(self.checkpoint.dimensions, self.device, job)

    def _create_requests(
        self, prefixes: TokenSequences, suffixes: TokenSequences, skip: Iterable[int]
    ) -> list[ScoringRequest]:
        """Validate all of `prefixes` and `suffixes`, and return the requests whose example ids are not in `skip`."""
        skipped_ids = set(skip)
        requests = create_scoring_requests(self.checkpoint, prefixes, suffixes)
        return [request for request in requests if request.example_id not in skipped_ids]

    def _load_transformers_scorer(self) -> "TransformersScorer":
        """Replace the native model with transformers' own, unless that is done already, and return its scorer."""
        from .scoring.transformers_scorer import TransformersScorer

        if self._transformers_scorer is None:
            log.info("The engine does not run this model, or not in this memory, so transformers reads it in float32.")
            self.unload_model()
            self._transformers_scorer = TransformersScorer(self.checkpoint, self.device)
        return self._transformers_scorer


def _normalize_sampling(sampling: Sampling) -> list[SamplingParams]:
    """Return the `sampling` argument of `Engine.read` as a nonempty list of `SamplingParams`."""
    settings = sampling if isinstance(sampling, Sequence) else [sampling or Sample()]
    require(settings, "`sampling` must hold at least one setting")
    return [setting.sampling_params if isinstance(setting, Sample) else setting for setting in settings]
