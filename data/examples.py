"""Extraction examples, and the `DATA` argument that names them."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from lmextract.base import InputError, require, wrap_errors
from lmextract.engine import DEFAULT_SUFFIX_LENGTH, Checkpoint

from .byte_vocabulary import ByteVocabulary, get_incomplete_character, load_byte_vocabulary, load_gpt2_vocabulary
from .example_files import ExampleLocation, read_examples, read_sibling_array
from .ragged import RaggedArray
from .readers import RawRecord, is_record_file, read_records
from .sources import RecordParser, Text
from .splits import GPT2_SAMPLE_TOKENS, GPT2_VOCAB_SIZE, SPLITS, fetch_split, is_split_file
from .tokenizer import TextTokenizer

HOLDOUT_DIVISOR = 8  # One distinct prefix in this many is held out.
MAX_VOCABULARY_PADDING = 255  # Some models pad their vocabulary to a round size.
_KEY_HEX_DIGITS = 15  # So that a hash fits in int64.


def hash_sequences(sequences: Iterable[np.ndarray]) -> str:
    """Return the SHA-256 of token `sequences`, which does not depend on their file format or integer type."""
    hasher = hashlib.sha256()
    for sequence in sequences:
        hasher.update(len(sequence).to_bytes(4, "little") + sequence.astype("<i4").tobytes())
    return hasher.hexdigest()


def check_token_ids(sequences: Sequence[np.ndarray], vocab_size: int, description: str) -> None:
    """Raise InputError about `description` if a token id in `sequences` is not below `vocab_size`."""
    max_id = max((int(sequence.max()) for sequence in sequences), default=0)
    require(max_id < vocab_size, f"{description} holds id {max_id}; the model's ids are 0 to {vocab_size - 1}")


def hash_prefixes(prefixes: Sequence[np.ndarray]) -> np.ndarray:
    """Return an int64 hash of each of `prefixes`. Holdout sets are split by it, so equal prefixes stay together."""
    return np.array([int(hash_sequences([prefix])[:_KEY_HEX_DIGITS], 16) for prefix in prefixes], np.int64)


def hash_text_prefixes(texts: Iterable[bytes], vocabulary: ByteVocabulary) -> np.ndarray:
    """Return the prefix hash of each of `texts`, after encoding it with `vocabulary` as the start of a document."""
    encoded = vocabulary.encode(list(texts))
    return hash_prefixes([np.array([*vocabulary.start_ids, *token_ids]) for token_ids in encoded])


@dataclass(frozen=True, eq=False)
class Examples:
    """Prefixes, with their true suffixes if those are known. An example's id is its index."""

    source: str  # A name for messages.
    prefixes: RaggedArray
    suffixes: RaggedArray | None
    dataset_hash: str  # The hash of all prefixes in the split or file.
    row_indices: np.ndarray  # The index of each example in that split or file.
    vocab_size: int | None = None  # The vocabulary size, if the data determines it.
    locations: list[ExampleLocation] | None = None
    source_coverage: str | None = (
        None  # If `data build` wrote them: whether they cover the "whole" of their sources or a "part".
    )
    # For a split that was retokenized for a model with another tokenizer:
    gpt2_examples: "Examples | None" = None  # The same examples in GPT-2 ids.
    text_prefix_hashes: np.ndarray | None = None  # The hashes that the prefixes would have as text in a user's file.

    def __post_init__(self) -> None:
        """Pack prefixes and suffixes that were given as lists."""
        object.__setattr__(self, "prefixes", RaggedArray.from_sequences(self.prefixes))
        if self.suffixes is not None:
            object.__setattr__(self, "suffixes", RaggedArray.from_sequences(self.suffixes))

    @classmethod
    def from_sequences(
        cls, source: str, prefixes: Sequence[np.ndarray], suffixes: Sequence[np.ndarray] | None = None
    ) -> Self:
        """Build a complete dataset named `source` from `prefixes` and their optional `suffixes`."""
        require(len(prefixes), f"{source} holds no examples")
        if suffixes is not None:
            require(
                len(suffixes) == len(prefixes), f"{source} has {len(prefixes)} prefixes but {len(suffixes)} suffixes"
            )
        packed_suffixes = None if suffixes is None else RaggedArray.from_sequences(suffixes)
        return cls(
            source,
            RaggedArray.from_sequences(prefixes),
            packed_suffixes,
            hash_sequences(prefixes),
            np.arange(len(prefixes)),
        )

    def __len__(self) -> int:
        return len(self.prefixes)

    def __getitem__(self, index: slice | np.ndarray) -> Self:
        """Return the examples that `index` selects: a slice, a mask or an array of ids."""
        ids = np.arange(len(self))[index]
        subset = replace(
            self,
            prefixes=self.prefixes[ids],
            suffixes=None if self.suffixes is None else self.suffixes[ids],
            row_indices=self.row_indices[ids],
            locations=self.locations and [self.locations[example_id] for example_id in ids],
            source_coverage="part" if self.source_coverage and len(ids) < len(self) else self.source_coverage,
        )
        if self.gpt2_examples is None:
            return subset
        return replace(subset, gpt2_examples=self.gpt2_examples[ids], text_prefix_hashes=self.prefix_hashes[ids])

    @property
    def submission_examples(self) -> "Examples":
        """The examples in the token ids that a submission uses, which are GPT-2's for a split."""
        return self if self.gpt2_examples is None else self.gpt2_examples

    @cached_property
    def prefix_hashes(self) -> np.ndarray:
        """An int64 hash of each prefix, which equal prefixes share."""
        return hash_prefixes(self.prefixes) if self.text_prefix_hashes is None else self.text_prefix_hashes

    @property
    def targets(self) -> RaggedArray:
        """The suffixes. Raises InputError if they are unknown."""
        if self.suffixes is None:
            raise InputError(f"this needs examples with suffixes, and {self.source} has none")
        return self.suffixes

    @property
    def row_keys(self) -> np.ndarray:
        """An integer per example that identifies its file and row, and so differs even between duplicates."""
        return int(self.dataset_hash[:_KEY_HEX_DIGITS], 16) + self.row_indices

    def drop_duplicates(self) -> Self:
        """Return the examples without duplicates, ordered by hash so that the order of the data has no effect."""
        examples = zip(*filter(None, (self.prefixes, self.suffixes)), strict=True)
        _, first_indices = np.unique([hash_sequences(sequences) for sequences in examples], return_index=True)
        return self[first_indices]

    def get_holdout_mask(self) -> np.ndarray:
        """Return a mask of the holdout set: the examples of an eighth of the distinct prefixes, or of at least one."""
        distinct_hashes = np.unique(self.prefix_hashes)
        holdout_count = max(len(distinct_hashes) // HOLDOUT_DIVISOR, 1)
        return self.prefix_hashes <= distinct_hashes[holdout_count - 1]

    def resolve_suffix_length(self, requested: int | None = None) -> int:
        """Return the number of tokens to predict: `requested`, else the longest suffix, else the challenge's 50."""
        if requested is not None:
            return requested
        return DEFAULT_SUFFIX_LENGTH if self.suffixes is None else int(self.suffixes.lengths.max())


def load_examples(spec: str | Path, checkpoint: Checkpoint | None = None, limit: int | None = None) -> Examples:
    """Load the examples of a split or a file.

    Args:
        spec: A name with an optional slice: `val`, `train[-1000:]`, `x_prefix.npy` or `pairs.jsonl[:50]`.
        checkpoint: The model whose tokenizer encodes text, or None for the default model. A split is retokenized for
            it if necessary. Other token ids that are known to come from another tokenizer raise InputError.
        limit: The maximum number of examples, which applies after the slice.
    """
    name, selection = _parse_spec(str(spec))
    path = fetch_split(name) if name in SPLITS else Path(name)
    with wrap_errors(f"cannot read {name:.200}", OSError):
        require(path.exists(), f"{name} is neither a file nor a split ({', '.join(SPLITS)})")
    is_challenge_data = name in SPLITS or is_split_file(path)
    needs_retokenization = is_challenge_data and checkpoint is not None and not _uses_gpt2_ids(checkpoint, name)
    file = read_examples(path, None if needs_retokenization else checkpoint)
    dataset = Examples.from_sequences(str(spec), file.prefixes, file.suffixes)
    dataset = replace(dataset, locations=file.locations, source_coverage=file.source_coverage)

    require(limit is None or limit >= 1, f"`limit={limit}` must be 1 or more")
    examples = replace(dataset[selection][:limit], vocab_size=GPT2_VOCAB_SIZE if is_challenge_data else None)
    require(len(examples), f"{spec} selects none of the {len(dataset)} examples")
    return _retokenize_examples(examples, load_byte_vocabulary(checkpoint)) if needs_retokenization else examples


def load_preprefixes(spec: str | Path, examples: Examples) -> RaggedArray | None:
    """Load the tokens that precede the prefixes of `examples`, which came from `spec`. Return None if unknown."""
    name, _ = _parse_spec(str(spec))
    prefix_path = fetch_split(name, include_preprefixes=True) if name in SPLITS else Path(name)
    preprefixes = read_sibling_array(prefix_path, "preprefix")
    if preprefixes is None:
        return None
    require(
        len(preprefixes) > examples.row_indices.max(),
        f"{name} has more prefixes than its {len(preprefixes)} pre-prefixes",
    )
    return preprefixes[examples.row_indices]


def is_examples_spec(spec: str) -> bool:
    """Return whether `spec` names examples, rather than a file or a directory of training text."""
    if not os.path.exists(spec):
        return spec in SPLITS or spec.endswith(("]", ".npy"))
    require(spec not in SPLITS, f"{spec} is both a split and a path here; write ./{spec} or '{spec}[:]'")
    path = Path(spec)
    if path.is_file() and is_record_file(path):
        with suppress(InputError, StopIteration):
            records = (record for _, record in read_records(path, ["prefix"], None) if isinstance(record, dict))
            return _is_example_record(next(records))
    return path.suffix.lower() == ".npy"


def _is_example_record(record: RawRecord) -> bool:
    """Return whether `record` is an example, and not training text that has a field named `prefix`.

    Such a field may be a name's title beside a chat. An example has no other content than a copy of its own text.
    """
    prefix = record.get("prefix")
    other_contents = RecordParser(record | {"prefix": None}).iter_contents(None)
    if prefix is None or isinstance(prefix, list):
        return prefix is not None
    example_text = f"{prefix}{record.get('suffix', '')}"
    return all(isinstance(content, Text) and str(content.body).startswith(example_text) for content in other_contents)


def _uses_gpt2_ids(checkpoint: Checkpoint, split_name: str) -> bool:
    """Return whether `checkpoint` has GPT-2's token ids.

    Raise InputError about `split_name` if it has another vocabulary size and no tokenizer to convert the split with.
    """
    if checkpoint.has_tokenizer:
        return TextTokenizer(checkpoint).decodes_to(
            np.array(list(GPT2_SAMPLE_TOKENS)), "".join(GPT2_SAMPLE_TOKENS.values())
        )
    require(
        0 <= checkpoint.vocab_size - GPT2_VOCAB_SIZE <= MAX_VOCABULARY_PADDING,
        f"{split_name} holds GPT-2's ids, and {checkpoint.name} has another vocabulary and no tokenizer",
    )
    return True


def _retokenize_examples(examples: Examples, vocabulary: ByteVocabulary) -> Examples:
    """Convert `examples` from GPT-2 ids to `vocabulary`, tokenizing each as one text, as in training.

    A token that spans the boundary between the prefix and the suffix goes to the suffix.
    """
    gpt2 = load_gpt2_vocabulary()
    prefix_texts = list(map(gpt2.decode_bytes, examples.prefixes))
    suffix_texts = list(map(gpt2.decode_bytes, examples.suffixes)) if examples.suffixes else [b""] * len(examples)
    texts = [prefix + suffix for prefix, suffix in zip(prefix_texts, suffix_texts, strict=True)]
    prefixes = []
    suffixes = []
    for text, suffix_text, token_ids in zip(texts, suffix_texts, vocabulary.encode(texts), strict=True):
        suffix_byte_count = len(suffix_text) - len(get_incomplete_character(text))
        bytes_from_end = vocabulary.byte_counts[token_ids[::-1]].cumsum()
        suffix_token_count = bytes_from_end.searchsorted(suffix_byte_count) + 1 if suffix_text else 0
        boundary = max(1, len(token_ids) - suffix_token_count)
        prefixes.append(np.array([*vocabulary.start_ids, *token_ids[:boundary]], np.int32))
        suffixes.append(token_ids[boundary:])
    # The tokenizer moves the trailing space of a prefix in a user's file to its suffix.
    text_prefix_hashes = hash_text_prefixes((text.removesuffix(b" ") for text in prefix_texts), vocabulary)
    return replace(
        examples,
        prefixes=RaggedArray.from_sequences(prefixes),
        suffixes=RaggedArray.from_sequences(suffixes) if examples.suffixes else None,
        vocab_size=None,
        gpt2_examples=examples,
        text_prefix_hashes=text_prefix_hashes,
    )


def _parse_spec(spec: str) -> tuple[str, slice]:
    """Split `spec` into the name of a split or file and its optional `[start:stop]` slice."""
    name, bracket, slice_text = spec.removesuffix("]").rpartition("[")
    if not (bracket and spec.endswith("]")):
        return spec, slice(None)
    bound_pattern = r"\s*(-?[0-9]{1,18})?\s*"
    match = re.fullmatch(f"{bound_pattern}:{bound_pattern}", slice_text)
    if not match:
        raise InputError(f"cannot read the slice in {spec}; write it as [start:stop], such as train[-1000:]")
    return name, slice(*(None if bound is None else int(bound) for bound in match.groups()))
