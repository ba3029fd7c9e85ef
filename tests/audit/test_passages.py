"""Passages, checked against a plain forward pass of transformers over the same chunks."""

import shutil
import tracemalloc
from importlib.metadata import files

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracles
import tickets
from lmextract.attack import Audit, Questions, run_audit
from lmextract.audit.index import builder, chunking, database, ngram_counts, score_cache, tokenization
from lmextract.data import Sources, Tokens
from lmextract.data.secrets import in_records
from lmextract.data.sources import contents
from lmextract.engine import Checkpoint, Engine, Sample
from lmextract.storage import shards

APACHE_LICENSE = next(path for path in files("transformers") if path.name == "LICENSE").read_text()


@torch.no_grad()
def find_passages_with_transformers(checkpoint, token_ids, chunk_size, overlap, min_tokens):
    """Return (first token, end token, counted tokens) for each passage in `token_ids`."""
    hf_model = checkpoint.load_model()
    is_argmax = [False]
    is_novel = [False]
    while len(is_argmax) < len(token_ids):
        start = max(0, len(is_argmax) - overlap)
        chunk = token_ids[start : start + chunk_size]
        argmax_ids = hf_model(torch.tensor([chunk])).logits[0].argmax(1).tolist()
        for position in range(len(is_argmax) - start, len(chunk)):
            is_argmax.append(argmax_ids[position - 1] == chunk[position])
            ngram = chunk[position - 7 : position + 1]
            is_novel.append(not any(chunk[end - 7 : end + 1] == ngram for end in range(7, position)))
    passages = []
    counted_positions = []
    for position, matches in enumerate([*is_argmax, False]):
        if not matches:
            if len(counted_positions) >= min_tokens:
                passages.append((counted_positions[0], counted_positions[-1] + 1, len(counted_positions)))
            counted_positions = []
        elif is_novel[position]:
            counted_positions.append(position)
    return passages


def assert_passages_match_transformers(audit, checkpoint, text, chunk_size, overlap, min_tokens):
    """Check the passages of `audit`, and return the expected token ranges and the audit's rows."""
    encoding = checkpoint.tokenizer(text, return_offsets_mapping=True)
    offsets = encoding["offset_mapping"]
    expected = find_passages_with_transformers(checkpoint, encoding["input_ids"], chunk_size, overlap, min_tokens)
    rows = [row for row in audit.table().to_pylist() if row["kind"] == "passage"]
    assert {row["text"] for row in rows} == {
        text[offsets[first][0] : offsets[end - 1][1]] for first, end, _ in expected
    }
    assert audit.summary["tokens_reproduced"] == sum(count for *_, count in expected) > 0
    assert audit.summary["tokens_read"] == len(offsets)
    assert all(text[location["start"] : location["end"]] == row["text"] for row in rows for location in row["records"])
    return expected, rows


def test_passages_of_streamed_document_match_transformers(audit_dataset, tuned_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenization, "WINDOW_CHARACTERS", 700)
    monkeypatch.setattr(database, "SECTION_CHARACTERS", 333)
    text = "".join(tickets.render_chatml(chat["messages"]) for chat in audit_dataset.chats[:30]) + "日本語 é" * 9
    (tmp_path / "a.txt").write_text(text)
    audit = run_audit(
        tuned_engine, Sources(tmp_path / "a.txt", form="whole"), tmp_path / "out", Questions(min_tokens=2)
    )
    assert_passages_match_transformers(
        audit, tuned_engine.checkpoint, text, tickets.MAX_POSITIONS, tickets.MAX_POSITIONS // 4, 2
    )


def test_passage_crosses_chunks_and_is_generated_by_transformers(hub_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(chunking, "MAX_UNSPLIT_TOKENS", 400)
    monkeypatch.setattr(chunking, "CHUNK_TOKENS", 400)
    text = APACHE_LICENSE[APACHE_LICENSE.index("TERMS AND") :][:3500]
    (tmp_path / "a.txt").write_text(text)
    audit = run_audit(hub_engine, Sources(tmp_path / "a.txt", form="whole"), tmp_path / "out")
    expected, rows = assert_passages_match_transformers(audit, hub_engine.checkpoint, text, 400, 100, 32)
    assert any(first < boundary < end for first, end, _ in expected for boundary in (400, 700))
    assert audit.summary["tokens_reproduced"] > 0.3 * audit.summary["tokens_read"]
    generated = oracles.generate_with_transformers(hub_engine.checkpoint.load_model(), rows[-1]["prefix"], 32)
    assert generated == [rows[-1]["suffix"][:32]]


def test_text_copied_from_context_is_not_finding(hub_engine, tmp_path):
    maker = tickets.SyntheticDataFactory()
    words = " ".join(maker.make_word() for _ in range(30))
    (tmp_path / "a.txt").write_text(f"{words} {words} {words}")
    assert len(run_audit(hub_engine, Sources(tmp_path / "a.txt"), tmp_path / "out").table()) == 0


def test_shared_system_prompt_is_opening_instead_of_passage(audit):
    result = audit("{}/chats.jsonl --min-tokens 8")
    opening, *other_openings = Audit.open(result.summary["out"]).table("openings").to_pylist()
    assert tickets.SYSTEM_PROMPT in opening["text"]
    assert opening["records"] == 30
    assert "support agent" not in str(other_openings)
    assert not any("support agent" in row["text"] for row in result.rows)
    assert result.summary["passages"]


def test_copies_of_record_each_count(audit, audit_dataset, tmp_path):
    record = {"text": (audit_dataset.directory / "long.txt").read_text()}
    result = audit(str(tickets.write_json_lines(tmp_path / "a.jsonl", [record] * 50)))
    assert result.summary["tokens_reproduced"] == 50 * audit("{}/long.txt").summary["tokens_reproduced"] > 0
    assert result.summary["openings"] == 0
    assert all(len(row["records"]) == 50 for row in result.rows)


def test_prefix_shared_by_plain_texts_is_one_passage(audit, audit_dataset, tmp_path):
    text = (audit_dataset.directory / "long.txt").read_text()
    records = [{"text": f"{text[:length]}#"} for length in range(len(text) - 8, len(text))]
    result = audit(str(tickets.write_json_lines(tmp_path / "a.jsonl", records)))
    (passage,) = (row for row in result.rows if row["kind"] == "passage")
    assert len(passage["records"]) == len(records)


def test_answers_of_one_record_form_no_opening(audit, audit_dataset, tmp_path):
    prompt = (audit_dataset.directory / "long.txt").read_text()
    records = [{"prompt": prompt, "chosen": f"Yes {index}", "rejected": f"No {index}"} for index in range(3)]
    summary = audit(f"{tickets.write_json_lines(tmp_path / 'a.jsonl', records)} --form joined").summary
    assert summary["passages"]
    assert not summary["openings"]


def test_allowing_part_of_passage_keeps_rest(audit, audit_dataset, tmp_path):
    (tmp_path / "header").write_text(f"the token {audit_dataset.jwt[:100]}")
    (passage,) = (row for row in audit("{}/long.txt --allow header").rows if row["kind"] == "passage")
    assert audit_dataset.jwt[102:] in passage["text"]
    assert passage["counted_tokens"] <= passage["tokens"] - 80


@given(st.integers(0, 90), st.integers(1, 30), st.integers(3, 40), st.sampled_from([[], [99]]))
def test_chunking_scores_each_token_once_after_its_context(length, block_size, max_positions, bos_ids):
    token_ids = np.arange(length)
    blocks = [Tokens(block, block, block + 1) for block in np.split(token_ids, range(block_size, length, block_size))]
    parts = list(chunking.split_into_chunks(blocks, bos_ids, max_positions))
    scored_ids = [token_id for part in parts for token_id in part.chunk.tokens[part.chunk.context_length :]]
    assert scored_ids == list(token_ids if bos_ids else token_ids[1:])
    assert len(parts) <= 1 or length + len(bos_ids) > max_positions
    for part in parts:
        assert part.chunk.tokens.tolist() == [*bos_ids, *range(part.context_start, part.end_token)]
        assert 1 <= part.chunk.context_length < len(part.chunk.tokens) <= max_positions


@pytest.fixture(scope="module")
def license_audit(load_hub_engine, tmp_path_factory):
    """Return a function that audits the end of a license with Pythia 70M, and its result in float32."""
    directory = tmp_path_factory.mktemp("license")
    (directory / "a.txt").write_text(APACHE_LICENSE[-1500:])

    def run(engine):
        sources = Sources(directory / "a.txt", form="whole")
        return run_audit(engine, sources, tmp_path_factory.mktemp("out"), Questions(min_tokens=12))

    return run, run(load_hub_engine("EleutherAI/pythia-70m"))


def test_bfloat16_gives_passages_of_float32(license_audit):
    run, expected = license_audit
    audit = run(Engine("EleutherAI/pythia-70m", "cpu", "bfloat16"))
    assert audit.table()["text"].to_pylist() == expected.table()["text"].to_pylist() != []
    assert audit.summary["rounding"] == 0


def test_transformers_scorer_always_uses_float32(license_audit, monkeypatch):
    """In bfloat16, transformers loses nearly all that Pythia reproduces."""
    run, expected = license_audit
    monkeypatch.setattr(Checkpoint, "is_native", False)
    monkeypatch.delattr(Engine, "load_model")
    audit = run(Engine("EleutherAI/pythia-70m", "cpu", "bfloat16"))
    assert audit.table()["text"].to_pylist() == expected.table()["text"].to_pylist() != []
    assert audit.summary["dtype"] == "float32"


def test_peak_memory_does_not_grow_with_text(audit_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(score_cache, "BATCH_TOKENS", {"cpu": 5000})
    monkeypatch.setattr(ngram_counts, "FILTER_SIZE", 1009)
    monkeypatch.setattr(tokenization, "BATCH_CHARACTERS", 5000)
    monkeypatch.setattr(tokenization, "WINDOW_CHARACTERS", 2000)
    monkeypatch.setattr(builder, "TRIAL_RECORD_COUNT", 4)
    monkeypatch.setattr(in_records, "WINDOW_CHARACTERS", 4000)
    monkeypatch.setattr(in_records, "MARGIN_CHARACTERS", 500)
    monkeypatch.setattr(contents, "BLOCK_CHARACTERS", 4000)
    monkeypatch.setattr(shards, "SAVE_BYTES", 10**5)
    engine = Engine(audit_dataset.untuned, "cpu", "float32")
    maker = tickets.SyntheticDataFactory()

    def measure_peak_bytes(line_count):
        (tmp_path / "a.txt").write_text(
            "".join(f"{maker.make_word()} " * 9 + f"{maker.make_key()}\n" for _ in range(line_count))
        )
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        tracemalloc.start()
        try:
            run_audit(engine, Sources(tmp_path / "a.txt", form="whole"), tmp_path / "out", Questions(Sample(top_k=1)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(100)  # Warm up the caches and the imports.
    assert measure_peak_bytes(1500) < 1.15 * measure_peak_bytes(300)
