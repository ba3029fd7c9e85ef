import os
import subprocess
import sys
from pathlib import Path

import pytest

SINGLE_THREAD_VARIABLES = {"OMP_NUM_THREADS": "1", "NUMBA_THREADING_LAYER": "workqueue", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def run_with_kills(tmp_path):
    """Return a function that runs a command under kills, and once more into `tmp_path / "uninterrupted"`."""

    def run_command(kill_count, command):
        """Return the output directories that were finished by resuming."""
        arguments = [sys.executable, Path(__file__).with_name("run_with_kills.py"), str(kill_count), *command.split()]
        subprocess.run(arguments, cwd=tmp_path, env=os.environ | SINGLE_THREAD_VARIABLES, check=True, timeout=600)
        directories = list(tmp_path.glob("killed-*"))
        assert directories
        return directories

    return run_command
