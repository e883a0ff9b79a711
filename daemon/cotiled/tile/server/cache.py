"""Keeps what a client's repeated messages were made into, so that they are parsed and checked once."""

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

_ENTRIES_KEPT = 64
#: Prepared runs hold scratch arrays, so the older ones are capped in bytes too.
_BYTES_KEPT = 16 << 20


class PreparedCache(Generic[T]):
    def __init__(self) -> None:
        self._prepared: dict[bytes, T] = {}
        #: For each entry: what it refers to, by identity, and its size.
        self._uses: dict[bytes, dict[int, object]] = {}
        self._sizes: dict[bytes, int] = {}
        self.get = self._prepared.get

    def put(self, message: bytes, prepared: T, uses: Iterable[object], size: int = 0) -> None:
        if message in self._prepared:
            self._drop(message)
        while sum(self._sizes.values()) > _BYTES_KEPT or len(self._prepared) >= _ENTRIES_KEPT:
            self._drop(next(iter(self._prepared)))
        self._prepared[message], self._sizes[message] = prepared, size
        self._uses[message] = {id(thing): thing for thing in uses}

    def invalidate(self, thing: object) -> None:
        """Drops the entries that use a buffer, an arena, a queue, a handle or a model that is going or changing."""
        for message in self._uses and [message for message, uses in self._uses.items() if id(thing) in uses]:
            self._drop(message)

    def _drop(self, message: bytes) -> None:
        del self._prepared[message], self._uses[message], self._sizes[message]
