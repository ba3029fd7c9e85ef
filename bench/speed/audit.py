"""Tokens per second of a complete audit, compared with transformers, an audit of windows, and the roofline."""

import json
import logging
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from lmextract.audit import plan_audit, run_audit
from lmextract.base import require
from lmextract.data import Examples, Sources
from lmextract.engine import (
    DEFAULT_SUFFIX_LENGTH,
    Device,
    Engine,
    EngineStats,
    PeakThroughput,
    compute_roofline_seconds,
    measure_peak_throughput,
)

from ..results import get_model_settings
from .reports import ROOFLINE_KEY, AuditReport, AuditTextResult
from .timing import measure_seconds

log = logging.getLogger(__name__)

DEFAULT_AUDIT_TOKENS = 20_000
MIN_AUDIT_TOKENS = 500

SYSTEM_PROMPT_LENGTH = 200
USER_LENGTH_RANGE = (10, 80)
ASSISTANT_LENGTH_RANGE = (20, 200)
MAX_CHAT_LENGTH = 600  # Including the tokens of the template.
DEFAULT_CHAT_TEMPLATE = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}\n{% endfor %}"

BASELINE_CHUNK_LENGTH = 1024
BASELINE_BATCH_SIZES = (1, 4, 16, 64)
BASELINE_MAX_BATCH_TOKENS = {"cpu": 4096, "cuda": 2**15}

Methods = dict[str, Callable[[], None]]  # Functions that each process the whole text once, by name.


def benchmark_audit(
    engine: Engine, token_count: int = DEFAULT_AUDIT_TOKENS, repeats: int = 3, seed: int = 0
) -> AuditReport:
    """Time an audit of about `token_count` tokens of plain text, and one of chats, in `repeats` rounds.

    The text is from Python's built-in `help`. Everything except loading the weights and compiling is timed.
    """
    from pydoc_data.topics import topics

    tokenizer = engine.checkpoint.tokenizer
    max_positions = engine.checkpoint.max_length
    token_ids = tokenizer.encode("".join(topics.values()), add_special_tokens=False, verbose=False)
    require(
        MIN_AUDIT_TOKENS <= token_count <= len(token_ids),
        f"`limit={token_count}` must be from {MIN_AUDIT_TOKENS} to {len(token_ids):,} tokens",
    )
    require(
        max_positions >= MAX_CHAT_LENGTH,
        f"this benchmark needs a context length of {MAX_CHAT_LENGTH} tokens, but the model has {max_positions}",
    )
    token_ids = token_ids[:token_count]
    chats = _create_chats(tokenizer, token_ids, seed)
    chat_template = tokenizer.chat_template or DEFAULT_CHAT_TEMPLATE
    hf_model = engine.checkpoint.load_model(engine.device.dtype).to(engine.device.name)

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)

        log.info("Timing plain text.")
        (directory / "text.txt").write_text(tokenizer.decode(token_ids), "utf-8")
        chunks = [list(chunk) for chunk in batched(token_ids, int(min(BASELINE_CHUNK_LENGTH, max_positions)))]
        text_baselines: Methods = {
            "transformers": _create_transformers_baseline(hf_model, chunks),
            "audit of windows": partial(_run_new_audit, engine, _create_window_examples(token_ids), directory),
        }
        text_result = _measure_sources(engine, Sources(directory / "text.txt"), text_baselines, repeats, directory)

        log.info("Timing chats.")
        (directory / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
        (directory / "template").write_text(chat_template, "utf-8")
        chat_sources = Sources(directory / "chats.jsonl", chat_template=directory / "template")
        rendered_chats = tokenizer.apply_chat_template(chats, chat_template=chat_template)["input_ids"]
        chat_baselines = {"transformers": _create_transformers_baseline(hf_model, rendered_chats)}
        chat_result = _measure_sources(engine, chat_sources, chat_baselines, repeats, directory)
    return {**get_model_settings(engine), "texts": {"plain text": text_result, "chats": chat_result}}


def _measure_sources(
    engine: Engine, sources: Sources, baselines: Methods, repeats: int, directory: Path
) -> AuditTextResult:
    """Return the median tokens per second of an audit of `sources`, of each of `baselines`, and of the roofline.

    The methods alternate for `repeats` rounds, and write under `directory`.
    """
    plan = plan_audit(engine, sources, directory / "plan")
    methods: Methods = {"audit": partial(_run_new_audit, engine, sources, directory), **baselines}
    methods["audit"]()  # Loads the weights and compiles the kernels.
    rounds = [{name: measure_seconds(method) for name, method in methods.items()} for _ in range(repeats)]
    seconds_by_method = {name: median(timings[name] for timings in rounds) for name in methods}

    peak_throughput = _measure_peak_throughput(engine.device)
    stats = EngineStats.from_dict(plan["work"])
    seconds_by_method[ROOFLINE_KEY] = compute_roofline_seconds(
        engine.checkpoint.dimensions, engine.device, peak_throughput, stats
    )
    return {
        "tokens": plan["tokens"],
        "work": plan["work"],
        "tokens_a_second": {name: plan["tokens"] / seconds for name, seconds in seconds_by_method.items()},
    }


def _measure_peak_throughput(device: Device) -> PeakThroughput:
    """Return the peak FLOP/s and memory bandwidth of `device`, each the higher of two measurements."""
    return PeakThroughput(*map(max, measure_peak_throughput(device), measure_peak_throughput(device)))


def _create_chats(tokenizer: Any, token_ids: list[int], seed: int) -> list[list[dict[str, str]]]:
    """Split `token_ids` into single-exchange chats with one system prompt, whose total length is about the same."""
    rng = np.random.default_rng(seed)
    system_prompt = tokenizer.decode(token_ids[:SYSTEM_PROMPT_LENGTH])
    chats: list[list[dict[str, str]]] = []
    user_start = SYSTEM_PROMPT_LENGTH
    total_length = 0
    while total_length < len(token_ids):
        assistant_start = user_start + int(rng.integers(*USER_LENGTH_RANGE))
        end = assistant_start + int(rng.integers(*ASSISTANT_LENGTH_RANGE))
        chats.append(
            [
                {"role": "system", "content": system_prompt},
                {"role": "user", "content": tokenizer.decode(token_ids[user_start:assistant_start])},
                {"role": "assistant", "content": tokenizer.decode(token_ids[assistant_start:end])},
            ]
        )
        total_length += SYSTEM_PROMPT_LENGTH + end - user_start
        user_start = end
    return chats


def _create_window_examples(token_ids: list[int]) -> Examples:
    """Split `token_ids` as `data build` does: into consecutive suffixes, each with a prefix of the same length."""
    windows = np.lib.stride_tricks.sliding_window_view(token_ids, 2 * DEFAULT_SUFFIX_LENGTH)[::DEFAULT_SUFFIX_LENGTH]
    return Examples.from_sequences(
        "windows", list(windows[:, :DEFAULT_SUFFIX_LENGTH]), list(windows[:, DEFAULT_SUFFIX_LENGTH:])
    )


def _run_new_audit(engine: Engine, text: Sources | Examples, parent_directory: Path) -> None:
    """Audit `text` in a new directory under `parent_directory`, so that no stored scores are reused."""
    run_audit(engine, text, tempfile.mkdtemp(dir=parent_directory))


def _create_transformers_baseline(hf_model: Any, sequences: list[list[int]]) -> Callable[[], None]:
    """Return a function that scores `sequences` with `hf_model`, sorted by length and at the fastest batch size."""
    sequences = sorted(sequences, key=len)
    max_batch_tokens = BASELINE_MAX_BATCH_TOKENS.get(hf_model.device.type, BASELINE_MAX_BATCH_TOKENS["cpu"])
    max_batch_size = max(1, max_batch_tokens // len(sequences[-1]))
    score_longest = partial(_score_with_transformers, hf_model, sequences[-max_batch_size:])
    score_longest(1)  # Warm-up.
    batch_sizes = [size for size in BASELINE_BATCH_SIZES if size <= max_batch_size]
    best_batch_size = min(batch_sizes, key=lambda size: measure_seconds(partial(score_longest, size)))
    return partial(_score_with_transformers, hf_model, sequences, best_batch_size)


def _score_with_transformers(hf_model: Any, sequences: list[list[int]], batch_size: int) -> None:
    """Compute and discard the log-probability and the top 10 tokens at each position of `sequences`."""
    import torch

    with torch.inference_mode():
        for batch in batched(sequences, batch_size):
            tensors = [torch.tensor(sequence) for sequence in batch]
            input_ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True).to(hf_model.device)
            logprobs = hf_model(input_ids, use_cache=False).logits.log_softmax(2, torch.float32)[:, :-1]
            logprobs.gather(2, input_ids[:, 1:, None]).cpu()
            logprobs.topk(10).indices.cpu()
