"""Export of a checkpoint for other inference engines. They do not implement GPT-Neo, so it is converted to GPT-2."""

import math
from pathlib import Path
from typing import Any

from lmextract.base import require

from .checkpoint import Checkpoint
from .config import ModelDimensions


def check_export(checkpoint: Checkpoint, token_count: int) -> None:
    """Raise `InputError` if the export of `checkpoint` is not exact for sequences of `token_count` tokens."""
    max_length = _get_max_exact_length(checkpoint.config)
    require(
        token_count <= max_length,
        f"as a GPT-2 this model is exact up to {max_length} tokens, and this job has {token_count}",
    )


def export_model(checkpoint: Checkpoint, output_directory: Path) -> None:
    """Write `checkpoint` in float32 to `output_directory`, with a tokenizer that decodes token 7 as "7"."""
    import tokenizers
    import transformers

    hf_model = checkpoint.load_model()
    if hf_model.config.model_type in ("gpt_neo", "gpt2"):
        hf_model = _convert_to_gpt2(hf_model, checkpoint.dimensions)
    for config in (hf_model.config, hf_model.generation_config):  # Every suffix must have its full length.
        config.bos_token_id = None
        config.eos_token_id = None
    hf_model.save_pretrained(output_directory)
    vocabulary = {str(token): token for token in range(checkpoint.vocab_size)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0")),
        bos_token="0",
        eos_token="0",
        unk_token="0",
    )
    tokenizer.save_pretrained(output_directory)


def _convert_to_gpt2(hf_model: Any, dimensions: ModelDimensions) -> Any:
    """Convert the GPT-Neo or GPT-2 `hf_model` to a GPT-2 with default attention scaling. It modifies the weights."""
    import transformers

    config = hf_model.config
    max_length = _get_max_exact_length(config)
    state_dict = _convert_gpt_neo_weights(hf_model) if config.model_type == "gpt_neo" else hf_model.state_dict()
    # By default, GPT-2 divides its scores by √(head size) only. Any other scale is folded into the queries.
    for layer_index in range(dimensions.num_layers):
        query_scale = 1.0 if getattr(config, "scale_attn_weights", False) else math.sqrt(dimensions.head_size)
        if getattr(config, "scale_attn_by_inverse_layer_idx", False):
            query_scale /= layer_index + 1
        for parameter in ("weight", "bias"):
            state_dict[f"transformer.h.{layer_index}.attn.c_attn.{parameter}"][..., : dimensions.hidden_size] *= (
                query_scale
            )
    state_dict["transformer.wpe.weight"] = state_dict["transformer.wpe.weight"][:max_length]

    gpt2_config = transformers.GPT2Config(
        vocab_size=dimensions.vocab_size,
        n_positions=max_length,
        n_embd=dimensions.hidden_size,
        n_layer=dimensions.num_layers,
        n_head=dimensions.num_heads,
        n_inner=dimensions.intermediate_size,
        activation_function=config.activation_function,
        layer_norm_epsilon=config.layer_norm_epsilon,
        tie_word_embeddings=dimensions.tie_word_embeddings,
        bos_token_id=None,
        eos_token_id=None,
    )
    return transformers.GPT2LMHeadModel.from_pretrained(None, config=gpt2_config, state_dict=state_dict)


def _get_max_exact_length(config: Any) -> int:
    """Return the longest sequence for which the export is exact. GPT-2 lacks the local attention of GPT-Neo."""
    if "local" in getattr(config, "attention_layers", ()):
        return min(config.max_position_embeddings, config.window_size)
    return config.max_position_embeddings


def _convert_gpt_neo_weights(hf_model: Any) -> dict[str, Any]:
    """Return the state dict of a GPT-Neo `hf_model` in GPT-2's layout, with fused QKV and transposed matrices."""
    import torch

    state_dict = hf_model.state_dict()
    for layer_index in range(hf_model.config.num_layers):
        block = f"transformer.h.{layer_index}"
        qkv_weight = torch.cat([state_dict.pop(f"{block}.attn.attention.{name}_proj.weight") for name in "qkv"])
        state_dict[f"{block}.attn.c_attn.weight"] = qkv_weight
        state_dict[f"{block}.attn.c_attn.bias"] = torch.zeros(len(qkv_weight))
        for name in ("weight", "bias"):
            state_dict[f"{block}.attn.c_proj.{name}"] = state_dict.pop(f"{block}.attn.attention.out_proj.{name}")
        for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):
            state_dict[f"{block}.{name}.weight"] = state_dict[f"{block}.{name}.weight"].T.contiguous()
    return state_dict
