"""A seeded sample of a stream, in memory that does not grow with the stream."""

import hashlib
import heapq


class ReservoirSampler[Item]:
    """Keeps the `size` items whose keys have the largest seeded hashes, so the sample is independent of their order."""

    def __init__(self, size: int, seed: int) -> None:
        self.has_discarded = False  # The stream had more than `size` distinct keys.
        self._size = size
        self._salt = b"%d:" % seed
        self._hash_heap: list[bytes] = []
        self._items: dict[bytes, Item] = {}
        self._counts: dict[bytes, int] = {}

    def add_item(self, key: bytes, item: Item, count: int = 1) -> None:
        """Offer `count` copies of `item` to the sample. Items with an equal `key` are merged into the first."""
        key_hash = hashlib.sha256(self._salt + key).digest()
        if key_hash in self._counts:
            self._counts[key_hash] += count
            return
        self._items[key_hash] = item
        self._counts[key_hash] = count
        if len(self._hash_heap) < self._size:
            heapq.heappush(self._hash_heap, key_hash)
            return
        smallest_hash = heapq.heappushpop(self._hash_heap, key_hash)
        del self._items[smallest_hash]
        del self._counts[smallest_hash]
        self.has_discarded = True

    def get_items_in_input_order(self) -> list[tuple[Item, int]]:
        """Return each sampled item with its number of copies, in the order of the stream."""
        return list(zip(self._items.values(), self._counts.values(), strict=True))

    def get_shuffled_items(self) -> list[tuple[Item, int]]:
        """Return each sampled item with its number of copies, in a random order that the seed decides."""
        key_hashes = sorted(self._hash_heap, reverse=True)
        return [(self._items[key_hash], self._counts[key_hash]) for key_hash in key_hashes]
