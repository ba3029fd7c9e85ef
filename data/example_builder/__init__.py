"""Builds examples, each a prefix and a suffix, from text, records and chats."""

from .builder import BuildSummary, build_examples
from .segmentation import Cutting
