"""Regular expressions from the user. A pattern may be the secret itself, so no message prints one."""

import time

import regex

from lmextract.base import InputError

from .rules import Match, get_secret_span

MAX_TIME_BUDGET_SECONDS = 3.0
SECONDS_PER_CHARACTER = 5e-6  # Each text adds this much to a pattern's time budget.
CALL_OVERHEAD_CHARACTERS = 100


class UserPattern:
    """A compiled `pattern` with a time budget that stops catastrophic backtracking.

    Its matches have the given `kind`, and messages refer to it by `description`.
    """

    def __init__(self, pattern: str, kind: str, description: str) -> None:
        self.kind = kind
        self.description = description
        self.has_matched = False
        self._time_budget = MAX_TIME_BUDGET_SECONDS
        try:
            self._compiled = regex.compile(pattern)
        except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
            position = getattr(error, "pos", None)  # The library's message can quote the pattern.
            location = "" if position is None else f" (error at character {position})"
            raise InputError(f"{description} is not a valid regular expression{location}") from None

    def find_matches(self, text: str) -> list[Match]:
        """Return the non-empty matches in `text`. Raise InputError if the search exceeds the time budget."""
        timeout = self._time_budget + SECONDS_PER_CHARACTER * (len(text) + CALL_OVERHEAD_CHARACTERS)
        start_time = time.thread_time()
        try:
            spans = list(map(get_secret_span, self._compiled.finditer(text, timeout=timeout)))
        except TimeoutError:
            raise InputError(
                f"{self.description} timed out because it backtracks; bound its quantifiers and do not nest them"
            ) from None
        elapsed = time.thread_time() - start_time
        self._time_budget = max(0.0, min(MAX_TIME_BUDGET_SECONDS, timeout - elapsed))

        matches = [Match(start, end, self.kind) for start, end in spans if start < end]
        self.has_matched |= bool(matches)
        return matches
