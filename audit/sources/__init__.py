"""Audits a model on its training text: scores every token once, and finds what the model reproduces."""

from ..index.builder import IndexBuilder
from .pipeline import audit_sources, plan_sources
