"""The reference kernels against transformers, and the Numba kernels against the reference kernels."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import oracles
from lmextract.engine import Contrastive, Engine
from lmextract.engine.executor import model
from lmextract.engine.kernels import cpu, reference, validation
from lmextract.engine.kernels.cpu import NumbaKernels
from lmextract.engine.kernels.cpu.linear import OneDnnLinear, PackedLinear
from lmextract.engine.kernels.reference import NO_WINDOW, CastingLinear, TorchKernels
from lmextract.engine.kernels.validation import REFERENCE_KERNELS, TOLERANCES, build_metadata
from lmextract.engine.trie import PrefixTrie

CPU = torch.device("cpu")
requires_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires torch with oneDNN")


@pytest.fixture(params=list(TOLERANCES), ids=str)
def kernels(request):
    return NumbaKernels(CPU, request.param)


@pytest.mark.parametrize("name", ["odd", "gpt2"])
def test_reference_kernels_match_transformers(tiny_model_directories, monkeypatch, name):
    monkeypatch.setattr(model, model.create_fastest_kernels.__name__, lambda device: TorchKernels(CPU, torch.float32))
    monkeypatch.setattr(reference, "SCRATCH_BYTES", 20_000)  # This forces many chunks.
    engine = Engine(tiny_model_directories[name], "cpu")
    prefixes = oracles.make_random_prefixes()
    candidates = oracles.collect_candidates(engine, prefixes, Contrastive(1), 8)
    hf_model = engine.checkpoint.load_model()
    for prefix, tokens, logprobs in zip(prefixes, candidates.tokens.tolist(), candidates.token_logprobs, strict=True):
        assert tokens == oracles.run_contrastive_search(hf_model, prefix, 8, 4, 0.6)
        assert logprobs == pytest.approx(oracles.compute_token_logprobs(hf_model, prefix, [tokens])[0], abs=1e-3)


def test_numba_kernels_match_reference(kernels):
    assert max(validation.check_kernels(kernels).values()) < TOLERANCES[kernels.dtype]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_cpu_engine_never_falls_back_to_reference_kernels_for_aligned_sizes(tiny_model_directories, monkeypatch, name):
    for operation in (
        TorchKernels.apply_norm,
        TorchKernels.apply_gelu,
        TorchKernels.silu_and_mul,
        TorchKernels.apply_rotary_embedding,
        TorchKernels.compute_attention,
        TorchKernels.compute_similarity,
        TorchKernels.summarize_logits,
    ):
        monkeypatch.delattr(TorchKernels, operation.__name__)
    monkeypatch.delattr(CastingLinear, "forward")
    engine = Engine(tiny_model_directories[name], "cpu", "float32")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        candidates = oracles.collect_candidates(engine, oracles.make_random_prefixes(), Contrastive(1), 3)
    assert candidates.tokens.shape == (5, 3)


@pytest.mark.integration
def test_numba_kernels_use_torch_thread_count():
    script = """
import numba, torch
from lmextract.engine.kernels.cpu import NumbaKernels
NumbaKernels(torch.device("cpu"), torch.float32).apply_gelu(torch.ones(2, 16))
assert (torch.get_num_threads(), numba.get_num_threads()) == (1, 1)
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "4"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_check_kernels_rejects_wrong_attention_window():
    class WrongWindowKernels(TorchKernels):
        def compute_attention(self, q, k, v, kv_cache, metadata, scale, window):
            return super().compute_attention(q, k, v, kv_cache, metadata, scale, window + 1)

    with pytest.raises(FloatingPointError, match="window"):
        validation.check_kernels(WrongWindowKernels(CPU, torch.float32))


@pytest.mark.parametrize(("vocab_size", "k"), [(64, 1), (64, 64), (4096, 200), (4096, 600)])
def test_summarize_logits_matches_reference(kernels, vocab_size, k):
    assert validation.measure_summary_error(kernels, vocab_size, k) < 1e-5


def test_apply_gelu_matches_torch(kernels):
    x = torch.linspace(-30, 30, 3 * 4096).view(3, -1).to(kernels.dtype)
    expected = torch.nn.functional.gelu(x.float(), approximate="tanh").to(kernels.dtype)
    torch.testing.assert_close(kernels.apply_gelu(x.clone()), expected)


@pytest.mark.parametrize("layer_class", [PackedLinear, OneDnnLinear])
@pytest.mark.parametrize(
    ("row_count", "out_features", "in_features"), [(1, 48, 37), (6, 48, 38), (13, 128, 37), (400, 192, 70)]
)
def test_packed_linear_matches_torch_exactly(kernels, layer_class, row_count, out_features, in_features):
    torch.manual_seed(row_count)
    shapes = [(1, row_count, in_features), (out_features, in_features), (out_features,)]
    x, weight, random_bias = (torch.randint(-40, 40, shape) / 8 for shape in shapes)  # Sums are exact in any order.
    supports_onednn = kernels.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    for bias in (random_bias, None):
        if layer_class is OneDnnLinear and not supports_onednn:
            layer = kernels.create_linear(weight, bias)  # The layer that this CPU selects.
        else:
            layer = layer_class(weight, bias, kernels.dtype)
        expected = torch.nn.functional.linear(x, weight, bias).to(kernels.dtype)
        torch.testing.assert_close(layer(x), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("head_size", "window"), [(64, NO_WINDOW), (128, 70), (48, 21)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_prefill_attention_matches_reference(dtype, head_size, window):
    kernels = NumbaKernels(CPU, dtype)
    rng = np.random.default_rng(head_size)
    sequences = [np.append(first_token, rng.integers(9, size=length)) for first_token, length in enumerate([201, 75])]
    trie = PrefixTrie(sequences, 202)
    kv_cache = torch.full((2, 400, 2, head_size), torch.nan, dtype=dtype)
    kv_cache[:, 0] = 0
    reference_cache = kv_cache.float().clone()
    for batch in (trie[:97], trie[97:]):
        qkv = torch.from_numpy(rng.normal(size=(len(batch), 10, head_size))).to(dtype)
        metadata = build_metadata(kernels, batch)
        assert metadata.segments
        actual = kernels.compute_attention(*qkv.split([6, 2, 2], dim=1), kv_cache, metadata, 0.2, window)
        expected = REFERENCE_KERNELS.compute_attention(
            *qkv.float().split([6, 2, 2], dim=1), reference_cache, build_metadata(REFERENCE_KERNELS, batch), 0.2, window
        )
        torch.testing.assert_close(actual, expected.to(dtype))
    torch.testing.assert_close(kv_cache.float(), reference_cache, equal_nan=True)


def test_token_logits_do_not_read_past_weight_for_padding_token(kernels):
    weight = torch.full((3, 16), torch.nan)
    padding_token = torch.tensor([[10**9]])
    assert kernels.compute_token_logits(torch.ones(1, 16), padding_token, weight, weight.mean(dim=0)).isnan().all()


@requires_onednn
def test_onednn_linear_receives_only_multiples_of_16_rows(tiny_model_directories, monkeypatch):
    model_directory = tiny_model_directories["gpt2"]
    prefixes = oracles.make_random_prefixes()
    expected = oracles.collect_candidates(Engine(model_directory, "cpu", "float32"), prefixes, Contrastive(5), 8)
    onednn_linear = torch.ops.mkldnn._linear_pointwise
    row_counts = set()

    def record_row_count(x, *args):
        row_counts.add(x.shape[-2])
        return onednn_linear(x, *args)

    monkeypatch.setattr(cpu, "should_use_onednn", lambda dtype: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", record_row_count)
    actual = oracles.collect_candidates(Engine(model_directory, "cpu", "float32"), prefixes, Contrastive(5), 8)
    assert actual.tokens.tolist() == expected.tokens.tolist()
    assert {row_count % 16 for row_count in row_counts} == {0}


@requires_onednn
@pytest.mark.parametrize("prefix_lengths", [[3, 9], [70]], ids=["decode kernel", "prefill kernel"])
def test_onednn_forward_pass_is_padded_once(tiny_model_directory, engine, monkeypatch, prefix_lengths):
    prefixes = oracles.make_random_prefixes(prefix_lengths)
    expected = oracles.collect_candidates(engine, prefixes, Contrastive(2), 3)
    pad = torch.nn.functional.pad
    padded_tensors = []

    def record_padding(x, padding):
        padded_tensors.append(x)
        return pad(x, padding)

    monkeypatch.setattr(cpu, "should_use_onednn", lambda dtype: True)
    monkeypatch.setattr(torch.nn.functional, "pad", record_padding)
    actual = oracles.collect_candidates(Engine(tiny_model_directory, "cpu", "float32"), prefixes, Contrastive(2), 3)
    np.testing.assert_allclose(actual.token_logprobs, expected.token_logprobs, atol=1e-4)
    assert sum(x.is_floating_point() for x in padded_tensors) == 3  # Only the LM head's input, once per step.
