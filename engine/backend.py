"""The interface that every generation backend implements."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

from lmextract.base import ProgressCallback, require

from .device import Device
from .job import DEFAULT_SUFFIX_LENGTH, GenerationJob
from .models.checkpoint import DEFAULT_MODEL, Checkpoint
from .outputs import Batch
from .strategies import Strategy, TokenProposer
from .unique_prefixes import TokenSequences, UniquePrefixes


def ignore_progress(example_count: float, token_count: int) -> None:
    """Discard a progress report."""


class Backend(ABC):
    """Generates suffixes with one model on one device. The class variables declare what a backend can do."""

    name: ClassVar[str]
    has_hidden_states: ClassVar[bool]  # If False, the candidates' `token_states` and `token_entropies` are NaN.
    can_score: ClassVar[bool]  # Whether it is an `Engine`, which also runs teacher-forced passes.

    def __init__(
        self,
        model: str | Path | Checkpoint = DEFAULT_MODEL,
        device: str | None = None,
        dtype: str | None = None,
        memory: str | int | None = None,
        adapter: str | Path | None = None,
    ) -> None:
        require(
            adapter is None or not isinstance(model, Checkpoint),
            "`adapter` cannot be combined with a checkpoint, which brings its own adapter",
        )
        self.checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model, adapter)
        self.device = self._resolve_device(device, dtype, memory)
        self._has_explicit_dtype = dtype is not None

    def generate(
        self,
        prefixes: TokenSequences,
        strategy: Strategy,
        suffix_length: int = DEFAULT_SUFFIX_LENGTH,
        seed: int = 0,
        skip: Iterable[int] = (),
        on_progress: ProgressCallback = ignore_progress,
        proposer: TokenProposer | None = None,
    ) -> Iterator[Batch]:
        """Generate suffixes of `suffix_length` tokens for `prefixes`, and yield each batch as it finishes.

        An example's id is its index in `prefixes`, and the ids in `skip` are left out. Examples run in the
        lexicographic order of their tokens, so that shared prefixes are computed once. Invalid input raises
        `InputError` at the call, before any weights are loaded.
        """
        job = GenerationJob.from_prefixes(self.checkpoint, prefixes, strategy, suffix_length, proposer)
        return self.generate_job(job, prefixes, seed, skip, on_progress)

    def generate_job(
        self,
        job: GenerationJob,
        prefixes: TokenSequences,
        seed: int,
        skip: Iterable[int],
        on_progress: ProgressCallback,
    ) -> Iterator[Batch]:
        """Do what `generate` does, for a `job` that has already been built from `prefixes`."""
        unique_prefixes = UniquePrefixes.from_prefixes(prefixes, skip)
        if not unique_prefixes:
            self.validate_job(job)
            return iter(())
        return self.generate_for_unique_prefixes(job, unique_prefixes, seed, on_progress)

    def validate_job(self, job: GenerationJob) -> None:
        """Raise `InputError` if this backend or its device cannot run `job`. No weights are loaded."""
        self.get_batch_size(job)

    @abstractmethod
    def get_batch_size(self, job: GenerationJob) -> int:
        """Return the most prefixes of `job` that run at once. Raise `InputError` if it cannot run at all."""

    @abstractmethod
    def load_model(self, job: GenerationJob) -> Any:
        """Load the weights for a validated `job`, unless they are loaded already."""

    @abstractmethod
    def unload_model(self) -> None:
        """Free the weights. The next job loads them again."""

    @abstractmethod
    def generate_for_unique_prefixes(
        self, job: GenerationJob, unique_prefixes: UniquePrefixes, seed: int, on_progress: ProgressCallback
    ) -> Iterator[Batch]:
        """Validate and plan `job` at the call, then yield the batches for the nonempty `unique_prefixes`."""

    def with_resumed_dtype(self, dtype: str) -> Self:
        """Return a backend for resuming work that began in `dtype`. A dtype that the caller chose is not changed."""
        return self if self._has_explicit_dtype else self._with_dtype(dtype)

    def _with_dtype(self, dtype: str) -> Self:
        """Return this backend if it computes in `dtype`, and otherwise an unloaded copy that does."""
        if dtype == self.device.dtype:
            return self
        backend = self._unload_and_copy()
        backend.device = replace(self.device, dtype=dtype)
        return backend

    def _unload_and_copy(self) -> Self:
        """Free the weights, and return a shallow copy that can use their memory."""
        self.unload_model()
        return copy.copy(self)

    def _resolve_device(self, name: str | None, dtype: str | None, memory: str | int | None) -> Device:
        """Return the device that the model runs on, with defaults for the settings that are None."""
        return Device.resolve(name, dtype, memory, lambda: self.checkpoint.half_dtype)
