"""A model's files, on the Hugging Face Hub, in a local directory or in a GGUF file. Code among them is never run."""

import copy
import hashlib
import logging
import math
from collections import Counter
from contextlib import ExitStack, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.base import InputError, require, wrap_errors

from .adapter import Adapter
from .config import ModelDimensions
from .gguf import GgufFile

DEFAULT_MODEL = "EleutherAI/gpt-neo-1.3B"
MXFP4 = "mxfp4"  # The quantization of gpt-oss, whose values bfloat16 holds exactly.
ATTENTION_MASK_KEYS = (".attn.bias", ".attention.bias")  # Old checkpoints store these, and they are not loaded.
TOKENIZER_FILE_PATTERNS = ("tokenizer*", "vocab.*", "*.model")


class Checkpoint:
    """The config, tokenizer and weights of `model`, a Hub name, a directory or a GGUF file, with an optional `adapter`.

    Each part is loaded on first use, so that invalid settings are rejected before any weights are downloaded.
    """

    def __init__(self, model: str | Path = DEFAULT_MODEL, adapter: str | Path | None = None) -> None:
        path = Path(model)
        self.name = str(model)
        self.gguf_file: GgufFile | None = None
        if path.is_dir():
            self.name = str(path.resolve())
        elif path.is_file() or path.suffix.lower() == ".gguf":  # Ollama's files have no suffix.
            self.gguf_file = GgufFile(path.parent.resolve() / path.name)  # The Hub cache links to files named by hash.
            self.name = str(self.gguf_file.path)
        self.is_local = path.is_dir() or self.gguf_file is not None
        self.adapter = None if adapter is None else Adapter(adapter)

    @cached_property
    def config(self) -> Any:
        """The transformers config. Its vocabulary includes any tokens that the adapter adds."""
        self._check_not_adapter()
        config = self._load_base_config()
        if self.adapter:
            require(
                _get_quantization_method(config) in (None, MXFP4),
                f"an adapter cannot be merged into {self.name}, which is quantized; pass its 16-bit weights as `model`",
            )
            if self.adapter.vocab_size:
                config.get_text_config().vocab_size = self.adapter.vocab_size
        return config

    @cached_property
    def dimensions(self) -> ModelDimensions:
        """The model's dimensions. Raises `InputError` if the engine's kernels cannot run the model exactly."""
        return ModelDimensions.from_config(self.config)

    @property
    def is_native(self) -> bool:
        """Whether the engine's kernels run the model. Any other model runs in transformers."""
        with suppress(InputError):
            return bool(self.dimensions)
        return False

    @property
    def has_packed_weights(self) -> bool:
        """Whether transformers runs the model with quantized modules. MXFP4 and GGUF weights are dequantized."""
        return _get_quantization_method(self.config) not in (None, MXFP4)

    @property
    def half_dtype(self) -> str:
        """The half-precision dtype for this model. One that was trained in bfloat16 may overflow float16."""
        return "bfloat16" if str(self.config.dtype) == "torch.bfloat16" else "float16"

    @property
    def vocab_size(self) -> int:
        """The vocabulary size, without the ids of a soft prompt."""
        return self.config.get_text_config().vocab_size

    @property
    def soft_prompt_ids(self) -> range:
        """The token ids that represent the adapter's soft prompt. It is empty if there is no soft prompt."""
        prompt_length = self.adapter.prompt_length if self.adapter else 0
        return range(self.vocab_size, self.vocab_size + prompt_length)

    @property
    def max_length(self) -> float:
        """The maximum sequence length after any soft prompt. It is infinite if the architecture has no limit."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", math.inf) - len(self.soft_prompt_ids)

    @cached_property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The token ids that stop generation. A chat model may list its end of turn only in its generation config."""
        import transformers

        if self.gguf_file:
            return self.gguf_file.eos_token_ids
        token_ids = getattr(self.config.get_text_config(), "eos_token_id", None)
        with suppress(OSError):  # The file is optional.
            token_ids = transformers.GenerationConfig.from_pretrained(self.name).eos_token_id or token_ids
        return () if token_ids is None else tuple(np.atleast_1d(token_ids).tolist())

    @property
    def has_tokenizer(self) -> bool:
        """Whether the model's or the adapter's directory has tokenizer files. Other models are assumed to have one."""
        if self.gguf_file or not self.is_local:
            return True
        directories = [Path(self.name), self.adapter.path] if self.adapter else [Path(self.name)]
        return any(any(directory.glob(pattern)) for directory in directories for pattern in TOKENIZER_FILE_PATTERNS)

    @cached_property
    def tokenizer(self) -> Any:
        """The adapter's tokenizer if it has one, since that has the chat template of training, or else the model's."""
        missing_message = (
            f"{self.name} holds no tokenizer, which is required to process text; add that of the base model with"
            f" AutoTokenizer.from_pretrained(BASE_MODEL).save_pretrained({self.name!r})"
        )
        config = self.config  # An invalid model is reported before its missing tokenizer.
        source = self.name
        if self.adapter and (self.adapter.path / "tokenizer_config.json").is_file():
            source = str(self.adapter.path)
        elif self.gguf_file:
            return self.gguf_file.load_tokenizer()
        try:
            tokenizer = self._load_pretrained("AutoTokenizer", "the tokenizer of", source, config=config)
        except InputError:
            require(self.has_tokenizer, missing_message)  # transformers would suggest installing a package.
            raise
        # Without a vocabulary file, transformers builds an empty tokenizer, which encodes any text as no tokens.
        require(len(tokenizer) > len(tokenizer.all_special_ids), missing_message)
        return tokenizer

    @cached_property
    def revision(self) -> str:
        """The commit hash on the Hub, or a SHA-256 of a GGUF file or of the config and the weights in a directory."""
        if self.gguf_file:
            _ = self.config  # An invalid file is rejected before it is hashed.
            with self.gguf_file.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        if not self.is_local:
            return self._snapshot_directory.name
        digest = hashlib.sha256()
        for path in sorted(Path(self.name).iterdir()):
            if path.name == "config.json" or path.suffix in (".safetensors", ".bin"):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def load_model(self, dtype: str = "float32", **options: Any) -> Any:
        """Load a new transformers model in `dtype`, with the adapter applied.

        `options` are passed to `from_pretrained`. The model is on the CPU unless they specify a device.
        """
        import torch

        if self.adapter and dtype != "float32":  # A LoRA is merged completely only in float32.
            return self.load_model(**options).to(getattr(torch, dtype))
        return self._apply_adapter(self._load_base_model(dtype, **options))

    def load_memory_mapped_model(self) -> Any:
        """Load a new float32 transformers model whose matrices keep their stored dtype, and so stay memory-mapped.

        It is only valid as input for patching or `place_model`, which upcast them and complete the merge of a LoRA.
        """
        import torch
        from torch.nn.modules.module import register_module_parameter_registration_hook

        # The files of a Hub model are downloaded just before its parameters are declared.
        count_stored_elements = cache(self._count_stored_elements)

        def declare_stored_dtype(module: Any, name: str, parameter: Any) -> Any:
            """Return the unloaded `parameter` in half precision if it is stored so, and otherwise None."""
            if not (parameter.is_meta and parameter.dtype == torch.float32 and parameter.ndim >= 2):
                return None
            counts = count_stored_elements()
            half_dtype = max((torch.bfloat16, torch.float16), key=counts.__getitem__)
            # Loading renames and stacks tensors, so the size is the evidence: all other dtypes together hold less.
            if not counts[half_dtype] or parameter.numel() <= counts.total() - counts[half_dtype]:
                return None
            return torch.nn.Parameter(parameter.to(half_dtype))

        # transformers loads each tensor in the dtype of its declaration. Loading the whole model in half precision
        # would round its buffers, and any weights that are stored in float32.
        with register_module_parameter_registration_hook(declare_stored_dtype):
            hf_model = self._load_base_model("float32", use_kernels=False)
        return self._apply_adapter(hf_model)

    def count_parameters(self) -> int:
        """Return the number of parameters in the transformers model, without loading them."""
        import torch
        import transformers

        with torch.device("meta"), wrap_errors(f"cannot load model {self.name}", Exception):
            return getattr(transformers, self._auto_class).from_config(copy.deepcopy(self.config)).num_parameters()

    @property
    def _auto_class(self) -> str:
        """The name of the transformers class that loads the model. A multimodal one is then given only text.

        If a model also has a text-only class, that is used unless the adapter was made on the multimodal one.
        """
        from transformers.models.auto import modeling_auto

        model_type = self.config.model_type
        is_multimodal = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        has_text_class = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        needs_multimodal_class = not has_text_class or (self.adapter and self.adapter.is_multimodal)
        if is_multimodal and needs_multimodal_class and not self.config.is_encoder_decoder:
            return "AutoModelForImageTextToText"
        return "AutoModelForCausalLM"

    def _count_stored_elements(self) -> Counter[Any]:
        """Return the number of floating-point elements of each dtype in the weights files, without reading them."""
        from transformers.modeling_utils import load_state_dict

        counts: Counter[Any] = Counter()
        if self.gguf_file:
            return counts
        directory = Path(self.name) if self.is_local else self._snapshot_directory
        for path in list(directory.glob("model*.safetensors")) or directory.glob("pytorch_model*.bin"):
            for key, tensor in load_state_dict(str(path), map_location="meta").items():
                if tensor.is_floating_point() and not key.endswith(ATTENTION_MASK_KEYS):
                    counts[tensor.dtype] += tensor.numel()
        return counts

    def _load_base_config(self) -> Any:
        """Load the transformers config, without the changes that the adapter makes."""
        if self.gguf_file:
            return self.gguf_file.load_config()
        if self.is_local and not Path(self.name, "config.json").is_file():
            gguf_paths = sorted(Path(self.name).glob("*.gguf"))
            remedy = f"; pass one of its GGUF files as `model`, such as {gguf_paths[0]}" if gguf_paths else ""
            raise InputError(f"{self.name} holds no config.json{remedy}")
        return self._load_pretrained("AutoConfig", "model", self.name)

    def _load_base_model(self, dtype: str, **options: Any) -> Any:
        """Load the transformers model in `dtype` without the adapter. Raise `InputError` if a weight is missing."""
        import transformers

        class_name = self._auto_class
        if self.gguf_file:  # An auto class needs a directory.
            class_name = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)].__name__
            options |= self.gguf_file.get_load_options()
        if _get_quantization_method(self.config) == MXFP4:
            options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
        hf_model, loading_info = self._load_pretrained(
            class_name, "the weights of", self.name, dtype=dtype, output_loading_info=True, **options
        )
        self._check_not_adapter(hf_model)
        missing_keys = sorted(loading_info["missing_keys"])  # transformers would initialize them randomly.
        require(not missing_keys, f"{self.name} lacks {len(missing_keys)} of its weights, such as {missing_keys[:1]}")
        return hf_model.eval()

    def _apply_adapter(self, hf_model: Any) -> Any:
        """Return `hf_model` with the adapter applied, if there is one."""
        return self.adapter.apply_to_model(hf_model, self.name) if self.adapter else hf_model

    def _check_not_adapter(self, hf_model: Any = None) -> None:
        """Raise `InputError` if the model's directory contains an adapter, or transformers loaded one into `hf_model`.

        transformers would leave it unmerged, and the engine would run only the base model.
        """
        has_adapter_files = self.is_local and Adapter.exists_in(Path(self.name))
        require(
            not (has_adapter_files or getattr(hf_model, "_hf_peft_config_loaded", False)),
            f"{self.name} holds an adapter; pass it as `adapter`, and its base model as `model`",
        )

    @property
    def _snapshot_directory(self) -> Path:
        """The model's directory in the Hub cache, which is named after its commit. Loading the config creates it."""
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.config.name_or_path, "config.json", local_files_only=True)).parent

    @staticmethod
    def _load_pretrained(class_name: str, description: str, source: str, **options: Any) -> Any:
        """Call `from_pretrained(source, **options)` on the transformers class `class_name`, without remote code.

        Any failure becomes an `InputError` that starts with "cannot load", `description` and `source`.
        """
        import transformers

        # The Hub client, safetensors and tokenizers raise many exception types, including a bare Exception.
        with wrap_errors(f"cannot load {description} {source}", Exception), ExitStack() as cleanup:
            verbosity = transformers.logging.get_verbosity()
            if verbosity == logging.WARNING:  # Hide its report on the weights, which `_load_base_model` checks.
                cleanup.callback(transformers.logging.set_verbosity, verbosity)
                transformers.logging.set_verbosity(logging.ERROR)
            path = None if "state_dict" in options else source
            return getattr(transformers, class_name).from_pretrained(path, trust_remote_code=False, **options)


def _get_quantization_method(config: Any) -> str | None:
    """Return the name of the quantization in the transformers `config`, or None if its weights are not quantized."""
    quantization_config = getattr(config, "quantization_config", None)
    return quantization_config.get("quant_method", "unknown") if quantization_config else None


class LiveCheckpoint(Checkpoint):
    """The transformers or peft model `hf_model` that another program holds in memory, with its `tokenizer`."""

    def __init__(self, hf_model: Any, tokenizer: Any) -> None:
        super().__init__("the model in training")
        self.hf_model = hf_model
        self.config = hf_model.config
        self.tokenizer = copy.deepcopy(tokenizer)  # Encoding resets the padding and truncation that a tokenizer saves.
