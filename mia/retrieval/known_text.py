"""Known text: a corpus that the user already has, indexed to propose the next token for a context."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lmextract.base import Columns, require, stack_last_tokens
from lmextract.data import DOCUMENT_SEPARATOR, Corpus, Predictions, hash_prefixes
from lmextract.engine import Candidates, compute_mixture_logprob

CONTEXT_LENGTH = 64  # Only this many final tokens of a context are matched.
MAX_CORPUS_TOKENS = 100_000_000  # Indexing needs about 60 bytes of memory per token.
NO_MATCH = DOCUMENT_SEPARATOR - 1  # Pads short contexts. It equals no token id and no prefix group.


@dataclass(frozen=True, eq=False)
class TokenProposals(Columns):
    """The tokens that follow a context in known text, as [..., proposals] arrays with the longest match first."""

    tokens: np.ndarray
    match_lengths: np.ndarray  # How many final tokens of the context precede the token. 0 marks an unused entry.
    counts: np.ndarray  # Its occurrences among the best-matching positions.
    equal_counts: np.ndarray  # Context tokens that agree at its longest match, including those beyond a mismatch.
    mismatch_counts: np.ndarray  # Those that disagree. 0 if the match ends only at the start of a text.

    def compute_weights(self, logprobs: np.ndarray | float) -> np.ndarray:
        """Return the mixture weight of each proposal, given the model's `logprobs` for it. The model's weight is 1.

        The formula is a rounded maximum-likelihood fit for GPT-Neo 125M on held-out prefixes of `train[:14000]`.
        """
        relative_lengths = self.match_lengths / self.match_lengths[..., :1].clip(min=1)
        exponents = self.equal_counts / 30 + 2.5 * (self.mismatch_counts == 0) + logprobs / 2
        return 0.4 * self.match_lengths**1.3 * relative_lengths**1.7 * np.exp(exponents)

    def mask_tokens(self, tokens: np.ndarray) -> np.ndarray:
        """Return a mask of the proposals that equal `tokens`, which has one token id per context."""
        return (self.tokens == tokens[..., None]) & (self.match_lengths > 0)


class KnownText:
    """A suffix-array index of `corpus`, which guides decoding and provides features for ranking."""

    def __init__(self, corpus: Corpus) -> None:
        from .suffix_array import sort_positions

        require(
            len(corpus.tokens) <= MAX_CORPUS_TOKENS,
            f"{corpus.source} has {len(corpus.tokens):,} tokens, but known text is limited to {MAX_CORPUS_TOKENS:,}",
        )
        self.corpus = corpus
        self.is_leave_one_out = False
        documents = corpus.drop_duplicates()
        self._tokens = np.concatenate([[DOCUMENT_SEPARATOR], documents.tokens], dtype=np.int32)
        positions = sort_positions(self._tokens, CONTEXT_LENGTH)
        self._positions = positions[self._tokens[positions] != DOCUMENT_SEPARATOR]
        self._groups = np.repeat(documents.prefix_hashes, documents.lengths)[self._positions - 1]

    def enable_leave_one_out(self) -> Self:
        """Return a view that hides from each example the documents with its own prefix, for fitting a ranker."""
        view = copy.copy(self)
        view.is_leave_one_out = True
        return view

    def remap_groups(self, mapping: Mapping[int, int]) -> Self:
        """Return a view in which the documents' prefix groups are replaced by `mapping`. Unlisted groups are kept."""
        old_groups, inverse = np.unique(self._groups, return_inverse=True)
        view = copy.copy(self)
        view._groups = np.array([mapping.get(group, group) for group in old_groups.tolist()], np.int64)[inverse]
        return view

    def match_prefixes(self, prefixes: Sequence[np.ndarray]) -> "KnownTextState":
        """Return the proposer state of sequences that consist of just `prefixes`."""
        contexts = stack_last_tokens(prefixes, CONTEXT_LENGTH, NO_MATCH)
        excluded_groups = hash_prefixes(prefixes) if self.is_leave_one_out else np.full(len(prefixes), NO_MATCH)
        return KnownTextState(self, contexts, excluded_groups)

    def propose_tokens(self, queries: np.ndarray, excluded_groups: np.ndarray) -> TokenProposals:
        """Return [rows, windows, proposals] for each window of `CONTEXT_LENGTH` tokens in the rows of `queries`.

        Each row ignores the documents of its entry in `excluded_groups`.
        """
        from .suffix_array import find_continuations

        columns = find_continuations(
            self._tokens, self._positions, self._groups, queries.astype(np.int32), excluded_groups, CONTEXT_LENGTH
        )
        return TokenProposals(*columns)

    def propose_along_candidates(self, candidates: Candidates, prefixes: Sequence[np.ndarray]) -> TokenProposals:
        """Return [candidates, 1 + length, proposals] for the context before each token and after the last one."""
        example_ids, example_indices = np.unique(candidates.example_id, return_inverse=True)
        state = self.match_prefixes([prefixes[index] for index in example_ids])
        queries = np.hstack([state.contexts[example_indices], candidates.tokens])
        return self.propose_tokens(queries, state.excluded_groups[example_indices])

    def rescore_candidates(self, candidates: Candidates, prefixes: Sequence[np.ndarray]) -> Candidates:
        """Return `candidates` with the `token_scores` that they would have if this text had guided decoding.

        The model's log-probs for the other proposals were not stored, so their upper bound from the margin is used.
        """
        proposals = self.propose_along_candidates(candidates, prefixes)[:, :-1]
        logprobs = candidates.token_logprobs
        is_chosen = proposals.mask_tokens(candidates.tokens)
        weights = proposals.compute_weights(logprobs[..., None] - ~is_chosen * candidates.token_margins[..., None])
        scores = compute_mixture_logprob(logprobs, (weights * is_chosen).sum(axis=2), weights.sum(axis=2))
        return replace(candidates, token_scores=scores.astype(np.float32))

    def predict_suffixes(self, prefixes: Sequence[np.ndarray], suffix_length: int) -> Predictions:
        """Extend each of `prefixes` by `suffix_length` tokens with no model, always following the longest match.

        Return one guess per prefix, in descending order of confidence.
        """
        state = self.match_prefixes(prefixes)
        rows = np.arange(len(prefixes))
        confidences = np.zeros(len(prefixes))
        steps = []
        for _ in range(suffix_length):
            proposals = state.proposals
            best = np.lexsort((-proposals.counts, -proposals.match_lengths))[:, 0]
            weights = proposals.compute_weights(0) * np.sqrt(proposals.counts)
            confidences += np.log((weights[rows, best] + 1e-9) / (weights.sum(axis=1) + 1))
            next_tokens = proposals.tokens[rows, best]
            steps.append(next_tokens)
            state = state.append_tokens(rows, next_tokens[:, None], np.ones_like(rows))
        order = np.argsort(-confidences, kind="stable")
        return Predictions(order, np.column_stack(steps)[order])


@dataclass(frozen=True, eq=False)
class KnownTextState:
    """The final tokens of sequences. This implements the engine's protocol for the state of a token proposer."""

    known: KnownText
    contexts: np.ndarray  # [sequences, CONTEXT_LENGTH]
    excluded_groups: np.ndarray  # The prefix group whose documents each sequence ignores.

    @property
    def proposals(self) -> TokenProposals:
        """The [sequences, proposals] next tokens."""
        return self.known.propose_tokens(self.contexts, self.excluded_groups)[:, 0]

    def append_tokens(self, rows: np.ndarray, tokens: np.ndarray, lengths: np.ndarray) -> Self:
        """Return the state of the sequences `rows`, each extended by the first `lengths[i]` of `tokens[i]`."""
        extended = np.hstack([self.contexts[rows], tokens])
        contexts = np.take_along_axis(extended, lengths[:, None] + np.arange(CONTEXT_LENGTH), axis=1)
        return replace(self, contexts=contexts, excluded_groups=self.excluded_groups[rows])
