"""The trie, its slot allocation and the deduplication of prefixes. No test needs a model."""

from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmextract.engine import unique_prefixes
from lmextract.engine.backend import ignore_progress
from lmextract.engine.constants import NO_SLOT
from lmextract.engine.metrics import StatsCollector
from lmextract.engine.trie import PrefixTrie, TokenBatch, find_free_slots

PREFIX = st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple)
SORTED_PREFIXES = st.sets(PREFIX, min_size=1, max_size=12).map(sorted)


def get_leaves(trie):
    """Return the last node of each sequence in `trie`. Their token ids are arbitrary."""
    return TokenBatch(trie.lengths, trie.lengths - 1, trie.slot_table)


def fork_and_allocate(nodes, parent_indices, slot_count):
    """Return one child of `nodes` for each of `parent_indices`, on free slots below `slot_count`."""
    children = nodes.create_children(parent_indices, parent_indices)
    children.assign_slots(find_free_slots(range(1, slot_count), children, []))
    return children


def get_paths(nodes):
    """Return the list of slots from the root to each of `nodes`."""
    return [slots[: position + 1].tolist() for slots, position in zip(nodes.slot_table, nodes.position, strict=True)]


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=3).map(tuple)), st.sets(st.integers(0, 9)))
def test_unique_prefixes_are_sorted_with_all_their_examples(prefixes, skip):
    with patch.object(unique_prefixes, "SORT_RUN_SIZE", 3):
        unique = unique_prefixes.UniquePrefixes.from_prefixes(prefixes, skip)
    expected = sorted({prefix for example_id, prefix in enumerate(prefixes) if example_id not in skip})
    assert [tuple(prefix) for prefix in unique.prefixes] == expected
    for prefix_index, prefix in enumerate(expected):
        example_ids = [index for index, other in enumerate(prefixes) if other == prefix and index not in skip]
        assert unique[prefix_index : prefix_index + 1].example_ids.tolist() == example_ids


@given(SORTED_PREFIXES)
def test_trie_gives_each_unique_path_one_slot(prefixes):
    trie = PrefixTrie(list(map(np.array, prefixes)), 9)
    nodes = trie[:]
    token_by_slot = dict(zip(nodes.slot.tolist(), nodes.token.tolist(), strict=True))
    unique_paths = {prefix[: end + 1] for prefix in prefixes for end in range(len(prefix))}
    assert list(token_by_slot) == list(range(1, len(unique_paths) + 1))
    assert [tuple(token_by_slot[slot] for slot in path) for path in get_paths(get_leaves(trie))] == prefixes
    assert all(path == sorted(path) for path in get_paths(nodes))


@given(SORTED_PREFIXES, st.integers(0, 999))
def test_slot_allocation_neither_reuses_a_live_slot_nor_leaks_one(prefixes, seed):
    generator = np.random.default_rng(seed)
    step_count = 12
    trie = PrefixTrie(list(map(np.array, prefixes)), 7 + step_count)
    nodes = get_leaves(trie)
    slot_count = 1 + len(trie) + 2 * step_count + 40  # Enough for the live paths, but not for all nodes ever created.
    for _ in range(step_count):
        parent_indices = np.sort(generator.choice(generator.integers(len(nodes), size=2), size=40))
        parent_paths = get_paths(nodes[parent_indices])
        nodes = fork_and_allocate(nodes, parent_indices, slot_count)
        assert [path[:-1] for path in get_paths(nodes)] == parent_paths
        assert len(set(nodes.slot) - {NO_SLOT} - {slot for path in parent_paths for slot in path}) == 40


@given(SORTED_PREFIXES, st.integers(1, 80), st.integers(0, 999))
def test_stats_collector_counts_a_shared_slot_once(prefixes, token_count, seed):
    parent_indices = np.sort(np.random.default_rng(seed).integers(len(prefixes), size=token_count))
    nodes = fork_and_allocate(get_leaves(PrefixTrie(list(map(np.array, prefixes)), 8)), parent_indices, 200)
    collector = StatsCollector(ignore_progress)
    collector.record_forward(nodes)
    stats = collector.flush(0)
    attended_slots = [slot for path in get_paths(nodes) for slot in path]
    assert stats.token_count == token_count
    assert stats.attention_pair_count == len(attended_slots)
    assert stats.slot_read_count == len(set(attended_slots))
