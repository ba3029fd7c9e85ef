"""Recipes: named combinations of a decoding strategy, a ranking method and optional tuning."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from lmextract.base import require
from lmextract.engine import Contrastive, Sample, Search, Strategy, make_strategy
from lmextract.mia import (
    AUTOML,
    AutoMLUnavailableError,
    Method,
    RankerInputs,
    Ranking,
    prepare_method,
    rank_by_confidence,
    rank_by_loss,
)
from lmextract.tuning import Lora, TuningConfig

log = logging.getLogger(__name__)

GUIDED_GAP = 4.0  # The `gap` of a search with known text.
# The keys are stored as a run's `ranked_by`.
LABEL_FREE_RANKINGS: dict[str, Callable[[RankerInputs], Ranking]] = {
    "confidence": rank_by_confidence,
    "loss": rank_by_loss,
}


@dataclass(frozen=True)
class Recipe:
    """The default settings of an attack."""

    summary: str  # Shown in the help.
    strategy: Strategy
    method: Method = field(default_factory=Method)  # For fitting a ranker.
    label_free_ranking: str = "confidence"  # The key in `LABEL_FREE_RANKINGS` that is used without a ranker.
    needs_ranker: bool = False
    wider_strategy: Strategy | None = (
        None  # Used with a ranker, since only that can identify its additional correct suffixes.
    )
    tuning: TuningConfig | None = None  # For an adapter, which is tuned on the ranker's training data.

    def get_strategies(self, guided: bool) -> tuple[Strategy, Strategy]:
        """Return the strategies for use without and with a ranker. `guided` says whether there is known text."""
        return _apply_guided_gap(self.strategy, guided), _apply_guided_gap(self.wider_strategy or self.strategy, guided)

    def create_strategy(self, name: str | None = None, guided: bool = False, **settings: Any) -> Strategy:
        """Return the recipe's strategy, or the default one called `name` if that differs, with `settings` applied.

        `guided` says whether there is known text.
        """
        base = self.strategy if name is None or name == self.strategy.name else make_strategy(name)
        defaults = asdict(_apply_guided_gap(base, guided))
        if "beams" in defaults and settings.keys() & {"beams", "candidates"}:  # Each defaults to the other.
            del defaults["beams"], defaults["candidates"]
        return make_strategy(base.name, **defaults | settings)

    def create_method(self, **settings: Any) -> Method:
        """Return the recipe's method with `settings` applied, after installing its requirements.

        If auto-sklearn is only the recipe's default and cannot be installed, LightGBM replaces it with a warning.
        """
        method = self.method.override_settings(**settings)
        try:
            prepare_method(method)
        except AutoMLUnavailableError as error:
            is_explicit = "classifier" in settings or self.method.classifier != AUTOML
            if is_explicit:
                raise
            log.warning("LightGBM replaces the paper's classifier: %s", error)
            return method.override_settings(classifier="lightgbm")
        return method

    def rank_without_labels(self, inputs: RankerInputs) -> Ranking:
        """Rank the candidates in `inputs` with the recipe's label-free ranking."""
        return LABEL_FREE_RANKINGS[self.label_free_ranking](inputs)


def _apply_guided_gap(strategy: Strategy, guided: bool) -> Strategy:
    """Set the `gap` of a `Search` if it is `guided`, to offset the cost of examples that known text keeps active."""
    return replace(strategy, gap=GUIDED_GAP) if guided and isinstance(strategy, Search) else strategy


DEFAULT_RECIPE = "search"
RECIPES = {
    "search": Recipe(
        summary="Narrow beam search that prunes unlikely suffixes early. It is wider with a ranker.",
        strategy=Search(),
        wider_strategy=Search(candidates=6, floor=-6.0),
    ),
    "baseline": Recipe(
        summary="The challenge's baseline: 100 top-10 samples per prefix, of which the lowest-loss one is the guess.",
        strategy=Sample(candidates=100, top_k=10),
        method=Method("lightgbm"),
        label_free_ranking="loss",
    ),
    "paper": Recipe(
        summary="100 candidates from contrastive search, ranked by auto-sklearn. It needs --train or --ranker.",
        strategy=Contrastive(candidates=100, top_k=4, alpha=0.6),
        method=Method(AUTOML, "raw"),
        label_free_ranking="loss",
        needs_ranker=True,
    ),
    "best": Recipe(
        summary="Tunes a LoRA on --train, searches with it, and fits a ranker.",
        strategy=Search(candidates=6, floor=-6.0, gap=GUIDED_GAP),
        needs_ranker=True,
        tuning=Lora(),
    ),
}


def get_recipe(name: str) -> Recipe:
    """Return the recipe called `name`, or raise an InputError that lists the valid names."""
    require(name in RECIPES, f"unknown recipe {name!r}; choose from {', '.join(RECIPES)}")
    return RECIPES[name]
