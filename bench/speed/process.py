"""The subprocess that runs one engine, and the monitoring of its memory."""

import json
import os
import re
import select
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np

from lmextract.engine import DEFAULT_SUFFIX_LENGTH, Device

from .reports import OUT_OF_MEMORY
from .workloads import Workload, serialize_workload

SERVER_SCRIPT = Path(__file__).with_name("drivers") / "serve.py"
EXIT_TIMEOUT_SECONDS = 20


class EngineUnavailableError(Exception):
    """An engine cannot be installed, or cannot run a workload on this machine."""


class EngineOutOfMemoryError(EngineUnavailableError):
    def __init__(self) -> None:
        super().__init__(OUT_OF_MEMORY)


class GenerationResponse(TypedDict, total=False):
    """The result of a driver's `generate`. Only `seconds` and `version` are always present."""

    seconds: float
    version: str
    suffixes: list[list[int]]  # Ordered by prefix.
    logprobs: list[float]  # Of each sampled suffix.
    kv_bytes: int
    # Only from lmextract:
    stats: dict[str, int]
    batch_size: int
    planned_bytes: int


class EngineProcess:
    """A client of `drivers/serve.py`. The subprocess starts with the first request, and restarts after a crash."""

    poll_interval_seconds = 0.25  # Between measurements of its memory.

    def __init__(
        self,
        interpreter: Path,
        driver: str,
        driver_config: Mapping[str, object],
        environment_variables: dict[str, str],
        device: Device,
    ) -> None:
        self._command: list[str | Path] = [interpreter, "-P", SERVER_SCRIPT, driver]
        self._driver_config = driver_config
        self._environment_variables = environment_variables
        self._device = device
        self._child: subprocess.Popen[str] | None = None
        self.peak_bytes = 0  # On the device, including while the model loads.

    def generate(
        self, prefixes: np.ndarray, workload: Workload, length: int = DEFAULT_SUFFIX_LENGTH
    ) -> GenerationResponse:
        """Run `workload` on `prefixes` as one request, with `length` new tokens per sequence."""
        response = self.call_driver(
            "generate", prefixes=prefixes.tolist(), workload=serialize_workload(workload), length=length
        )
        return cast(GenerationResponse, response)

    def call_driver(self, method: str, **arguments: object) -> dict[str, Any]:
        """Call the driver's `method` with `arguments`, and return its response.

        Raises:
            EngineUnavailableError: The driver raised an exception, exceeded the memory limit or crashed.
        """
        try:
            child = self._child or self._start_child()
            with suppress(BrokenPipeError):  # It has exited, which `_read_response` reports.
                print(json.dumps({"method": method} | arguments), file=child.stdin, flush=True)
            return self._read_response(child)
        except KeyboardInterrupt:  # The child is in its own session, so it does not receive the signal.
            self.close(timeout=0)
            raise

    def close(self, timeout: float = EXIT_TIMEOUT_SECONDS) -> None:
        """Wait up to `timeout` seconds for the subprocess to exit, and then kill it and its workers."""
        if self._child is None:
            return
        with suppress(subprocess.TimeoutExpired):
            self._child.communicate(timeout=timeout)
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.communicate()
        self._stderr_file.close()
        self._child = None

    def _start_child(self) -> subprocess.Popen[str]:
        """Start the subprocess, and send it the driver's configuration."""
        self._stderr_file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._initial_gpu_bytes = self._get_used_gpu_bytes()
        try:
            self._child = subprocess.Popen(
                self._command,
                env=self._environment_variables | os.environ,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr_file,
                text=True,
                start_new_session=True,
            )
        except OSError as error:
            raise EngineUnavailableError(f"cannot start {self._command[0]}: {error.strerror}") from error
        print(json.dumps(self._driver_config), file=self._child.stdin)
        return self._child

    def _read_response(self, child: subprocess.Popen[str]) -> dict[str, Any]:
        """Wait for the next response of `child`, while updating `peak_bytes` and enforcing the memory limit."""
        assert child.stdout
        while True:
            readable, _, _ = select.select([child.stdout], [], [], self.poll_interval_seconds)
            used_bytes = self._measure_memory(child)
            self.peak_bytes = max(self.peak_bytes, used_bytes)
            # On a GPU, the engine's allocator enforces the limit.
            if self._device.device_type == "cpu" and used_bytes > self._device.memory:
                self.close(timeout=0)
                raise EngineOutOfMemoryError
            if readable or child.poll() is not None:
                break

        line = child.stdout.readline() if child.poll() is None else ""
        if not line:
            raise self._handle_exit(child)
        response: dict[str, Any] = json.loads(line)
        if "error" in response:
            raise EngineOutOfMemoryError() if response["out_of_memory"] else EngineUnavailableError(response["error"])
        return response

    def _handle_exit(self, child: subprocess.Popen[str]) -> EngineUnavailableError:
        """Clean up after `child` exited unexpectedly, and return an error with the last line of its stderr."""
        status = child.wait()
        self._stderr_file.seek(0)
        last_line = self._stderr_file.read().strip().rpartition("\n")[2]
        self.close(timeout=0)
        if status == -signal.SIGKILL:  # Sent by the kernel's OOM killer.
            return EngineOutOfMemoryError()
        return EngineUnavailableError(f"it exited with status {status}: {last_line}")

    def _measure_memory(self, child: subprocess.Popen[str]) -> int:
        """Return the peak resident bytes of `child`, or on a GPU the bytes allocated since it started."""
        if self._device.device_type == "cuda":
            return self._get_used_gpu_bytes() - self._initial_gpu_bytes
        match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{child.pid}/status").read_text())
        return 1024 * int(match[1]) if match else 0  # The entry is missing once the process has exited.

    def _get_used_gpu_bytes(self) -> int:
        """Return the GPU memory that all processes use, or 0 if the device is not a GPU."""
        import torch

        if self._device.device_type != "cuda":
            return 0
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device.name)
        return total_bytes - free_bytes
