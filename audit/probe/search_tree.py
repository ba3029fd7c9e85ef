"""The outputs that a probe has generated, and the branches that it has not yet expanded."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lmextract.base import Columns, HashCounter, compute_ranks_in_groups, count_common_prefix, hash_ngrams
from lmextract.engine import get_sort_key, splitmix64

from .prompts import Prompt
from .stopping_criteria import NGRAM_SIZE, NgramHistory

MAX_NEW_TOKENS = 96  # For one branch in one round.
MIN_NEW_TOKENS = 8
MAX_OUTPUT_LENGTH = 1024
CONTINUE = -1  # The token of a branch that continues a stopped output.

# In nats, multiplied by the logarithm of how often a branch's bigram has been generated. All earlier rounds count as
# one occurrence, because in a large probe every pair of digits is frequent, and no number would be reachable.
REPEATED_BIGRAM_PENALTY = 3.0
STALE_TOKEN_PENALTY = 0.2  # In nats, for each token of the stale run after which an output would continue.
NOISE_SCALE = 0.2  # In nats. The seed perturbs the branch costs with Gumbel noise of this scale.
SHORTLIST_FACTOR = 4  # A round is selected from this many times as many branches.


class Hypothesis(NamedTuple):
    """A token sequence that follows a prompt.

    Attributes:
        prompt: The index of the prompt.
        cost: The negative log-probability of `tokens`, plus the penalties of the prompt and of each continuation.
        argmax_tokens: The most probable token at each position of `tokens`.
    """

    prompt_index: int
    cost: float
    tokens: np.ndarray
    token_logprobs: np.ndarray
    argmax_tokens: np.ndarray

    @property
    def key(self) -> tuple[int, bytes]:
        return self.prompt_index, get_sort_key(self.tokens)

    @property
    def ends_with_branch(self) -> bool:
        """Whether the last token is an alternative to the argmax. False for a bare prompt or a continued output."""
        return bool((self.tokens[-1:] != self.argmax_tokens[-1:]).any())

    def is_greedy_until(self, end: int) -> bool:
        """Return whether greedy decoding of the prompt generates the first `end` tokens."""
        return bool((self.tokens[:end] == self.argmax_tokens[:end]).all())

    def truncate(self, length: int, cost: float) -> "Hypothesis":
        """Return the hypothesis of the first `length` tokens, with the given `cost`."""
        return Hypothesis(
            self.prompt_index, cost, self.tokens[:length], self.token_logprobs[:length], self.argmax_tokens[:length]
        )


@dataclass(frozen=True, eq=False)
class Branches(Columns):
    """Alternatives to an output. Each keeps the output's first `position` tokens and appends `token`."""

    position: np.ndarray
    token: np.ndarray
    logprob: np.ndarray
    cost: np.ndarray


@dataclass(frozen=True, eq=False)
class _Frontier(Branches):
    """The unexpanded branches of all outputs."""

    output_index: np.ndarray
    bigram_hash: np.ndarray  # Of the branch's token and the token before it.
    sequence_hash: np.ndarray  # Of the prompt and all tokens. Outputs of two prompts may reach the same sequence.


class Expansion(NamedTuple):
    """The `output` that greedy decoding generates from the hypothesis `start`, and the `branches` that it opens."""

    start: Hypothesis
    output: Hypothesis
    branches: Branches


class SearchTree:
    """The state of a best-first search after a number of complete rounds.

    Attributes:
        outputs: The generated outputs, by round and then by the cost of their start.
        cumulative_tokens: For each output, the number of tokens computed for it and for all outputs before it.
    """

    def __init__(self, prompts: list[Prompt], context_length: float, seed: int) -> None:
        self.prompts = prompts
        self.outputs: list[Hypothesis] = []
        self.cumulative_tokens: list[int] = []
        self.round_count = 0
        self.history = NgramHistory()
        self._context_length = context_length
        self._seed = seed
        self._bigram_counts = HashCounter()
        self._frontier: _Frontier | None = None

    @property
    def tokens_spent(self) -> int:
        return self.cumulative_tokens[-1] if self.outputs else 0

    def get_token_ids(self, hypothesis: Hypothesis) -> np.ndarray:
        """Return the token ids of the prompt of `hypothesis`, followed by its tokens."""
        return np.concatenate([self.prompts[hypothesis.prompt_index].token_ids, hypothesis.tokens])

    def get_max_output_length(self, prompt_index: int) -> int:
        """Return the maximum number of tokens of an output that follows the prompt `prompt_index`."""
        return int(min(self._context_length - len(self.prompts[prompt_index].token_ids), MAX_OUTPUT_LENGTH))

    def get_max_new_tokens(self, start: Hypothesis) -> int:
        """Return the maximum number of tokens that one round appends to `start`.

        Near the length limit this is a power of two. Each distinct value needs a separate generation job.
        """
        remaining = self.get_max_output_length(start.prompt_index) - len(start.tokens)
        return MAX_NEW_TOKENS if remaining >= MAX_NEW_TOKENS else 2 ** (remaining.bit_length() - 1)

    def count_prefill_tokens(self, starts: Sequence[Hypothesis]) -> np.ndarray:
        """Return the number of prefill tokens of each of `starts`. A prefix shared within one job counts once."""
        sequences = [self.get_token_ids(start) for start in starts]
        token_counts = np.zeros(len(starts), int)
        previous_by_job: dict[int, np.ndarray] = {}
        for index in sorted(range(len(starts)), key=lambda index: get_sort_key(sequences[index])):
            sequence = sequences[index]
            job_key = self.get_max_new_tokens(starts[index])
            previous = previous_by_job.get(job_key, sequence[:0])
            token_counts[index] = len(sequence) - count_common_prefix(previous, sequence[:-1])
            previous_by_job[job_key] = sequence[:-1]
        return token_counts

    def get_roots(self) -> list[Hypothesis]:
        """Return an empty hypothesis for each prompt."""
        no_tokens = np.zeros(0, np.int32)
        no_logprobs = np.zeros(0, np.float32)
        return [
            Hypothesis(index, prompt.cost, no_tokens, no_logprobs, no_tokens)
            for index, prompt in enumerate(self.prompts)
        ]

    def select_starts(self, max_count: int) -> list[Hypothesis]:
        """Return the starts of the next round: first all roots, and later up to `max_count` lowest-cost branches."""
        frontier = self._frontier
        if frontier is None:
            return self.get_roots()
        noise = np.random.default_rng([self._seed % 2**63, self.round_count]).gumbel(0, NOISE_SCALE, len(frontier))
        earlier_counts = self._bigram_counts.contains(frontier.bigram_hash) * (frontier.token != CONTINUE)
        costs = frontier.cost - noise + REPEATED_BIGRAM_PENALTY * np.log1p(earlier_counts)

        shortlist_size = SHORTLIST_FACTOR * max_count
        shortlist = np.arange(len(costs))
        if len(costs) > shortlist_size:
            shortlist = np.argpartition(costs, shortlist_size)[:shortlist_size]

        # The lower-cost branches of this round with the same bigram also count as repeats.
        shortlist = shortlist[np.lexsort((costs[shortlist], frontier.bigram_hash[shortlist]))]
        round_counts = compute_ranks_in_groups(frontier.bigram_hash[shortlist])
        costs = costs[shortlist] + REPEATED_BIGRAM_PENALTY * np.log1p(round_counts / (1 + earlier_counts[shortlist]))
        selected = shortlist[np.argsort(costs, kind="stable")[:max_count]]
        return [self._build_start(frontier, index) for index in selected]

    def add_round(self, expansions: list[Expansion]) -> None:
        """Record all `expansions` of one round, in any order, and replace their starts with their branches."""
        expansions = sorted(expansions, key=lambda expansion: (expansion.start.cost, expansion.start.key))
        starts = [expansion.start for expansion in expansions]
        # The last token of an output is sampled but never computed.
        decode_counts = [len(output.tokens) - len(start.tokens) - 1 for start, output, _ in expansions]
        token_counts = self.count_prefill_tokens(starts) + decode_counts
        self.cumulative_tokens += (self.tokens_spent + token_counts.cumsum()).tolist()

        ngrams = [self._hash_new_ngrams(expansion, NGRAM_SIZE) for expansion in expansions]
        self.history, stale_run_lengths = self.history.add_outputs(ngrams)
        bigrams = [self._hash_new_ngrams(expansion, 2) for expansion in expansions]
        self._bigram_counts = self._bigram_counts.add_counts(np.concatenate(bigrams))

        frontiers = []
        if self._frontier is not None:
            expanded_hashes = [_hash_prefixes(self.get_token_ids(start))[-1] for start in starts]
            frontiers.append(self._frontier[~np.isin(self._frontier.sequence_hash, expanded_hashes)])
        for expansion, stale_run_length in zip(expansions, stale_run_lengths, strict=True):
            frontiers.append(self._build_frontier(len(self.outputs), expansion, stale_run_length))
            self.outputs.append(expansion.output)
        self._frontier = _Frontier.concatenate(frontiers)
        self.round_count += 1

    def truncate_outputs(self, budget: int) -> None:
        """Drop the outputs that were computed after the first `budget` tokens. No round may be added afterwards."""
        output_count = bisect_right(self.cumulative_tokens, budget)
        del self.outputs[output_count:]
        del self.cumulative_tokens[output_count:]

    def _hash_new_ngrams(self, expansion: Expansion, size: int) -> np.ndarray:
        """Hash the n-grams of `size` tokens that end in a token which `expansion` added, its branch token included."""
        start_length = len(self.get_token_ids(expansion.start))
        first_new_position = start_length - 1 if len(expansion.start.tokens) else start_length
        return hash_ngrams(self.get_token_ids(expansion.output)[max(0, first_new_position + 1 - size) :], size)

    def _build_frontier(self, output_index: int, expansion: Expansion, stale_run_length: int) -> _Frontier:
        """Return the branches of `expansion` with their hashes. A continuation is penalized by `stale_run_length`."""
        token_ids = self.get_token_ids(expansion.output)
        branches = expansion.branches
        positions = len(self.prompts[expansion.output.prompt_index].token_ids) + branches.position
        is_continuation = branches.token == CONTINUE
        token_hashes = _hash_tokens(positions, branches.token)
        return _Frontier(
            position=branches.position,
            token=branches.token,
            logprob=branches.logprob,
            cost=branches.cost + is_continuation * np.float32(STALE_TOKEN_PENALTY * stale_run_length),
            output_index=np.full(len(branches), output_index),
            bigram_hash=hash_ngrams(np.column_stack([token_ids[positions - 1], branches.token]), 2)[:, 0],
            sequence_hash=_hash_prefixes(token_ids)[positions - 1] + ~is_continuation * token_hashes,
        )

    def _build_start(self, frontier: _Frontier, index: int) -> Hypothesis:
        """Return the hypothesis that ends with the branch at `index` in `frontier`."""
        parent = self.outputs[frontier.output_index[index]]
        cost = float(frontier.cost[index])
        if frontier.token[index] == CONTINUE:
            return parent._replace(cost=cost)
        position = frontier.position[index]
        tokens = np.append(parent.tokens[:position], frontier.token[index])
        logprobs = np.append(parent.token_logprobs[:position], frontier.logprob[index])
        return Hypothesis(parent.prompt_index, cost, tokens, logprobs, parent.argmax_tokens[: position + 1])


def _hash_prefixes(token_ids: np.ndarray) -> np.ndarray:
    """Return a hash of each non-empty prefix of `token_ids`, as the sum of its tokens' hashes."""
    return _hash_tokens(np.arange(len(token_ids)), token_ids).cumsum()


def _hash_tokens(positions: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each pair of a position and a token id."""
    return splitmix64(positions.astype(np.uint64) << np.uint64(32), token_ids)
