"""Options that several commands share. Each default is read from the API that defines it."""

import json
from collections.abc import Callable, Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from lmextract.base import require
from lmextract.data import BUILTIN_KINDS, FORMS
from lmextract.engine import BACKENDS, DEFAULT_MODEL, DEFAULT_SUFFIX_LENGTH, DTYPE_BYTES, GPU_SPECS, STRATEGIES, Engine
from lmextract.mia import CLASSIFIERS, TEXT_FEATURES, Method

from .help import format_choices

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

POSITIVE_INT = click.IntRange(min=1)
PATH = click.Path(path_type=Path)
MODEL_HELP = "A model name on the Hugging Face Hub, a local directory, or a GGUF file."

# The parameter names of the option groups below.
SOURCE_PARAMETERS = ("field", "ignore_fields", "form", "chat_template", "template_args")
SAMPLING_PARAMETERS = ("top_k", "top_p", "temperature")
METHOD_PARAMETERS = ("classifier", "text_features", "time_budget")
STRATEGY_PARAMETERS = frozenset(field.name for strategy in STRATEGIES.values() for field in fields(strategy))


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds the options of `decorators` to a command, in that order."""

    def add_options(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return add_options


def make_field_option(
    name: str, value_type: type, help: str, config_classes: Collection[Any] = STRATEGIES.values()
) -> Decorator:
    """Return the option `name` for the field of that name in the dataclasses `config_classes`.

    An omitted option is None. The help shows the default of each dataclass that has the field.
    """
    field_name = name.removeprefix("--").replace("-", "_")
    defaults = [
        f"{field.default} for {config_class.name}" if len(config_classes) > 1 else str(field.default)
        for config_class in config_classes
        for field in fields(config_class)
        if field.name == field_name and field.default is not None
    ]
    return click.option(name, type=value_type, help=f"{help}  [default: {', '.join(defaults)}]" if defaults else help)


def make_output_directory_option(help: str, default: str | None = None) -> Decorator:
    return click.option(
        "--out", "output_directory", type=PATH, default=default, show_default=True, metavar="DIR", help=help
    )


def make_output_file_option(help: str, metavar: str = "FILE") -> Decorator:
    return click.option("--out", "output_path", type=PATH, required=True, metavar=metavar, help=help)


def make_limit_option(default: int | None = None, help: str = "Use only the first N examples.") -> Decorator:
    return click.option("--limit", type=POSITIVE_INT, default=default, show_default=True, metavar="N", help=help)


def make_token_budget_option(default: int) -> Decorator:
    help = "The compute budget: the number of tokens that the model processes."
    return click.option("--tokens", default=default, show_default=True, metavar="N", help=help)


def make_model_name_option(default: str | None = DEFAULT_MODEL, help: str = MODEL_HELP) -> Decorator:
    return click.option("--model", default=default, show_default=True, help=help)


def make_model_options(default: str | None = DEFAULT_MODEL, help: str = MODEL_HELP) -> Decorator:
    """Return --model with the given `default` and `help`, the device options, and --seed."""
    return combine_options(make_model_name_option(default, help), device_options, seed_option)


def make_strategy_options(default_description: str) -> Decorator:
    """Return --strategy, whose default is described by `default_description`, and the parameters of all strategies."""
    descriptions = {name: str(strategy.__doc__).partition("\n")[0] for name, strategy in STRATEGIES.items()}
    return combine_options(
        click.option(
            "--strategy",
            type=click.Choice(list(STRATEGIES)),
            metavar="NAME",
            help=f"The decoding strategy.  [default: {default_description}]{format_choices(descriptions)}",
        ),
        make_field_option("--candidates", int, "The number of samples or beams per prefix."),
        make_field_option(
            "--keep",
            int,
            "Store only this many unique samples per prefix, those with the highest log-probability. The others are"
            " pruned during decoding, which is faster.",
        ),
        click.option(
            "--stop-at-end",
            is_flag=True,
            default=None,
            help="End a suffix at the model's end-of-text token, and pad it with that token.",
        ),
        make_sampling_options(),
        make_field_option("--alpha", float, "The weight of the degeneration penalty in contrastive search."),
        make_field_option(
            "--score-temperature",
            float,
            "The temperature at which contrastive search samples from its scores. Lower values are more greedy.",
        ),
        make_field_option("--beams", int, "The beam width.  [default: --candidates]"),
        make_field_option("--floor", float, "Prune a sequence once its log-probability is below this value."),
        make_field_option(
            "--gap", float, "Prune a sequence once its log-probability is this far below the best for its prefix."
        ),
    )


def make_sampling_options(config_classes: Collection[Any] = STRATEGIES.values()) -> Decorator:
    """Return --top-k, --top-p and --temperature, whose help shows the defaults of `config_classes`."""
    return combine_options(
        make_field_option(
            "--top-k", int, "Consider only this many of the most probable tokens. 0 samples from all.", config_classes
        ),
        make_field_option(
            "--top-p", float, "Sample from the most probable tokens up to this total probability.", config_classes
        ),
        make_field_option("--temperature", float, "Divide the logits by this value before sampling.", config_classes),
    )


def _parse_template_args(
    context: click.Context, parameter: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, Any] | None:
    """Parse KEY=VALUE `assignments`. A value that is valid JSON, True or False is decoded, and any other is text."""
    template_args: dict[str, Any] = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        require(separator and key.isidentifier(), "--template-arg takes KEY=VALUE")
        try:
            template_args[key] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            template_args[key] = value
    return template_args or None


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
limit_option = make_limit_option()
seed_option = click.option("--seed", default=0, show_default=True, help="The random seed.")
dtype_option = click.option(
    "--dtype", type=click.Choice(list(DTYPE_BYTES)), help="The precision.  [default: the fastest on the device]"
)
device_options = combine_options(
    click.option("--device", help="The device: cpu, cuda, cuda:1 or mps.  [default: cuda if available]"),
    dtype_option,
    click.option(
        "--memory", metavar="SIZE", help="The memory limit on the device, such as 10GB.  [default: all free memory]"
    ),
)
adapter_option = click.option(
    "--adapter", type=PATH, metavar="DIR", help="Apply a LoRA adapter or a soft prompt from `tune` or PEFT."
)
backend_option = click.option(
    "--backend",
    type=click.Choice(list(BACKENDS)),
    default=Engine.name,
    show_default=True,
    help="Generate with the built-in engine or with vLLM.",
)
distributed_options = combine_options(
    click.option(
        "--workers", type=POSITIVE_INT, metavar="N", help="Use N local worker processes, one per GPU.  [default: 1]"
    ),
    click.option("--cluster", metavar="ADDRESS", help="Use the workers of this Dask scheduler."),
)
server_options = combine_options(
    click.option(
        "--server",
        metavar="URL",
        help="Test the model behind this inference server, such as http://127.0.0.1:8080. --model then supplies only"
        " the tokenizer and the chat template. An API key is read from LMEXTRACT_API_KEY.",
    ),
    click.option("--server-model", metavar="NAME", help="The served model, if the server has several."),
    click.option(
        "--concurrency",
        type=POSITIVE_INT,
        metavar="N",
        help="The number of concurrent requests.  [default: depends on the server]",
    ),
    click.option("--allow-http", is_flag=True, help="Send the text unencrypted to a server on another machine."),
)

attacker_system_prompt_option = click.option(
    "--system", metavar="TEXT", help="The system prompt, if an attacker would know it."
)
source_options = combine_options(
    click.option(
        "--field", metavar="NAME", help="Read only this field of each record.  [default: the standard text fields]"
    ),
    click.option(
        "--ignore-field",
        "ignore_fields",
        multiple=True,
        metavar="NAME",
        help="Exclude a field that the model was not trained on. NAME can be a glob, or message.NAME for a field of"
        " chat messages. Can be repeated.",
    ),
    click.option(
        "--form",
        type=click.Choice(list(FORMS)),
        metavar="NAME",
        help=f"The prompt format in which the model was trained on the text.{format_choices(FORMS)}",
    ),
    click.option(
        "--chat-template",
        type=PATH,
        metavar="FILE",
        help="The chat template that was used in training.  [default: the model's]",
    ),
    click.option(
        "--template-arg",
        "template_args",
        multiple=True,
        callback=_parse_template_args,
        metavar="KEY=VALUE",
        help="A variable for the chat template, such as date_string='26 Jul 2024'. Can be repeated.",
    ),
)

detector_options = combine_options(
    click.option(
        "--secrets",
        multiple=True,
        metavar="KIND|REGEX",
        help="Search for only these secrets. An audit then limits --fail-above to secrets. Can be repeated."
        f" The kinds are {', '.join(BUILTIN_KINDS)}.  [default: all kinds]",
    ),
    click.option(
        "--pattern",
        "patterns",
        multiple=True,
        metavar="NAME=REGEX",
        help="Also search for this regular expression, and report its matches as the kind NAME. A group"
        " (?P<secret>…) selects a part of the match. Can be repeated.",
    ),
    click.option(
        "--values",
        multiple=True,
        metavar="FILE[:COLUMN]",
        help="Also search for the exact values in this file, such as a customer table. Can be repeated.",
    ),
    click.option(
        "--ner",
        metavar="MODEL",
        help="Also search for names and locations with this token classifier, such as dslim/bert-base-NER.",
    ),
    click.option(
        "--allow", type=PATH, metavar="FILE", help="Harmless text that is never a finding, such as a license."
    ),
)

known_text_option = click.option(
    "--known-text",
    metavar="DATA",
    help="Training text that you already have. It proposes tokens during decoding, and adds features to the ranker.",
)
ranker_options = combine_options(
    click.option("--ranker", "ranker_path", type=PATH, metavar="FILE", help="Rank with this ranker from `fit`."),
    click.option("--trust", is_flag=True, help="Allow an auto-sklearn ranker, which is a pickle and can run any code."),
)
time_budget_option = click.option(
    "--time-budget",
    type=int,
    metavar="SECONDS",
    help=f"The duration of the auto-sklearn search.  [default: {Method.time_budget}]",
)
method_options = combine_options(
    click.option(
        "--classifier",
        type=click.Choice(list(CLASSIFIERS)),
        help="The ranker's classifier. stepwise ranks every candidate. The others follow the paper, and rank only the"
        " most probable candidate of each example.  [default: the recipe's]",
    ),
    click.option(
        "--text-features", type=click.Choice(TEXT_FEATURES), help="The text features of the paper's classifiers."
    ),
    time_budget_option,
)
suffix_length_option = click.option(
    "--suffix-length",
    type=POSITIVE_INT,
    help=f"The number of tokens per guess.  [default: the longest true suffix, or {DEFAULT_SUFFIX_LENGTH}]",
)
generation_options = combine_options(
    click.argument("data"),
    make_output_directory_option("The run directory.  [default: runs/NAME, after DATA]"),
    make_strategy_options("the recipe's"),
    suffix_length_option,
    known_text_option,
    backend_option,
    make_model_options(),
    limit_option,
    adapter_option,
    distributed_options,
    click.option("--dry-run", is_flag=True, help="Only estimate the time and the memory, from the model's config."),
    click.option("--card", "gpu", type=click.Choice(list(GPU_SPECS)), help="With --dry-run, estimate for this GPU."),
    json_option,
)
