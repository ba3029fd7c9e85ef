import json
from pathlib import Path

import pytest


@pytest.fixture
def run_benchmark(run_cli):
    """Return a function that runs `bench NAME OPTIONS`, checks its files, and returns its report, stdout and stderr."""

    def run_command(name, options):
        status, stdout, stderr = run_cli(f"bench {name} {options} --out out")
        assert status == 0, stderr
        assert Path(f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
        report = json.loads(Path(f"out/{name}.json").read_text())
        assert report["machine"]["threads"] > 0
        assert report["versions"]["torch"]
        return report, stdout, stderr

    return run_command
