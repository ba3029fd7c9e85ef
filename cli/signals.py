"""Prompt exit on SIGINT and SIGTERM."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from .console import print_error

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)  # Job schedulers send SIGTERM before they preempt a machine.
GRACE_PERIOD_SECONDS = 8
INTERRUPTED_MESSAGE = "interrupted; for a run, an audit, a probe or tuning, the same command resumes the work"


class _SignalInterrupt(BaseException):
    """Like `KeyboardInterrupt`, this is not caught by `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Unwind the block on one of `STOP_SIGNALS`, print one line, and exit with status 128 plus the signal number."""

    def raise_interrupt(signal_number: int, frame: FrameType | None) -> NoReturn:
        raise _SignalInterrupt(signal_number)

    wakeup_reader, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    message_printed = threading.Event()
    threading.Thread(target=_force_exit_after_signal, args=[wakeup_reader, message_printed], daemon=True).start()
    previous_wakeup_fd = signal.set_wakeup_fd(wakeup_writer.fileno())
    previous_handlers = {number: signal.signal(number, raise_interrupt) for number in STOP_SIGNALS}
    try:
        yield
    except _SignalInterrupt as interrupt:
        message_printed.set()
        print_error(INTERRUPTED_MESSAGE)
        sys.exit(128 + interrupt.signal_number)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(previous_wakeup_fd)
        wakeup_writer.close()


def _force_exit_after_signal(wakeup_reader: socket.socket, message_printed: threading.Event) -> None:
    """End the process `GRACE_PERIOD_SECONDS` after a stop signal arrives on `wakeup_reader`.

    A library may be running native code, swallow the exception, or be slow to shut down. Exiting without cleanup is
    safe because all files are written atomically.
    """
    with wakeup_reader:
        while data := wakeup_reader.recv(1):
            signal_number = data[0]
            if signal_number in STOP_SIGNALS:
                time.sleep(GRACE_PERIOD_SECONDS)
                if not message_printed.is_set():
                    print_error(INTERRUPTED_MESSAGE)
                os._exit(128 + signal_number)
