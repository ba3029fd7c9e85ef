"""The tuning methods and their hyperparameters."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from lmextract.base import ceil_div, require, require_fields
from lmextract.engine import ModelDimensions


@dataclass(frozen=True)
class TuningConfig(ABC):
    """The hyperparameters that all tuning methods share."""

    name: ClassVar[str]

    epochs: int = 3
    focus: float = 0.33  # The fraction of the examples that each epoch after the first trains on.
    batch: int = 16  # Examples per optimizer step.
    learning_rate: float = 0.002
    worst_weight: float = 1.0  # The weight of a suffix's highest token losses, relative to its mean loss.

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "worst_weight":
                require(0 <= value < math.inf, f"`worst_weight` must be finite and at least 0, not {value}")
            elif value is not None:
                require(0 < value < math.inf, f"`{name}` must be finite and greater than 0, not {value}")
        require(self.focus <= 1, f"`focus` is a fraction, so it must be at most 1, not {self.focus}")

    @property
    def virtual_token_count(self) -> int:
        """The number of positions that the adapter occupies before each prefix."""
        return 0

    @abstractmethod
    def count_parameters(self, dimensions: ModelDimensions) -> int:
        """Return the number of trainable parameters for a model with the given `dimensions`."""

    @abstractmethod
    def create_peft_config(self, hf_model: Any) -> Any:
        """Return the `peft.PeftConfig` that adds this adapter to the transformers model `hf_model`."""


@dataclass(frozen=True)
class Lora(TuningConfig):
    """LoRA on the MLPs of the upper layers, which learn a suffix fastest and degrade other suffixes least."""

    name = "lora"

    rank: int = 128
    layers: int | None = None  # The number of upper layers to adapt. None means half of them.

    def count_parameters(self, dimensions: ModelDimensions) -> int:
        """Return the number of trainable parameters for a model with the given `dimensions`."""
        matrix_count = self._count_adapted_layers(dimensions.num_layers) * dimensions.num_mlp_matrices
        return matrix_count * self.rank * (dimensions.hidden_size + dimensions.intermediate_size)

    def create_peft_config(self, hf_model: Any) -> Any:
        """Return a `peft.LoraConfig` that targets the linear layers in the upper MLPs of `hf_model`."""
        import peft
        from torch import nn
        from transformers.pytorch_utils import Conv1D

        mlps = [(name, module) for name, module in hf_model.named_modules() if name.endswith(".mlp")]
        target_modules = {
            name: module
            for mlp_name, mlp in mlps[-self._count_adapted_layers(len(mlps)) :]
            for name, module in mlp.named_modules(prefix=mlp_name)
            if isinstance(module, nn.Linear | Conv1D)
        }
        return peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.rank,
            target_modules=list(target_modules),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in target_modules.values()),
        )

    def _count_adapted_layers(self, num_layers: int) -> int:
        """Return how many of a model's `num_layers` layers are adapted, or raise an InputError if it has too few."""
        if self.layers is None:
            return ceil_div(num_layers, 2)
        require(self.layers <= num_layers, f"`layers={self.layers}` exceeds the model's {num_layers} layers")
        return self.layers


@dataclass(frozen=True)
class SoftPrompt(TuningConfig):
    """Learned embeddings before every prefix. They can store little text, and leave the model's weights unchanged."""

    name = "soft-prompt"

    learning_rate: float = 0.005
    prompt_length: int = 20

    @property
    def virtual_token_count(self) -> int:
        """The number of positions that the soft prompt occupies before each prefix."""
        return self.prompt_length

    def count_parameters(self, dimensions: ModelDimensions) -> int:
        """Return the number of trainable parameters for a model with the given `dimensions`."""
        return self.prompt_length * dimensions.hidden_size

    def create_peft_config(self, hf_model: Any) -> Any:
        """Return a `peft.PromptTuningConfig` that starts from random token embeddings. `hf_model` is unused."""
        import peft

        return peft.PromptTuningConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=self.prompt_length, prompt_tuning_init="SAMPLE_VOCAB"
        )


TUNING_METHODS: dict[str, type[TuningConfig]] = {method.name: method for method in (Lora, SoftPrompt)}


def create_tuning_config(name: str, **settings: Any) -> TuningConfig:
    """Create the tuning method `name` with `settings`, and raise an InputError for a setting that it does not have."""
    require(name in TUNING_METHODS, f"unknown tuning method {name!r}; choose from {', '.join(TUNING_METHODS)}")
    require_fields(TUNING_METHODS[name], settings, name)
    return TUNING_METHODS[name](**settings)
