"""The command `scrub`."""

from pathlib import Path
from typing import Any

import click

from lmextract.audit import scrub as scrub_sources
from lmextract.data import Sources

from .. import options
from ..console import print_fields, print_json
from ..help import Command
from ..option_values import pop_specified_options, select_specified_options


@click.command(cls=Command, epilog="scrub tickets/ --audit audit --deduplicate --out clean")
@click.argument("paths", nargs=-1, required=True, metavar="SOURCE...")
@click.option(
    "--out", "output_directory", type=options.PATH, required=True, metavar="DIR", help="A new or empty directory."
)
@click.option(
    "--audit",
    type=options.PATH,
    metavar="DIR",
    help="Also replace the secrets, spans and passages of this audit or probe of the same sources.",
)
@click.option("--mask", is_flag=True, help="Write the kind, such as [EMAIL], instead of a random value of that format.")
@click.option("--deduplicate", is_flag=True, help="Drop each record that equals an earlier one, apart from its ids.")
@options.detector_options
@click.option("--field", metavar="NAME", help="The --field of the audit. All fields are scrubbed in any case.")
@click.option(
    "--ignore-field", "ignore_fields", multiple=True, metavar="NAME", help="Each --ignore-field of the audit."
)
@click.option(
    "--form",
    type=click.Choice(["whole", "lines"]),
    help="With lines, each line of a text file is a record. With whole, a text file is never read as JSON.",
)
@options.json_option
def scrub(paths: tuple[str, ...], output_directory: Path, as_json: bool, **option_values: Any) -> None:
    """Write a copy of training data in which every detected value is replaced.

    Each SOURCE keeps its name, format and layout, and all other content is unchanged. A value has the same replacement
    in every record, derived from a random key that is not stored. No model is needed, and none of the text is printed.
    """
    sources = Sources(paths, **pop_specified_options(option_values, ["field", "ignore_fields", "form"]))
    summary = scrub_sources(sources, output_directory, **select_specified_options(option_values))
    if as_json:
        print_json(summary.to_json())
        return
    counts = ", ".join(f"{count:,} {kind}" for kind, count in summary.replacement_counts.most_common())
    fields: list[tuple[str, object]] = [
        ("Records", f"{summary.record_count:,} read, {summary.changed_record_count:,} changed"),
        ("Replaced", counts or "nothing"),
    ]
    if summary.finding_count is not None:
        fields.append(("Audit findings", f"{summary.finding_count:,} replaced"))
    if option_values["deduplicate"]:
        fields.append(("Duplicates", f"{summary.duplicate_count:,} dropped"))
    if summary.omitted_count:
        fields.append(("Not copied", f"{summary.omitted_count:,} hidden paths or dataset caches"))
    print_fields([*fields, ("Files", f"{summary.file_count:,} in {summary.path}")])
