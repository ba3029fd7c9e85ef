"""Cached virtual environments for libraries that cannot be installed beside lmextract."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

log = logging.getLogger(__name__)

UV_ERROR_PREFIX = "error: "


def get_cache_directory() -> Path:
    """Return the directory of lmextract in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lmextract")


def ensure_virtualenv(
    name: str,
    packages: Sequence[str],
    python: str = sys.executable,
    excluded_packages: Sequence[str] = (),
    check_code: str = "pass",
) -> Path:
    """Return the interpreter of the cached virtual environment `name`, and install it if it is missing or outdated.

    Args:
        name: The path of the environment, relative to the cache directory.
        packages: The requirements to install.
        python: The path of an interpreter, or a version such as "3.14", which uv finds or downloads.
        without: The names of dependencies that are not installed.
        check: Python code that must run without error in the new environment.

    Raises:
        OSError: The installation failed.
    """
    import filelock

    directory = get_cache_directory() / name
    interpreter = directory / "bin/python"
    marker_path = directory / "ready"  # Written last, so that an interrupted installation is repeated.
    specification = " ".join([python, *packages, "without", *excluded_packages])
    directory.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{directory}.lock"):
        is_installed = marker_path.exists() and interpreter.exists() and marker_path.read_text() == specification
        if not is_installed:
            log.info("Installing %s into %s. This is needed only once.", packages[0], directory)
            _install_virtualenv(directory, python, packages, excluded_packages)
            run_command(interpreter, "-I", "-c", check_code, working_directory=directory)
            marker_path.write_text(specification)
    return interpreter


def run_command(*command: str | Path, working_directory: Path, **variables: str) -> None:
    """Run `command` in the working directory `working_directory`, with `variables` added to its environment.

    If it fails, raise `ChildProcessError` with the line of its stderr that names the cause.
    """
    environment = os.environ | {"UV_NO_WRAP": "1"} | variables
    result = subprocess.run(
        command, cwd=working_directory, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"the process exited with status {result.returncode}"]
        # uv prints the cause first, after a prefix. Python prints it last.
        uv_errors = (line.removeprefix(UV_ERROR_PREFIX) for line in lines if line.startswith(UV_ERROR_PREFIX))
        raise ChildProcessError(next(uv_errors, lines[-1]))


def _install_virtualenv(
    directory: Path, python: str, packages: Sequence[str], excluded_packages: Sequence[str]
) -> None:
    """Replace `directory` with an environment of `python` that has `packages` but not `excluded_packages`."""
    from uv import find_uv_bin

    uv = [find_uv_bin(), "--quiet", "--color", "never"]
    search_path = os.pathsep.join(map(str, _iter_search_directories(python)))
    run_command(
        *uv,
        "venv",
        "--no-project",
        "--clear",
        "--python",
        python,
        directory,
        working_directory=directory.parent,
        PATH=search_path,
    )
    (directory / "excludes.txt").write_text("\n".join(excluded_packages))
    run_command(
        *uv,
        "pip",
        "install",
        "--python",
        directory,
        "--excludes",
        "excludes.txt",
        *packages,
        working_directory=directory,
    )


def _iter_search_directories(python_version: str) -> Iterator[Path]:
    """Yield the directories of `PATH`, with pyenv's shims replaced by its installations of `python_version`.

    A shim fails unless its Python version is currently selected.
    """
    for directory in map(Path, os.get_exec_path()):
        versions_directory = directory.parent / "versions"
        if directory.name == "shims" and versions_directory.is_dir():
            for installation in versions_directory.iterdir():
                if f"{installation.name}.".startswith(f"{python_version}."):
                    yield installation / "bin"
        else:
            yield directory
