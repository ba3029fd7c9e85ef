"""Write a sample of each stored format to the new directory in `sys.argv[1]`.

Run it when the run or the ranker format gets a new version. `make_audit_samples.py` writes only the audits. Never
regenerate released samples: they represent what users have stored.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from make_audit_samples import remove_lock_files, write_audit_samples

from lmextract.attack import Lora, generate, run_attack
from lmextract.data import Corpus, Examples
from lmextract.engine import Engine, Greedy, Sample
from lmextract.mia import KnownText

VOCAB_SIZE = 23


def write_model():
    """Write a random GPT-2 whose tokens are the letters from `a`."""
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_head": 1, "n_layer": 1, "n_inner": 16, "n_positions": 12, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=VOCAB_SIZE, bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({chr(97 + index): index for index in range(VOCAB_SIZE)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="a").save_pretrained("model")


def make_examples(engine):
    """Return examples of which `engine` reproduces two in three."""
    generator = np.random.default_rng(0)
    prefixes = generator.integers(VOCAB_SIZE, size=(128, 5))
    (batch,) = engine.generate(prefixes, Greedy(), 3)
    suffixes = batch.candidates.tokens
    suffixes[1::3] = generator.integers(VOCAB_SIZE, size=suffixes[1::3].shape)
    return Examples.from_sequences("random ids", prefixes, suffixes)


def write_texts(path, examples):
    pairs = zip(examples.prefixes, examples.suffixes, strict=True)
    texts = ("".join(chr(97 + token_id) for token_id in [*prefix, *suffix]) for prefix, suffix in pairs)
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def write_run_samples(engine, examples):
    """Write two runs, a ranker and an adapter, and return the values that a later release must read from them."""
    train = examples[8:]
    tuning = Lora(epochs=1, rank=2, learning_rate=0.02)
    run = run_attack(
        engine, examples[:8], "run", "best", train=train, tuning=tuning, known=KnownText(Corpus.from_examples(train))
    )
    pruned_run = generate(engine, examples[:8], "kept", Sample(9, keep=2, stop_at_end=True))
    adapted_batch = next(engine.with_adapter("run/adapter").read(examples.prefixes[:1], examples.suffixes[:1]))
    return {
        "candidates": run.read_candidates().tokens.tolist(),
        "logprobs": run.read_candidates().logprob.tolist(),
        "distinct": pruned_run.read_candidates().distinct.tolist(),
        "solved": run.score().solved,
        "chances": run.read_ranking().chances.tolist(),
        "adapted_logprobs": adapted_batch.verdicts.logprob.tolist(),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    Path.resolve = lambda path, strict=False: path  # The samples must not contain absolute paths.
    write_model()
    engine = Engine("model", "cpu", "float32")
    examples = make_examples(engine)
    write_texts("texts.jsonl", examples[:8])
    write_texts("controls.jsonl", examples[8:16])
    expected = write_run_samples(engine, examples) | write_audit_samples(examples[:8], examples[8:16])
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    remove_lock_files()
