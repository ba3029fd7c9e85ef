"""Translation of Python parameter names in messages to command-line options.

Code below `cli/` writes a parameter in backticks, with or without its value: `top_k` or `top_k=-1`.
"""

import re
from collections.abc import Iterator
from functools import cache

import click

# A message can also quote the user's file and field names, which must not change. So a reference must be a separate
# word, not part of a path or of a quoted string, and it must not follow a word that introduces a name in the data.
PARAMETER_REFERENCE = re.compile(
    r"""
    (?<![^\s(]) (?<!field\ ) (?<!column\ ) (?<!key\ )
    ` (?P<name>[a-z_]+) (?:=(?P<value>[^`\n]*))? `
    (?=[.,:;)]*(?:\s|$))
    """,
    re.VERBOSE,
)
# Parameters whose option has a different name.
OPTION_ALIASES = {
    "address": "cluster",
    "ignore_fields": "ignore_field",
    "known": "known_text",
    "output_directory": "out",
    "patterns": "pattern",
    "template_args": "template_arg",
}


def translate_parameters(message: str, root_command: click.Command) -> str:
    """Return `message` with each parameter that is an option of `root_command` or its subcommands in CLI syntax."""
    options = _collect_options(root_command)

    def format_option(reference: re.Match[str]) -> str:
        name, value = reference.group("name", "value")
        option_name = "--" + OPTION_ALIASES.get(name, name).replace("_", "-")
        if option_name not in options:
            return reference[0]
        is_flag = options[option_name].is_flag
        if value is None or (is_flag and value == "True"):
            return option_name
        if value == "None" or (is_flag and value == "False"):
            return f"no {option_name}"
        return f"{option_name} {value}"

    return PARAMETER_REFERENCE.sub(format_option, message)


@cache
def _collect_options(root_command: click.Command) -> dict[str, click.Option]:
    """Return the options of `root_command` and of all its subcommands, by each of their names."""
    return {
        name: parameter
        for command in _walk_commands(root_command)
        for parameter in command.params
        if isinstance(parameter, click.Option)
        for name in parameter.opts
    }


def _walk_commands(command: click.Command) -> Iterator[click.Command]:
    """Yield `command` and all its subcommands, recursively."""
    yield command
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            yield from _walk_commands(subcommand)
