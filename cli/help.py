"""Self-contained `--help` pages, with options in sections, the definition of DATA, and an example."""

from collections.abc import Mapping

import click

DATA_HELP = (
    "DATA is a set of examples, each with a prefix and optionally its true suffix. It can be a split of the challenge"
    " (train, val or test), an x_prefix.npy file of token ids, or a JSON Lines, CSV or Parquet file with the fields"
    " prefix and suffix. It can end with a slice, as in 'train[-1000:]'."
)
DEFAULT_SECTION = "Options"
# The options in each section, by their first name. All others are in `DEFAULT_SECTION`, which comes first.
OPTION_SECTIONS = {
    "Training text": "--field --ignore-field --form --chat-template --template-arg",
    "Prompts": "--system --prompt --prompts",
    "Detection": "--secrets --pattern --values --ner --min-tokens --min-span-bits --allow",
    "CI gate": "--fail-above --fail-on-new --allow-skipped",
    "Further analysis": "--control --reference --near-verbatim --near-draws --exposure --decoys",
    "Decoding": "--strategy --candidates --keep --stop-at-end --top-k --top-p --temperature --alpha"
    " --score-temperature --beams --floor --gap",
    "Ranking": "--train --classifier --text-features --time-budget --ranker --trust --known-text",
    "Model and device": "--model --adapter --device --dtype --memory --backend --workers --cluster",
    "Server": "--server --server-model --concurrency --allow-http",
}
SECTION_BY_OPTION = {option: title for title, options in OPTION_SECTIONS.items() for option in options.split()}


class Command(click.Command):
    """A command whose help groups its options. Its `epilog` is an example command line, without the program name."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the options to `formatter`, grouped by `OPTION_SECTIONS`."""
        records_by_section: dict[str, list[tuple[str, str]]] = {
            title: [] for title in (DEFAULT_SECTION, *OPTION_SECTIONS)
        }
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx) if isinstance(parameter, click.Option) else None
            if record:
                records_by_section[SECTION_BY_OPTION.get(parameter.opts[0], DEFAULT_SECTION)].append(record)
        for title, records in records_by_section.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the definition of DATA to `formatter` if the page mentions it, and then the example."""
        if "DATA" in formatter.getvalue():
            formatter.write_paragraph()
            formatter.write_text(DATA_HELP)
        with formatter.section("Example"):
            formatter.write(f"  lmextract {self.epilog}\n")


class Group(click.Group):
    command_class = Command


def format_choices(descriptions: Mapping[str, str]) -> str:
    """Return help text with one paragraph for each choice in `descriptions`."""
    return "".join(f"\n\n{choice}: {description}" for choice, description in descriptions.items())
