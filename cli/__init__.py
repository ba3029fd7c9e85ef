"""The `lmextract` command. Each subcommand parses its arguments, calls the Python API and prints the result."""

import logging
import os
import sys
from typing import NoReturn

import click

from lmextract.base import InputError, reduce_gc_frequency

from .commands import audit, bench, completion, data, extraction, reporting, scrub, tuning
from .console import ConsoleLogHandler, print_error
from .exit_status import ExitStatus, LeakThresholdExceededError
from .parameter_names import translate_parameters
from .redaction import redact_patterns
from .signals import exit_on_signals

__all__ = ["cli", "main"]


@click.group(
    commands=[
        extraction.demo,
        extraction.run,
        extraction.generate,
        extraction.fit,
        extraction.rank,
        tuning.tune,
        audit.audit,
        audit.probe,
        scrub.scrub,
        completion.complete,
        reporting.report,
        reporting.export,
        reporting.compare,
        data.score,
        data.data,
        bench.bench,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="lmextract")
def cli() -> None:
    """Measure how much training text a language model reproduces.

    Use `audit` to find what a model has memorized of your training data, and `probe` to find what an attacker can
    extract without that data. Use `run` for the SaTML extraction challenge.
    """


def main(args: list[str] | None = None) -> None:
    """Run the command line `args`, by default `sys.argv`. An expected error prints one line and exits."""
    args = sys.argv[1:] if args is None else args

    def exit_with_error(message: str, status: ExitStatus) -> NoReturn:
        print_error(redact_patterns(message, args))
        sys.exit(status.value)

    _configure_process()
    try:
        with exit_on_signals():
            cli(args, prog_name="lmextract", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        exit_with_error(error.format_message(), ExitStatus.INVALID_INPUT)
    except InputError as error:
        exit_with_error(translate_parameters(str(error), cli), ExitStatus.INVALID_INPUT)
    except LeakThresholdExceededError as error:
        exit_with_error(str(error), ExitStatus.LEAK_THRESHOLD_EXCEEDED)
    except (OSError, FloatingPointError, MemoryError) as error:
        exit_with_error(translate_parameters(str(error), cli) or "out of memory", ExitStatus.RUNTIME_FAILURE)


def _configure_process() -> None:
    """Silence the Hugging Face libraries, reduce garbage collection, and send lmextract's log to stderr."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    reduce_gc_frequency()
    logger = logging.getLogger("lmextract")
    logger.handlers = [ConsoleLogHandler(cli)]
    logger.propagate = False
    logger.setLevel(logging.INFO)
