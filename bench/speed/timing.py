"""Wall-clock timing of functions in this process."""

import time
from collections.abc import Callable


def measure_seconds(function: Callable[[], object]) -> float:
    """Call `function` once, and return the elapsed seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
