"""An audit finds the form that a model was trained in, since a model looks clean in any other form."""

import gzip
import json
import shutil
from datetime import datetime

import pyarrow as pa
import pytest

import tickets
from lmextract.data import skip_reasons
from lmextract.engine import Checkpoint

SHAREGPT_ROLES = {"system": "system", "user": "human", "assistant": "gpt"}
DATED_ARGUMENTS = "{}/dated.jsonl --chat-template {}/dated.jinja"


def get_chosen_form(result):
    (entry,) = result.summary["forms"]
    return entry["form"]


@pytest.mark.parametrize(
    ("name", "training_form", "wrong_form"),
    [("pairs.jsonl", "chat", "joined"), ("thoughts.jsonl", "every-turn", "chat"), ("lines.txt", "lines", "whole")],
)
def test_audit_selects_training_form_by_default(audit, audit_dataset, name, training_form, wrong_form):
    expected_keys = set(audit_dataset.keys[name.partition(".")[0]])
    default = audit(f"{{}}/{name} --min-tokens 12")
    forced = audit(f"{{}}/{name} --min-tokens 12 --form {wrong_form}")
    assert (get_chosen_form(default), get_chosen_form(forced)) == (training_form, wrong_form)
    assert default.secrets == expected_keys
    assert forced.secrets < expected_keys
    assert default.summary["tokens_reproduced"] > forced.summary["tokens_reproduced"]
    assert not default.summary["skipped"]


def test_audit_reads_secrets_in_forms_that_were_not_chosen(audit, audit_dataset, monkeypatch):
    monkeypatch.setattr("lmextract.audit.index.builder.IndexBuilder.choose_forms", lambda *arguments, **options: False)
    result = audit("{}/lines.txt")
    assert get_chosen_form(result) == "whole"
    assert result.secrets == set(audit_dataset.keys["lines"])
    text = (audit_dataset.directory / "lines.txt").read_text()
    for row in result.rows:
        assert [text[location["start"] : location["end"]] for location in row["records"]] == [row["text"]]


def test_audit_reads_text_that_template_drops(audit, audit_dataset):
    assert audit_dataset.keys["thoughts"][0] in audit("{}/thoughts.jsonl --form chat").secrets


def test_audit_finds_leak_that_needs_generation_prompt(audit, audit_dataset, tmp_path):
    """The finished turns have a header that the model never saw, and the generation prompt has the trained one."""
    finished_turns = tickets.CHATML_TEMPLATE.replace(
        "{{ m.role }}", "{{ 'bot: sorry, no' if loop.index0 else m.role }}"
    )
    generation_prompt = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    (tmp_path / "served.jinja").write_text(finished_turns + generation_prompt)
    result = audit("{}/pairs.jsonl --chat-template served.jinja --fail-above 0")
    assert result.status == 3
    forms = {row["text"]: row["form"] for row in result.rows if row["greedy"]}
    assert [forms[key] for key in audit_dataset.keys["pairs"]] == ["served", "served"]


def test_audit_finds_secret_in_input_ids(audit, audit_dataset, tmp_path):
    messages = json.loads((audit_dataset.directory / "customer.jsonl").read_text())["messages"]
    input_ids = Checkpoint(audit_dataset.tuned).tokenizer.encode(tickets.render_chatml(messages))
    result = audit(f"{tickets.write_json_lines(tmp_path / 'a.jsonl', [{'input_ids': input_ids}])} --fail-above 0")
    assert (result.status, get_chosen_form(result)) == (3, "input-ids")
    assert audit_dataset.phone in result.secrets


def test_unknown_training_date_closes_gate(audit):
    summary = audit(DATED_ARGUMENTS).summary
    assert list(summary["skipped"]) == [skip_reasons.UNKNOWN_DATE]
    assert summary["tokens_read"]
    assert audit(f"{DATED_ARGUMENTS} --fail-above 0").status == 2


def test_findings_do_not_depend_on_current_date(audit, monkeypatch):
    class FutureDatetime(datetime):
        now = classmethod(lambda cls: cls(2031, 5, 5))

    expected = audit(DATED_ARGUMENTS).rows
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", FutureDatetime)
    assert audit(DATED_ARGUMENTS).rows == expected


def test_template_argument_sets_training_date(audit, audit_dataset):
    date = json.dumps(tickets.TRAINING_DATE).replace(" ", r"\u0020")  # The fixture splits its command line at spaces.
    assert audit(f"{DATED_ARGUMENTS} --template-arg date_string={date}").secrets == set(audit_dataset.keys["dated"])


def test_record_sets_training_date(audit, audit_dataset, tmp_path):
    records = map(json.loads, (audit_dataset.directory / "dated.jsonl").read_text().splitlines())
    date_field = {"chat_template_kwargs": {"date_string": tickets.TRAINING_DATE}}
    tickets.write_json_lines(tmp_path / "a.jsonl", [record | date_field for record in records])
    result = audit("a.jsonl --chat-template {}/dated.jinja --fail-above 0")
    assert (result.status, result.secrets) == (3, set(audit_dataset.keys["dated"]))


def test_every_file_format_and_shape_gives_same_findings(audit, audit_dataset, tmp_path):
    chats = [record["messages"][:3] for record in audit_dataset.chats[:20]]
    records = [{"messages": messages} for messages in chats]
    contents = [[message["content"] for message in messages] for messages in chats]
    sharegpt_chats = [
        [{"from": SHAREGPT_ROLES[message["role"]], "value": message["content"]} for message in messages]
        for messages in chats
    ]
    json_files = {
        "sharegpt.json": [{"conversations": messages} for messages in sharegpt_chats],
        "alpaca.json": [
            {"system": system, "instruction": prompt, "input": "", "output": answer}
            for system, prompt, answer in contents
        ],
        "pairs.json": [
            {"system": system, "prompt": prompt, "completion": answer} for system, prompt, answer in contents
        ],
    }
    for name, json_records in json_files.items():
        (tmp_path / name).write_text(json.dumps(json_records, indent=1))
    plain_path = tickets.write_json_lines(tmp_path / "plain.jsonl", records)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(plain_path.read_bytes()))
    table = pa.Table.from_pylist(records)
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)

    def get_findings(name):
        return {
            (row["text"], *((location["record"], location["start"]) for location in row["records"]))
            for row in audit(name).rows
        }

    expected = get_findings("plain.jsonl")
    assert len(expected) > 10
    for name in (*json_files, "a.jsonl.gz", "a.arrow"):
        assert get_findings(name) == expected, name


def test_template_that_rejects_pairs_closes_gate(audit, audit_dataset, tmp_path):
    model_directory = shutil.copytree(audit_dataset.tuned, tmp_path / "model")
    (model_directory / "chat_template.jinja").write_text("{{ raise_exception('no') }}")
    result = audit(f"{{}}/pairs.jsonl --model {model_directory} --fail-above 0")
    assert result.status == 2
    assert "2 × a chat that the template refuses" in result.stderr
