"""The commands `report`, `export` and `compare`."""

from pathlib import Path

import click

from lmextract import reporting
from lmextract.reporting.html import write_report
from lmextract.reporting.text_summary import format_count

from .. import options
from ..console import print_fields, print_json
from ..exit_status import LeakThresholdExceededError
from ..help import Command

directory_argument = click.argument("directory", type=options.PATH, metavar="DIR")


@click.command(cls=Command, epilog="report audit")
@directory_argument
@click.option("--redact", is_flag=True, help="Write DIR/report-redacted.html, which has none of the text, for sharing.")
def report(directory: Path, redact: bool) -> None:
    """Write DIR/report.html, a self-contained page for the audit, probe or run in DIR."""
    print_fields([("Report", write_report(directory, redact))])


@click.command(cls=Command, epilog="export audit --records --out remove.csv")
@directory_argument
@options.make_output_file_option("The output file, which must end in .csv, .jsonl, .parquet, .sarif or .xml.")
@click.option("--records", is_flag=True, help="List each record that contains a finding, so that you can remove it.")
def export(directory: Path, output_path: Path, records: bool) -> None:
    """Export the findings or the candidates in DIR, with their text.

    In CSV, a cell that a spreadsheet would evaluate as a formula is prefixed with an apostrophe. SARIF (.sarif) and
    JUnit (.xml) are for CI, and have locations but no text. LMEXTRACT_FINGERPRINT_KEY sets the key of their
    fingerprints.
    """
    row_count = reporting.export(directory, output_path, records)
    print_fields([("Written", f"{format_count(row_count, 'row')} to {output_path}")])


@click.command(cls=Command, epilog="compare audits/old audits/new --fail-on-new")
@click.argument("before", type=options.PATH, metavar="A")
@click.argument("after", type=options.PATH, metavar="B")
@click.option(
    "--fail-on-new",
    is_flag=True,
    help="Exit with status 3 if B has a result that A does not have. Exit with status 2 if B skipped some text, or if"
    " only one of them searched for some kind of finding.",
)
@click.option("--allow-skipped", is_flag=True, help="Apply --fail-on-new even if B skipped some text.")
@options.json_option
def compare(before: Path, after: Path, fail_on_new: bool, allow_skipped: bool, as_json: bool) -> None:
    """Compare two audits, probes or runs of the same text: what is new in B, what is only in A, and what is in both.

    None of the text is printed. The ids are those in the report of each directory.
    """
    comparison = reporting.compare(before, after)
    if fail_on_new:
        comparison.check_gate(allow_skipped)
    try:
        if as_json:
            print_json(comparison.summary)
        else:
            print_fields(reporting.format_comparison(comparison, before, after))
    finally:  # The exit status must report a leak even if the output cannot be written.
        if fail_on_new and comparison.new:
            raise LeakThresholdExceededError(
                f"{after} has {format_count(comparison.new, 'result')} that {before} does not"
            )
