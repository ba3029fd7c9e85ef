"""Checks without a GPU for what would be slow or fail on one: tensors on the wrong device, and synchronization."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import oracles
import synthetic
from lmextract.engine import (
    Beam,
    Contrastive,
    DecodingConstraint,
    Engine,
    GenerationJob,
    Greedy,
    Sample,
    SamplingParams,
    Search,
    SequenceStatus,
)
from lmextract.engine.backend import ignore_progress
from lmextract.engine.executor import model, model_runner
from lmextract.engine.kernels.reference import TorchKernels
from lmextract.engine.planning import memory

pytest.importorskip("triton", reason="Triton has builds for Linux only")
from lmextract.engine.kernels.cuda import TritonKernels

SYNCHRONIZING_FUNCTIONS = {
    *("cpu", "item", "tolist", "nonzero", "unique", "masked_select"),
    *("__bool__", "__int__", "__float__", "__index__"),
}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class DeviceMonitor(TorchFunctionMode):
    """Fails on a tensor or an array that was never copied to the device, and counts the calls that synchronize.

    Under `torch.device("meta")`, a tensor that is created without a device shows as a meta tensor.
    """

    def __init__(self):
        super().__init__()
        self.sync_count = 0
        self.host_tensors = []
        self.is_in_kernel = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if self.is_in_kernel:
            return result
        name = function.__name__
        inputs = tree_leaves((args, kwargs))
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        if any(map(self.is_host_tensor, tensors)):
            assert name in ("to", "pin_memory"), f"{name} got a host tensor"
            return result.clone() if name == "to" else result
        assert not any(isinstance(value, np.ndarray) for value in inputs), f"{name} got a NumPy array"
        outputs = [value for value in tree_leaves(result) if isinstance(value, torch.Tensor)]
        assert not any(output.is_meta for output in outputs), f"{name} named no device"
        has_mask = name in ("__getitem__", "__setitem__") and any(index.dtype == torch.bool for index in tensors[1:])
        if name in SYNCHRONIZING_FUNCTIONS or has_mask:
            self.sync_count += 1
        return result

    def is_host_tensor(self, value):
        return any(value is tensor for tensor in self.host_tensors)


@pytest.fixture
def monitor(monkeypatch):
    """Return a `DeviceMonitor` that knows the tensors made from NumPy arrays, and ignores Triton's interpreter."""
    monitor = DeviceMonitor()
    from_numpy = torch.from_numpy
    launch_kernel = TritonKernels.launch_kernel

    def record_host_tensor(array):
        tensor = from_numpy(array)
        if not monitor.is_in_kernel:
            monitor.host_tensors.append(tensor)
        return tensor

    def launch_unmonitored(*args, **constants):  # The interpreter copies its arguments to the host.
        assert not any(map(monitor.is_host_tensor, args))
        monitor.is_in_kernel = True
        with torch.device("cpu"):
            launch_kernel(*args, **constants)
        monitor.is_in_kernel = False

    monkeypatch.setattr(torch, "from_numpy", record_host_tensor)
    monkeypatch.setattr(TritonKernels, "launch_kernel", launch_unmonitored)
    return monitor


@pytest.fixture(params=[TorchKernels, pytest.param(TritonKernels, marks=pytest.mark.integration)])
def load_float16_engine(request, tiny_model_directories, monkeypatch):
    """Return a function that loads a tiny model in float16, on the torch kernels or on the Triton kernels."""
    monkeypatch.setattr(model, "create_fastest_kernels", lambda device: request.param(DEVICE, torch.float16))

    def load_engine(name="neo"):
        engine = Engine(tiny_model_directories[name], dtype="float16")
        engine.load_model()
        return engine

    return load_engine


@pytest.mark.parametrize(
    ("name", "strategy", "syncs_per_step"),
    [
        ("neo", Greedy(), 1),
        ("gpt2", Sample(3), 1),
        ("neo", Sample(3, top_k=0), 1),
        ("neo", Sample(3, top_k=0, top_p=0.9), 1),
        ("neo", Beam(2), 1),
        ("neo", Search(2, floor=-30), 1),
        ("neo", Contrastive(2), 2),
        ("gpt2", Contrastive(2), 2),
        ("qwen3", Greedy(), 1),
    ],
    ids=repr,
)
def test_decode_step_synchronizes_once_per_phase(
    load_float16_engine, monkeypatch, monitor, name, strategy, syncs_per_step
):
    engine = load_float16_engine(name)
    # Several chunks in a step must not add synchronizations.
    monkeypatch.setattr(memory, "CPU_LIMITS", replace(memory.CPU_LIMITS, chunk_size=4))
    monkeypatch.setattr(memory, "GPU_LIMITS", replace(memory.GPU_LIMITS, chunk_size=4))
    with torch.device("meta"), monitor:
        oracles.collect_candidates(engine, oracles.make_random_prefixes([2, 5]), strategy, 3)
    # The hidden state projections are copied at the end. A look-ahead also waits for the prefix's last token.
    assert monitor.sync_count == 3 * syncs_per_step + 1 + bool(strategy.look_ahead_count)


def test_proposer_adds_no_synchronization(load_float16_engine, monitor):
    engine = load_float16_engine()
    known_text = synthetic.make_known_text(oracles.make_random_prefixes([9, 30]))
    with torch.device("meta"), monitor:
        oracles.collect_candidates(engine, oracles.make_random_prefixes([2, 5]), Beam(2), 3, proposer=known_text)
    assert monitor.sync_count == 3 + 1


class RegenerateLastToken(DecodingConstraint):
    """Forces the suffix to start with the last token of the prefix, and then decodes greedily."""

    def get_prompt_length(self, prefix):
        return len(prefix) - 1

    def get_allowed_tokens(self, prefix, suffix):
        return prefix[-1:]

    def get_statuses(self, prefixes, sequences):
        return np.full(len(sequences), SequenceStatus.FINALIZING, np.int8)


def test_constraint_masks_half_precision_logits_without_synchronizing(load_float16_engine, monitor):
    engine = load_float16_engine()
    prefixes = [[3, 9, 4], [7, 1]]
    job = GenerationJob.from_prefixes(engine.checkpoint, prefixes, Beam(3), 3, constraint=RegenerateLastToken())
    with torch.device("meta"), monitor:
        (batch,) = engine.generate_job(job, prefixes, 0, (), ignore_progress)
    assert monitor.sync_count == 3 + 1
    assert batch.candidates.logprob == pytest.approx([0, 0], abs=1e-3)
    assert batch.candidates.tokens[:, 0].tolist() == [4, 1]


def test_read_synchronizes_once_per_batch(load_float16_engine, monitor):
    engine = load_float16_engine()
    samplings = [Sample(), SamplingParams(top_k=5, top_p=0.9), SamplingParams(temperature=0.7, min_p=0.1)]
    with torch.device("meta"), monitor:
        (_,) = engine.read([[1, 2], [3]], [[4, 5], [6]], samplings)
    assert monitor.sync_count == 1


@pytest.mark.parametrize(
    "faulty_operation",
    [
        lambda tensor: torch.arange(3),
        lambda tensor: tensor + torch.from_numpy(np.ones(3)),
        lambda tensor: tensor[np.arange(2)],
    ],
)
def test_device_monitor_detects_a_host_operand(monitor, faulty_operation):
    tensor = torch.ones(3)
    with torch.device("meta"), monitor, pytest.raises(AssertionError):
        faulty_operation(tensor)


@pytest.mark.parametrize("strategy", [Greedy(), Sample(9, keep=1), Beam(3), Contrastive(4)], ids=repr)
def test_two_micro_batches_overlap_each_wait_with_queued_work(engine, monkeypatch, strategy):
    prefixes = oracles.make_random_prefixes([5] * 12)
    expected = oracles.collect_candidates(engine, prefixes, strategy, 10)
    transfers = []
    is_overlapped = []

    def start_transfer(kernels, tensor):
        transfers.append(tensor)
        transfer_count = len(transfers)

        def wait_for_result():
            if tensor.dtype == torch.float32:  # The float16 projections are awaited only when a batch is flushed.
                is_overlapped.append(len(transfers) > transfer_count)
            return kernels.copy_to_host(tensor)

        return wait_for_result

    monkeypatch.setattr(TorchKernels, "copy_to_host_async", start_transfer)
    limits = replace(memory.CPU_LIMITS, micro_batch_count=memory.GPU_LIMITS.micro_batch_count, max_requests=6)
    monkeypatch.setattr(memory, "CPU_LIMITS", limits)
    np.testing.assert_array_equal(oracles.collect_candidates(engine, prefixes, strategy, 10).tokens, expected.tokens)
    assert len(is_overlapped) >= 20
    assert all(is_overlapped[: len(is_overlapped) * 3 // 4])  # At the end, only one micro-batch is left.


@pytest.fixture
def count_captures(engine, tiny_model_directory, monkeypatch):
    """Return a function that runs a job on kernels that pretend to capture graphs, and counts all captures so far."""
    capturing_engine = Engine(tiny_model_directory, "cpu", "float32")
    kernels = capturing_engine.load_model().kernels
    captures = []

    def capture_graph(forward, row_count, column_count):
        captures.append(row_count)
        return forward

    monkeypatch.setattr(kernels, "uses_graphs", True)
    monkeypatch.setattr(kernels, "wrap_forward", capture_graph)

    def run_job(prefix_lengths, strategy):
        prefixes = oracles.make_random_prefixes(prefix_lengths)
        actual = oracles.collect_candidates(capturing_engine, prefixes, strategy, 4)
        assert actual.tokens.tolist() == oracles.collect_candidates(engine, prefixes, strategy, 4).tokens.tolist()
        return len(captures)

    return run_job


def test_model_runner_is_reused_only_for_jobs_that_it_covers(count_captures):
    assert count_captures([9, 9], Beam(3)) == 1
    assert count_captures([9, 8], Beam(3)) == 1
    assert count_captures([4], Greedy()) == 1
    assert count_captures([10], Greedy()) == 2
    assert count_captures([4], Contrastive(1)) == 3


def test_model_runner_is_not_cached_if_it_is_large(count_captures, monkeypatch):
    monkeypatch.setattr(model_runner, "MAX_CACHED_MEMORY_FRACTION", 0)
    assert count_captures([20], Greedy()) == 1
    assert count_captures([20], Greedy()) == 2
