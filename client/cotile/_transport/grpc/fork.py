"""Makes grpc's threads live with fork and with gevent."""

import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import cache

from cotile._transport.calls import Calls
from cotile_proto.errors import Error, Unsupported
from cotile_proto.v1.service_pb2 import PolicyRequest, Request

_LONGEST_HOLD = 0.5
#: The open streams, by their calls.
streams: "weakref.WeakSet[Calls]" = weakref.WeakSet()
#: For each thread that is forking: a count of the threads parked for it, and what lets them go.
_forks: dict[int, tuple[threading.Semaphore, threading.Event]] = {}


def _under_gevent() -> bool:
    return bool((monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("threading"))


@cache
def _gevent_owner() -> int:
    from grpc.experimental import gevent

    gevent.init_gevent()
    return os.getpid()


def suit_gevent() -> None:
    """Makes grpc yield under gevent. Otherwise a reader would wait inside it with every other greenlet stopped."""
    if _under_gevent() and _gevent_owner() != os.getpid():
        raise Unsupported(
            "grpc cannot be used in a child that was forked after it ran under gevent; "
            "patch or connect after the fork, or use the direct transport"
        )


def received(message: bytes) -> bytes:
    """A stream's deserializer: the one place where grpc's polling thread runs our code, and so can be parked."""
    if _forks:
        forks = list(_forks.values())
        for parked, _ in forks:
            parked.release()
        for _, over in forks:
            over.wait(20 * _LONGEST_HOLD)
    return message


def _park() -> None:
    """Holds grpc's polling threads in `received` until the fork is over.

    While a thread polls inside grpc, grpc skips its fork handlers, and the child shares its poller or aborts.
    """
    live = [calls for calls in list(streams) if not calls.lost]
    if live and not _under_gevent():
        parked, _ = _forks[threading.get_ident()] = threading.Semaphore(0), threading.Event()
        give_up = time.monotonic() + _LONGEST_HOLD
        for calls in live:
            with suppress(Error):
                calls.start(Request(policy=PolicyRequest()))  # Any answer will do.
        for _calls in live:
            parked.acquire(timeout=max(give_up - time.monotonic(), 0))


def _resume() -> None:
    if fork := _forks.pop(threading.get_ident(), None):
        fork[1].set()


os.register_at_fork(before=_park, after_in_parent=_resume, after_in_child=_forks.clear)
