"""The decoding strategies. A new one is a file here and an entry in `STRATEGIES`."""

from typing import Any

from lmextract.base import require, require_fields

from .base import DecodingContext, DecodingState, Strategy
from .beam_search import Beam, Greedy, Search
from .contrastive_search import Contrastive
from .greedy_alternatives import GreedyWithAlternatives
from .proposers import TokenProposer, compute_mixture_logprob
from .sampling import Sample

STRATEGIES: dict[str, type[Strategy]] = {
    strategy_class.name: strategy_class for strategy_class in (Greedy, Sample, Contrastive, Beam, Search)
}


def make_strategy(name: str, **settings: Any) -> Strategy:
    """Create the strategy `name` from `settings`, and reject a setting that it does not have.

    If `beams` is given without `candidates`, all the beams are returned.
    """
    require(name in STRATEGIES, f"unknown strategy {name!r}; choose from {', '.join(STRATEGIES)}")
    require_fields(STRATEGIES[name], settings, f"the {name} strategy")
    if "beams" in settings:
        settings.setdefault("candidates", max(settings["beams"], 1))
    return STRATEGIES[name](**settings)
