"""Each supported architecture against transformers, and the rejection of models that cannot run exactly."""

import json
import shutil
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

import oracles
from lmextract.data import build_license_examples
from lmextract.engine import Beam, Checkpoint, Contrastive, Engine, Greedy, InputError, Sample, Search
from lmextract.engine.executor.model import LoadedModel
from lmextract.engine.kernels.reference import TorchKernels

ROTARY_MODELS = [
    *("neox", "serial-neox", "llama", "biased-llama", "mistral"),
    *("qwen2", "qwen3", "smollm3", "olmo2", "gemma3"),
]
PREFIXES = oracles.make_random_prefixes([1, 3, 9, 9, 100])


def compute_logprob_errors(engine, hf_model, strategy, prefixes=PREFIXES, suffix_length=7):
    """Return the absolute difference from `hf_model` of each token log-prob that `engine` generates."""
    candidates = oracles.collect_candidates(engine, prefixes, strategy, suffix_length)
    errors = []
    for example_id, prefix in enumerate(prefixes):
        actual = oracles.select_example(candidates, example_id)
        expected = oracles.compute_token_logprobs(hf_model, prefix, actual.tokens.tolist())
        errors.append(np.abs(actual.token_logprobs - expected).ravel())
    return np.concatenate(errors)


def copy_with_config(model_directory, output_directory, changes):
    """Copy `model_directory` to `output_directory`, and overwrite the keys of its config with `changes`."""
    config_path = shutil.copytree(model_directory, output_directory, dirs_exist_ok=True) / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | changes))


@pytest.mark.parametrize("name", ROTARY_MODELS)
def test_architecture_matches_transformers(tiny_model_directories, name):
    engine = Engine(tiny_model_directories[name], dtype="float32")
    hf_model = engine.checkpoint.load_model()
    expected = [oracles.generate_with_transformers(hf_model, prefix, 7)[0] for prefix in PREFIXES]
    assert oracles.collect_candidates(engine, PREFIXES, Greedy(), 7).tokens.tolist() == expected
    assert compute_logprob_errors(engine, hf_model, Contrastive(4)).max() < 1e-4


@pytest.mark.parametrize("name", ["olmo2", "gemma3", "seeing-gemma3"])
def test_architecture_with_custom_norms_matches_transformers_for_every_strategy(tiny_model_directories, name):
    engine = Engine(tiny_model_directories[name], dtype="float32")
    hf_model = engine.checkpoint.load_model()
    for strategy in (Greedy(), Sample(3), Contrastive(3), Beam(3), Search(3, floor=-30)):
        assert compute_logprob_errors(engine, hf_model, strategy).max() < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {"head_dim": 32},
        {"head_dim": 8},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 5 / 16}},
    ],
    ids=["larger head_dim", "smaller head_dim", "odd rotary size"],
)
def test_gpt_neox_rotates_the_same_elements_as_transformers(tiny_model_directories, tmp_path, changes):
    copy_with_config(tiny_model_directories["neox"], tmp_path, changes)
    engine = Engine(tmp_path, dtype="float32")
    assert compute_logprob_errors(engine, engine.checkpoint.load_model(), Greedy()).max() < 1e-4


@pytest.mark.parametrize(
    ("modify_model", "message"),
    [
        (lambda hf_model: setattr(hf_model.lm_head, "bias", torch.nn.Parameter(torch.ones(23))), "a bias in its"),
        (lambda hf_model: setattr(hf_model.model.layers[1], "input_layernorm", torch.nn.RMSNorm(48)), "a RMSNorm"),
    ],
)
def test_model_with_unknown_weights_is_rejected(tiny_model_directories, modify_model, message):
    hf_model = Checkpoint(tiny_model_directories["qwen3"]).load_model()
    modify_model(hf_model)
    with pytest.raises(InputError, match=message):
        LoadedModel(hf_model, TorchKernels(torch.device("cpu"), torch.float32))


def test_half_precision_config_does_not_round_float32_weights(tiny_model_directories, tmp_path):
    copy_with_config(tiny_model_directories["llama"], tmp_path, {"dtype": "bfloat16"})
    engine = Engine(tmp_path, dtype="float32")
    assert compute_logprob_errors(engine, engine.checkpoint.load_model(), Greedy()).max() < 1e-4


@pytest.mark.parametrize("name", ROTARY_MODELS)
def test_model_dimensions_count_matrix_parameters(tiny_model_directories, name):
    checkpoint = Checkpoint(tiny_model_directories[name])
    expected = sum(parameter.numel() for parameter in checkpoint.load_model().parameters() if parameter.ndim == 2)
    assert checkpoint.dimensions.decoder_parameter_count + checkpoint.dimensions.embedding_parameter_count == expected


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.01), ("float32", 1e-5)])
@pytest.mark.parametrize("name", ["neox", "qwen3", "gemma3"])
def test_bfloat16_checkpoint_runs_in_any_dtype(tiny_model_directories, tmp_path, name, dtype, tolerance):
    Checkpoint(tiny_model_directories[name]).load_model("bfloat16").save_pretrained(tmp_path)
    engine = Engine(tmp_path, dtype=dtype)
    assert compute_logprob_errors(engine, engine.checkpoint.load_model(), Beam(3)).mean() < tolerance


@pytest.mark.parametrize(
    ("stored_dtype", "capability", "expected_dtype"),
    [("bfloat16", (8, 6), "bfloat16"), ("bfloat16", (7, 5), "float32"), ("float32", (8, 6), "float16")],
)
def test_default_gpu_dtype_follows_checkpoint(tmp_path, monkeypatch, stored_dtype, capability, expected_dtype):
    transformers.LlamaConfig(dtype=stored_dtype).save_pretrained(tmp_path)
    return_values = {
        "is_available": True,
        "device_count": 1,
        "memory_allocated": 0,
        "memory_reserved": 0,
        "mem_get_info": (1, 1),
        "get_device_capability": capability,
        "device": nullcontext(),
    }
    for function_name, return_value in return_values.items():
        monkeypatch.setattr(torch.cuda, function_name, Mock(return_value=return_value))
    assert Engine(tmp_path).device.dtype == expected_dtype
    assert Engine(tmp_path, dtype="float16").device.dtype == "float16"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.Gemma2Config(), "cannot run a gemma2 model"),
        (transformers.LlamaConfig(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "dynamic rotary"),
        (transformers.Qwen2Config(quantization_config={"quant_method": "awq"}), "qwen2 model with quantized"),
        (transformers.Gemma3TextConfig(final_logit_softcapping=30.0), "logit soft-capping"),
        (transformers.Gemma3TextConfig(use_bidirectional_attention=True), "not causal"),
        (transformers.GPT2Config(add_cross_attention=True), "cross-attention"),
        (transformers.LlamaConfig(is_causal=False), "not causal"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_feature_is_rejected_by_name(tmp_path, config, message):
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        Engine(tmp_path).plan([[1]], Greedy())


@pytest.mark.parametrize("name", ["neo", "neox", "llama", "mistral", "qwen3", "gemma3"])
def test_missing_tokenizer_error_names_remedy(tiny_model_directories, name):
    with pytest.raises(InputError, match=r"holds no tokenizer.*save_pretrained"):
        _ = Checkpoint(tiny_model_directories[name]).tokenizer


def test_checkpoint_never_runs_code_in_model_directory(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}')
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    with pytest.raises(InputError, match="custom code"):
        Engine(tmp_path).read([[1]], [[1]])
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_model_matches_transformers(load_hub_engine, name):
    """On Pythia, transformers has a float32 error of up to 0.003, so the maximum error is measured against float64."""
    engine = load_hub_engine(name)
    prefixes = [prefix.tolist() for prefix in build_license_examples(engine.checkpoint, 3, 50, 8).prefixes]
    hf_model = engine.checkpoint.load_model()
    assert compute_logprob_errors(engine, hf_model, Beam(2), prefixes, 12).mean() < 1e-3
    assert compute_logprob_errors(engine, hf_model.double(), Beam(2), prefixes, 12).max() < 2e-4
