"""Batched decoding and scoring over a token trie. It imports torch only when a model runs."""

from lmextract.base import InputError

from .backend import Backend
from .constraints import DecodingConstraint, SequenceStatus
from .device import BATCH_SECONDS, CUDA_CONTEXT_BYTES, DTYPE_BYTES, ROUNDING_MARGIN, Device, parse_size
from .engine import Engine
from .executor.throughput import measure_peak_throughput
from .generation_config import load_sampling_params
from .hashing import splitmix64
from .job import DEFAULT_SUFFIX_LENGTH, GenerationJob, create_scoring_requests
from .metrics import EngineStats
from .models.adapter import Adapter, compute_model_fingerprint
from .models.checkpoint import DEFAULT_MODEL, Checkpoint
from .models.config import ModelDimensions
from .models.export import check_export, export_model
from .outputs import PROJECTION_SIZE, AlternativeTokens, Batch, Candidates, ScoreBounds, ScoredBatch, TokenScores
from .planning.memory import MemoryPlan
from .planning.roofline import (
    GPU_SPECS,
    ROOFLINE_EFFICIENCY,
    PeakThroughput,
    compute_roofline_seconds,
    describe_gpu,
    estimate_runtime,
    estimate_scoring_seconds,
)
from .sampling_params import SamplingParams
from .sequences import SequenceBatch
from .server import ServerEngine
from .strategies import (
    STRATEGIES,
    Beam,
    Contrastive,
    Greedy,
    GreedyWithAlternatives,
    Sample,
    Search,
    Strategy,
    TokenProposer,
    compute_mixture_logprob,
    make_strategy,
)
from .unique_prefixes import get_sort_key
from .vllm_engine import VLLM_ENVIRONMENT, VllmEngine, get_vllm_options

BACKENDS: dict[str, type[Backend]] = {backend.name: backend for backend in (Engine, VllmEngine)}

__all__ = [
    "Batch",
    "Beam",
    "Contrastive",
    "Engine",
    "Greedy",
    "InputError",
    "Sample",
    "Search",
    "ServerEngine",
    "VllmEngine",
]
