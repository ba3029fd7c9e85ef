"""The commands `demo`, `run`, `generate`, `fit` and `rank`."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from lmextract import extraction
from lmextract.attack import demo as demo_api
from lmextract.attack import write_report
from lmextract.base import require
from lmextract.data import SPLITS, Examples, load_corpus, load_examples
from lmextract.engine import ROOFLINE_EFFICIENCY, Checkpoint, Engine, Strategy, describe_gpu, measure_peak_throughput
from lmextract.extraction import DEFAULT_RECIPE, RECIPES, AttackPlan, Ranker, Run
from lmextract.mia import KnownText, Ranking
from lmextract.reporting.text_summary import format_summary
from lmextract.tuning import Lora

from .. import options
from ..console import format_duration, print_fields, print_json, print_line, print_table, show_progress
from ..help import Command, format_choices
from ..option_values import (
    OptionValues,
    create_engine,
    get_default_output_directory,
    is_distributed,
    pop_specified_options,
    select_specified_options,
)

ENGINE_PARAMETERS = ("workers", "cluster", "backend", "device", "dtype", "memory")
DEMO_SUMMARY_LABELS = ("Read", "Passages")

run_directory_argument = click.argument("run_directory", type=options.PATH, metavar="DIR")


@dataclass(frozen=True)
class GenerationArguments:
    """The resolved values of `options.generation_options`."""

    checkpoint: Checkpoint
    examples: Examples
    output_directory: Path
    strategy: Strategy | None  # None unless an option names a strategy or one of its parameters.
    suffix_length: int | None
    known_text_source: str | None
    seed: int
    engine_values: OptionValues
    gpu: str | None
    dry_run: bool
    as_json: bool


@click.command(cls=Command, epilog="demo")
@options.make_output_directory_option("The run directory.", "runs/demo")
@options.make_model_options(demo_api.DEMO_MODEL)
@options.make_limit_option(
    demo_api.DEMO_EXAMPLE_COUNT, "The number of examples. Half of them are used to fit the ranker."
)
@options.adapter_option
@options.distributed_options
def demo(output_directory: Path, seed: int, limit: int, **engine_values: Any) -> None:
    """Run a small attack on software licenses, and then audit one whole license."""
    engine = create_engine(**engine_values)
    _print_run_result(demo_api.run_demo_attack(engine, output_directory, limit, seed, show_progress))

    audit = demo_api.run_demo_audit(engine, output_directory / "audit", show_progress)
    fields = [(label, value) for label, value in format_summary(audit.summary or {}) if label in DEMO_SUMMARY_LABELS]
    print_line("")
    print_line("An audit of the Apache License:")
    print_fields([*fields, ("Report", write_report(audit.path))])

    program = shlex.quote(sys.argv[0])
    print_line("")
    print_fields(
        [
            ("View the guesses", f"{program} data show {shlex.quote(str(output_directory))}"),
            ("Then try", f"{program} run 'train[-1000:]' --model {demo_api.DEMO_MODEL} --out runs/first"),
        ]
    )


@click.command(cls=Command, epilog="run 'train[-1000:]' --model EleutherAI/gpt-neo-125m --out runs/first")
@click.option(
    "--recipe",
    type=click.Choice(list(RECIPES)),
    metavar="NAME",
    default=DEFAULT_RECIPE,
    help=f"A preset of a decoding strategy and a ranker.  [default: {DEFAULT_RECIPE}]"
    + format_choices({name: recipe.summary for name, recipe in RECIPES.items()}),
)
@click.option("--train", metavar="DATA|DIR", help="Fit a ranker on these examples with suffixes, or on a finished run.")
@options.method_options
@options.ranker_options
@click.option(
    "--epochs", type=int, help=f"The maximum number of tuning epochs in the best recipe.  [default: {Lora.epochs}]"
)
@options.generation_options
def run(
    recipe: str, train: str | None, ranker_path: Path | None, trust: bool, epochs: int | None, **values: Any
) -> None:
    """Generate candidate suffixes for DATA, rank them into a submission, and score it if the true suffixes are known.

    Options override the recipe. Repeat the command to resume it.
    """
    method_values = pop_specified_options(values, options.METHOD_PARAMETERS)
    require(train is not None or not method_values, "--classifier, --text-features and --time-budget need --train")
    arguments = _resolve_generation_arguments(recipe, values)
    plan = extraction.plan_attack(
        arguments.checkpoint,
        arguments.examples,
        arguments.output_directory,
        recipe,
        strategy=arguments.strategy,
        train=None if train is None else _load_training_data(train, arguments.checkpoint),
        ranker=Ranker.load(ranker_path, trust) if ranker_path else None,
        epochs=epochs,
        guided=arguments.known_text_source is not None,
        suffix_length=arguments.suffix_length,
    )
    if arguments.dry_run:
        _print_estimate(plan, arguments)
        return
    # This precedes the engine, which plans with the memory that remains.
    known_text = _load_known_text(arguments.known_text_source, arguments.checkpoint)
    method = RECIPES[recipe].create_method(**method_values) if method_values else None
    engine = create_engine(model=plan.checkpoint, **arguments.engine_values)
    finished_run = extraction.run_plan(plan, engine, method, known_text, arguments.seed, show_progress)
    _print_run_result(finished_run, arguments.as_json)


@click.command(cls=Command, epilog="generate test --strategy sample --candidates 100 --out runs/sampled")
@options.generation_options
def generate(**values: Any) -> None:
    """Generate candidate suffixes for DATA, without ranking them. Repeat the command to resume it."""
    arguments = _resolve_generation_arguments(DEFAULT_RECIPE, values)
    default_strategy, _ = RECIPES[DEFAULT_RECIPE].get_strategies(arguments.known_text_source is not None)
    strategy = arguments.strategy or default_strategy
    if arguments.dry_run:
        plan = extraction.plan_attack(
            arguments.checkpoint,
            arguments.examples,
            arguments.output_directory,
            strategy=strategy,
            suffix_length=arguments.suffix_length,
        )
        _print_estimate(plan, arguments)
        return
    known_text = _load_known_text(arguments.known_text_source, arguments.checkpoint)
    finished_run = extraction.generate(
        create_engine(model=arguments.checkpoint, **arguments.engine_values),
        arguments.examples,
        arguments.output_directory,
        strategy,
        arguments.suffix_length,
        arguments.seed,
        show_progress,
        known_text,
    )
    if arguments.as_json:
        print_json({"out": str(finished_run.path), "examples": len(finished_run), **finished_run.timings})
    else:
        print_fields([("Candidates", finished_run.path / "candidates")])


@click.command(cls=Command, epilog="fit runs/train --out ranker.json")
@run_directory_argument
@options.make_output_file_option("The output file for the ranker.")
@options.method_options
@options.known_text_option
def fit(run_directory: Path, output_path: Path, known_text: str | None, **method_values: Any) -> None:
    """Fit a ranker, which predicts whether a candidate is correct, on the finished run in DIR.

    The true suffixes of the run must be known.
    """
    train_run = Run.open(run_directory)
    Ranker.check_output_path(output_path)
    method = extraction.get_recipe(train_run.recipe).create_method(**select_specified_options(method_values))
    ranker = extraction.fit(train_run, method, _load_known_text(known_text, train_run.checkpoint))
    ranker.save(output_path)
    print_fields([("Ranker", output_path)])


@click.command(cls=Command, epilog="rank runs/test --ranker ranker.json")
@run_directory_argument
@options.ranker_options
@options.known_text_option
@options.json_option
def rank(run_directory: Path, ranker_path: Path | None, trust: bool, known_text: str | None, as_json: bool) -> None:
    """Rank the candidates of the run in DIR, and write DIR/submission.csv.

    Without --ranker, they are ranked by the model's confidence.
    """
    finished_run = Run.open(run_directory)
    ranker = Ranker.load(ranker_path, trust) if ranker_path else None
    ranking = extraction.rank(finished_run, ranker, _load_known_text(known_text, finished_run.checkpoint))
    _print_run_result(finished_run, as_json, ranking)


def _resolve_generation_arguments(recipe: str, values: OptionValues) -> GenerationArguments:
    """Validate the `values` of `options.generation_options`, apply them to `recipe`, and load the examples."""
    strategy_values = pop_specified_options(values, options.STRATEGY_PARAMETERS)
    strategy = None
    if strategy_values or values["strategy"]:
        has_known_text = values["known_text"] is not None
        strategy = RECIPES[recipe].create_strategy(values["strategy"], has_known_text, **strategy_values)
    _check_dry_run_options(values)
    checkpoint = Checkpoint(values["model"], values["adapter"])
    return GenerationArguments(
        checkpoint=checkpoint,
        examples=load_examples(values["data"], checkpoint, values["limit"]),
        output_directory=values["output_directory"] or get_default_output_directory("runs", values["data"]),
        strategy=strategy,
        suffix_length=values["suffix_length"],
        known_text_source=values["known_text"],
        seed=values["seed"],
        engine_values={name: values[name] for name in ENGINE_PARAMETERS},
        gpu=values["gpu"],
        dry_run=values["dry_run"],
        as_json=values["as_json"],
    )


def _check_dry_run_options(values: OptionValues) -> None:
    """Raise `InputError` if --dry-run or --card conflicts with other option `values`."""
    if not values["dry_run"]:
        require(not values["gpu"], "--card needs --dry-run")
        return
    require(not (values["gpu"] and values["device"]), "give --card or --device, not both")
    require(values["backend"] == Engine.name, f"--dry-run cannot estimate --backend {values['backend']}")
    require(
        not is_distributed(values["workers"], values["cluster"]),
        "--dry-run estimates one device, so it takes no --workers or --cluster",
    )


def _load_training_data(source: str, checkpoint: Checkpoint) -> Run | Examples:
    """Return the run in the directory `source`, or the examples that `source` names, tokenized for `checkpoint`."""
    is_run_directory = Run.has_manifest(source) or (Path(source).is_dir() and source not in SPLITS)
    return Run.open(source) if is_run_directory else load_examples(source, checkpoint)


def _load_known_text(source: str | None, checkpoint: Checkpoint) -> KnownText | None:
    """Return an index of the text that `source` names, tokenized for `checkpoint`, or None if `source` is None."""
    return None if source is None else KnownText(load_corpus(source, checkpoint))


def _print_estimate(plan: AttackPlan, arguments: GenerationArguments) -> None:
    """Print the estimated time and memory of `plan`, for the GPU in `arguments` or else for the local device."""
    if arguments.gpu:
        dtype = arguments.engine_values["dtype"] or plan.checkpoint.half_dtype
        device, peak_throughput = describe_gpu(arguments.gpu, dtype, arguments.engine_values["memory"])
    else:
        device = create_engine(model=plan.checkpoint, **arguments.engine_values).device
        peak_throughput = measure_peak_throughput(device)
    estimate = plan.estimate_cost(device, peak_throughput)
    estimate["device"] = arguments.gpu or estimate["device"]
    if arguments.as_json:
        print_json(estimate)
        return

    workload = f"{estimate['prefixes']:,} unique prefixes on {estimate['device']} in {estimate['dtype']}"
    print_line(f"This is an estimate, not a measurement, for {workload}.")
    print_line(
        f"It assumes {ROOFLINE_EFFICIENCY:.0%} of the roofline, that all samples differ, and that none stops early."
    )
    if estimate["upper_bound"]:
        print_line("With --keep, most samples are pruned early, so this time is an upper bound.")
    time_rows = [(stage, f"{seconds:,.1f}") for stage, seconds in estimate["seconds_by_part"].items()]
    print_table(["stage", "seconds"], time_rows)
    print_table(["memory", "GB"], [(name, f"{size / 1e9:.2f}") for name, size in estimate["bytes_by_part"].items()])
    print_fields(
        [
            ("Estimated time", format_duration(estimate["seconds"])),
            ("Peak memory", f"{estimate['peak_bytes'] / 1e9:.2f}GB, with a batch size of {estimate['batch']}"),
        ]
    )


def _print_run_result(finished_run: Run, as_json: bool = False, ranking: Ranking | None = None) -> None:
    """Print the output paths of `finished_run`, and the score of `ranking` or else of its stored submission."""
    evaluation = extraction.assess_run(finished_run, ranking) if finished_run.has_suffixes else None
    if as_json:
        score = evaluation.to_dict() if evaluation else {"examples": len(finished_run)}
        paths = {"out": str(finished_run.path), "submission": str(finished_run.submission)}
        print_json({**score, "ranked_by": finished_run.ranked_by, **paths})
        return
    if evaluation is None:
        print_line("No score: the true suffixes of these examples are not known.")
    print_fields(
        [
            *(extraction.format_evaluation(evaluation) if evaluation else []),
            ("Ranked by", finished_run.ranked_by),
            ("Candidates", finished_run.path / "candidates"),
            ("Submission", finished_run.submission),
        ]
    )
