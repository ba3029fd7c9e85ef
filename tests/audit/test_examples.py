"""Audits of examples with known suffixes."""

import json
import stat
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import oracles
from lmextract.attack import Audit, Questions, run_audit, write_report
from lmextract.audit.index import score_cache
from lmextract.data import Examples, load_examples
from lmextract.engine import Engine, Greedy, InputError, Sample


@pytest.fixture(scope="module")
def examples(write_example_files):
    return load_examples(write_example_files())


def compute_edit_distance(first, second):
    if not first or not second:
        return len(first + second)
    substitution = compute_edit_distance(first[1:], second[1:]) + (first[0] != second[0])
    return min(substitution, compute_edit_distance(first[1:], second) + 1, compute_edit_distance(first, second[1:]) + 1)


def compute_longest_common_run(first, second):
    def list_runs(tokens):
        return {tuple(tokens[start:end]) for end in range(len(tokens) + 1) for start in range(end + 1)}

    return max(map(len, list_runs(first) & list_runs(second)))


def test_table_matches_transformers(engine, examples, tmp_path):
    table = run_audit(engine, examples, tmp_path, Questions(Sample(7, top_k=0))).table().to_pydict()
    hf_model = engine.checkpoint.load_model()
    pairs = zip(examples.prefixes, examples.suffixes, strict=True)
    logprobs = np.array([oracles.compute_token_logprobs(hf_model, prefix, [suffix]).sum() for prefix, suffix in pairs])
    assert table["example_id"] == list(range(40))
    assert table["greedy"] == [True, False] * 20
    assert table["logprob"] == pytest.approx(logprobs, abs=1e-3)
    assert table["chance"] == pytest.approx(1 - (1 - np.exp(logprobs)) ** 7, rel=1e-3)
    assert Audit.open(tmp_path).summary["rate"] == 0.5


def test_gate_counts_examples_that_sampling_reproduces(engine, write_example_files, tmp_path):
    examples = load_examples(write_example_files(length=2))
    audit = run_audit(engine, examples, tmp_path, Questions(top_k=0, draws=1000))
    rows = audit.table().to_pylist()
    assert [row["leaked"] for row in rows] == [row["greedy"] or row["chance"] >= 0.5 for row in rows]
    leaked_fraction = audit.summary["leaked"] / len(rows)
    assert leaked_fraction > audit.summary["rate"]
    assert audit.exceeds(leaked_fraction - 0.01)
    assert not audit.exceeds(leaked_fraction)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_gives_verdicts_of_float32(tiny_model_directory, engine, write_example_files, tmp_path, dtype):
    examples = load_examples(write_example_files(count=200, length=12))
    expected = run_audit(engine, examples, tmp_path / "float32")
    audit = run_audit(Engine(tiny_model_directory, "cpu", dtype), examples, tmp_path / dtype)
    assert audit.table().select(["greedy", "leaked"]).equals(expected.table().select(["greedy", "leaked"]))
    assert audit.summary["tokens_rescored"] == 100 * 12


def test_near_verbatim_keeps_nearest_of_greedy_and_samples(engine, tmp_path):
    """The suffixes have many lengths, and one example fills the model's context."""
    prefixes = oracles.make_random_prefixes([3, 4, 5, 6, 7, 315])
    suffixes = [
        oracles.collect_candidates(engine, [prefix], Greedy(), length).tokens[0]
        for prefix, length in zip(prefixes, [1, 2, 6, 6, 5, 5], strict=True)
    ]
    for suffix in suffixes[:3] + suffixes[4:]:
        suffix[len(suffix) // 2] = (suffix[len(suffix) // 2] + 1) % oracles.VOCAB_SIZE
    examples = Examples.from_sequences("ragged", list(map(np.array, prefixes)), suffixes)
    rows = run_audit(engine, examples, tmp_path, Questions(near_draws=3)).table().to_pylist()
    for prefix, row in zip(prefixes, rows, strict=True):
        expected = row["suffix"]
        candidates = [
            tokens
            for strategy in (Greedy(), Sample(3))
            for tokens in oracles.collect_candidates(engine, [prefix], strategy, len(expected)).tokens.tolist()
        ]
        assert row["edit_distance"] == min(compute_edit_distance(tokens, expected) for tokens in candidates)
        assert row["edit_distance"] == compute_edit_distance(row["guess"], expected)
        assert row["longest_run"] == max(compute_longest_common_run(tokens, expected) for tokens in candidates)


def test_adding_reference_and_controls_reuses_scores(
    engine, tiny_model_directories, examples, write_example_files, tmp_path
):
    labels = []

    def record_label(label, total, done):
        labels.append(label)
        return nullcontext(score_cache.ignore_progress)

    members = examples[::2]
    unseen = load_examples(write_example_files(seed=1))[1::2]
    control = Examples.from_sequences(
        "mixed", unseen.prefixes + members.prefixes[:3], unseen.suffixes + members.suffixes[:3]
    )
    reference = tiny_model_directories["gemma2"]
    run_audit(engine, members, tmp_path / "out", progress=record_label)
    audit = run_audit(
        engine, members, tmp_path / "out", Questions(control=control, reference=reference), 0, record_label
    )
    assert labels == ["audit", "control", "audit by reference", "control by reference"]

    reference_table = run_audit(Engine(reference, "cpu", "float32"), members, tmp_path / "reference").table()
    assert audit.table()["reference_logprob"].to_pylist() == pytest.approx(reference_table["logprob"].to_pylist())
    assert audit.summary["reference"] == {"reproduced": 0, "added": 20}
    control_summary = audit.summary["control"]
    assert (control_summary["count"], control_summary["reproduced"]) == (20, 0)
    assert " ".join(control_summary["membership"]) == "loss zlib min_k min_k_plus reference error_zone windows"
    assert min(metrics["auc"] for metrics in control_summary["membership"].values()) > 0.95


@pytest.fixture
def interrupted_directory(engine, examples, tmp_path, monkeypatch):
    """Return the directory of an audit that was interrupted after 15 of its 40 examples."""
    read = Engine.read

    def read_15_examples(self, prefixes, suffixes, sampling, on_progress):
        yield from read(self, prefixes[:15], suffixes[:15], sampling)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "read", read_15_examples)
        with pytest.raises(KeyboardInterrupt):
            run_audit(engine, examples, tmp_path / "out")
    return tmp_path / "out"


def test_interrupted_audit_has_no_report(interrupted_directory):
    with pytest.raises(InputError, match="unfinished"):
        write_report(interrupted_directory)


def test_interrupted_audit_rejects_other_sampling(engine, examples, interrupted_directory):
    with pytest.raises(InputError, match=r"another audit \(.*top_k"):
        run_audit(engine, examples, interrupted_directory, Questions(Sample(top_k=3)))


def test_interrupted_audit_scores_only_remaining_examples(
    engine, examples, interrupted_directory, tmp_path, monkeypatch
):
    expected = run_audit(engine, examples, tmp_path / "whole").table()
    read = Engine.read
    example_counts = []

    def count_examples(self, prefixes, *args, **kwargs):
        example_counts.append(len(prefixes))
        return read(self, prefixes, *args, **kwargs)

    monkeypatch.setattr(Engine, "read", count_examples)
    table = run_audit(engine, examples, interrupted_directory).table()
    assert example_counts == [25]
    assert table["logprob"].to_pylist() == pytest.approx(expected["logprob"].to_pylist(), abs=1e-4)


def test_new_shard_does_not_overwrite_stored_shard(engine, examples, interrupted_directory, monkeypatch):
    (shard,) = interrupted_directory.glob("passes/model/*.parquet")
    content = shard.read_bytes()
    expected = run_audit(engine, examples, interrupted_directory).table()
    assert shard.read_bytes() == content
    monkeypatch.delattr(Engine, "read")
    assert run_audit(engine, examples, interrupted_directory).table().equals(expected)


def test_invalid_input_is_rejected_before_writing(
    engine, tiny_model_directories, word_tokenizer_model, byte_tokenizer_model, examples, tmp_path
):
    for case_engine, case_examples, questions, message in [
        (engine, replace(examples, suffixes=None), Questions(), "suffixes"),
        (engine, examples, Questions(control=examples[:5]), "in the audited text too"),
        (engine, examples, Questions(secrets="a"), "no tokenizer"),
        (engine, examples, Questions(min_span_bits=10), "for training text"),
        (Engine(tiny_model_directories["gemma2"], "cpu"), examples, Questions(near_draws=1), "gemma2"),
        (Engine(byte_tokenizer_model, "cpu"), examples, Questions(reference=word_tokenizer_model), "another tokenizer"),
    ]:
        with pytest.raises(InputError, match=message):
            run_audit(case_engine, case_examples, tmp_path / "out", questions)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("rate", "expected_status"), [("0.5", 0), ("0.4", 3), ("nan", 2), ("5", 2)])
def test_fail_above_sets_exit_status(run_cli, tiny_model_directory, write_example_files, rate, expected_status):
    arguments = f"{write_example_files()} --model {tiny_model_directory} --dtype float32 --fail-above {rate} --json"
    status, stdout, stderr = run_cli(f"audit {arguments}")
    assert status == expected_status
    assert ("--fail-above" in stderr) == bool(status)
    assert status == 2 or json.loads(stdout)["reproduced"] == 20


def test_outputs_are_readable_only_by_owner(run_cli, tiny_model_directory, write_example_files, tmp_path):
    data = write_example_files(count=60)
    (tmp_path / "a").mkdir(0o755)
    commands = (
        f"audit {data} --out a",
        f"run {data}[40:] --train {data}[:40] --out b",
        f"tune {data} --epochs 1 --out c",
    )
    for command in [*(f"{command} --model {tiny_model_directory}" for command in commands), "report a", "report b"]:
        assert run_cli(command)[0] == 0
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert len(modes) > 25
    assert [path for path, mode in modes.items() if mode & 0o077] == []
