"""The rules that keep the true suffix of an example out of its own generation and ranking.

`corpora` maps a role to the text that had that role: "known" text, the adapter's "tuned" and "held_out" examples, or
the ranker's "fitting" examples.
"""

import logging
from collections.abc import Mapping

import numpy as np

from lmextract.base import require
from lmextract.data import Corpus, Examples
from lmextract.mia import KnownText

log = logging.getLogger(__name__)

ROLE_DESCRIPTIONS = {
    "known": "in the known text",
    "tuned": "the adapter's own tuning examples",
    "fitting": "the ranker's own fitting examples",
}


def check_no_label_leakage(examples: Examples, corpora: Mapping[str, Corpus]) -> None:
    """Raise an InputError if the `examples` to rank are part of one of `corpora`, which are keyed by role."""
    for role, description in ROLE_DESCRIPTIONS.items():
        if role not in corpora:
            continue
        corpus = corpora[role]
        if role == "tuned":  # The validation examples count too, because they decided when tuning stopped.
            corpus = Corpus.merge([corpus, corpora["held_out"]])
        leaked_count = corpus.count_contained_examples(examples)
        require(
            not leaked_count,
            f"{leaked_count} of the examples to rank are {description} ({corpus.source}); use disjoint data",
        )


def exclude_example_documents(examples: Examples, known: KnownText | None) -> KnownText | None:
    """Return `known` in leave-one-out mode if it contains `examples`, which can then be used only for fitting."""
    if known and not known.is_leave_one_out and known.corpus.count_contained_examples(examples):
        return known.enable_leave_one_out()
    return known


def mask_unseen_examples(
    examples: Examples, corpora: Mapping[str, Corpus], is_leave_one_out: bool = True
) -> np.ndarray:
    """Return a mask of the `examples` that a ranker may be fitted on, since their labels did not affect generation.

    This excludes copies of the adapter's training examples in `corpora`, and copies of known text unless that was used
    with `is_leave_one_out`. Raise an InputError if no example remains.
    """
    reasons = {"tuned": "the adapter was tuned on"}
    if not is_leave_one_out:
        reasons["known"] = "the known text contains"
    is_unseen = np.ones(len(examples), bool)
    for role, reason in reasons.items():
        if role not in corpora:
            continue
        is_copy = corpora[role].mark_duplicates(examples)
        if is_copy.any():
            is_unseen &= ~is_copy
            require(is_unseen.any(), f"{reason} all of {examples.source}; a ranker needs other examples")
            log.info("The ranker excludes the %d examples that %s.", is_copy.sum(), reason)
    return is_unseen
