"""The architectures that the engine runs exactly, and where transformers keeps the parts of their attention."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lmextract.base import require

# The frequencies of the other types depend on the sequence length, so a row's result would depend on its batch.
SUPPORTED_ROPE_TYPES = frozenset({"default", "linear", "llama3", "yarn"})
# These multimodal models pass text unchanged to a decoder of another architecture, and then to a plain LM head.
COMPOSITE_MODEL_TYPES = frozenset({"llava", "mistral3"})
_MULTIMODAL_BACKBONE = "model.language_model"


class AttentionSpec(NamedTuple):
    """The modules and settings of one attention layer."""

    qkv_projections: list[Any]  # Linear layers whose concatenated outputs are the queries, the keys and the values.
    output_projection: Any
    scale: float
    sliding_window: int | None = None
    rotary_size: int = 0  # How many elements of each head the rotary embedding rotates.
    is_interleaved: bool = False  # The outputs are ordered by head, with each head's query, key and value adjacent.
    qk_norms: tuple[Any, ...] = ()  # Each normalizes one head or, if its weight is larger, all heads together.


class ArchitectureSpec(NamedTuple):
    """How to patch one architecture.

    A module with weights is rejected unless it is named here, or is a linear layer or an embedding.
    """

    attention_class: str
    get_attention_spec: Callable[[Any], AttentionSpec]
    norm_class: str = "LayerNorm"  # Any other class is treated as RMS norm.
    norm_weight_offset: float = 0.0  # What the norm adds to its stored weight.
    intermediate_size_key: str = "intermediate_size"
    is_llama_like: bool = False  # It has a gated MLP, and its config sets the KV head count and the head size.
    uses_rotary_embeddings: bool = True  # Otherwise it has learned position embeddings.
    scales_embeddings: bool = False
    backbone_path: str = "base_model"  # The attribute path of the module that holds the decoder layers.


def _get_gpt_neo_spec(attention: Any) -> AttentionSpec:
    """Describe a GPT-Neo `attention`. It does not scale its scores, and its local layers have a sliding window."""
    sliding_window = attention.config.window_size if attention.attention_type == "local" else None
    projections = [attention.q_proj, attention.k_proj, attention.v_proj]
    return AttentionSpec(projections, attention.out_proj, 1.0, sliding_window)


def _get_gpt2_spec(attention: Any) -> AttentionSpec:
    """Describe a GPT-2 `attention`, which has one fused QKV projection."""
    return AttentionSpec([attention.c_attn], attention.c_proj, attention.scaling)


def _get_gpt_neox_spec(attention: Any) -> AttentionSpec:
    """Describe a GPT-NeoX `attention`, which has an interleaved QKV projection and rotates a part of each head.

    transformers rotates as many elements as its rotary embedding has. That differs from `attention.rotary_ndims` if
    the config has a `head_dim`, and it is rounded up to whole pairs.
    """
    config = attention.config
    head_dim = getattr(config, "head_dim", None) or attention.head_size
    rotary_size = int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0))
    return AttentionSpec(
        [attention.query_key_value],
        attention.dense,
        attention.scaling,
        rotary_size=rotary_size + rotary_size % 2,
        is_interleaved=True,
    )


def _get_llama_spec(attention: Any) -> AttentionSpec:
    """Describe a Llama `attention`, which has separate projections and rotates whole heads."""
    projections = [attention.q_proj, attention.k_proj, attention.v_proj]
    return AttentionSpec(projections, attention.o_proj, attention.scaling, rotary_size=attention.head_dim)


def _get_mistral_spec(attention: Any) -> AttentionSpec:
    """Describe a Mistral `attention`: Llama's, with the config's sliding window."""
    return _get_llama_spec(attention)._replace(sliding_window=attention.config.sliding_window)


def _get_qwen2_spec(attention: Any) -> AttentionSpec:
    """Describe a Qwen2 `attention`: Llama's, with a sliding window in the layers that the config names."""
    if attention.config.layer_types[attention.layer_idx] == "sliding_attention":
        return _get_mistral_spec(attention)
    return _get_llama_spec(attention)


def _get_qwen3_spec(attention: Any) -> AttentionSpec:
    """Describe a Qwen3 `attention`: Qwen2's, with norms of the queries and the keys."""
    return _get_qwen2_spec(attention)._replace(qk_norms=(attention.q_norm, attention.k_norm))


def _get_smollm3_spec(attention: Any) -> AttentionSpec:
    """Describe a SmolLM3 `attention`: Qwen2's, but some layers have no rotary embedding."""
    return _get_qwen2_spec(attention)._replace(rotary_size=attention.head_dim if attention.use_rope else 0)


def _get_olmo2_spec(attention: Any) -> AttentionSpec:
    """Describe an OLMo 2 `attention`: Llama's, with norms of the queries and the keys."""
    return _get_llama_spec(attention)._replace(qk_norms=(attention.q_norm, attention.k_norm))


def _get_gemma3_spec(attention: Any) -> AttentionSpec:
    """Describe a Gemma 3 `attention`: OLMo 2's, with the layer's sliding window."""
    return _get_olmo2_spec(attention)._replace(sliding_window=attention.sliding_window)


_GEMMA3 = ArchitectureSpec(
    "Gemma3Attention",
    _get_gemma3_spec,
    "Gemma3RMSNorm",
    norm_weight_offset=1.0,
    is_llama_like=True,
    scales_embeddings=True,
)

ARCHITECTURES = {
    "gpt_neo": ArchitectureSpec("GPTNeoSelfAttention", _get_gpt_neo_spec, uses_rotary_embeddings=False),
    "gpt2": ArchitectureSpec(
        "GPT2Attention", _get_gpt2_spec, intermediate_size_key="n_inner", uses_rotary_embeddings=False
    ),
    "gpt_neox": ArchitectureSpec("GPTNeoXAttention", _get_gpt_neox_spec),
    "llama": ArchitectureSpec("LlamaAttention", _get_llama_spec, "LlamaRMSNorm", is_llama_like=True),
    "mistral": ArchitectureSpec("MistralAttention", _get_mistral_spec, "MistralRMSNorm", is_llama_like=True),
    "qwen2": ArchitectureSpec("Qwen2Attention", _get_qwen2_spec, "Qwen2RMSNorm", is_llama_like=True),
    "qwen3": ArchitectureSpec("Qwen3Attention", _get_qwen3_spec, "Qwen3RMSNorm", is_llama_like=True),
    "smollm3": ArchitectureSpec("SmolLM3Attention", _get_smollm3_spec, "SmolLM3RMSNorm", is_llama_like=True),
    "olmo2": ArchitectureSpec("Olmo2Attention", _get_olmo2_spec, "Olmo2RMSNorm", is_llama_like=True),
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3._replace(backbone_path=_MULTIMODAL_BACKBONE),  # Text does not pass through its vision tower.
}


def get_architecture(config: Any) -> ArchitectureSpec:
    """Return the architecture of the transformers `config`. Raise `InputError` if the engine cannot run it exactly."""
    is_composite = config.model_type in COMPOSITE_MODEL_TYPES
    model_type = config.get_text_config().model_type if is_composite else config.model_type
    remedy = "An audit and `backend=vllm` accept other models"
    require(
        model_type in ARCHITECTURES,
        f"cannot run a {model_type} model; the engine runs {', '.join(ARCHITECTURES)}. {remedy}",
    )
    architecture = ARCHITECTURES[model_type]
    feature = _find_unsupported_feature(config, architecture)
    require(feature is None, f"cannot run a {model_type} model with {feature} exactly. {remedy}")
    return architecture._replace(backbone_path=_MULTIMODAL_BACKBONE) if is_composite else architecture


def _find_unsupported_feature(config: Any, architecture: ArchitectureSpec) -> str | None:
    """Return a description of the first feature of `config` that the engine does not implement, or None."""
    text_config = config.get_text_config()
    if architecture.uses_rotary_embeddings:
        rope_parameters = text_config.rope_parameters  # One dict, or one for each layer type.
        parameter_sets = [rope_parameters] if "rope_type" in rope_parameters else rope_parameters.values()
        unsupported_types = {parameters["rope_type"] for parameters in parameter_sets} - SUPPORTED_ROPE_TYPES
        if unsupported_types:
            return f"{min(unsupported_types)} rotary embeddings"
    if getattr(config, "quantization_config", None):
        return "quantized weights"
    if getattr(text_config, "add_cross_attention", False):
        return "cross-attention"
    if not getattr(text_config, "is_causal", True) or getattr(text_config, "use_bidirectional_attention", False):
        return "attention that is not causal"
    if getattr(text_config, "final_logit_softcapping", None):
        return "logit soft-capping"
    if getattr(text_config, "attn_logit_softcapping", None):
        return "attention soft-capping"
    return None
