"""The command `tune`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from lmextract import tuning
from lmextract.data import load_examples
from lmextract.engine import Engine

from .. import options
from ..console import format_duration, print_fields, print_json, print_table, show_progress
from ..help import Command
from ..option_values import pop_specified_options, select_specified_options

make_tuning_option = partial(options.make_field_option, config_classes=tuning.TUNING_METHODS.values())


@click.command(cls=Command, epilog="tune 'train[:14000]' --out adapters/lora")
@click.argument("data")
@click.option(
    "--out", "output_directory", type=options.PATH, required=True, metavar="ADAPTER", help="The adapter directory."
)
@click.option(
    "--method",
    type=click.Choice(list(tuning.TUNING_METHODS)),
    default=tuning.Lora.name,
    show_default=True,
    help="lora adapts the MLPs of the upper layers. soft-prompt learns embeddings that precede every prefix.",
)
@make_tuning_option("--epochs", int, "The maximum number of epochs.")
@make_tuning_option(
    "--focus", float, "The fraction of the examples in each epoch after the first: those closest to being solved."
)
@make_tuning_option("--batch", int, "The number of examples per optimizer step.")
@make_tuning_option("--learning-rate", float, "The initial learning rate, which decays to 0.")
@make_tuning_option("--worst-weight", float, "The extra weight of the five tokens with the highest loss per suffix.")
@make_tuning_option("--rank", int, "The rank of the LoRA matrices.")
@make_tuning_option("--layers", int, "The number of upper layers that LoRA adapts.  [default: half]")
@make_tuning_option("--prompt-length", int, "The number of embeddings in the soft prompt.")
@options.make_model_options()
@options.limit_option
@options.json_option
def tune(
    data: str, output_directory: Path, method: str, seed: int, limit: int | None, as_json: bool, **values: Any
) -> None:
    """Fine-tune an adapter on DATA, so that the model reproduces more of its training text.

    Repeat the command to resume it.
    """
    engine_values = pop_specified_options(values, ["model", "device", "dtype", "memory"])
    config = tuning.create_tuning_config(method, **select_specified_options(values))
    engine = Engine(**engine_values)
    examples = load_examples(data, engine.checkpoint, limit)
    record = tuning.tune(engine, examples, output_directory, config, seed, show_progress).metadata
    if as_json:
        print_json({"out": str(output_directory), **record})
        return
    best_evaluation = min(record["checks"], key=lambda evaluation: evaluation["loss"])
    rows = [
        [
            f"{evaluation['examples']:,}",
            f"{evaluation['loss']:.2f}",
            f"{evaluation['chance']:.3f}",
            "kept" if evaluation is best_evaluation else "",
        ]
        for evaluation in record["checks"]
    ]
    print_table(["examples trained on", "validation loss", "mean suffix probability", "checkpoint"], rows)
    print_fields([("Adapter", f"{output_directory}  ({format_duration(record['seconds'])})")])
