"""A model in a GGUF file, presented as a transformers config, tokenizer and state dict."""

import logging
import mmap
import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from lmextract.base import require, wrap_errors

from .config import CONFIG_BUILDERS, DELEGATED_ARCHITECTURES, ROPE_FACTORS_TENSOR, build_config
from .header import Header, read_header
from .tokenizer import build_tokenizer

log = logging.getLogger(__name__)

SUPPORTED_ARCHITECTURES = sorted([*CONFIG_BUILDERS, *DELEGATED_ARCHITECTURES])
END_TOKEN_KEYS = ("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
# Most files do not record the end of a turn, so llama.cpp recognizes it by its text.
END_OF_TURN_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")
SAMPLING_KEYS = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "temperature": "temp"}
# transformers has one parameter for the gate and up projections of all experts.
EXPERT_TENSORS = {"gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"), "down_proj": ("ffn_down_exps",)}
SERVER_REMEDY = "serve it with llama-server, and pass `server` with the original checkpoint as `model`"


class _DequantizedWeights(NamedTuple):
    """A temporary file of float32 weights, with the byte offset and the shape of each, by parameter name."""

    file: IO[bytes]
    layout: dict[str, tuple[int, tuple[int, ...]]]


class GgufFile:
    """The GGUF file at `path`. Only `get_load_options` reads its weights."""

    def __init__(self, path: Path) -> None:
        """Store `path` without opening the file. The header is parsed on first use."""
        self.path = path

    def load_config(self) -> Any:
        """Return a new transformers config. Raise `InputError` if it would not describe the model exactly."""
        with wrap_errors(f"cannot convert the config of {self.path}", Exception):
            has_rope_factors = ROPE_FACTORS_TENSOR in self._header.tensors
            config = build_config(self._header, self._read_tensor(ROPE_FACTORS_TENSOR) if has_rope_factors else None)
        config.name_or_path = str(self.path)
        return config

    def load_tokenizer(self) -> Any:
        """Return a new transformers tokenizer, with the file's BOS behavior and chat template."""
        with wrap_errors(f"cannot load the tokenizer of {self.path}", Exception):
            return build_tokenizer(self.path, self._header.metadata)

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The ids that stop generation: those that the file lists, and the end of a turn in its chat template."""
        metadata = self._header.metadata
        token_ids = [metadata[key] for key in END_TOKEN_KEYS if key in metadata]
        tokens = metadata.get("tokenizer.ggml.tokens", [])
        template = metadata.get("tokenizer.chat_template", "")
        token_ids += [tokens.index(token) for token in END_OF_TURN_TOKENS if token in template and token in tokens]
        return tuple(dict.fromkeys(token_ids))

    @property
    def generation_config(self) -> dict[str, float]:
        """The file's sampling settings, under the keys of `generation_config.json` and without float32 rounding."""
        values = {name: self._header.metadata.get(f"general.sampling.{key}") for name, key in SAMPLING_KEYS.items()}
        return {name: round(value, 6) for name, value in values.items() if value is not None}

    def get_load_options(self) -> dict[str, Any]:
        """Return the arguments with which `from_pretrained(None, ...)` builds the dequantized model."""
        import torch

        weights = self._dequantized_weights
        # The mapping is private, since the engine modifies and releases the weights of each model that it loads.
        buffer = mmap.mmap(weights.file.fileno(), 0, access=mmap.ACCESS_COPY)
        state_dict = {
            name: torch.from_numpy(np.ndarray(shape, np.float32, buffer, offset))
            for name, (offset, shape) in weights.layout.items()
        }
        return {"config": self.load_config(), "state_dict": state_dict}

    @cached_property
    def _header(self) -> Header:
        """The file's header. Raises `InputError` unless it is that of a whole model of a supported architecture."""
        header = read_header(self.path)
        file_type = header.metadata.get("general.type", "model")
        require(file_type == "model", f"{self.path} has general.type={file_type}; pass the file of a whole model")
        architecture = header.metadata.get("general.architecture")
        require(
            architecture in SUPPORTED_ARCHITECTURES,
            f"{self.path} has the GGUF architecture {architecture}, which is not one of"
            f" {', '.join(SUPPORTED_ARCHITECTURES)}; {SERVER_REMEDY}",
        )
        return header

    @property
    def _architecture(self) -> str:
        return self._header.metadata["general.architecture"]

    @cached_property
    def _dequantized_weights(self) -> _DequantizedWeights:
        """The weights, written one at a time to a file with no name, which can be mapped like any checkpoint."""
        log.info(
            "Dequantizing %s. This tests its stored weights, and not llama.cpp's arithmetic; `server` tests both.",
            self.path.name,
        )
        # /tmp is often in memory.
        directory = os.getenv("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir())
        layout = {}
        with wrap_errors(f"cannot dequantize {self.path} into {directory}, which TMPDIR overrides", OSError):
            file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
            weakref.finalize(self, file.close)
            for name, weight in self._iter_weights():
                file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
                layout[name] = (file.tell(), weight.shape)
                file.write(np.ascontiguousarray(weight, np.float32).data)
            file.flush()
        return _DequantizedWeights(file, layout)

    def _iter_weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the value of each parameter of the transformers model."""
        import transformers
        from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor

        config = self.load_config()
        if self._architecture in DELEGATED_ARCHITECTURES:
            with wrap_errors(f"cannot load the weights of {self.path}", Exception):
                hf_model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
                    self.path.parent,
                    gguf_file=str(self.path),
                    quantization_config=transformers.GgufConfig(dequantize=True),
                    dtype="float32",
                    use_kernels=False,
                    output_loading_info=True,
                )
            for name, weight in hf_model.named_parameters():
                if name not in loading_info["missing_keys"]:  # `Checkpoint` reports those.
                    yield name, weight.detach().numpy()
            return

        # It reverts llama.cpp's permutations, transpositions and norm offsets.
        processor = TENSOR_PROCESSORS.get(self._architecture, TensorProcessor)(config.to_dict())
        for name, tensor_names in self._map_parameters(config).items():
            parts = [self._read_tensor(tensor_name) for tensor_name in tensor_names]
            weight = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
            yield name, weight if name == "lm_head.weight" else processor.process(weight, tensor_names[0]).weights

    def _map_parameters(self, config: Any) -> dict[str, list[str]]:
        """Return the names of the GGUF tensors that make up each parameter of a model with `config`.

        Raise `InputError` if a tensor is missing or unused, since the model would then be another one.
        """
        import gguf
        import torch
        import transformers

        with torch.device("meta"):
            hf_model = transformers.AutoModelForCausalLM.from_config(config)
        architectures = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
        name_map = gguf.get_tensor_name_map(architectures[self._architecture], config.num_hidden_layers)
        tensor_names = {}
        for name, _ in hf_model.named_parameters():
            if match := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.(\w+)", name):
                tensor_names[name] = [f"blk.{match[1]}.{part}.weight" for part in EXPERT_TENSORS[match[2]]]
            else:
                tensor_names[name] = [name_map.get_name(name, try_suffixes=(".weight", ".bias")) or name]
        used_names = {name for names in tensor_names.values() for name in names}
        mismatched_names = sorted((used_names ^ self._header.tensors.keys()) - {ROPE_FACTORS_TENSOR})
        require(
            not mismatched_names,
            f"{self.path} and a {config.model_type} model differ in {len(mismatched_names)} tensors,"
            f" such as {mismatched_names[:1]}; {SERVER_REMEDY}",
        )
        return tensor_names

    def _read_tensor(self, name: str) -> np.ndarray:
        """Read the tensor `name` and dequantize it to float32."""
        import gguf

        info = self._header.tensors[name]
        data = np.fromfile(self.path, np.uint8, info.byte_count, offset=self._header.data_offset + info.offset)
        with wrap_errors(f"cannot dequantize {name} of {self.path}", NotImplementedError, ValueError):
            return gguf.dequantize(data.reshape(*info.shape[:-1], -1), info.ggml_type)
