"""`RunSearch` against brute force, on a simulated model that is given by a mask of its correct predictions."""

from itertools import groupby

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmextract.engine.server.protocol import Step
from lmextract.engine.server.run_search import RunSearch, SearchHints

TRUE_TOKEN = 1


def search_mask(is_argmax, hints, max_response_length=1000, mismatch_probability=0.0):
    """Return the mask of the positions that the search has found to match, and its number of requests."""
    requests = []

    def generate(start, count):
        requests.append(start)
        predictions = is_argmax[start : start + min(count, max_response_length)]
        # After a mismatch the context is false, so the later predictions are arbitrary.
        is_valid = np.append(True, np.logical_and.accumulate(predictions)[:-1])
        return [Step(int(token), {}) for token in np.where(is_valid, predictions, ~predictions)]

    def get_probabilities(steps, targets):
        return np.array([[1.0 if step.argmax_token == TRUE_TOKEN else mismatch_probability] for step in steps])

    steps = RunSearch([TRUE_TOKEN] * len(is_argmax), generate, get_probabilities).request_hinted_steps(hints)
    return np.array([step is not None and step.argmax_token == TRUE_TOKEN for step in steps]), len(requests)


def list_heavy_runs(is_argmax, weights):
    runs = [list(run) for matches, run in groupby(range(len(is_argmax)), is_argmax.__getitem__) if matches]
    return [run for run in runs if (weights[:, run].sum(axis=1) >= 1).any()]


@given(st.integers(0, 2**32), st.integers(1, 300), st.floats(0.2, 0.99), st.integers(1, 40))
def test_search_finds_exactly_the_heavy_runs(seed, length, accuracy, max_response_length):
    random = np.random.default_rng(seed)
    is_argmax = random.random(length) < accuracy
    weights = np.stack([np.full(length, 1 / 32), random.random(length) * (random.random(length) < 0.5) / 4])

    found, _ = search_mask(is_argmax, SearchHints([], weights), max_response_length)

    assert not (found & ~is_argmax).any()
    assert list_heavy_runs(found, weights) == list_heavy_runs(is_argmax, weights)


def test_search_for_passages_needs_one_request_per_25_tokens():
    is_argmax = np.random.default_rng(0).random(10_000) < 0.5
    _, request_count = search_mask(is_argmax, SearchHints([], np.full((1, len(is_argmax)), 1 / 32)))
    assert request_count < len(is_argmax) / 25


def test_reproduced_range_takes_one_request():
    found, request_count = search_mask(np.ones(100, bool), SearchHints([(10, 60)], np.zeros((0, 100))))
    assert (np.flatnonzero(found).tolist(), request_count) == (list(range(10, 60)), 1)


def test_range_is_followed_past_mismatches_until_sampling_is_ruled_out():
    is_argmax = np.arange(40) % 10 != 9
    hints = SearchHints([(0, 40)], np.zeros((0, 40)), min_probability=0.05)
    found, request_count = search_mask(is_argmax, hints, mismatch_probability=0.1)
    assert (np.flatnonzero(found).max(), request_count) == (18, 2)
