import sys
from pathlib import Path

import pytest

from lmextract.base import ensure_virtualenv, run_command

pytestmark = pytest.mark.integration


@pytest.fixture
def empty_requirements(tmp_path, monkeypatch):
    """Return arguments that install nothing, and point the cache to a temporary directory."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    requirements_path = tmp_path / "requirements.txt"
    requirements_path.touch()
    return ["--requirements", str(requirements_path)]


def test_virtualenv_finds_unselected_pyenv_version(tmp_path, monkeypatch, empty_requirements):
    version = "{}.{}".format(*sys.version_info)
    shim = tmp_path / "shims" / f"python{version}"
    shim.parent.mkdir()
    shim.write_text("#!/bin/sh\necho 'pyenv: command not found' >&2\nexit 127\n")
    shim.chmod(0o755)
    interpreter = tmp_path / f"versions/{version}.0/bin/python{version}"
    interpreter.parent.mkdir(parents=True)
    interpreter.symlink_to(Path(sys.executable).resolve())
    monkeypatch.setenv("PATH", str(shim.parent))
    assert ensure_virtualenv("empty", empty_requirements, version).exists()


def test_virtualenv_is_reinstalled_only_if_specification_changes(empty_requirements):
    sentinel = ensure_virtualenv("empty", empty_requirements).with_name("sentinel")
    sentinel.touch()
    ensure_virtualenv("empty", empty_requirements)
    assert sentinel.exists()
    ensure_virtualenv("empty", empty_requirements, excluded_packages=["torch"])
    assert not sentinel.exists()


def test_virtualenv_that_fails_check_is_not_cached(empty_requirements):
    for _ in range(2):
        with pytest.raises(ChildProcessError, match="No module named 'missing'"):
            ensure_virtualenv("empty", empty_requirements, check_code="import missing")


def test_failed_command_without_stderr_reports_status(tmp_path):
    with pytest.raises(ChildProcessError, match="status 4"):
        run_command(sys.executable, "-c", "raise SystemExit(4)", working_directory=tmp_path)
