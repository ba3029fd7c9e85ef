"""The device that a model runs on, with its dtype and its memory limit."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Self

from lmextract.base import InputError, require, resources, wrap_errors

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# How far, in nats, rounding can put a token behind another. `docs/benchmarks.md` has the measured errors.
ROUNDING_MARGIN = {"float32": 0.0, "bfloat16": 1.0, "float16": 0.2}
UNIT_BYTES = {"MB": 10**6, "GB": 10**9, "TB": 10**12, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}

BATCH_SECONDS = 20  # The target duration of a batch, which is the work that is lost if the process is killed.
# The throughput that is assumed before anything is measured, in FLOP/s.
CPU_THREAD_FLOPS = 80e9
GPU_FLOPS = 20e12

# The bytes that the process holds on a device beside its tensors.
CPU_LIBRARY_BYTES = 450 * 10**6  # Loaded after planning: the model's code, Numba's compiler and Arrow.
CPU_COMPILER_BYTES = 100 * 10**6  # The part of that which is allocated only after the weights are loaded.
CUDA_CONTEXT_BYTES = 900 * 10**6  # The context, its loaded kernels and its graphs. They took 800 MB on an H100.
CUDA_OVERHEAD_BYTES = 250 * 10**6  # The cuBLAS workspace, and fragmentation in torch's allocator.


def parse_size(size: str | int) -> int:
    """Return `size` in bytes. It is either a byte count or a string such as "10GB"."""
    if isinstance(size, int):
        return size
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([A-Z]+)\s*", size.upper())
    if not match or match[2] not in UNIT_BYTES:
        raise InputError(f"`memory` must be a size such as 10GB or 500MB, not {size!r}")
    return int(float(match[1]) * UNIT_BYTES[match[2]])


@dataclass(frozen=True)
class Device:
    """A torch device, the dtype to compute in, and the memory that may be used."""

    name: str  # As torch spells it, such as "cuda:1".
    dtype: str
    memory: int  # The most bytes that the process may hold on the device.
    reserved_bytes: int  # The part of `memory` that the runtime and the libraries take.
    thread_count: int = 1  # On the host.

    def __post_init__(self) -> None:
        require(self.dtype in DTYPE_BYTES, f"`dtype` must be one of {', '.join(DTYPE_BYTES)}, not {self.dtype!r}")

    @property
    def device_type(self) -> str:
        """The device type: "cpu", "cuda" or "mps"."""
        return self.name.partition(":")[0]

    @property
    def dtype_bytes(self) -> int:
        """The size of one element of `dtype`."""
        return DTYPE_BYTES[self.dtype]

    @property
    def batch_flops(self) -> float:
        """The floating-point operations that the device is assumed to complete in `BATCH_SECONDS`."""
        return BATCH_SECONDS * (
            min(self.thread_count, 16) * CPU_THREAD_FLOPS if self.device_type == "cpu" else GPU_FLOPS
        )

    def with_half_dtype(self, dtype: str) -> Self:
        """Return a copy with the half-precision `dtype`, or with float32 if that is bfloat16 on a GPU before sm_80."""
        import torch

        if dtype == "bfloat16" and self.device_type == "cuda" and torch.cuda.get_device_capability(self.name) < (8, 0):
            return replace(self, dtype="float32")
        return replace(self, dtype=dtype)

    def limit_memory(self) -> AbstractContextManager[None]:
        """Return a context that selects this device and enforces its memory limit."""
        return limit_device_memory(self.name, self.memory)

    @classmethod
    def resolve(
        cls,
        name: str | None = None,
        dtype: str | None = None,
        memory: str | int | None = None,
        get_half_dtype: Callable[[], str] = lambda: "float16",
    ) -> Self:
        """Validate the requested device, and fill in the settings that are None.

        `name` defaults to CUDA if it is available, `memory` to the free memory, and `dtype` to the fastest one. On a
        GPU, that is the result of `get_half_dtype`.
        """
        memory_limit = None if memory is None else parse_size(memory)

        import psutil
        import torch

        name = name or ("cuda" if torch.cuda.is_available() else "cpu")
        with wrap_errors(f"cannot use `device={name}`", RuntimeError):
            torch_device = torch.device(name)
        counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
        is_present = (torch_device.index or 0) < counts.get(torch_device.type, 0)
        require(is_present, f"torch finds no {name} device on this machine")

        if torch_device.type == "cuda":
            default_dtype = "float16"
            with torch.cuda.device(torch_device):
                available_bytes = torch.cuda.memory_reserved() + torch.cuda.mem_get_info()[0]
            reserved_bytes = torch.cuda.memory_allocated(torch_device) + CUDA_CONTEXT_BYTES + CUDA_OVERHEAD_BYTES
        else:
            default_dtype = "bfloat16" if torch_device.type == "cpu" and has_native_bfloat16() else "float32"
            resident_bytes = psutil.Process().memory_info().rss
            available_bytes = resident_bytes + int(0.9 * resources.get_available_memory())
            reserved_bytes = resident_bytes + CPU_LIBRARY_BYTES
        if memory_limit is not None:
            available_bytes = min(memory_limit, available_bytes)
        device = cls(name, dtype or default_dtype, available_bytes, reserved_bytes, resources.limit_torch_threads())
        return device.with_half_dtype(get_half_dtype()) if device.device_type == "cuda" and not dtype else device


@contextmanager
def limit_device_memory(device_name: str, memory: int) -> Iterator[None]:
    """Select the device `device_name`, and report running out of its memory as `MemoryError`.

    On CUDA, also stop torch's caching allocator from holding more than `memory` bytes.
    """
    import torch

    with ExitStack() as stack:
        if torch.device(device_name).type == "cuda":
            stack.enter_context(torch.cuda.device(device_name))
            stack.callback(torch.cuda.set_per_process_memory_fraction, torch.cuda.get_per_process_memory_fraction())
            limit_cuda_memory(memory)
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"{device_name} ran out of memory; if other programs use it, lower `memory`") from error


def limit_cuda_memory(memory: int) -> None:
    """Limit the process, with its CUDA context, to `memory` bytes on the current CUDA device."""
    import torch

    torch.cuda.set_per_process_memory_fraction(min(1.0, (memory - CUDA_CONTEXT_BYTES) / torch.cuda.mem_get_info()[1]))


def has_native_bfloat16() -> bool:
    """Return whether the CPU has AVX-512 bfloat16 instructions that oneDNN can use."""
    import torch

    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
