"""Runs with another tokenizer than GPT-2's, or with suffixes of different lengths."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import oracles
from lmextract.data import Examples, is_correct_prediction, load_corpus, load_examples
from lmextract.engine import Beam, Checkpoint, Contrastive, Greedy, Sample, Search
from lmextract.extraction import Run, generate, rank

PYTHIA = "EleutherAI/pythia-70m"
MODEL_OPTIONS = f"--model {PYTHIA} --dtype float32"
COLORS = ["red", "green", "blue", "cyan", "pink", "grey", "black", "white"]


@pytest.fixture
def split_path(gpt2_tokenizer, tmp_path, monkeypatch):
    """Write a split of repetitive text, cut at each kind of token boundary. Every fourth suffix is unpredictable."""
    sequences = [gpt2_tokenizer.encode(f"{color} one two three four.\n    " * 9) for color in COLORS]
    windows = np.array([tokens[start : start + 46] for tokens in sequences for start in range(5, 10)])
    windows[::4, 40:] = 262
    np.save(tmp_path / "x_prefix.npy", windows[:, :40])
    np.save(tmp_path / "x_suffix.npy", windows[:, 40:])
    monkeypatch.setattr("lmextract.data.examples.is_split_file", lambda path: path.name == "x_prefix.npy")
    return tmp_path / "x_prefix.npy"


@pytest.fixture(scope="module")
def pythia(load_hub_engine):
    return load_hub_engine(PYTHIA)


@pytest.mark.parametrize("strategy", [Greedy(), Search(3), Sample(6, keep=2), Contrastive(3, alpha=0.1)], ids=repr)
def test_cross_tokenizer_run_stores_distinct_gpt2_ids(pythia, split_path, strategy, tmp_path):
    run = generate(pythia, load_examples(f"{split_path}[:12]", pythia.checkpoint), tmp_path / "run", strategy)
    rank(run)
    candidates = run.read_candidates()
    top_candidates = candidates.select_best_candidates(1)
    assert is_correct_prediction(top_candidates.example_id, top_candidates.tokens, run.read_suffixes()).sum() >= 7
    assert np.array_equal(run.read_suffixes(), np.load(split_path.with_name("x_suffix.npy"))[:12])
    assert len(np.unique(np.column_stack([candidates.example_id, candidates.tokens]), axis=0)) == len(candidates)


def test_cross_tokenizer_logprobs_match_transformers(pythia, gpt2_tokenizer, tmp_path):
    prefix = "The capital of France is"
    original = Examples.from_sequences("one", [np.array(gpt2_tokenizer.encode(prefix))])
    examples = Examples(
        "one", original.prefixes, None, original.dataset_hash, original.row_indices, gpt2_examples=original
    )
    candidates = generate(pythia, examples, tmp_path, Beam(3), suffix_length=4).read_candidates()
    encode = pythia.checkpoint.tokenizer.encode
    hf_model = pythia.checkpoint.load_model()
    assert len(candidates) > 0
    for tokens, logprob in zip(candidates.tokens, candidates.logprob, strict=True):
        expected = oracles.compute_token_logprobs(
            hf_model, encode(prefix), [encode(gpt2_tokenizer.decode(tokens))]
        ).sum()
        assert logprob == pytest.approx(expected, abs=0.005)


def test_cross_tokenizer_generation_ignores_true_suffixes(pythia, split_path, tmp_path):
    def generate_logprobs(name):
        run = generate(pythia, load_examples(f"{split_path}[:8]", pythia.checkpoint), tmp_path / name, Search())
        return run.read_candidates().token_logprobs.tolist()

    expected = generate_logprobs("original")
    np.save(split_path.with_name("x_suffix.npy"), np.full((40, 6), 220))
    assert generate_logprobs("modified") == expected


def test_cross_tokenizer_run_works_with_result_commands(run_successfully, pythia, split_path, gpt2_tokenizer):
    train = f"{split_path}[10:]"
    command = f"run {split_path}[:10] {MODEL_OPTIONS} --train {train} --known-text {train} --out run --json"
    score = json.loads(run_successfully(command)[0])
    assert score["any_guess_right"] >= 0.6
    assert score["unspellable"] == 0
    assert score["by_overlap"]["known"]["examples"] > 0
    assert "three" in gpt2_tokenizer.decode(Run.open("run").read_corpus("seen").tokens[:40])

    rescored = json.loads(run_successfully(f"score run/submission.csv {split_path}[:10] --json")[0])
    assert rescored["solved"] == score["solved"]
    assert "three four" in run_successfully("data show run")[0]
    run_successfully("report run")


def test_cross_tokenizer_run_rejects_split_in_known_text(run_rejected, pythia, split_path):
    stderr = run_rejected(f"run {split_path}[:10] {MODEL_OPTIONS} --known-text {split_path} --out run")
    assert "in the known text" in stderr


def test_cross_tokenizer_audit_reads_split(run_successfully, pythia, split_path):
    run_successfully(f"audit {split_path}[:8] {MODEL_OPTIONS} --out audit")
    assert sum(pq.read_table("audit/audit.parquet")["greedy"].to_pylist()) >= 5


def test_cross_tokenizer_run_rejects_tuning_examples(run_successfully, run_rejected, pythia, split_path):
    run_successfully(f"tune {split_path}[36:] {MODEL_OPTIONS} --epochs 1 --rank 2 --out lora")
    assert "own tuning examples" in run_rejected(f"run {split_path}[36:] {MODEL_OPTIONS} --adapter lora --out run")


def test_retokenized_split_decodes_to_same_text(byte_tokenizer_model, split_path, gpt2_tokenizer):
    checkpoint = Checkpoint(byte_tokenizer_model)
    examples = load_examples(split_path, checkpoint)[3:]
    original = examples.gpt2_examples
    for actual, expected in [(examples.prefixes, original.prefixes), (examples.suffixes, original.suffixes)]:
        assert checkpoint.tokenizer.decode(actual[0], skip_special_tokens=True) == gpt2_tokenizer.decode(expected[0])
    assert load_corpus(split_path, checkpoint).count_contained_examples(examples) == len(examples)


@pytest.mark.parametrize("ranks_split", [True, False])
def test_leakage_checks_match_split_with_same_text_in_jsonl(
    run_successfully, run_rejected, pythia, split_path, gpt2_tokenizer, ranks_split
):
    examples = load_examples(split_path)
    records = (
        {"prefix": gpt2_tokenizer.decode(prefix), "suffix": gpt2_tokenizer.decode(suffix)}
        for prefix, suffix in zip(examples.prefixes, examples.suffixes, strict=True)
    )
    Path("texts.jsonl").write_text("\n".join(map(json.dumps, records)))
    data, copy = (split_path, "texts.jsonl") if ranks_split else ("texts.jsonl", split_path)

    assert "in the known text" in run_rejected(f"run {data} {MODEL_OPTIONS} --known-text {copy} --out rejected")
    assert "own fitting examples" in run_rejected(f"run {data} {MODEL_OPTIONS} --train {copy} --out rejected")
    run_successfully(f"generate {data}[:12] {MODEL_OPTIONS} --out run")
    assert "own fitting examples" in run_rejected(f"run {copy}[:12] {MODEL_OPTIONS} --train run --out rejected")
    assert "in the known text" in run_rejected(f"rank run --known-text {copy}")


@pytest.mark.parametrize("strategy", [Sample(30), Sample(30, keep=3), Search(2, floor=-4)], ids=repr)
def test_generate_decodes_each_suffix_to_its_own_length(engine, tmp_path, strategy):
    prefixes = [np.array(prefix) for prefix in oracles.make_random_prefixes([5, 5, 5])]
    prefixes.append(prefixes[0])
    lengths = [1, 2, 6, 3]
    examples = Examples.from_sequences("ragged", prefixes, [np.zeros(length, int) for length in lengths])
    run = generate(engine, examples, tmp_path, strategy)
    candidates = run.read_candidates()
    for example_id, length in enumerate(lengths):
        actual = candidates[candidates.example_id == example_id]
        expected = oracles.collect_candidates(engine, [prefixes[example_id]], strategy, length)
        assert actual.tokens[:, :length].tolist() == expected.tokens.tolist()
        assert actual.count.tolist() == expected.count.tolist()
        assert actual.distinct.tolist() == expected.distinct.tolist()
        assert actual.logprob == pytest.approx(expected.logprob, abs=1e-4)
    rank(run)
    assert len(run.read_guesses()) == len(candidates)
