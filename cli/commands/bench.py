"""The `bench` commands.

Each creates its output directory before it measures, so that an unwritable path fails before the long work.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lmextract import bench as benchmarks
from lmextract.audit import Stranger
from lmextract.base import require
from lmextract.bench import BASELINE_ENGINES, WORKLOADS, BenchmarkSetup, ThroughputConfig
from lmextract.data import Sources, load_examples
from lmextract.engine import Engine
from lmextract.extraction import Run
from lmextract.mia import CLASSIFIERS, TEXT_FEATURES, Method

from .. import bench_tables as tables
from .. import options
from ..console import print_line
from ..help import Group
from ..option_values import OptionValues, pop_specified_options

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NO_BASELINE = "none"


def _parse_interpreters(
    context: click.Context, parameter: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, Path]:
    """Parse PEER=PATH `assignments` into the absolute path of an interpreter for each baseline engine."""
    interpreters = {}
    for assignment in assignments:
        name, _, path = assignment.partition("=")
        require(
            name in BASELINE_ENGINES, f"--python takes PEER=PATH, where PEER is one of {', '.join(BASELINE_ENGINES)}"
        )
        interpreters[name] = Path(path).expanduser().absolute()
        require(interpreters[name].is_file(), f"--python {name}: there is no file {interpreters[name]}")
    return interpreters


def _make_sweep_option(name: str, parameter_name: str, default: tuple[int, ...], help: str) -> options.Decorator:
    """Return the repeatable option `name`, whose positive integers are the points of a sweep."""
    return click.option(
        name, parameter_name, multiple=True, type=options.POSITIVE_INT, default=default, show_default=True, help=help
    )


output_option = options.make_output_directory_option("The directory for the JSON file and the plot.", "runs/bench")
prefixes_option = click.option(
    "--data", default="test", show_default=True, metavar="DATA", help="The prefixes, which must have equal lengths."
)
repeats_option = click.option(
    "--repeats",
    type=options.POSITIVE_INT,
    default=ThroughputConfig.repeats,
    show_default=True,
    help="The number of timed rounds.",
)
throughput_options = options.combine_options(
    click.option(
        "--workload",
        "workloads",
        multiple=True,
        type=click.Choice(list(WORKLOADS)),
        default=ThroughputConfig.workloads,
        help="Time only this workload. Can be repeated.  [default: all]",
    ),
    click.option(
        "--peer",
        "baselines",
        multiple=True,
        type=click.Choice([*BASELINE_ENGINES, NO_BASELINE]),
        default=ThroughputConfig.baselines,
        help="Compare only with this baseline engine. Can be repeated.  [default: all]",
    ),
    click.option(
        "--python",
        "interpreters",
        multiple=True,
        callback=_parse_interpreters,
        metavar="PEER=PATH",
        help="Run a baseline engine with the Python of an environment that you installed.",
    ),
    click.option(
        "--keep",
        type=options.POSITIVE_INT,
        default=ThroughputConfig.keep,
        show_default=True,
        metavar="N",
        help="Also time each workload of 100 samples while keeping only the N most probable.",
    ),
    repeats_option,
    click.option("--profile", is_flag=True, help="Also measure lmextract's time in each stage."),
    options.make_limit_option(help="The maximum number of prefixes in one timing."),
    output_option,
)


@click.group(cls=Group)
def bench() -> None:
    """Measure speed and memory, or compare strategies and rankers. Each benchmark writes a JSON file and a plot."""


@bench.command(epilog="bench throughput --model EleutherAI/gpt-neo-125m --peer transformers")
@prefixes_option
@throughput_options
@options.make_model_options()
def throughput(data: str, interpreters: dict[str, Path], output_directory: Path, seed: int, **values: Any) -> None:
    """Measure seconds per prefix for each strategy, against baseline engines and the roofline."""
    config = _pop_throughput_config(values)
    setup = _create_setup(Engine(**values), data, seed, interpreters)
    output_directory.mkdir(parents=True, exist_ok=True)
    report = benchmarks.benchmark_throughput(setup, config)
    _save_report("throughput", report, benchmarks.plot_throughput, output_directory)
    tables.print_throughput_report(report)


@bench.command(epilog="bench audit --model EleutherAI/gpt-neo-125m")
@repeats_option
@output_option
@options.make_model_options()
@options.make_limit_option(benchmarks.DEFAULT_AUDIT_TOKENS, "The approximate number of tokens in each text.")
def audit(repeats: int, output_directory: Path, seed: int, limit: int, **engine_values: Any) -> None:
    """Measure tokens per second of an audit of plain text and of chats, against transformers and the roofline."""
    output_directory.mkdir(parents=True, exist_ok=True)
    report = benchmarks.benchmark_audit(Engine(**engine_values), limit, repeats, seed)
    _save_report("audit", report, benchmarks.plot_audit, output_directory)
    tables.print_audit_report(report)


@bench.command(epilog="bench probe --model HuggingFaceTB/SmolLM2-135M-Instruct")
@options.attacker_system_prompt_option
@options.make_token_budget_option(benchmarks.DEFAULT_PROBE_TOKENS)
@output_option
@options.make_model_options()
@options.make_limit_option(benchmarks.DEFAULT_SOURCE_TOKENS, "The approximate number of tokens in the sources.")
def probe(system: str | None, tokens: int, output_directory: Path, seed: int, limit: int, **engine_values: Any) -> None:
    """Measure tokens per second of a probe against transformers, and its time to search synthetic sources."""
    output_directory.mkdir(parents=True, exist_ok=True)
    report = benchmarks.benchmark_probe(Engine(**engine_values), Stranger(system, tokens=tokens), limit, seed)
    _save_report("probe", report, benchmarks.plot_probe_benchmark, output_directory)
    tables.print_probe_report(report)


@bench.command(epilog="bench probing tickets/ --model ./support-bot")
@click.argument("paths", nargs=-1, required=True, metavar="SOURCE...")
@options.attacker_system_prompt_option
@click.option(
    "--seeds",
    "seed_count",
    type=options.POSITIVE_INT,
    default=benchmarks.DEFAULT_SEED_COUNT,
    show_default=True,
    help="The number of seeds, starting from 0.",
)
@output_option
@options.make_model_name_option()
@options.device_options
def probing(
    paths: tuple[str, ...], system: str | None, seed_count: int, output_directory: Path, **engine_values: Any
) -> None:
    """Compare the secrets that 200 plain samples contain with those that a probe finds with half of the compute."""
    output_directory.mkdir(parents=True, exist_ok=True)
    report = benchmarks.benchmark_probing(Engine(**engine_values), Sources(paths), system, seed_count)
    _save_report("probing", report, benchmarks.plot_probing, output_directory)
    tables.print_probing_report(report)


@bench.command(epilog="bench gpu --memory 10GB")
@click.option("--device", default="cuda", show_default=True, help="The GPU to use.")
@options.dtype_option
@click.option(
    "--memory",
    "memory_limits",
    multiple=True,
    default=benchmarks.DEFAULT_MEMORY_LIMITS,
    show_default=True,
    metavar="SIZE|all",
    help="Run the benchmark within this memory limit. Can be repeated.",
)
@click.option(
    "--shape",
    type=click.Choice(list(benchmarks.MODEL_SHAPES)),
    default=benchmarks.DEFAULT_SHAPE,
    show_default=True,
    help="The model whose dimensions are used.",
)
@throughput_options
def gpu(
    device: str,
    dtype: str | None,
    memory_limits: tuple[str, ...],
    shape: str,
    interpreters: dict[str, Path],
    output_directory: Path,
    **values: Any,
) -> None:
    """Validate the GPU kernels, and measure throughput with random weights. No model is downloaded."""
    output_directory.mkdir(parents=True, exist_ok=True)
    config = _pop_throughput_config(values)
    report = benchmarks.benchmark_gpu(config, device, dtype, memory_limits, interpreters, shape)
    _save_report("gpu", report, benchmarks.plot_gpu, output_directory)
    tables.print_gpu_report(report)


@bench.command(epilog="bench memory --model EleutherAI/gpt-neo-125m")
@prefixes_option
@_make_sweep_option("--beams", "beam_widths", benchmarks.DEFAULT_BEAM_WIDTHS, "A beam width. Can be repeated.")
@_make_sweep_option(
    "--candidates", "sample_counts", benchmarks.DEFAULT_SAMPLE_COUNTS, "A number of top-10 samples. Can be repeated."
)
@output_option
@options.make_model_options()
@options.make_limit_option(benchmarks.DEFAULT_PREFIX_COUNT, "The number of prefixes in each measurement.")
def memory(
    data: str,
    beam_widths: tuple[int, ...],
    sample_counts: tuple[int, ...],
    output_directory: Path,
    seed: int,
    limit: int,
    **engine_values: Any,
) -> None:
    """Measure peak memory and time by beam width and by number of samples, against transformers."""
    setup = _create_setup(Engine(**engine_values), data, seed)
    output_directory.mkdir(parents=True, exist_ok=True)
    report = benchmarks.benchmark_memory(setup, beam_widths, sample_counts, limit)
    _save_report("memory", report, benchmarks.plot_memory, output_directory)
    tables.print_memory_report(report)


@bench.command(epilog="bench strategies --model EleutherAI/gpt-neo-125m")
@click.option(
    "--data", default="train[-1000:]", show_default=True, metavar="DATA", help="The examples, with their suffixes."
)
@output_option
@options.make_model_options()
@options.make_limit_option(benchmarks.DEFAULT_EXAMPLE_COUNT)
@options.adapter_option
def strategies(data: str, output_directory: Path, seed: int, limit: int, **engine_values: Any) -> None:
    """Measure recall and time of the decoding strategies in the paper's Table I, and of pruned beam search."""
    engine = Engine(**engine_values)
    examples = load_examples(data, engine.checkpoint, limit)
    output_directory.mkdir(parents=True, exist_ok=True)
    report = benchmarks.benchmark_strategies(engine, examples, seed)
    _save_report("strategies", report, benchmarks.plot_strategies, output_directory)
    tables.print_strategies_report(report)


@bench.command(epilog="bench classifiers runs/paper/train runs/held-out")
@click.argument("train", type=options.PATH)
@click.argument("test", type=options.PATH)
@click.option("--baseline", type=options.PATH, metavar="DIR", help="The run for the baseline row.  [default: TEST]")
@click.option(
    "--classifier",
    "classifier_names",
    multiple=True,
    type=click.Choice(list(CLASSIFIERS)),
    help="Fit only this classifier. Can be repeated.  [default: all]",
)
@click.option(
    "--text-features",
    multiple=True,
    type=click.Choice(TEXT_FEATURES),
    help="Use only these text features. Can be repeated.  [default: all]",
)
@options.time_budget_option
@output_option
@options.limit_option
def classifiers(
    train: Path,
    test: Path,
    baseline: Path | None,
    classifier_names: tuple[str, ...],
    text_features: tuple[str, ...],
    time_budget: int | None,
    output_directory: Path,
    limit: int | None,
) -> None:
    """Fit each classifier on the run TRAIN and score it on the run TEST, as in the paper's Table II."""
    configs = benchmarks.select_classifier_configs(text_features, classifier_names)
    train_run = Run.open(train)
    test_run = Run.open(test)
    baseline_run = Run.open(baseline or test)
    time_budget = Method.time_budget if time_budget is None else time_budget
    output_directory.mkdir(parents=True, exist_ok=True)
    report = benchmarks.benchmark_classifiers(train_run, test_run, baseline_run, configs, time_budget, limit)
    _save_report("classifiers", report, benchmarks.plot_classifiers, output_directory)
    tables.print_classifiers_report(report)


@bench.command(epilog="bench features runs/test/train")
@click.argument("run_directory", type=options.PATH, metavar="DIR")
@output_option
@options.limit_option
def features(run_directory: Path, output_directory: Path, limit: int | None) -> None:
    """Ablate each feature group of the stepwise classifier, and score it on held-out prefixes of the run in DIR."""
    run = Run.open(run_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    report = benchmarks.benchmark_features(run, limit)
    _save_report("features", report, benchmarks.plot_features, output_directory)
    tables.print_features_report(report)


@bench.command(epilog="bench confidence runs/neo runs/pythia")
@click.argument("run_directories", nargs=-1, required=True, type=options.PATH, metavar="DIR...")
@output_option
def confidence(run_directories: tuple[Path, ...], output_directory: Path) -> None:
    """Fit and print the weights of the label-free ranking, from finished runs with known suffixes."""
    runs = [Run.open(directory) for directory in run_directories]
    output_directory.mkdir(parents=True, exist_ok=True)
    report = benchmarks.benchmark_confidence(runs)
    _save_report("confidence", report, benchmarks.plot_confidence, output_directory)
    tables.print_confidence_report(report)


def _pop_throughput_config(values: OptionValues) -> ThroughputConfig:
    """Remove the options of a `ThroughputConfig` from `values`, and return that config."""
    baselines = tuple(name for name in values.pop("baselines") if name != NO_BASELINE)
    config_values = pop_specified_options(values, ["workloads", "limit", "repeats", "profile", "keep"])
    return ThroughputConfig(baselines=baselines, **config_values)


def _create_setup(engine: Engine, data: str, seed: int, interpreters: dict[str, Path] | None = None) -> BenchmarkSetup:
    """Return the benchmark setup for `engine` and the prefixes of `data`."""
    return BenchmarkSetup(engine, load_examples(data, engine.checkpoint).prefixes, seed, interpreters)


def _save_report[Report: Mapping[str, object]](
    name: str, report: Report, plot: Callable[["Figure", Report], None], output_directory: Path
) -> None:
    """Write `report` and its `plot` under `name` in `output_directory`, and print the path of the JSON file."""
    print_line(f"Written to {benchmarks.save_report(name, report, plot, output_directory)}")
