import mmap
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from lmextract.base import resources
from lmextract.engine import Device, ModelDimensions
from lmextract.engine.executor.model import validate_or_fall_back
from lmextract.engine.kernels.reference import TorchKernels

CGROUP_V1_FILES = {
    "memory.limit_in_bytes": "3000",
    "memory.usage_in_bytes": "2500",
    "memory.stat": "total_inactive_file 1000",
}
CGROUP_V2_FILES = {
    "memory.max": "3000",
    "memory.current": "2500",
    "memory.stat": "anon 1500\nactive_file 400\ninactive_file 600",
}


@pytest.mark.parametrize(
    ("cgroup_line", "limit_directory", "files"),
    [
        ("0::/", ".", CGROUP_V2_FILES),
        ("0::/slurm/job/step", "slurm/job", CGROUP_V2_FILES),
        ("4:memory:/docker/abc", "memory", CGROUP_V1_FILES),
    ],
)
def test_free_memory_respects_lowest_cgroup_limit(tmp_path, monkeypatch, cgroup_line, limit_directory, files):
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "PROCESS_CGROUPS", tmp_path / "cgroup")
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{cgroup_line}\n")
    (tmp_path / "memory").mkdir()
    (tmp_path / "slurm/job/step").mkdir(parents=True)
    (tmp_path / "slurm/job/step/memory.max").write_text("max")
    assert resources.get_available_memory() > 10**8

    for name, content in files.items():
        (tmp_path / limit_directory / name).write_text(content)
    assert resources.get_available_memory() == 1500
    device = Device.resolve("cpu")
    assert device.memory < device.reserved_bytes


def test_thread_count_respects_cpu_quota(monkeypatch, request):
    original_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(original_count))
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(2)
    assert Device.resolve("cpu").thread_count == 1
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize("fault", [None, "exception", "wrong_result"])
def test_faulty_kernels_fall_back_to_torch(monkeypatch, fault):
    class OptimizedKernels(TorchKernels):
        def compute_attention(self, query, *arguments):
            if fault == "exception" and query.shape[2] == 256:
                raise RuntimeError("out of resource: shared memory")
            output = super().compute_attention(query, *arguments)
            return 2 * output if fault == "wrong_result" else output

    log_warning = Mock()
    monkeypatch.setattr("lmextract.engine.executor.model.log.warning", log_warning)
    dimensions = ModelDimensions(1, 512, 64, 2, 1, 256, 3, 100, 0, True)
    kernels = validate_or_fall_back(OptimizedKernels(torch.device("cpu"), torch.float32), dimensions)
    assert type(kernels) is (TorchKernels if fault else OptimizedKernels)
    assert log_warning.call_count == (1 if fault else 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux releases the pages")
def test_release_pages_zeroes_only_whole_pages_in_range():
    array = np.ones(10 * mmap.PAGESIZE, np.uint8)
    page_start = 2 * mmap.PAGESIZE - array.ctypes.data % mmap.PAGESIZE
    resources.release_pages(array.ctypes.data + page_start - 1, 3 * mmap.PAGESIZE)
    assert np.flatnonzero(array == 0).tolist() == list(range(page_start, page_start + 2 * mmap.PAGESIZE))
