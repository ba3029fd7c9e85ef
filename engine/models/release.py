"""Freeing a checkpoint's weights one tensor at a time."""

from typing import Any

from lmextract.base import release_pages


def release_tensors(*tensors: Any) -> None:
    """Return the memory pages of `tensors` to the operating system. The tensors must never be read again.

    A tensor that is memory-mapped from a checkpoint would otherwise stay resident until the whole file is unmapped.
    """
    for tensor in tensors:
        if tensor.is_contiguous():
            release_pages(tensor.data_ptr(), tensor.nbytes)
