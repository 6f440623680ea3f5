"""A cache that is bounded both by the number of its entries and by their size."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class LruCache(Generic[V]):
    def __init__(self, most_entries: int, most_bytes: int) -> None:
        self._entries: OrderedDict[Hashable, V] = OrderedDict()
        self._sizes: dict[Hashable, int] = {}
        self._most_entries, self._most_bytes = most_entries, most_bytes
        self._bytes = 0
        # Each statement calls the first two, so they are the dictionary's own methods.
        self.get = self._entries.get
        self.mark_used = self._entries.move_to_end
        self.values = self._entries.values

    def put(self, key: Hashable, value: V, size: int) -> list[V]:
        """`size` is an estimate in bytes. Gives the entries that were evicted or replaced."""
        entries = self._entries
        evicted = [self._remove(key)] if key in entries else []
        self._bytes += size
        while entries and (len(entries) >= self._most_entries or self._bytes > self._most_bytes):
            evicted.append(self._remove(next(iter(entries))))
        entries[key], self._sizes[key] = value, size
        return evicted

    def clear(self) -> None:
        self._entries.clear()
        self._sizes.clear()
        self._bytes = 0

    def _remove(self, key: Hashable) -> V:
        self._bytes -= self._sizes.pop(key)
        return self._entries.pop(key)
