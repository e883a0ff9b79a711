"""A device buffer."""

from collections.abc import Sequence

from cotile_proto.errors import DependencyFailed, Error
from cotiled.drivers.memory import Memory
from cotiled.tile.memory.quota import Quota
from cotiled.tile.scheduling.loop import unlocked
from cotiled.tile.scheduling.task import Task

_RANGES_KEPT = 256


class Buffer:
    def __init__(self, handle: int, size: int, memory: Memory, owner: Quota) -> None:
        self.handle, self.size, self.memory, self.owner = handle, size, memory, owner
        #: The unfinished work that names it.
        self.users: set[Task] = set()
        #: Once it is shared: the client of each handle to it, and its names.
        self.holders: list[Quota] = []
        self.names: list[str] = []
        #: Those of `users` that have yet to learn which of the other holders' work they follow.
        self.arriving: set[Task] = set()
        #: The ranges of bytes that a failed run may have half written. Replaced, never changed in place.
        self._poisoned: Sequence[tuple[int, int, Error]] = ()

    def is_poisoned(self) -> bool:
        return bool(self._poisoned)

    @unlocked
    def check_unpoisoned(self, start: int, end: int) -> None:
        for low, high, error in self._poisoned:
            if low < end and start < high:
                raise DependencyFailed(f"the run that was to fill this buffer failed; fill it again: {error}")

    def note_write(self, start: int, end: int, error: Error | None) -> None:
        """Notes how the latest attempt to fill these bytes ended. What an earlier one poisoned elsewhere stays so."""
        if start < end and (error or self._poisoned):
            others = [
                (first, last, cause)
                for low, high, cause in self._poisoned
                for first, last in ((low, min(high, start)), (max(low, end), high))
                if first < last
            ][-_RANGES_KEPT:]
            self._poisoned = [*others, (start, end, error)] if error else others
