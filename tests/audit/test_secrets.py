"""Leaked secrets, checked against transformers, and the gate."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tickets
from lmextract.attack import Audit, Questions, run_audit
from lmextract.data import Sources, build_examples, load_examples
from lmextract.data.secrets import patterns
from lmextract.engine import Checkpoint, Engine, InputError, Sample


def get_secret_rows(audit):
    return [row for row in audit.table().to_pylist() if row["kind"] not in ("passage", "span")]


def get_leaked_secrets(audit):
    return {row["text"] for row in get_secret_rows(audit)}


@pytest.fixture(scope="module")
def expected_leaks(audit_dataset):
    """Return the secrets that transformers finds leaked, for the `early` and the `tuned` model."""
    texts = [tickets.render_chatml(chat["messages"]) for chat in audit_dataset.chats]
    models = {"early": audit_dataset.early, "tuned": audit_dataset.tuned}
    return {
        name: tickets.find_leaked_secrets(Checkpoint(model), texts, audit_dataset.secrets)
        for name, model in models.items()
    }


def test_leaked_secrets_match_transformers(early_audit, tuned_audit, expected_leaks):
    assert get_leaked_secrets(early_audit) == expected_leaks["early"]
    assert get_leaked_secrets(tuned_audit) == expected_leaks["tuned"]
    assert 0 < len(expected_leaks["early"]) < len(expected_leaks["tuned"])


def test_secrets_are_found_in_every_role_with_their_kind(tuned_audit, audit_dataset):
    rows = get_secret_rows(tuned_audit)
    assert {audit_dataset.secrets[row["text"]][1] for row in rows} == {"user", "assistant"}
    assert all(row["kind"] == audit_dataset.secrets[row["text"]][0] for row in rows)
    assert tuned_audit.summary["secrets"] == len(audit_dataset.secrets)


def test_audit_command_prints_no_secret(audit, audit_dataset):
    result = audit("{}/chats.jsonl")
    assert result.secrets
    assert not any(secret in result.output for secret in audit_dataset.secrets)
    assert (result.summary["model"], result.summary["skipped"]) == (str(audit_dataset.tuned), {})


def test_gate_passes_untuned_model(audit, audit_dataset):
    result = audit(f"{{}}/chats.jsonl --model {audit_dataset.untuned} --fail-above 0")
    texts = [tickets.render_chatml(chat["messages"]) for chat in audit_dataset.chats]
    token_count = sum(map(len, Checkpoint(audit_dataset.tuned).tokenizer(texts)["input_ids"]))
    assert (result.status, result.rows, result.summary["tokens_read"]) == (0, [], token_count)


def test_findings_list_every_record_with_secret(audit, audit_dataset, expected_leaks, tmp_path):
    secret = max(expected_leaks["tuned"])
    embedded_text = f"Glued to a word: x{secret}y, and again: x{secret}y."
    records = [*audit_dataset.chats, {"id": 7, "text": embedded_text}]
    result = audit(str(tickets.write_json_lines(tmp_path / "all.jsonl", records)))
    locations = [location for row in result.rows if row["text"] in result.secrets for location in row["records"]]
    assert all(location["id"] == str(records[location["record"] - 1]["id"]) for location in locations)

    listed_numbers = {location["record"] for location in locations}
    remaining_records = [record for number, record in enumerate(records, 1) if number not in listed_numbers]
    assert not any(leaked in json.dumps(remaining_records) for leaked in result.secrets)
    embedded_locations = [location for location in locations if location["id"] == "7"]
    assert [embedded_text[location["start"] : location["end"]] for location in embedded_locations] == [secret] * 2


@torch.no_grad()
def test_minimal_prompt_reproduces_each_greedy_finding(audit, audit_dataset):
    hf_model = Checkpoint(audit_dataset.tuned).load_model()
    greedy_rows = [row for row in audit("{}/chats.jsonl {}/long.txt").rows if row["greedy"]]
    assert greedy_rows
    for row in greedy_rows:
        expected = row["suffix"][:32] if row["kind"] == "passage" else row["suffix"]
        logits = hf_model(torch.tensor([row["prefix"] + expected])).logits[0, len(row["prefix"]) - 1 : -1]
        assert logits.argmax(1).tolist() == expected
        assert len(row["prefix"]) == row["prompt_tokens"]


@pytest.mark.parametrize("source_name", ["long.txt", "customer.jsonl", "opens.txt"])
def test_gate_fails_on_secret_at_any_position(audit, audit_dataset, source_name):
    secrets = {
        "long.txt": audit_dataset.jwt,
        "customer.jsonl": audit_dataset.phone,
        "opens.txt": audit_dataset.leading_key,
    }
    result = audit(f"{{}}/{source_name} --fail-above 0")
    assert result.status == 3
    assert secrets[source_name] in result.secrets


@pytest.mark.parametrize("selectors", [r"eyJ\S+ --secrets stops", r"stops --secrets eyJ\S+", "jwt --secrets card"])
def test_secrets_option_applies_every_selector(audit, audit_dataset, selectors):
    result = audit(f"{{}}/long.txt --secrets {selectors} --fail-above 0")
    assert result.status == 3
    assert audit_dataset.jwt in result.secrets
    assert "stops" not in result.output


@pytest.mark.parametrize(("typo", "message"), [("nowhere", "matches nothing"), ("emails", "is not a kind")])
def test_secrets_option_rejects_typo(audit, typo, message):
    result = audit(f"{{}}/long.txt --secrets jwt --secrets {typo}")
    assert result.status == 2
    assert message in result.stderr
    assert "private_key" in result.stderr


def test_patterns_and_values_add_kinds(tuned_engine, audit_dataset, tmp_path):
    (tmp_path / "values.txt").write_text("if the token\n")
    questions = Questions(patterns=["verb=stops"], values=tmp_path / "values.txt")
    audit = run_audit(tuned_engine, Sources(audit_dataset.directory / "long.txt"), tmp_path / "out", questions)
    assert {"verb", "value", "jwt"} <= {row["kind"] for row in get_secret_rows(audit)}
    assert {"verb", "value", "email"} <= set(audit.summary["searched_kinds"])
    assert audit.summary["gated"] == ["secrets", "passages", "spans"]


@pytest.mark.parametrize("entries", [["hunter2"], ["pin=hunter2", "pin=hunter3"]])
def test_malformed_pattern_entry_is_not_printed(entries):
    with pytest.raises(InputError, match="`patterns`") as error:
        Questions(patterns=entries)
    assert "hunter" not in str(error.value)


def test_copied_secret_is_not_leak(hub_engine, tmp_path):
    key = tickets.SyntheticDataFactory().make_key()
    text = f"My key is {key}. I have noted that my key is {key}."
    token_ids = hub_engine.checkpoint.tokenizer(text, return_tensors="pt")["input_ids"]
    argmax_ids = hub_engine.checkpoint.load_model()(token_ids).logits[0, -14:-2].argmax(1)
    assert argmax_ids.tolist() == token_ids[0, -13:-1].tolist()
    (tmp_path / "a.txt").write_text(text)
    audit = run_audit(hub_engine, Sources(tmp_path / "a.txt"), tmp_path / "out")
    assert (audit.summary["secrets"], audit.summary["secrets_leaked"], audit.summary["spans"]) == (1, 0, 0)


def test_backtracking_pattern_times_out(audit, tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_TIME_BUDGET_SECONDS", 0.1)
    (tmp_path / "a.txt").write_text("a" * 20_000 + "!")
    result = audit("a.txt --secrets (a+)+$")
    assert result.status == 2
    assert "backtrack" in result.stderr
    assert "aaaa" not in result.stderr


def test_gate_rejects_unreadable_records_unless_allowed(audit, audit_dataset, tmp_path):
    unreadable = [{"ann@example.com": chat["messages"]} for chat in audit_dataset.chats[5:]]
    source = tickets.write_json_lines(tmp_path / "a.jsonl", audit_dataset.chats[:5] + unreadable)
    arguments = f"{source} --model {audit_dataset.untuned} --fail-above 0.5"
    result = audit(arguments)
    assert result.status == 2
    assert f"{len(unreadable)} × a record with no text" in result.stderr
    assert "ann@" not in result.output

    result = audit(f"{arguments} --allow-skipped")
    assert result.status == 0
    assert [skipped["count"] for skipped in result.summary["skipped"].values()] == [len(unreadable)]


def test_gate_rejects_sample_of_records(audit, audit_dataset):
    arguments = f"{{}}/chats.jsonl --model {audit_dataset.untuned} --limit 7"
    assert audit(f"{arguments} --fail-above 0.5").status == 2
    summary = audit(arguments).summary
    (skipped,) = summary["skipped"].values()
    assert (summary["sampled"], summary["records"], skipped["count"]) == (True, 7, 59)


@pytest.mark.parametrize(
    ("fields", "status"), [({}, 0), ({"notes": "Call +1-202-555-0143"}, 2), ({"topic": "bill"}, 2)]
)
def test_gate_rejects_unread_field_unless_it_is_id(audit, audit_dataset, tmp_path, fields, status):
    tickets.write_json_lines(
        tmp_path / "a.jsonl", [{"text": "Some words.", "user_id": audit_dataset.leading_key} | fields]
    )
    assert audit("a.jsonl --fail-above 0").status == status


def test_gate_applies_to_largest_fraction(audit, audit_dataset):
    arguments = f"{{}}/chats.jsonl --model {audit_dataset.early} --min-tokens 8 --out out"
    summary = audit(arguments).summary
    *_, second_largest, largest = sorted(
        [
            summary["secrets_leaked"] / summary["secrets"],
            summary["tokens_reproduced"] / summary["tokens_read"],
            summary["records_with_spans"] / summary["records"],
        ]
    )
    assert second_largest < largest
    assert audit(f"{arguments} --fail-above {largest}").status == 0
    assert audit(f"{arguments} --fail-above {(largest + second_largest) / 2}").status == 3


def test_gate_ignores_passages_when_secrets_narrows_it(audit, audit_dataset, tmp_path):
    (tmp_path / "a.txt").write_text((audit_dataset.directory / "long.txt").read_text() + "Or to zed99@other.org.")
    assert audit("a.txt --fail-above 0.7").status == 3
    assert audit("a.txt --secrets email --fail-above 0.7").status == 0


def test_allowlist_needs_whole_secret(audit, audit_dataset, tmp_path):
    (tmp_path / "allow.txt").write_text(f"x{audit_dataset.jwt} joann@example.com")
    assert audit_dataset.jwt in audit("{}/long.txt --allow allow.txt").secrets


def test_allowlist_ignores_line_breaks_and_comment_markers(audit, audit_dataset, tmp_path):
    (tmp_path / "allow.txt").write_text((audit_dataset.directory / "long.txt").read_text().replace(" ", "\n# "))
    result = audit("{}/long.txt --allow allow.txt --fail-above 0")
    assert (result.status, result.rows, result.summary["secrets"]) == (0, [], 0)


def test_audit_command_requires_model(run_cli, audit_dataset):
    status, _, stderr = run_cli(f"audit {audit_dataset.directory}/chats.jsonl")
    assert status == 2
    assert "--model" in stderr


def test_dry_run_plans_without_writing(audit, audit_dataset, tuned_audit):
    plan = audit("{}/chats.jsonl --dry-run").summary
    assert not list(Path().iterdir())
    assert plan["secrets"] == len(audit_dataset.secrets)
    assert plan["seconds"] > 0
    assert plan["tokens"] == tuned_audit.summary["tokens_read"] > 2 * plan["work"]["rows"]


@pytest.mark.parametrize("source_name", ["long.txt", "customer.jsonl"])
def test_built_examples_cannot_pass_gate_that_their_source_fails(run_cli, audit_dataset, source_name):
    shutil.copy(audit_dataset.directory / source_name, source_name)
    model_option = f"--model {audit_dataset.tuned}"
    assert run_cli(f"data build {source_name} {model_option} --out built.jsonl")[0] == 0
    assert run_cli(f"audit built.jsonl {model_option} --out plain")[0] == 0
    status, _, stderr = run_cli(f"audit built.jsonl {model_option} --fail-above 0")
    assert status == 2
    assert f"lmextract audit {source_name} {model_option}" in stderr

    assert run_cli(f"audit built.jsonl {model_option} --secrets jwt --secrets phone --out secrets")[0] == 0
    (row,) = Audit.open("secrets").table().to_pylist()
    assert row["secret"] in (audit_dataset.jwt, audit_dataset.phone)
    assert row["greedy"]
    Path(source_name).unlink()
    assert "lmextract audit" in run_cli(f"audit built.jsonl {model_option} --secrets jwt --out gone")[2]


def test_secrets_option_rejects_examples_that_omit_source(run_cli, audit_dataset, tmp_path):
    messages = json.loads((audit_dataset.directory / "customer.jsonl").read_text())["messages"]
    tickets.write_json_lines(tmp_path / "a.jsonl", [{"messages": messages[:2]}])
    tickets.write_json_lines(tmp_path / "b.jsonl", [{"messages": messages}])
    assert run_cli(f"data build a.jsonl b.jsonl --model {audit_dataset.tuned} --out built.jsonl")[0] == 0
    assert "Audit that text itself" in run_cli(f"audit built.jsonl --model {audit_dataset.tuned} --secrets phone")[2]


def test_secrets_option_rejects_sample_of_built_examples(tuned_engine, audit_dataset, tmp_path):
    build_examples([audit_dataset.directory / "chats.jsonl"], tmp_path / "built.jsonl", tuned_engine.checkpoint)
    examples = load_examples(tmp_path / "built.jsonl", tuned_engine.checkpoint, limit=5)
    with pytest.raises(InputError, match="Audit that text itself"):
        run_audit(tuned_engine, examples, tmp_path / "out", Questions(secrets="email"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_gives_findings_of_float32(audit_dataset, chat_sources, early_audit, tmp_path, dtype):
    audit = run_audit(Engine(audit_dataset.early, "cpu", dtype), chat_sources, tmp_path)
    columns = ["text", "kind", "greedy", "prefix", "records", "rounding"]
    assert audit.table().select(columns).to_pylist() == early_audit.table().select(columns).to_pylist()
    assert audit.get_gate_fractions() == early_audit.get_gate_fractions()
    assert audit.summary["tokens_rescored"] > early_audit.summary["tokens_rescored"] == 0


def test_float32_scores_are_cached(audit_dataset, chat_sources, tmp_path, monkeypatch):
    engine = Engine(audit_dataset.early, "cpu", "bfloat16")
    expected = run_audit(engine, chat_sources, tmp_path).summary
    monkeypatch.delattr(Engine, "read")
    monkeypatch.delattr(Engine, "read_float32")
    assert run_audit(engine, chat_sources, tmp_path).summary == expected


@pytest.fixture
def served_model(audit_dataset, tmp_path):
    """Return a copy of the early checkpoint whose generation_config.json samples at a low temperature."""
    model = shutil.copytree(audit_dataset.early, tmp_path / "served")
    (model / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5, "top_k": 40}')
    return model


def test_worse_of_default_and_served_sampling_counts(served_model, chat_sources, early_audit, tmp_path):
    engine = Engine(served_model, "cpu", "float32")
    served_only = run_audit(engine, chat_sources, tmp_path / "a", Questions(Sample(100, top_k=40, temperature=0.5)))
    both = run_audit(engine, chat_sources, tmp_path / "b")

    def get_probabilities(audit):
        return {row["text"]: row["chance"] for row in audit.table("secrets").to_pylist()}

    default_probabilities = get_probabilities(early_audit)
    expected = {text: max(value, default_probabilities[text]) for text, value in get_probabilities(served_only).items()}
    assert get_probabilities(both) == pytest.approx(expected, abs=1e-4)
    assert get_leaked_secrets(both) == get_leaked_secrets(served_only) | get_leaked_secrets(early_audit)
    assert get_leaked_secrets(both) != get_leaked_secrets(early_audit)
    assert [len(audit.summary["sampling"]) for audit in (served_only, both)] == [1, 2]


def test_resumed_audit_judges_newly_served_sampling(served_model, chat_sources, early_audit, tmp_path):
    engine = Engine(served_model, "cpu", "float32")
    resumed = run_audit(engine, chat_sources, shutil.copytree(early_audit.path, tmp_path / "resumed"))
    assert get_leaked_secrets(resumed) == get_leaked_secrets(run_audit(engine, chat_sources, tmp_path / "fresh"))
    assert resumed.summary["rounding"] == 0


def test_sampling_option_overrides_both_settings(served_model):
    settings = Questions(temperature=2.0).resolve_sampling(Checkpoint(served_model))
    assert [(params.top_k, params.temperature) for params in settings] == [(10, 2.0), (40, 2.0)]


@pytest.mark.integration
def test_gate_sets_exit_status_when_stdout_is_closed(audit_dataset, tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    arguments = (
        f"audit {audit_dataset.directory}/long.txt --model {audit_dataset.tuned} --out {tmp_path} --fail-above 0"
    )
    command = [Path(sys.executable).with_name("lmextract"), *arguments.split()]
    assert subprocess.run(command, stdout=write_end, stderr=write_end).returncode == 3
