"""Merging of a peft LoRA into a model's weights, in the cases where the result equals peft's forward pass."""

import re
from itertools import filterfalse
from pathlib import Path
from typing import Any

from lmextract.base import require

from .release import release_tensors

# These settings merge exactly, whatever their values. Any setting that is not listed here or below must be disabled.
MERGEABLE_SETTINGS = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "bias", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "target_parameters"),
}
# These are metadata, or matter only in training or together with a setting that must be disabled.
IGNORED_SETTINGS = {
    *("lora_dropout", "inference_mode", "eva_config", "runtime_config", "megatron_core", "qalora_group_size"),
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
}
# The other initializations modify the base weights randomly, or from data that the adapter does not contain.
SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "pissa", "olora")
BASE_MODIFYING_INITIALIZATIONS = ("pissa", "olora")  # peft repeats their modification of the base weights on loading.
EMBEDDING_KEY = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings)\.(.*\.)?weight$")
MODULE_COPY_KEY = re.compile(
    r"\.(modules_to_save|token_adapter)\."
)  # peft saves resized embeddings under several keys.
MAX_LOGPROB_CHANGE = 0.02  # In nats. Pythia's own float32 rounding error reaches a tenth of that.


def validate_lora_config(config: dict[str, Any], adapter_path: Path) -> None:
    """Raise `InputError` if the `config` of the LoRA at `adapter_path` has a setting that may not merge exactly."""
    for name, value in config.items():
        if name == "init_lora_weights":
            is_supported = value in SUPPORTED_INITIALIZATIONS
        else:
            is_disabled = value is None or value is False or value in ({}, [])
            is_supported = is_disabled or name in MERGEABLE_SETTINGS or name in IGNORED_SETTINGS
        require(
            is_supported,
            f"the adapter {adapter_path} sets {name}, which is not known to merge exactly;"
            " merge it with peft, and pass the result as `model`",
        )


def get_saved_vocab_size(tensors: dict[str, Any]) -> int | None:
    """Return the row count of the token embeddings among an adapter's `tensors`, or None if it has none.

    peft saves the whole embedding matrix if tokens were added to it.
    """
    embeddings = (tensor for key, tensor in tensors.items() if EMBEDDING_KEY.search(key) and "lora_" not in key)
    return next(map(len, embeddings), None)


def merge_lora(hf_model: Any, adapter_path: Path, tensors: dict[str, Any]) -> Any:
    """Merge the LoRA at `adapter_path`, whose weights are `tensors`, into `hf_model` in float32 and return the model.

    Modules in half precision are not merged yet, so that the model is never in memory in float32 as a whole.
    `materialize_module` merges them one at a time.
    """
    import peft

    config = peft.PeftConfig.from_pretrained(adapter_path)
    if config.init_lora_weights in BASE_MODIFYING_INITIALIZATIONS:
        hf_model.float()
    _upcast_small_weights(hf_model)
    _resize_embeddings(hf_model, get_saved_vocab_size(tensors))
    input_embeddings, lm_head = _get_embedding_layers(hf_model)
    is_tied = input_embeddings.weight is lm_head.weight
    config.base_model_name_or_path = hf_model.name_or_path
    peft_model = peft.get_peft_model(hf_model, config).eval()
    _upcast_small_weights(hf_model)
    adapts_embeddings = any(map(_is_lora_layer, _get_embedding_layers(hf_model)))
    require(
        not (is_tied and adapts_embeddings),
        f"the adapter {adapter_path} cannot be merged: it adapts tied embeddings",
    )

    expected_keys = peft.get_peft_model_state_dict(peft_model, save_embedding_layers=False).keys()
    mismatched_keys = sorted(expected_keys - tensors.keys())  # peft would silently keep their initial values.
    unexpected_keys = peft.set_peft_model_state_dict(peft_model, dict(tensors)).unexpected_keys
    mismatched_keys += filterfalse(MODULE_COPY_KEY.search, unexpected_keys)
    require(
        not mismatched_keys,
        f"the adapter {adapter_path} and the model differ in {len(mismatched_keys)} weights,"
        f" such as {mismatched_keys[:1]}",
    )

    _defer_half_precision_merges(hf_model)
    if all("lora_" in key for key in expected_keys) and not any(map(_is_lora_layer, hf_model.modules())):
        return peft_model.unload().eval()  # Every merge is deferred, so no weight has to be read yet.
    return _merge_and_verify(peft_model, hf_model, adapter_path)


def _merge_and_verify(peft_model: Any, hf_model: Any, adapter_path: Path) -> Any:
    """Merge `peft_model` into its base `hf_model`. Raise `InputError` if that changes the log-probs of a test input."""
    import torch

    from .upcasting import upcast_during_forward

    input_ids = torch.linspace(0, hf_model.config.get_text_config().vocab_size - 1, 8).long()[None]
    with torch.no_grad():
        with upcast_during_forward(hf_model):
            expected = peft_model(input_ids=input_ids, use_cache=False).logits.log_softmax(2)
        require(not expected.isnan().any(), f"the adapter {adapter_path} adds tokens, but lacks some of their weights")
        merged_model = peft_model.merge_and_unload(safe_merge=True).eval()
        with upcast_during_forward(merged_model):
            change = (merged_model(input_ids=input_ids, use_cache=False).logits.log_softmax(2) - expected).abs().max()
    require(
        change <= MAX_LOGPROB_CHANGE,
        f"the adapter {adapter_path} cannot be merged: merging changes a log-prob by {change:.2g}",
    )
    return merged_model


def _is_lora_layer(module: Any) -> bool:
    """Return whether `module` is peft's LoRA wrapper of a base layer."""
    return hasattr(module, "lora_A")


def _get_embedding_layers(hf_model: Any) -> tuple[Any, Any]:
    """Return the token embeddings and the LM head of `hf_model`."""
    return hf_model.get_input_embeddings(), hf_model.get_output_embeddings()


def _upcast_small_weights(hf_model: Any) -> None:
    """Cast the weights of `hf_model` to float32, except the decoder's frozen matrices, which are most of the model."""
    embedding_ids = {id(weight) for layer in _get_embedding_layers(hf_model) for weight in layer.parameters()}
    replaced_data = []
    for name, weight in hf_model.named_parameters():
        is_embedding = id(weight) in embedding_ids or name.endswith("wpe.weight")
        if weight.ndim < 2 or is_embedding or MODULE_COPY_KEY.search(name):
            if weight.itemsize < 4:
                replaced_data.append(weight.data)
            weight.data = weight.data.float()
    release_tensors(*replaced_data)


def _defer_half_precision_merges(module: Any) -> None:
    """Unwrap each half-precision LoRA layer below `module`, and attach its wrappers for `materialize_module`."""
    for name, child in list(module.named_children()):
        lora_layers = []
        base_layer = child
        while _is_lora_layer(base_layer):  # `target_parameters` nests one wrapper for each parameter.
            lora_layers.append(base_layer)
            base_layer = base_layer.base_layer
        if lora_layers and any(weight.itemsize < 4 for weight in base_layer.parameters(recurse=False)):
            for lora_layer in lora_layers:
                del lora_layer.base_layer
            base_layer.deferred_loras = tuple(lora_layers)  # In a tuple, they are not registered as submodules.
            setattr(module, name, base_layer)
        _defer_half_precision_merges(base_layer)


def _resize_embeddings(hf_model: Any, vocab_size: int | None) -> None:
    """Resize the embeddings of `hf_model` to `vocab_size`, unless that is None.

    New rows are NaN, so that a row which the adapter does not set is detected.
    """
    base_vocab_size = len(hf_model.get_input_embeddings().weight)
    if vocab_size not in (None, base_vocab_size):
        hf_model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for layer in _get_embedding_layers(hf_model):
            layer.weight.data[base_vocab_size:] = float("nan")
