"""Measures the peak throughput of a device."""

import time
from collections.abc import Callable
from typing import Any

from ..device import Device
from ..planning.roofline import PeakThroughput

CALLS_PER_TRIAL = 4


def measure_peak_throughput(device: Device) -> PeakThroughput:
    """Measure the peak FLOP/s of `device` with the engine's own matmul, and its bandwidth with a copy."""
    import torch

    from .model import create_fastest_kernels

    kernels = create_fastest_kernels(device)
    size = 1024 if device.device_type == "cpu" else 4096
    weight = torch.randn(size, size) / size
    linear = kernels.create_linear(weight, None)
    inputs = weight.to(kernels.device, kernels.dtype)
    source = kernels.allocate_tensor((2**25,), torch.float32).fill_(1)
    target = kernels.allocate_tensor((2**25,), torch.float32).fill_(1)
    matmul_seconds = _measure_best_seconds(lambda: linear(inputs))
    copy_seconds = _measure_best_seconds(lambda: target.copy_(source))
    return PeakThroughput(2 * size**3 / matmul_seconds, 2 * source.nbytes / copy_seconds)


def _measure_best_seconds(operation: Callable[[], Any]) -> float:
    """Return the shortest time per call of `operation`, which returns a tensor, over about a second of trials.

    The first trials are slow, since their threads are cold and their pages are not mapped yet.
    """
    trial_seconds: list[float] = []
    while len(trial_seconds) < 3 or sum(trial_seconds[1:]) < 1:
        start_time = time.perf_counter()
        for _ in range(CALLS_PER_TRIAL):
            result = operation()
        result.view(-1)[0].item()  # Synchronizes with the device.
        trial_seconds.append(time.perf_counter() - start_time)
    return min(trial_seconds) / CALLS_PER_TRIAL
