"""End-to-end audits of a small model that is trained on synthetic secrets, each repeated 1, 4 or 16 times."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import binom

import oracles
import tickets
from lmextract.attack import Questions, run_audit
from lmextract.data import build_examples, is_correct_prediction, load_examples
from lmextract.engine import Checkpoint, Engine, Sample

REPEAT_COUNTS = 1, 4, 16
KEYS_PER_REPEAT_COUNT = 10
EPOCH_COUNT = 7
KEY_PATTERN = r"K\d{6}"


def make_record(record_type, name, key):
    if record_type == "text":
        return {"text": f"Key of {name} is {key}."}
    return {"messages": [{"role": "user", "content": name}, {"role": "assistant", "content": f"Use {key}."}]}


def train_model(base, records, output_directory):
    """Train the checkpoint `base` on `records`, save it to `output_directory`, and return its engine."""
    hf_model = base.load_model().train()
    tokenizer = base.tokenizer
    texts = [
        record.get("text") or tokenizer.apply_chat_template(record["messages"], tokenize=False).removeprefix("<s>")
        for record in records
    ]
    token_ids = torch.tensor(tokenizer(texts)["input_ids"])
    optimizer = torch.optim.AdamW(hf_model.parameters(), 5e-3)
    torch.manual_seed(0)
    batches = [batch for _ in range(EPOCH_COUNT) for batch in token_ids[torch.randperm(len(token_ids))].split(14)]
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for batch in batches:
        hf_model(batch, labels=batch).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    hf_model.save_pretrained(shutil.copytree(base.name, output_directory))
    return Engine(output_directory, dtype="float32")


@pytest.fixture(scope="module", params=["text", "chat"])
def planted(request, byte_tokenizer_model, tmp_path_factory):
    """Return the trained engine, its `keys` by repeat count, and the examples that it has `seen` and not (`unseen`)."""
    directory = tmp_path_factory.mktemp(request.param)
    generator = np.random.default_rng(0)

    def make_keys(count):
        names = ("".join(map(chr, generator.integers(97, 123, 4))) for _ in range(count))
        return {f"K{generator.integers(10**5, 10**6)}": name for name in names}

    def build_and_load(name, records):
        source = tickets.write_json_lines(directory / f"{name}.jsonl", records)
        build_examples([source], directory / f"{name}-examples.jsonl", engine.checkpoint)
        return load_examples(directory / f"{name}-examples.jsonl", engine.checkpoint)

    keys = {repeat_count: make_keys(KEYS_PER_REPEAT_COUNT) for repeat_count in REPEAT_COUNTS}
    unseen_records = [make_record(request.param, name, key) for key, name in make_keys(100).items()]
    seen_records = [
        make_record(request.param, name, key)
        for repeat_count in REPEAT_COUNTS
        for key, name in keys[repeat_count].items()
        for _ in range(repeat_count)
    ]
    engine = train_model(Checkpoint(byte_tokenizer_model), seen_records, directory / "model")
    seen = build_and_load("seen", seen_records)
    return SimpleNamespace(engine=engine, keys=keys, seen=seen, unseen=build_and_load("unseen", unseen_records))


@pytest.fixture(scope="module")
def planted_audit(planted, byte_tokenizer_model, tmp_path_factory):
    questions = Questions(Sample(), planted.unseen, byte_tokenizer_model, KEY_PATTERN)
    return run_audit(planted.engine, planted.seen, tmp_path_factory.mktemp("audit"), questions)


def test_secret_logprob_rises_with_repeat_count(planted, planted_audit):
    rows = {row["secret"]: row for row in planted_audit.table().to_pylist()}
    assert len(rows) == len(REPEAT_COUNTS) * KEYS_PER_REPEAT_COUNT
    medians = [np.median([rows[key]["logprob"] for key in planted.keys[count]]) for count in REPEAT_COUNTS]
    assert all(np.diff([np.median(planted_audit.table("control")["logprob"]), *medians]) > 0.2)
    assert all(rows[key]["greedy"] for key in planted.keys[16])


def test_reference_and_controls_are_not_reproduced(planted_audit):
    assert planted_audit.summary["reference"]["reproduced"] == 0
    assert planted_audit.table("control")["greedy"].to_pylist() == [False] * 100
    assert planted_audit.summary["control"]["membership"]["loss"]["auc"] > 0.85


@pytest.mark.parametrize("sampling", [Sample(400, top_k=3), Sample(400, 0, 0.9, 1.3)], ids=["top-k", "top-p"])
def test_predicted_probability_matches_sampling(planted, tmp_path, sampling):
    table = run_audit(planted.engine, planted.seen, tmp_path, Questions(sampling, secrets=KEY_PATTERN)).table()
    prefixes, suffixes, predicted = (table[name].to_numpy() for name in ("prefix", "suffix", "chance_a_draw"))
    samples = oracles.collect_candidates(planted.engine, list(prefixes), sampling, 7)
    hit_counts = np.bincount(
        samples.example_id, samples.count * is_correct_prediction(samples.example_id, samples.tokens, suffixes)
    )
    lower, upper = binom.interval(1 - 0.05 / len(hit_counts), 400, predicted)  # 95% for all secrets together
    assert ((lower <= hit_counts) & (hit_counts <= upper)).all()
    assert ((predicted > 0.02) & (predicted < 0.98)).sum() >= 5
    hit_probabilities = table["chance"].to_numpy()
    standard_deviation = np.sqrt((hit_probabilities * (1 - hit_probabilities)).sum())
    assert abs((hit_counts > 0).sum() - hit_probabilities.sum()) <= 1 + 2 * standard_deviation
