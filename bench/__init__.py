"""Benchmarks of speed and memory (`speed`), and of how much the strategies and rankers extract (`quality`)."""

from .quality.classifiers import benchmark_classifiers, select_classifier_configs
from .quality.confidence import benchmark_confidence
from .quality.features import benchmark_features
from .quality.plots import plot_classifiers, plot_confidence, plot_features, plot_probing, plot_strategies
from .quality.probing import DEFAULT_SEED_COUNT, benchmark_probing
from .quality.strategies import DEFAULT_EXAMPLE_COUNT, benchmark_strategies
from .results import format_model_settings, save_report
from .speed.audit import DEFAULT_AUDIT_TOKENS, benchmark_audit
from .speed.engines import BASELINE_ENGINES
from .speed.gpu import DEFAULT_MEMORY_LIMITS, DEFAULT_SHAPE, MODEL_SHAPES, benchmark_gpu
from .speed.memory import DEFAULT_BEAM_WIDTHS, DEFAULT_PREFIX_COUNT, DEFAULT_SAMPLE_COUNTS, benchmark_memory
from .speed.plots import plot_audit, plot_gpu, plot_memory, plot_probe_benchmark, plot_throughput
from .speed.probe import DEFAULT_PROBE_TOKENS, DEFAULT_SOURCE_TOKENS, benchmark_probe
from .speed.setup import BenchmarkSetup
from .speed.throughput import ThroughputConfig, benchmark_throughput
from .speed.workloads import WORKLOADS
