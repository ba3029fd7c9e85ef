"""Converts token ids to rows of text, with probabilities and differences marked."""

import numpy as np

from lmextract.base import mark_run_starts
from lmextract.data import TextTokenizer, mark_edited_tokens
from lmextract.engine.server import UNKNOWN_TOKEN

from .view_model import TextRow

MAX_SHADED_TOKENS = 2000  # The rest of a row is one unshaded piece.


def build_plain_row(label: str, text: str) -> TextRow:
    """Return a row that shows `text` without marks."""
    return TextRow(label, [text])


def build_shaded_row(
    tokenizer: TextTokenizer,
    label: str,
    token_ids: np.ndarray,
    logprobs: np.ndarray,
    is_mismatch: np.ndarray | None = None,
    first_mismatch: int | None = None,
) -> TextRow:
    """Return a row that shades each of `token_ids` by its entry in `logprobs`.

    The tokens in the mask `is_mismatch` are underlined, and the token at index `first_mismatch` is boxed.
    """
    pieces = tokenizer.decode_tokens(token_ids)
    if len(pieces) > MAX_SHADED_TOKENS:
        pieces[MAX_SHADED_TOKENS:] = ["".join(pieces[MAX_SHADED_TOKENS:])]
    return TextRow(
        label,
        pieces,
        losses=np.rint(-10 * np.nan_to_num(logprobs[:MAX_SHADED_TOKENS])).astype(int).tolist(),
        mismatches=[] if is_mismatch is None else np.flatnonzero(is_mismatch[:MAX_SHADED_TOKENS]).tolist(),
        first_mismatch=_find_nonempty_segment(pieces[:MAX_SHADED_TOKENS], first_mismatch),
    )


def build_diff_row(tokenizer: TextTokenizer, label: str, token_ids: np.ndarray, other_ids: np.ndarray) -> TextRow:
    """Return a row of `token_ids` that underlines its edits against `other_ids`, and boxes the first difference."""
    token_pieces = tokenizer.decode_tokens(token_ids)
    first_mismatch = _find_nonempty_segment(token_pieces, find_first_mismatch(token_ids, other_ids))
    is_edited = mark_edited_tokens(token_ids, other_ids)

    # Adjacent tokens with the same marks form one piece, to keep the page small.
    starts = np.flatnonzero(mark_run_starts(is_edited + 2 * (np.arange(len(token_ids)) == first_mismatch))).tolist()
    pieces = ["".join(token_pieces[start:end]) for start, end in zip(starts, [*starts[1:], None], strict=False)]
    return TextRow(
        label,
        pieces,
        mismatches=np.flatnonzero(is_edited[starts]).tolist(),
        first_mismatch=None if first_mismatch is None else starts.index(first_mismatch),
    )


def find_first_mismatch(token_ids: np.ndarray, other_ids: np.ndarray) -> int | None:
    """Return the first index at which `token_ids` and `other_ids` differ within their common length, or None."""
    mismatches = np.flatnonzero(token_ids[: len(other_ids)] != other_ids[: len(token_ids)])
    return int(mismatches[0]) if len(mismatches) else None


def describe_first_mismatch(tokenizer: TextTokenizer, true_ids: np.ndarray, predicted_ids: np.ndarray) -> str:
    """Return a sentence on the first token in which `predicted_ids` differs from `true_ids`, or "" if none does."""
    index = find_first_mismatch(true_ids, predicted_ids)
    if index is None:
        return ""
    substitution = describe_substitution(tokenizer, true_ids[index], predicted_ids[index])
    return f"The first wrong token is number {index + 1:,}: {substitution}"


def describe_substitution(tokenizer: TextTokenizer, true_id: int, predicted_id: int) -> str:
    """Return a clause that quotes the token `true_id` and the model's prediction `predicted_id`."""
    is_known = predicted_id != UNKNOWN_TOKEN
    prediction = f"“{tokenizer.decode_token(int(predicted_id))}”" if is_known else "another token"
    return f"the text has “{tokenizer.decode_token(int(true_id))}”, and the model predicts {prediction}."


def _find_nonempty_segment(pieces: list[str], start: int | None) -> int | None:
    """Return the index of the first non-empty piece from `start` on, or None if there is none or `start` is None.

    A token that holds only the first bytes of a character has an empty piece, on which a mark would be invisible.
    """
    if start is None:
        return None
    return next((index for index in range(start, len(pieces)) if pieces[index]), None)
