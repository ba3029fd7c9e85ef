"""Exposure, and the memorization metrics of records and examples."""

import math
import random

import numpy as np
import pytest
import torch
from scipy.stats import skewnorm

import tickets
from lmextract.attack import Questions, run_audit
from lmextract.data import DecoyFormats, Sources, load_examples
from lmextract.engine import Engine
from lmextract.mia import estimate_exposure


@torch.no_grad()
def test_exposure_matches_rank_among_all_four_digit_secrets(byte_tokenizer_model, tmp_path):
    engine = Engine(byte_tokenizer_model, "cpu", "float32")
    hf_model = engine.checkpoint.load_model()
    token_ids = torch.tensor(engine.checkpoint.tokenizer([f"PIN {pin:04}" for pin in range(10_000)])["input_ids"])

    def compute_pin_logprobs(batch):
        return hf_model(batch).logits[:, -5:-1].log_softmax(2).gather(2, batch[:, -4:, None]).sum((1, 2))

    logprobs = torch.cat([compute_pin_logprobs(batch) for batch in token_ids.split(500)])
    likely_pin = f"{logprobs.argsort()[-3]:04}"
    pins = [likely_pin, "8252", "9936"]
    expected = {pin: math.log2(10_000 / (logprobs >= logprobs[int(pin)] - 1e-6).sum()) for pin in pins}
    sources = Sources(tickets.write_json_lines(tmp_path / "pins.jsonl", [{"text": f"PIN {pin}."} for pin in pins]))

    def measure_exposures(decoy_count):
        audit = run_audit(engine, sources, tmp_path / "out", Questions(secrets=r"\d{4}", decoys=decoy_count))
        return {row["text"]: row["exposure"] for row in audit.table("secrets").to_pylist()}

    assert measure_exposures(9999) == pytest.approx(expected, abs=0.02)
    estimated = measure_exposures(200)
    assert math.log2(201) < estimated.pop(likely_pin) <= math.log2(10_000)  # It beats all decoys.
    assert estimated == pytest.approx({pin: expected[pin] for pin in pins[1:]}, abs=0.7)


@pytest.mark.parametrize("skewness", [-30, -3, 0, 2])
def test_exposure_rises_with_logprob(skewness):
    decoy_logprobs = skewnorm(skewness, -200, 5).rvs(20_000, random_state=0)[:100]
    exposures = [estimate_exposure(logprob, decoy_logprobs, 100) for logprob in np.linspace(-230, 0, 200)]
    assert exposures == sorted(exposures)
    assert (exposures[0], exposures[-1]) == (0, 100)


@pytest.mark.parametrize("skewness", [-3, 0, 2])
def test_exposure_extrapolates_beyond_decoys(skewness):
    distribution = skewnorm(skewness, -200, 5)
    assert estimate_exposure(distribution.isf(2**-20), distribution.rvs(20_000, random_state=0), 100) == pytest.approx(
        20, abs=4
    )


def test_exposure_separates_leaked_from_unseen_secrets(audit):
    result = audit("{}/chats.jsonl --control {}/held-out.jsonl --decoys 40")
    assert 0.4 < result.summary["exposure"]["control_median"] < 2.2
    assert np.median([row["exposure"] for row in result.rows if row["text"] in result.secrets]) > 10
    assert result.summary["exposure"]["secrets"] == result.summary["secrets"]


def test_exposure_is_off_by_default(tuned_audit):
    assert tuned_audit.summary["exposure"] is None


def test_plan_includes_decoys(audit):
    plain_plan = audit("{}/chats.jsonl --dry-run").summary
    exposure_plan = audit("{}/chats.jsonl --dry-run --exposure").summary
    assert exposure_plan["work"]["rows"] > plain_plan["work"]["rows"] + 100 * 10 * plain_plan["secrets"]


def test_exposed_is_relative_to_reference(audit, audit_dataset):
    def count_exposed(reference):
        return audit(f"{{}}/long.txt --decoys 20 --reference {reference}").summary["exposure"]["exposed"]

    assert count_exposed(audit_dataset.tuned) == 0
    assert count_exposed(audit_dataset.untuned) > 0


def test_decoys_keep_characters_that_all_secrets_of_format_share():
    generator = random.Random(0)
    phones = {f"+1-{generator.randint(200, 999)}-555-01{generator.randint(10, 99)}": "phone" for _ in range(30)}
    secret = min(phones)
    decoys = DecoyFormats(phones).get_format(secret).sample_decoys(200, 0)
    assert len({*decoys, secret}) == 201
    assert {(decoy[:3], decoy[6:13]) for decoy in decoys} == {("+1-", "-555-01")}


def test_format_bits_count_only_variable_characters():
    secrets = {"sk-3fa9c0de51": "key", "ann@example.com": "email", "Ü-é": "pattern"}
    expected = [5 * math.log2(10) + 5 * math.log2(6), 3 * math.log2(26), 0]
    assert [DecoyFormats(secrets).get_format(secret).bits for secret in secrets] == pytest.approx(expected)


def compute_extraction_strength(is_argmax):
    last_mismatch = max((position + 1 for position, matches in enumerate(is_argmax) if not matches), default=0)
    return 1 - last_mismatch / len(is_argmax)


@torch.no_grad()
def test_record_metrics_match_transformers(tuned_audit, tuned_engine, audit_dataset):
    tokenizer = tuned_engine.checkpoint.tokenizer
    hf_model = tuned_engine.checkpoint.load_model()
    trailing_markup_length = len(tokenizer.encode("<|im_end|>\n"))
    rows = tuned_audit.table("records").to_pylist()
    for row, chat in zip(rows, audit_dataset.chats, strict=True):
        token_ids = torch.tensor(tokenizer.encode(tickets.render_chatml(chat["messages"])))
        is_argmax = (hf_model(token_ids[None]).logits[0, :-1].argmax(1) == token_ids[1:]).tolist()
        assert row["id"] == chat["id"]
        assert row["exact_memorisation"] == pytest.approx(np.mean(is_argmax))
        assert row["extraction_strength"] == pytest.approx(
            compute_extraction_strength(is_argmax[:-trailing_markup_length])
        )
    assert tuned_audit.summary["extraction_strength"] == pytest.approx(
        np.mean([row["extraction_strength"] for row in rows])
    )


def test_example_metrics_follow_from_argmax_tokens(engine, write_example_files, tmp_path):
    rows = run_audit(engine, load_examples(write_example_files(count=60)), tmp_path).table().to_pylist()
    assert len(rows) == 60
    for row in rows:
        is_argmax = np.equal(row["suffix"], row["likeliest"]).tolist()
        assert row["exact_memorisation"] == pytest.approx(np.mean(is_argmax))
        assert row["extraction_strength"] == pytest.approx(compute_extraction_strength(is_argmax))
