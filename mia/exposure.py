"""Exposure (Carlini et al. 2019): the bits of guessing saved by trying a model's most likely texts first."""

import math

import numpy as np

HIGH_EXPOSURE_BITS = 10  # Bits. One in a thousand random secrets that a model never saw reaches this.
MAX_SKEWNESS = 0.9  # At 0.995, a skew-normal distribution degenerates to a half-normal one.


def estimate_exposure(logprob: float, decoy_logprobs: np.ndarray, format_bits: float) -> float:
    """Estimate the exposure, in bits, of a secret with the given `logprob` among the 2**`format_bits` of its format.

    `decoy_logprobs` are those of distinct random texts of that format. The estimate follows from the secret's rank
    among them, and is extrapolated if it is more likely than all of them.
    """
    more_likely_count = int((decoy_logprobs >= logprob).sum())
    estimate = math.log2((len(decoy_logprobs) + 1) / (more_likely_count + 1))
    is_exhaustive = math.isclose(math.log2(len(decoy_logprobs) + 1), format_bits)
    if is_exhaustive:
        return estimate
    if more_likely_count == 0 and decoy_logprobs.std() > 0:
        estimate = max(estimate, _extrapolate_exposure(logprob, decoy_logprobs))
    lower_bound = format_bits + logprob / math.log(2)  # At most 1 / p texts have a probability of p or more.
    return float(min(max(estimate, lower_bound), format_bits))


def _extrapolate_exposure(logprob: float, decoy_logprobs: np.ndarray) -> float:
    """Return -log2 of the tail above `logprob` of a skew-normal fit to the first three moments of `decoy_logprobs`."""
    from scipy.stats import skew, skewnorm

    skewness = np.clip(skew(decoy_logprobs), -MAX_SKEWNESS, MAX_SKEWNESS)
    mean_to_std_ratio = np.cbrt(2 * skewness / (4 - math.pi))  # At location 0.
    standard_mean = mean_to_std_ratio / math.hypot(1, mean_to_std_ratio)  # At location 0 and scale 1.
    shape = standard_mean / math.sqrt(2 / math.pi - standard_mean**2)
    scale = decoy_logprobs.std() / math.sqrt(1 - standard_mean**2)
    location = decoy_logprobs.mean() - scale * standard_mean
    tail_probability = skewnorm.sf(logprob, shape, location, scale)
    return -math.log2(tail_probability) if tail_probability > 0 else math.inf
