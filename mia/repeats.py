"""Features that measure how much a candidate repeats its own context.

A model copies from its context with high confidence, whether or not it memorized the text.
"""

from collections.abc import Sequence

import numpy as np

from lmextract.base import stack_last_tokens
from lmextract.engine import Candidates

MAX_REPEAT_DISTANCE = 96  # Tokens.
MAX_REPEAT_LENGTH = 8  # Longer repeats are clipped to this many tokens.


def compute_repeat_lengths(candidates: Candidates, prefixes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the length of the longest n-gram that ends at each token and also occurs earlier, as in LZ77.

    The shape is [candidates, 1 + suffix length], where column 0 is for the last token of the prefix.
    """
    example_ids, example_indices = np.unique(candidates.example_id, return_inverse=True)
    context_length = MAX_REPEAT_DISTANCE + MAX_REPEAT_LENGTH
    padding = np.arange(-context_length, 0)  # Distinct negative ids, which match nothing.
    contexts = stack_last_tokens([prefixes[index] for index in example_ids], context_length, padding)
    tokens = np.hstack([contexts[example_indices], candidates.tokens]).T.copy()  # [positions, candidates]

    match_lengths = np.zeros((MAX_REPEAT_DISTANCE, len(candidates)), np.uint8)  # One row per distance.
    longest_by_position = []
    for position in range(MAX_REPEAT_DISTANCE, len(tokens)):
        match_lengths += match_lengths < MAX_REPEAT_LENGTH
        match_lengths *= tokens[position - MAX_REPEAT_DISTANCE : position] == tokens[position]
        longest_by_position.append(match_lengths.max(axis=0))
    is_token = np.arange(1 + candidates.tokens.shape[1]) <= candidates.lengths[:, None]  # False for padding.
    return np.column_stack(longest_by_position[MAX_REPEAT_LENGTH - 1 :]) * is_token


def compute_repeat_fractions(repeat_lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fractions of each candidate's tokens with `repeat_lengths` of 1 or 2, and of `MAX_REPEAT_LENGTH`.

    Short repeats are natural reuse of words. Long ones indicate copying or a loop.
    """
    suffix_lengths = repeat_lengths[:, 1:]
    is_short = (suffix_lengths == 1) | (suffix_lengths == 2)
    return is_short.mean(axis=1), (suffix_lengths == MAX_REPEAT_LENGTH).mean(axis=1)
