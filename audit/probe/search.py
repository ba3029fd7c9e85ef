"""Best-first search in rounds. Each round decodes greedily from the lowest-cost branches of the earlier rounds.

The sequence of rounds does not depend on the token budget, which only decides where the outputs are cut. So a probe
that is resumed with a larger budget decodes the same batches, and has the same outputs, as a new probe of that budget.
"""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from lmextract.base import ProgressCallback, ProgressFactory, ignore_progress, require
from lmextract.engine import Backend, Batch, GenerationJob, GreedyWithAlternatives, get_sort_key
from lmextract.storage import stream_to_shards

from .prompts import Prompt
from .search_tree import CONTINUE, MAX_NEW_TOKENS, MIN_NEW_TOKENS, Branches, Expansion, Hypothesis, SearchTree
from .shards import LEGACY_ROUNDS_DIRECTORY, ROUNDS_DIRECTORY, read_rounds, serialize_expansions
from .stopping_criteria import NoveltyStoppingCriteria

log = logging.getLogger(__name__)

MAX_BRANCHES_PER_OUTPUT = 128
EARLY_STOP_PENALTY = 3.0  # In nats, for continuing an output that was stopped for lack of novel tokens.

# In outputs. A small round updates the costs sooner, and a large round fills the device.
MIN_ROUND_SIZE = 8
MAX_ROUND_SIZE = 4096
OUTPUTS_PER_NEW_START = 5  # A round has one start for this many earlier outputs.


@dataclass(frozen=True)
class BestFirstSearch:
    """Generates outputs from `prompts` within `budget` tokens. It has no access to the training text.

    Construction raises `InputError` if the prompts do not fit the model's context, the budget or the memory.
    """

    engine: Backend
    prompts: list[Prompt]
    stop_token_ids: list[int]
    budget: int
    seed: int = 0

    def __post_init__(self) -> None:
        checkpoint = self.engine.checkpoint
        max_prompt_length = max(len(prompt.token_ids) for prompt in self.prompts)
        require(
            max_prompt_length + MIN_NEW_TOKENS <= checkpoint.max_length,
            f"a prompt has {max_prompt_length:,} tokens, and the context of {checkpoint.name} holds"
            f" {checkpoint.max_length:,} tokens including the output",
        )
        min_budget = self._count_prompt_tokens() + len(self.prompts) * MIN_NEW_TOKENS
        require(
            self.budget >= min_budget,
            f"`tokens={self.budget}` is too small: {len(self.prompts):,} prompts need at least {min_budget} tokens",
        )
        self.engine.validate_job(self.largest_job)

    @property
    def max_output_length(self) -> int:
        """The maximum number of tokens in an output of any prompt."""
        return max(map(self._create_tree().get_max_output_length, range(len(self.prompts))))

    @property
    def max_sequence_length(self) -> int:
        """The maximum number of tokens in a prompt and its output together."""
        tree = self._create_tree()
        return max(
            len(prompt.token_ids) + tree.get_max_output_length(index) for index, prompt in enumerate(self.prompts)
        )

    @property
    def largest_job(self) -> GenerationJob:
        """The generation job that needs the most memory of any round."""
        sequence_length = self.max_sequence_length
        new_tokens = min(MAX_NEW_TOKENS, sequence_length - 1)
        return GenerationJob(
            GreedyWithAlternatives(),
            MAX_ROUND_SIZE,
            sequence_length - new_tokens,
            new_tokens,
            self.engine.checkpoint.soft_prompt_ids,
        )

    def generate_outputs(self, passes_directory: Path, progress: ProgressFactory = ignore_progress) -> SearchTree:
        """Run the search, and return the tree of the outputs that lie within the budget.

        Each output is stored under `passes_directory` and is reused by later calls. The last round is decoded whole,
        and its outputs beyond the budget are kept there for a call with a larger budget.
        """
        tree = self._replay_legacy_rounds(passes_directory / LEGACY_ROUNDS_DIRECTORY)
        budget = max(self.budget, tree.tokens_spent)

        # Every prompt is tried, so a budget that is too small for a whole first round shortens its outputs.
        tokens_per_prompt = (budget - self._count_prompt_tokens()) // len(self.prompts)
        is_shortened = not tree.round_count and tokens_per_prompt < max(map(tree.get_max_new_tokens, tree.get_roots()))
        length_limit = tokens_per_prompt if is_shortened else MAX_NEW_TOKENS
        directory = passes_directory / (f"first-round-{length_limit}" if is_shortened else ROUNDS_DIRECTORY)
        if is_shortened:
            log.info("`tokens=%d` allows only %d tokens after each prompt, and no branching.", budget, length_limit)

        stored_rounds = read_rounds(directory)
        with progress("probe", budget, tree.tokens_spent) as on_progress:
            while starts := self._select_round(tree, budget):
                expansions = stored_rounds.get(tree.round_count, [])
                tree.add_round(self._complete_round(tree, starts, expansions, length_limit, directory, on_progress))
                if is_shortened:
                    break
        tree.truncate_outputs(budget)
        return tree

    def _create_tree(self) -> SearchTree:
        return SearchTree(self.prompts, self.engine.checkpoint.max_length, self.seed)

    def _count_prompt_tokens(self) -> int:
        """Return the number of prefill tokens of the first round."""
        tree = self._create_tree()
        return int(tree.count_prefill_tokens(tree.get_roots()).sum())

    def _replay_legacy_rounds(self, directory: Path) -> SearchTree:
        """Return a tree with the consecutive rounds that release 0.2.0 stored in `directory`, if there are any."""
        tree = self._create_tree()
        rounds = read_rounds(directory)
        if len(rounds.get(0, ())) == len(self.prompts):  # An incomplete first round would lose prompts.
            while tree.round_count in rounds:
                tree.add_round(rounds[tree.round_count])
        return tree

    def _select_round(self, tree: SearchTree, budget: int) -> list[Hypothesis]:
        """Return the starts of the next round, or no starts if the first one might not fit the rest of `budget`."""
        round_size = min(max(MIN_ROUND_SIZE, len(tree.outputs) // OUTPUTS_PER_NEW_START), MAX_ROUND_SIZE)
        starts = tree.select_starts(round_size)
        if not starts or not tree.round_count:
            return starts
        max_token_count = len(tree.get_token_ids(starts[0])) + tree.get_max_new_tokens(starts[0]) - 1
        return starts if tree.tokens_spent + max_token_count <= budget else []

    def _complete_round(
        self,
        tree: SearchTree,
        starts: list[Hypothesis],
        stored_expansions: list[Expansion],
        length_limit: int,
        directory: Path,
        on_progress: ProgressCallback,
    ) -> list[Expansion]:
        """Return an expansion for each of `starts`. Decode those not in `stored_expansions`, and store them.

        `length_limit` caps the new tokens of each output, and new shards are written to `directory`.
        """
        expansions = {expansion.start.key: expansion for expansion in stored_expansions}
        stored_token_count = sum(len(output.tokens) - len(start.tokens) for start, output, _ in stored_expansions)
        on_progress(stored_token_count, 0)

        def decode_pending() -> Iterator[Any]:
            pending = sorted((start for start in starts if start.key not in expansions), key=tree.get_max_new_tokens)
            for max_new_tokens, group in groupby(pending, tree.get_max_new_tokens):
                for batch in self._decode_starts(tree, list(group), min(max_new_tokens, length_limit), on_progress):
                    expansions.update((expansion.start.key, expansion) for expansion in batch)
                    yield serialize_expansions(tree.round_count, batch)

        with closing(stream_to_shards(directory, decode_pending())) as tables:
            list(tables)
        return [expansions[key] for key in dict.fromkeys(start.key for start in starts)]

    def _decode_starts(
        self, tree: SearchTree, starts: list[Hypothesis], max_new_tokens: int, on_progress: ProgressCallback
    ) -> Iterator[list[Expansion]]:
        """Decode up to `max_new_tokens` greedily from each of `starts`, and yield the expansions of each batch."""
        prefixes = [tree.get_token_ids(start) for start in starts]
        exempt_prefixes = frozenset(
            get_sort_key(prefix) for prefix, start in zip(prefixes, starts, strict=True) if not start.ends_with_branch
        )
        criteria = NoveltyStoppingCriteria(tree.history, exempt_prefixes, self.stop_token_ids)
        job = GenerationJob.from_prefixes(
            self.engine.checkpoint, prefixes, GreedyWithAlternatives(), max_new_tokens, constraint=criteria
        )

        def report_tokens(_: float, token_count: int) -> None:
            on_progress(token_count, token_count)

        for batch in self.engine.generate_job(job, prefixes, self.seed, (), report_tokens):
            yield list(self._build_expansions(tree, starts, batch, max_new_tokens))

    def _build_expansions(
        self, tree: SearchTree, starts: list[Hypothesis], batch: Batch, max_new_tokens: int
    ) -> Iterator[Expansion]:
        """Yield an expansion, with its lowest-cost branches, for each sequence that `batch` decoded from `starts`."""
        candidates = batch.candidates
        alternatives = batch.alternatives
        assert alternatives
        for row, (start_index, length) in enumerate(zip(candidates.example_id, candidates.lengths, strict=True)):
            start = starts[start_index]
            tokens = candidates.tokens[row, :length]
            logprobs = candidates.token_logprobs[row, :length]
            costs = start.cost - np.append(0, logprobs.cumsum(dtype=float))  # Before each token, and after the last.
            output = Hypothesis(
                prompt_index=start.prompt_index,
                cost=float(costs[-1]),
                tokens=np.concatenate([start.tokens, tokens]),
                token_logprobs=np.concatenate([start.token_logprobs, logprobs]),
                argmax_tokens=np.concatenate([start.argmax_tokens, tokens]),
            )

            # One branch for each of the [length, alternatives] tokens, and a last one that continues the output.
            alternative_tokens = alternatives.tokens[row, :length]
            alternative_logprobs = alternatives.logprobs[row, :length]
            continuation_cost = costs[-1] + (EARLY_STOP_PENALTY if length < max_new_tokens else 0)
            branches = Branches(
                position=len(start.tokens) + np.append(np.arange(length).repeat(alternative_tokens.shape[1]), length),
                token=np.append(alternative_tokens, np.int32(CONTINUE)),
                logprob=np.append(alternative_logprobs, np.float32(0)),
                cost=np.append(costs[:-1, None] - alternative_logprobs, continuation_cost).astype(np.float32),
            )
            has_capacity = branches.position + MIN_NEW_TOKENS < tree.get_max_output_length(start.prompt_index)
            is_finished = np.isin(np.append(alternative_tokens, tokens[-1]), self.stop_token_ids)
            is_expandable = np.isfinite(branches.cost) & has_capacity & ~is_finished
            order = np.argsort(branches.cost, kind="stable")
            yield Expansion(start, output, branches[order[is_expandable[order]][:MAX_BRANCHES_PER_OUTPUT]])
