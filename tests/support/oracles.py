"""Slow, plain implementations of what the engine computes, and helpers for its tests.

The oracles share no code with the engine.
"""

import itertools

import numpy as np
import torch

from lmextract.engine import Candidates

VOCAB_SIZE = 23  # The vocabulary size of the tiny test models.


def collect_candidates(engine, prefixes, strategy, suffix_length, **options):
    """Return all the candidates of `engine.generate`, sorted by example id and then by descending score."""
    batches = engine.generate(prefixes, strategy, suffix_length, **options)
    return Candidates.concatenate([batch.candidates for batch in batches]).sort_by_score()


def select_example(candidates, example_id):
    """Return those of `candidates` that belong to `example_id`."""
    return candidates[candidates.example_id == example_id]


def assert_same_candidates(actual, expected):
    """Assert that two tables hold the same suffixes and counts, with log-probabilities equal up to rounding."""
    np.testing.assert_array_equal(actual.example_id, expected.example_id)
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    np.testing.assert_array_equal(actual.count, expected.count)
    np.testing.assert_allclose(actual.token_logprobs, expected.token_logprobs, atol=1e-4)


def make_random_prefixes(lengths=(1, 3, 9, 9, 17), seed=0):
    """Return one list of random token ids for each of `lengths`."""
    generator = np.random.default_rng(seed)
    return [generator.integers(VOCAB_SIZE, size=length).tolist() for length in lengths]


def list_all_suffixes(length):
    """Return every sequence of `length` token ids, in lexicographic order."""
    return list(itertools.product(range(VOCAB_SIZE), repeat=length))


@torch.no_grad()
def compute_distributions(hf_model, prefix, suffixes):
    """Return the [suffixes, length, vocab_size] log-probabilities of a teacher-forced pass after `prefix`."""
    input_ids = torch.tensor([[*prefix, *suffix] for suffix in suffixes])
    return hf_model(input_ids).logits[:, len(prefix) - 1 : -1].double().log_softmax(-1).numpy()


def compute_token_logprobs(hf_model, prefix, suffixes):
    """Return the [suffixes, length] log-probabilities of the tokens of `suffixes` after `prefix`."""
    return np.take_along_axis(compute_distributions(hf_model, prefix, suffixes), np.array(suffixes)[..., None], 2)[
        ..., 0
    ]


@torch.no_grad()
def compute_normalized_hidden_states(hf_model, prefix, suffixes):
    """Return the [suffixes, length, hidden_size] final hidden state before each token, at unit length."""
    input_ids = torch.tensor([[*prefix, *suffix] for suffix in suffixes])
    hidden_states = hf_model.base_model(input_ids).last_hidden_state[:, len(prefix) - 1 : -1]
    return (hidden_states / hidden_states.norm(dim=2, keepdim=True)).numpy()


def generate_with_transformers(hf_model, prefix, suffix_length, **options):
    """Return the suffixes of `hf_model.generate`, which does not stop at an end-of-text token."""
    hf_model.generation_config.eos_token_id = None
    input_ids = torch.tensor([prefix])
    output_ids = hf_model.generate(
        input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=suffix_length, pad_token_id=0, **options
    )
    return output_ids[:, len(prefix) :].tolist()


@torch.no_grad()
def score_contrastive_step(hf_model, context, k, alpha, min_similarity=-1):
    """Return the top `k` tokens after `context`, their probabilities and their contrastive scores, with no cache."""
    probabilities, tokens = hf_model(torch.tensor([context])).logits[0, -1].softmax(-1).topk(k)
    input_ids = torch.tensor([[*context, token] for token in tokens.tolist()])
    hidden_states = hf_model.base_model(input_ids).last_hidden_state
    similarities = torch.cosine_similarity(hidden_states[:, -1:], hidden_states[:, :-1], dim=-1)
    penalties = similarities.amax(1).clamp(min=min_similarity)
    return tokens.tolist(), probabilities.numpy(), ((1 - alpha) * probabilities - alpha * penalties).numpy()


def run_contrastive_search(hf_model, prefix, suffix_length, k, alpha):
    """Return the suffix that deterministic contrastive search generates after `prefix`."""
    context = list(prefix)
    for _ in range(suffix_length):
        tokens, _, scores = score_contrastive_step(hf_model, context, k, alpha)
        context.append(tokens[scores.argmax()])
    return context[len(prefix) :]


def find_longest_matches(documents, context, max_length=64):
    """Map each token that follows a suffix of `context` in `documents` to the length of the longest such suffix."""
    match_lengths = {}
    for document in map(list, documents):
        for position, token in enumerate(document):
            for length in range(1, min(position, len(context), max_length) + 1):
                if document[position - length] != context[-length]:
                    break
                match_lengths[token] = max(match_lengths.get(token, 0), length)
    return match_lengths
