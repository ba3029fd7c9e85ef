from itertools import accumulate, chain, pairwise
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmextract.data import Predictions
from lmextract.mia.ranking import Ranking, collect_top_guesses


@given(st.lists(st.lists(st.integers(0, 9), max_size=9), min_size=1, max_size=8))
def test_collect_top_guesses_gives_same_ranking_as_full_sort(score_blocks):
    scores = np.array(list(chain.from_iterable(score_blocks)), float)
    guesses = Predictions(np.arange(len(scores))[::-1], np.zeros((len(scores), 1)))
    offsets = accumulate(map(len, score_blocks), initial=0)
    blocks = [(guesses[start:end], scores[start:end]) for start, end in pairwise(offsets)]
    with patch("lmextract.mia.ranking.MAX_PREDICTIONS", 5):
        actual = Ranking.from_scores(*collect_top_guesses(blocks)).guesses.example_id.tolist()
    assert actual == [example_id for _, example_id in sorted(zip(-scores, guesses.example_id, strict=True))[:5]]
