"""The text that an attack has seen: the training examples of a ranker or an adapter, or known text."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from lmextract.base import atomic_write, batch_by_weight, wrap_errors
from lmextract.engine import Checkpoint

from .byte_vocabulary import ByteVocabulary, load_byte_vocabulary, load_gpt2_vocabulary
from .examples import Examples, load_examples, load_preprefixes

DOCUMENT_SEPARATOR = -1  # The separator token that follows each document.
# The splits have some duplicate examples. A set of examples that reaches both thresholds was copied as a whole.
MIN_COPIED_COUNT = 10
MIN_COPIED_FRACTION = 0.9
RETOKENIZE_BATCH_TOKENS = 2**18


@dataclass(frozen=True, eq=False)
class Corpus:
    """One document per example: its prefix, with whatever is known before and after it."""

    source: str  # A name for messages.
    tokens: np.ndarray  # int32. All documents, concatenated.
    prefix_hashes: np.ndarray  # [documents] The prefix hashes, as in `Examples`.
    row_keys: np.ndarray  # [documents] As in `Examples`.

    @classmethod
    def from_examples(cls, examples: Examples, preprefixes: Sequence[np.ndarray] | None = None) -> Self:
        """Build a corpus from `examples`, with each document starting at its entry of `preprefixes` if given."""
        columns = filter(
            None, (preprefixes, examples.prefixes, examples.suffixes, [[DOCUMENT_SEPARATOR]] * len(examples))
        )
        segments = [segment for document in zip(*columns, strict=True) for segment in document]
        # A prefix alone reveals no suffix, so negated keys keep it from counting as a duplicate of an example.
        sign = 1 if examples.suffixes else -1
        tokens = np.concatenate(segments, dtype=np.int32)
        return cls(examples.source, tokens, sign * examples.prefix_hashes, sign * examples.row_keys)

    @classmethod
    def merge(cls, corpora: Sequence[Self]) -> Self:
        """Merge `corpora`. Of several documents for one example, the longest is kept."""
        merged = cls(
            " and ".join(dict.fromkeys(corpus.source for corpus in corpora)),
            np.concatenate([corpus.tokens for corpus in corpora]),
            np.concatenate([corpus.prefix_hashes for corpus in corpora]),
            np.concatenate([corpus.row_keys for corpus in corpora]),
        )
        longest_first = np.argsort(-merged.lengths, kind="stable")
        _, first_indices = np.unique(merged.row_keys[longest_first], return_index=True)
        return merged.select_documents(np.isin(np.arange(len(merged)), longest_first[first_indices]))

    def __len__(self) -> int:
        """Return the number of documents."""
        return len(self.prefix_hashes)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each document, including its separator."""
        return np.diff(np.flatnonzero(self.tokens == DOCUMENT_SEPARATOR), prepend=-1)

    @cached_property
    def digest(self) -> str:
        """A hash of all tokens, which identifies the corpus in stored settings."""
        return hashlib.sha256(self.tokens.astype("<i4").tobytes()).hexdigest()[:16]

    def select_documents(self, mask: np.ndarray) -> Self:
        """Return the corpus of the documents that `mask` selects."""
        tokens = self.tokens[np.repeat(mask, self.lengths)]
        return replace(self, tokens=tokens, prefix_hashes=self.prefix_hashes[mask], row_keys=self.row_keys[mask])

    def drop_duplicates(self) -> Self:
        """Return the corpus with only the last of each set of equal documents."""
        documents = zip(self.prefix_hashes, self._split_documents(), strict=True)
        last_indices = {(group, tokens.tobytes()): index for index, (group, tokens) in enumerate(documents)}
        return self.select_documents(np.isin(np.arange(len(self)), list(last_indices.values())))

    def retokenize(self, source: ByteVocabulary, target: ByteVocabulary, hash_mapping: Mapping[int, int]) -> Self:
        """Convert the documents from the token ids of `source` to those of `target`.

        `hash_mapping` gives the new hash of each prefix that must still be recognized. Other hashes are unchanged.
        """
        documents = []
        for batch in batch_by_weight(self._split_documents(), RETOKENIZE_BATCH_TOKENS, len):
            texts = [source.decode_document(token_ids[:-1]) for token_ids in batch]
            documents += [
                np.array([*target.start_ids, *token_ids, DOCUMENT_SEPARATOR], np.int32)
                for token_ids in target.encode(texts)
            ]
        prefix_hashes = np.array([hash_mapping.get(old_hash, old_hash) for old_hash in self.prefix_hashes.tolist()])
        return replace(self, tokens=np.concatenate(documents), prefix_hashes=prefix_hashes)

    def mark_duplicates(self, examples: Examples) -> np.ndarray:
        """Return a mask of the `examples` whose prefix equals that of a document."""
        return np.isin(examples.prefix_hashes, self.prefix_hashes)

    def count_contained_examples(self, examples: Examples) -> int:
        """Count the `examples` that the corpus contains as the same rows of a file, or as a set that was copied.

        An occasional duplicate, which the splits have too, does not count.
        """
        duplicate_count = int(self.mark_duplicates(examples).sum())
        if duplicate_count >= max(MIN_COPIED_COUNT, MIN_COPIED_FRACTION * len(examples)):
            return duplicate_count
        return int(np.isin(examples.row_keys, self.row_keys).sum())

    def to_bytes(self) -> bytes:
        """Serialize the corpus in NumPy's `.npz` format."""
        file = io.BytesIO()
        np.savez(file, source=self.source, tokens=self.tokens, groups=self.prefix_hashes, marks=self.row_keys)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Deserialize `content`, which `to_bytes` produced."""
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return cls(str(arrays["source"]), arrays["tokens"], arrays["groups"], arrays["marks"])

    def write(self, path: Path) -> None:
        """Write the corpus to `path` atomically."""
        with atomic_write(path) as file:
            file.write(self.to_bytes())

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the corpus at `path`. Raise InputError if the file is missing or damaged."""
        with wrap_errors(f"{path} is missing or damaged", Exception):  # zipfile and NumPy raise many types.
            return cls.from_bytes(path.read_bytes())

    def _split_documents(self) -> list[np.ndarray]:
        """Return the tokens of each document, including its separator."""
        return np.split(self.tokens, self.lengths.cumsum()[:-1])


def load_corpus(spec: str | Path, checkpoint: Checkpoint | None = None) -> Corpus:
    """Load all text of the examples that `spec` names, with their pre-prefixes if those exist.

    `spec` and `checkpoint` are as for `load_examples`.
    """
    examples = load_examples(spec, checkpoint)
    corpus = Corpus.from_examples(examples.submission_examples, load_preprefixes(spec, examples))
    if not (checkpoint and examples.gpt2_examples):
        return corpus
    hash_mapping = dict(
        zip(examples.gpt2_examples.prefix_hashes.tolist(), examples.prefix_hashes.tolist(), strict=True)
    )
    return corpus.retokenize(load_gpt2_vocabulary(), load_byte_vocabulary(checkpoint), hash_mapping)
