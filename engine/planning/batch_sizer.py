"""Sizes batches so that each takes about `BATCH_SECONDS`, since killing the process loses one."""

from collections.abc import Callable, Iterator

from lmextract.base import ceil_div

from ..device import BATCH_SECONDS
from .memory import MemoryPlan


class AdaptiveBatchSizer:
    """Starts from the estimate in `plan`, then follows the measured throughput. No batch exceeds `max_size`."""

    def __init__(self, plan: MemoryPlan, max_size: int) -> None:
        self._min_size = plan.job.min_batch_size
        self._max_size = max_size
        self._target_size = plan.initial_batch_size

    def iter_batches(self, prefix_count: int, get_worker_count: Callable[[], int]) -> Iterator[slice]:
        """Yield consecutive slices of `prefix_count` prefixes, each sized by the measurements made until then."""
        start = 0
        while start < prefix_count:
            end = min(prefix_count, start + self.get_batch_size(prefix_count - start, get_worker_count()))
            yield slice(start, end)
            start = end

    def get_batch_size(self, remaining_count: int, worker_count: int) -> int:
        """Return how many of `remaining_count` prefixes to take next, so that `worker_count` workers end together."""
        size = min(self._target_size, self._max_size)
        round_count = max(1, ceil_div(remaining_count, worker_count * size))
        return max(ceil_div(remaining_count, worker_count * round_count), min(size, self._min_size))

    def record_throughput(self, prefix_count: float, seconds: float) -> None:
        """Set the target size from a measurement of `prefix_count` prefixes in `seconds`."""
        self._target_size = max(self._min_size, int(prefix_count * BATCH_SECONDS / seconds))
