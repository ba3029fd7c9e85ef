"""A loaded model, and the choice of the kernels that it runs on."""

import logging
import os
from importlib.util import find_spec
from shutil import which
from typing import Any

import torch
from torch import Tensor

from lmextract.base import require, summarize_error

from ..device import Device
from ..kernels.reference import DeviceTokenBatch, TorchKernels
from ..kernels.validation import check_kernels
from ..models.architectures import get_architecture
from ..models.config import ModelDimensions
from ..models.patching import patch_model
from ..models.release import release_tensors
from .kv_cache import KVCache
from .lm_head import LMHead

log = logging.getLogger(__name__)


def create_kernels(device: Device, dimensions: ModelDimensions) -> TorchKernels:
    """Return the fastest kernels for `device`. On a GPU, they are first validated at the dimensions in `dimensions`."""
    kernels = create_fastest_kernels(device)
    return validate_or_fall_back(kernels, dimensions) if device.device_type == "cuda" else kernels


def create_fastest_kernels(device: Device) -> TorchKernels:
    """Return the Numba kernels for a CPU `device`, the Triton kernels for CUDA, and otherwise the torch kernels."""
    kernels_class = TorchKernels
    if device.device_type == "cpu":
        from ..kernels.cpu import NumbaKernels

        kernels_class = NumbaKernels
    elif (
        device.device_type == "cuda"
        and find_spec("triton")
        and (os.environ.get("CC") or which("gcc") or which("clang"))
    ):
        from ..kernels.cuda import TritonKernels

        kernels_class = TritonKernels
    elif device.device_type == "cuda":
        log.info("The fast CUDA kernels need Triton and a C compiler. Falling back to the torch kernels.")
    return kernels_class(torch.device(device.name), getattr(torch, device.dtype))


def validate_or_fall_back(kernels: TorchKernels, dimensions: ModelDimensions) -> TorchKernels:
    """Return `kernels` if they pass validation at the dimensions in `dimensions`, and otherwise the torch kernels.

    The Triton kernels fail on some GPUs, for example for lack of shared memory.
    """
    if type(kernels) is TorchKernels:
        return kernels
    try:
        check_kernels(kernels, dimensions)
    except Exception as error:  # Triton and its compilers raise many types.
        log.warning(
            "The fast kernels fail on this device (%s). Falling back to the torch kernels.", summarize_error(error)
        )
        return TorchKernels(kernels.device, kernels.dtype)
    return kernels


class LoadedModel:
    """A causal model whose layers and LM head run on `kernels`. It consumes `hf_model`, which must be on the CPU."""

    def __init__(self, hf_model: Any, kernels: TorchKernels) -> None:
        self.shape = ModelDimensions.from_config(hf_model.config)
        self.kernels = kernels
        self.cached_runner: Any = None  # The `ModelRunner` of an earlier job, kept for its CUDA graphs.

        head = hf_model.requires_grad_(False).get_output_embeddings()
        require(head.bias is None, "cannot run a model with a bias in its head exactly")
        stored_weights = []
        if head.weight is not hf_model.get_input_embeddings().weight:
            stored_weights.append(head.weight.data)
            head.weight.data = head.weight.to(kernels.device, torch.float32, copy=True)
        self.backbone, self._forward_context = patch_model(
            hf_model, get_architecture(hf_model.config), self.shape, kernels
        )
        release_tensors(*stored_weights)  # Only now, since they may share memory with the input embeddings.
        head_weight = head.weight[: self.shape.vocab_size]  # A soft prompt's rows may follow.
        self.head = LMHead(head_weight, self.shape, kernels)

    @property
    def allocated_bytes(self) -> int:
        """The device memory that the weights and any cached runner hold between jobs."""
        runner_bytes = self.cached_runner.buffer_sizes.runner_bytes if self.cached_runner else 0
        return self.shape.compute_weight_bytes(self.kernels.dtype.itemsize) + runner_bytes

    def forward(self, kv_cache: KVCache, packed_tokens: Tensor, only_kv: bool) -> tuple[Tensor, ...]:
        """Run the layers on a packed token batch and write its slots of `kv_cache`, without synchronizing.

        Return nothing if `only_kv`. Otherwise return the final hidden states and, if `kv_cache` stores hidden states,
        each token's largest cosine similarity to an earlier token of its sequence.
        """
        nodes = DeviceTokenBatch.from_packed(packed_tokens)
        metadata = self.kernels.build_attention_metadata(nodes)
        with self._forward_context.bind_batch(kv_cache.kv, metadata, only_kv):
            outputs = self.backbone(input_ids=nodes.token[None], position_ids=nodes.position[None], use_cache=False)
        if only_kv:
            return ()
        hidden_states = outputs[0][0]
        kv_cache.projections.index_copy_(0, nodes.slot, self.head.project_hidden_states(hidden_states))
        if kv_cache.hidden_states is None:
            return (hidden_states,)
        kv_cache.hidden_states.index_copy_(0, nodes.slot, torch.nn.functional.normalize(hidden_states, dim=1))
        similarity = self.kernels.compute_similarity(kv_cache.hidden_states, metadata)
        return hidden_states, similarity.clamp(min=-1)  # It is −∞ for a first token, which has no earlier one.
