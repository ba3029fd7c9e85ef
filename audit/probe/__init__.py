"""The probe, which measures what an attacker without the training text can extract from a model."""

from .config import Stranger
from .pipeline import run_probe
from .prompts import Prompt, build_prompts, read_prompts
from .search import BestFirstSearch
from .shards import ROUNDS_DIRECTORY, read_expansions
