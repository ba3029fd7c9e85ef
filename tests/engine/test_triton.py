"""The Triton kernels and the CUDA path: on a GPU if there is one, and otherwise in Triton's interpreter."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import oracles
from lmextract.engine import Beam, Checkpoint, Contrastive, Engine, Greedy, Sample, Search
from lmextract.engine.constants import ATTENTION_TILE_SIZE
from lmextract.engine.executor import model, model_runner
from lmextract.engine.kernels import validation
from lmextract.engine.kernels.validation import TOLERANCES, build_metadata, generate_random_batches
from lmextract.engine.planning import memory

pytest.importorskip("triton", reason="Triton has builds for Linux only")
from lmextract.engine.kernels.cuda import ATTENTION_KERNEL_NAMES, SM_86_SHARED_MEMORY_BYTES, TritonKernels

pytestmark = pytest.mark.integration

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter has no bfloat16 arithmetic, so without a GPU that dtype is only compiled.
DTYPES = list(TOLERANCES) if DEVICE.type == "cuda" else [torch.float32, torch.float16]
KERNEL_NAMES = ATTENTION_KERNEL_NAMES | {
    "norm_kernel",
    "silu_and_mul_kernel",
    "rotary_embedding_kernel",
    "summarize_logits_kernel",
    "token_logits_kernel",
}
requires_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="requires a CUDA device")


@pytest.fixture(params=DTYPES, ids=str)
def kernels(request):
    return TritonKernels(DEVICE, request.param)


def select_triton_kernels(monkeypatch):
    """Make the engines that load from now on use the Triton kernels in float32, even without a GPU."""
    monkeypatch.setattr(
        model, model.create_fastest_kernels.__name__, lambda device: TritonKernels(DEVICE, torch.float32)
    )


@pytest.mark.parametrize("seed", range(3))
def test_tile_lists_contain_each_slot_once(seed):
    for batch in generate_random_batches(seed):
        metadata = build_metadata(TritonKernels(DEVICE, torch.float32), batch)
        slots_by_row = [{} for _ in range(len(batch))]
        for tile, entry_count in enumerate(metadata.entry_counts.tolist()):
            entries = metadata.entries[tile, :, :entry_count].T.tolist()
            assert len({slot for slot, *_ in entries}) == entry_count
            for slot, position, first_row, end_row in entries:
                for row in range(first_row, end_row):
                    slots_by_row[tile * ATTENTION_TILE_SIZE + row][position] = slot
        for actual, slots, position in zip(slots_by_row, batch.slot_table, batch.position, strict=True):
            assert actual == dict(enumerate(slots[: position + 1]))


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_size", "window"),
    [(2, 2, 64, 999), (4, 2, 80, 20), (1, 1, 128, 1), (14, 2, 16, 33)],
)
def test_attention_matches_reference(kernels, num_heads, num_kv_heads, head_size, window):
    error = validation.measure_attention_error(kernels, num_heads, num_kv_heads, head_size, window)
    assert error < TOLERANCES[kernels.dtype]


@pytest.mark.parametrize("shared_memory_bytes", [SM_86_SHARED_MEMORY_BYTES, 40 * 1024])
def test_attention_matches_reference_with_reduced_block_sizes(shared_memory_bytes):
    kernels = TritonKernels(DEVICE, torch.float16)
    kernels.shared_memory_bytes = shared_memory_bytes
    assert validation.measure_attention_error(kernels, 4, 1, 256, window=40) < TOLERANCES[torch.float16]


def test_attention_scores_do_not_overflow_float16():
    kernels = TritonKernels(DEVICE, torch.float16)
    batch = next(generate_random_batches())
    x = torch.full((len(batch), 1, 64), 100.0, dtype=torch.float16, device=DEVICE)  # Each score is 640,000.
    kv_cache = torch.zeros((2, validation.SLOT_COUNT, 1, 64), dtype=torch.float16, device=DEVICE)
    output = kernels.compute_attention(x, x, x, kv_cache, build_metadata(kernels, batch), 1.0, 999)
    torch.testing.assert_close(output, x)


@pytest.mark.parametrize("hidden_size", [64, 150])
def test_similarity_matches_reference(hidden_size):
    assert validation.measure_similarity_error(TritonKernels(DEVICE, torch.float32), hidden_size) < 1e-5


@pytest.mark.parametrize(("vocab_size", "k"), [(64, 2), (4160, 10), (50304, 7), (2048, 64), (128, 65)])
def test_summarize_logits_matches_reference(kernels, vocab_size, k):
    assert validation.measure_summary_error(kernels, vocab_size, k) < 1e-5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("columns", [slice(70, 71), slice(None)])
def test_summarize_logits_propagates_overflow(kernels, value, columns):
    logits = torch.randn(1, 128, device=DEVICE).to(kernels.dtype)
    logits[0, columns] = value
    summary = kernels.summarize_logits(logits, 3)
    assert summary.sums[:, 0].isnan().all()
    assert ((summary.tokens >= 0) & (summary.tokens < 128)).all()


@pytest.mark.parametrize("hidden_size", [64, 100])
def test_norm_matches_reference(kernels, hidden_size):
    assert validation.measure_norm_error(kernels, hidden_size) < TOLERANCES[kernels.dtype]


def test_silu_and_mul_matches_reference(kernels):
    assert validation.measure_silu_and_mul_error(kernels, 1100) < TOLERANCES[kernels.dtype]


@pytest.mark.parametrize("rotary_size", [20, 80])
def test_rotary_embedding_matches_reference(kernels, rotary_size):
    assert validation.measure_rotary_error(kernels, 80, rotary_size) < TOLERANCES[kernels.dtype]


@pytest.mark.parametrize("hidden_size", [64, 100])
def test_token_logits_match_reference(hidden_size):
    assert validation.measure_token_logits_error(TritonKernels(DEVICE, torch.float16), hidden_size) < 1e-5


def test_gelu_linear_uses_tanh_approximation(kernels):
    assert validation.measure_gelu_linear_error(kernels) < max(TOLERANCES[kernels.dtype] / 2, 1e-5)


def test_padding_rows_do_not_change_logprobs(tiny_model_directories, monkeypatch):
    def wrap_with_padding(self, forward, max_rows, max_columns):
        def forward_padded(packed_batch, kv_only):
            outputs = forward(torch.nn.functional.pad(packed_batch, (0, 0, 0, 19)), kv_only)
            return tuple(output[: len(packed_batch)] for output in outputs)

        return forward_padded

    prefixes = oracles.make_random_prefixes([2, 9])
    expected = oracles.collect_candidates(
        Engine(tiny_model_directories["odd"], "cpu", "float32"), prefixes, Contrastive(2), 3
    )
    select_triton_kernels(monkeypatch)
    monkeypatch.setattr(TritonKernels, TritonKernels.wrap_forward.__name__, wrap_with_padding)
    actual = oracles.collect_candidates(
        Engine(tiny_model_directories["odd"], dtype="float32"), prefixes, Contrastive(2), 3
    )
    np.testing.assert_allclose(actual.token_logprobs, expected.token_logprobs, atol=1e-3)


@requires_gpu
@pytest.mark.parametrize("name", ["odd", "gpt2", "neox", "qwen3"])
@pytest.mark.parametrize("strategy", [Greedy(), Sample(60), Contrastive(40), Search(30, floor=-14)], ids=repr)
def test_cuda_graphs_of_many_sizes_match_transformers(tiny_model_directories, monkeypatch, name, strategy):
    """The row count grows and shrinks from step to step, over several chunks and batches."""
    monkeypatch.setattr(memory, "GPU_LIMITS", replace(memory.GPU_LIMITS, max_requests=12, chunk_size=300))
    engine = Engine(tiny_model_directories[name], dtype="float32")
    prefixes = oracles.make_random_prefixes(range(1, 60, 2))
    candidates = oracles.collect_candidates(engine, prefixes, strategy, 9)
    hf_model = engine.checkpoint.load_model()
    assert isinstance(engine.load_model().kernels, TritonKernels)
    assert len(set(candidates.example_id)) > 20
    for example_id in set(candidates.example_id):
        actual = oracles.select_example(candidates, example_id)
        expected = oracles.compute_token_logprobs(hf_model, prefixes[example_id], actual.tokens.tolist())
        np.testing.assert_allclose(actual.token_logprobs, expected, atol=1e-3)


@requires_gpu
def test_large_job_releases_gpu_memory(tiny_model_directory, monkeypatch):
    monkeypatch.setattr(model_runner, "MAX_CACHED_MEMORY_FRACTION", 0)
    engine = Engine(tiny_model_directory)
    prefixes = oracles.make_random_prefixes([200] * 500)
    oracles.collect_candidates(engine, prefixes[:1], Greedy(), 2)
    reserved_before = torch.cuda.memory_reserved()
    oracles.collect_candidates(engine, prefixes, Beam(8), 50)
    assert torch.cuda.memory_reserved() <= reserved_before


@pytest.mark.parametrize("name", ["odd", "gpt2", "qwen3"])
@pytest.mark.parametrize("strategy", [Contrastive(3), Sample(3), Beam(2)], ids=repr)
def test_decode_loop_matches_cpu_kernels(tiny_model_directories, monkeypatch, name, strategy):
    prefixes = oracles.make_random_prefixes([2, 9])
    expected = oracles.collect_candidates(Engine(tiny_model_directories[name], "cpu", "float32"), prefixes, strategy, 4)
    select_triton_kernels(monkeypatch)
    actual = oracles.collect_candidates(Engine(tiny_model_directories[name], dtype="float32"), prefixes, strategy, 4)
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    np.testing.assert_allclose(actual.token_logprobs, expected.token_logprobs, atol=1e-3)


@pytest.mark.parametrize(("capability", "shared_memory_bytes"), [(86, SM_86_SHARED_MEMORY_BYTES), (90, 227 * 1024)])
def test_kernels_compile_within_shared_memory(capability, shared_memory_bytes):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, str(capability), str(shared_memory_bytes)]
    reports = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert {report["name"] for report in reports} == KERNEL_NAMES
    assert max(report["shared_memory_bytes"] for report in reports) <= shared_memory_bytes
    attention_reports = [report for report in reports if report["name"] == "tree_attention_kernel"]
    assert all(report["uses_tensor_cores"] for report in attention_reports if report["is_half_precision"])


@pytest.mark.parametrize("name", ["odd", "mistral"])
def test_validation_at_load_keeps_correct_kernels(tiny_model_directories, name):
    kernels = TritonKernels(DEVICE, torch.float16)
    assert model.validate_or_fall_back(kernels, Checkpoint(tiny_model_directories[name]).dimensions) is kernels
