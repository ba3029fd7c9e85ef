"""The extraction challenge: from prefixes to a ranked submission and its score."""

from .evaluation import Evaluation, assess_run, drop_any_guess_metric, evaluate_ranking, format_evaluation
from .generation import generate
from .inputs import EngineInputs
from .label_leakage import check_no_label_leakage
from .overlap import Overlap
from .pipeline import run_attack, run_plan
from .plan import AttackPlan, plan_attack
from .ranker import Ranker, RankerTrainingData
from .ranking import adapt_method_to_run, fit, load_or_compute_ranking, rank
from .recipes import DEFAULT_RECIPE, RECIPES, Recipe, get_recipe
from .run import Run
from .shards import build_shard
