"""Validation of a device's kernels against the reference kernels, on random token tries.

Each `measure_*_error` function returns the maximum absolute error divided by the largest expected magnitude.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..constants import NO_SLOT
from ..models.config import ModelDimensions
from ..trie import PrefixTrie, TokenBatch, find_free_slots
from .reference import NO_WINDOW, DeviceTokenBatch, TorchKernels

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SLOT_COUNT = 400
GPT_NEO_1_3B = ModelDimensions(24, 2048, 8192, 16, 16, 128, 2, 50257, 2048, True)
REFERENCE_KERNELS = TorchKernels(torch.device("cpu"), torch.float32)


def check_kernels(kernels: TorchKernels, dimensions: ModelDimensions | None = None) -> dict[str, float]:
    """Return the relative error of each of `kernels`, and raise `FloatingPointError` if one exceeds the tolerance.

    The inputs have the sizes of the model `dimensions`. By default they have those of GPT-Neo 1.3B, and attention is
    also checked with a sliding window and grouped queries.
    """
    sizes = dimensions or GPT_NEO_1_3B
    with kernels.enter_inference_mode(memory_limit=2**62):
        errors = {
            "attention": measure_attention_error(kernels, sizes.num_heads, sizes.num_kv_heads, sizes.head_size),
            "similarity": measure_similarity_error(kernels, sizes.hidden_size),
            "head": measure_summary_error(kernels, sizes.padded_vocab_size, k=10),
            "rescoring": measure_token_logits_error(kernels, sizes.hidden_size),
            "linear with GELU": measure_gelu_linear_error(kernels),
            "norm": measure_norm_error(kernels, sizes.hidden_size),
            "gate": measure_silu_and_mul_error(kernels, sizes.intermediate_size),
            "rotation": measure_rotary_error(kernels, sizes.head_size, rotary_size=2 * max(1, sizes.head_size // 8)),
        }
        if dimensions is None:
            errors["attention with a window and grouped heads"] = measure_attention_error(kernels, 6, 2, 80, window=20)
    tolerance = TOLERANCES[kernels.dtype]
    for name, error in errors.items():
        if not error <= tolerance:  # NaN also fails.
            raise FloatingPointError(f"the {name} kernel has a relative error of {error:.2g}, above {tolerance}")
    return errors


def generate_random_batches(seed: int = 0) -> Iterator[TokenBatch]:
    """Yield two prefill batches of overlapping prefixes, then four decode batches whose sequences fork and end."""
    rng = np.random.default_rng(seed)
    prefixes = {tuple(rng.integers(2, size=length).tolist()) for length in (1, 7, 33, 50, 70)}
    trie = PrefixTrie([np.array(prefix) for prefix in sorted(prefixes)], 74)
    yield trie[:61]
    yield trie[61:]
    batch = TokenBatch(np.zeros(len(prefixes), int), trie.lengths - 1, trie.slot_table)
    for row_count in (13, 45, 37, 1):
        parents = np.sort(rng.integers(len(batch), size=row_count))
        batch = batch.create_children(parents, np.zeros(row_count, int))
        batch.assign_slots(find_free_slots(range(NO_SLOT + 1, SLOT_COUNT), batch, np.zeros(0, int)))
        yield batch


def build_metadata(kernels: TorchKernels, batch: TokenBatch) -> Any:
    """Copy `batch` to the device of `kernels`, and build its attention metadata."""
    return kernels.build_attention_metadata(
        DeviceTokenBatch.from_packed(kernels.copy_to_device(batch.pack_for_transfer()))
    )


def measure_attention_error(
    kernels: TorchKernels, num_heads: int, num_kv_heads: int, head_size: int, window: int = NO_WINDOW
) -> float:
    """Return the relative error of attention over random batches. Unwritten cache slots are NaN, to expose a read."""
    cache_shape = (2, SLOT_COUNT, num_kv_heads, head_size)
    kv_cache = torch.full(cache_shape, torch.nan, dtype=kernels.dtype, device=kernels.device)
    kv_cache[:, NO_SLOT] = 0
    reference_cache = kv_cache.cpu().float().clone()
    head_counts = [num_heads, num_kv_heads, num_kv_heads]
    errors = []
    for seed, batch in enumerate(generate_random_batches()):
        qkv = _sample_normal(seed, len(batch), sum(head_counts), head_size).to(kernels.dtype)
        q, k, v = qkv.to(kernels.device).split(head_counts, dim=1)
        actual = kernels.compute_attention(q, k, v, kv_cache, build_metadata(kernels, batch), 0.3, window)
        q, k, v = qkv.float().split(head_counts, dim=1)
        reference_metadata = build_metadata(REFERENCE_KERNELS, batch)
        expected = REFERENCE_KERNELS.compute_attention(q, k, v, reference_cache, reference_metadata, 0.3, window)
        errors.append(_compute_relative_error(actual, expected))
    return float(np.max(errors))  # Unlike the built-in, np.max propagates NaN.


def measure_similarity_error(kernels: TorchKernels, hidden_size: int) -> float:
    """Return the relative error of the similarity kernel on unit vectors of `hidden_size`, over the decode batches."""
    hidden_states = torch.nn.functional.normalize(_sample_normal(0, SLOT_COUNT, hidden_size), dim=1)
    errors = []
    for batch in list(generate_random_batches())[2:]:
        actual = kernels.compute_similarity(hidden_states.to(kernels.device), build_metadata(kernels, batch))
        expected = REFERENCE_KERNELS.compute_similarity(hidden_states, build_metadata(REFERENCE_KERNELS, batch))
        errors.append(_compute_relative_error(actual, expected))
    return float(np.max(errors))


def measure_summary_error(kernels: TorchKernels, vocab_size: int, k: int) -> float:
    """Return the relative error of the top `k` and the softmax sums of random logits, or ∞ if a token is repeated."""
    logits = (4 * _sample_normal(0, 3, vocab_size)).to(kernels.dtype)
    actual = kernels.summarize_logits(logits.to(kernels.device), k)
    expected = REFERENCE_KERNELS.summarize_logits(logits, k)
    if any(len(set(tokens)) < k for tokens in actual.tokens.tolist()):
        return np.inf
    token_logits = logits.gather(1, actual.tokens.cpu())  # Ties may select other tokens than the reference does.
    pairs = [(actual.values, expected.values), (token_logits, expected.values)]
    pairs += zip(actual.sums.T, expected.sums.T, strict=True)
    return float(np.max([_compute_relative_error(*pair) for pair in pairs]))


def measure_token_logits_error(kernels: TorchKernels, hidden_size: int) -> float:
    """Return the relative error of the kernel that recomputes the logits of selected tokens in float32."""
    hidden_states = _sample_normal(0, 3, hidden_size)
    weight = _sample_normal(1, 20, hidden_size) + 3
    weight_mean = weight.mean(dim=0)
    tokens = torch.arange(15).view(3, 5)
    actual = kernels.compute_token_logits(
        *(tensor.to(kernels.device) for tensor in (hidden_states, tokens, weight, weight_mean))
    )
    return _compute_relative_error(actual, (hidden_states @ (weight - weight_mean).T).gather(1, tokens))


def measure_gelu_linear_error(kernels: TorchKernels) -> float:
    """Return the relative error of a linear layer followed by the tanh approximation of GELU."""
    x = _sample_normal(0, 1, 5, 64)
    weight = _sample_normal(1, 128, 64) / 16
    bias = _sample_normal(2, 128) / 4
    actual = kernels.create_gelu_linear(weight, bias)(x.to(kernels.device))
    return _compute_relative_error(actual, REFERENCE_KERNELS.apply_gelu(x @ weight.T + bias))


def measure_norm_error(kernels: TorchKernels, hidden_size: int) -> float:
    """Return the larger of the relative errors of layer norm and RMS norm over rows of `hidden_size`."""
    x = _sample_normal(0, 1, 5, hidden_size) + 3
    weight = _sample_normal(1, hidden_size)
    errors = []
    for bias in (_sample_normal(2, hidden_size), None):
        device_bias = None if bias is None else bias.to(kernels.device)
        actual = kernels.apply_norm(x.to(kernels.device), weight.to(kernels.device), device_bias, 0.1)
        errors.append(_compute_relative_error(actual, REFERENCE_KERNELS.apply_norm(x, weight, bias, 0.1)))
    return float(np.max(errors))


def measure_silu_and_mul_error(kernels: TorchKernels, intermediate_size: int) -> float:
    """Return the relative error of the gated activation of an MLP of `intermediate_size`."""
    x = (3 * _sample_normal(0, 1, 5, 2 * intermediate_size)).to(kernels.dtype)
    actual = kernels.silu_and_mul(x.to(kernels.device))
    return _compute_relative_error(actual, REFERENCE_KERNELS.silu_and_mul(x.float()))


def measure_rotary_error(kernels: TorchKernels, head_size: int, rotary_size: int) -> float:
    """Return the relative error of rotating the first `rotary_size` elements of five of seven heads in place.

    The last two heads represent the values of a fused QKV tensor, which must not change.
    """
    expected = _sample_normal(0, 5, 7, head_size).to(kernels.dtype).float()
    actual = expected.to(kernels.device, kernels.dtype, copy=True)
    angles = _sample_normal(1, 5, rotary_size // 2).repeat(1, 2)
    kernels.apply_rotary_embedding(actual[:, :5], angles.cos().to(kernels.device), angles.sin().to(kernels.device))
    REFERENCE_KERNELS.apply_rotary_embedding(expected[:, :5], angles.cos(), angles.sin())
    return _compute_relative_error(actual, expected)


def _sample_normal(seed: int, *shape: int) -> Tensor:
    """Return standard normal values of `shape` from a generator with `seed`."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the maximum absolute difference of `actual` from `expected`, over the largest expected magnitude."""
    return ((actual.cpu().float() - expected).abs().max() / expected.abs().max()).item()
