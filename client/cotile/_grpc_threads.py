"""Makes grpc's threads live with fork and with gevent."""

import os
import sys
import threading
import time
from functools import cache

from cotile_proto.errors import Unsupported

_QUIET, _LONGEST_HOLD = 0.03, 0.5


def _under_gevent() -> bool:
    return bool((monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("threading"))


@cache
def _gevent_owner() -> int:
    from grpc.experimental import gevent

    gevent.init_gevent()
    return os.getpid()


def suit_gevent() -> None:
    """Or a reader, which is then a greenlet, would wait inside grpc with every other one stopped."""
    if _under_gevent() and _gevent_owner() != os.getpid():
        raise Unsupported(
            "grpc cannot be used in a child that was forked after it ran under gevent; "
            "patch or connect after the fork, or use the direct road"
        )


class _Traffic:
    """Holds our streams still for a fork.

    If a thread is inside grpc at that moment, grpc skips its fork handlers, and the child may abort.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._last = 0.0
        self._fork_over: threading.Event | None = None

    def wait_for_fork(self) -> None:
        self._last = time.monotonic()
        if over := self._fork_over:
            over.wait(2 * _LONGEST_HOLD)

    def hold(self) -> None:
        if not _under_gevent():
            self._fork_over = self._fork_over or threading.Event()
            give_up = time.monotonic() + _LONGEST_HOLD
            while (left := min(self._last + _QUIET, give_up) - time.monotonic()) > 0:
                time.sleep(left)

    def release(self) -> None:
        over, self._fork_over = self._fork_over, None
        if over:
            self._last = time.monotonic()
            over.set()


traffic = _Traffic()
os.register_at_fork(before=traffic.hold, after_in_parent=traffic.release, after_in_child=traffic.reset)
