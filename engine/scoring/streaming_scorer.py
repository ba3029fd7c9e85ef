"""The teacher-forced pass with one decoder layer on the device at a time.

A batch goes through the first layer, then through the second, and so on. Each layer is read from the memory-mapped
checkpoint, patched as in a loaded model, run and freed. So the scores are those of a loaded model in the same dtype,
but the device holds only the embeddings, the LM head, one layer and one layer's KV cache.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lmextract.base import ProgressCallback, split_range

from ..device import Device
from ..executor.kv_cache import KVCache
from ..executor.model import LoadedModel, create_kernels
from ..job import ScoringRequest
from ..kernels.reference import DeviceTokenBatch, TorchKernels
from ..models.architectures import get_architecture
from ..models.checkpoint import Checkpoint
from ..models.config import ModelDimensions
from ..models.patching import patch_model
from ..outputs import ScoredBatch
from ..planning.memory import BufferSizes
from ..sampling_params import SamplingParams
from ..trie import PrefixTrie
from .trie_scorer import score_trie_nodes


def score_with_layer_streaming(
    checkpoint: Checkpoint,
    device: Device,
    batches: Iterable[list[ScoringRequest]],
    buffer_sizes: BufferSizes,
    samplings: Sequence[SamplingParams],
    on_progress: ProgressCallback,
) -> Iterator[ScoredBatch]:
    """Score each of `batches` in the dtype of `device`. Each batch reads the weights of `checkpoint` once."""
    kernels = create_kernels(device, checkpoint.dimensions)
    for requests in batches:
        batch = _score_batch(checkpoint, kernels, requests, buffer_sizes, samplings, on_progress)
        kernels.empty_cache()
        yield batch


@dataclass(frozen=True)
class _LayerContext:
    """What the layers of one streamed batch share."""

    config: Any
    layer_shape: ModelDimensions  # The model's dimensions, with a single layer.
    kernels: TorchKernels
    kv_cache: KVCache  # Each layer overwrites the keys and values of the previous one.
    trie: PrefixTrie
    chunk_size: int


class _StreamedLayer(nn.Module):
    """Stands in for a decoder layer, whose weights it loads for a single forward pass."""

    def __init__(self, layer: nn.Module, context: _LayerContext) -> None:
        super().__init__()
        self._pending_layers = [layer]  # In a list it is no submodule, so patching the model does not load it.
        self._context = context

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run the layer on [1, nodes, hidden_size] `hidden_states` in chunks, and overwrite them with its output."""
        context = self._context
        kernels = context.kernels
        holder = nn.Module()
        holder.backbone = backbone = nn.ModuleList([self._pending_layers.pop()])
        backbone.config = context.config
        family = get_architecture(context.config)._replace(backbone_path="backbone", scales_embeddings=False)
        _, forward_context = patch_model(holder, family, context.layer_shape, kernels)

        for nodes in split_range(len(context.trie), context.chunk_size):
            chunk_args, chunk_kwargs = _slice_nodes((args, kwargs), nodes)
            metadata = kernels.build_attention_metadata(
                DeviceTokenBatch.from_packed(kernels.copy_to_device(context.trie[nodes].pack_for_transfer()))
            )
            with forward_context.bind_batch(context.kv_cache.kv, metadata, False):
                output = backbone[0](hidden_states[:, nodes], *chunk_args, **chunk_kwargs)
            hidden_states[:, nodes] = output[0] if isinstance(output, tuple) else output
        del backbone[0]  # Free the layer now, even if a reference cycle keeps `backbone` until the next collection.
        return (hidden_states, *output[1:]) if isinstance(output, tuple) else hidden_states


def _slice_nodes(arguments: Any, nodes: slice) -> Any:
    """Select `nodes` in each tensor of the nested `arguments`: the position ids and the rotary embeddings."""
    return tree_map_only(Tensor, lambda tensor: tensor[:, nodes], arguments)  # Each is [1, nodes, ...].


def _score_batch(
    checkpoint: Checkpoint,
    kernels: TorchKernels,
    requests: list[ScoringRequest],
    buffer_sizes: BufferSizes,
    samplings: Sequence[SamplingParams],
    on_progress: ProgressCallback,
) -> ScoredBatch:
    """Map `checkpoint` afresh, since patching a layer discards its stored weights, and score `requests` with it."""
    hf_model = checkpoint.load_memory_mapped_model()
    trie = PrefixTrie([request.inputs for request in requests])
    layer_shape = replace(checkpoint.dimensions, num_layers=1)
    with kernels.enter_inference_mode(buffer_sizes.memory):
        kv_cache = KVCache(layer_shape, kernels, 1 + len(trie), stores_hidden_states=False)
    backbone = attrgetter(get_architecture(hf_model.config).backbone_path)(hf_model.requires_grad_(False))
    context = _LayerContext(backbone.config, layer_shape, kernels, kv_cache, trie, buffer_sizes.chunk_size)
    (layers,) = (child for child in backbone.children() if isinstance(child, nn.ModuleList))
    for index in range(len(layers)):
        layers[index] = _StreamedLayer(layers[index], context)
    model = LoadedModel(hf_model, kernels)

    with kernels.enter_inference_mode(buffer_sizes.memory):
        tokens = kernels.copy_to_device(trie.node_tokens).long()
        positions = kernels.copy_to_device(trie.node_positions)
        hidden_states = backbone(input_ids=tokens[None], position_ids=positions[None], use_cache=False)[0][0]
        return score_trie_nodes(
            model.head,
            trie,
            requests,
            lambda nodes, _: hidden_states[nodes],
            buffer_sizes.chunk_size,
            samplings,
            on_progress,
        )
