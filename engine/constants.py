"""Sizes and sentinels that the kernels share with the planner and the trie."""

NO_SLOT = 0  # Pads slot tables. It is never allocated to a token.
PACKED_HEADER_COLUMNS = 3  # A packed token batch has the columns token, position and slot before its slot table.
ATTENTION_TILE_SIZE = 16  # The GPU attention kernel reads the slot tables of this many rows together.
SCRATCH_BYTES = 64 * 10**6  # The torch kernels split their rows so that temporaries stay below this size.


def get_padded_batch_size(row_count: int) -> int:
    """Round `row_count` up to a batch size for which a CUDA graph is captured.

    The sizes are multiples of 64 up to 1,024. Above that, they are a sixteenth to an eighth of `row_count` apart.
    """
    step = max(64, 2 ** (row_count - 1).bit_length() // 16)
    return row_count + -row_count % step
