"""Utilities that all other packages share. This package imports none of them."""

from .arrays import (
    Columns,
    HashCounter,
    batch_by_weight,
    ceil_div,
    compute_group_sizes,
    compute_ranks_in_groups,
    count_common_prefix,
    hash_ngrams,
    mark_run_starts,
    split_range,
    stack_last_tokens,
)
from .atomic import atomic_write
from .errors import InputError, require, require_extra, require_fields, require_utf8, summarize_error, wrap_errors
from .progress import ProgressCallback, ProgressFactory, ignore_progress
from .resources import get_available_memory, reduce_gc_frequency, release_pages
from .virtualenvs import ensure_virtualenv, get_cache_directory, run_command
