"""Audits a model on examples: whether it reproduces each known suffix after its prefix."""

from .pipeline import audit_examples, plan_examples
