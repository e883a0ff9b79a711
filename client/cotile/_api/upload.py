"""Asks the daemon for something that needs a model, and supplies whatever of the model it lacks."""

import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from cotile._api.progress import Display
from cotile._transport.calls import Pending
from cotile._transport.link import Link
from cotile._transport.waiting import Waiter, finish
from cotile_proto.errors import LimitExceeded
from cotile_proto.ipc import packets
from cotile_proto.model_source import ModelSource
from cotile_proto.v1.service_pb2 import Reply, Request, UploadRequest

_PIECES_IN_FLIGHT = 4
#: The size of a piece that goes in shared memory.
_SHARED_BYTES = 2 << 20
_ROUNDS_FOR_EACH = 16
#: The daemon takes one file at a time from a client.
_uploading: "weakref.WeakKeyDictionary[Link, threading.RLock]" = weakref.WeakKeyDictionary()


def negotiate(
    link: Link,
    sources: Sequence[ModelSource],
    request: Callable[[], Request],
    waiter: Waiter,
    display: Display,
    progress: Callable[[str], object] | None = None,
    *,
    answered: Callable[[], object] = lambda: None,
) -> Reply:
    """Sends a request until the daemon has all its files, blocking the thread. Returns the last reply.

    `request` makes the request from the sources as they then stand. `answered` is called after each reply, and as a
    finalizer after one that Ctrl-C has kept the caller from waiting for.
    """

    def take(done: Pending) -> Reply:
        answered()
        return done.reply

    for _ in range(_ROUNDS_FOR_EACH * len(sources) or 1):
        if progress:
            reply = _followed(link, request(), waiter, progress)
        else:
            reply = finish(link.calls.start(request(), progress=display.stage, own=take).adopt(waiter, take))
        if not reply.HasField("need"):
            return reply
        source = sources[reply.need.source]
        if reply.need.names:
            display.stage("reading")
            source.add(list(reply.need.names))
        for digest in reply.need.digests:
            lock = _uploading.setdefault(link, threading.RLock())
            waiter.holding(lock, partial(_upload, link, source, digest, waiter, display))
    raise LimitExceeded("the daemon keeps dropping the model's files before it has them all; raise its max_store")


def _followed(link: Link, request: Request, waiter: Waiter, progress: Callable[[str], object]) -> Reply:
    """Calls `progress` on the caller's thread, where it may use the client, or raise and so cancel."""
    stages: queue.Queue[str | None] = queue.Queue()
    pending = link.calls.start(request, progress=stages.put)
    try:
        pending.when_done(lambda: stages.put(None))
        while (stage := _next(stages, waiter)) is not None:
            progress(stage)
    except BaseException:
        pending.cancel()
        raise
    return pending.outcome()


def _next(stages: "queue.Queue[str | None]", waiter: Waiter) -> str | None:
    """Waits for the next stage. It polls the waiter, because cotile.aio cancels by stopping that."""
    while (left := waiter.left()) != 0:
        with suppress(queue.Empty):
            return stages.get(timeout=min(left or 0.05, 0.05))
    raise waiter.passed()


def _upload(link: Link, source: ModelSource, digest: str, waiter: Waiter, display: Display) -> None:
    try:
        _send_pieces(link, source, digest, waiter, display)
    except BaseException:
        link.calls.post(Request(upload=UploadRequest()))  # The daemon drops what it has of the file.
        raise


def _send_pieces(link: Link, source: ModelSource, digest: str, waiter: Waiter, display: Display) -> None:
    sent: deque[Pending] = deque()
    shared = link.transport == "direct" and link.welcome.protocol >= 2
    for blob, offset, data in source.pieces(
        digest, _SHARED_BYTES if shared else min(1 << 20, link.calls.max_message // 2)
    ):
        display.stage("sending", offset, blob.size)
        piece = UploadRequest(blob=blob, offset=offset, data=b"" if shared else bytes(data))
        payload = packets.sealed(len(data), [(0, data)]) if shared else None
        try:
            sent.append(link.calls.start(Request(upload=piece), payload))
        finally:
            packets.close(payload)
        if len(sent) > _PIECES_IN_FLIGHT:
            finish(sent.popleft().result(waiter))
    for pending in sent:
        finish(pending.result(waiter))
