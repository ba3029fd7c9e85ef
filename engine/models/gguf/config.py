"""The transformers config of the model in a GGUF file.

For the architectures in `CONFIG_BUILDERS`, transformers' own conversion ignores RoPE scaling, biases and some sizes,
and so silently builds another model. Here a setting is either converted or rejected.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .header import Header

ROPE_FACTORS_TENSOR = "rope_freqs.weight"
# transformers converts these completely, including their weights.
DELEGATED_ARCHITECTURES = ("lfm2", "qwen35", "qwen35moe")
ROPE_SCALING_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
GEMMA3_27B_LAYER_COUNT = 62

Settings = dict[str, Any]  # The metadata of the architecture, without its name as a prefix.


def build_config(header: Header, rope_factors: np.ndarray | None) -> Any:
    """Return the config of the model with `header`. `rope_factors` is its `ROPE_FACTORS_TENSOR`, if it has one.

    Raise `ValueError` for a setting that cannot be converted.
    """
    import transformers
    from transformers.integrations.gguf import get_gguf_config

    metadata = header.metadata
    architecture = metadata["general.architecture"]
    vocab_size = header.tensors["token_embd.weight"].shape[0]
    if architecture in DELEGATED_ARCHITECTURES:
        options = get_gguf_config(metadata | {"tokenizer.ggml.tokens": vocab_size}, tuple(header.tensors))
    else:
        options = CONFIG_BUILDERS[architecture](_select_keys(metadata, f"{architecture}."), header)
    if rope_factors is not None:
        options["rope_parameters"] = _infer_llama3_rope(options["rope_parameters"]["rope_theta"], rope_factors)
    options |= {
        "vocab_size": vocab_size,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
        "dtype": "bfloat16",  # The file does not record the dtype of training, so float16 might overflow.
    }
    return transformers.AutoConfig.for_model(**options)


def _select_keys(metadata: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Return the entries of `metadata` whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _build_gpt2_options(settings: Settings, header: Header) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_layer": settings["block_count"],
        "n_positions": settings["context_length"],
        "n_embd": settings["embedding_length"],
        "n_inner": settings["feed_forward_length"],
        "n_head": settings["attention.head_count"],
        "layer_norm_epsilon": settings["attention.layer_norm_epsilon"],
    }


def _build_llama_options(settings: Settings, header: Header) -> dict[str, Any]:
    """Return the config options of a Llama or a Mistral, which the other rotary architectures extend."""
    head_count = settings["attention.head_count"]
    head_dim = settings.get("attention.key_length", header.tensors["blk.0.attn_q.weight"].shape[0] // head_count)
    if settings.get("rope.dimension_count", head_dim) != head_dim:
        raise ValueError(f"rope.dimension_count={settings['rope.dimension_count']} is not the head size {head_dim}")
    return {
        "model_type": "llama",
        "num_hidden_layers": settings["block_count"],
        "max_position_embeddings": settings["context_length"],
        "hidden_size": settings["embedding_length"],
        "intermediate_size": settings["feed_forward_length"],
        "num_attention_heads": head_count,
        "num_key_value_heads": settings.get("attention.head_count_kv", head_count),
        "head_dim": head_dim,
        "rms_norm_eps": settings["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _build_rope_parameters(settings),
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
    }


def _build_qwen2_options(settings: Settings, header: Header) -> dict[str, Any]:
    return _build_llama_options(settings, header) | {"model_type": "qwen2"}


def _build_qwen3_options(settings: Settings, header: Header) -> dict[str, Any]:
    return _build_llama_options(settings, header) | {"model_type": "qwen3"}


def _build_qwen3_moe_options(settings: Settings, header: Header) -> dict[str, Any]:
    return _build_llama_options(settings, header) | {
        "model_type": "qwen3_moe",
        "num_experts": settings["expert_count"],
        "num_experts_per_tok": settings["expert_used_count"],
        "moe_intermediate_size": header.tensors["blk.0.ffn_up_exps.weight"].shape[1],
        "norm_topk_prob": True,
    }


def _build_gemma3_options(settings: Settings, header: Header) -> dict[str, Any]:
    """Return the config options of a Gemma 3. The file lacks the attention scale, which llama.cpp infers as here."""
    options = _build_llama_options(settings, header)
    is_27b = settings["block_count"] == GEMMA3_27B_LAYER_COUNT
    query_scalar = options["hidden_size"] // options["num_attention_heads"] if is_27b else options["head_dim"]
    sliding_rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 10000.0)}
    return options | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": query_scalar,
        "sliding_window": settings["attention.sliding_window"],
        "sliding_window_pattern": settings.get("attention.sliding_window_pattern", 6),
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
        "rope_parameters": {"full_attention": options["rope_parameters"], "sliding_attention": sliding_rope},
    }


def _build_rope_parameters(settings: Settings) -> dict[str, Any]:
    """Return the `rope_parameters` of transformers for unscaled, linear or YaRN rotary embeddings."""
    parameters = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 10000.0)}
    scaling = _select_keys(settings, "rope.scaling.")
    scaling.pop("finetuned", None)
    if not scaling or scaling.get("type") == "none":
        return parameters
    if scaling.get("type") not in ("linear", "yarn") or scaling.keys() - ROPE_SCALING_KEYS.keys():
        raise ValueError(f"its RoPE scaling {scaling} is not supported")
    return parameters | {ROPE_SCALING_KEYS[key]: value for key, value in scaling.items()}


def _infer_llama3_rope(rope_theta: float, rope_factors: np.ndarray) -> dict[str, Any]:
    """Return the `rope_parameters` of Llama 3.1 and later, whose files store only a divisor for each frequency."""
    factor = float(rope_factors.max())
    wavelengths = 2 * np.pi * rope_theta ** (np.arange(len(rope_factors)) / len(rope_factors))
    unscaled_share = np.clip((8192 / wavelengths - 1) / (4 - 1), 0, 1)
    if not np.allclose(1 / rope_factors, unscaled_share + (1 - unscaled_share) / factor, rtol=1e-4):
        raise ValueError(f"its {ROPE_FACTORS_TENSOR} is not the RoPE scaling of Llama 3")
    return {
        "rope_type": "llama3",
        "rope_theta": rope_theta,
        "factor": factor,
        "original_max_position_embeddings": 8192,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }


CONFIG_BUILDERS: dict[str, Callable[[Settings, Header], dict[str, Any]]] = {
    "gemma3": _build_gemma3_options,
    "gpt2": _build_gpt2_options,
    "llama": _build_llama_options,
    "qwen2": _build_qwen2_options,
    "qwen3": _build_qwen3_options,
    "qwen3moe": _build_qwen3_moe_options,
}
