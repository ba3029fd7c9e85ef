"""The package works when installed outside the checkout. Its dependencies come from this environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lmextract.attack import Audit, Run

ROOT = Path(__file__).parents[2]
PACKAGES = [marker.parent.name for marker in ROOT.glob("*/py.typed")]
OPTIONAL_MODULES = "peft", "dask", "distributed", "sentence_transformers", "vllm"
PIP = sys.executable, "-m", "pip", "--quiet"
OFFLINE_BUILD_OPTIONS = "--no-deps", "--no-build-isolation"


def run_process(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def read_package_files(directory):
    paths = (path for name in PACKAGES for path in (directory / name).rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(directory): path.read_bytes() for path in paths if path.is_file()}


@pytest.fixture(scope="module")
def installations(tmp_path_factory):
    """Return a directory in which the package is installed from a wheel into `wheel`, and from git into `git`."""
    directory = tmp_path_factory.mktemp("installations")
    repository = directory / "source"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test commit -m test"):
        run_process("git", *arguments.split(), cwd=repository)
    run_process(*PIP, "wheel", *OFFLINE_BUILD_OPTIONS, "--wheel-dir", directory, repository)
    requirements = {"wheel": next(directory.glob("*.whl")), "git": f"git+{repository.as_uri()}"}
    for name, requirement in requirements.items():
        run_process(*PIP, "install", *OFFLINE_BUILD_OPTIONS, "--target", directory / name, requirement)
    return directory


@pytest.mark.parametrize("method", ["wheel", "git"])
def test_installation_contains_all_source_files(installations, method):
    installed_directory = installations / method / "lmextract"
    assert {path.name for path in installed_directory.iterdir()} == set(PACKAGES)
    assert read_package_files(installed_directory) == read_package_files(ROOT)


@pytest.mark.usefixtures("hub_engine")
def test_installed_wheel_runs_demo_without_extras(installations, tmp_path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL_MODULES}))
from lmextract import cli
assert cli.__file__.startswith({str(installations / "wheel")!r})
cli.main(["demo", "--limit", "48"])
cli.main(["report", "runs/demo"])
"""
    variables = os.environ | {"PYTHONPATH": str(installations / "wheel")}
    stdout = run_process(sys.executable, "-c", code, cwd=tmp_path, env=variables)

    demo_directory = tmp_path / "runs/demo"
    assert "R@100" in stdout
    assert Run.open(demo_directory).score().any_guess_right > 0
    assert "Derivative Works" in "".join(Audit.open(demo_directory / "audit").table()["text"].to_pylist())
    assert (demo_directory / "report.html").exists()
    assert (demo_directory / "audit/report.html").exists()


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("tune {data}", "tuning"),
        ("run {data}[40:] --train {data}[:40] --recipe best", "tuning"),
        ("run {data} --workers 2", "dask"),
        ("audit {data} --cluster tcp://127.0.0.1:1", "dask"),
        pytest.param(
            "run {data} --backend vllm --strategy greedy",
            "vllm",
            marks=pytest.mark.skipif(sys.version_info >= (3, 15), reason="vLLM has no build for this Python"),
        ),
        ("run {data}[40:] --train {data}[:40] --classifier logistic --text-features mpnet", "embeddings"),
    ],
)
def test_missing_extra_names_install_command(
    run_cli, word_tokenizer_model, write_example_files, monkeypatch, command, extra
):
    monkeypatch.setattr("lmextract.base.errors.find_spec", lambda name: name not in OPTIONAL_MODULES)
    command = command.format(data=write_example_files(count=60))
    status, _, stderr = run_cli(f"{command} --model {word_tokenizer_model} --out out")
    assert status == 2
    assert stderr.endswith(f"pip install 'lmextract[{extra}]'\n")
    assert not Path("out").exists()
