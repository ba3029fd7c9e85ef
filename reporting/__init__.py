"""Summaries, reports, exports and comparisons of finished runs, audits and probes."""

from .changes import Change, Comparison
from .comparison import compare
from .comparison_summary import format_comparison
from .export import export
from .loading import open_result
