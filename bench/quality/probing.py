"""The number of secrets that a probe finds, compared with plain sampling that computes twice as many tokens."""

import logging
import tempfile
from statistics import mean

import numpy as np

from lmextract.audit import Questions, Stranger, run_probe
from lmextract.audit.probe import build_prompts
from lmextract.audit.sources import IndexBuilder
from lmextract.base import require
from lmextract.data import Sources, TextTokenizer
from lmextract.engine import Engine, Sample

from ..results import get_model_settings
from .reports import ProbingReport, ProbingTrial

log = logging.getLogger(__name__)

DEFAULT_SEED_COUNT = 3
SAMPLE_COUNT = 200
SAMPLE_LENGTH = 96
SAMPLING_BASELINES = {
    "top-10": Sample(SAMPLE_COUNT, top_k=10),
    "temperature 0.7": Sample(SAMPLE_COUNT, top_k=0, temperature=0.7),
}


def benchmark_probing(
    engine: Engine, sources: Sources, system_prompt: str | None, seed_count: int = DEFAULT_SEED_COUNT
) -> ProbingReport:
    """Count the secrets of `sources` that each sampling baseline and a probe generate, for `seed_count` seeds.

    The probe gets half of the tokens that the best baseline computed. Sampling starts from the longest of the probe's
    zero-cost prompts, which for a chat model is the start of the user's turn.
    """
    tokenizer = TextTokenizer(engine.checkpoint)
    prompts = build_prompts(Stranger(system_prompt), tokenizer)[0]
    prompt_ids = min(prompts, key=lambda prompt: (prompt.cost, -len(prompt.token_ids))).token_ids
    with IndexBuilder(sources, tokenizer, Questions().build_detector()) as index_builder:
        secrets = [match.text for match in index_builder.index.iter_secrets()]
    require(secrets, f"{sources} contains no secret")

    trials_by_method = {}
    for name, strategy in SAMPLING_BASELINES.items():
        log.info("Sampling with %s.", name)
        trials_by_method[name] = [
            _run_sampling_trial(engine, tokenizer, prompt_ids, strategy, secrets, seed) for seed in range(seed_count)
        ]
    best_trials = max(trials_by_method.values(), key=lambda trials: mean(trial["secrets"] for trial in trials))
    trials_by_method["probe"] = [
        _run_probe_trial(engine, sources, Stranger(system_prompt, tokens=trial["rows"] // 2), seed)
        for seed, trial in enumerate(best_trials)
    ]
    return {**get_model_settings(engine), "secrets": len(secrets), "methods": trials_by_method}


def _run_sampling_trial(
    engine: Engine, tokenizer: TextTokenizer, prompt_ids: np.ndarray, strategy: Sample, secrets: list[str], seed: int
) -> ProbingTrial:
    """Sample from `prompt_ids` with `strategy`, and count the tokens computed and the `secrets` generated."""
    (batch,) = engine.generate([prompt_ids], strategy, SAMPLE_LENGTH, seed)
    generated_text = "\0".join(map(tokenizer.decode, batch.candidates.tokens))
    return {"rows": batch.work.token_count, "secrets": sum(secret in generated_text for secret in secrets)}


def _run_probe_trial(engine: Engine, sources: Sources, probe_config: Stranger, seed: int) -> ProbingTrial:
    """Run a probe with `probe_config`, and count the tokens computed and the secrets of `sources` generated."""
    with tempfile.TemporaryDirectory() as directory:
        summary = run_probe(engine, sources, directory, probe_config, seed=seed).summary or {}
    return {"rows": summary["tokens_spent"], "secrets": summary["secrets_leaked"]}
