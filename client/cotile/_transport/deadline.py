"""Time-outs."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from cotile_proto.errors import Error, InvalidArgument, Timeout

T = TypeVar("T")

#: A longer time-out counts as none.
_LONGEST = 1e6


class Deadline:
    """The end of a time-out. With None there is no end."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, int | float | np.number) and timeout >= 0):
            raise InvalidArgument(f"a time-out is a number of seconds, or None, not {timeout!r}")
        self.timeout = None if timeout is None or timeout > _LONGEST else float(timeout)
        self._end = None if self.timeout is None else time.monotonic() + self.timeout

    def left(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0.0)

    def passed(self) -> Error:
        """The error to raise when no time is left."""
        return Timeout(f"there was no answer within the time-out of {self.timeout:g} s")

    def check(self) -> None:
        if self.left() == 0:
            raise self.passed()

    def acquire(self, lock: Any) -> None:
        left = self.left()
        if not lock.acquire(timeout=-1 if left is None else left):
            raise self.passed()

    def holding(self, lock: "threading.RLock", work: Callable[[], T]) -> T:
        """Calls `work` with the lock held.

        Ctrl-C can land just after the lock is acquired. So it is always released, which fails if it is not ours.
        """
        try:
            self.acquire(lock)
            return work()
        finally:
            try:  # noqa: SIM105 (Ctrl-C could land in `suppress` too)
                lock.release()
            except RuntimeError:
                pass
