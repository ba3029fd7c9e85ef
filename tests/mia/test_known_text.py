import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import oracles
from lmextract.data import Corpus, Examples
from lmextract.mia import KnownText, rank_by_confidence
from synthetic import make_candidates, make_known_text, make_ranker_inputs

SEQUENCES = st.lists(st.integers(0, 3), min_size=1, max_size=12)


def get_match_lengths(known: KnownText, context):
    """Map each token that `known` proposes after `context` to its match length, in the order of the proposals."""
    proposals = known.match_prefixes([np.array(context)]).proposals[0]
    pairs = zip(proposals.tokens.tolist(), proposals.match_lengths.tolist(), strict=True)
    return {token: length for token, length in pairs if length}


@given(st.lists(SEQUENCES, min_size=1, max_size=5), SEQUENCES)
def test_proposals_match_brute_force(documents, context):
    assert get_match_lengths(make_known_text(documents), context) == oracles.find_longest_matches(documents, context)


@pytest.mark.parametrize("seed", range(5))
def test_proposals_start_with_longest_match_in_repetitive_text(seed):
    rng = np.random.default_rng(seed)
    documents = np.tile(rng.integers(3, size=100), (40, 1))
    documents[rng.random(documents.shape) < 0.02] = 3
    known = make_known_text(documents)
    for document, end in zip(documents[:8], rng.integers(1, 100, size=8), strict=True):
        actual = get_match_lengths(known, document[:end])
        expected = oracles.find_longest_matches(documents.tolist(), document[:end].tolist())
        assert next(iter(actual.values())) == max(expected.values()) == min(end, 64)
        assert actual.items() <= expected.items()


def test_proposal_weight_is_lower_after_mismatch_than_at_document_start():
    proposals = make_known_text([[3, 4, 5, 7], [1, 9, 3, 4, 5, 8]]).match_prefixes([np.arange(6)]).proposals[0]
    counts = np.column_stack([proposals.match_lengths, proposals.equal_counts, proposals.mismatch_counts])
    counts_by_token = dict(zip(proposals.tokens.tolist(), counts.tolist(), strict=True))
    assert counts_by_token[7] == [3, 3, 0]
    assert counts_by_token[8] == [3, 4, 1]
    assert proposals.tokens[proposals.compute_weights(0).argmax()] == 7


def test_leave_one_out_hides_all_documents_with_same_prefix():
    prefixes = [np.array([1, 2])] * 100 + [np.array([5, 2])]
    suffixes = [np.array([3, 9 + index]) for index in range(100)] + [np.array([4])]
    known = KnownText(Corpus.from_examples(Examples.from_sequences("known", prefixes, suffixes)))
    assert get_match_lengths(known, [1, 2])[3] == 2
    assert get_match_lengths(known.enable_leave_one_out(), [1, 2]) == {4: 1}


def test_predict_suffixes_chains_documents_in_order_of_confidence():
    known = make_known_text([range(10, 30), range(24, 40), [7, 8, 1], [7, 8, 2]])
    guesses = known.predict_suffixes([np.array([7, 8]), np.array([99]), np.arange(10, 26)], 8)
    assert guesses.example_id.tolist() == [2, 0, 1]
    assert guesses.tokens[0].tolist() == list(range(26, 34))


def test_known_text_promotes_matching_candidate_of_unguided_run():
    table = make_candidates([0, 0], [[-0.1, -0.1, -0.1], [-3, -0.1, -0.1]], tokens=[[1, 2, 3], [4, 5, 6]])
    prefixes = [range(50, 90)]
    known = make_known_text([[*range(50, 90), 4, 5, 6]])
    assert rank_by_confidence(make_ranker_inputs(table, prefixes)).guesses.tokens[0].tolist() == [1, 2, 3]
    assert rank_by_confidence(make_ranker_inputs(table, prefixes, known=known)).guesses.tokens[0].tolist() == [4, 5, 6]
