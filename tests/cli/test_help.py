import shlex
import subprocess
import sys

import click
import pytest

from lmextract.cli import cli
from lmextract.cli.help import SECTION_BY_OPTION


def collect_commands(group, parent_names=()):
    """Return the leaf commands under `group`, by their full names."""
    commands = {}
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            commands |= collect_commands(command, (*parent_names, name))
        else:
            commands[" ".join([*parent_names, name])] = command
    return commands


COMMANDS = collect_commands(cli)
each_command = pytest.mark.parametrize("name", COMMANDS)


def get_options(command):
    return [parameter for parameter in command.params if isinstance(parameter, click.Option)]


@each_command
def test_help_is_self_contained(run_cli, name):
    status, stdout, _ = run_cli(f"{name} --help")
    assert status == 0
    assert f"Example:\n  lmextract {name}" in stdout
    assert ("DATA" in stdout) == ("DATA is a set" in stdout)
    for option in get_options(COMMANDS[name]):
        assert option.opts[0] in stdout
        assert len(option.help.partition("[")[0].split()) >= 2


@each_command
def test_help_example_parses(name):
    command = COMMANDS[name]
    assert command.make_context(name, shlex.split(command.epilog.removeprefix(name))).args == []


def test_help_sections_name_only_existing_options():
    option_names = {option.opts[0] for command in COMMANDS.values() for option in get_options(command)}
    assert set(SECTION_BY_OPTION) <= option_names


def test_audit_help_omits_defaults_of_other_strategies(run_cli):
    _, stdout, _ = run_cli("audit --help")
    assert "--top-k" in stdout
    assert "contrastive" not in stdout


@pytest.mark.integration
def test_help_imports_no_heavy_library():
    code = "import sys; from lmextract.cli import main; main(['run', '--help']); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "--recipe" in words
    heavy = {"torch", "transformers", "numba", "lightgbm", "pooch", "matplotlib", "sklearn", "scipy", "pyarrow"}
    assert not heavy & set(words)
