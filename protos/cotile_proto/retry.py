"""The retry policy: whether an operation that met a loss is tried again, and when. Pure logic."""

from cotile_proto.errors import DeviceLost, Error, Unavailable

#: The errors after which an operation may be tried again: the loss of a worker, and of the daemon.
LOSSES = (DeviceLost, Unavailable)

#: The front attributes a crash to its request long before this. It bounds a worker that cannot start at all.
_MOST_LOST_WORKERS = 20
_RECONNECT_INTERVAL = 0.05


class RetryPolicy:
    """The retries of one operation. It waits `reconnect` seconds for a daemon that has gone."""

    def __init__(self, reconnect: float = 0.0) -> None:
        self._reconnect = reconnect
        self._lost_workers = 0
        self._give_up: float | None = None

    def delay_after(self, loss: Error, now: float) -> float:
        """Returns the seconds to wait before the next attempt, or raises if there is to be none."""
        if isinstance(loss, DeviceLost):
            self._lost_workers += 1
            self._give_up = None
            if self._lost_workers > _MOST_LOST_WORKERS:
                raise loss
            return 0.01 * (self._lost_workers - 1)
        if not self._reconnect:
            raise loss
        if self._give_up is None:
            self._give_up = now + self._reconnect
            return 0.0
        if now < self._give_up:
            return _RECONNECT_INTERVAL
        raise type(loss)(f"{loss}; it did not come back within {self._reconnect:g} s (COTILE_RECONNECT)") from None
