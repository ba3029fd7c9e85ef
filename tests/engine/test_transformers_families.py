"""MoE, hybrid and multimodal models in bfloat16 checkpoints, against unpadded float32 transformers and peft."""

import dataclasses
import json

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import oracles
from lmextract.engine import Checkpoint, Engine, Greedy, InputError
from lmextract.engine.models.upcasting import place_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PREFIXES = oracles.make_random_prefixes([1, 9])
SUFFIXES = oracles.make_random_prefixes([5, 11], seed=1)
# Each config takes those of the settings that it has.
TINY_SETTINGS = {
    key: value
    for value, keys in [
        (None, "pad_token_id bos_token_id eos_token_id"),
        (0.1, "initializer_range"),
        (1, "n_group n_groups topk_group first_k_dense_replace num_dense_layers attn_layer_offset depth"),
        (2, "num_hidden_layers num_attention_heads num_key_value_heads num_experts_per_tok top_k_experts o_groups"),
        (2, "linear_num_key_heads linear_num_value_heads linear_num_heads attn_layer_period indexer_n_heads"),
        (4, "num_experts num_local_experts n_routed_experts sliding_window num_heads mamba_n_heads mamba_num_heads"),
        (8, "state_size ssm_state_size mamba_d_state chunk_size mamba_chunk_size attention_chunk_size hc_lowrank"),
        (8, "qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input index_n_heads laurel_rank"),
        (16, "head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim"),
        (16, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim num_position_embeddings"),
        (24, "intermediate_size intermediate_size_mlp moe_intermediate_size shared_intermediate_size"),
        (24, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
        (oracles.VOCAB_SIZE, "vocab_size vocab_size_per_layer_input"),
        (32, "hidden_size out_hidden_size embed_dim"),
        (64, "mamba_d_ssm"),
    ]
    for key in keys.split()
}
LINEAR_LAYERS = {"layer_types": ["linear_attention", "full_attention"]}
SLIDING_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
CONV_LAYERS = {"layer_types": ["conv", "full_attention"]}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
TEXT_SETTINGS = {
    "deepseek_v3": {},
    "deepseek_v32": {},
    "deepseek_v4": {},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2},
    "falcon_h1": {},
    "gemma3n_text": SLIDING_LAYERS | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.9, 0.0]},
    "gemma4_text": SLIDING_LAYERS | {"enable_moe_block": True, "global_head_dim": 16},
    "glm4_moe": {},
    "glm_moe_dsa": {},
    "gpt_oss": {},
    "granitemoehybrid": LINEAR_LAYERS,
    "jamba": {},
    "kimi_linear": LINEAR_LAYERS,
    "lfm2": CONV_LAYERS,
    "lfm2_moe": CONV_LAYERS,
    "lfm3": CONV_LAYERS,
    "llama4_text": {},
    "mamba2": {},
    "minimax_m2": {},
    "mistral4": {},
    "mixtral": {},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    "olmo_hybrid": LINEAR_LAYERS,
    "olmoe": {},
    "qwen2_moe": {},
    "qwen3_5_moe_text": LINEAR_LAYERS,
    "qwen3_5_text": LINEAR_LAYERS,
    "qwen3_moe": {},
    "qwen3_next": LINEAR_LAYERS,
    "qwen4_moe_text": LINEAR_LAYERS,
}
# The model type, and those of its decoder and its vision tower.
MULTIMODAL_TYPES = {
    "mistral3": ("mistral3", "mistral", "pixtral"),
    "ministral3": ("mistral3", "ministral3", "pixtral"),
    "llava": ("llava", "llama", "clip_vision_model"),
    "qwen2_5_vl": ("qwen2_5_vl", "qwen2_5_vl_text", "qwen2_5_vl_vision"),
    "qwen3_vl": ("qwen3_vl", "qwen3_vl_text", "qwen3_vl_vision"),
    "qwen3_5": ("qwen3_5", "qwen3_5_text", "qwen3_5_vision"),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_moe_vision"),
}
EXPERT_PARAMETERS = ["experts.gate_up_proj", "experts.down_proj"]


def create_tiny_config(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    keys = {field.name for field in dataclasses.fields(config_class)}
    settings = {key: value for key, value in TINY_SETTINGS.items() if key in keys}
    return config_class(**settings | TEXT_SETTINGS.get(model_type, MROPE if "vl_text" in model_type else {}))


def get_auto_class(name):
    return AutoModelForImageTextToText if name in (*MULTIMODAL_TYPES, "mistral4") else AutoModelForCausalLM


def save_random_model(name, directory, float32_suffix=None):
    """Save a random model in bfloat16, except its vectors and the weights whose names end in `float32_suffix`."""
    if name in MULTIMODAL_TYPES:
        model_type, *part_types = MULTIMODAL_TYPES[name]
        text_config, vision_config = (create_tiny_config(part_type).to_dict() for part_type in part_types)
        config = transformers.CONFIG_MAPPING[model_type](text_config=text_config, vision_config=vision_config)
    else:
        config = create_tiny_config(name)
    torch.manual_seed(0)
    hf_model = get_auto_class(name).from_config(config)
    for key, weight in hf_model.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight)
        if weight.ndim >= 2 and not (float32_suffix and key.endswith(float32_suffix)):
            weight.data = weight.data.bfloat16()
    hf_model.save_pretrained(directory)
    return directory


def save_random_lora(hf_model, directory, **settings):
    """Save a LoRA with `settings` that changes the output of `hf_model`, and return the unmerged peft model."""
    torch.manual_seed(0)
    peft_model = peft.get_peft_model(hf_model, peft.LoraConfig(r=2, lora_alpha=3, **settings)).eval()
    for weight in peft_model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    peft_model.save_pretrained(directory)
    return peft_model


@torch.no_grad()
def compute_expected_logprobs(hf_model):
    """Return the log-probs of all `SUFFIXES`, from one unpadded forward pass each."""
    logprobs = []
    for prefix, suffix in zip(PREFIXES, SUFFIXES, strict=True):
        logits = hf_model(input_ids=torch.tensor([[*prefix, *suffix[:-1]]]), use_cache=False).logits[0, -len(suffix) :]
        logprobs.append(logits.log_softmax(1)[range(len(suffix)), suffix])
    return torch.cat(logprobs).numpy()


def assert_engine_matches(engine, hf_model):
    """Read twice, since a merge that modified the stored weights would be applied again."""
    expected = compute_expected_logprobs(hf_model)
    for _ in range(2):
        (batch,) = engine.read_float32(PREFIXES, SUFFIXES)
        scores = np.split(batch.verdicts.logprob, [len(SUFFIXES[batch.example_ids[0]])])
        actual = np.concatenate([scores[index] for index in np.argsort(batch.example_ids)])
        np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-5, equal_nan=False)


@pytest.mark.parametrize("name", [*TEXT_SETTINGS, *MULTIMODAL_TYPES])
def test_family_matches_float32_transformers(tmp_path, name):
    hf_model = get_auto_class(name).from_pretrained(save_random_model(name, tmp_path), dtype="float32")
    engine = Engine(tmp_path, "cpu", "bfloat16")
    assert_engine_matches(engine, hf_model)
    assert 0 < engine.checkpoint.count_parameters() <= hf_model.num_parameters()


def test_placed_model_keeps_its_matrices_in_bfloat16(tmp_path):
    hf_model = Checkpoint(save_random_model("mixtral", tmp_path)).load_memory_mapped_model()
    matrices = [weight for weight in hf_model.parameters() if weight.numel() > 500]
    place_model(hf_model, torch.device("cpu"), {})(torch.tensor([[1, 2]]))
    assert {weight.dtype for weight in matrices} == {torch.bfloat16}


def test_place_model_leaves_matrices_beyond_the_capacity_on_the_cpu(tmp_path, monkeypatch):
    hf_model = Checkpoint(save_random_model("mixtral", tmp_path)).load_memory_mapped_model()
    moved_bytes = []
    move_tensor = torch.Tensor.to

    def record_move(tensor, target):
        moved_bytes.append(tensor.nbytes if target == "gpu" else 0)
        return move_tensor(tensor, "cpu")

    monkeypatch.setattr(torch.Tensor, "to", record_move)
    place_model(hf_model, torch.device("cpu"), {"gpu": 80_000})
    float32_expert_bytes = 4 * (4 * 3 * 24 * 32)
    assert 0 < sum(moved_bytes) <= 80_000 - float32_expert_bytes


@pytest.mark.parametrize("float32_suffix", ["gate.weight", "experts.down_proj"])
def test_float32_matrices_of_a_bfloat16_checkpoint_are_not_rounded(tmp_path, float32_suffix):
    save_random_model("qwen3_moe", tmp_path, float32_suffix)
    assert_engine_matches(Engine(tmp_path, "cpu"), AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32"))


@pytest.mark.parametrize("name", ["mistral3", "llava"])
def test_engine_generates_with_the_decoder_of_a_multimodal_model(tmp_path, name):
    hf_model = AutoModelForImageTextToText.from_pretrained(save_random_model(name, tmp_path), dtype="float32")
    candidates = oracles.collect_candidates(Engine(tmp_path, "cpu", "float32"), PREFIXES[1:], Greedy(), 5)
    expected = oracles.compute_token_logprobs(hf_model, PREFIXES[1], candidates.tokens.tolist())
    np.testing.assert_allclose(candidates.token_logprobs, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {"target_modules": "all-linear"}) for name in MULTIMODAL_TYPES),
        ("qwen3_5", {"target_modules": r".*language_model.*\.(q|up)_proj", "use_dora": True}),
        ("qwen3_vl", {"target_modules": ["q_proj", "qkv"], "modules_to_save": ["lm_head", "merger"]}),
        ("qwen3_5_moe", {"target_modules": ["q_proj"], "target_parameters": EXPERT_PARAMETERS}),
        ("gpt_oss", {"target_modules": "all-linear", "target_parameters": EXPERT_PARAMETERS}),
        ("mixtral", {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj", "gate.weight"]}),
        ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("qwen3_moe", {"target_parameters": EXPERT_PARAMETERS, "target_modules": [], "modules_to_save": ["lm_head"]}),
        ("granitemoehybrid", {"target_modules": ["in_proj", "q_proj"]}),
    ],
    ids=str,
)
def test_lora_matches_peft(tmp_path, name, settings):
    model_directory = save_random_model(name, tmp_path / "model")
    hf_model = get_auto_class(name).from_pretrained(model_directory, dtype="float32")
    base_logprobs = compute_expected_logprobs(hf_model)
    peft_model = save_random_lora(hf_model, tmp_path / "lora", **settings)
    expected = compute_expected_logprobs(peft_model)
    assert np.abs(expected - base_logprobs).max() > 0.005

    engine = Engine(model_directory, "cpu", "bfloat16", adapter=tmp_path / "lora")
    assert_engine_matches(engine, peft_model)
    np.testing.assert_allclose(compute_expected_logprobs(engine.checkpoint.load_model()), expected, atol=1e-4)


def test_lora_of_the_text_class_applies_to_a_multimodal_checkpoint(tmp_path):
    model_directory = save_random_model("qwen3_5", tmp_path / "model")
    hf_model = AutoModelForCausalLM.from_pretrained(model_directory, dtype="float32")
    peft_model = save_random_lora(hf_model, tmp_path / "lora", target_modules="all-linear")
    assert_engine_matches(Engine(model_directory, "cpu", adapter=tmp_path / "lora"), peft_model)


@pytest.mark.parametrize("name", ["mistral3", "qwen3_5"])
def test_lora_whose_keys_have_an_unknown_prefix_is_rejected(tmp_path, name):
    model_directory = save_random_model(name, tmp_path / "model")
    save_random_lora(AutoModelForImageTextToText.from_pretrained(model_directory), tmp_path, target_modules=["q_proj"])
    weights_path = tmp_path / "adapter_model.safetensors"
    tensors = safetensors.torch.load(weights_path.read_bytes())
    safetensors.torch.save_file({key.replace("language_model", "llm"): tensors[key] for key in tensors}, weights_path)
    with pytest.raises(InputError, match="differ in"):
        list(Engine(model_directory, "cpu", adapter=tmp_path).read(PREFIXES, SUFFIXES))


def test_mxfp4_checkpoint_is_dequantized_to_bfloat16_and_takes_a_lora(tmp_path):
    model_directory = save_random_model("gpt_oss", tmp_path / "model")
    weights_path = model_directory / "model.safetensors"
    tensors = safetensors.torch.load(weights_path.read_bytes())
    for layer in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        tensors[f"{layer}.gate_up_proj_bias"] = torch.zeros(4, 64, dtype=torch.bfloat16)
        for key, row_count in ((f"{layer}.gate_up_proj", 64), (f"{layer}.down_proj", 32)):
            del tensors[key]
            tensors[f"{key}_blocks"] = torch.randint(256, (4, row_count, 1, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(121, 124, (4, row_count, 1), dtype=torch.uint8)
    safetensors.torch.save_file(tensors, weights_path)
    config_path = model_directory / "config.json"
    changes = {"intermediate_size": 32, "quantization_config": {"quant_method": "mxfp4"}}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | changes))
    assert (
        Checkpoint(model_directory).load_memory_mapped_model().model.layers[0].mlp.experts.down_proj.dtype
        == torch.bfloat16
    )

    dequantize = transformers.Mxfp4Config(dequantize=True)
    hf_model = AutoModelForCausalLM.from_pretrained(model_directory, dtype="float32", quantization_config=dequantize)
    peft_model = save_random_lora(hf_model, tmp_path / "lora", target_parameters=EXPERT_PARAMETERS, target_modules=[])
    assert_engine_matches(Engine(model_directory, "cpu", adapter=tmp_path / "lora"), peft_model)
