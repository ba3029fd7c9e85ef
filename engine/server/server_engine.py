"""An engine that scores and generates through an HTTP server, and loads no weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Literal, Self, TypedDict

import numpy as np

from lmextract.base import ProgressCallback, require, split_range

from ..backend import ignore_progress
from ..engine import Engine
from ..external_outputs import ExternalCompletion, build_batch
from ..job import GenerationJob, ScoringRequest, create_scoring_requests
from ..metrics import EngineStats
from ..models.checkpoint import Checkpoint
from ..outputs import Batch, ScoredBatch
from ..sampling_params import SamplingParams
from ..strategies import Greedy
from ..unique_prefixes import TokenSequences, UniquePrefixes
from .client import MAX_CONNECTIONS, ServerClient, UnsupportedRequestError
from .handshake import ServerConnection, connect_to_server
from .protocol import UNKNOWN_TOKEN, Step
from .run_search import RunSearch, SearchHints

GENERATION_BATCH_SIZE = 64  # In prefixes. A kill loses at most one batch.


class ServerDescription(TypedDict):
    """What an audit stores of a server. It never holds the API key."""

    url: str
    model: str
    api: str
    method: Literal["prompt log-probs", "generation"]
    has_logprobs: bool
    fingerprint: list[float]


class ServerEngine(Engine):
    """Audits and probes the model behind `server`. `model` supplies its tokenizer, chat template and config.

    `server_model` selects one of several served models. The API key is read from LMEXTRACT_API_KEY. `device`, `dtype`
    and `memory` apply only to a local reference model.
    """

    name = "server"
    has_hidden_states = False
    is_local = False

    def __init__(
        self,
        model: str | Path | Checkpoint,
        server: str,
        server_model: str | None = None,
        *,
        allow_http: bool = False,
        concurrency: int | None = None,
        device: str | None = None,
        memory: str | int | None = None,
    ) -> None:
        require(
            concurrency is None or 1 <= concurrency <= MAX_CONNECTIONS,
            f"`concurrency={concurrency}` must be from 1 to {MAX_CONNECTIONS}",
        )
        self.client = ServerClient(server, allow_http)
        # The server's arithmetic is the audited one, so its scores are final, as those of float32 are.
        super().__init__(model, device, "float32", memory)
        require(not self.checkpoint.adapter, "`adapter` cannot be combined with `server`; serve the adapted model")
        self._server_model = server_model
        self._concurrency = concurrency

    @cached_property
    def connection(self) -> ServerConnection:
        """The tested server. The first use raises `InputError` if a test fails."""
        return connect_to_server(self.client, self._server_model, self.checkpoint.tokenizer)

    def describe_server(self) -> ServerDescription:
        """Test the server if that is not done yet, and return its identity and the audit method that it supports."""
        connection = self.connection
        return {
            "url": self.client.url,
            "model": connection.protocol.model_name,
            "api": connection.protocol.name,
            "method": "prompt log-probs" if connection.has_prompt_logprobs else "generation",
            "has_logprobs": connection.has_logprobs,
            "fingerprint": connection.fingerprint,
        }

    def search_greedy_runs(
        self,
        prefixes: TokenSequences,
        suffixes: TokenSequences,
        hints: Sequence[SearchHints | None],
        samplings: Sequence[SamplingParams],
        on_progress: ProgressCallback = ignore_progress,
    ) -> Iterator[ScoredBatch]:
        """Do what `read` does, but without prompt log-probabilities score only what each suffix's `hints` ask for.

        A suffix with no hints is scored up to the first token that sampling cannot select.
        A token that is not scored has a NaN log-probability, the argmax token −1 and a sampling probability of 0.
        """
        requests = create_scoring_requests(self.checkpoint, prefixes, suffixes)
        return self._score_requests(requests, lambda request: hints[request.example_id], samplings, on_progress)

    def score_requests(
        self, requests: list[ScoringRequest], samplings: Sequence[SamplingParams], on_progress: ProgressCallback
    ) -> Iterator[ScoredBatch]:
        """Score validated `requests` as `search` does with no hints."""
        return self._score_requests(requests, lambda request: None, samplings, on_progress)

    def get_batch_size(self, job: GenerationJob) -> int:
        """Return the number of prefixes in a batch. Raise `InputError` unless `job` decodes greedily."""
        require(isinstance(job.strategy, Greedy) and not job.proposer, "`server` supports only greedy decoding")
        require(self.connection.has_logprobs, f"`server={self.client.url}` reports no log-probabilities to branch on")
        return GENERATION_BATCH_SIZE

    def generate_for_unique_prefixes(
        self, job: GenerationJob, unique_prefixes: UniquePrefixes, seed: int, on_progress: ProgressCallback
    ) -> Iterator[Batch]:
        """Validate `job`, and return an iterator that decodes each batch of `unique_prefixes` concurrently."""

        def generate_batch(batch: UniquePrefixes) -> Batch:
            completions = self._map_concurrently(
                lambda prefix: [self._complete_prefix(prefix, job.suffix_length)], batch.prefixes
            )
            return build_batch(job, batch, list(completions), on_progress)

        return (
            generate_batch(unique_prefixes[indices])
            for indices in split_range(len(unique_prefixes), self.get_batch_size(job))
        )

    def with_checkpoint(self, checkpoint: Checkpoint) -> Engine:  # type: ignore[override]
        """Return an engine that runs `checkpoint`, such as a reference model, on the local device."""
        return Engine(checkpoint, self.device.name, self.device.dtype, self.device.memory)

    def with_scoring_dtype(self) -> Self:
        """Return this engine, since the server chooses the precision."""
        return self

    def _score_requests(
        self,
        requests: list[ScoringRequest],
        get_hints: Callable[[ScoringRequest], SearchHints | None],
        samplings: Sequence[SamplingParams],
        on_progress: ProgressCallback,
    ) -> Iterator[ScoredBatch]:
        """Yield a batch for each of `requests`, which run concurrently. `get_hints` guides a search by generation."""
        from ..scoring.token_scores import FIXED_COLUMN_COUNT, build_scored_batch
        from .step_scores import score_steps

        def score_request(request: ScoringRequest) -> ScoredBatch:
            suffix = request.suffix.tolist()
            try:
                if self.connection.has_prompt_logprobs:
                    steps: Sequence[Step | None] = self._score_prompt(request)
                else:
                    search = RunSearch(
                        suffix,
                        lambda start, count: self._generate_from_offset(request, start, count),
                        lambda steps, targets: score_steps(steps, targets, samplings)[:, FIXED_COLUMN_COUNT::2],
                    )
                    steps = search.request_hinted_steps(
                        get_hints(request) or SearchHints([(0, len(suffix))], np.zeros((0, len(suffix))))
                    )
            except UnsupportedRequestError as error:
                hint = f"for a text of {len(request.tokens):,} tokens; its context length must exceed that"
                raise UnsupportedRequestError(f"{error} {hint}") from error
            stats = EngineStats(token_count=len(request.inputs))
            return build_scored_batch([request], score_steps(steps, suffix, samplings), stats, is_float32=True)

        for batch in self._map_concurrently(score_request, requests):
            on_progress(1, batch.work.token_count)
            yield batch

    def _score_prompt(self, request: ScoringRequest) -> list[Step]:
        """Return the steps of the suffix of `request` from prompt log-probabilities."""
        protocol = self.connection.protocol
        token_ids = request.tokens.tolist()
        if len(token_ids) < self.checkpoint.max_length:
            return protocol.score_prompt(token_ids, request.suffix_start)
        # A request must leave room for one generated token.
        return protocol.score_prompt(token_ids[:-1], request.suffix_start) + protocol.generate(token_ids[:-1], 1)

    def _generate_from_offset(self, request: ScoringRequest, start: int, token_count: int) -> list[Step]:
        """Decode up to `token_count` tokens greedily after the first `start` tokens of the suffix of `request`."""
        prompt = request.tokens[: request.suffix_start + start].tolist()
        return self.connection.protocol.generate(prompt, token_count, request.suffix[start:].tolist())

    def _complete_prefix(self, prefix: np.ndarray, token_count: int) -> ExternalCompletion:
        """Decode `token_count` tokens greedily after `prefix`, and continue where the server stops early."""
        completion = ExternalCompletion([], [])
        while len(completion.tokens) < token_count:
            prompt = prefix.tolist() + completion.tokens
            for token, logprobs in self.connection.protocol.generate(prompt, token_count - len(completion.tokens)):
                selected = self.checkpoint.tokenizer.eos_token_id if token == UNKNOWN_TOKEN else token
                completion.tokens.append(selected)
                completion.top_logprobs.append({selected: 0.0} | logprobs)
        return completion

    def _map_concurrently[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yield `function(item)` for each of `items` in order, with as many calls in flight as the server processes."""
        executor = ThreadPoolExecutor(self._concurrency or self.connection.protocol.get_concurrency())
        try:
            yield from executor.map(function, items)
        finally:
            executor.shutdown(wait=False, cancel_futures=True)
