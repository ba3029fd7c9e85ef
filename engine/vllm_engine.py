"""Greedy decoding, sampling and beam search through vLLM, for models that the native engine cannot run."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.base import ProgressCallback, ceil_div, require, require_extra, split_range, wrap_errors

from .backend import Backend
from .device import CUDA_CONTEXT_BYTES, Device
from .external_outputs import ExternalCompletion, build_batch
from .hashing import hash_prefix
from .job import GenerationJob
from .models.export import check_export, export_model
from .outputs import Batch
from .planning.memory import get_batch_limits
from .strategies import Beam, GreedyWithAlternatives, Sample, Strategy
from .unique_prefixes import UniquePrefixes

SUPPORTED_STRATEGIES = "greedy", "sample", "beam"

# The limits of vLLM 0.36.
MAX_PYTHON_VERSION = 3, 14
MIN_TEMPERATURE = 0.01  # It raises a lower temperature to this one.
MAX_TEMPERATURE = 2.0
DEFAULT_MAX_SEQUENCES = 16_384  # Per request, unless VLLM_MAX_N_SEQUENCES is set.

# With these settings, vLLM sends no usage statistics, does not look up its own address, and listens on loopback only.
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}


def get_vllm_options(device: Device, max_model_length: int) -> dict[str, Any]:
    """Return the keyword arguments of `vllm.LLM` for `device` and sequences of up to `max_model_length` tokens."""
    import torch

    options = {
        "dtype": device.dtype,
        "max_model_len": max_model_length,
        "enable_prefix_caching": True,
        "max_logprobs": -1,  # Beam search requests twice its width.
        "generation_config": "vllm",  # The model's own defaults, such as a repetition penalty, must not apply.
        "trust_remote_code": False,
    }
    if device.device_type == "cpu":
        return options | {"block_size": 32}  # Only whole blocks are shared, and the default of 128 exceeds a prefix.
    total_memory = torch.cuda.get_device_properties(device.name).total_memory
    return options | {"gpu_memory_utilization": min(0.9, (device.memory - CUDA_CONTEXT_BYTES) / total_memory)}


class VllmEngine(Backend):
    """Generates candidate suffixes with vLLM, which runs in child processes."""

    name = "vllm"
    has_hidden_states = False
    can_score = False

    _llm: Any = None
    _max_model_length = 0  # That vLLM was started with.

    def get_batch_size(self, job: GenerationJob) -> int:
        """Return how many prefixes of `job` go to vLLM in one call. Raise `InputError` if vLLM cannot run `job`."""
        _check_job_supported(job)
        require(not self.checkpoint.adapter, "`backend=vllm` takes no `adapter`")
        _check_vllm_installed()
        require(self.device.name in ("cpu", "cuda"), "vLLM finds its own device; name one in CUDA_VISIBLE_DEVICES")
        if self._needs_export:
            check_export(self.checkpoint, job.max_sequence_length)
        limits = get_batch_limits(self.device.device_type)
        return min(ceil_div(limits.max_step_tokens, job.strategy.max_sequences), limits.max_requests)

    def load_model(self, job: GenerationJob) -> Any:
        """Start vLLM, or restart it if the sequences of `job` are longer than it allows. Return the `vllm.LLM`."""
        if self._llm is not None and job.max_sequence_length <= self._max_model_length:
            return self._llm
        self.unload_model()
        self._max_model_length = job.max_sequence_length
        for name, value in VLLM_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        with wrap_errors(f"vLLM cannot run {self.checkpoint.name}", Exception):
            from vllm import LLM

            self._export_directory = tempfile.TemporaryDirectory()
            model = self.checkpoint.name
            if self._needs_export:
                model = self._export_directory.name
                export_model(self.checkpoint, Path(model))
            self._llm = LLM(model, **get_vllm_options(self.device, self._max_model_length), use_tqdm_on_load=False)
        return self._llm

    def unload_model(self) -> None:
        """Shut vLLM down, and delete any exported model."""
        if self._llm is not None:
            self._llm.llm_engine.engine_core.shutdown()
            self._export_directory.cleanup()
        self._llm = None

    def generate_for_unique_prefixes(
        self, job: GenerationJob, unique_prefixes: UniquePrefixes, seed: int, on_progress: ProgressCallback
    ) -> Iterator[Batch]:
        """Validate `job`, and return an iterator that calls vLLM once for each batch of `unique_prefixes`."""
        batches = split_range(len(unique_prefixes), self.get_batch_size(job))
        return (self._generate_batch(job, unique_prefixes[indices], seed, on_progress) for indices in batches)

    @property
    def _needs_export(self) -> bool:
        """Whether the model must be converted first. vLLM does not have the GPT-Neo architecture."""
        return bool(self.checkpoint.config.model_type == "gpt_neo")

    def _generate_batch(
        self, job: GenerationJob, unique_prefixes: UniquePrefixes, seed: int, on_progress: ProgressCallback
    ) -> Batch:
        """Generate the candidates of all `unique_prefixes` in one call to vLLM."""
        completions = self._generate_completions(job, unique_prefixes.prefixes, seed)
        return build_batch(job, unique_prefixes, completions, on_progress)

    def _generate_completions(
        self, job: GenerationJob, prefixes: Sequence[np.ndarray], seed: int
    ) -> list[list[ExternalCompletion]]:
        """Return vLLM's completions for each of `prefixes`."""
        llm = self.load_model(job)

        from vllm.sampling_params import BeamSearchParams, SamplingParams

        strategy = job.strategy
        prompts = [{"prompt_token_ids": prefix.tolist()} for prefix in prefixes]
        options: dict[str, Any] = {"max_tokens": job.suffix_length, "ignore_eos": True}
        if isinstance(strategy, Beam):
            # As in the native engine, beams are ranked by their plain log-probability.
            results = llm.beam_search(prompts, BeamSearchParams(strategy.max_sequences, length_penalty=0.0, **options))
            beams = [result.sequences[: strategy.candidates] for result in results]
            return [
                [_convert_completion(beam.tokens[-job.suffix_length :], beam.logprobs) for beam in best]
                for best in beams
            ]

        options |= {"n": strategy.candidates, "temperature": 0.0, "logprobs": 2, "detokenize": False}
        if isinstance(strategy, Sample):
            options |= {"top_k": strategy.top_k, "top_p": strategy.top_p, "temperature": strategy.temperature}
        if isinstance(strategy, GreedyWithAlternatives):
            options["logprobs"] = min(strategy.top_token_count, self.checkpoint.vocab_size)
        # vLLM adds the index of a sample to its seed, and the sum must fit in an int64.
        params = [SamplingParams(seed=int(hash_prefix(prefix, seed)) >> 2, **options) for prefix in prefixes]
        results = llm.generate(prompts, params, use_tqdm=False)
        return [
            [_convert_completion(output.token_ids, output.logprobs) for output in result.outputs] for result in results
        ]


def _check_job_supported(job: GenerationJob) -> None:
    """Raise `InputError` if `job` needs a feature that the vLLM backend does not have."""
    strategy = job.strategy
    require(job.proposer is None, "`backend=vllm` cannot follow `known_text`")
    require(
        not (job.constraint and job.constraint.is_required),
        "`backend=vllm` runs the splits only with GPT-2's tokenizer",
    )
    require(
        not (job.constraint and strategy.prunes_samples), "`backend=vllm` has no `keep` for suffixes of unequal length"
    )
    require(not strategy.stop_at_end, "`backend=vllm` has no `stop_at_end`")
    require(
        strategy.name in SUPPORTED_STRATEGIES,
        f"`backend=vllm` has no {strategy.name}; use {', '.join(SUPPORTED_STRATEGIES)}",
    )
    _check_strategy_limits(strategy)


def _check_strategy_limits(strategy: Strategy) -> None:
    """Raise `InputError` if vLLM would reject or silently change the temperature or the width of `strategy`."""
    if isinstance(strategy, Sample):
        require(
            MIN_TEMPERATURE <= strategy.temperature <= MAX_TEMPERATURE,
            f"`backend=vllm` needs a `temperature` from {MIN_TEMPERATURE:g} to {MAX_TEMPERATURE:g},"
            f" not {strategy.temperature:g}",
        )
    require(
        strategy.max_sequences <= DEFAULT_MAX_SEQUENCES or "VLLM_MAX_N_SEQUENCES" in os.environ,
        f"`backend=vllm` takes at most {DEFAULT_MAX_SEQUENCES:,} `candidates` or `beams`, not"
        f" {strategy.max_sequences:,}, unless VLLM_MAX_N_SEQUENCES is set",
    )


def _check_vllm_installed() -> None:
    """Raise `InputError` if vLLM is not installed. The message says so if it has no build for this Python."""
    major, minor = sys.version_info[:2]
    require(
        find_spec("vllm") or (major, minor) <= MAX_PYTHON_VERSION,
        f"`backend=vllm` needs Python {'.'.join(map(str, MAX_PYTHON_VERSION))}, since vLLM has no build for"
        f" Python {major}.{minor}",
    )
    require_extra("vllm", "`backend=vllm`", "vllm")


def _convert_completion(tokens: Sequence[int], top_logprobs: Sequence[dict[int, Any]]) -> ExternalCompletion:
    """Return the completion for vLLM's `tokens`, with plain numbers in place of the `Logprob`s in `top_logprobs`."""
    logprobs = [{token: entry.logprob for token, entry in top.items()} for top in top_logprobs]
    return ExternalCompletion(list(tokens), logprobs)
