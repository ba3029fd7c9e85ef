"""Patches that run a transformers model on the rows of a token trie.

The model's own forward pass stays. Its attention, linear layers and norms are replaced by the engine's kernels.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.pytorch_utils import Conv1D

from lmextract.base import require

from ..kernels.reference import NO_WINDOW, TorchKernels
from .architectures import ArchitectureSpec
from .config import ModelDimensions
from .release import release_tensors
from .upcasting import materialize_module


class StopForward(Exception):  # noqa: N818 (It is control flow, as StopIteration is.)
    """Ends a forward pass once the last layer has stored its keys and values. transformers has no early exit."""


class ForwardContext:
    """The KV cache and the attention metadata that a model's layers use during one forward pass."""

    @contextmanager
    def bind_batch(self, kv_cache: Tensor, metadata: Any, kv_only: bool) -> Iterator[None]:
        """Provide `kv_cache` and `metadata` to the layers. With `kv_only`, end the pass once the cache is filled.

        The references are dropped on exit, so that the memory of a finished job can be freed.
        """
        self.kv_cache = kv_cache
        self.metadata = metadata
        self.kv_only = kv_only
        try:
            with suppress(StopForward):
                yield
        finally:
            del self.kv_cache, self.metadata


class TrieAttention(nn.Module):
    """The replacement for the attention module of every architecture."""

    def __init__(
        self,
        original: nn.Module,
        layer_index: int,
        architecture: ArchitectureSpec,
        dimensions: ModelDimensions,
        kernels: TorchKernels,
        context: ForwardContext,
    ) -> None:
        super().__init__()
        spec = architecture.get_attention_spec(original)
        self.layer_index = layer_index
        self.dimensions = dimensions
        self.kernels = kernels
        self.context = context
        self.scale = spec.scale
        self.window = spec.sliding_window or NO_WINDOW
        self.uses_rotary_embedding = spec.rotary_size > 0
        weight, bias = _fuse_linear_layers(*spec.qkv_projections)
        if spec.is_interleaved:
            order = torch.arange(len(weight)).view(dimensions.num_heads, 3, -1).transpose(0, 1).flatten()
            weight = weight[order]
            bias = None if bias is None else bias[order]
        if bias is not None and not spec.qk_norms:
            # The bias of the key elements that are not rotated adds a constant to all scores of a row, which the
            # softmax cancels. In Pythia that constant is in the tens of thousands, and would cost precision.
            bias.view(-1, dimensions.head_size)[dimensions.num_heads : -dimensions.num_kv_heads, spec.rotary_size :] = 0
        self.qkv_projection = kernels.create_linear(weight, bias)
        self.output_projection = kernels.create_linear(*_fuse_linear_layers(spec.output_projection))
        self.qk_norms = nn.ModuleList(KernelNorm(norm, kernels, architecture) for norm in spec.qk_norms)

    def forward(self, hidden_states: Tensor, position_embeddings: Any = None, **_: Any) -> tuple[Tensor, None]:
        """Return the attention output for `hidden_states` [1, rows, hidden size], and None for the weights."""
        dimensions = self.dimensions
        context = self.context
        # [rows, heads + 2 · KV heads, head size]
        qkv = self.qkv_projection(hidden_states)[0].unflatten(1, (-1, dimensions.head_size))
        q, k, v = qkv.split([dimensions.num_heads, dimensions.num_kv_heads, dimensions.num_kv_heads], dim=1)
        for norm, x in zip(self.qk_norms, (q, k), strict=False):
            norm_input = x if norm.size == dimensions.head_size else x.flatten(1)
            norm_input.copy_(norm(norm_input))
        if self.uses_rotary_embedding:
            cos, sin = position_embeddings
            self.kernels.apply_rotary_embedding(
                qkv[:, : dimensions.num_heads + dimensions.num_kv_heads], cos[0], sin[0]
            )
        kv_cache = context.kv_cache[self.layer_index]
        if context.kv_only and self.layer_index == dimensions.num_layers - 1:
            # A window of 1 stores the keys and values at the least cost.
            self.kernels.compute_attention(q, k, v, kv_cache, context.metadata, self.scale, 1)
            raise StopForward
        output = self.kernels.compute_attention(q, k, v, kv_cache, context.metadata, self.scale, self.window)
        return self.output_projection(output.flatten(1)[None]), None


class KernelNorm(nn.Module):
    """The replacement for a layer norm, or for an RMS norm, which has no bias."""

    def __init__(self, original: Any, kernels: TorchKernels, architecture: ArchitectureSpec) -> None:
        super().__init__()
        self.kernels = kernels
        self.weight = original.weight.to(kernels.device, torch.float32) + architecture.norm_weight_offset
        is_layer_norm = isinstance(original, nn.LayerNorm)
        self.bias = original.bias.to(kernels.device, torch.float32, copy=True) if is_layer_norm else None
        self.size = len(self.weight)
        self.eps = original.eps if hasattr(original, "eps") else original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.apply_norm(x, self.weight, self.bias, self.eps)


def patch_model(
    hf_model: Any, architecture: ArchitectureSpec, dimensions: ModelDimensions, kernels: TorchKernels
) -> tuple[Any, ForwardContext]:
    """Patch `hf_model` in place to run on `kernels`, and return its backbone and the context for its forward passes.

    Embeddings, norms and the residual stream are float32. Each weight is read once and then released, so the whole
    checkpoint is never in memory beside its packed copy.
    """
    backbone = attrgetter(architecture.backbone_path)(hf_model)
    if architecture.scales_embeddings:  # Loading in half precision rounds the scale.
        backbone.embed_tokens.embed_scale = torch.tensor(backbone.embed_tokens.scalar_embed_scale)
    backbone.config._attn_implementation = "trie"  # transformers builds no mask for an unknown implementation.
    patcher = _ModulePatcher(backbone, architecture, dimensions, kernels)
    patcher.patch_module(backbone)
    return backbone, patcher.context


class _ModulePatcher:
    """Replaces the modules of `backbone` by the engine's, numbering the attention layers in traversal order."""

    def __init__(
        self, backbone: nn.Module, architecture: ArchitectureSpec, dimensions: ModelDimensions, kernels: TorchKernels
    ) -> None:
        self.backbone = backbone
        self.architecture = architecture
        self.dimensions = dimensions
        self.kernels = kernels
        self.context = ForwardContext()
        self.layer_indices = iter(range(dimensions.num_layers))

    def patch_module(self, module: Any) -> None:
        """Replace the descendants of `module`, and move the tensors that it holds itself to the device as float32."""
        for name in [name for name, _ in module.named_children()]:
            child = getattr(module, name)
            replacement = self._create_replacement(module, child)
            if replacement is None:
                self.patch_module(child)
            else:
                setattr(module, name, replacement)
                release_tensors(*child.parameters())
        parameters = list(module.parameters(recurse=False))
        is_supported = isinstance(module, nn.Embedding) or type(module).__name__ == self.architecture.norm_class
        require(is_supported or not parameters, f"cannot run a model with a {type(module).__name__} exactly")
        for tensor in (*parameters, *module.buffers(recurse=False)):
            stored_data = tensor.data
            tensor.data = stored_data.to(self.kernels.device, torch.float32, copy=True)
            release_tensors(stored_data)

    def _create_replacement(self, parent: Any, child: Any) -> nn.Module | None:
        """Return the module that replaces `child` of `parent`, or None if only its descendants are replaced."""
        if type(child).__name__ == self.architecture.attention_class:
            layer_index = next(self.layer_indices)
            return TrieAttention(child, layer_index, self.architecture, self.dimensions, self.kernels, self.context)
        if hasattr(child, "gate_proj") and isinstance(child.act_fn, SiLUActivation | nn.SiLU):
            gate_up_projection = self.kernels.create_gated_linear(*_fuse_linear_layers(child.gate_proj, child.up_proj))
            return nn.Sequential(gate_up_projection, self.kernels.create_linear(*_fuse_linear_layers(child.down_proj)))
        if isinstance(getattr(parent, "act", None), NewGELUActivation) and child is getattr(parent, "c_fc", None):
            parent.act = nn.Identity()
            return self.kernels.create_gelu_linear(*_fuse_linear_layers(child))
        if isinstance(child, nn.Linear | Conv1D):
            return self.kernels.create_linear(*_fuse_linear_layers(child))
        # The final norm is not replaced, since its output must stay float32.
        if type(child).__name__ == self.architecture.norm_class and parent is not self.backbone:
            return KernelNorm(child, self.kernels, self.architecture)
        return None


def _fuse_linear_layers(*layers: Any) -> tuple[Tensor, Any]:
    """Return the weight [outputs, inputs] and the bias of one layer that concatenates the outputs of `layers`."""
    layers = tuple(materialize_module(layer) if hasattr(layer, "deferred_loras") else layer for layer in layers)
    weights = [layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in layers]
    weight = weights[0] if len(weights) == 1 else torch.cat(weights)
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return weight, bias
