"""A suffix array over reversed text, in which the positions that follow similar contexts are adjacent.

`text` is a token sequence with negative separators, and `positions` is its output of `sort_positions`. A *rank* is an
index into `positions`.
"""

import numba
import numpy as np

MAX_NEIGHBORS = 64  # The best-matching positions that are examined per context.
MAX_PROPOSALS = 4  # The distinct next tokens that are returned per context.


def sort_positions(text: np.ndarray, context_length: int) -> np.ndarray:
    """Sort the positions of `text` by their `context_length` preceding tokens, read backward, by prefix doubling.

    `context_length` must be a power of two.
    """
    ranks = np.roll(text, 1).astype(np.int64) + 1
    ranked_length = 1
    while 2 * ranked_length < context_length:
        ranks = np.unique(ranks << 32 | np.roll(ranks, ranked_length), return_inverse=True)[1]
        ranked_length *= 2
    # The last sort must be stable, or the order of equal contexts would depend on the machine.
    return np.argsort(ranks << 32 | np.roll(ranks, ranked_length), kind="stable").astype(np.int32)


@numba.njit(cache=True, nogil=True)
def find_continuations(
    text: np.ndarray,
    positions: np.ndarray,
    groups: np.ndarray,
    queries: np.ndarray,
    excluded_groups: np.ndarray,
    context_length: int,
) -> np.ndarray:
    """Find the tokens that follow the longest matches in `text` of each window of `context_length` in `queries`.

    `groups` has an entry per rank, and each row of `queries` skips those equal to its entry of `excluded_groups`.
    Return the five columns of `TokenProposals`, as [5, rows, windows, MAX_PROPOSALS].
    """
    columns = np.zeros((5, len(queries), queries.shape[1] - context_length + 1, MAX_PROPOSALS), np.int32)
    for row, window in np.ndindex(columns.shape[1:3]):
        context = queries[row, window : window + context_length]
        tokens = columns[0, row, window]
        match_lengths = columns[1, row, window]
        counts = columns[2, row, window]
        equal_counts = columns[3, row, window]
        mismatch_counts = columns[4, row, window]

        # Scan outward from the insertion point, always on the side with the longer match.
        upper_rank = _bisect_context(text, positions, context)
        lower_rank = upper_rank - 1
        upper_length = _count_matching_tokens(text, positions, upper_rank, context)
        lower_length = _count_matching_tokens(text, positions, lower_rank, context)
        neighbor_count = 0
        proposal_count = 0
        while neighbor_count < MAX_NEIGHBORS and (lower_length or upper_length):
            if lower_length > upper_length:
                rank = lower_rank
                length = lower_length
                lower_rank -= 1
                lower_length = _count_matching_tokens(text, positions, lower_rank, context)
            else:
                rank = upper_rank
                length = upper_length
                upper_rank += 1
                upper_length = _count_matching_tokens(text, positions, upper_rank, context)
            if groups[rank] == excluded_groups[row]:
                continue
            neighbor_count += 1

            token = text[positions[rank]]
            proposal = 0
            while proposal < proposal_count and tokens[proposal] != token:
                proposal += 1
            if proposal == MAX_PROPOSALS:
                continue
            if proposal == proposal_count:
                tokens[proposal] = token
                match_lengths[proposal] = length
                proposal_count += 1
            counts[proposal] += 1
            if length == match_lengths[proposal]:
                equal_count, mismatch_count = _compare_context(text, positions[rank], context)
                best_margin = equal_counts[proposal] - mismatch_counts[proposal]
                if counts[proposal] == 1 or equal_count - mismatch_count > best_margin:
                    equal_counts[proposal] = equal_count
                    mismatch_counts[proposal] = mismatch_count
    return columns


@numba.njit(cache=True, nogil=True)
def find_maximal_matches(
    text: np.ndarray, positions: np.ndarray, query: np.ndarray, min_end: int, min_length: int
) -> np.ndarray:
    """Return [matches, 2]: the start and end of each maximal substring of `query` that occurs in `text`.

    Substrings that are shorter than `min_length`, or end before `min_end`, are omitted. `positions` must be sorted by
    a context that is at least as long as any match.
    """
    matches = np.empty((len(query), 2), np.int64)
    match_count = 0
    end = max(min_end, min_length)
    while end <= len(query):
        rank = _bisect_context(text, positions, query[:end])
        lower_length = _count_matching_tokens(text, positions, rank - 1, query[:end])
        upper_length = _count_matching_tokens(text, positions, rank, query[:end])
        length = max(lower_length, upper_length)
        if length < min_length:
            end += min_length - length  # No match of `min_length` can end earlier.
            continue
        start = end - length
        position = positions[rank if upper_length > lower_length else rank - 1]
        while end < len(query) and text[position] == query[end]:
            end += 1
            position += 1
        if match_count and matches[match_count - 1, 0] == start:  # This occurrence extends the previous match.
            match_count -= 1
        matches[match_count, 0] = start
        matches[match_count, 1] = end
        match_count += 1
        end += 1
    return matches[:match_count]


@numba.njit(cache=True, nogil=True)
def find_occurrence_ends(text: np.ndarray, positions: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Return the position in `text` that follows each occurrence of `query`."""
    start_rank = _bisect_context(text, positions, query)
    end_rank = start_rank
    while _count_matching_tokens(text, positions, end_rank, query) == len(query):
        end_rank += 1
    return positions[start_rank:end_rank]


@numba.njit(cache=True, nogil=True)
def _compare_context(text: np.ndarray, position: int, context: np.ndarray) -> tuple[int, int]:
    """Count the equal and the unequal tokens between `context` and the document before `position`, read backward."""
    equal_count = 0
    distance = 0
    while distance < len(context) and min(text[position - 1 - distance], context[-1 - distance]) >= 0:
        equal_count += text[position - 1 - distance] == context[-1 - distance]
        distance += 1
    return equal_count, distance - equal_count


@numba.njit(cache=True, nogil=True)
def _bisect_context(text: np.ndarray, positions: np.ndarray, context: np.ndarray) -> int:
    """Return the lowest rank at which `context` could be inserted into the sorted `positions`."""
    low = 0
    high = len(positions)
    while low < high:
        middle = (low + high) // 2
        length = _count_matching_tokens(text, positions, middle, context)
        if length < len(context) and text[positions[middle] - 1 - length] < context[-1 - length]:
            low = middle + 1
        else:
            high = middle
    return low


@numba.njit(cache=True, nogil=True)
def _count_matching_tokens(text: np.ndarray, positions: np.ndarray, rank: int, context: np.ndarray) -> int:
    """Return how many final tokens of `context` precede `positions[rank]` in `text`, or 0 if `rank` is out of range."""
    if not 0 <= rank < len(positions):
        return 0
    length = 0
    while length < len(context) and text[positions[rank] - 1 - length] == context[-1 - length]:
        length += 1
    return length
