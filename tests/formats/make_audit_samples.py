"""Write samples of the audit format to the new directory in `sys.argv[1]`, from the models and inputs in `v2`.

Run it when only the audit format gets a new version. Never regenerate released samples.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from lmextract.attack import Questions, Stranger, run_audit, run_probe
from lmextract.data import Sources, load_examples
from lmextract.engine import Engine

AUDIT_DIRECTORIES = "audit", "findings", "probe"


def write_audit_samples(examples, control_examples):
    """Write an audit of examples, one of sources and a probe, and return the values to read from them later."""
    engine = Engine("model", "cpu", "float32")
    examples_audit = run_audit(engine, examples, "audit", Questions(control=control_examples, near_draws=1))
    questions = Questions(
        control=Sources("controls.jsonl"), reference="model", secrets="..$", near_draws=1, min_tokens=3, decoys=10
    )
    sources_audit = run_audit(engine, Sources("texts.jsonl"), "findings", questions)
    probe_questions = Questions(secrets="..$", min_tokens=3)
    probe = run_probe(engine, Sources("texts.jsonl"), "probe", Stranger(tokens=300), probe_questions)
    return {
        "audit_logprobs": examples_audit.table()["logprob"].to_pylist(),
        "findings": sources_audit.table().to_pylist(),
        "probed": probe.table().to_pylist(),
    }


def write_span_sample():
    """Write a bfloat16 audit with spans, served sampling settings and float32 scores, and return its findings."""
    Path("chat-model/generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    audit = run_audit(
        Engine("chat-model", "cpu", "bfloat16"), Sources("chats.jsonl"), "spans", Questions(min_tokens=100)
    )
    return {"spans": audit.table().to_pylist()}


def remove_lock_files():
    for path in Path().rglob(".lock"):
        path.unlink()


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).absolute()
    output_directory.mkdir()
    with tempfile.TemporaryDirectory() as working_directory:
        shutil.copytree(Path(__file__).with_name("v2"), working_directory, dirs_exist_ok=True)
        os.chdir(working_directory)
        for name in AUDIT_DIRECTORIES:
            shutil.rmtree(name)
        Path.resolve = lambda path, strict=False: path  # The samples must not contain absolute paths.
        examples = load_examples("x_prefix.npy")
        expected = write_audit_samples(examples[:8], examples[8:16]) | write_span_sample()
        remove_lock_files()
        for name in (*AUDIT_DIRECTORIES, "spans"):
            shutil.copytree(name, output_directory / name)
    (output_directory / "expected.json").write_text(json.dumps(expected) + "\n")
