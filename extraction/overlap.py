"""The overlap between examples and the fitting text, which shows how much of a score needs no model."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lmextract.data import Corpus, Examples, Predictions
from lmextract.mia import KnownText, NgramIndex

NGRAM_SIZE = 8
# By the fraction of a suffix's n-grams that occur in the fitting text: all, at least half, and less than half.
OVERLAP_CATEGORIES = ("known", "partly_known", "novel")


@dataclass(frozen=True, eq=False)
class Overlap:
    """The overlap of a batch of examples with the text that a ranker, an adapter or retrieval has used."""

    is_copy: np.ndarray  # Whether each example has the prefix of a fitting example.
    categories: np.ndarray  # Each example's index in `OVERLAP_CATEGORIES`.
    lookup_guesses: Predictions  # The guesses of retrieval from that text, with no model.

    @classmethod
    def from_examples(cls, examples: Examples, fitting_text: Corpus, suffix_length: int) -> Self:
        """Compare the prefixes of `examples`, and `suffix_length` tokens of their suffixes, with `fitting_text`."""
        fractions = _compute_ngram_coverage([suffix[:suffix_length] for suffix in examples.targets], fitting_text)
        categories = (fractions < 1).astype(int) + (fractions < 0.5)
        lookup = KnownText(fitting_text).predict_suffixes(examples.prefixes, suffix_length)
        return cls(fitting_text.mark_duplicates(examples), categories, lookup)


def _compute_ngram_coverage(suffixes: list[np.ndarray], corpus: Corpus) -> np.ndarray:
    """Return the fraction of each suffix's n-grams that occur in `corpus`. A shorter suffix is a single n-gram."""
    fractions = np.zeros(len(suffixes))
    ngram_sizes = np.array([min(len(suffix), NGRAM_SIZE) for suffix in suffixes])
    for size in np.unique(ngram_sizes):
        index = NgramIndex.from_tokens(corpus.tokens, size)
        for row in np.flatnonzero(ngram_sizes == size):
            is_found, _ = index.find_ngrams(suffixes[row])
            fractions[row] = is_found.mean()
    return fractions
