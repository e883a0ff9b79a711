"""Keeps freed blocks for reuse, up to a cap. Pure bookkeeping: the caller frees what falls out."""

import functools
from collections.abc import Collection
from typing import Generic, TypeVar

Block = TypeVar("Block")

_SMALLEST = 4096


@functools.lru_cache(maxsize=256)
def size_class(size: int) -> int:
    """Eight classes to each doubling: a growing tensor reuses blocks, and at most an eighth is wasted."""
    step = max(_SMALLEST, 1 << max(size.bit_length() - 4, 0))
    return max(step, -(-size // step) * step)


class Pool(Generic[Block]):
    def __init__(self) -> None:
        self.size = 0
        #: The classes that were used longest ago come first.
        self._classes: dict[int, list[Block]] = {}

    def take(self, size: int, most: int) -> list[Block]:
        """Up to so many blocks of a class, from the one that came back last."""
        blocks = self._classes.get(size, [])
        taken = blocks[: -most - 1 : -1]
        del blocks[-most:]
        if not blocks:
            self._classes.pop(size, None)
        self.size -= size * len(taken)
        return taken

    def put(self, size: int, blocks: Collection[Block]) -> None:
        self._classes[size] = self._classes.pop(size, [])
        self._classes[size] += blocks
        self.size += size * len(blocks)

    def trim(self, cap: int) -> list[Block]:
        """Takes out, and returns, enough to get down to the cap."""
        dropped = []
        while self.size > cap and self._classes:
            dropped += self.take(next(iter(self._classes)), 1)
        return dropped
