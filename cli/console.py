"""Terminal output. Results go to stdout, and progress, log messages and errors go to stderr."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import IO

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from lmextract.base import ProgressCallback
from lmextract.data import escape_unprintable

from .parameter_names import translate_parameters

PROGRESS_LOG_INTERVAL_SECONDS = 30  # Used if stderr is not a terminal.
LABEL_WIDTH = 18
PIPE_TABLE_WIDTH = 120  # Used if stdout is not a terminal.


def print_line(text: str, to_stderr: bool = False) -> None:
    """Print `text` as one line, with its control characters escaped."""
    _write_line(escape_unprintable(text), to_stderr)


def print_error(message: str) -> None:
    """Print `message` to stderr as one line that starts with "error:"."""
    print_line(f"error: {' '.join(message.split())}", to_stderr=True)


def print_json(content: Mapping[str, object]) -> None:
    _write_line(json.dumps(content, indent=2))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Print each label and value in `fields` on one line, with the values aligned."""
    fields = list(fields)
    label_width = max([LABEL_WIDTH, *(len(label) for label, _ in fields)])
    for label, value in fields:
        print_line(f"{label:<{label_width}} {value}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str | Text]], show_lines: bool = False) -> None:
    """Print `rows` under `header`. Strings are escaped, and never interpreted as markup."""
    table = Table(*(Column(name, overflow="fold") for name in header), show_lines=show_lines)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(escape_unprintable(cell)) for cell in row))
    _BrokenPipeTolerantConsole(width=None if Console().is_terminal else PIPE_TABLE_WIDTH).print(table)


def format_duration(seconds: float) -> str:
    """Return `seconds` as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def show_progress(label: str, total: int, completed: int) -> Iterator[ProgressCallback]:
    """Yield a callback that advances the progress of `total` items, of which `completed` are already done.

    A terminal gets a progress bar, and any other stderr gets a line every `PROGRESS_LOG_INTERVAL_SECONDS`.
    """
    console = _BrokenPipeTolerantConsole(stderr=True)
    columns = [TextColumn(label), BarColumn(), TextColumn("{task.description}")]
    start_time = time.perf_counter()
    last_log_time = start_time
    total_token_count = 0

    # Batches finish in bursts, so the remaining time is estimated from all samples instead of the most recent ones.
    with Progress(*columns, console=console, refresh_per_second=2, speed_estimate_period=math.inf) as progress:
        task_id = progress.add_task("", total=total, completed=completed)
        progress.advance(task_id, 0)  # rich measures the speed from the first sample.
        (task,) = progress.tasks

        def advance_progress(item_count: float, token_count: int) -> None:
            nonlocal total_token_count, last_log_time
            total_token_count += token_count
            progress.advance(task_id, item_count)
            now = time.perf_counter()
            status = f"{task.completed:,.0f}/{total:,}  {total_token_count / (now - start_time):,.0f} tokens/s"
            remaining_seconds = task.time_remaining
            if remaining_seconds is not None:
                status += f"  {format_duration(remaining_seconds)} remaining"
            progress.update(task_id, description=status)
            if not console.is_terminal and now - last_log_time > PROGRESS_LOG_INTERVAL_SECONDS:
                last_log_time = now
                print_line(f"{label}  {status}", to_stderr=True)

        yield advance_progress


class ConsoleLogHandler(logging.Handler):
    """Prints log messages to stderr, with parameter names translated to the options of `root_command`."""

    def __init__(self, root_command: click.Command) -> None:
        super().__init__()
        self._root_command = root_command

    def emit(self, record: logging.LogRecord) -> None:
        print_line(translate_parameters(record.getMessage(), self._root_command), to_stderr=True)


class _BrokenPipeTolerantConsole(Console):
    """A console that discards its output after a broken pipe, where rich would exit."""

    def on_broken_pipe(self) -> None:
        _redirect_to_devnull(self.file)


def _write_line(text: str, to_stderr: bool = False) -> None:
    """Write `text` unescaped. A broken pipe is ignored, so that the command finishes and keeps its exit status."""
    try:
        click.echo(text, err=to_stderr)
    except OSError as error:
        _redirect_to_devnull(sys.stderr if to_stderr else sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise


def _redirect_to_devnull(stream: IO[str]) -> None:
    """Discard all further output to `stream`, so that Python does not fail again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
