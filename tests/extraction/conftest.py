import pytest


@pytest.fixture
def run_successfully(run_cli):
    """Run a command line, assert that it succeeds, and return its stdout and stderr."""

    def run_command(command):
        status, stdout, stderr = run_cli(command)
        assert status == 0, stderr
        return stdout, stderr

    return run_command


@pytest.fixture
def run_rejected(run_cli):
    """Run a command line, assert that it rejects its input, and return its stderr."""

    def run_command(command):
        status, _, stderr = run_cli(command)
        assert status == 2, stderr
        return stderr

    return run_command
