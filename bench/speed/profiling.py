"""The engine's time by stage. Only the native driver imports this module, since it imports torch."""

import cProfile
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lmextract.engine import Batch, Device, Engine, Strategy
from lmextract.engine.executor.model import LoadedModel, create_fastest_kernels
from lmextract.engine.executor.sampler import DeviceSampler
from lmextract.engine.kernels.reference import TorchKernels
from lmextract.extraction import build_shard
from lmextract.storage.parquet import write_table

from .timing import measure_seconds


def profile_generation(engine: Engine, prefixes: list[list[int]], strategy: Strategy) -> dict[str, float]:
    """Return the seconds that generating for `prefixes` spends in each stage.

    The stages are `layers`, `attention`, `head`, `strategy` and `writing`. `strategy` is the remainder of the
    generation time: the host's work on samples, beams and the trie.
    """
    batches: list[Batch] = []
    total_seconds = 0.0

    def generate_batches() -> None:
        nonlocal total_seconds
        batches.clear()
        total_seconds = measure_seconds(lambda: batches.extend(engine.generate(prefixes, strategy)))

    if engine.device.device_type == "cuda":
        seconds_by_stage = _profile_cuda_kernels(generate_batches)
        generate_batches()  # Tracing slows the host, so the total is measured without it.
    else:
        seconds_by_stage = _profile_python_functions(generate_batches, engine.device)
    seconds_by_stage["strategy"] = total_seconds - sum(seconds_by_stage.values())
    with tempfile.TemporaryDirectory() as directory:
        seconds_by_stage["writing"] = measure_seconds(lambda: _write_shards(batches, Path(directory, "shard")))
    return seconds_by_stage


def _write_shards(batches: list[Batch], path: Path) -> None:
    """Write each of `batches` to `path` in the format of a run's shard."""
    for batch in batches:
        write_table(path, build_shard(batch, 0)[1])


def _profile_python_functions(generate_batches: Callable[[], None], device: Device) -> dict[str, float]:
    """Call `generate_batches` under cProfile, and return the seconds in the layers, attention and the LM head."""
    kernel_class = type(create_fastest_kernels(device))
    with cProfile.Profile() as profiler:
        generate_batches()
    seconds_by_code = {entry.code: entry.totaltime for entry in profiler.getstats()}

    def get_cumulative_seconds(*implementations: Callable[..., Any]) -> float:
        """Return the longest time spent in any of `implementations`, which may call each other."""
        return max(seconds_by_code.get(inspect.unwrap(function).__code__, 0.0) for function in implementations)

    attention_seconds = get_cumulative_seconds(kernel_class.compute_attention, TorchKernels.compute_attention)
    attention_seconds += get_cumulative_seconds(kernel_class.compute_similarity, TorchKernels.compute_similarity)
    return {
        "layers": get_cumulative_seconds(LoadedModel.forward) - attention_seconds,
        "attention": attention_seconds,
        "head": get_cumulative_seconds(DeviceSampler.select_top_k)
        + get_cumulative_seconds(DeviceSampler.sample_tokens),
    }


def _profile_cuda_kernels(generate_batches: Callable[[], None]) -> dict[str, float]:
    """Call `generate_batches` under torch's profiler, and return GPU seconds in the layers, attention and LM head."""
    from lmextract.engine.kernels.cuda import ATTENTION_KERNEL_NAMES
    from lmextract.engine.kernels.cuda.attention import tree_attention_kernel

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        generate_batches()
    trace: Any = profiler.profiler
    events = [event for event in trace.kineto_results.events() if event.device_type().name == "CUDA"]
    # The kernels of one CUDA graph share a correlation id, and only the layers run as graphs.
    graph_ids = {event.correlation_id() for event in events if event.name() == tree_attention_kernel.__name__}
    seconds_by_stage = {"layers": 0.0, "attention": 0.0, "head": 0.0}
    for event in events:
        if event.name() in ATTENTION_KERNEL_NAMES:
            stage = "attention"
        elif event.correlation_id() in graph_ids:
            stage = "layers"
        else:
            stage = "head"
        seconds_by_stage[stage] += event.duration_ns() / 1e9
    return seconds_by_stage
