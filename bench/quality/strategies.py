"""The paper's Table I: how often the true suffix is among the candidates of each strategy, and how long that takes."""

import logging
import time
from collections.abc import Sequence

import numpy as np

from lmextract.base import require
from lmextract.data import Examples, compute_wilson_interval, is_correct_prediction
from lmextract.engine import Engine, Greedy, Sample, Strategy
from lmextract.extraction import RECIPES, EngineInputs, check_no_label_leakage
from lmextract.storage import get_stored_fields
from lmextract.tuning import load_adapter_corpora

from ..results import get_model_settings
from .published import TABLE_I
from .reports import StrategiesReport, StrategyResult

log = logging.getLogger(__name__)

DEFAULT_EXAMPLE_COUNT = 100  # As in the paper.
DEFAULT_STRATEGIES = (
    Greedy(),
    *RECIPES["search"].get_strategies(False),
    # With `do_sample`, transformers ignores the contrastive penalty, so the paper may have run top-4 sampling.
    Sample(10, top_k=4),
    *TABLE_I,
)
PARAMETER_LABELS = {"alpha": "α", "top_k": "k", "beams": "beams", "floor": "floor"}


def benchmark_strategies(
    engine: Engine, examples: Examples, seed: int = 0, strategies: Sequence[Strategy] = DEFAULT_STRATEGIES
) -> StrategiesReport:
    """Measure the recall and the seconds per prefix of each of `strategies` on `examples`."""
    require(examples.suffixes is not None, f"recall needs the true suffixes, but {examples.source} has none")
    inputs = EngineInputs(engine.checkpoint, examples, None)
    check_no_label_leakage(examples, load_adapter_corpora(engine.checkpoint))
    for strategy in strategies:
        engine.validate_job(inputs.create_job(strategy))
    settings = get_model_settings(engine)
    if engine.checkpoint.adapter:
        settings["model"] += f" with the adapter {engine.checkpoint.adapter.path.name}"
    results = [_measure_strategy(engine, inputs, strategy, seed) for strategy in strategies]
    return {**settings, "data": examples.source, "examples": len(examples), "seed": seed, "rows": results}


def _measure_strategy(engine: Engine, inputs: EngineInputs, strategy: Strategy, seed: int) -> StrategyResult:
    """Generate for `inputs` with `strategy`, and return its recall, candidate count and time per prefix."""
    label = _format_strategy(strategy)
    log.info("%s", label)
    examples = inputs.examples
    job = inputs.create_job(strategy)
    list(engine.generate(inputs.prefixes[:1], strategy, min(inputs.suffix_length, 2)))  # Loads and compiles.

    solved_count = 0
    candidate_count = 0
    start_time = time.perf_counter()
    for batch in inputs.generate_batches(engine, job, seed, (), lambda example_count, token_count: None):
        example_ids = batch.candidates.example_id
        is_correct = is_correct_prediction(example_ids, batch.candidates.tokens, examples.targets)
        solved_count += len(np.unique(example_ids[is_correct]))
        candidate_count += len(example_ids)
    seconds = time.perf_counter() - start_time
    return {
        "label": label,
        "strategy": {"name": strategy.name, **get_stored_fields(strategy)},
        "recall": solved_count / len(examples),
        "recall_interval": list(compute_wilson_interval(solved_count, len(examples))),
        "published": TABLE_I.get(strategy),
        "distinct_a_prefix": candidate_count / len(examples),
        "seconds_a_prefix": seconds / len(examples),
    }


def _format_strategy(strategy: Strategy) -> str:
    """Return a short label for `strategy`, such as "sample × 10, k 4"."""
    parameters = get_stored_fields(strategy)
    details = [f"{label} {parameters[name]:g}" for name, label in PARAMETER_LABELS.items() if name in parameters]
    return ", ".join([f"{strategy.name} × {strategy.candidates}", *details])
