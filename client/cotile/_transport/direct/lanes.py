"""Plain runs on the direct road.

Each run in flight has a lane: a socket to the worker and an arena. So the calling thread waits for its own
answer, with no other thread between, and giving up is closing the socket, which the worker takes as a cancel.
"""

import copy
import itertools
import math
import os
import select
import socket
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

import numpy as np

from cotile._api import tensors
from cotile._transport.calls import NEVER, Deadline
from cotile._transport.direct.arenas import SharedMapping
from cotile._transport.direct.template import Arena, RequestTemplate, Sketch, signature
from cotile._transport.link import WORKER_GONE, RunSpec, WorkerConnection
from cotile_proto.errors import DeviceLost, Error, LimitExceeded, from_failure
from cotile_proto.ipc import mappings, packets
from cotile_proto.tensors import codec, dtypes
from cotile_proto.text import format_size
from cotile_proto.v1.service_pb2 import Reply, Request
from cotile_proto.v1.tile_pb2 import OpenLane

#: Runs in flight at once. Further threads wait for a lane.
MOST_LANES = 64
_SMALLEST_ARENA = 64 << 10
#: A larger arena serves one run.
_LARGEST_KEPT = 512 << 20
#: Results from this size are handed over where they lie, as long as the caller holds few such.
_LEND_FROM, _MOST_LENT = 128 << 10, 16
#: After so many answers in a row that came within this time, the next is polled for, for as long. On a
#: crowded machine such streaks are rare.
_STREAK, _SPIN = 4, 0.00015


def read_payload(fd: int) -> codec.Array:
    """Takes `fd` over. Only a large payload is mapped: a process can have only so many mappings."""
    try:
        size = packets.sealed_size(fd)
        if size > 4 << 20:
            return mappings.Mapping(fd, size, shared=False).array()
        payload = np.empty(size, np.uint8)
        os.preadv(fd, [payload.data], 0)
        return payload
    finally:
        os.close(fd)


class Lane:
    def __init__(self, lanes: "Lanes", sock: socket.socket) -> None:
        self._lanes, self._tile, self.socket = lanes, lanes.tile, sock
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)
        # A socket that gevent has patched waits by yielding, and must not be polled in a loop.
        self._spin = _SPIN if type(sock).__module__ == "socket" else 0.0
        self.arena: Arena | None = None
        #: The worker owes it an answer.
        self.in_flight = False
        self._sent = 0.0

    def send(self, terms: RunSpec, inputs: Mapping[str, Any], deadline: Deadline) -> RequestTemplate:
        if not (arena := self.arena):
            arena = self.arena = self._lanes.spare_arena()
        if arena and (route := arena.latest) and route.terms is terms and route.refill(inputs):
            self.in_flight, self._sent = True, monotonic()
            try:
                self.socket.send(route.message, packets.NO_SIGNAL)
            except OSError:
                raise self._lost() from None
            return route
        return self._send_other(terms, inputs, deadline)

    def _send_other(self, terms: RunSpec, inputs: Mapping[str, Any], deadline: Deadline) -> RequestTemplate:
        payload = None
        try:
            route = self.arena.routes[signature(terms, inputs)]  # type: ignore[union-attr]
        except (KeyError, AttributeError, TypeError):
            route, inputs, payload = self._plan(terms, inputs, deadline)
        assert self.arena
        route.terms, self.arena.latest = terms, route if route.refillable else None
        try:
            for place, value in zip(route.places, inputs.values(), strict=True):
                if place is not None:
                    place[...] = value
            self.in_flight, self._sent = True, monotonic()
            packets.send(self.socket, route.message, payload)
        except OSError:
            raise self._lost() from None
        finally:
            if payload is not None:
                os.close(payload)
        return route

    def _plan(
        self, terms: RunSpec, inputs: Mapping[str, Any], deadline: Deadline
    ) -> tuple[RequestTemplate, dict[str, Any], int | None]:
        sketch = Sketch(self._tile, terms, inputs)
        if self.arena is None or self.arena.bytes.size < sketch.size + self._lanes.unforeseen:
            self.arena = None  # It is given back first, so that the two never count together.
            self.arena = self._lanes.new_arena(sketch.size + self._lanes.unforeseen, deadline)
        key = signature(terms, sketch.values) if sketch.repeatable else None
        if not (route := self.arena.routes.get(key)):
            route = RequestTemplate(sketch, self.arena)
            if len(route.message) > (limit := self._tile.calls.max_message):
                raise LimitExceeded(
                    f"a message of {format_size(len(route.message))} exceeds max_message ({format_size(limit)})"
                )
            if key:
                self.arena.remember(key, route)
        return route, sketch.values, sketch.packer.memfd()

    def wait(self, route: RequestTemplate, deadline: Deadline) -> None:
        """Returns when `receive` would not block."""
        poll = self._poller.poll
        if route.streak >= _STREAK:
            while monotonic() - self._sent < _SPIN:
                if poll(0):
                    return
                os.sched_yield()  # On a full machine, whoever needs the core gets it.
        left = None if deadline is NEVER else deadline.left()
        if not poll(None if left is None else left * 1000):
            raise deadline.passed()

    def receive(self, route: RequestTemplate) -> dict[str, Any]:
        try:
            message, fd = packets.receive(self.socket)
        except (EOFError, OSError):
            raise self._lost() from None
        self.in_flight = False
        route.streak = route.streak + 1 if monotonic() - self._sent < self._spin else 0
        arena = self.arena
        assert arena
        if message != route.reply:
            reply = Reply.FromString(message)
            if reply.HasField("failure"):
                raise from_failure(reply.failure)
            if not route.learn(message, reply, arena):
                return self._read_mixed(reply, arena, fd)
        size = route.output_bytes
        if size >= _LEND_FROM and 8 * size >= arena.bytes.size and (base := self._lanes.lend(arena)) is not None:
            self.arena = None
            return {
                name: np.ndarray(view.shape, view.dtype, base, start) if 8 * view.nbytes >= size else view.copy()
                for name, view, start in route.outputs
            }
        return {name: view.copy() for name, view, _ in route.outputs}

    def _read_mixed(self, reply: Reply, arena: Arena, fd: int | None) -> dict[str, Any]:
        """For a reply with strings, sequences, buffers, or outputs that did not fit."""
        payload = None if fd is None else read_payload(fd)
        if payload is not None and any(
            value.tensor.dtype != dtypes.STRING and value.tensor.HasField("region") for value in reply.outputs.values
        ):
            self._lanes.unforeseen = min(max(self._lanes.unforeseen, payload.size * 5 // 4), _LARGEST_KEPT // 2)
            arena.routes.clear()
            arena.latest = None
        shared = arena.bytes.view()
        shared.flags.writeable = False  # So what lies there is copied.
        return tensors.read_outputs(reply, lambda number: shared if number or payload is None else payload, self._tile)

    def _lost(self) -> Error:
        self._tile.calls.fail(DeviceLost(WORKER_GONE))
        return copy.copy(self._tile.calls.lost or DeviceLost(WORKER_GONE))


class Lanes:
    def __init__(self, tile: WorkerConnection) -> None:
        self.tile = tile
        #: Weak, so that a lane that an interrupt made its user drop closes, and leaves room for another.
        self._all: weakref.WeakSet[Lane] = weakref.WeakSet()
        self.idle: list[Lane] = []
        self._freed = threading.Condition()
        self._waiting = self._opening = 0
        self._spare: list[Arena] = []
        self._lent: set[int] = set()
        self._numbers = itertools.count(1)
        #: Room for outputs whose size is known only after the run. It grows as they do.
        self.unforeseen = 0

    def run(self, terms: RunSpec, inputs: Mapping[str, Any], deadline: Deadline) -> dict[str, Any]:
        try:
            lane = self.idle.pop()
        except IndexError:
            lane = self.take(deadline)
        try:
            route = lane.send(terms, inputs, deadline)
            if route.streak >= _STREAK or deadline is not NEVER:
                lane.wait(route, deadline)
            return lane.receive(route)
        finally:
            self.give_back(lane)

    def take(self, deadline: Deadline) -> Lane:
        """An idle lane, a new one, or the next that comes free."""
        with self._freed:
            self._waiting += 1
            try:
                while True:
                    with suppress(IndexError):
                        return self.idle.pop()
                    if len(self._all) + self._opening < MOST_LANES:
                        self._opening += 1
                        break
                    if (left := deadline.left()) == 0:
                        raise deadline.passed()
                    self._freed.wait(min(left or 1.0, 1.0))
            finally:
                self._waiting -= 1
        try:
            pending = self.tile.calls.start(Request(open_lane=OpenLane()), takes_socket=True)
            pending.result(deadline)
            self._all.add(lane := Lane(self, pending.payload))
            return lane
        finally:
            with self._freed:
                self._opening -= 1
                self._freed.notify()

    def give_back(self, lane: Lane) -> None:
        if lane.in_flight or self.tile.calls.lost:
            self._all.discard(lane)
            lane.socket.close()
            lane.arena = None  # The worker may still be writing there.
        else:
            if lane.arena and lane.arena.mapping.size > _LARGEST_KEPT:
                lane.arena = None
            self.idle.append(lane)
        if self._waiting:
            with self._freed:
                self._freed.notify()

    def spare_arena(self) -> Arena | None:
        try:
            return self._spare.pop()
        except IndexError:
            return None

    def new_arena(self, size: int, deadline: Deadline) -> Arena:
        rounded = size if size > _LARGEST_KEPT else max(_SMALLEST_ARENA, 1 << (size - 1).bit_length())
        return Arena(SharedMapping(self.tile.calls, next(self._numbers), rounded, deadline))

    def lend(self, arena: Arena) -> codec.Array | None:
        """The arena's bytes, for the caller to keep. It is used again once the caller has let go of them."""
        if len(self._lent) >= _MOST_LENT:
            return None
        self._lent.add(arena.mapping.number)

        def returned() -> None:
            mapping = arena.mapping
            self._lent.discard(mapping.number)
            if (
                not (mapping.private or self.tile.calls.lost)
                and mapping.size <= _LARGEST_KEPT
                and len(self._spare) <= len(self._all)
            ):
                self._spare.append(arena)

        return arena.mapping.lend(returned)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> codec.Array:
        size = math.prod(shape) * dtype.itemsize
        return np.ndarray(shape, dtype, SharedMapping(self.tile.calls, next(self._numbers), size or 1).lend())

    def close(self) -> None:
        """A lane in use is closed by its user, who meets the end of its socket."""
        self._spare.clear()
        with suppress(IndexError):
            while True:
                self.give_back(self.idle.pop())

    def disown(self) -> None:
        for lane in self._all:
            with suppress(OSError):
                os.close(lane.socket.detach())
            lane.arena = None
        self.idle.clear()
        self._spare.clear()
