import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmextract.mia import SubstringIndex

STRINGS = st.text("ab", min_size=1, max_size=40)
STRING_LISTS = st.lists(STRINGS, min_size=1, max_size=5)


def encode_string(text):
    return np.array(list(map(ord, text)))


@given(STRING_LISTS, STRINGS, st.integers(0, 20), st.integers(1, 8))
def test_maximal_matches_equal_brute_force(texts, query, min_end, min_length):
    def is_match(start, end):
        return 0 <= start < end <= len(query) and any(query[start:end] in text for text in texts)

    expected = [
        [start, end]
        for end in range(min_end, len(query) + 1)
        for start in range(end - min_length + 1)
        if is_match(start, end) and not is_match(start - 1, end) and not is_match(start, end + 1)
    ]
    index = SubstringIndex(list(map(encode_string, texts)))
    assert index.find_maximal_matches(encode_string(query), min_end, min_length) == expected


@given(STRING_LISTS, STRINGS)
def test_occurrences_equal_brute_force(texts, query):
    index = SubstringIndex(list(map(encode_string, texts)))
    matches = [query[start:end] for start, end in index.find_maximal_matches(encode_string(query), 0, 1)]
    for substring in (query, *texts, *matches):
        expected = {
            (text_index, offset)
            for text_index, text in enumerate(texts)
            for offset in range(len(text))
            if text.startswith(substring, offset)
        }
        assert set(index.find_occurrences(encode_string(substring))) == expected
