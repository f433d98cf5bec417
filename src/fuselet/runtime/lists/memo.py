"""Remembers what was worked out for lists of a given signature."""

from __future__ import annotations

from typing import Generic, TypeVar

from fuselet.runtime.lists.walking import Walk

T = TypeVar("T")

_MOST_ENTRIES = 1024
_MOST_SIGNATURE_BYTES = 16 << 20


class Memo(Generic[T]):
    """What is kept grows with its signature, so their bytes bound it. A race may only lose an entry."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[bytes, T]] = {}
        self._bytes = 0

    def get(self, walk: Walk) -> T | None:
        entry = self._entries.get(walk.digest)
        return entry[1] if entry and entry[0] == walk.signature else None

    def put(self, walk: Walk, value: T) -> T:
        if len(self._entries) >= _MOST_ENTRIES or self._bytes > _MOST_SIGNATURE_BYTES:
            self._entries, self._bytes = {}, 0
        if walk.digest not in self._entries:
            self._bytes += len(walk.signature)
        self._entries[walk.digest] = walk.signature, value
        return value
