"""The Levenshtein distance between token sequences."""

import numpy as np


def compute_edit_distance(prediction: np.ndarray, target: np.ndarray) -> int:
    """Return the minimum number of token insertions, deletions and substitutions from `prediction` to `target`."""
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.distance(prediction.tolist(), target.tolist())


def mark_edited_tokens(prediction: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return a mask of the tokens of `prediction` that the shortest edit into `target` deletes or substitutes."""
    from rapidfuzz.distance import Levenshtein

    is_edited = np.ones(len(prediction), bool)
    for block in Levenshtein.editops(prediction.tolist(), target.tolist()).as_matching_blocks():
        is_edited[block.a : block.a + block.size] = False
    return is_edited
