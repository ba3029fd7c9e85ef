"""Add chat and pair audits, an unfinished tuning and the `--json` outputs to the sample directory in `sys.argv[1]`.

Run it after `make_samples.py`, with the release that defines the format version. Never regenerate released samples.
"""

import contextlib
import io
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tokenizers
import torch
import transformers

from lmextract.attack import Lora, Run, run_audit, tune
from lmextract.cli import main
from lmextract.data import Sources, load_examples
from lmextract.engine import Engine

CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
NAMES = "Bakori", "Dumesa", "Filuno", "Kovati", "Lirebu", "Motaki"
MODEL_OPTIONS = "--device cpu --dtype float32"
COMMANDS = {
    "generate": f"generate x_prefix.npy[8:] --model model {MODEL_OPTIONS} --strategy beam --out out/train",
    "run": f"run x_prefix.npy[:8] --model model {MODEL_OPTIONS} --train x_prefix.npy[8:] --out out/run",
    "run-dry": "run x_prefix.npy --model model --dry-run --card h100",
    "rank": "rank out/run",
    "score": "score run/submission.csv x_prefix.npy[:8] --model model",
    "tune": f"tune x_prefix.npy --model model {MODEL_OPTIONS} --epochs 1 --rank 2 --out out/adapter",
    "complete": f"complete Reach --model chat-model {MODEL_OPTIONS} --suffix-length 4",
    "data-build": "data build chats.jsonl --model chat-model --limit 3 --out out/examples.jsonl",
    "audit-examples": f"audit x_prefix.npy[:8] --control x_prefix.npy[8:16] --model model {MODEL_OPTIONS} --out out/a",
    "audit-sources": f"audit chats.jsonl damaged.jsonl --control pairs.jsonl --model chat-model {MODEL_OPTIONS}"
    " --reference chat-model --exposure --decoys 10 --near-verbatim --out out/b",
    "audit-dry": f"audit chats.jsonl --model chat-model {MODEL_OPTIONS} --dry-run",
    "probe": f"probe --against chats.jsonl --model chat-model {MODEL_OPTIONS} --tokens 400 --out out/probe",
    "compare-audits": "compare chats-finished chats-finished",
    "compare-runs": "compare run run",
}


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_sources():
    """Write chats and pairs, and return the training text of all but the last record of each file."""
    chats = [
        [
            {"role": "user", "content": f"Reach {name}?"},
            {"role": "assistant", "content": f"Write to {name.lower()}@example.com before day {index} of the month."},
        ]
        for index, name in enumerate(NAMES)
    ]
    pairs = [
        {"prompt": f"{name} is billed at:", "completion": f" {name.lower()[::-1]}@example.org, in weekly parts."}
        for name in NAMES
    ]
    write_jsonl("chats.jsonl", ({"id": index, "messages": messages} for index, messages in enumerate(chats)))
    write_jsonl("pairs.jsonl", pairs)
    Path("damaged.jsonl").write_text('{"text": "A valid record."}\n{"text": \n{"unknown": 1}\n')
    chat_texts = ["".join(f"<{turn['role']}>{turn['content']}\n" for turn in messages) for messages in chats]
    return chat_texts[:-1] + [pair["prompt"] + pair["completion"] for pair in pairs[:-1]]


def train_chat_model(texts):
    vocabulary = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<end>", chat_template=CHAT_TEMPLATE
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary), max_position_embeddings=160, tie_word_embeddings=True, eos_token_id=0, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    token_ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(400):
        model(token_ids, labels=token_ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("chat-model")
    tokenizer.save_pretrained("chat-model")


def write_audits(name):
    """Write a finished audit of `name`.jsonl, and one that is interrupted after three texts are scored."""
    engine = Engine("chat-model", "cpu", "float32")
    audit = run_audit(engine, Sources(f"{name}.jsonl"), f"{name}-finished")
    read = engine.read

    def read_three_texts(prefixes, suffixes, *args, **kwargs):
        yield from read(prefixes[:3], suffixes[:3], *args, **kwargs)
        raise KeyboardInterrupt

    with patch.object(engine, "read", read_three_texts), contextlib.suppress(KeyboardInterrupt):
        run_audit(engine, Sources(f"{name}.jsonl"), f"{name}-unfinished")
    return audit.table().to_pylist()


def write_unfinished_tuning(examples):
    """Interrupt a tuning in its second epoch, and return the validation checks of an uninterrupted one."""
    engine = Engine("model", "cpu", "float32")
    settings = Lora(epochs=3, rank=2, learning_rate=0.02)
    batch_sizes = []

    def interrupt_in_second_epoch(example_count, token_count):
        batch_sizes.append(example_count)
        if sum(batch_sizes) > 1.3 * len(examples):
            raise KeyboardInterrupt

    def track_progress(*args):
        return contextlib.nullcontext(interrupt_in_second_epoch)

    with patch(f"{tune.__module__}.SAVE_SECONDS", 0), contextlib.suppress(KeyboardInterrupt):
        tune(engine, examples, "tuning-unfinished", settings, progress=track_progress)
    with tempfile.TemporaryDirectory() as directory:
        return tune(engine, examples, directory, settings).metadata["checks"]


def write_example_arrays():
    runs = Run.open("run"), Run.open("run/train")
    for name, attribute in {"x_prefix.npy": "prefixes", "x_suffix.npy": "suffixes"}.items():
        rows = [row for run in runs for row in getattr(run.read_examples(), attribute)]
        np.save(name, np.array(rows, np.uint16))


def capture_json_output(command):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        main([*command.split(), "--json"])
    return json.loads(stdout.getvalue())


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    Path.resolve = lambda path, strict=False: path  # The samples must not contain absolute paths.
    train_chat_model(write_sources())
    write_example_arrays()
    expected = {name: write_audits(name) for name in ("chats", "pairs")}
    expected["tuning_checks"] = write_unfinished_tuning(load_examples("x_prefix.npy"))

    Path("out").mkdir()
    outputs = {name: {"command": line, "output": capture_json_output(line)} for name, line in COMMANDS.items()}
    examples = Path("out/examples.jsonl").read_text().splitlines()
    expected["sampled_suffixes"] = [json.loads(line)["suffix_text"] for line in examples]
    shutil.rmtree("out")

    Path("expected-chats.json").write_text(json.dumps(expected) + "\n")
    Path("json-outputs.json").write_text(json.dumps(outputs, indent=1) + "\n")
    for lock in Path().rglob(".lock"):
        lock.unlink()
