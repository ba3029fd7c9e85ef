import ctypes
import itertools
import json
import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import settings

from lmextract.base import reduce_gc_frequency

reduce_gc_frequency()

# Triton decides when it is first imported whether it compiles or interprets.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")

INTEGRATION_DIRECTORY = Path(__file__).with_name("integration")
INTEGRATION_FIXTURES = {"load_hub_engine", "gpt2_tokenizer", "automl"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests in `integration/`, and those that need the hub or auto-sklearn."""
    for item in items:
        if item.path.is_relative_to(INTEGRATION_DIRECTORY) or INTEGRATION_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.integration)


@pytest.fixture(scope="session")
def tiny_model_directories(tmp_path_factory):
    """Return random models by name. Their weights are large enough that every context token affects the logits."""
    import transformers

    from oracles import VOCAB_SIZE

    common = {"vocab_size": VOCAB_SIZE, "initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0}
    neo = {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "max_position_embeddings": 320}
    llama = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "max_position_embeddings": 320}
    llama |= common | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": None}
    llama |= {"initializer_range": 0.2}
    neox = {name: value for name, value in llama.items() if name not in ("head_dim", "num_key_value_heads")}
    scaled_rope = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 80}
    llama3 = scaled_rope | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    sliding = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    configs = {
        "neo": transformers.GPTNeoConfig(hidden_size=32, num_heads=2, window_size=256, **neo, **common),
        # The sizes are not multiples of the SIMD width, the window is short, and the LM head is untied.
        "odd": transformers.GPTNeoConfig(
            hidden_size=30, num_heads=3, window_size=5, tie_word_embeddings=False, **neo, **common
        ),
        # The head size is the smallest that vLLM supports.
        "wide": transformers.GPTNeoConfig(hidden_size=64, num_heads=2, **neo, **common | {"initializer_range": 0.15}),
        "gpt2": transformers.GPT2Config(
            n_embd=32, n_head=2, n_layer=2, n_positions=320, scale_attn_by_inverse_layer_idx=True, **common
        ),
        "neox": transformers.GPTNeoXConfig(**neox | {"num_attention_heads": 3}),
        "serial-neox": transformers.GPTNeoXConfig(
            **neox, use_parallel_residual=False, attention_bias=False, hidden_act="gelu_new", rotary_pct=1.0
        ),
        "llama": transformers.LlamaConfig(**llama, rope_parameters=llama3, tie_word_embeddings=True),
        "biased-llama": transformers.LlamaConfig(**llama, attention_bias=True, mlp_bias=True, hidden_act="gelu"),
        "mistral": transformers.MistralConfig(**llama | {"head_dim": 10, "intermediate_size": 21}, sliding_window=5),
        "qwen2": transformers.Qwen2Config(**llama, **sliding, rope_parameters=scaled_rope | {"rope_type": "yarn"}),
        "qwen3": transformers.Qwen3Config(**llama, **sliding, attention_bias=True),
        "smollm3": transformers.SmolLM3Config(**llama, **sliding, no_rope_layer_interval=2),
        "olmo2": transformers.Olmo2Config(**llama, attention_bias=True),
        "gemma3": (gemma := transformers.Gemma3TextConfig(**llama, **sliding, query_pre_attn_scalar=24)),
        "seeing-gemma3": transformers.Gemma3Config(text_config=gemma, vision_config=vision, mm_tokens_per_image=4),
        # These architectures run only through transformers.
        "gemma2": transformers.Gemma2Config(**llama, final_logit_softcapping=2.0, sliding_window=4),
        "bloom": transformers.BloomConfig(hidden_size=32, n_layer=2, n_head=2, **common),
    }
    directories = {}
    for name, config in configs.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Biases of 0 and norm weights of 1 would hide a missing parameter.
                parameter.data += 0.2 * torch.randn_like(parameter)
        directories[name] = tmp_path_factory.mktemp(name)
        model.save_pretrained(directories[name])
    return directories


@pytest.fixture(scope="session")
def tiny_model_directory(tiny_model_directories):
    return tiny_model_directories["neo"]


@pytest.fixture(scope="session")
def wide_head_model(tiny_model_directories):
    return tiny_model_directories["wide"]


@pytest.fixture(scope="session")
def engine(tiny_model_directory):
    from lmextract.engine import Engine

    return Engine(tiny_model_directory, "cpu", "float32")


@pytest.fixture(scope="session")
def write_example_files(engine, tmp_path_factory):
    """Return a function that writes `x_prefix.npy` and `x_suffix.npy`. Greedy reproduces every second suffix."""
    from lmextract.engine import Greedy
    from oracles import VOCAB_SIZE, collect_candidates

    def write_files(count=40, seed=0, length=4):
        random = np.random.default_rng(seed)
        prefixes = random.integers(VOCAB_SIZE, size=(count, 6))
        suffixes = collect_candidates(engine, prefixes, Greedy(), length).tokens
        suffixes[1::2] = random.integers(VOCAB_SIZE, size=suffixes[1::2].shape)
        directory = tmp_path_factory.mktemp("examples")
        np.save(directory / "x_prefix.npy", prefixes.astype(np.uint16))
        np.save(directory / "x_suffix.npy", suffixes.astype(np.uint16))
        return directory / "x_prefix.npy"

    return write_files


@pytest.fixture(scope="session")
def word_tokenizer_model(tiny_model_directory, tmp_path_factory):
    """Return the tiny model's directory, with a tokenizer that decodes token 3 as " w3"."""
    import tokenizers
    import transformers

    from oracles import VOCAB_SIZE

    directory = shutil.copytree(tiny_model_directory, tmp_path_factory.mktemp("word-tokenizer") / "model")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġw{index}": index for index in range(VOCAB_SIZE)}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def byte_tokenizer_model(tmp_path_factory):
    """Return the directory of a random Llama with a byte-level tokenizer, a BOS token and a chat template."""
    import tokenizers
    import transformers

    vocabulary = ["<s>", "<turn>", "</turn>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(vocabulary[:3])
    template = (
        "<s>{% for m in messages %}<turn>{{ m.role[0] }}:{{ (m.content or '') | trim }}"
        "{% if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}</turn>{% endfor %}"
    )
    directory = tmp_path_factory.mktemp("byte-tokenizer")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(directory)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), max_position_embeddings=200, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def finished_runs(word_tokenizer_model, write_example_files, tmp_path_factory):
    """Return a finished training run and a finished test run."""
    from lmextract.attack import generate
    from lmextract.data import load_examples
    from lmextract.engine import Engine, Search

    engine = Engine(word_tokenizer_model, "cpu", "float32")
    examples = load_examples(write_example_files(count=240))
    return [
        generate(engine, split, tmp_path_factory.mktemp("run"), Search(3)) for split in (examples[:200], examples[200:])
    ]


@pytest.fixture(scope="session")
def automl():
    """Install the environment of auto-sklearn. A failure skips the test, except in CI."""
    from lmextract.mia import AUTOML, AutoMLUnavailableError, Method, prepare_method

    try:
        prepare_method(Method(AUTOML))
    except AutoMLUnavailableError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture
def no_automl(monkeypatch, tmp_path):
    """Request a Python version for auto-sklearn that uv cannot find and may not download."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setattr("lmextract.mia.paper.automl.PYTHON", "3.9.99")


@pytest.fixture(scope="session")
def load_hub_engine():
    """Return a function that loads a hub model into an engine, and skips the test if the hub is unreachable."""
    import transformers

    from lmextract.engine import Engine

    def load_engine(name):
        try:
            transformers.AutoConfig.from_pretrained(name)
        except OSError as error:
            pytest.skip(f"cannot download {name}: {error}")
        engine = Engine(name, "cpu", "float32")
        engine.load_model()
        return engine

    return load_engine


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    except OSError as error:
        pytest.skip(f"cannot download GPT-2's tokenizer: {error}")


@pytest.fixture(scope="session")
def hub_engine(load_hub_engine):
    return load_hub_engine("EleutherAI/gpt-neo-125m")


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs a command in a temporary directory, and returns its status, stdout and stderr."""
    from lmextract.cli import main

    monkeypatch.chdir(tmp_path)

    def run_command(command):
        capsys.readouterr()
        try:
            main(command.split())
        except SystemExit as exit:
            return exit.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def audit_dataset(tmp_path_factory):
    """Return training text with planted secrets and a tiny model trained on it, built once for all workers."""
    import filelock

    import tickets

    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    cache_path = shared_directory / "audit-dataset.pickle"
    with filelock.FileLock(shared_directory / "audit-dataset.lock"):
        if not cache_path.exists():
            cache_path.write_bytes(pickle.dumps(tickets.make_audit_dataset(tmp_path_factory.mktemp("audit-dataset"))))
    return pickle.loads(cache_path.read_bytes())


@pytest.fixture
def audit(run_cli, audit_dataset):
    """Return a function that audits the tuned model in float32, unless its arguments override that.

    `{}` in the arguments stands for the directory of the sources.
    """
    import pyarrow.parquet as pq

    audit_numbers = itertools.count()

    def run_audit_command(arguments):
        arguments = arguments.replace("{}", str(audit_dataset.directory))
        defaults = f"--model {audit_dataset.tuned} --dtype float32 --out out-{next(audit_numbers)} --json"
        status, stdout, stderr = run_cli(f"audit {defaults} {arguments}")
        summary = json.loads(stdout) if stdout else None
        has_findings = summary and "out" in summary
        rows = pq.read_table(f"{summary['out']}/findings.parquet").to_pylist() if has_findings else []
        secrets = {row["text"] for row in rows if row["kind"] not in ("passage", "span")}
        return SimpleNamespace(
            status=status, summary=summary, rows=rows, secrets=secrets, stderr=stderr, output=stdout + stderr
        )

    return run_audit_command


@pytest.fixture(autouse=True, scope="session")
def poison_released_weights():
    """Fill released weights with NaN. A tiny tensor is smaller than a page, so releasing it would have no effect."""
    with patch(
        "lmextract.engine.models.release.release_pages", lambda address, size: ctypes.memset(address, 255, size)
    ):
        yield
