"""Tokens per second of a probe compared with transformers, and the time to match its outputs against large sources."""

import json
import logging
import tempfile
from collections import defaultdict
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmextract.audit import Questions, Stranger, run_probe
from lmextract.audit.probe import ROUNDS_DIRECTORY, build_prompts, read_expansions
from lmextract.audit.sources import IndexBuilder
from lmextract.data import Sources, TextTokenizer
from lmextract.engine import Engine
from lmextract.storage import list_shards

from ..results import get_model_settings
from .reports import ProbeReport
from .timing import measure_seconds

log = logging.getLogger(__name__)

DEFAULT_PROBE_TOKENS = 10_000
DEFAULT_SOURCE_TOKENS = 10**7
BASELINE_BATCH_SIZES = {"cpu": 128, "cuda": 1024}
BASELINE_SAMPLE_LENGTH = 48
WORDS_PER_RECORD = 200


class GenerationRequest(NamedTuple):
    prompt_ids: list[int]
    output_length: int


def benchmark_probe(
    engine: Engine, probe_config: Stranger, source_tokens: int = DEFAULT_SOURCE_TOKENS, seed: int = 0
) -> ProbeReport:
    """Time a probe with `probe_config`, and the matching of its outputs against `source_tokens` of synthetic text.

    Loading the weights and compiling the kernels are not timed.
    """
    tokenizer = TextTokenizer(engine.checkpoint)
    prompts = [prompt.token_ids.tolist() for prompt in build_prompts(probe_config, tokenizer)[0]]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        warmup_config = Stranger(probe_config.system, tokens=sum(map(len, prompts)) + 100)
        warmup_sources = _write_synthetic_sources(directory / "small.jsonl", tokenizer, 1000, [])
        run_probe(engine, warmup_sources, directory / "warmup", warmup_config)

        log.info("Timing the probe.")
        # Only the first call generates. The later ones resume from its outputs.
        run_or_resume = partial(run_probe, engine, out=directory / "probe", stranger=probe_config, seed=seed)
        generation_seconds = measure_seconds(partial(run_or_resume, None))
        outputs = run_or_resume(None).table().select(["text", "tokens_spent"]).to_pydict()
        requests_by_round = _read_requests(directory / "probe" / "passes" / ROUNDS_DIRECTORY, prompts)

        log.info("Timing the sources.")
        sources = _write_synthetic_sources(directory / "large.jsonl", tokenizer, source_tokens, outputs["text"])
        reading_seconds = measure_seconds(partial(_index_sources, sources, tokenizer))
        matching_seconds = max(0.0, measure_seconds(partial(run_or_resume, sources)) - reading_seconds)

    log.info("Timing transformers.")
    generated_token_count = sum(request.output_length for requests in requests_by_round for request in requests)
    replay_seconds, sampling_throughput = _measure_transformers(engine, prompts, requests_by_round)
    return {
        **get_model_settings(engine),
        "rows": max(outputs["tokens_spent"]),
        "source_tokens": source_tokens,
        "seconds": {"generating": generation_seconds, "reading": reading_seconds, "matching": matching_seconds},
        "tokens_a_second": {
            "probe": generated_token_count / generation_seconds,
            "transformers, the same branches": generated_token_count / replay_seconds,
            "transformers, plain sampling": sampling_throughput,
        },
    }


def _write_synthetic_sources(path: Path, tokenizer: TextTokenizer, token_count: int, outputs: list[str]) -> Sources:
    """Write `outputs`, so that there are many matches, and about `token_count` tokens of random words to `path`."""
    from pydoc_data.topics import topics

    words = np.array("".join(topics.values()).split(), object)
    rng = np.random.default_rng(0)
    tokens_per_record = len(tokenizer.encode(" ".join(rng.choice(words, 100 * WORDS_PER_RECORD)))) / 100
    with path.open("w") as file:
        for text in outputs:
            print(json.dumps({"text": text}), file=file)
        for _ in range(1 + int(token_count / tokens_per_record)):
            print(json.dumps({"text": " ".join(rng.choice(words, WORDS_PER_RECORD))}), file=file)
    return Sources(path)


def _index_sources(sources: Sources, tokenizer: TextTokenizer) -> None:
    """Build and discard the index of `sources`, as a probe does before it matches its outputs."""
    with IndexBuilder(sources, tokenizer, Questions().build_detector()):
        pass


def _read_requests(shard_directory: Path, prompts: list[list[int]]) -> list[list[GenerationRequest]]:
    """Return the generation requests that the probe stored in `shard_directory`, grouped by round."""
    requests_by_round = defaultdict(list)
    for shard in list_shards(shard_directory):
        for round_index, (start, output, _) in read_expansions(shard):
            prompt_ids = [*prompts[start.prompt_index], *start.tokens]
            requests_by_round[round_index].append(GenerationRequest(prompt_ids, len(output.tokens) - len(start.tokens)))
    return list(requests_by_round.values())


def _measure_transformers(
    engine: Engine, prompts: list[list[int]], requests_by_round: list[list[GenerationRequest]]
) -> tuple[float, float]:
    """Return transformers' seconds to replay `requests_by_round`, and its tokens per second in sampling `prompts`."""
    hf_model = engine.checkpoint.load_model(engine.device.dtype).to(engine.device.name)
    batch_size = BASELINE_BATCH_SIZES.get(engine.device.device_type, BASELINE_BATCH_SIZES["cpu"])
    _generate_batches(hf_model, [[GenerationRequest(prompts[0], 2)]])  # Warm-up.

    replay_batches = [
        list(batch)
        for requests in requests_by_round
        for batch in batched(sorted(requests, key=lambda request: request.output_length), batch_size)
    ]
    replay_seconds = measure_seconds(partial(_generate_batches, hf_model, replay_batches))

    sampling_batch = [
        GenerationRequest(prompts[index % len(prompts)], BASELINE_SAMPLE_LENGTH) for index in range(batch_size)
    ]
    sampling_seconds = measure_seconds(partial(_generate_batches, hf_model, [sampling_batch], do_sample=True))
    return replay_seconds, batch_size * BASELINE_SAMPLE_LENGTH / sampling_seconds


def _generate_batches(hf_model: Any, batches: list[list[GenerationRequest]], do_sample: bool = False) -> None:
    """Generate and discard the outputs of `batches`. Unlike a probe, this does not compute alternative tokens."""
    import torch

    for batch in batches:
        prompts = [torch.tensor(request.prompt_ids) for request in batch]
        padded_ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        padded_ids = padded_ids.to(hf_model.device)
        output_length = max(request.output_length for request in batch)
        hf_model.generate(
            padded_ids.clamp(min=0),
            attention_mask=padded_ids >= 0,
            do_sample=do_sample,
            min_new_tokens=output_length,
            max_new_tokens=output_length,
            pad_token_id=0,
        ).cpu()
