"""The conditions that are equal for all engines: weights, prefixes, dtype, device, memory limit and thread count."""

import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from lmextract.base import InputError, require
from lmextract.engine import (
    CUDA_CONTEXT_BYTES,
    DEFAULT_SUFFIX_LENGTH,
    Engine,
    check_export,
    export_model,
    get_vllm_options,
)

from ..results import get_model_settings
from .engines import BenchmarkEngine
from .process import EngineProcess, EngineUnavailableError
from .reports import SharedSettings

NO_TELEMETRY_VARIABLES = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


class BenchmarkSetup:
    """Starts each engine in a subprocess under the same conditions."""

    def __init__(
        self,
        engine: Engine,
        prefixes: Sequence[np.ndarray],
        seed: int = 0,
        interpreters: Mapping[str, Path] | None = None,
    ) -> None:
        """Take the model and device settings from `engine`, whose weights are never loaded in this process.

        `interpreters` maps the name of a baseline engine to the Python of an environment that the user installed.
        """
        import torch

        require(sys.platform == "linux", "this benchmark requires Linux, since it reads memory usage from /proc")
        require(len(set(map(len, prefixes))) == 1, "a benchmark needs prefixes of equal length, to avoid padding")
        prefix_array = np.array(prefixes)
        # lmextract computes duplicate prefixes once, which would inflate its throughput.
        _, first_indices = np.unique(prefix_array, axis=0, return_index=True)
        self.prefixes = prefix_array[np.sort(first_indices)]
        self.engine = engine
        self.settings: SharedSettings = {
            **get_model_settings(engine),
            "memory": engine.device.memory,
            "threads": torch.get_num_threads(),
            "seed": seed,
        }
        self._interpreters = interpreters or {}
        self._sequence_length = prefix_array.shape[1] + DEFAULT_SUFFIX_LENGTH

    @contextmanager
    def start_engine(self, benchmark_engine: BenchmarkEngine) -> Iterator[EngineProcess]:
        """Yield a new subprocess for `benchmark_engine`, or raise `EngineUnavailableError` if it cannot run here."""
        device = self.engine.device
        interpreter = self._prepare_interpreter(benchmark_engine)
        driver_config = {
            **self.settings,
            "max_tensor_bytes": device.memory - CUDA_CONTEXT_BYTES,
            "vllm_options": get_vllm_options(device, self._sequence_length),
            "shared_site_packages": site.getsitepackages() if benchmark_engine.shared_packages else [],
            "shared_abi": sysconfig.get_config_var("SOABI"),
            "export_directory": self._export_directory.name if benchmark_engine.needs_export else None,
        }
        variables = NO_TELEMETRY_VARIABLES | benchmark_engine.environment_variables
        with closing(EngineProcess(interpreter, benchmark_engine.driver, driver_config, variables, device)) as process:
            yield process

    def _prepare_interpreter(self, benchmark_engine: BenchmarkEngine) -> Path:
        """Check that `benchmark_engine` supports the model and device, install it if needed, and return its Python."""
        if benchmark_engine.needs_export:
            try:
                check_export(self.engine.checkpoint, self._sequence_length)
            except InputError as error:
                raise EngineUnavailableError(str(error)) from error
        if benchmark_engine.name in self._interpreters:
            return self._interpreters[benchmark_engine.name]
        if not benchmark_engine.packages:
            return Path(sys.executable)
        if self.engine.device.device_type in benchmark_engine.unsupported_devices:
            raise EngineUnavailableError(benchmark_engine.unsupported_devices[self.engine.device.device_type])
        try:
            return benchmark_engine.install_environment()
        except (OSError, ImportError) as error:
            raise EngineUnavailableError(f"installation failed: {error}") from error

    @cached_property
    def _export_directory(self) -> tempfile.TemporaryDirectory[str]:
        """The exported model, beside which the drivers store their conversions. It is deleted with this object."""
        directory = tempfile.TemporaryDirectory()
        export_model(self.engine.checkpoint, Path(directory.name))
        return directory
