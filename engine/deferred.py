"""Cooperative waiting. Code that waits for the device is a generator, so the host can run another micro-batch."""

from collections.abc import Callable, Generator

type Deferred[Result] = Generator[None, None, Result]  # `yield from` returns the result.


def await_transfer[Result](wait_for_result: Callable[[], Result]) -> Deferred[Result]:
    """Yield to the other micro-batch once, then call `wait_for_result` to finish a copy from the device."""
    yield
    return wait_for_result()
