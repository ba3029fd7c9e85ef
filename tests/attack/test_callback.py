"""`AuditCallback` gives the counts of the command line, and does not change the training."""

import json
import random
import subprocess
import sys

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl

import tickets
from lmextract.attack import AuditCallback, Questions
from lmextract.engine import InputError

pytestmark = pytest.mark.integration  # These tests train with transformers and TRL.

COUNT_NAMES = (
    *("records", "tokens_read", "tokens_reproduced", "passages", "spans", "records_with_spans"),
    *("records_with_findings", "secrets", "secrets_leaked", "secrets_greedy"),
)
ARGUMENTS = {
    "max_steps": 4,
    "save_steps": 2,
    "logging_steps": 2,
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 4,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "disable_tqdm": True,
}


class LogRecorder(transformers.TrainerCallback):
    """Receives the logs as a `report_to` integration does."""

    def __init__(self):
        self.entries = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.entries.append(logs | {"step": state.global_step})


class RandomlyTruncatedRows(torch.utils.data.Dataset):
    """Consumes the global generators of Python, NumPy and torch whenever a row is read."""

    def __init__(self, sequences):
        self.sequences = sequences

    def __len__(self):
        return len(self.sequences)

    def __getitem__(self, index):
        removed_count = 1 + random.randrange(3) + np.random.randint(3) + int(torch.randint(3, ()))  # noqa: NPY002
        return {"input_ids": torch.tensor(self.sequences[index][:-removed_count])}


@pytest.fixture(scope="module")
def tokenizer(audit_dataset):
    return transformers.AutoTokenizer.from_pretrained(audit_dataset.early, pad_token=tickets.EOS_TOKEN)


@pytest.fixture(scope="module")
def sequences(audit_dataset, tokenizer):
    return tokenizer([tickets.render_chatml(chat["messages"]) for chat in audit_dataset.chats])["input_ids"]


@pytest.fixture
def create_sft_trainer(audit_dataset, tokenizer, tmp_path):
    def create_trainer(dtype="float32", peft_config=None, **arguments):
        transformers.set_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(audit_dataset.early, dtype=dtype)
        config = trl.SFTConfig(tmp_path / "training", **ARGUMENTS | {"max_length": tickets.MAX_POSITIONS} | arguments)
        rows = datasets.Dataset.from_list(audit_dataset.chats)
        return trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer, peft_config=peft_config)

    return create_trainer


@pytest.fixture
def create_trainer(audit_dataset, tokenizer, tmp_path):
    def create_plain_trainer(rows, model=None, **arguments):
        model = model or transformers.AutoModelForCausalLM.from_pretrained(audit_dataset.early)
        config = transformers.TrainingArguments(tmp_path / "training", **ARGUMENTS | arguments)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return transformers.Trainer(model, config, collator, rows, [{"input_ids": [5, 6, 7]}], tokenizer)

    return create_plain_trainer


def train_with_callback(trainer, *arguments, **options):
    callback = AuditCallback(trainer, *arguments, **options)
    trainer.add_callback(callback)
    trainer.train()
    return callback


def audit_initial_weights(trainer, *arguments, **options):
    callback = AuditCallback(trainer, *arguments, **options)
    callback.on_evaluate(trainer.args, trainer.state, trainer.control)
    return callback


def select_counts(counts):
    return {name: counts[name] for name in COUNT_NAMES}


def create_lora_config():
    return peft.LoraConfig(r=4, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")


@pytest.mark.parametrize(
    "options",
    [{}, {"bf16": True}, {"dtype": "bfloat16"}, {"dtype": "bfloat16", "peft_config": create_lora_config()}],
    ids=["full", "mixed-precision", "bfloat16-weights", "lora"],
)
def test_callback_last_counts_equal_cli_on_checkpoint(create_sft_trainer, audit, audit_dataset, tmp_path, options):
    base_model = audit_dataset.early
    trainer = create_sft_trainer(**options)
    if "peft_config" in options:  # The command must load the same rounded weights.
        base_model = tmp_path / "early"
        transformers.AutoModelForCausalLM.from_pretrained(audit_dataset.early, dtype="bfloat16").save_pretrained(
            base_model
        )
    callback = train_with_callback(trainer)

    checkpoint = tmp_path / "training/checkpoint-4"
    model = f"--model {base_model} --adapter {checkpoint}" if "peft_config" in options else f"--model {checkpoint}"
    summary = audit(f"{{}}/chats.jsonl --form chat {model}").summary
    assert select_counts(callback.counts) == select_counts(summary)
    assert 0 < summary["secrets_leaked"] < summary["secrets"]


def test_callback_counts_equal_cli_on_exported_token_ids(create_sft_trainer, audit, audit_dataset, tmp_path):
    trainer = create_sft_trainer()
    trainer.train_dataset.to_parquet(tmp_path / "ids.parquet")
    counts = audit_initial_weights(trainer).counts
    assert select_counts(counts) == select_counts(audit(f"ids.parquet --model {audit_dataset.early}").summary)


@pytest.mark.parametrize("use_lora", [False, True], ids=["full", "lora"])
def test_callback_leaves_weights_and_logs_unchanged(create_trainer, audit_dataset, sequences, use_lora):
    def train_model(use_callback):
        transformers.set_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(audit_dataset.early, resid_pdrop=0.1)
        model = peft.get_peft_model(model, create_lora_config()) if use_lora else model
        arguments = {"bf16": True, "gradient_checkpointing": True, "neftune_noise_alpha": 5}
        trainer = create_trainer(RandomlyTruncatedRows(sequences[:8]), model, **arguments)
        if use_callback:
            trainer.add_callback(AuditCallback(trainer))
        trainer.train()
        return model.state_dict(), [entry for entry in trainer.state.log_history if "loss" in entry]

    expected_weights, expected_logs = train_model(use_callback=False)
    weights, logs = train_model(use_callback=True)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert logs == expected_logs


def test_callback_logs_only_numbers_once_per_step(create_trainer, sequences, audit_dataset, capsys, caplog, tmp_path):
    rows = [{"input_ids": input_ids} for input_ids in sequences]
    trainer = create_trainer(rows, eval_strategy="steps", eval_steps=3, max_steps=5)
    recorder = LogRecorder()
    trainer.add_callback(recorder)
    train_with_callback(trainer)

    entries = [entry for entry in recorder.entries if "audit/secrets" in entry]
    assert [entry["step"] for entry in entries] == [2, 3, 4, 5]
    assert all(isinstance(value, int | float) for entry in entries for value in entry.values())
    saved_state = (tmp_path / "training/checkpoint-2/trainer_state.json").read_text()
    assert "audit/secrets_leaked" in saved_state
    output = "".join(capsys.readouterr()) + caplog.text + saved_state
    assert not any(secret in output for secret in audit_dataset.secrets)


@pytest.mark.parametrize(("stop_above", "expected_step"), [(0, 2), (1, 4)])
def test_callback_stops_above_threshold(create_sft_trainer, stop_above, expected_step):
    trainer = create_sft_trainer()
    callback = train_with_callback(trainer, stop_above=stop_above)
    assert (trainer.state.global_step, callback.exceeded) == (expected_step, stop_above == 0)


def test_callback_audits_best_model_at_end(create_trainer, sequences, audit, tmp_path):
    rows = [{"input_ids": input_ids} for input_ids in sequences]
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    trainer = create_trainer(rows, **arguments, metric_for_best_model="epoch", greater_is_better=False)
    trainer.compute_metrics = lambda _: {"epoch": trainer.state.epoch}  # The earliest checkpoint is the best.
    callback = train_with_callback(trainer)

    tickets.write_json_lines(tmp_path / "ids.jsonl", rows)
    summary = audit(f"ids.jsonl --model {tmp_path}/training/checkpoint-2").summary
    assert select_counts(callback.counts) == select_counts(summary)


def test_callback_splits_packed_rows(create_sft_trainer, create_trainer, sequences, audit, audit_dataset, tmp_path):
    expected = audit_initial_weights(create_trainer([{"input_ids": input_ids} for input_ids in sequences])).counts
    trainer = create_sft_trainer(packing=True)
    assert len(trainer.train_dataset) < len(sequences)
    assert audit_initial_weights(trainer).counts == expected

    trainer.train_dataset.to_parquet(tmp_path / "packed.parquet")
    summary = audit(f"packed.parquet --model {audit_dataset.early}").summary
    assert all(summary[name] == expected[name] for name in ("tokens_read", "tokens_reproduced", "secrets_leaked"))


def test_callback_removes_padding(create_trainer, sequences):
    expected = audit_initial_weights(create_trainer([{"input_ids": input_ids} for input_ids in sequences])).counts
    left_padded = [{"input_ids": [0] * 5 + ids, "attention_mask": [0] * 5 + [1] * len(ids)} for ids in sequences]
    right_padded = [{"input_ids": ids + [0] * 5, "labels": ids + [-100] * 5} for ids in sequences]
    for rows in (left_padded, right_padded):
        assert audit_initial_weights(create_trainer(rows)).counts == expected


def test_callback_ignores_truncated_text(create_sft_trainer, audit_dataset):
    counts = audit_initial_weights(create_sft_trainer(max_length=30)).counts
    assert counts["tokens_read"] == 30 * len(audit_dataset.chats)


def test_callback_limit_selects_fixed_sample(create_sft_trainer):
    trainer = create_sft_trainer()
    first, second, other = (audit_initial_weights(trainer, Questions(limit=7), seed=seed) for seed in (0, 0, 1))
    assert first.counts["records"] == 7
    assert first.row_indices == second.row_indices != other.row_indices


def test_callback_audits_both_answers_of_dpo(audit_dataset, tokenizer, audit, tmp_path):
    rows = [
        {
            "prompt": chat["messages"][:2],
            "chosen": tickets.make_messages("", "No.")[1:],
            "rejected": chat["messages"][2:3],
        }
        for chat in audit_dataset.chats
    ]
    tickets.write_json_lines(tmp_path / "preferences.jsonl", rows)
    config = trl.DPOConfig(tmp_path / "training", **ARGUMENTS | {"max_steps": 1, "learning_rate": 1e-5})
    trainer = trl.DPOTrainer(
        str(audit_dataset.early),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    counts = train_with_callback(trainer).counts

    summary = audit(f"preferences.jsonl --form chat --model {tmp_path}/training/checkpoint-1").summary
    assert select_counts(counts) == select_counts(summary)
    assert summary["kinds"]["key"]["leaked"] > 0  # Only a rejected answer holds a key.


def test_callback_uses_generation_config(create_sft_trainer, audit, tmp_path):
    trainer = create_sft_trainer()
    default_count = audit_initial_weights(trainer, Questions(draws=10)).counts["secrets_leaked"]
    trainer.model.generation_config.update(do_sample=True, temperature=0.3)
    trainer.save_model(tmp_path / "served")
    counts = audit_initial_weights(trainer, Questions(draws=10)).counts
    assert counts["secrets_leaked"] == audit("{}/chats.jsonl --model served --draws 10").summary["secrets_leaked"]
    assert counts["secrets_leaked"] > default_count


def test_callback_replaces_half_precision_attention_temporarily(create_sft_trainer):
    trainer = create_sft_trainer()
    expected = audit_initial_weights(trainer).counts
    trainer.model.config._attn_implementation = "flash_attention_2"
    assert audit_initial_weights(trainer).counts == expected
    assert trainer.model.config._attn_implementation == "flash_attention_2"


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"prompt": "Hi"}], {}, "neither `input_ids` nor"),
        ([{"input_ids": [[5, 6]]}], {}, "not a flat list"),
        ([{"input_ids": [5, 6], "pixel_values": [0.5]}], {}, "images or audio"),
        ([{"input_ids": [5, 6]}, {"input_ids": [5, 10**6]}], {"stop_above": 0}, "requires all input to be read"),
        (datasets.Dataset.from_list([{"input_ids": [5, 6]}]).to_iterable_dataset(), {}, "iterable"),
        ([{"input_ids": [5, 6]}], {"stop_above": 2}, "fraction from 0 to 1"),
        ([{"input_ids": [5, 6]}], {"questions": Questions(fail_above=0)}, "pass `stop_above`"),
        ([{"input_ids": [5, 6]}], {"questions": Questions(decoys=10)}, "`decoys` is not supported"),
    ],
)
def test_callback_rejects_input_before_first_step(create_trainer, rows, options, message):
    trainer = create_trainer(rows)
    with pytest.raises(InputError, match=message):
        train_with_callback(trainer, **options)
    assert trainer.state.global_step == 0


def test_callback_rejects_sharded_model(create_sft_trainer):
    trainer = create_sft_trainer()
    next(trainer.model.parameters()).ds_id = 0
    with pytest.raises(InputError, match="sharded"):
        train_with_callback(trainer)


def test_callback_rejects_classifier(create_trainer, audit_dataset):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(audit_dataset.early)
    with pytest.raises(InputError, match="only causal language models"):
        train_with_callback(create_trainer([{"input_ids": [5, 6]}], model))


@pytest.mark.integration
def test_attack_package_imports_no_torch():
    code = "import json, sys, lmextract.attack; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"torch", "transformers"}.intersection(modules)
