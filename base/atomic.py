"""Atomic file writes: a file is complete or absent, even if the process is killed."""

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from .errors import wrap_errors

TEMPORARY_SUFFIX = ".draft"  # Stored directories may hold leftovers with this suffix.


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block succeeds.

    Only its owner may read the file, since nearly all outputs hold private text. Each writer has a separate temporary
    file. Its name starts with a dot, so readers skip one that a killed process left behind.
    """
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}-{secrets.token_hex(4)}{TEMPORARY_SUFFIX}")
    with wrap_errors(f"cannot write {path}", OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        _remove_stale_temporary_files(path)
        try:
            with open(temporary_path, "xb", opener=partial(os.open, mode=0o600)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _remove_stale_temporary_files(path: Path) -> None:
    """Delete the temporary files for `path` whose writing process no longer exists."""
    for temporary_path in path.parent.glob(f".{glob.escape(path.name)}.*-*{TEMPORARY_SUFFIX}"):
        import psutil

        writer_pid = temporary_path.suffixes[-2][1:].partition("-")[0]
        if writer_pid.isdecimal() and not psutil.pid_exists(int(writer_pid)):
            temporary_path.unlink(missing_ok=True)
