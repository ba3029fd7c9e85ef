"""Reads the sampling settings that a model is served with."""

import json
from pathlib import Path
from typing import Any

from lmextract.base import wrap_errors

from .models.checkpoint import Checkpoint, LiveCheckpoint
from .sampling_params import SamplingParams, SamplingParamsDict

GENERATION_CONFIG = "generation_config.json"


def load_sampling_params(checkpoint: Checkpoint) -> SamplingParams | None:
    """Read the sampling settings in the `generation_config.json` of `checkpoint`, or of its adapter if that has one.

    As in vLLM, a setting that is absent is off, and `do_sample` is ignored. Return None if there is no such file, if
    it has no sampling setting, or if its temperature is 0, which means greedy decoding. A GGUF file has these
    settings in its metadata.
    """
    if isinstance(checkpoint, LiveCheckpoint):
        with wrap_errors(f"cannot read the generation config of {checkpoint.name}", ValueError):
            return _parse_sampling_params(checkpoint.hf_model.generation_config.to_diff_dict())

    from transformers.utils import cached_file

    has_adapter_config = checkpoint.adapter and (checkpoint.adapter.path / GENERATION_CONFIG).is_file()
    source = str(checkpoint.adapter.path) if checkpoint.adapter and has_adapter_config else checkpoint.name
    with wrap_errors(f"cannot read {GENERATION_CONFIG} of {source}", Exception):  # The hub has its own error types.
        if checkpoint.gguf_file and not has_adapter_config:
            return _parse_sampling_params(checkpoint.gguf_file.generation_config)
        path = cached_file(
            source,
            GENERATION_CONFIG,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return None if path is None else _parse_sampling_params(json.loads(Path(path).read_bytes()))


def _parse_sampling_params(config: dict[str, Any]) -> SamplingParams | None:
    """Return the sampling settings in the generation `config`, or None if it has none or is greedy."""
    settings = {key: config[key] for key in SamplingParamsDict.__annotations__ if config.get(key) is not None}
    if not settings or settings.get("temperature") == 0:
        return None
    try:
        return SamplingParams(
            top_k=max(0, int(settings.get("top_k", 0))),  # vLLM writes -1 for the whole vocabulary.
            top_p=float(settings.get("top_p", 1)),
            temperature=float(settings.get("temperature", 1)),
            min_p=float(settings.get("min_p", 0)),
        )
    except ValueError as error:  # The message must name the file, since the value is not the user's argument.
        raise ValueError(str(error).replace("`", "")) from error
