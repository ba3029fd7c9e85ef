"""A model's dimensions, read from its config alone."""

from dataclasses import dataclass
from typing import Any, Self

from lmextract.base import ceil_div, require

from .architectures import get_architecture

VOCAB_SIZE_MULTIPLE = 64  # Tensor cores and the vectorized CPU kernels both need an aligned number of logits.


@dataclass(frozen=True)
class ModelDimensions:
    """The dimensions of a model, and the parameter counts that follow from them."""

    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    num_mlp_matrices: int  # 3 in a gated MLP, and otherwise 2.
    vocab_size: int
    num_position_embeddings: int  # 0 with rotary embeddings.
    tie_word_embeddings: bool  # Whether the LM head shares the weight of the token embeddings.

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Read the dimensions from a transformers `config`. Raise `InputError` if the engine cannot run the model."""
        architecture = get_architecture(config)
        text_config = config.get_text_config()
        hidden_size = text_config.hidden_size
        num_heads = text_config.num_attention_heads
        num_kv_heads = text_config.num_key_value_heads if architecture.is_llama_like else num_heads
        intermediate_size = getattr(text_config, architecture.intermediate_size_key) or 4 * hidden_size
        for key, size in [
            ("num_hidden_layers", text_config.num_hidden_layers),
            ("hidden_size", hidden_size),
            (architecture.intermediate_size_key, intermediate_size),
            ("num_attention_heads", num_heads),
            ("num_key_value_heads", num_kv_heads),
            ("vocab_size", text_config.vocab_size),
        ]:
            require(size > 0, f"the model's config has a size below 1: {key}={size}")
        head_dim = getattr(text_config, "head_dim", None) if architecture.is_llama_like else None
        return cls(
            text_config.num_hidden_layers,
            hidden_size,
            intermediate_size,
            num_heads,
            num_kv_heads,
            head_dim or hidden_size // num_heads,
            3 if architecture.is_llama_like else 2,
            text_config.vocab_size,
            0 if architecture.uses_rotary_embeddings else text_config.max_position_embeddings,
            config.tie_word_embeddings and text_config.tie_word_embeddings,  # Mistral 3 sets the former by default.
        )

    @property
    def query_size(self) -> int:
        """The number of elements in one token's queries in one layer."""
        return self.num_heads * self.head_size

    @property
    def kv_size(self) -> int:
        """The number of elements in one token's keys, or in its values, in one layer."""
        return self.num_kv_heads * self.head_size

    @property
    def kv_elements_per_token(self) -> int:
        """The number of elements in one token's keys and values in all layers."""
        return self.num_layers * 2 * self.kv_size

    @property
    def padded_vocab_size(self) -> int:
        """The vocabulary size, rounded up to a multiple of `VOCAB_SIZE_MULTIPLE`."""
        return ceil_div(self.vocab_size, VOCAB_SIZE_MULTIPLE) * VOCAB_SIZE_MULTIPLE

    @property
    def decoder_parameter_count(self) -> int:
        """The number of parameters in the weight matrices of all decoder layers."""
        return (
            self.num_layers
            * self.hidden_size
            * (2 * (self.query_size + self.kv_size) + self.num_mlp_matrices * self.intermediate_size)
        )

    @property
    def lm_head_parameter_count(self) -> int:
        """The number of parameters in the padded LM head."""
        return self.padded_vocab_size * self.hidden_size

    @property
    def embedding_parameter_count(self) -> int:
        """The number of parameters in the token and position embeddings, plus the LM head unless it is tied."""
        return (
            self.vocab_size * (1 if self.tie_word_embeddings else 2) + self.num_position_embeddings
        ) * self.hidden_size

    def compute_weight_bytes(self, item_bytes: int) -> int:
        """Return the device memory of the weights, with `item_bytes` per matrix element and float32 embeddings."""
        return (
            self.decoder_parameter_count + self.lm_head_parameter_count
        ) * item_bytes + self.embedding_parameter_count * 4
