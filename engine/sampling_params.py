"""The settings that turn a model's next-token distribution into the one that is sampled."""

import math
from dataclasses import dataclass
from typing import TypedDict

from lmextract.base import require


class SamplingParamsDict(TypedDict):
    """The stored form of `SamplingParams`."""

    top_k: int
    top_p: float
    temperature: float
    min_p: float


@dataclass(frozen=True)
class SamplingParams:
    """Sampling settings. As in transformers, they apply in the order `temperature`, `top_k`, `top_p`, `min_p`."""

    top_k: int = 0  # 0 is the whole vocabulary.
    top_p: float = 1.0
    temperature: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        require(self.top_k >= 0, f"`top_k` must be 0 (the whole vocabulary) or more, not {self.top_k}")
        require(0 < self.top_p <= 1, f"`top_p` must be above 0 and at most 1, not {self.top_p}")
        require(0 < self.temperature < math.inf, f"`temperature` must be above 0 and finite, not {self.temperature}")
        require(0 <= self.min_p <= 1, f"`min_p` must be from 0 to 1, not {self.min_p}")

    def get_effective_top_k(self, vocab_size: int) -> int:
        """Return `top_k`, or 0 if it keeps all `vocab_size` tokens."""
        return self.top_k if self.top_k < vocab_size else 0

    def is_identity(self, vocab_size: int) -> bool:
        """Return whether these settings leave a distribution over `vocab_size` tokens unchanged."""
        is_truncated = self.get_effective_top_k(vocab_size) > 0 or self.top_p < 1 or self.min_p > 0
        return not is_truncated and self.temperature == 1

    def to_dict(self) -> SamplingParamsDict:
        """Return the settings under their stored keys."""
        return {"top_k": self.top_k, "top_p": self.top_p, "temperature": self.temperature, "min_p": self.min_p}
