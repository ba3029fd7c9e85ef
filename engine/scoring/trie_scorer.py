"""The teacher-forced pass on the prefix trie, which computes shared prefixes once and pads nothing."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lmextract.base import ProgressCallback, split_range

from ..executor.lm_head import LMHead
from ..executor.model import LoadedModel
from ..executor.model_runner import open_model_runner
from ..executor.sampler import SAMPLING_BYTES_PER_TOKEN
from ..job import ScoringRequest
from ..metrics import StatsCollector
from ..outputs import ScoredBatch
from ..planning.memory import BufferSizes
from ..sampling_params import SamplingParams
from ..trie import PrefixTrie, TokenBatch
from .token_scores import build_scored_batch, get_required_top_k, score_hidden_states


def score_on_trie(
    model: LoadedModel,
    batches: Iterable[list[ScoringRequest]],
    buffer_sizes: BufferSizes,
    samplings: Sequence[SamplingParams],
    on_progress: ProgressCallback,
) -> Iterator[ScoredBatch]:
    """Score each of `batches` with the loaded `model`, in a KV cache of `buffer_sizes`."""
    with open_model_runner(model, buffer_sizes) as runner:
        for requests in batches:
            with model.kernels.enter_inference_mode(buffer_sizes.memory):
                trie = PrefixTrie([request.inputs for request in requests])
                batch = score_trie_nodes(
                    model.head,
                    trie,
                    requests,
                    lambda _, tokens: runner.execute_model(tokens)[0],
                    buffer_sizes.chunk_size,
                    samplings,
                    on_progress,
                )
            yield batch


def score_trie_nodes(
    head: LMHead,
    trie: PrefixTrie,
    requests: list[ScoringRequest],
    get_hidden_states: Callable[[slice, TokenBatch], Tensor],
    chunk_size: int,
    samplings: Sequence[SamplingParams],
    on_progress: ProgressCallback,
) -> ScoredBatch:
    """Score the suffixes of `requests`, whose inputs form `trie`.

    `get_hidden_states` returns the final hidden states of some nodes, given their slice of the trie and their token
    batch. It is called for consecutive slices of at most `chunk_size` nodes.
    """
    kernels = head.kernels
    vocab_size = head.shape.vocab_size
    stats = StatsCollector(on_progress)
    stats.record_admitted_examples(len(requests), len(trie))
    stats.record_live_slots(len(trie))

    slots = [path[request.logit_positions] for request, path in zip(requests, trie.slot_table, strict=True)]
    node_indices = np.concatenate(slots).astype(np.int64) - 1
    # Requests with a shared prefix repeat pairs of a node and a target. Each unique pair is scored once.
    pairs = node_indices * vocab_size + np.concatenate([request.suffix for request in requests])
    unique_pairs, pair_indices = np.unique(pairs, return_inverse=True)
    node_indices, targets = np.divmod(unique_pairs, vocab_size)

    scores = []
    extra_bytes = SAMPLING_BYTES_PER_TOKEN * get_required_top_k(samplings, vocab_size)
    for nodes in split_range(len(trie), chunk_size):
        tokens = trie[nodes]
        hidden_states = get_hidden_states(nodes, tokens)
        stats.record_forward(tokens)
        start, end = node_indices.searchsorted([nodes.start, nodes.stop])
        for rows in head.split_rows(end - start, extra_bytes):
            selected = hidden_states.index_select(
                0, kernels.copy_to_device(node_indices[start:end][rows] - nodes.start)
            )
            scores.append(
                score_hidden_states(head, selected, kernels.copy_to_device(targets[start:end][rows, None]), samplings)
            )
            stats.record_lm_head(len(selected))
    table = kernels.copy_to_host(torch.cat(scores))[pair_indices]
    return build_scored_batch(requests, table, stats.flush(len(requests)), kernels.dtype == torch.float32)
