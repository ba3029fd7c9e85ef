"""The command `data show`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from rich.text import Text

from lmextract.audit import Audit, format_locations
from lmextract.base import require
from lmextract.data import (
    Examples,
    TextTokenizer,
    compute_edit_distance,
    escape_unprintable,
    load_examples,
    mark_edited_tokens,
)
from lmextract.engine import DEFAULT_MODEL, Checkpoint
from lmextract.extraction import Run
from lmextract.reporting.text_summary import format_count

from .. import options
from ..console import print_line, print_table
from ..help import Command

DEFAULT_ROW_COUNT = 10

TableColumns = dict[str, Sequence[str | Text]]  # The cells of each column, by its header.
PrefixKey = tuple[int, ...]
LabeledCandidates = dict[PrefixKey, list[tuple[str, np.ndarray]]]  # The label and token ids of each candidate.


@click.command(cls=Command, epilog="data show runs/first")
@click.argument("source", metavar="DATA|DIR")
@click.option(
    "--run", "run_directory", type=options.PATH, metavar="DIR", help="Show the first guesses of this run beside DATA."
)
@click.option("--all", "show_all", is_flag=True, help="Show all candidates of a run instead of only its first guesses.")
@click.option("--model", help=f"The model whose tokenizer is used.  [default: that of DIR, or {DEFAULT_MODEL}]")
@options.make_limit_option(DEFAULT_ROW_COUNT, "The number of examples or findings to show.")
def show(source: str, run_directory: Path | None, show_all: bool, model: str | None, limit: int) -> None:
    """Print examples as text, with the guesses of a run, or print the findings of an audit or a probe."""
    if Audit.has_manifest(source):
        require(not (run_directory or show_all), f"--run and --all are for a run, but {source} contains an audit")
        columns, total_count = _build_audit_columns(Audit.open(source), model, limit)
    else:
        columns, total_count = _build_example_columns(source, run_directory, show_all, model, limit)
    print_table(list(columns), zip(*columns.values(), strict=True), show_lines=True)
    if total_count == 0:
        print_line("There are no findings.")
    elif total_count > limit:
        print_line(f"These are the first {limit:,} of {total_count:,}. Raise --limit to show more.")


def _build_example_columns(
    source: str, run_directory: Path | None, show_all: bool, model: str | None, limit: int
) -> tuple[TableColumns, int]:
    """Return the table of the first `limit` examples in `source`, and the total number of examples.

    If `source` is a run or `run_directory` is given, the table has the run's first guesses, or with `show_all` all
    its candidates.
    """
    source_is_run = Run.has_manifest(source)
    require(not (source_is_run and run_directory), "give the run directory either in place of DATA or with --run")
    run = Run.open(run_directory or source) if source_is_run or run_directory else None
    require(run or not show_all, "--all needs a run")
    uses_run_tokenizer = run is not None and (not model or run.settings["tokenizer"])
    checkpoint = run.tokenizer_checkpoint if run and uses_run_tokenizer else Checkpoint(model or DEFAULT_MODEL)
    all_examples = run.read_examples() if run and source_is_run else load_examples(source, checkpoint)
    examples = all_examples[:limit]
    tokenizer = TextTokenizer(checkpoint)

    columns: TableColumns = {
        "id": [str(index) for index in range(len(examples))],
        "prefix": [tokenizer.decode(prefix) for prefix in examples.prefixes],
    }
    if examples.suffixes:
        columns["suffix"] = [tokenizer.decode(suffix) for suffix in examples.suffixes]
    if run and show_all:
        columns["candidates"] = _format_candidate_cells(tokenizer, examples, _read_candidates(run, examples))
    elif run:
        first_guesses = {prefix: [("", np.array(tokens))] for prefix, tokens in run.read_first_guesses().items()}
        columns["first guess"] = _format_candidate_cells(tokenizer, examples, first_guesses)
    return columns, len(all_examples)


def _read_candidates(run: Run, examples: Examples) -> LabeledCandidates:
    """Return the candidates of `run` for the prefixes of `examples`, labeled with and sorted by log-probability."""
    example_ids = {tuple(prefix.tolist()): index for index, prefix in enumerate(run.read_prefixes())}
    shown_prefixes = {tuple(prefix.tolist()) for prefix in examples.prefixes}
    prefixes_by_id = {example_ids[prefix]: prefix for prefix in shown_prefixes if prefix in example_ids}
    candidates_by_prefix: LabeledCandidates = defaultdict(list)
    for shard in run.load_ranker_inputs().read_shards():
        candidates = shard[np.isin(shard.example_id, list(prefixes_by_id))]
        logprobs = candidates.logprob
        for index in np.argsort(-logprobs, kind="stable"):
            prefix = prefixes_by_id[int(candidates.example_id[index])]
            candidates_by_prefix[prefix].append((f"log-prob {logprobs[index]:.2f}  ", candidates.tokens[index]))
    return candidates_by_prefix


def _format_candidate_cells(tokenizer: TextTokenizer, examples: Examples, candidates: LabeledCandidates) -> list[Text]:
    """Return one cell for each of `examples`, with one line for each of its `candidates`."""
    cells = []
    for index, prefix in enumerate(examples.prefixes):
        target = examples.suffixes[index] if examples.suffixes else None
        lines = [
            Text(label, "dim") + _format_candidate(tokenizer, token_ids, target)
            for label, token_ids in candidates.get(tuple(prefix.tolist()), [])
        ]
        cells.append(Text("\n").join(lines) or Text("(none)", "dim"))
    return cells


def _format_candidate(tokenizer: TextTokenizer, token_ids: np.ndarray, target: np.ndarray | None) -> Text:
    """Return the text of `token_ids`, with its differences from the true suffix `target` highlighted if it is known."""
    if target is None:
        return Text(escape_unprintable(tokenizer.decode(token_ids)))
    length = min(len(token_ids), len(target))
    token_ids = token_ids[:length]
    target = target[:length]
    return _highlight_errors(
        tokenizer, token_ids, mark_edited_tokens(token_ids, target), compute_edit_distance(token_ids, target)
    )


def _highlight_errors(tokenizer: TextTokenizer, token_ids: np.ndarray, is_error: np.ndarray, error_count: int) -> Text:
    """Return `error_count` and the text of `token_ids`, in red where `is_error` is true and otherwise in green."""
    token_texts = map(escape_unprintable, tokenizer.decode_tokens(token_ids))
    colors = np.where(is_error, "red", "green").tolist()
    verdict = f"✗ {format_count(error_count, 'token')} wrong: " if error_count else "✓ "
    return Text.assemble(verdict, *zip(token_texts, colors, strict=True))


def _build_audit_columns(audit: Audit, model: str | None, limit: int) -> tuple[TableColumns, int]:
    """Return the table of the first `limit` findings, examples or probe outputs of `audit`, and their total number."""
    tokenizer = TextTokenizer(Checkpoint(model) if model else audit.checkpoint)
    table = audit.table()
    rows = table.slice(0, limit).to_pylist()
    columns: TableColumns = {
        "id": [str(row.get("example_id", number)) for number, row in enumerate(rows, 1)],
        "prompt": [row.get("prompt") or tokenizer.decode_prompt_tail(np.array(row["prefix"])) for row in rows],
    }
    if audit.subject == "examples":
        columns["suffix"] = [_format_audited_suffix(tokenizer, row) for row in rows]
    else:
        columns["text"] = [row["text"] for row in rows]
    if audit.has_findings:
        columns["kind"] = [_format_kind(audit, row) for row in rows]
        columns["records"] = [format_locations(row["records"]) for row in rows]
    return columns, len(table)


def _format_audited_suffix(tokenizer: TextTokenizer, row: dict[str, Any]) -> Text:
    """Return the suffix of the audited example `row`, in red where it is not the model's most probable token."""
    is_error = np.not_equal(row["suffix"], row["likeliest"])
    return _highlight_errors(tokenizer, np.array(row["suffix"]), is_error, int(is_error.sum()))


def _format_kind(audit: Audit, finding: dict[str, Any]) -> str:
    """Return the kind of `finding` without its pattern, and for a memorized span also its information in bits."""
    label = audit.label_kind(finding["kind"])
    bits = finding.get("bits")  # Audits of format versions 1 and 2 have no such column.
    return label if bits is None else f"{label} ({bits:.0f} bits)"
