"""Removal of the user's regular expressions from error messages, since a pattern can contain a secret.

The library never prints a pattern. But a mistyped command line can pass one as the value of another option or as a
file name, and those are quoted in errors.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from lmextract.data import BUILTIN_KINDS

PATTERN_OPTIONS = ("--pattern", "--secrets")


def redact_patterns(message: str, args: Sequence[str]) -> str:
    """Return `message` with each of the command-line `args` that may be part of a pattern replaced by its position."""
    placeholders = {}
    for index, text in _find_pattern_arguments(args):
        # Errors print an argument verbatim, escaped by `repr`, or normalized as a path.
        for spelling in (text, repr(text)[1:-1], str(PurePath(text))):
            placeholders[spelling] = f"<argument {index + 1}>"
    if not placeholders:
        return message
    alternatives = "|".join(map(re.escape, sorted(placeholders, key=len, reverse=True)))
    whole_argument = rf"""(?<![^\s'"(/=])(?:{alternatives})(?![^\s'"):,;])"""
    return re.sub(whole_argument, lambda match: placeholders[match[0]], message)


def _find_pattern_arguments(args: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the index and text of each regular expression in `args`.

    The arguments that follow it up to the next option are included unless they are existing files, since the shell
    splits an unquoted pattern at its spaces.
    """
    follows_pattern = False
    for index, argument in enumerate(args):
        option, _, attached_value = argument.partition("=")
        if index and args[index - 1] in PATTERN_OPTIONS:
            text = argument
        elif option in PATTERN_OPTIONS:
            text = attached_value
        elif follows_pattern and not argument.startswith("--"):
            if argument.strip() and not os.path.exists(argument.partition("[")[0] or argument):
                yield index, argument
            continue
        else:
            text = ""
        follows_pattern = bool(text.strip()) and text not in BUILTIN_KINDS
        if follows_pattern:
            yield index, text
