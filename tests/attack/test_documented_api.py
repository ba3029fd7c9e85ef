"""The Python examples of the manual and of earlier releases run, with tiny models in place of hub models."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest

from lmextract.attack import Audit, Cluster, Run, Stranger, compare, complete, write_report
from lmextract.data import Sources
from lmextract.engine import Engine, Greedy, VllmEngine

PAGES = Path(__file__).parents[2] / "docs/python.md", Path(__file__).with_name("examples-0.2.0.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_examples_run(
    page, tiny_model_directory, byte_tokenizer_model, write_example_files, tmp_path, monkeypatch
):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    prefix_file = write_example_files(count=80)
    replacements = {
        "EleutherAI/gpt-neo-125m": tiny_model_directory,
        "HuggingFaceTB/SmolLM2-135M-Instruct": byte_tokenizer_model,
        "train[-1000:]": f"{prefix_file}[60:]",
        "train[:14000]": f"{prefix_file}[:60]",
    }
    for name, replacement in replacements.items():
        code = code.replace(name, str(replacement))
    monkeypatch.chdir(tmp_path)
    Path("tickets").mkdir()
    Path("tickets/a.txt").write_text("Your key is sk-0123456789.")

    exec(code, {})

    assert "sk-0123456789" in Audit.open("audits/python").table()["secret"].to_pylist()
    assert Run.open("runs/python").score().any_guess_right > 0


@pytest.mark.parametrize(
    ("function", "parameter_names"),
    [
        (Engine, "model device dtype memory adapter"),
        (VllmEngine, "model device dtype memory adapter"),
        (Engine.read, "self prefixes suffixes sampling"),
        (Engine.plan, "self prefixes strategy"),
        (Sources, "paths field form chat_template template_args"),
        (Stranger, "system prompts tokens chat_template template_args"),
        (compare, "before after"),
        (write_report, "folder redact"),
        (complete, "engine text strategy suffix_length seed"),
    ],
)
def test_released_signature_keeps_parameter_order(function, parameter_names):
    expected = parameter_names.split()
    assert list(inspect.signature(function).parameters)[: len(expected)] == expected


def test_cluster_keeps_released_keywords():
    assert {"workers", "address"} <= inspect.signature(Cluster).parameters.keys()


def test_engine_outputs_keep_released_attributes(engine):
    (batch,) = engine.generate([[1, 2]], Greedy(), 2)
    (scored,) = engine.read([[1, 2]], [[3, 4]])
    assert {"example_ids", "candidates", "work"} <= {field.name for field in fields(batch)}
    assert (scored.example_ids.tolist(), scored.lengths.tolist()) == ([0], [2])
    for name in ("logprob", "drawn", "standard", "likeliest"):
        assert len(getattr(scored.verdicts, name)) == 2
