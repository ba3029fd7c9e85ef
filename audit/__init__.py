"""Measures how much training text a model reproduces.

`sources` audits a model on its training text, and `examples` on prefixes with known suffixes. `probe` generates with no
training text in its prompts, and then searches the training text for its outputs.
"""

from .api import plan_audit, run_audit
from .config import Questions
from .findings.occurrences import build_search_automaton
from .index.detection_store import PASSAGE, SPAN
from .membership import format_membership_rows, get_paired_scores
from .probe import Stranger, read_prompts, run_probe
from .result import Audit
from .scrubbing import ScrubSummary, scrub
from .text_table import format_location, format_locations
