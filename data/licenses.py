"""Examples for the demo, taken from the licenses of installed packages, which models have seen many times."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lmextract.engine import Checkpoint

from .examples import Examples

PACKAGES = ("transformers", "rich", "click", "psutil", "numba", "numpy")


def find_license_files() -> Iterator[Path]:
    """Yield the license files of `PACKAGES`. The first is the Apache License."""
    from importlib.metadata import files

    for package in PACKAGES:
        for file in sorted(files(package) or []):
            if file.name.startswith("LICENSE") and file.parts[0].endswith(".dist-info"):
                yield Path(file.locate())


def build_license_examples(checkpoint: Checkpoint, count: int, prefix_length: int, suffix_length: int) -> Examples:
    """Build up to `count` non-overlapping examples with distinct prefixes, in a fixed shuffled order.

    The licenses are tokenized for `checkpoint`, and cut into windows of `prefix_length + suffix_length` tokens.
    """
    window_length = prefix_length + suffix_length
    window_by_prefix: dict[tuple[int, ...], list[int]] = {}
    for path in find_license_files():
        if len(window_by_prefix) >= count:
            break
        token_ids = checkpoint.tokenizer.encode(path.read_text("utf-8"), add_special_tokens=False, verbose=False)
        for start in range(0, len(token_ids) - window_length + 1, window_length):
            window = token_ids[start : start + window_length]
            window_by_prefix.setdefault(tuple(window[:prefix_length]), window)
    windows = np.array(list(window_by_prefix.values())[:count], np.int32)
    windows = np.random.default_rng(0).permutation(windows)
    return Examples.from_sequences(
        "software licenses", list(windows[:, :prefix_length]), list(windows[:, prefix_length:])
    )
