"""The token trie and the KV cache slots of its nodes. It handles integers only, and needs no model or device.

A batch of nodes is always in depth-first order, so nodes that share a slot are adjacent.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmextract.base import Columns, mark_run_starts

from .constants import NO_SLOT, PACKED_HEADER_COLUMNS


@dataclass(frozen=True, eq=False)
class TokenBatch(Columns):
    """A batch of trie nodes for one forward pass. Each is one token, with the slots that it attends to."""

    token: np.ndarray
    position: np.ndarray
    slot_table: np.ndarray  # [nodes, max length] int32: the slots from the root to the node, whose own is at `position`

    @property
    def slot(self) -> np.ndarray:
        """The slot that each node's own keys and values go to."""
        return self.slot_table[np.arange(len(self.position)), self.position]

    @property
    def trimmed_slot_table(self) -> np.ndarray:
        """The slot table, without the columns beyond the largest position."""
        return self.slot_table[:, : self.position.max() + 1]

    def pack_for_transfer(self) -> np.ndarray:
        """Pack the tokens, positions, slots and trimmed slot table into one int32 array, for a single transfer."""
        slot_table = self.trimmed_slot_table
        packed = np.empty((len(slot_table), PACKED_HEADER_COLUMNS + slot_table.shape[1]), np.int32)
        packed[:, 0] = self.token
        packed[:, 1] = self.position
        packed[:, 2] = self.slot
        packed[:, PACKED_HEADER_COLUMNS:] = slot_table
        return packed

    def create_children(self, parent_indices: np.ndarray, tokens: np.ndarray) -> "TokenBatch":
        """Return the children that append `tokens` to the nodes at `parent_indices`. They have no slots yet."""
        return TokenBatch(tokens, self.position[parent_indices] + 1, self.slot_table[parent_indices])

    def assign_slots(self, slots: np.ndarray) -> None:
        """Assign the first of the free `slots` to the nodes, one each."""
        self.slot_table[np.arange(len(self.position)), self.position] = slots[: len(self.position)]


def find_free_slots(slots: range, nodes: TokenBatch, pinned_slots: np.ndarray) -> np.ndarray:
    """Return those of `slots` that are not `pinned_slots` and hold no ancestor of `nodes`, which have no slots yet.

    There are no reference counts, so no slot can leak. The result is ascending, which leaves the memory pages that a
    job does not need untouched.
    """
    parent_slots = nodes.slot_table[np.arange(len(nodes)), nodes.position - 1]
    live_slots = nodes.slot_table[
        mark_run_starts(parent_slots), : nodes.position.max(initial=0)
    ]  # Siblings share their path.
    is_free = np.ones(slots.stop, bool)
    is_free[pinned_slots] = False
    is_free[live_slots.astype(np.intp).ravel()] = False  # An intp index is three times as fast as an int32 one.
    return np.flatnonzero(is_free[slots.start :]) + slots.start


class PrefixTrie:
    """The trie of the sorted token sequences `prefixes`. Node i has slot i + 1, until `remap_slots` is called.

    The slot table has one row for each sequence, and at least `min_table_width` columns.
    """

    def __init__(self, prefixes: Sequence[np.ndarray], min_table_width: int = 0) -> None:
        self.lengths = np.array([len(prefix) for prefix in prefixes])
        tokens = np.full((len(prefixes), max(self.lengths.max(), min_table_width)), -1, np.int32)
        is_token = np.arange(tokens.shape[1]) < self.lengths[:, None]
        tokens[is_token] = np.concatenate(prefixes)

        is_new_node = is_token.copy()  # A token is a new node unless the previous sequence has the same path to it.
        is_new_node[1:] &= np.logical_or.accumulate(tokens[1:] != tokens[:-1], axis=1)
        self._node_sequences, self.node_positions = np.nonzero(is_new_node)
        self.node_tokens = tokens[is_new_node]
        slots = np.where(is_new_node, is_new_node.cumsum().reshape(is_new_node.shape), NO_SLOT)
        self.slot_table = np.where(is_token, np.maximum.accumulate(slots, axis=0), NO_SLOT).astype(np.int32)

    def __len__(self) -> int:
        """Return the number of nodes."""
        return len(self.node_tokens)

    def __getitem__(self, nodes: slice) -> TokenBatch:
        """Return a slice of the nodes as a token batch. A parent always precedes its children."""
        return TokenBatch(
            self.node_tokens[nodes], self.node_positions[nodes], self.slot_table[self._node_sequences[nodes]]
        )

    def remap_slots(self, slots: np.ndarray) -> None:
        """Give node i the slot `slots[i]`."""
        self.slot_table = np.append(NO_SLOT, slots[: len(self)]).astype(np.int32)[self.slot_table]
