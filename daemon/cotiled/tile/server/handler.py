"""The worker's one handler for clients' requests, by whichever road they came."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError

from cotile_proto.errors import Error, InvalidArgument, LimitExceeded, Unsupported
from cotile_proto.ipc import packets
from cotile_proto.ipc.mappings import Mapping
from cotile_proto.tensors import codec
from cotile_proto.v1 import tile_pb2 as pb
from cotile_proto.v1.internal_pb2 import Admit
from cotile_proto.v1.service_pb2 import Cancel, Reply, Request
from cotiled.drivers.base import Bytes
from cotiled.logs import log
from cotiled.tile.ops.launch import BoundLaunch, LaunchTask
from cotiled.tile.ops.model import remember
from cotiled.tile.ops.prepared import PreparedRun
from cotiled.tile.ops.run import RunTask
from cotiled.tile.ops.transfer import AllocateTask, ReadTask, WriteTask
from cotiled.tile.scheduling.executor import Tile, client_error_or_exit
from cotiled.tile.scheduling.queues import Batched, Immediate, InOrder, OutOfOrder, Queue
from cotiled.tile.scheduling.task import Task
from cotiled.tile.server import submissions
from cotiled.tile.server.channel import Channel
from cotiled.tile.server.client import Client
from cotiled.tile.server.inline import LaneRun
from cotiled.tile.server.submissions import SubmissionOptions

_MOST_LANES = 128
_PLANS_KEPT = 64
_SCRATCH_KEPT = 16 << 20
#: A longer message has its tensors inside, and will not come again.
_LONGEST_KEPT = 4096


class ClientHandler:
    """Serves one client. A method takes the operation's message, the request's id and its descriptor."""

    def __init__(self, tile: Tile, command: Admit, sock: socket.socket) -> None:
        self._tile = tile
        self._client = tile.clients[command.client] = client = Client(tile, command)
        client.channel = Channel(sock, tile.loop, tile.settings.max_message, self._handle, lambda _: client.leave())
        self._weight = 0

    def _handle(self, channel: Channel, message: bytes, fd: int | None) -> bool:
        request = self._parse(message)
        if request is None:
            return False
        name, number = request.WhichOneof("operation"), request.id
        self._weight = len(message) if len(message) > packets.LONGEST_PACKET else 0
        try:
            method: Callable[[Any, int, int | None], None] | None = getattr(self, name or "", None)
            if name is None or method is None:
                raise Unsupported("the worker has no such operation; the daemon may be older than the client")
            method(getattr(request, name), number, fd)
        except Exception as error:
            failure = client_error_or_exit(error)
            if number:
                submissions.note_failure(self._client, number, failure)
                channel.fail(number, failure)
        if number > self._client.last_event:
            self._client.last_event = number
        return True

    def _handle_lane(self, lane: Channel, message: bytes, fd: int | None) -> bool:
        client = self._client
        if client.lanes[lane]:
            lane.close()
            return False
        try:
            if (kept := client.plans.get(message)) and not kept[0].busy:
                kept[1].again(lane)
            elif request := self._parse(message):
                self._weight = len(message) if len(message) > packets.LONGEST_PACKET else 0
                plan = PreparedRun(client, request.run, self._arenas(fd))
                run = LaneRun(client, plan, SubmissionOptions(client, request.run.submission))
                if plan.repeatable and fd is None and len(message) < _LONGEST_KEPT:
                    self._keep_plan(message, plan, run)
                run.submit(lane, self._weight)
        except Exception as error:
            if lane.open:
                client.lanes[lane] = None
            lane.fail(0, client_error_or_exit(error))
        return False

    def _keep_plan(self, message: bytes, plan: PreparedRun, run: LaneRun) -> None:
        """Plans hold scratch arrays, so the older ones are capped in bytes too."""
        plans = self._client.plans
        plans.pop(message, None)
        held = sum(kept.footprint for kept, _ in plans.values())
        while held > _SCRATCH_KEPT:
            held -= plans.pop(next(iter(plans)))[0].footprint
        remember(plans, message, (plan, run), _PLANS_KEPT)

    def _parse(self, message: bytes) -> Request | None:
        try:
            return Request.FromString(message)
        except DecodeError:
            log.warning("a client sent what is no request, and is disconnected", client=self._client.id)
            self._client.channel.close()
            return None

    def _arenas(self, fd: int | None) -> codec.Arenas:
        payload = None
        if fd is not None and (size := packets.sealed_size(fd)):
            codec.check_size("the request's tensors take", size, self._tile.settings.max_request + (1 << 20))
            payload = Mapping(fd, size, shared=False).array()
            self._weight += size

        def arena(number: int) -> Bytes:
            if number:
                return self._client.arena(number)
            if payload is None:
                raise InvalidArgument("a tensor lies in a payload, and the request came with none")
            return payload

        return arena

    def run(self, run: pb.Run, request: int, fd: int | None) -> None:
        client = self._client
        plan = PreparedRun(client, run, self._arenas(fd))
        task = RunTask(client, client.channel, request, plan)
        submissions.submit(client, task, SubmissionOptions(client, run.submission), plan.grant, self._weight)

    def launch(self, launch: pb.Launch, request: int, fd: int | None) -> None:
        client, key = self._client, b"\0" + launch.SerializeToString()  # No request begins so.
        if not (kept := client.plans.get(key)):
            kept = remember(
                client.plans,
                key,
                (BoundLaunch(client, launch), SubmissionOptions(client, launch.submission)),
                _PLANS_KEPT,
            )
        bound, terms = kept
        if not (stream := client.streams.get(terms.queue)):
            stream = client.streams[terms.queue] = self._tile.driver.stream(terms.queue.in_order)
        task = LaunchTask(client, client.channel, request, bound, terms.queue, stream)
        submissions.submit(client, task, terms, bound.grant)

    def cancel(self, cancel: Cancel, request: int, fd: int | None) -> None:
        task = self._client.events.get(cancel.request)
        self._give_handle(request, bool(task and self._tile.cancel(task)))

    def allocate(self, allocate: pb.Allocate, request: int, fd: int | None) -> None:
        submissions.accept(self._client, AllocateTask(self._client, request, allocate.size), self._client.loose)

    def free(self, free: pb.Free, request: int, fd: int | None) -> None:
        self._client.free(free.buffer, lambda: self._client.channel.confirm(request))

    def read(self, read: pb.Read, request: int, fd: int | None) -> None:
        self._transfer(ReadTask(self._client, request, self._client.view(read.source)))

    def write(self, write: pb.Write, request: int, fd: int | None) -> None:
        data = codec.read_tensor(write.data, self._arenas(fd))
        self._transfer(WriteTask(self._client, request, self._client.view(write.target), data))

    def _transfer(self, task: Task) -> None:
        earlier = list(task.buffers[0].users)
        task.blockers += len(earlier)
        submissions.accept(self._client, task, self._client.loose, weight=self._weight)
        for user in earlier:
            user.watch(lambda _: self._tile.unblock(task))
        self._client.flush()

    def create_queue(self, create: pb.CreateQueue, request: int, fd: int | None) -> None:
        if create.priority not in self._client.flows:
            raise InvalidArgument(f"{create.priority} is no priority")
        command, gate = (
            OutOfOrder() if create.out_of_order else InOrder(),
            Batched() if create.batched else Immediate(),
        )
        self._give_handle(request, self._client.add_queue(Queue(command, gate, self._tile.unblock, create.priority)))

    def flush(self, flush: pb.Flush, request: int, fd: int | None) -> None:
        if flush.queue:
            self._client.queue(flush.queue).flush()
        else:
            self._client.flush()
        self._client.channel.acknowledge(request)

    def close_queue(self, close: pb.CloseQueue, request: int, fd: int | None) -> None:
        self._client.close_queue(close.queue, lambda: self._client.channel.confirm(request))

    def open_lane(self, _: pb.OpenLane, request: int, fd: int | None) -> None:
        client, tile = self._client, self._tile
        if client.relayed:
            raise Unsupported("lanes belong to the direct channel")
        if len(client.lanes) >= _MOST_LANES:
            raise LimitExceeded(f"a client may have {_MOST_LANES} lanes")
        ours, theirs = packets.pair()
        with theirs:
            try:
                client.quota.take(tile.settings, "handles")
            except Error:
                ours.close()
                raise
            lane = Channel(ours, tile.loop, tile.settings.max_message, self._handle_lane, client.lane_closed)
            client.lanes[lane] = None
            client.channel.reply(Reply(id=request), theirs.detach())

    def map_arena(self, arena: pb.MapArena, request: int, fd: int | None) -> None:
        client = self._client
        if fd is None or client.relayed or not arena.arena or arena.arena in client.arenas:
            raise InvalidArgument("an arena needs a memfd, and a number that is not in use")
        size = packets.sealed_size(fd)
        mapping = Mapping(fd, size, shared=True)
        client.quota.take_memory(self._tile.settings, size)
        client.map_arena(arena.arena, mapping.array())
        client.channel.acknowledge(request)

    def unmap_arena(self, arena: pb.UnmapArena, request: int, fd: int | None) -> None:
        self._client.unmap_arena(arena.arena)
        self._client.channel.acknowledge(request)

    def _give_handle(self, request: int, handle: int) -> None:
        if request:
            self._client.channel.reply(Reply(id=request, handle=pb.Handle(handle=handle)))
