"""Plain runs on the direct transport.

Each run in flight has a lane: a socket to the worker, with an arena. So the caller waits for its own answer,
with no other thread between, and it cancels the run by closing the socket.
"""

import copy
import itertools
import os
import select
import socket
from collections.abc import Hashable, Mapping
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

import numpy as np

from cotile._transport.direct.arenas import Arena, ArenaPool
from cotile._transport.direct.socket import read_payload
from cotile._transport.direct.template import ArenaLayout, RequestTemplate, template_key
from cotile._transport.encoding import decode_outputs
from cotile._transport.waiting import Waiter
from cotile._transport.worker import WORKER_GONE, RunSpec, WorkerConnection
from cotile_proto.errors import DeviceLost, Error, from_failure
from cotile_proto.ipc import packets
from cotile_proto.ipc.descriptors import OutOfDescriptors
from cotile_proto.tensors import codec, dtypes
from cotile_proto.v1.service_pb2 import Cancel, Reply, Request

#: After so many answers in a row that came within this time, the next is polled for, for as long. On a
#: busy machine such streaks are rare.
_STREAK, _SPIN = 4, 0.00015
_NO_PAYLOAD = np.empty(0, np.uint8)
#: How long a lane that has ended waits to hear why.
_NOTICE_SECONDS = 0.1


class Reclaimed(Exception):
    """The run did not begin, because it named an arena that the worker had just reclaimed."""


class Lane:
    """A socket to the worker for one run at a time."""

    def __init__(self, worker: WorkerConnection, arenas: ArenaPool, sock: socket.socket) -> None:
        self._worker, self._arenas, self.socket = worker, arenas, sock
        self._poller, self._buffer = select.poll(), packets.new_buffer()
        self._poller.register(sock, select.POLLIN)
        self.arena: Arena | None = None
        #: Whether the worker owes it no answer.
        self.reusable = True
        #: Whether its arena may have been given up.
        self.stale = False
        self._sent = 0.0
        #: The id of a run that keeps outputs, until its caller has them or it has failed.
        self._ids, self._id = itertools.count(1), 0
        self._locate = arenas.locate
        #: Whether that answer is likely to come sooner than a sleeping thread wakes.
        self.hurry = False
        # A socket that gevent has patched waits by yielding, and must not be polled in a loop.
        self._spin = _SPIN if type(sock).__module__ == "socket" else 0.0

    def repeat(self, spec: RunSpec, inputs: Mapping[str, Any]) -> RequestTemplate | None:
        """Sends the run if it is like the arena's last, and returns its template."""
        if not (arena := self.arena):
            arena = self.arena = self._arenas.spare()
        if not (arena and (template := arena.latest) and template.spec is spec):
            return None
        if not template.refill(inputs, self._locate):
            return None
        self.reusable = False
        try:
            self.socket.send(template.message, packets.NO_SIGNAL)
        except OSError:
            raise self._lost() from None
        self._sent, self.hurry = monotonic(), template.streak >= _STREAK
        return template

    async def send(self, spec: RunSpec, values: Mapping[str, Any], waiter: Waiter) -> RequestTemplate:
        places, payload = self._arenas.places(values), None
        key = template_key(spec, values, places)
        if not (template := self.arena and self.arena.templates.get(key)):
            layout = ArenaLayout(self._worker, spec, values, places, self._arenas.unforeseen.get(spec.model, 0))
            template, payload = await self._lay_out(layout, key, waiter), layout.packer.memfd()
        assert self.arena
        template.spec, self.arena.latest = spec, template if template.refillable else None
        try:
            template.fill(values)
            self.reusable, self._sent, self.hurry = False, monotonic(), template.streak >= _STREAK
            packets.send(self.socket, template.message, payload)
        except OutOfDescriptors:
            self.reusable = True
            raise
        except OSError:
            raise self._lost() from None
        finally:
            packets.close(payload)
        return template

    async def _lay_out(self, layout: ArenaLayout, key: Hashable, waiter: Waiter) -> RequestTemplate:
        if not (self.arena and self.arena.suits(layout)):
            outgrown = bool(self.arena and self.arena.mapping.size < layout.size)
            self._give_back(keep=not outgrown)  # First, so that the two never count together.
            self.arena = await self._arenas.take(layout, waiter, outgrown=outgrown)
        if layout.spec.keep:
            layout.request.id = self._id = next(self._ids)
        template = RequestTemplate(layout, self.arena.mapping.number, self.arena.bytes)
        self._worker.calls.check_size(len(template.message))
        if key:
            self.arena.remember(key, template, layout)
        return template

    def _give_back(self, *, keep: bool) -> None:
        arena, self.arena = self.arena, None
        if arena and keep:
            self._arenas.put(arena)

    def fileno(self) -> int:
        return self.socket.fileno()

    def spin(self) -> bool:
        """Polls for a moment without sleeping, if that is likely to pay. Returns whether the answer has come."""
        if self.hurry:
            poll = self._poller.poll
            while monotonic() - self._sent < _SPIN:
                if poll(0):
                    return True
                os.sched_yield()  # On a full machine, whoever needs the core gets it.
        return False

    def poll(self, timeout: float | None) -> bool:
        return self.spin() or bool(self._poller.poll(None if timeout is None else timeout * 1000))

    def receive(self, template: RequestTemplate) -> dict[str, Any]:
        """Blocks until the answer has come, and returns the results."""
        try:
            message, fd = packets.receive(self.socket, packets.NO_LIMIT, 0, self._buffer)
        except OutOfDescriptors:
            raise
        except (EOFError, OSError):
            raise self._lost() from None
        self.reusable = True
        template.streak = template.streak + 1 if monotonic() - self._sent < self._spin else 0
        if message != template.reply:
            return self._decode(template, message, None if fd is None else read_payload(fd))
        if (views := template.views) is None:
            return self._results(template)
        results = {}
        for name, view in views:  # A comprehension would cost a call.
            results[name] = view.copy()
        return results

    def _results(self, template: RequestTemplate) -> dict[str, Any]:
        """The outputs that lie in the arena. If they are large, the arena goes with them."""
        arena, self.arena = self.arena, None  # An interrupt must not leave it both lent and the lane's.
        assert arena
        if (loan := None if template.views is not None else self._arenas.lend(arena)) is None:
            self.arena = arena
        return template.results(loan)

    def _decode(self, template: RequestTemplate, message: bytes, payload: codec.Array | None) -> dict[str, Any]:
        """Reads a reply that differs from the template's last."""
        reply, spec = Reply.FromString(message), template.spec
        if reply.reclaimed:
            self._arenas.give_up(reply.reclaimed)
            self.drop_unshared()
            raise Reclaimed
        if reply.HasField("failure"):
            self._id = 0
            raise from_failure(reply.failure)
        whole = template.learn(message, reply)
        if template.foreseen is not None:
            tensors = (value.tensor for value in reply.outputs.values if payload is not None)
            spilled = sum(each.region.size for each in tensors if each.dtype != dtypes.STRING and not each.region.arena)
            self._arenas.unforeseen[spec.model] = max(template.output_bytes + spilled - template.foreseen, 0)
            if spilled and self.arena:
                self.arena.forget_templates()
        results = self._results(template)
        if not whole:
            other = _NO_PAYLOAD if payload is None else payload
            results = decode_outputs(self._worker, spec, reply, lambda _: other, read=results)
            self._id = 0
        return results

    def drop_unshared(self) -> None:
        self.stale = False
        if self.arena and not self.arena.mapping.shared:
            self.arena = None

    def abandon(self) -> None:
        """Has the worker free what the run kept, since its reply may have been sent and will not be used."""
        if not self._id:
            return
        self.reusable = False
        with suppress(OSError):
            packets.send(
                self.socket, Request(cancel=Cancel(request=self._id)).SerializeToString(), None, packets.NO_WAIT
            )

    def _lost(self) -> Error:
        """The error for a lane that has ended. The worker's main socket may be about to tell the cause."""
        calls, give_up = self._worker.calls, monotonic() + _NOTICE_SECONDS
        while not calls.lost and monotonic() < give_up:
            sleep(0.0002)
        calls.fail(DeviceLost(WORKER_GONE))
        return copy.copy(calls.lost or DeviceLost(WORKER_GONE))

    def close(self) -> None:
        self.socket.close()
        self.arena = None  # The worker may still be writing there.
