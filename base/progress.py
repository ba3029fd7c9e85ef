"""The callback types through which a long job reports its progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

# Takes the increments since the last call: finished examples, which may be fractional, and computed tokens.
ProgressCallback = Callable[[float, int], None]
# Opens a progress display from a label, the total number of examples and the number that are already finished.
ProgressFactory = Callable[[str, int, int], AbstractContextManager[ProgressCallback]]


def ignore_progress(label: str, total: int, completed: int) -> AbstractContextManager[ProgressCallback]:
    """Return a progress context whose callback discards all updates."""
    return nullcontext(lambda example_count, token_count: None)
