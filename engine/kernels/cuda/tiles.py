"""The attention metadata on a GPU: for each tile of adjacent rows, one list of all the slots that they attend to.

Rows are in depth-first order, so the rows that attend to a slot are consecutive. A tile lists the slot once, with that
range of rows, and the kernels load it once for all of them, whether it belongs to a prefix or to any other ancestor.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class TritonAttentionMetadata(NamedTuple):
    entries: Tensor  # [tiles, 4, capacity] the slot, its position, and the first and end row within the tile
    entry_counts: Tensor  # [tiles]
    positions: Tensor  # [rows] int32
    slots: Tensor  # [rows]


@triton.jit(do_not_specialize=["row_count", "table_stride", "capacity"])
def build_tile_lists_kernel(
    entries: tl.tensor,
    entry_counts: tl.tensor,
    positions: tl.tensor,
    slot_table: tl.tensor,
    row_count: tl.tensor,
    table_stride: tl.tensor,
    capacity: tl.tensor,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the distinct slots in each tile of `slot_table` to `entries`, and their number to `entry_counts`.

    One program handles one tile. It takes `BLOCK` positions at a time, and orders them by position and then by row.
    """
    tile = tl.program_id(0)
    entries += tile.to(tl.int64) * 4 * capacity
    cell = tl.arange(0, BLOCK * TILE)
    tile_row = cell % TILE
    row = tile * TILE + tile_row
    row_position = tl.load(positions + row, row < row_count, other=-1)
    previous_row_position = tl.load(positions + row - 1, (row < row_count) & (tile_row > 0), other=-1)
    next_row_position = tl.load(positions + row + 1, (row + 1 < row_count) & (tile_row + 1 < TILE), other=-1)

    entry_count = tl.zeros([], tl.int32)
    for start in range(0, tl.max(row_position).to(tl.int32) + 1, BLOCK):
        position = start + cell // TILE
        slot_pointer = slot_table + row * table_stride + position
        slot = tl.load(slot_pointer, position <= row_position, other=0)  # Slot 0 is padding.
        previous_row_slot = tl.load(slot_pointer - table_stride, position <= previous_row_position, other=0)
        next_row_slot = tl.load(slot_pointer + table_stride, position <= next_row_position, other=0)
        is_first_row = (slot != 0) & (slot != previous_row_slot)
        is_last_row = (slot != 0) & (slot != next_row_slot)
        entry = entries + entry_count + tl.cumsum(is_first_row.to(tl.int32), 0) - 1  # Equal for all rows of a slot.
        tl.store(entry, slot, is_first_row)
        tl.store(entry + capacity, position, is_first_row)
        tl.store(entry + 2 * capacity, tile_row, is_first_row)
        tl.store(entry + 3 * capacity, tile_row + 1, is_last_row)
        entry_count += tl.sum(is_first_row.to(tl.int32))
    tl.store(entry_counts + tile, entry_count)


@triton.jit
def load_entries(
    entries: tl.tensor,
    capacity: tl.tensor,
    start: tl.tensor,
    entry_count: tl.tensor,
    tile_row: tl.tensor,
    row_position: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load `BLOCK` of a tile's `entries` from `start`, and return their slots and their distances [rows, `BLOCK`].

    A distance is the number of positions by which the slot precedes `tile_row`, or −1 if that row does not see it.
    """
    index = start + tl.arange(0, BLOCK)
    mask = index < entry_count
    slot = tl.load(entries + index, mask, other=0)
    position = tl.load(entries + capacity + index, mask, other=0)
    first_row = tl.load(entries + 2 * capacity + index, mask, other=0)
    end_row = tl.load(entries + 3 * capacity + index, mask, other=0)
    is_visible = (first_row[None, :] <= tile_row[:, None]) & (tile_row[:, None] < end_row[None, :])
    return slot.to(tl.int64), tl.where(is_visible, row_position[:, None] - position[None, :], -1)
