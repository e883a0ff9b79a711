"""Asks the daemon for something that needs a model, and supplies whatever of the model it lacks."""

import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from cotile._api.progress import Display
from cotile._transport.calls import Deadline, Pending
from cotile._transport.link import Link
from cotile_proto.errors import LimitExceeded
from cotile_proto.model_source import ModelSource
from cotile_proto.v1.service_pb2 import Reply, Request, UploadRequest

_PIECES_IN_FLIGHT = 8
_ROUNDS_FOR_EACH = 16
#: The daemon takes one file at a time from a client.
_turns: "weakref.WeakKeyDictionary[Link, threading.Lock]" = weakref.WeakKeyDictionary()


def negotiate(
    link: Link,
    origins: Sequence[ModelSource],
    request: Callable[[], Request],
    deadline: Deadline,
    display: Display,
    progress: Callable[[str], object] | None = None,
) -> Reply:
    """`request` makes the request from the origins' sources as they then stand."""
    for _ in range(_ROUNDS_FOR_EACH * len(origins) or 1):
        if progress:
            reply = _followed(link, request(), deadline, progress)
        else:
            reply = link.calls.start(request(), progress=display.stage).result(deadline)
        if not reply.HasField("need"):
            return reply
        origin = origins[reply.need.source]
        if reply.need.names:
            display.stage("reading")
            origin.add(list(reply.need.names))
        for digest in reply.need.digests:
            deadline.acquire(turn := _turns.setdefault(link, threading.Lock()))
            try:
                _upload(link, origin, digest, deadline, display)
            finally:
                turn.release()
    raise LimitExceeded("the daemon keeps dropping the model's files before it has them all; raise its max_store")


def _followed(link: Link, request: Request, deadline: Deadline, progress: Callable[[str], object]) -> Reply:
    """Calls `progress` on the caller's thread, where it may use the client, or raise and so cancel."""
    stages: queue.Queue[str | None] = queue.Queue()
    pending = link.calls.start(request, progress=stages.put)
    try:
        pending.when_done(lambda: stages.put(None))
        while (stage := _next(stages, deadline)) is not None:
            progress(stage)
    except BaseException:
        pending.abandon()
        raise
    return pending.outcome()


def _next(stages: "queue.Queue[str | None]", deadline: Deadline) -> str | None:
    """It looks at the deadline again and again, because cotile.aio cancels by ending it early."""
    while (left := deadline.left()) != 0:
        with suppress(queue.Empty):
            return stages.get(timeout=min(left or 0.05, 0.05))
    raise deadline.passed()


def _upload(link: Link, origin: ModelSource, digest: str, deadline: Deadline, display: Display) -> None:
    sent: deque[Pending] = deque()
    step = min(1 << 20, link.calls.max_message // 2)
    for blob, offset, data in origin.pieces(digest):
        display.stage("sending", offset, blob.size)
        for start in range(0, len(data) or 1, step):
            piece = UploadRequest(blob=blob, offset=offset + start, data=data[start : start + step])
            sent.append(link.calls.start(Request(upload=piece)))
            if len(sent) > _PIECES_IN_FLIGHT:
                sent.popleft().result(deadline)
    for pending in sent:
        pending.result(deadline)
