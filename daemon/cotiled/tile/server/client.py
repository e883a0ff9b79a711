"""What one client holds on the tile. Its handles are looked up here, so it can reach no other's."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, TypeVar

from cotile_proto.errors import Cancelled, Error, InvalidArgument
from cotile_proto.v1.internal_pb2 import Admit
from cotile_proto.v1.values_pb2 import Tensor
from cotiled.drivers.base import Bytes, Stream
from cotiled.tile.memory.allocator import Buffer, View
from cotiled.tile.memory.quota import Quota
from cotiled.tile.ops.shape_plan import Grant
from cotiled.tile.scheduling.queues import Barrier, Immediate, OutOfOrder, Queue
from cotiled.tile.scheduling.scheduler import WEIGHTS, Flow
from cotiled.tile.scheduling.stats import Counters
from cotiled.tile.scheduling.task import Task
from cotiled.tile.server.channel import Channel

if TYPE_CHECKING:
    from cotiled.tile.scheduling.executor import Tile
    from cotiled.tile.scheduling.loop import Action

T = TypeVar("T")


def _find(table: dict[int, T], handle: int, what: str) -> T:
    if handle not in table:
        raise InvalidArgument(f"no such {what}: it was freed or closed, or it is not this client's")
    return table[handle]


class Client:
    channel: Channel

    def __init__(self, tile: Tile, command: Admit) -> None:
        self.tile, self.id, self.relayed = tile, command.client, command.relayed
        #: Results up to this size travel in the reply itself.
        self.inline_bytes = 48 << 10
        self.quota = Quota(tile.users.setdefault(command.user, Counter()))
        self.counters = Counters()
        self.flows = {priority: Flow(priority) for priority in WEIGHTS}
        self.grants: dict[int, Grant] = {}
        self.buffers: dict[int, Buffer] = {}
        self.arenas: dict[int, Bytes] = {}
        self.queues: dict[int, Queue] = {}
        self.streams: dict[Queue, Stream] = {}
        #: Each lane, and the run that it waits for.
        self.lanes: dict[Channel, Task | None] = {}
        #: Unfinished work by its request's id, and the latest failures, which `after` may still name.
        self.events: dict[int, Task] = {}
        self.failures: dict[int, Error] = {}
        self.last_event = 0
        #: What repeated messages were made into, by their bytes.
        self.plans: dict[bytes, Any] = {}
        #: For the work that is in no queue of the client's making.
        self.loose = Queue(OutOfOrder(), Immediate(), tile.unblock)
        self._all_queues = {self.loose}
        tile.queues.add(self.loose)

    def grant(self, handle: int) -> Grant:
        return _find(self.grants, handle, "model")

    def buffer(self, handle: int) -> Buffer:
        return _find(self.buffers, handle, "buffer")

    def arena(self, handle: int) -> Bytes:
        return _find(self.arenas, handle, "arena")

    def queue(self, handle: int) -> Queue:
        return _find(self.queues, handle, "queue") if handle else self.loose

    def view(self, tensor: Tensor) -> View:
        return View(self.buffer(tensor.buffer.handle), tensor, self.tile.settings.max_request)

    def add_queue(self, queue: Queue) -> int:
        self.quota.take(self.tile.settings, "handles")
        handle = next(self.tile.memory.handles)
        self.queues[handle] = queue
        self._all_queues.add(queue)
        self.tile.queues.add(queue)
        return handle

    def close_queue(self, handle: int, then: Action) -> None:
        queue = _find(self.queues, handle, "queue")
        del self.queues[handle]
        self.plans.clear()
        self._destroy(queue, then)

    def _destroy(self, queue: Queue, then: Action) -> None:
        """A queue drains before it is destroyed, and until then every fence covers it."""

        def drained() -> None:
            self._all_queues.discard(queue)
            self.tile.queues.discard(queue)
            self.streams.pop(queue, None)
            if queue is not self.loose:
                self.quota.give("handles")
            then()

        barrier = Barrier(drained)
        queue.flush()
        queue.fence(barrier)
        barrier.arrive()

    def flush(self) -> None:
        for queue in self.queues.values():
            queue.flush()

    def free(self, handle: int, then: Action = lambda: None) -> None:
        buffer = self.buffer(handle)
        del self.buffers[handle]
        for key in [key for key, (plan, _) in self.plans.items() if buffer in plan.buffers]:
            del self.plans[key]
        self.tile.memory.release(buffer, then)

    def map_arena(self, handle: int, arena: Bytes) -> None:
        self.arenas[handle] = arena
        self.quota.shared += arena.size
        self.tile.statistics.changed()

    def unmap_arena(self, handle: int) -> None:
        held = [self.arena(handle)]
        del self.arenas[handle]
        self.plans.clear()

        def unmap() -> None:
            size = held.pop().size
            self.quota.give_memory(size)
            self.quota.shared -= size
            self.tile.statistics.changed()

        self.tile.retire(unmap)

    def set_grant(self, handle: int, grant: Grant | None) -> None:
        if grant and handle not in self.grants:
            self.quota.take(self.tile.settings, "handles")
        elif self.grants.pop(handle, None) and not grant:
            self.quota.give("handles")
        if grant:
            self.grants[handle] = grant
        self.plans.clear()

    def lane_closed(self, lane: Channel) -> None:
        self.quota.give("handles")
        if task := self.lanes.pop(lane):
            self.tile.cancel(task)

    def leave(self) -> None:
        """Its work is cancelled, and all that it held goes back by the usual roads."""
        del self.tile.clients[self.id]
        for lane in list(self.lanes):
            lane.close()
        gone = Cancelled("the client left")
        for queue in list(self._all_queues):
            for task in reversed(list(queue.pending.values())):
                self.tile.cancel(task, gone)
        for handle in list(self.queues):
            self.close_queue(handle, lambda: None)
        self._destroy(self.loose, lambda: None)
        self.plans.clear()
        for handle in list(self.buffers):
            self.free(handle)
        for handle in list(self.arenas):
            self.unmap_arena(handle)
        for handle in list(self.grants):
            self.set_grant(handle, None)
        self.tile.statistics.changed()
