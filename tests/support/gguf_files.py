"""Conversion of checkpoints with byte-level BPE tokenizers to GGUF files, in llama.cpp's layout."""

import json

import gguf
import numpy as np
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "lfm2": gguf.MODEL_ARCH.LFM2,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}


def write_gguf(model_directory, path, pre_tokenizer="gpt-2", add_bos_token=False, matrix_type="F32", edit_writer=None):
    """Write the model in `model_directory` to `path`. `pre_tokenizer` is llama.cpp's name for its word splitting.

    Matrices are quantized to `matrix_type`. `edit_writer` is called with the `GGUFWriter` before it writes.
    """
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype="float32")
    config = hf_model.config
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]])
    _add_dimensions(writer, config)
    _add_tokenizer(writer, transformers.AutoTokenizer.from_pretrained(model_directory), pre_tokenizer)
    writer.add_add_bos_token(add_bos_token)
    for name, array in _convert_tensors(hf_model):
        ggml_type = gguf.GGMLQuantizationType[matrix_type if array.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(array.copy(), ggml_type), raw_dtype=ggml_type)
    if edit_writer:
        edit_writer(writer)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _convert_tensors(hf_model):
    """Yield the GGUF name and the array of each tensor of `hf_model`."""
    config = hf_model.config
    tensor_names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for name, parameter in hf_model.named_parameters():
        array = parameter.detach().numpy()
        if ".experts." in name:
            projections = name.rpartition(".")[2].split("_")[:-1]
            for projection, part in zip(projections, np.split(array, len(projections), axis=1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{projection}_exps.weight", part
            continue
        if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):  # GPT-2 stores these transposed.
            array = array.T
        elif config.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp rotates adjacent pairs, not halves.
            array = array.reshape(-1, 2, config.head_dim // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        elif config.model_type == "gemma3_text" and name.endswith("norm.weight"):
            array = array + 1
        elif name.endswith("conv.conv.weight"):
            array = array.squeeze(1)
        yield tensor_names.get_name(name, try_suffixes=(".weight", ".bias")), array


def _add_rope(writer, config):
    parameters = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(parameters["rope_theta"])
    if parameters["rope_type"] == "llama3":
        frequencies = parameters["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        scaled_frequencies, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        writer.add_tensor("rope_freqs.weight", (frequencies / scaled_frequencies.numpy()).astype(np.float32))
    elif parameters["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(parameters["rope_type"]))
        writer.add_rope_scaling_factor(parameters["factor"])
    if parameters["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(parameters["original_max_position_embeddings"])


def _add_dimensions(writer, config):
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_vocab_size(config.vocab_size)
    writer.add_feed_forward_length(config.intermediate_size)
    _add_rope(writer, config)
    if config.model_type == "lfm2":
        writer.add_head_count_kv([0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types])
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_shortconv_l_cache(config.conv_L_cache)
        return
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    if config.model_type == "gemma3_text":
        writer.add_sliding_window(config.sliding_window)
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def _add_tokenizer(writer, tokenizer, pre_tokenizer):
    special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    token_ids = range(len(tokenizer))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(token_ids)))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token_id in special_ids else gguf.TokenType.NORMAL for token_id in token_ids]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id or tokenizer.eos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
