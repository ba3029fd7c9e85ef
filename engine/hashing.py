"""Counter-based random numbers, which do not depend on the order in which they are requested."""

import hashlib

import numpy as np


def hash_prefix(prefix: np.ndarray, seed: int) -> np.uint64:
    """Return a random key for the tokens of `prefix` and `seed`, so that samples do not depend on the example's id."""
    digest = hashlib.blake2b(b"%d:" % seed + prefix.astype("<i4").tobytes(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def splitmix64(key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    """Return output number `counter` of the SplitMix64 generator that is seeded with `key`."""
    state = key + (counter.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
