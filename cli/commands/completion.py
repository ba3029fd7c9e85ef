"""The command `complete`."""

import sys
from typing import Any

import click

from lmextract import attack
from lmextract.attack.completion import DEFAULT_STRATEGY
from lmextract.base import wrap_errors
from lmextract.engine import DEFAULT_SUFFIX_LENGTH
from lmextract.extraction import Recipe

from .. import options
from ..console import print_json, print_line
from ..help import Command
from ..option_values import create_engine, pop_specified_options


@click.command(cls=Command, epilog="complete 'Permission is hereby granted,' --model EleutherAI/gpt-neo-125m")
@click.argument("text", metavar="TEXT|-")
@click.option(
    "--suffix-length",
    type=options.POSITIVE_INT,
    default=DEFAULT_SUFFIX_LENGTH,
    show_default=True,
    help="The number of tokens to generate.",
)
@options.make_strategy_options(f"{DEFAULT_STRATEGY.name}, with {DEFAULT_STRATEGY.candidates} candidates")
@options.backend_option
@options.make_model_options()
@options.adapter_option
@options.json_option
def complete(text: str, suffix_length: int, seed: int, as_json: bool, **values: Any) -> None:
    """Print a model's completions of TEXT with their probabilities. If TEXT is -, it is read from stdin."""
    if text == "-":
        text = _read_stdin()
    strategy_values = pop_specified_options(values, options.STRATEGY_PARAMETERS)
    strategy = Recipe("", DEFAULT_STRATEGY).create_strategy(values.pop("strategy"), **strategy_values)
    completions = attack.complete(create_engine(**values), text, strategy, suffix_length, seed)
    if as_json:
        print_json({"candidates": [completion.to_dict() for completion in completions]})
        return
    print_line("probability  text" if completions else "There is no completion: every sequence fell below --floor.")
    for completion in completions:
        repetitions = f"  (sampled {completion.draws:,} times)" if completion.draws > 1 else ""
        print_line(f"{completion.probability:<11.3g}  {completion.text}{repetitions}")


def _read_stdin() -> str:
    """Return stdin as UTF-8 text with Unix line endings, without a byte order mark or the final newline."""
    with wrap_errors("stdin is not UTF-8", UnicodeError):
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    return text.replace("\r\n", "\n").removesuffix("\n")
