"""A peft adapter: a LoRA, which is merged into the weights, or a soft prompt, which precedes every prefix."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from lmextract.base import require, require_extra, wrap_errors

from .architectures import ARCHITECTURES
from .lora import get_saved_vocab_size, merge_lora, validate_lora_config

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_WEIGHTS_FILE = "adapter_model.bin"
FORMAT_VERSION = 1  # Of the metadata that `lmextract tune` stores in the weights file.
LORA_TYPE = "LORA"
SOFT_PROMPT_TYPE = "PROMPT_TUNING"
SOFT_PROMPT_KEY = "prompt_embeddings"
QUANTIZATION_SUFFIX = re.compile(r"([-_.](unsloth|bnb|[48]-?bit|nf4|int[48]|fp8|gptq|awq))+$")


class Adapter:
    """The adapter in the directory `path`. The constructor reads and validates its files."""

    def __init__(self, path: str | Path) -> None:
        import safetensors.torch

        self.path = Path(path).resolve()
        weights_path = self.path / WEIGHTS_FILE
        require(
            weights_path.is_file() or not (self.path / PICKLED_WEIGHTS_FILE).is_file(),
            f"the adapter {path} has its weights in {PICKLED_WEIGHTS_FILE}, a pickle file, and only {WEIGHTS_FILE} is"
            " read; load it with peft and save it again with save_pretrained(..., safe_serialization=True)",
        )
        for file_name in (CONFIG_FILE, WEIGHTS_FILE):
            require((self.path / file_name).is_file(), f"{path} is no finished adapter: it holds no {file_name}")
        with wrap_errors(f"the adapter {path} is damaged", Exception):  # safetensors has its own exception type.
            self.config = json.loads((self.path / CONFIG_FILE).read_bytes())
            peft_type = self.config["peft_type"]
            tensors = safetensors.torch.load_file(weights_path)
            with safetensors.safe_open(weights_path, "pt") as file:
                # It is empty unless `lmextract tune` wrote the adapter.
                self.metadata: dict[str, Any] = json.loads((file.metadata() or {}).get("lmextract", "{}"))
            self.digest = _compute_digest(self.config, tensors)
            self.prompt_length = len(tensors[SOFT_PROMPT_KEY]) if peft_type == SOFT_PROMPT_TYPE else 0
            self.vocab_size = get_saved_vocab_size(tensors)
            # Whether it was made on a multimodal class, which keeps its decoder in `language_model`.
            self.is_multimodal = any(".language_model." in key for key in tensors)
            stored_version = self.metadata.get("format_version", FORMAT_VERSION)
            stored_digest = self.metadata.get("sha256", self.digest)
        require(
            stored_version == FORMAT_VERSION,
            f"{path} has format version {stored_version}, and this lmextract reads version {FORMAT_VERSION}",
        )
        require(stored_digest == self.digest, f"the adapter {path} is damaged or was edited: its SHA-256 differs")
        require(
            peft_type in (LORA_TYPE, SOFT_PROMPT_TYPE),
            f"{path} is a {peft_type} adapter; the engine runs LoRA and soft prompts",
        )
        if peft_type == LORA_TYPE:
            require_extra("tuning", "a LoRA", "peft")
            validate_lora_config(self.config, Path(path))

    @staticmethod
    def exists_in(directory: Path) -> bool:
        """Return whether `directory` contains the weights of an adapter, in any format that peft writes."""
        return any((directory / file_name).exists() for file_name in (WEIGHTS_FILE, PICKLED_WEIGHTS_FILE))

    @staticmethod
    def serialize_files(config: dict[str, Any], tensors: dict[str, Any], metadata: dict[str, Any]) -> dict[str, bytes]:
        """Serialize an adapter's peft `config` and `tensors`, and return the contents by file name, in writing order.

        `metadata` is stored in the weights file, and must have the keys `model` and `fingerprint`.
        """
        import safetensors.torch

        config_json = json.dumps(config, indent=2, sort_keys=True, default=sorted)  # peft keeps module names in a set.
        digest = _compute_digest(json.loads(config_json), tensors)
        metadata_json = json.dumps(metadata | {"format_version": FORMAT_VERSION, "sha256": digest})
        weights = safetensors.torch.save(tensors, {"format": "pt", "lmextract": metadata_json})
        return {CONFIG_FILE: config_json.encode(), WEIGHTS_FILE: weights}

    def apply_to_model(self, hf_model: Any, model_name: str) -> Any:
        """Modify `hf_model`, which was loaded from `model_name`, and return the adapted model.

        The vectors of a soft prompt are appended to the token embeddings, so their ids follow the vocabulary.
        """
        import safetensors.torch
        import torch

        self._check_base_model(hf_model, model_name)
        if self.prompt_length:
            # Some architectures scale their token embeddings, which peft does not do to a soft prompt.
            model_type = hf_model.config.model_type
            is_supported = model_type in ARCHITECTURES and not ARCHITECTURES[model_type].scales_embeddings
            require(is_supported, f"a soft prompt cannot be run exactly on a {model_type} model")

        with wrap_errors(f"the adapter {self.path} does not fit {model_name}", Exception):
            tensors = safetensors.torch.load_file(self.path / WEIGHTS_FILE)
            if not self.prompt_length:
                return merge_lora(hf_model, self.path, tensors)
            embeddings = hf_model.get_input_embeddings().weight
            embeddings.data = torch.cat([embeddings.data.float(), tensors[SOFT_PROMPT_KEY].float()])
            return hf_model

    def _check_base_model(self, hf_model: Any, model_name: str) -> None:
        """Raise `InputError` unless the adapter was trained on `hf_model`, which was loaded from `model_name`."""
        base_name = self.metadata.get("model") or self.config.get("base_model_name_or_path") or model_name
        if self.metadata:
            is_same_model = self.metadata.get("fingerprint") == compute_model_fingerprint(hf_model)
        else:  # peft records only a name or a path, and a directory may have moved.
            is_same_model = _normalize_model_name(base_name) == _normalize_model_name(model_name)
        actual_model = "other weights of that name" if base_name == model_name else model_name
        require(is_same_model, f"the adapter {self.path} was made for the model {base_name}, not for {actual_model}")


def compute_model_fingerprint(hf_model: Any) -> str:
    """Return a SHA-256 of about 61 elements of each weight of `hf_model`. It does not depend on the model's path."""
    digest = hashlib.sha256()
    for _, weight in sorted(hf_model.named_parameters(), key=lambda item: item[0]):
        stride = 1 + weight.numel() // 61
        digest.update(weight.detach().flatten()[::stride].float().numpy().tobytes())
    return digest.hexdigest()


def _normalize_model_name(model_name: str) -> str:
    """Return the last path component of `model_name` in lowercase, without suffixes such as "-bnb-4bit".

    A LoRA that was trained on a quantized model is served on the 16-bit weights of the same model.
    """
    return QUANTIZATION_SUFFIX.sub("", Path(model_name).name.lower())


def _compute_digest(config: dict[str, Any], tensors: dict[str, Any]) -> str:
    """Return a SHA-256 of an adapter's `config`, and of the names, dtypes, shapes and data of its `tensors`."""
    import torch

    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
