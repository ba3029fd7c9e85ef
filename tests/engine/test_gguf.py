"""GGUF files, against the checkpoints that they were converted from."""

import hashlib
import json
import logging
import shutil
from unittest.mock import Mock

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import oracles
from gguf_files import write_gguf
from lmextract.engine import Checkpoint, Engine, Greedy, InputError, SamplingParams, load_sampling_params

PREFIX = [5, 40]
SUFFIX = list(range(3, 250, 7))
SIZES = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
CONFIG_OPTIONS = {
    "gpt2": {"vocab_size": 259, "n_embd": 32, "n_head": 2, "n_layer": 2, "n_inner": 64, "n_positions": 50},
    "llama": SIZES
    | {"rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}
    | {"max_position_embeddings": 131072, "attention_bias": True, "mlp_bias": True},
    "qwen2": SIZES
    | {"rope_parameters": YARN_ROPE, "max_position_embeddings": 256, "head_dim": 16, "tie_word_embeddings": True},
    "qwen3": SIZES,
    "qwen3_moe": SIZES
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "gemma3_text": SIZES
    | {"num_hidden_layers": 6, "sliding_window": 4, "query_pre_attn_scalar": 32, "rope_parameters": GEMMA3_ROPE},
    "lfm2": SIZES | {"head_dim": 16, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


def save_random_model(model_type, tokenizer_directory, output_directory):
    """Save a random model of `model_type` with the tokenizer in `tokenizer_directory`, and return the model."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **CONFIG_OPTIONS[model_type])
    hf_model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in hf_model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    shutil.copytree(tokenizer_directory, output_directory)
    hf_model.save_pretrained(output_directory)
    return hf_model


def read_logprobs(read):
    (batch,) = read([PREFIX], [SUFFIX])
    return batch.verdicts.logprob


@pytest.fixture(scope="module")
def model_directory(byte_tokenizer_model, tmp_path_factory):
    directory = shutil.copytree(byte_tokenizer_model, tmp_path_factory.mktemp("gguf") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, bos_token="<s>", eos_token="</turn>")
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def gguf_path(model_directory):
    def set_bos_token(writer):
        writer.add_bos_token_id(0)

    return write_gguf(model_directory, model_directory.with_suffix(".gguf"), "gpt-2", True, edit_writer=set_bos_token)


@pytest.mark.parametrize("model_type", CONFIG_OPTIONS)
def test_gguf_logprobs_match_the_original_model(model_directory, tmp_path, model_type):
    hf_model = save_random_model(model_type, model_directory, tmp_path / "model")
    engine = Engine(write_gguf(tmp_path / "model", tmp_path / "model.gguf"), "cpu", "float32")
    expected = oracles.compute_token_logprobs(hf_model, PREFIX, [SUFFIX])[0]
    np.testing.assert_allclose(read_logprobs(engine.read), expected, atol=1e-4)
    assert engine.checkpoint.max_length == hf_model.config.max_position_embeddings


@pytest.mark.parametrize("matrix_type", ["F16", "BF16", "Q8_0", "Q5_0", "Q4_0"])
def test_quantized_gguf_matches_the_dequantization_of_transformers(model_directory, tmp_path, matrix_type):
    path = write_gguf(model_directory, tmp_path / "model.gguf", matrix_type=matrix_type)
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype="float32")
    torch.testing.assert_close(Checkpoint(path).load_model().state_dict(), hf_model.state_dict(), rtol=0, atol=0)


def test_gguf_generates_the_tokens_of_the_original_model(model_directory, gguf_path):
    expected = oracles.collect_candidates(Engine(model_directory, "cpu", "float32"), [PREFIX], Greedy(), 8).tokens
    assert (
        oracles.collect_candidates(Engine(gguf_path, "cpu", "float32"), [PREFIX], Greedy(), 8).tokens.tolist()
        == expected.tolist()
    )


def test_gguf_is_dequantized_once_for_all_loads(gguf_path, monkeypatch, caplog):
    expected = read_logprobs(Engine(gguf_path, "cpu", "float32").read)
    monkeypatch.setattr(gguf, "dequantize", Mock(wraps=gguf.dequantize))
    caplog.clear()
    caplog.set_level(logging.INFO, "lmextract")
    engine = Engine(gguf_path, "cpu", "bfloat16")
    engine.load_model()
    for _ in range(2):
        np.testing.assert_allclose(read_logprobs(engine.read_float32), expected, atol=1e-5)
    assert gguf.dequantize.call_count == len(gguf.GGUFReader(gguf_path).tensors)
    assert caplog.text.count("not llama.cpp's arithmetic") == 1


def test_gguf_tokenizer_matches_the_original_without_dequantizing(model_directory, gguf_path, monkeypatch):
    monkeypatch.delattr(gguf, "dequantize")
    checkpoint = Checkpoint(gguf_path)
    original = Checkpoint(model_directory)
    text = "<turn>Grüße,  12345\n</turn> x"
    assert checkpoint.tokenizer(text)["input_ids"] == original.tokenizer(text)["input_ids"]
    assert checkpoint.tokenizer.chat_template == original.tokenizer.chat_template
    assert checkpoint.eos_token_ids == original.eos_token_ids
    assert checkpoint.dimensions == original.dimensions


def test_gguf_tokenizer_matches_smollm2(load_hub_engine, tmp_path, model_directory):
    original = load_hub_engine("HuggingFaceTB/SmolLM2-135M-Instruct").checkpoint.tokenizer
    directory = shutil.copytree(model_directory, tmp_path / "model")
    original.save_pretrained(directory)
    tokenizer = Checkpoint(write_gguf(directory, tmp_path / "model.gguf", "smollm")).tokenizer
    text = "<|im_start|>user\nCall  555-0199 or\n\n   42, it's naïve 東京<|im_end|>\n"
    # transformers replaces the pre-tokenizer of this file with GPT-2's, which llama.cpp does not.
    expected = tokenizers.Tokenizer.from_pretrained(original.name_or_path).encode(text)
    assert tokenizer.encode(text) == expected.ids


def test_gguf_keeps_special_tokens_whole_and_stops_at_the_end_of_a_turn(model_directory, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory, chat_template="<end_of_turn>")
    tokenizer.add_tokens(["<end_of_turn>", "<▁用户▁>"], special_tokens=True)
    tokenizer.save_pretrained(shutil.copytree(model_directory, tmp_path / "model"))
    checkpoint = Checkpoint(write_gguf(tmp_path / "model", tmp_path / "model.gguf"))
    assert checkpoint.tokenizer.encode("<▁用户▁>") == [260]
    assert checkpoint.eos_token_ids == (2, 259)


def test_gguf_sampling_settings_come_from_its_metadata(model_directory, gguf_path, tmp_path):
    path = write_gguf(model_directory, tmp_path / "a.gguf", edit_writer=lambda writer: writer.add_sampling_temp(0.6))
    assert load_sampling_params(Checkpoint(path)) == SamplingParams(temperature=0.6)
    assert load_sampling_params(Checkpoint(gguf_path)) is None


def test_gguf_revision_is_the_hash_of_the_file_whatever_its_name(gguf_path, tmp_path):
    blob_path = shutil.copy(gguf_path, tmp_path / "blob")
    assert Checkpoint(blob_path).revision == hashlib.sha256(gguf_path.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("edit_writer", "message"),
    [
        (lambda writer: writer.add_string("general.architecture", "rwkv7"), "architecture rwkv7.*llama-server"),
        (lambda writer: writer.add_type("adapter"), "general.type=adapter"),
        (lambda writer: writer.add_uint16("split.count", 3), "one of 3 parts.*--merge"),
        (lambda writer: writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE), "RoPE scaling.*longrope"),
        (lambda writer: writer.add_tensor("rope_freqs.weight", np.full(8, 2, np.float32)), "scaling of Llama 3"),
        (lambda writer: writer.add_tensor("blk.0.attn_sinks.weight", np.ones(4, np.float32)), "attn_sinks"),
        (lambda writer: writer.tensors[0].pop("blk.1.ffn_up.weight"), "differ in 1 tensors"),
    ],
)
def test_unsupported_gguf_is_rejected(model_directory, tmp_path, edit_writer, message):
    path = write_gguf(model_directory, tmp_path / "model.gguf", edit_writer=edit_writer)
    with pytest.raises(InputError, match=message):
        Checkpoint(path).load_model()


def test_gguf_with_unknown_pre_tokenizer_is_rejected(model_directory, tmp_path):
    with pytest.raises(InputError, match="pre=unknown is not supported"):
        _ = Checkpoint(write_gguf(model_directory, tmp_path / "model.gguf", "unknown")).tokenizer


@pytest.mark.parametrize(
    ("size", "message"), [(0, "not a GGUF"), (10, "truncated"), (900, "truncated"), (-64, "truncated")]
)
def test_truncated_gguf_is_rejected(gguf_path, tmp_path, size, message):
    (tmp_path / "model.gguf").write_bytes(gguf_path.read_bytes()[:size])
    with pytest.raises(InputError, match=message):
        _ = Checkpoint(tmp_path / "model.gguf").config


def test_missing_gguf_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        _ = Checkpoint(tmp_path / "missing.gguf").config


def test_directory_of_gguf_files_is_rejected_with_the_name_of_one(gguf_path):
    with pytest.raises(InputError, match=r"one of its GGUF files.*model\.gguf"):
        _ = Checkpoint(gguf_path.parent).config


def test_commands_accept_a_gguf_model(run_cli, gguf_path, tmp_path):
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": "Write to jane.doe@acme-corp.net about the order."}))
    (tmp_path / "examples.jsonl").write_text(json.dumps({"prefix": "Write to", "suffix": " jane"}))
    model = f"--model {gguf_path} --dtype float32"
    for command in [
        f"audit text.jsonl {model} --reference {gguf_path} --out audit",
        f"complete Hello {model}",
        f"probe --against text.jsonl {model} --tokens 2000 --out probe",
        f"run examples.jsonl {model} --strategy greedy --out run",
        "report audit",
        "export audit --out findings.csv",
        "compare audit audit",
    ]:
        status, _, stderr = run_cli(command)
        assert status == 0, stderr


@pytest.mark.parametrize(("add_space_prefix", "expected_ids"), [(True, [1, 7, 6]), (False, [1, 4, 5, 6])])
def test_sentencepiece_gguf_adds_bos_and_follows_its_space_prefix(
    model_directory, tmp_path, add_space_prefix, expected_ids
):
    def set_vocabulary(writer):
        for key in ("add_bos_token", "pre"):
            del writer.kv_data[0][f"tokenizer.ggml.{key}"]
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁ab"])
        writer.add_token_types([2, 3, 3, 1, 1, 1, 1, 1])
        writer.add_token_scores([0.0, 0.0, 0.0, -3.0, -4.0, -5.0, -1.0, -2.0])
        writer.add_bos_token_id(1)
        writer.add_add_space_prefix(add_space_prefix)

    path = write_gguf(model_directory, tmp_path / "model.gguf", edit_writer=set_vocabulary)
    assert Checkpoint(path).tokenizer.encode("ab a") == expected_ids
