"""The engines that are benchmarked. To add a baseline engine, add an entry here and a module in `drivers`."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from lmextract.base import ensure_virtualenv
from lmextract.engine import STRATEGIES, VLLM_ENVIRONMENT, Contrastive

from .workloads import ScoringWorkload, Workload

COMMON_STRATEGIES = ("greedy", "sample", "beam")


@dataclass(frozen=True)
class BenchmarkEngine:
    """How to install and run one inference engine."""

    name: str
    driver: str  # The name of its module in `drivers`.
    strategies: tuple[str, ...] = COMMON_STRATEGIES
    unsupported_strategy_reason: str = "it does not support this strategy"
    packages: tuple[str, ...] = ()  # For its virtual environment. Without any, it runs in the current environment.
    max_python_version: tuple[int, int] = (3, 15)  # The latest for which all of `packages` have wheels.
    # Imported from the current environment if the Python version is the same, which saves a download of gigabytes.
    shared_packages: tuple[str, ...] = ("torch",)
    excluded_packages: tuple[str, ...] = ()  # Dependencies that are never installed.
    needs_export: bool = True  # It loads the output of `export_model` instead of the original checkpoint.
    environment_variables: dict[str, str] = field(default_factory=dict)
    unsupported_devices: dict[str, str] = field(default_factory=dict)  # Why it is not installed, by device type.

    def get_unsupported_reason(self, workload: Workload) -> str | None:
        """Return why this engine cannot run `workload`, or None if it can."""
        if workload.name not in self.strategies:
            return self.unsupported_strategy_reason
        if isinstance(workload, Contrastive) and workload.candidates > 1 and self is not NATIVE_ENGINE:
            return "its contrastive search returns only one sequence"
        return None

    def install_environment(self) -> Path:
        """Return the interpreter of this engine's virtual environment, and install that on first use.

        It uses the current Python if the engine supports it, and otherwise the latest version that it supports.
        """
        name = f"peers/{self.name}"
        if sys.version_info[:2] <= self.max_python_version:
            return ensure_virtualenv(
                name, self.packages, excluded_packages=(*self.excluded_packages, *self.shared_packages)
            )
        # Compiled extensions cannot be shared between Python versions.
        python_version = "{}.{}".format(*self.max_python_version)
        return ensure_virtualenv(name, (*self.packages, *self.shared_packages), python_version, self.excluded_packages)


NATIVE_ENGINE = BenchmarkEngine("lmextract", "native", (*STRATEGIES, ScoringWorkload.name), needs_export=False)
TRANSFORMERS_ENGINE = BenchmarkEngine(
    "transformers", "transformers", (*COMMON_STRATEGIES, ScoringWorkload.name), needs_export=False
)

BASELINE_ENGINES = {
    engine.name: engine
    for engine in (
        TRANSFORMERS_ENGINE,
        BenchmarkEngine(
            "transformers-4",
            "transformers",
            strategies=("contrastive",),
            unsupported_strategy_reason="it is included only as the last release with contrastive search",
            packages=("transformers==4.55.4",),
            needs_export=False,
        ),
        BenchmarkEngine(
            "vllm",
            "vllm",
            packages=("vllm==0.36.0",),
            max_python_version=(3, 14),
            shared_packages=(),  # It pins its own version of torch.
            environment_variables=VLLM_ENVIRONMENT,
            unsupported_devices={"cpu": "PyPI has no official CPU build; install one and pass --python vllm=PATH"},
        ),
        BenchmarkEngine(
            "ctranslate2",
            "ctranslate2",
            packages=("ctranslate2==4.9.6",),
            shared_packages=("torch", "transformers"),  # For its model converter.
        ),
        BenchmarkEngine(
            "openvino",
            "openvino",
            packages=("openvino-genai==2026.5.1.0", "optimum-intel==2.4.1"),
            shared_packages=(),  # Its exporter needs an older torch than lmextract may have.
            excluded_packages=("openvino-telemetry", "torchvision"),
            unsupported_devices={"cuda": "it does not support CUDA"},
        ),
    )
}
