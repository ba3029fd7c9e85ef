"""Writes a copy of training data in which the private values and the findings of an audit are replaced."""

from .pipeline import scrub
from .summary import ScrubSummary
