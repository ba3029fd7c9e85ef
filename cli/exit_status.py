"""The exit statuses of the command, as documented in docs/commands.md."""

from enum import IntEnum


class ExitStatus(IntEnum):
    RUNTIME_FAILURE = 1
    INVALID_INPUT = 2
    LEAK_THRESHOLD_EXCEEDED = 3


class LeakThresholdExceededError(Exception):
    """The model leaks more than --fail-above or --fail-on-new allows."""
