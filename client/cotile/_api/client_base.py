"""What the plain and the asyncio client share: each operation, written once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, TypeVar

from numpy.typing import DTypeLike, NDArray

from cotile._api.buffer import BufferBase, element_dtype, shape_of, shared_name
from cotile._api.command_list import CommandList
from cotile._api.queue_base import QueueBase
from cotile._api.reports import plain
from cotile._discovery.options import priority_of
from cotile._transport.calls import Pending
from cotile._transport.connection import Connection
from cotile._transport.deadline import Deadline
from cotile._transport.waiting import Waiter
from cotile._transport.worker import Allocation, WorkerConnection
from cotile._warnings import warn
from cotile_proto.tensors import dtypes
from cotile_proto.text import parse_bool
from cotile_proto.v1 import service_pb2 as pb
from cotile_proto.v1.service_pb2 import Request
from cotile_proto.v1.tile_pb2 import Allocate, CreateList, CreateQueue, OpenBuffer

T = TypeVar("T")
B = TypeVar("B", bound=BufferBase)
Q = TypeVar("Q", bound=QueueBase[Any])

#: However short its time-out, `open_buffer` has so many seconds to reach the worker.
_LEAST_TO_REACH = 1.0


class ClientBase:
    def __init__(self, connection: Connection, priority: int) -> None:
        self._connection, self._default_priority = connection, priority

    @property
    def address(self) -> str:
        return self._connection.dialer.address

    @contextmanager
    def sync_each_submission(self) -> Iterator[None]:
        """Within the block, each submission of any of this client's threads or tasks runs alone on the tile."""
        self._connection.exclusive.append(None)
        try:
            yield
        finally:
            self._connection.exclusive.pop()

    def __repr__(self) -> str:
        return f"<{self.__module__}.Client {self.address}>"

    def _priority(self, word: str | None) -> int:
        return self._default_priority if word is None else priority_of(word)

    async def _open_worker(self, waiter: Waiter) -> WorkerConnection:
        return (await self._connection.retrying(lambda: self._connection.worker(waiter), waiter))[1]

    async def _device(self, waiter: Waiter) -> str:
        return self._connection.device or (await self._open_worker(waiter)).device.name

    async def _unload(self, name: str, waiter: Waiter) -> None:
        await self._connection.ask(Request(unload=pb.UnloadRequest(name=name)), waiter)

    async def _rollback(self, name: str, waiter: Waiter) -> dict[str, str]:
        """Asks only once, because a second rollback would undo the first."""
        link = await self._connection.retrying(lambda: self._connection.link(waiter), waiter)
        loaded = (await link.calls.start(Request(rollback=pb.RollbackRequest(name=name))).result(waiter)).loaded
        for warning in loaded.record.warnings:
            warn(warning)
        return {"label": loaded.record.label, "digest": loaded.digest, "device": loaded.device}

    async def _status(self, waiter: Waiter) -> dict[str, Any]:
        return plain((await self._connection.ask(Request(status=pb.StatusRequest()), waiter)).status)

    async def _devices(self, waiter: Waiter) -> list[dict[str, Any]]:
        reply = await self._connection.ask(Request(devices=pb.DevicesRequest()), waiter)
        return [plain(device) for device in reply.devices.devices]

    async def _policy(self, sync_each_submission: bool | None, waiter: Waiter) -> dict[str, bool]:
        change = None if sync_each_submission is None else parse_bool("sync_each_submission", sync_each_submission)
        request = Request(policy=pb.PolicyRequest(sync_each_submission=change))
        return plain((await self._connection.ask(request, waiter)).policy)

    async def _empty(self, shape: int | Sequence[int], dtype: DTypeLike, waiter: Waiter) -> NDArray[Any]:
        kind = element_dtype(dtype)
        sizes = shape_of(shape, kind)

        async def attempt() -> NDArray[Any]:
            _, worker = await self._connection.worker(waiter)
            return await worker.empty(sizes, kind, waiter)

        return await self._connection.retrying(attempt, waiter)

    async def _alloc(self, buffer_type: type[B], shape: int | Sequence[int], dtype: DTypeLike, waiter: Waiter) -> B:
        kind = element_dtype(dtype)
        sizes = shape_of(shape, kind)
        size = prod(sizes) * kind.itemsize

        def own(worker: WorkerConnection, handle: int) -> B:
            return buffer_type(Allocation(worker, handle, size), sizes, kind)

        return await self._create(Request(allocate=Allocate(size=size)), own, waiter)

    async def _open_buffer(self, buffer_type: type[B], name: str, timeout: float | None, waiter: Waiter) -> B:
        """The worker keeps the time, so that a time-out of 0 still finds a buffer that is there. `waiter` has none."""
        name, deadline = shared_name(name), Deadline(timeout)
        reaching = type(waiter)(None if deadline.timeout is None else max(deadline.timeout, _LEAST_TO_REACH))

        def own(done: Pending) -> B:
            shared, tensor = done.reply.shared_buffer, done.reply.shared_buffer.tensor
            allocation = Allocation(worker, tensor.buffer.handle, shared.size, writable=shared.writable)
            strides, dtype = tuple(tensor.buffer.strides) or None, dtypes.to_numpy(tensor.dtype)
            return buffer_type(allocation, tuple(tensor.shape), dtype, strides, tensor.buffer.offset)

        worker = await self._open_worker(reaching)
        worker.require_protocol(2, "shared buffers")
        await worker.calls.wait_for_credit(reaching)
        left = deadline.timeout and min(deadline.timeout, (deadline.left() or 0) + 0.1)  # Most often the round figure.
        request = Request(open_buffer=OpenBuffer(name=name, timeout_seconds=left))
        pending = await worker.calls.submit(request.SerializeToString(), None, reaching, own)
        return await pending.adopt(waiter, own)

    async def _command_list(self, waiter: Waiter) -> CommandList:
        (await self._open_worker(waiter)).require_protocol(2, "command lists")
        return await self._create(Request(create_list=CreateList()), partial(CommandList, self._connection), waiter)

    async def _queue(
        self, queue_type: type[Q], in_order: bool, batched: bool, priority: str | None, waiter: Waiter
    ) -> Q:
        create = CreateQueue(out_of_order=not parse_bool("in_order", in_order), batched=parse_bool("batched", batched))
        create.priority = self._priority(priority)  # type: ignore[assignment]

        def own(worker: WorkerConnection, handle: int) -> Q:
            return queue_type(self._connection, worker, handle, batched=create.batched)

        return await self._create(Request(create_queue=create), own, waiter)

    async def _create(self, request: Request, own: Callable[[WorkerConnection, int], T], waiter: Waiter) -> T:
        """Sends a request that the worker answers with a handle, and returns the owner that `own` makes for it."""

        async def attempt() -> T:
            _, worker = await self._connection.worker(waiter)

            def owner(done: Pending) -> T:
                return own(worker, done.reply.handle.handle)

            if request.HasField("allocate"):  # It may wait on the tile, and so takes a credit.
                await worker.calls.wait_for_credit(waiter)
                pending = await worker.calls.submit(request.SerializeToString(), None, waiter, owner)
            else:
                pending = worker.calls.start(request, own=owner)
            return await pending.adopt(waiter, owner)

        return await self._connection.retrying(attempt, waiter)
