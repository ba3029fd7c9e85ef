"""Conversion between a run's examples and the engine's inputs, which can differ in tokenizer and suffix length."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from lmextract.base import ProgressCallback, compute_ranks_in_groups
from lmextract.data import (
    Corpus,
    CrossTokenizerConstraint,
    Examples,
    MaxLengthConstraint,
    hash_prefixes,
    hash_text_prefixes,
    load_byte_vocabulary,
    load_gpt2_vocabulary,
)
from lmextract.engine import Backend, Batch, Checkpoint, GenerationJob, Strategy
from lmextract.mia import KnownText


class EngineInputs:
    """The prefixes and the decoding constraint that the engine receives for `examples`.

    The engine never receives a true suffix. It receives only their lengths, if those vary.
    """

    def __init__(self, checkpoint: Checkpoint, examples: Examples, suffix_length: int | None) -> None:
        self.checkpoint = checkpoint
        self.model_examples = examples  # In the model's token ids.
        self.examples = examples.submission_examples  # In the token ids of the submission.
        self.is_cross_tokenizer = examples.gpt2_examples is not None
        self.suffix_length = self.examples.resolve_suffix_length(suffix_length)  # In the tokens of the submission.
        self.max_new_tokens = self.suffix_length  # In the model's tokens.
        self.prefixes = self.examples.prefixes
        self._constraint: CrossTokenizerConstraint | MaxLengthConstraint | None = None

        suffixes = self.examples.suffixes
        if self.is_cross_tokenizer:
            self._constraint = CrossTokenizerConstraint(checkpoint, self.suffix_length)
            self.prefixes = self._constraint.convert_prefixes(self.prefixes)
            free_positions = checkpoint.max_length - self.prefixes.lengths.max()
            self.max_new_tokens = max(1, int(min(self._constraint.max_new_tokens, free_positions)))
        elif suffixes and suffixes.lengths.min() < min(self.suffix_length, suffixes.lengths.max()):
            self._constraint = MaxLengthConstraint(self.prefixes, suffixes.lengths)

    def create_job(self, strategy: Strategy, known: KnownText | None = None, extra_positions: int = 0) -> GenerationJob:
        """Create the generation job for `strategy` and `known` text, reserving `extra_positions` for a soft prompt."""
        constraint = self._constraint
        if known and known.is_leave_one_out and isinstance(constraint, CrossTokenizerConstraint):
            # Token healing shortens the prefixes that the known text receives, which changes their groups.
            healed_groups = hash_prefixes([prefix[: constraint.get_prompt_length(prefix)] for prefix in self.prefixes])
            mapping = dict(zip(self.model_examples.prefix_hashes.tolist(), healed_groups.tolist(), strict=True))
            known = known.remap_groups(mapping)
        max_new_tokens = self.max_new_tokens + extra_positions
        return GenerationJob.from_prefixes(self.checkpoint, self.prefixes, strategy, max_new_tokens, known, constraint)

    def generate_batches(
        self, engine: Backend, job: GenerationJob, seed: int, skipped_ids: Iterable[int], on_progress: ProgressCallback
    ) -> Iterator[Batch]:
        """Run `job` on all examples except `skipped_ids`, and yield batches in the token ids of the submission.

        Candidates that are equal after the conversion are merged.
        """
        for constraint, excluded_ids in self._iter_rounds():
            round_job = replace(job, constraint=constraint)
            for batch in engine.generate_job(
                round_job, self.prefixes, seed, [*skipped_ids, *excluded_ids], on_progress
            ):
                if constraint is None:
                    yield batch
                    continue
                candidates = constraint.convert_candidates(batch.candidates, self.prefixes)
                candidates = candidates.merge_duplicates(recount=not job.strategy.prunes_samples)
                if not job.strategy.is_stochastic:
                    candidates = replace(candidates, count=np.ones_like(candidates.count))
                yield replace(batch, candidates=candidates)

    def convert_corpus(self, corpus: Corpus) -> Corpus:
        """Convert `corpus` from the model's token ids to those of the submission."""
        if not self.is_cross_tokenizer:
            return corpus
        return retokenize_corpus(corpus, self.checkpoint, self.examples, to_gpt2=True)

    def count_unrepresentable_suffixes(self) -> int | None:
        """Count the true suffixes that the model's tokenizer cannot produce, or return None if that does not apply."""
        if isinstance(self._constraint, CrossTokenizerConstraint) and self.examples.suffixes:
            return self._constraint.count_unreachable_suffixes(self.examples.prefixes, self.examples.suffixes)
        return None

    def _iter_rounds(self) -> Iterator[tuple[CrossTokenizerConstraint | MaxLengthConstraint | None, list[int]]]:
        """Yield the constraint and the excluded example ids of each call to the engine.

        The engine generates once per distinct prefix, so a prefix with several suffix lengths needs a round for each.
        """
        if not isinstance(self._constraint, MaxLengthConstraint):
            yield self._constraint, []
            return
        lengths = self.examples.targets.lengths.clip(max=self.suffix_length)
        pairs, pair_indices = np.unique(
            np.column_stack([self.examples.prefix_hashes, lengths]), return_inverse=True, axis=0
        )
        round_indices = compute_ranks_in_groups(pairs[:, 0])[pair_indices.ravel()]
        for round_index in range(round_indices.max() + 1):
            in_round = round_indices == round_index
            yield MaxLengthConstraint(self.prefixes[in_round], lengths[in_round]), np.flatnonzero(~in_round).tolist()


def retokenize_corpus(corpus: Corpus, checkpoint: Checkpoint, examples: Examples, to_gpt2: bool) -> Corpus:
    """Convert `corpus` from the token ids of `checkpoint` to GPT-2's if `to_gpt2` is true, and otherwise back.

    `examples` are in the target ids. Documents that have one of their prefixes remain recognizable as copies.
    """
    # A prefix from a user's file has lost its trailing space to the suffix. One from a challenge split has not.
    if to_gpt2:
        source_vocabulary = load_byte_vocabulary(checkpoint)
        target_vocabulary = load_gpt2_vocabulary()
        variants = [[target_vocabulary.decode_document(prefix).removesuffix(b" ") for prefix in examples.prefixes]]
    else:
        source_vocabulary = load_gpt2_vocabulary()
        target_vocabulary = load_byte_vocabulary(checkpoint)
        texts = [target_vocabulary.decode_document(prefix) for prefix in examples.prefixes]
        variants = [[text + b" " for text in texts], texts]
    group_mapping: dict[int, int] = {}
    for variant in variants:
        group_mapping.update(
            zip(hash_text_prefixes(variant, source_vocabulary).tolist(), examples.prefix_hashes.tolist(), strict=True)
        )
    return corpus.retokenize(source_vocabulary, target_vocabulary, group_mapping)
