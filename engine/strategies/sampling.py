"""Top-k, top-p and temperature sampling."""

from dataclasses import dataclass

from ..deferred import Deferred
from ..sampling_params import SamplingParams
from ..sequences import SequenceBatch
from .base import DecodingContext, DecodingState
from .sampler_protocol import Sampler
from .stochastic import StochasticState, StochasticStrategy


@dataclass(frozen=True)
class Sample(StochasticStrategy):
    """Samples each token after applying `temperature`, `top_k` and `top_p`, in that order."""

    name = "sample"

    top_k: int = 10
    top_p: float = 1.0
    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.sampling_params  # Creating them validates the fields.

    @property
    def sampling_params(self) -> SamplingParams:
        """The settings that shape the distribution."""
        return SamplingParams(self.top_k, self.top_p, self.temperature)

    @property
    def top_token_count(self) -> int:
        return self.top_k

    def create_state(self, context: DecodingContext) -> DecodingState:
        """Create the state of `candidates` independent samples per request."""
        return _SamplingState(self, context)


class _SamplingState(StochasticState):
    """Samples by inverse transform, with one uniform number per sample and step."""

    def __init__(self, strategy: Sample, context: DecodingContext) -> None:
        super().__init__(strategy.candidates, context)
        self._params = strategy.sampling_params

    def extend_sequences(self, sampler: Sampler, sequences: SequenceBatch) -> Deferred[SequenceBatch]:
        """Sample a token for every sample of `sequences`, and return one child for each unique parent and token."""
        rows, sample_ids = self.get_samples(sequences)
        uniforms = self.generate_uniforms(sample_ids, sequences.output_length[rows], 1)[:, 0]
        output = yield from sampler.sample_tokens(rows, uniforms, self._params)
        child_keys = rows << 32 | output.token
        representatives, sample_offsets, sample_counts = self.partition_samples(sequences, rows, child_keys)
        return sequences.append_tokens(output[representatives]).with_samples(sample_offsets, sample_counts)
