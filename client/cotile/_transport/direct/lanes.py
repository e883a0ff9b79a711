"""Plain runs on the direct transport.

Each run in flight has a lane: a socket to the worker, with an arena. So the caller waits for its own answer,
with no other thread between, and it cancels the run by closing the socket.
"""

import copy
import math
import os
import select
import socket
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from cotile._transport.calls import Calls
from cotile._transport.direct.arenas import Arena, ArenaPool
from cotile._transport.direct.socket import read_payload
from cotile._transport.direct.template import ArenaLayout, RequestTemplate, template_key
from cotile._transport.encoding import decode_outputs
from cotile._transport.waiting import FOREVER, Waiter, WaitList
from cotile._transport.worker import MOST_RUNS, WORKER_GONE, RunSpec, WorkerConnection
from cotile_proto.errors import DeviceLost, Error, from_failure
from cotile_proto.ipc import packets
from cotile_proto.tensors import codec, dtypes
from cotile_proto.tensors.shapes import Shape
from cotile_proto.v1.model_pb2 import Device
from cotile_proto.v1.service_pb2 import Reply, Request, Welcome
from cotile_proto.v1.tile_pb2 import OpenLane

#: Tensors up to this size travel in the request itself, when no arena holds them.
_INLINE = 32 << 10
#: Results from this size are handed over where they lie.
_LEND_FROM = 128 << 10
#: After so many answers in a row that came within this time, the next is polled for, for as long. On a
#: busy machine such streaks are rare.
_STREAK, _SPIN = 4, 0.00015


class Lane:
    """A socket to the worker for one run at a time."""

    def __init__(self, worker: WorkerConnection, arenas: ArenaPool, sock: socket.socket) -> None:
        self._worker, self._arenas, self.socket = worker, arenas, sock
        self._poller, self._buffer = select.poll(), packets.new_buffer()
        self._poller.register(sock, select.POLLIN)
        self.arena: Arena | None = None
        #: Whether the worker owes it no answer.
        self.reusable = True
        self._sent = 0.0
        #: Whether that answer is likely to come sooner than a sleeping thread wakes.
        self._hurry = False
        # A socket that gevent has patched waits by yielding, and must not be polled in a loop.
        self._spin = _SPIN if type(sock).__module__ == "socket" else 0.0

    def repeat(self, spec: RunSpec, inputs: Mapping[str, Any]) -> RequestTemplate | None:
        """Sends the run if it is like the arena's last, and returns its template."""
        if not (arena := self.arena):
            arena = self.arena = self._arenas.spare()
        if not (arena and (template := arena.latest) and template.spec is spec and template.refill(inputs)):
            return None
        self.reusable = False
        try:
            self.socket.send(template.message, packets.NO_SIGNAL)
        except OSError:
            raise self._lost() from None
        self._sent, self._hurry = monotonic(), template.streak >= _STREAK
        return template

    async def send(self, spec: RunSpec, inputs: Mapping[str, Any], waiter: Waiter) -> RequestTemplate:
        payload = None
        try:
            template = self.arena.templates[template_key(spec, inputs)]  # type: ignore[union-attr]
        except (KeyError, AttributeError, TypeError):
            layout = ArenaLayout(self._worker, spec, inputs)
            template, inputs, payload = await self._lay_out(layout, waiter), layout.values, layout.packer.memfd()
        assert self.arena
        template.spec, self.arena.latest = spec, template if template.refillable else None
        try:
            template.fill(inputs)
            self.reusable, self._sent, self._hurry = False, monotonic(), template.streak >= _STREAK
            packets.send(self.socket, template.message, payload)
        except OSError:
            raise self._lost() from None
        finally:
            packets.close(payload)
        return template

    async def _lay_out(self, layout: ArenaLayout, waiter: Waiter) -> RequestTemplate:
        size = layout.size + self._arenas.headroom
        if self.arena is None or self.arena.bytes.size < size:
            self.arena = None  # It is given back first, so that the two never count together.
            self.arena = await self._arenas.new(size, waiter)
        key = template_key(layout.spec, layout.values) if layout.repeatable else None
        if not (template := self.arena.templates.get(key)):
            template = RequestTemplate(layout, self.arena.mapping.number, self.arena.bytes)
            self._worker.calls.check_size(len(template.message))
            if key:
                self.arena.remember(key, template)
        return template

    def fileno(self) -> int:
        return self.socket.fileno()

    def spin(self) -> bool:
        """Polls for a moment without sleeping, if that is likely to pay. Returns whether the answer has come."""
        if self._hurry:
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
        except (EOFError, OSError):
            raise self._lost() from None
        arena = self.arena
        assert arena
        self.reusable = True
        if arena.oversized:
            self.arena = None
        template.streak = template.streak + 1 if monotonic() - self._sent < self._spin else 0
        if message != template.reply:
            reply = Reply.FromString(message)
            if reply.HasField("failure"):
                raise from_failure(reply.failure)
            if not template.learn(message, reply):
                return self._decode(template.spec, reply, arena, fd)
        size = template.output_bytes
        if size >= _LEND_FROM and 8 * size >= arena.bytes.size and (base := self._arenas.lend(arena)) is not None:
            self.arena = None
            return {
                name: np.ndarray(view.shape, view.dtype, base, start) if 8 * view.nbytes >= size else view.copy()
                for name, view, start in template.outputs
            }
        results = {}
        for name, view, _ in template.outputs:  # A comprehension would cost a call.
            results[name] = view.copy()
        return results

    def _decode(self, spec: RunSpec, reply: Reply, arena: Arena, fd: int | None) -> dict[str, Any]:
        """Reads a reply with strings, sequences, buffers, or outputs that did not fit."""
        payload = None if fd is None else read_payload(fd)
        if payload is not None and any(
            value.tensor.dtype != dtypes.STRING and value.tensor.HasField("region") for value in reply.outputs.values
        ):
            self._arenas.expect_outputs(payload.size)
            arena.forget_templates()
        shared = arena.bytes.view()
        shared.flags.writeable = False  # So what lies there is copied.
        return decode_outputs(
            self._worker, spec, reply, lambda number: shared if number or payload is None else payload
        )

    def _lost(self) -> Error:
        calls = self._worker.calls
        calls.fail(DeviceLost(WORKER_GONE))
        return copy.copy(calls.lost or DeviceLost(WORKER_GONE))

    def close(self) -> None:
        self.socket.close()
        self.arena = None  # The worker may still be writing there.


class DirectWorker(WorkerConnection):
    def __init__(self, calls: Calls, device: Device, welcome: Welcome) -> None:
        super().__init__(calls, device, welcome, _INLINE)
        #: Weak, so that a lane that an interrupt made its user drop closes, and leaves room for another.
        self._lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
        self._idle: list[Lane] = []
        self._callers = WaitList()
        self._arenas = ArenaPool(calls, self._lanes.__len__)

    async def run(self, spec: RunSpec, inputs: Mapping[str, Any], waiter: Waiter) -> dict[str, Any]:
        try:
            lane = None if self._callers.waiting else self._idle.pop()
        except IndexError:
            lane = None
        lane = lane or await self._callers.take(partial(self._any_lane, waiter), waiter)
        try:
            template = lane.repeat(spec, inputs) or await lane.send(spec, inputs, waiter)
            if waiter is FOREVER:  # Receiving blocks by itself, which saves a system call.
                lane.spin()
            else:
                await waiter.readable(lane)
            return lane.receive(template)
        finally:
            if lane.reusable and not self.calls.lost:
                self._idle.append(lane)
            else:
                self._lanes.discard(lane)
                lane.close()
            if self._callers.waiting:
                self._callers.wake()

    def _idle_lane(self) -> Lane | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    async def _any_lane(self, waiter: Waiter) -> Lane | None:
        """Lanes open one at a time, so that a burst of short runs shares a few, and their arenas."""
        if not (lane := self._idle_lane()) and len(self._lanes) < MOST_RUNS:
            pending = self.calls.start(Request(open_lane=OpenLane()), takes_socket=True)
            await pending.result(waiter)
            self._lanes.add(lane := Lane(self, self._arenas, pending.payload))
        return lane

    async def empty(self, shape: Shape, dtype: np.dtype[Any], waiter: Waiter) -> codec.Array:
        mapping = await self._arenas.map(math.prod(shape) * dtype.itemsize or 1, waiter)
        return np.ndarray(shape, dtype, mapping.lend())

    def close(self) -> None:
        """Closes the idle lanes and spare arenas. A lane in use is closed by its user, at its end-of-file."""
        self._arenas.clear()
        while lane := self._idle_lane():
            lane.close()

    def disown(self) -> None:
        """Closes a forked child's copies of the lanes."""
        for lane in self._lanes:
            with suppress(OSError):
                os.close(lane.socket.detach())
            lane.close()
        self._idle.clear()
        self._arenas.clear()
