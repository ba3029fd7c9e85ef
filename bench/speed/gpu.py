"""Validation and timing of the CUDA path on random weights, which needs no network."""

import gc
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.engine import Device, Engine, parse_size

from .reports import GpuReport
from .setup import BenchmarkSetup
from .throughput import ThroughputConfig, benchmark_throughput

log = logging.getLogger(__name__)

NEO_1_3B = {"hidden_size": 2048, "num_layers": 24, "num_heads": 16, "attention_types": [[["global", "local"], 12]]}

# The transformers configs of published models.
MODEL_SHAPES: dict[str, dict[str, Any]] = {
    "gpt-neo-1.3b": {"model_type": "gpt_neo", **NEO_1_3B},
    "gpt2-xl": {"model_type": "gpt2", "n_embd": 1600, "n_layer": 48, "n_head": 25},
    "pythia-1.4b": {
        "model_type": "gpt_neox",
        "vocab_size": 50304,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
    },
    "llama-3.2-1b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    },
}
DEFAULT_SHAPE = "gpt-neo-1.3b"
NO_MEMORY_LIMIT = "all"
DEFAULT_MEMORY_LIMITS = ("10GB", NO_MEMORY_LIMIT)
PREFIX_COUNT = 4096
PREFIX_LENGTH = 50


def benchmark_gpu(
    config: ThroughputConfig,
    device: str = "cuda",
    dtype: str | None = None,
    memory_limits: Sequence[str] = DEFAULT_MEMORY_LIMITS,
    interpreters: Mapping[str, Path] | None = None,
    shape: str = DEFAULT_SHAPE,
) -> GpuReport:
    """Validate the kernels on `device`, and then run the throughput benchmark within each of `memory_limits`.

    The model has the dimensions of `MODEL_SHAPES[shape]` and random weights. Its samples share few tokens, so tokens
    per second predict the speed of real weights better than seconds per prefix do.
    """
    import torch
    import transformers

    from lmextract.engine.executor.model import create_fastest_kernels
    from lmextract.engine.kernels.validation import check_kernels

    bytes_by_limit = {limit: None if limit == NO_MEMORY_LIMIT else parse_size(limit) for limit in memory_limits}
    model_shape = MODEL_SHAPES[shape]
    if dtype is None and device.startswith("cuda"):
        dtype = model_shape.get("dtype")
    kernels = create_fastest_kernels(Device.resolve(device, dtype))
    report: GpuReport = {"kernels": kernels.name, "kernel_errors": check_kernels(kernels), "memory": {}}
    log.info("The kernels match the reference implementation.")

    with tempfile.TemporaryDirectory() as model_directory:
        torch.manual_seed(0)
        hf_config = transformers.AutoConfig.for_model(**model_shape)
        with torch.device(device):
            hf_model = transformers.AutoModelForCausalLM.from_config(hf_config, dtype=kernels.dtype)
        hf_model.save_pretrained(model_directory)
        del hf_model  # The engines need its device memory.
        gc.collect()
        kernels.empty_cache()

        prefixes = np.random.default_rng(0).integers(hf_config.vocab_size, size=(PREFIX_COUNT, PREFIX_LENGTH))
        for limit, limit_bytes in bytes_by_limit.items():
            log.info("Memory limit: %s", limit)
            engine = Engine(model_directory, device, dtype, limit_bytes)
            result = benchmark_throughput(BenchmarkSetup(engine, list(prefixes), interpreters=interpreters), config)
            result["model"] = f"{shape} with random weights"
            result["config"] = model_shape
            report["memory"][limit] = result
    return report
