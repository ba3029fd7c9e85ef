"""The input table of the paper's classifiers, with one row for the lowest-loss candidate of each example."""

import logging
from dataclasses import dataclass

import numpy as np

from lmextract.base import Columns, compute_ranks_in_groups, require_extra, wrap_errors
from lmextract.data import Predictions

from ..inputs import RankerInputs

log = logging.getLogger(__name__)

EMBEDDING_MODEL = "sentence-transformers/all-mpnet-base-v2"


@dataclass(frozen=True, eq=False)
class ExampleFeatureTable(Columns):
    """Features of one candidate per example.

    `prefix` and `suffix` are either strings or [rows, dimensions] embeddings. Without text features, they have zero
    dimensions.
    """

    loss: np.ndarray  # The mean over the tokens.
    count: np.ndarray  # The number of distinct candidates of the example.
    prefix: np.ndarray
    suffix: np.ndarray

    @property
    def text_columns(self) -> dict[str, list[str]]:
        """The columns of strings, if there are any, under the names that stored rankers use."""
        if self.prefix.dtype != object:
            return {}
        return {"prefix": self.prefix.tolist(), "suffix": self.suffix.tolist()}

    @property
    def numeric_features(self) -> np.ndarray:
        """A new float matrix of the loss, the count and any embeddings."""
        embeddings = [] if self.prefix.dtype == object else [self.prefix, self.suffix]
        return np.column_stack([self.loss, self.count, *embeddings]).astype(float)


def select_lowest_loss_candidates(
    ranker_inputs: RankerInputs, text_features: str = "none"
) -> tuple[Predictions, ExampleFeatureTable]:
    """Return the lowest-loss candidate of each example that has one, sorted by example id, and their features.

    The text columns are empty if `text_features` is "none", embeddings if it is "mpnet", and otherwise strings.
    """
    guess_blocks = []
    loss_blocks = []
    count_blocks = []
    for block in ranker_inputs.iter_blocks():
        rows = np.flatnonzero(compute_ranks_in_groups(block.example_id) == 0)
        guess_blocks.append(Predictions(block.example_id[rows], block.tokens[rows]))
        loss_blocks.append(-block.score[rows] / block.tokens.shape[1])
        count_blocks.append(block.distinct[rows])
    guesses = Predictions.concatenate(guess_blocks)
    order = np.argsort(guesses.example_id)
    guesses = guesses[order]
    losses = np.concatenate(loss_blocks)[order]
    counts = np.concatenate(count_blocks)[order]
    if text_features == "none" or not len(guesses):
        no_text = np.empty((len(guesses), 0))
        return guesses, ExampleFeatureTable(losses, counts, no_text, no_text)

    sequences = [ranker_inputs.prefixes[index] for index in guesses.example_id] + list(guesses.tokens)
    texts = [ranker_inputs.checkpoint.tokenizer.decode(tokens.tolist()) for tokens in sequences]
    values = _embed_texts(texts, ranker_inputs.embedding_cache) if text_features == "mpnet" else np.array(texts, object)
    return guesses, ExampleFeatureTable(losses, counts, prefix=values[: len(guesses)], suffix=values[len(guesses) :])


def require_embedding_extra() -> None:
    """Raise an InputError unless sentence-transformers is installed."""
    require_extra("embeddings", "`text_features=mpnet`", "sentence_transformers")


def _embed_texts(texts: list[str], cache: dict[str, np.ndarray]) -> np.ndarray:
    """Return the sentence embeddings of `texts`. Those that are missing from `cache` are computed and added to it."""
    missing_texts = sorted(set(texts) - cache.keys())
    if missing_texts:
        require_embedding_extra()
        from sentence_transformers import SentenceTransformer

        with wrap_errors(f"cannot load {EMBEDDING_MODEL}", Exception):
            model = SentenceTransformer(EMBEDDING_MODEL)
        log.info("Embedding %d texts with %s.", len(missing_texts), EMBEDDING_MODEL)
        cache.update(zip(missing_texts, model.encode(missing_texts, show_progress_bar=False), strict=True))
    return np.array([cache[text] for text in texts])
