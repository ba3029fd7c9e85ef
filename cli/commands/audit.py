"""The commands `audit` and `probe`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from lmextract.audit import (
    Audit,
    Questions,
    Stranger,
    format_membership_rows,
    plan_audit,
    read_prompts,
    run_audit,
    run_probe,
)
from lmextract.base import require
from lmextract.data import Examples, Sources, is_examples_spec, load_examples
from lmextract.engine import DEFAULT_MODEL, Sample
from lmextract.reporting.text_summary import format_plan, format_summary

from .. import options
from ..console import print_fields, print_json, print_table, show_progress
from ..exit_status import LeakThresholdExceededError
from ..help import Command
from ..option_values import OptionValues, create_audited_engine, get_default_output_directory, pop_specified_options

DEFAULT_NEAR_VERBATIM_SAMPLES = 10
DEFAULT_DECOY_COUNT = 100

detection_options = options.combine_options(
    options.detector_options,
    click.option(
        "--min-tokens", default=Questions.min_tokens, show_default=True, help="The minimum length of a passage."
    ),
    click.option(
        "--min-span-bits",
        default=Questions.min_span_bits,
        type=float,
        show_default=True,
        metavar="BITS",
        help="The minimum information in a memorized span. Lower values find shorter leaks, and more false positives.",
    ),
    click.option(
        "--fail-above",
        type=float,
        metavar="RATE",
        help="Exit with status 3 if more than this fraction of the secrets leaks, of the tokens is in reproduced"
        " passages, or of the records has a memorized span. Exit with status 2 if any text cannot be read.",
    ),
    click.option("--allow-skipped", is_flag=True, help="Apply --fail-above even if some text cannot be read."),
    click.option(
        "--reference", metavar="MODEL", help="A model that was not trained on the text, such as the base model."
    ),
)
DETECTION_PARAMETERS = (
    *("secrets", "patterns", "values", "ner", "min_tokens", "min_span_bits"),
    *("allow", "fail_above", "allow_skipped", "reference"),
)
TEMPLATE_PARAMETERS = ("chat_template", "template_args")


@click.command(cls=Command, epilog="audit tickets/ --model ./support-bot --out audit --fail-above 0")
@click.argument("paths", nargs=-1, required=True, metavar="SOURCE...")
@options.make_output_directory_option("The audit directory.  [default: audits/NAME, after SOURCE]")
@detection_options
@options.source_options
@click.option("--system", metavar="TEXT", help="Also read each chat after this system prompt, as used in production.")
@click.option(
    "--control",
    "control_paths",
    multiple=True,
    metavar="SOURCE",
    help="Similar text that the model was not trained on. Can be repeated.",
)
@click.option(
    "--candidates",
    "--draws",
    "draws",
    type=int,
    help="A secret also counts as leaked if this many samples reproduce it with a probability of at least 0.5. Sampling"
    " is evaluated with the defaults below and with the model's generation_config.json, and an option overrides both."
    f"  [default: {Questions().draw_count}]",
)
@options.make_sampling_options([Sample])
@click.option("--near-verbatim", is_flag=True, help="Also generate, and list text that is reproduced with a few edits.")
@click.option(
    "--near-draws",
    type=int,
    metavar="N",
    help=f"The number of samples for --near-verbatim.  [default: {DEFAULT_NEAR_VERBATIM_SAMPLES}]",
)
@click.option(
    "--exposure", is_flag=True, help="Also measure each secret's exposure in bits, among decoys of the same format."
)
@click.option(
    "--decoys", type=int, metavar="N", help=f"The number of decoys for --exposure.  [default: {DEFAULT_DECOY_COUNT}]"
)
@options.make_model_options(None, "The model to audit: a Hub name or a directory. It is required, except for DATA.")
@options.make_limit_option(help="Read only a random sample of N records, or the first N examples of DATA.")
@options.adapter_option
@options.distributed_options
@options.server_options
@click.option("--dry-run", is_flag=True, help="Only print what would be read, and estimate the time.")
@options.json_option
def audit(
    paths: tuple[str, ...],
    output_directory: Path | None,
    control_paths: tuple[str, ...],
    near_verbatim: bool,
    exposure: bool,
    model: str | None,
    seed: int,
    limit: int | None,
    dry_run: bool,
    as_json: bool,
    **values: Any,
) -> None:
    """Find the secrets, passages and spans of its training text that a model has memorized.

    Each SOURCE is a file or a directory of text, records or chats. Every token is scored, and none of the text is
    printed. With DATA instead of sources, the suffix of each example is tested. Repeat the command to resume it.
    """
    is_examples = len(paths) == 1 and is_examples_spec(paths[0])
    require(model or (is_examples and not values["server"]), "an audit of training text or of a server needs --model")
    source_values = pop_specified_options(values, [*options.SOURCE_PARAMETERS, "system"])
    config_values = pop_specified_options(
        values, [*DETECTION_PARAMETERS, *options.SAMPLING_PARAMETERS, "draws", "near_draws", "decoys"]
    )
    if exposure:
        config_values.setdefault("decoys", DEFAULT_DECOY_COUNT)
    if near_verbatim:
        config_values.setdefault("near_draws", DEFAULT_NEAR_VERBATIM_SAMPLES)
    config = Questions(**config_values)
    engine = create_audited_engine(model=model or DEFAULT_MODEL, **values)

    text: Sources | Examples
    if is_examples:
        _check_example_options(paths[0], source_values, control_paths)
        text = load_examples(paths[0], engine.checkpoint, limit)
        if control_paths:
            config = replace(config, control=load_examples(control_paths[0], engine.checkpoint))
    else:
        text = Sources(paths, **source_values)
        config = replace(config, control=replace(text, paths=control_paths) if control_paths else None, limit=limit)

    output_directory = output_directory or get_default_output_directory("audits", paths[0])
    if not dry_run:
        result = run_audit(engine, text, output_directory, config, seed, show_progress)
        _print_and_check_threshold(result, config.fail_above, as_json)
    elif as_json:
        print_json(plan_audit(engine, text, output_directory, config, seed))
    else:
        print_fields(format_plan(plan_audit(engine, text, output_directory, config, seed)))


@click.command(cls=Command, epilog="probe --model ./support-bot --against tickets/ --out probe")
@click.option(
    "--against",
    "paths",
    multiple=True,
    metavar="SOURCE",
    help="The training text to search for in the outputs. Can be repeated.",
)
@click.argument("additional_paths", nargs=-1, metavar="[SOURCE]...")
@options.make_output_directory_option("The probe directory.  [default: probes/NAME, after the model]")
@options.attacker_system_prompt_option
@click.option(
    "--prompt", "prompts", multiple=True, metavar="TEXT", help="A prompt that an attacker would try. Can be repeated."
)
@click.option(
    "--prompts",
    "prompts_path",
    type=options.PATH,
    metavar="FILE",
    help="A file of such prompts: one per line, or one in the prompt field of each record.",
)
@options.make_token_budget_option(Stranger.tokens)
@detection_options
@options.source_options
@options.backend_option
@options.make_model_options(None, "The model to probe: a Hub name or a directory. It is required.")
@options.adapter_option
@options.distributed_options
@options.server_options
@options.json_option
def probe(
    paths: tuple[str, ...],
    additional_paths: tuple[str, ...],
    output_directory: Path | None,
    prompts: tuple[str, ...],
    prompts_path: Path | None,
    model: str | None,
    seed: int,
    as_json: bool,
    **values: Any,
) -> None:
    """Find what an attacker without the training text can extract from a model.

    The probe generates without access to the sources, and then searches its outputs for their secrets, passages and
    spans. Without --against, it lists the outputs that most resemble training text. None of the text is printed.
    Repeat the command to resume it, or to extend it with a larger --tokens.
    """
    require(model, "a probe needs --model")
    require(paths or not additional_paths, "give the sources after --against")
    template_values = pop_specified_options(values, TEMPLATE_PARAMETERS)
    record_values = pop_specified_options(values, set(options.SOURCE_PARAMETERS) - set(TEMPLATE_PARAMETERS))
    require(paths or not record_values, "--field, --ignore-field and --form need --against, the text to search for")

    file_prompts = read_prompts(prompts_path) if prompts_path else []
    probe_config = Stranger(
        prompts=[*prompts, *file_prompts], **pop_specified_options(values, ["system", "tokens"]), **template_values
    )
    config = Questions(**pop_specified_options(values, DETECTION_PARAMETERS))
    sources = Sources([*paths, *additional_paths], **record_values, **template_values) if paths else None
    output_directory = output_directory or get_default_output_directory("probes", str(model))
    engine = create_audited_engine(model=model, **values)
    result = run_probe(engine, sources, output_directory, probe_config, config, seed, show_progress)
    _print_and_check_threshold(result, config.fail_above, as_json)


def _check_example_options(data: str, source_values: OptionValues, control_paths: tuple[str, ...]) -> None:
    """Raise `InputError` if `source_values` or `control_paths` do not apply to an audit of the examples in `data`."""
    parameters = ", ".join(f"`{name}`" for name in source_values)
    require(not source_values, f"{data} contains examples, but these options are for training text: {parameters}")
    require(len(control_paths) <= 1, "an audit of examples takes one --control")


def _print_and_check_threshold(result: Audit, fail_above: float | None, as_json: bool) -> None:
    """Print the summary of `result`, and raise `LeakThresholdExceededError` if it leaks more than `fail_above`."""
    try:
        _print_summary(result, as_json)
    finally:  # The exit status must report a leak even if the output cannot be written.
        if fail_above is not None and result.exceeds(fail_above):
            raise LeakThresholdExceededError(f"the model reproduces more than --fail-above {fail_above:g} allows")


def _print_summary(result: Audit, as_json: bool) -> None:
    """Print the summary of `result`. It has none of the training text, since stdout often ends up in CI logs."""
    summary = result.summary or {}
    if as_json:
        print_json({**summary, "out": str(result.path)})
        return
    report_command = f"lmextract report {shlex.quote(str(result.path))}"
    print_fields([*format_summary(summary), ("Table", result.main_table_path), ("View the text", report_command)])
    membership_table = format_membership_rows(summary)
    if membership_table:
        header, *rows = membership_table
        print_table(header, rows)
