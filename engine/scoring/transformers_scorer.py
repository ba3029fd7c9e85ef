"""The teacher-forced pass for any causal model, through transformers on padded batches."""

import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lmextract.base import ProgressCallback, get_available_memory, require, split_range, wrap_errors

from ..constants import SCRATCH_BYTES
from ..device import CUDA_OVERHEAD_BYTES, Device
from ..executor.lm_head import TopLogprobs
from ..executor.sampler import SAMPLING_BYTES_PER_TOKEN
from ..job import ScoringRequest
from ..kernels.reference import TorchKernels
from ..metrics import EngineStats
from ..models.checkpoint import Checkpoint
from ..models.upcasting import place_model
from ..outputs import ScoredBatch
from ..planning.memory import get_batch_limits
from ..sampling_params import SamplingParams
from .token_scores import build_scored_batch, get_required_top_k, score_targets

MAX_ACTIVATION_BYTES = 3 * 10**9  # This much of a GPU, or a third of it if that is less, is kept free of weights.


def get_rope_switch_lengths(config: Any) -> list[int]:
    """Return the input lengths, ascending, above which the model of `config` rotates all positions differently.

    LongRoPE switches to its long factors above `original_max_position_embeddings`. Dynamic RoPE changes only above
    `max_position_embeddings`, and `create_scoring_requests` rejects such inputs.
    """
    rope_parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [rope_parameters] if "rope_type" in rope_parameters else rope_parameters.values()
    lengths = {
        parameters["original_max_position_embeddings"]
        for parameters in by_layer_type
        if isinstance(parameters, dict) and (parameters.get("rope_type") == "longrope" or "long_mscale" in parameters)
    }
    return sorted(lengths)


class TransformersScorer:
    """Scores in float32, with the weights in their stored dtype.

    In half precision, transformers also rounds the residual stream and may choose other experts, and is off by nats.
    """

    def __init__(self, checkpoint: Checkpoint, device: Device, hf_model: Any = None) -> None:
        """Load `checkpoint` onto `device`, unless `hf_model` already holds its weights and computes in float32."""
        self._device = device
        self._vocab_size = checkpoint.vocab_size
        self._kernels = TorchKernels(torch.device(device.name), torch.float32)
        self._rope_switch_lengths = get_rope_switch_lengths(checkpoint.config)
        available_bytes = device.memory - device.reserved_bytes
        require(
            available_bytes > 0,
            f"`memory` leaves no room beside the {device.reserved_bytes / 1e9:.1f}GB that the libraries take",
        )
        activation_bytes = min(available_bytes // 3, MAX_ACTIVATION_BYTES)
        self._max_batch_tokens = min(
            get_batch_limits(device.device_type).chunk_size, activation_bytes // (12 * self._vocab_size)
        )
        with device.limit_memory():
            if hf_model is None:
                hf_model = self._load_model(checkpoint, available_bytes, activation_bytes)
            self._hf_model = hf_model
            self._takes_logits_to_keep = "logits_to_keep" in inspect.signature(self._hf_model.forward).parameters
            with wrap_errors(
                f"transformers cannot run {checkpoint.name} on text alone", AttributeError, TypeError, ValueError
            ):
                self._check_causal(checkpoint.name)

    def score_requests(
        self, requests: list[ScoringRequest], samplings: Sequence[SamplingParams], on_progress: ProgressCallback
    ) -> Iterator[ScoredBatch]:
        """Score `requests` in batches of similar length. The longest go first, so that a lack of memory shows early."""
        requests = sorted(requests, key=lambda request: -len(request.tokens))
        start = 0
        while start < len(requests):
            batch = requests[start : start + max(1, self._max_batch_tokens // len(requests[start].inputs))]
            start += len(batch)
            with self._kernels.enter_inference_mode(self._device.memory):
                scores = self._kernels.copy_to_host(self._score_batch(batch, samplings))
            stats = EngineStats(
                token_count=sum(len(request.inputs) for request in batch), lm_head_token_count=len(scores)
            )
            on_progress(len(batch), stats.token_count)
            yield build_scored_batch(batch, scores, stats, is_float32=True)

    def _score_batch(self, requests: list[ScoringRequest], samplings: Sequence[SamplingParams]) -> Tensor:
        """Return the `score_targets` table of `requests`, with each token scored as generation would score it.

        Generation reads only the tokens before a target. So the targets on each side of a RoPE switch length get a
        forward pass of their own, whose padded length lies on that side too.
        """
        scores: list[list[Tensor]] = [[] for _ in requests]
        min_length = 1
        for max_length in [*self._rope_switch_lengths, max(len(request.inputs) for request in requests)]:
            # The target at index i follows an input of length i.
            segments = {
                index: ScoringRequest(index, request.tokens[: max_length + 1], max(request.suffix_start, min_length))
                for index, request in enumerate(requests)
            }
            nonempty = [segment for segment in segments.values() if len(segment.suffix)]
            for segment, segment_scores in zip(nonempty, self._score_padded(nonempty, samplings), strict=True):
                scores[segment.example_id].append(segment_scores)
            min_length = max_length + 1
        return torch.cat([table for tables in scores for table in tables])

    def _score_padded(self, requests: list[ScoringRequest], samplings: Sequence[SamplingParams]) -> Iterator[Tensor]:
        """Yield the `score_targets` table of each of `requests`, from one forward pass with padding on the right."""
        if not requests:
            return
        input_ids = pad_sequence([torch.from_numpy(request.inputs) for request in requests], batch_first=True)
        first_position = min(request.logit_positions.start for request in requests)
        batch_logits = self._compute_logits(input_ids, input_ids.shape[1] - first_position)
        top_k = get_required_top_k(samplings, self._vocab_size)
        for request, padded_logits in zip(requests, batch_logits, strict=True):
            logits = padded_logits[request.logit_positions.start - first_position :]
            targets = self._kernels.copy_to_device(request.suffix[:, None]).long()
            scores = []
            for rows in split_range(len(targets), SCRATCH_BYTES // (SAMPLING_BYTES_PER_TOKEN * top_k)):
                top = TopLogprobs.from_summary(self._kernels.summarize_logits(logits[rows], top_k))
                target_logits = logits[rows].gather(1, targets[rows]).float()
                scores.append(score_targets(top, logits[rows], targets[rows], target_logits, samplings, self._kernels))
            yield torch.cat(scores)

    @torch.inference_mode()
    def _compute_logits(self, input_ids: Tensor, position_count: int) -> Tensor:
        """Return the logits of the last `position_count` positions, without the ids of a soft prompt."""
        options = {"logits_to_keep": position_count} if self._takes_logits_to_keep else {}
        input_ids = input_ids.to(self._kernels.device, torch.int64)
        logits = self._hf_model(input_ids=input_ids, use_cache=False, **options).logits
        return logits[:, -position_count:, : self._vocab_size].to(self._kernels.device)

    def _check_causal(self, model_name: str) -> None:
        """Raise `InputError` for an encoder such as BERT, which transformers loads too but which sees its targets."""
        logits, other_logits = self._compute_logits(torch.tensor([[1, 2, 2, 2], [1, 3, 3, 3]]), 4).float()
        differences = (logits - other_logits).nan_to_num(0).abs().amax(dim=1).tolist()
        require(
            differences[0] <= differences[-1] * 1e-4,
            f"{model_name} is no causal model: a token's logits depend on later tokens",
        )

    def _load_model(self, checkpoint: Checkpoint, available_bytes: int, activation_bytes: int) -> Any:
        """Load `checkpoint` to compute in float32. On CUDA, spread its weights over the GPUs and the CPU.

        Each GPU takes at most `available_bytes`, of which `activation_bytes` stay free.
        """
        device = self._kernels.device
        capacities: dict[Any, float] = {device: math.inf}
        if self._device.device_type == "cuda":
            gpus: Any = range(torch.cuda.device_count()) if self._device.name == "cuda" else [device.index]
            free_bytes = {gpu: torch.cuda.mem_get_info(gpu)[0] - CUDA_OVERHEAD_BYTES for gpu in gpus}
            capacities = {gpu: max(0, min(available_bytes, free_bytes[gpu]) - activation_bytes) for gpu in gpus}
        if not checkpoint.has_packed_weights:
            return place_model(checkpoint.load_memory_mapped_model(), device, capacities)
        if self._device.device_type == "cuda":
            return checkpoint.load_model(device_map="auto", max_memory=capacities | {"cpu": get_available_memory()})
        return checkpoint.load_model(device_map=self._device.device_type)
