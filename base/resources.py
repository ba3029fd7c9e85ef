"""The memory and CPU cores that this process may use. In a container or a batch job, cgroups limit them."""

import ctypes
import gc
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .arrays import ceil_div

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUPS = Path("/proc/self/cgroup")
FULL_COLLECTION_THRESHOLD = 1000


class _MemoryController(NamedTuple):
    """The file names of one version of the cgroup memory controller."""

    limit_files: tuple[str, ...]
    usage_file: str
    page_cache_keys: tuple[str, ...]  # In `memory.stat`. The usage includes this memory, but it is reclaimable.


# By the controller's name in `PROCESS_CGROUPS`, which is empty for cgroup v2.
_MEMORY_CONTROLLERS = {
    "": _MemoryController(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "memory": _MemoryController(
        ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def get_available_memory() -> int:
    """Return the bytes of host memory that this process can still allocate, within all its cgroup limits."""
    import psutil

    return max(0, min([psutil.virtual_memory().available, *_read_cgroup_headrooms()]))


def reduce_gc_frequency() -> None:
    """Make full garbage collections rare, because each traverses all of torch and slows start-up.

    This changes a global setting, so call it only in a process that lmextract owns.
    """
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_THRESHOLD)


def limit_torch_threads() -> int:
    """Limit torch's threads to the CPU quota, unless `OMP_NUM_THREADS` is set, and return their number."""
    import torch
    from joblib import cpu_count

    if "OMP_NUM_THREADS" not in os.environ and cpu_count() < torch.get_num_threads():
        torch.set_num_threads(cpu_count())
    return torch.get_num_threads()


def release_pages(address: int, size: int) -> None:
    """Return to Linux the whole pages within `size` bytes from `address`. Their content is lost."""
    start = ceil_div(address, mmap.PAGESIZE) * mmap.PAGESIZE
    end = (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _read_cgroup_headrooms() -> Iterator[int]:
    """Yield the bytes left under each memory limit of the process's cgroup (Docker) and of its ancestors (SLURM)."""
    if not PROCESS_CGROUPS.exists():
        return
    for line in PROCESS_CGROUPS.read_text().splitlines():
        _, controller_name, path = line.split(":", 2)
        if controller_name in _MEMORY_CONTROLLERS:
            cgroup = Path(path.lstrip("/"))
            for ancestor in (cgroup, *cgroup.parents):
                directory = CGROUP_ROOT / controller_name / ancestor
                yield from _read_directory_headrooms(directory, _MEMORY_CONTROLLERS[controller_name])


def _read_directory_headrooms(directory: Path, controller: _MemoryController) -> Iterator[int]:
    """Yield the bytes left under each limit of the cgroup in `directory`, counting the page cache as free."""
    for limit_file in controller.limit_files:
        with suppress(OSError, ValueError):  # The cgroup is outside the container, or its limit is "max".
            limit = int((directory / limit_file).read_text())
            usage = int((directory / controller.usage_file).read_text())
            statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
            page_cache = sum(int(statistics.get(key, 0)) for key in controller.page_cache_keys)
            yield limit - usage + page_cache
