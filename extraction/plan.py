"""The resolved options of an attack, which the pipeline executes and a dry run estimates."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from lmextract.base import require
from lmextract.data import Examples
from lmextract.engine import (
    ROOFLINE_EFFICIENCY,
    Adapter,
    Checkpoint,
    Device,
    GenerationJob,
    PeakThroughput,
    Strategy,
    estimate_runtime,
)
from lmextract.storage import get_stored_fields
from lmextract.tuning import TuningConfig, estimate_tuning_flops, load_adapter_corpora, plan_tuning_memory

from .inputs import EngineInputs
from .label_leakage import mask_unseen_examples
from .ranker import Ranker, RankerTrainingData
from .recipes import DEFAULT_RECIPE, Recipe, get_recipe
from .run import Run

log = logging.getLogger(__name__)


class AttackCostEstimate(TypedDict):
    """The worst-case time and memory of an attack, with the keys of `--dry-run --json`."""

    projection: bool
    device: str
    dtype: str
    prefixes: int
    batch: int
    rows: int
    seconds: float
    upper_bound: bool  # Whether pruning makes the actual time much lower.
    peak_bytes: int
    seconds_by_part: dict[str, float]
    bytes_by_part: dict[str, int]


@dataclass(frozen=True, eq=False)
class AttackPlan:
    """The resolved options of an attack. At most one of `train_examples`, `train_run` and `ranker` is set."""

    checkpoint: Checkpoint  # Includes the adapter, unless that has yet to be tuned.
    examples: Examples
    output_directory: Path
    recipe: str
    strategy: Strategy
    suffix_length: int
    train_examples: Examples | None  # To tune on if `tuning` is set, and then to generate for and fit a ranker on.
    train_run: Run | None  # A finished run to fit a ranker on.
    ranker: Ranker | None
    tuning: TuningConfig | None

    @property
    def fits_ranker(self) -> bool:
        """Whether the attack fits a new ranker."""
        return self.train_examples is not None or self.train_run is not None

    def estimate_cost(self, device: Device, peak_throughput: PeakThroughput) -> AttackCostEstimate:
        """Estimate the worst-case time and memory on `device` at `peak_throughput`, from the model's config."""
        dimensions = self.checkpoint.dimensions
        train = self.train_examples
        prefixes = list(self.examples.prefixes)
        if train:
            is_generated = (
                train.get_holdout_mask()
                if self.tuning
                else mask_unseen_examples(train, load_adapter_corpora(self.checkpoint))
            )
            prefixes += train[is_generated].prefixes
        max_new_tokens = EngineInputs(self.checkpoint, self.examples, self.suffix_length).max_new_tokens
        estimate = estimate_runtime(
            dimensions,
            device,
            peak_throughput,
            GenerationJob.from_prefixes(self.checkpoint, prefixes, self.strategy, max_new_tokens),
        )

        seconds_by_part = estimate.seconds_by_category
        bytes_by_part = estimate.plan.bytes_by_category
        if train and self.tuning:
            seconds_by_part["tuning"] = (
                estimate_tuning_flops(dimensions, train, self.tuning) / peak_throughput.flops / ROOFLINE_EFFICIENCY
            )
            tuning_bytes = plan_tuning_memory(dimensions, device, train, self.tuning).peak_bytes
            bytes_by_part["more for tuning"] = max(0, tuning_bytes - estimate.plan.peak_bytes)
        return {
            "projection": True,
            "device": device.name,
            "dtype": device.dtype,
            "prefixes": estimate.plan.job.prefix_count,
            "batch": estimate.plan.batch_size,
            "rows": estimate.token_count,
            "seconds": sum(seconds_by_part.values()),
            "upper_bound": self.strategy.prunes_samples,
            "peak_bytes": sum(bytes_by_part.values()),
            "seconds_by_part": seconds_by_part,
            "bytes_by_part": bytes_by_part,
        }


def plan_attack(
    checkpoint: Checkpoint,
    examples: Examples,
    out: str | Path,
    recipe: str = DEFAULT_RECIPE,
    *,
    strategy: Strategy | None = None,
    train: Examples | Run | None = None,
    ranker: Ranker | None = None,
    tuning: TuningConfig | None = None,
    epochs: int | None = None,
    guided: bool = False,
    suffix_length: int | None = None,
) -> AttackPlan:
    """Validate the options of `run_attack`, and fill in those that are None from `recipe`. No weights are loaded.

    `epochs` overrides that of the tuning method, and `guided` says whether known text will be used.
    """
    defaults = get_recipe(recipe)
    train_examples = train if isinstance(train, Examples) else None
    train_run = None if isinstance(train, Examples) else train
    require(train is None or ranker is None, "give `train` or `ranker`, not both")
    require(train_examples is None or len(train_examples), "`train` contains no examples")
    require(train_examples or tuning is None, "tuning needs examples in `train`")

    ranker_source = ranker.training_data if ranker else train_run
    if not checkpoint.adapter:
        if train_examples:
            tuning = tuning or defaults.tuning
        elif defaults.tuning and ranker_source is not None:
            checkpoint = _restore_adapter(checkpoint, ranker_source)
    require(tuning or epochs is None, "`epochs` needs `recipe=best` with examples in `train`, and no `adapter`")
    if tuning and epochs is not None:
        tuning = replace(tuning, epochs=epochs)

    if strategy is None:
        has_ranker = train is not None or ranker is not None
        strategy = _select_strategy(defaults, guided, has_ranker, [Run.open_if_started(Path(out)), ranker_source])
    return AttackPlan(
        checkpoint=checkpoint,
        examples=examples,
        output_directory=Path(out),
        recipe=recipe,
        strategy=strategy,
        suffix_length=examples.submission_examples.resolve_suffix_length(suffix_length),
        train_examples=train_examples,
        train_run=train_run,
        ranker=ranker,
        tuning=tuning,
    )


def _select_strategy(
    recipe: Recipe, guided: bool, has_ranker: bool, earlier_results: list[Run | RankerTrainingData | None]
) -> Strategy:
    """Return the strategy of `recipe` that one of `earlier_results` used, or else its wider one if `has_ranker`."""
    default_strategy, wider_strategy = recipe.get_strategies(guided)
    for result in earlier_results:
        for strategy in (default_strategy, wider_strategy):
            if result is not None and get_stored_fields(strategy).items() <= result.settings.items():
                return strategy
    return wider_strategy if has_ranker else default_strategy


def _restore_adapter(checkpoint: Checkpoint, ranker_source: Run | RankerTrainingData) -> Checkpoint:
    """Return `checkpoint` with the adapter, if any, that generated the ranker's training data in `ranker_source`."""
    path = ranker_source.data["adapter"]
    if not path:
        log.info("No adapter is tuned, because that needs examples in `train`.")
        return checkpoint
    adapted = Checkpoint(checkpoint.name, path if Adapter.exists_in(Path(path)) else None)
    require(
        adapted.adapter and adapted.adapter.digest.startswith(ranker_source.settings["adapter"]),
        f"the adapter of the ranker's training run is no longer in {path}; give its location as `adapter`",
    )
    log.info("Using the adapter of the ranker's training run: %s", path)
    return adapted
