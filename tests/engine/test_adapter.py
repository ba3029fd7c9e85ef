"""Adapters that peft writes, against peft's own forward pass."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch

import oracles
from lmextract.engine import Beam, Checkpoint, Contrastive, Engine, Greedy, InputError, Sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SOFT_PROMPT_LENGTH = 7
PEFT_CONFIG_FACTORIES = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False),
    "soft_prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=SOFT_PROMPT_LENGTH),
    "lm_head_lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["lm_head"]),
    "prefix_tuning": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}
MERGEABLE_SETTINGS = [
    {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
    {"use_dora": True},
    {"bias": "all"},
    {"lora_bias": True},
    {"exclude_modules": ["k_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
    {"modules_to_save": ["down_proj"]},
    {"trainable_token_indices": [0, 3]},
    *({"init_lora_weights": method} for method in ("gaussian", "orthogonal", "pissa", "olora")),
]
ADDED_TOKEN_SETTINGS = [
    {},
    {"modules_to_save": ["embed_tokens", "lm_head"]},
    {"trainable_token_indices": [23, 24]},
    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
]


def save_adapter(model_directory, adapter_type, output_directory, **save_options):
    """Save a random adapter of `adapter_type` for the model in `model_directory`, and return the peft model."""
    torch.manual_seed(0)
    peft_model = peft.get_peft_model(Checkpoint(model_directory).load_model(), PEFT_CONFIG_FACTORIES[adapter_type]())
    peft_model.save_pretrained(output_directory, **save_options)
    return peft_model.eval()


def update_json(path, changes):
    """Overwrite the keys of the JSON object in `path` with `changes`."""
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def lora_directory(tiny_model_directory, tmp_path):
    save_adapter(tiny_model_directory, "lora", tmp_path / "lora")
    return tmp_path / "lora"


@pytest.fixture
def soft_prompt_engine(tiny_model_directory, tmp_path):
    save_adapter(tiny_model_directory, "soft_prompt", tmp_path)
    return Engine(tiny_model_directory, "cpu", "float32", adapter=tmp_path)


@pytest.mark.parametrize("name", ["neo", "odd", "gpt2", "neox", "llama", "olmo2"])
@pytest.mark.parametrize("adapter_type", ["lora", "soft_prompt"])
@pytest.mark.parametrize("stored_dtype", ["float32", "float16"])
def test_adapter_logprobs_match_peft(tiny_model_directories, tmp_path, name, adapter_type, stored_dtype):
    model_directory = tmp_path / "model"
    Checkpoint(tiny_model_directories[name]).load_model(stored_dtype).save_pretrained(model_directory)
    peft_model = save_adapter(model_directory, adapter_type, tmp_path)
    prefixes = oracles.make_random_prefixes()
    engine = Engine(model_directory, "cpu", "float32", adapter=tmp_path)
    for strategy in (Beam(3), Sample(3, top_k=0), Contrastive(2)):
        candidates = oracles.collect_candidates(engine, prefixes, strategy, 4)
        for example_id in set(candidates.example_id):
            actual = oracles.select_example(candidates, example_id)
            input_ids = torch.tensor([[*prefixes[example_id], *tokens] for tokens in actual.tokens])
            with torch.no_grad():
                logprobs = peft_model(input_ids).logits[:, -5:-1].log_softmax(-1)
            expected = logprobs.gather(2, input_ids[:, -4:, None])[..., 0]
            np.testing.assert_allclose(actual.token_logprobs, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "settings", "vocab_size"),
    [("biased-llama", settings, 23) for settings in MERGEABLE_SETTINGS]
    + [(name, settings, 25) for name in ("llama", "qwen2") for settings in ADDED_TOKEN_SETTINGS],
    ids=repr,
)
@pytest.mark.parametrize("stored_dtype", ["float32", "bfloat16"])
def test_merged_lora_setting_matches_peft(tiny_model_directories, tmp_path, name, settings, vocab_size, stored_dtype):
    torch.manual_seed(0)
    model_directory = tmp_path / "model"
    Checkpoint(tiny_model_directories[name]).load_model(stored_dtype).save_pretrained(model_directory)
    hf_model = Checkpoint(model_directory).load_model()
    hf_model.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = peft.LoraConfig(target_modules=["q_proj", "k_proj", "v_proj"], **settings)
    peft_model = peft.get_peft_model(hf_model, config).eval()
    for weight in peft_model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    peft_model.save_pretrained(tmp_path)
    prefix = [0]
    suffix = [vocab_size - 1, 3, 5, vocab_size - 2, 1]
    (batch,) = Engine(model_directory, "cpu", "float32", adapter=tmp_path).read([prefix], [suffix])
    assert batch.verdicts.logprob == pytest.approx(
        oracles.compute_token_logprobs(peft_model, prefix, [suffix])[0], abs=5e-4
    )


def test_half_precision_model_includes_lora(tiny_model_directory, lora_directory):
    checkpoint = Checkpoint(tiny_model_directory, lora_directory)
    half_weights = checkpoint.load_model("bfloat16").state_dict()
    for name, weight in checkpoint.load_model("float32").state_dict().items():
        assert torch.equal(half_weights[name], weight.to(half_weights[name].dtype))


def test_soft_prompt_is_computed_once_for_all_examples(engine, soft_prompt_engine):
    prefixes = [[token, 1, 2] for token in range(9)]
    base_rows = next(engine.generate(prefixes, Greedy(), 3)).work.token_count
    assert next(soft_prompt_engine.generate(prefixes, Greedy(), 3)).work.token_count == base_rows + SOFT_PROMPT_LENGTH


def test_soft_prompt_is_planned_once_for_all_examples(engine, soft_prompt_engine):
    prefixes = [[token, 1, 2] for token in range(9)]
    base_slots = engine.plan(prefixes, Greedy(), 3).slot_count
    assert soft_prompt_engine.plan(prefixes, Greedy(), 3).slot_count == base_slots + SOFT_PROMPT_LENGTH


def test_soft_prompt_reduces_max_length(soft_prompt_engine):
    with pytest.raises(InputError, match=r"\b313\b"):
        soft_prompt_engine.plan([[1] * 311], Greedy(), 3)


def test_soft_prompt_ids_are_rejected_in_prefixes(soft_prompt_engine):
    with pytest.raises(InputError, match=r"id 23\b"):
        soft_prompt_engine.plan([[23]], Greedy(), 3)


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_checkpoint_rejects_adapter_in_model_directory(tiny_model_directory, tmp_path, safe_serialization):
    directory = shutil.copytree(tiny_model_directory, tmp_path / "both")
    save_adapter(tiny_model_directory, "lora", directory, safe_serialization=safe_serialization)
    with pytest.raises(InputError, match="pass it as `adapter`"):
        _ = Checkpoint(directory).config
    with pytest.raises(InputError, match="pass it as `adapter`"):
        Checkpoint(directory).load_model()


def test_pickled_adapter_error_names_remedy(tiny_model_directory, tmp_path):
    save_adapter(tiny_model_directory, "lora", tmp_path, safe_serialization=False)
    with pytest.raises(InputError, match=r"adapter_model\.bin.*safe_serialization=True"):
        Checkpoint(tiny_model_directory, tmp_path)


@pytest.mark.parametrize(
    ("name", "adapter_type", "message"),
    [
        ("neo", "prefix_tuning", "PREFIX_TUNING"),
        ("gemma3", "soft_prompt", "soft prompt cannot be run exactly"),
        ("neo", "lm_head_lora", "tied embeddings"),
    ],
)
def test_unsupported_adapter_is_rejected(tiny_model_directories, tmp_path, name, adapter_type, message):
    save_adapter(tiny_model_directories[name], adapter_type, tmp_path)
    with pytest.raises(InputError, match=message):
        Engine(tiny_model_directories[name], adapter=tmp_path).load_model()


def test_adapter_of_another_model_is_rejected(tiny_model_directories, lora_directory):
    with pytest.raises(InputError, match="was made for the model"):
        Engine(tiny_model_directories["odd"], adapter=lora_directory).load_model()


@pytest.mark.parametrize(
    "edit_tensors",
    [lambda tensors: dict(list(tensors.items())[1:]), lambda tensors: tensors | {"stray.lora_A.weight": torch.ones(1)}],
    ids=["missing", "unexpected"],
)
def test_lora_with_mismatched_keys_is_rejected(tiny_model_directory, lora_directory, edit_tensors):
    weights_path = lora_directory / "adapter_model.safetensors"
    safetensors.torch.save_file(edit_tensors(safetensors.torch.load(weights_path.read_bytes())), weights_path)
    with pytest.raises(InputError, match="differ in 1 weights"):
        Engine(tiny_model_directory, adapter=lora_directory).load_model()


@pytest.mark.parametrize("config_text", ["[]", "{", json.dumps({"peft_type": "PROMPT_TUNING"})])
def test_adapter_with_invalid_config_is_rejected(tiny_model_directory, lora_directory, config_text):
    (lora_directory / "adapter_config.json").write_text(config_text)
    with pytest.raises(InputError, match="damaged"):
        Engine(tiny_model_directory, adapter=lora_directory)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [1]),
        ("init_lora_weights", "loftq"),
        ("unknown_setting", 0),
    ],
)
def test_unmergeable_lora_setting_is_rejected_by_name(tiny_model_directory, lora_directory, setting, value):
    update_json(lora_directory / "adapter_config.json", {setting: value})
    with pytest.raises(InputError, match=f"sets {setting},"):
        Engine(tiny_model_directory, adapter=lora_directory)


def test_lora_of_4_bit_model_applies_only_to_16_bit_model(tiny_model_directory, tmp_path):
    quantized_directory = shutil.copytree(tiny_model_directory, tmp_path / f"{tiny_model_directory.name}-bnb-4bit")
    save_adapter(quantized_directory, "lora", tmp_path / "lora")
    update_json(quantized_directory / "config.json", {"quantization_config": {"quant_method": "bitsandbytes"}})
    with pytest.raises(InputError, match="pass its 16-bit weights"):
        Engine(quantized_directory, "cpu", adapter=tmp_path / "lora").read([[1]], [[2]])
    assert Engine(tiny_model_directory, "cpu", adapter=tmp_path / "lora").load_model()
