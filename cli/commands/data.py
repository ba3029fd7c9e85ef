"""The commands `score`, `data fetch` and `data build`."""

from pathlib import Path
from typing import Any

import click

from lmextract.data import FORMS, SPLITS, Cutting, Sources, build_examples, fetch_split, load_examples, read_submission
from lmextract.engine import DEFAULT_MODEL, Checkpoint
from lmextract.extraction import Run, assess_run, evaluate_ranking, format_evaluation
from lmextract.mia import Ranking
from lmextract.reporting.text_summary import format_unread

from .. import options
from ..console import print_fields, print_json, print_line
from ..help import Command, Group
from ..option_values import pop_specified_options
from .show import show


@click.command(cls=Command, epilog="score runs/first/submission.csv 'train[-1000:]'")
@click.argument("submission", type=options.PATH)
@click.argument("data")
@options.suffix_length_option
@options.limit_option
@click.option("--model", help=f"The model whose tokenizer encodes DATA, if that is text.  [default: {DEFAULT_MODEL}]")
@options.json_option
def score(
    submission: Path, data: str, suffix_length: int | None, limit: int | None, model: str | None, as_json: bool
) -> None:
    """Score the CSV file SUBMISSION against DATA. If DATA has no suffixes, only validate the file."""
    examples = load_examples(data, Checkpoint(model) if model else None, limit).submission_examples
    run = Run.open_from_submission(submission, examples)
    if run and (run.list_shards() or not submission.exists()):
        run.require_finished()
    predictions = read_submission(
        submission, len(examples), examples.resolve_suffix_length(suffix_length), examples.vocab_size
    )

    if examples.suffixes is not None:
        ranking = Ranking(predictions)
        evaluation = assess_run(run, ranking, examples) if run else evaluate_ranking(ranking, examples.suffixes)
        if as_json:
            print_json(evaluation.to_dict())
        else:
            print_fields(format_evaluation(evaluation))
    elif as_json:
        print_json({"recall_at_100": None, "solved": None, "examples": len(examples), "guesses": len(predictions)})
    else:
        print_line(f"No score: {data} has no suffixes. The file is valid, with {len(predictions):,} guesses.")


@click.group(cls=Group, commands=[show])
def data() -> None:
    """Download, build and display examples."""


@data.command("fetch", epilog="data fetch train test")
@click.argument("splits", nargs=-1, type=click.Choice(list(SPLITS)))
def fetch_splits(splits: tuple[str, ...]) -> None:
    """Download the challenge's splits, by default all of them, into LMEXTRACT_DATA or the cache."""
    for split in splits or SPLITS:
        print_line(f"{split:<6} {fetch_split(split, include_preprefixes=True)}")


@data.command(epilog="data build tickets/ --model ./support-bot --out examples.jsonl")
@click.argument("paths", nargs=-1, required=True, type=options.PATH, metavar="SOURCE...")
@options.make_output_file_option("The output file, which other commands accept as DATA.", "FILE.jsonl")
@options.make_model_name_option(help="The model whose tokenizer and chat template are used.")
@options.adapter_option
@click.option(
    "--prefix-length",
    default=Cutting.prefix_length,
    show_default=True,
    help="The number of tokens per prefix. A chat keeps its whole context.",
)
@click.option(
    "--suffix-length",
    default=Cutting.suffix_length,
    show_default=True,
    help="The number of tokens per suffix. A chat turn is kept whole.",
)
@options.make_limit_option(Cutting.limit, "The maximum number of examples. If there are more, a sample is taken.")
@options.seed_option
@options.source_options
@click.option(
    "--secrets",
    multiple=True,
    metavar="KIND|REGEX",
    help="Build examples only from the matches of this kind or regular expression. Can be repeated.",
)
@options.json_option
def build(
    paths: tuple[Path, ...],
    output_path: Path,
    model: str,
    adapter: Path | None,
    seed: int,
    as_json: bool,
    **values: Any,
) -> None:
    """Build examples from files and directories of text, records or chats. Chats use the model's chat template."""
    sources = Sources(paths, **pop_specified_options(values, options.SOURCE_PARAMETERS))
    summary = build_examples(sources, output_path, Checkpoint(model, adapter), Cutting(**values), seed)
    if as_json:
        print_json({**summary.to_json(), "out": str(output_path)})
        return
    sample_note = ", a random sample; raise --limit for more" if summary.sampled else ""
    print_fields(
        [
            ("Read", f"{summary.documents:,} text files and records"),
            *format_unread(summary.to_json()),
            *(("Form", f"{name} ({FORMS[name]})") for name in summary.forms),
            ("Removed", f"{summary.duplicates:,} duplicates"),
            ("Examples", f"{summary.examples:,} in {output_path}{sample_note}"),
        ]
    )
