"""A connection to the daemon, and all that starts from it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, Self, TypeVar

from numpy.typing import DTypeLike, NDArray

from cotile._api.buffer import Buffer, BufferBase, element_dtype, shape_of, shared_name
from cotile._api.command_list import CommandList
from cotile._api.compile import CompileResult, compile_to
from cotile._api.handle import ModelHandle
from cotile._api.model import Model
from cotile._api.program import Program, build_options, program_source
from cotile._api.queue import Queue
from cotile._api.queue_base import QueueBase
from cotile._api.reports import plain
from cotile._discovery.finder import Finder
from cotile._discovery.options import ConnectOptions, priority_of, resolve
from cotile._transport.calls import Pending
from cotile._transport.connection import Connection
from cotile._transport.deadline import Deadline
from cotile._transport.link import Link
from cotile._transport.waiting import FOREVER, Waiter, finish
from cotile._transport.worker import Allocation, WorkerConnection
from cotile._warnings import warn
from cotile_proto.errors import InvalidArgument
from cotile_proto.model_source import ModelSource, PathOrBytes
from cotile_proto.options import load_options
from cotile_proto.tensors import dtypes
from cotile_proto.text import parse_bool
from cotile_proto.v1 import service_pb2 as pb
from cotile_proto.v1.service_pb2 import Reply, Request
from cotile_proto.v1.tile_pb2 import Allocate, CreateList, CreateQueue, OpenBuffer

StrPath = str | os.PathLike[str]
T = TypeVar("T")
B = TypeVar("B", bound=BufferBase)
Q = TypeVar("Q", bound=QueueBase[Any])


def connect(
    address: str | None = None,
    device: str | None = None,
    transport: str | None = None,
    *,
    tile: int | str | None = None,
    priority: str | None = None,
    lts: bool | None = None,
    sync_each_submission: bool | None = None,
    reconnect: float | None = None,
    autostart: bool | None = None,
    token: str | None = None,
    ca: StrPath | None = None,
    client_cert: StrPath | None = None,
    client_key: StrPath | None = None,
) -> "Client":
    """Connects to the daemon, starting the user's own if none runs.

    An argument that is left out comes from its COTILE_* variable. Failing that, the device is "cpu" and
    the transport "auto".
    """
    return open_client(resolve(locals()))


def open_client(options: ConnectOptions) -> "Client":
    client = Client(Connection(Finder(options), exclusive=options.sync_each_submission), options.priority)
    try:
        finish(client._connection.link(FOREVER))
        if options.device or options.providers:
            client._worker()
    except BaseException:
        client.close()
        raise
    return client


class ClientBase:
    """What the plain and the asyncio client share."""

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
        """The worker keeps the time, so that a time-out of 0 still finds a buffer that is there."""
        wanted = OpenBuffer(name=shared_name(name), timeout_seconds=Deadline(timeout).timeout)

        def own(done: Pending) -> B:
            shared, tensor = done.reply.shared_buffer, done.reply.shared_buffer.tensor
            allocation = Allocation(worker, tensor.buffer.handle, shared.size, writable=shared.writable)
            strides, dtype = tuple(tensor.buffer.strides) or None, dtypes.to_numpy(tensor.dtype)
            return buffer_type(allocation, tuple(tensor.shape), dtype, strides, tensor.buffer.offset)

        worker = await self._open_worker(waiter)
        worker.require_protocol(2, "shared buffers")
        await worker.calls.wait_for_credit(waiter)
        pending = await worker.calls.submit(Request(open_buffer=wanted).SerializeToString(), None, waiter, own)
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


class Client(ClientBase):
    """From `connect`. It is safe from many threads, across a fork, and in a pickle."""

    #: Turns a time-out into the waiter of a load or a compile.
    _waiter: Callable[[float | None], Waiter] = Waiter

    @property
    def transport(self) -> str:
        """The transport in use: "direct" or "grpc"."""
        return self._link().transport

    @property
    def device(self) -> str:
        """The full name of the client's tile."""
        return finish(self._device(FOREVER))

    def load(
        self,
        path_or_bytes: PathOrBytes | ModelSource,
        name: str | None = None,
        batching: bool = False,
        bounds: Mapping[str, tuple[int, int]] | None = None,
        buckets: Mapping[str, Sequence[int]] | None = None,
        *,
        pad_values: Mapping[str, float] | None = None,
        priority: str | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Model:
        """Loads an ONNX model, a compiled result or a package. `options` are those of `compile`.

        With a `name` it stays loaded, and any client can open it with `model`. A `seed` is to this model's random
        operators what `onnxruntime.set_seed` is in-process. Past `timeout` the load is cancelled.
        """
        serving = {"batching": batching, "bounds": bounds, "buckets": buckets, "pad_values": pad_values, "seed": seed}
        request = pb.LoadRequest(name=name or "")
        compile_options, how = load_options(options | serving)
        request.options.CopyFrom(compile_options)
        request.serving.CopyFrom(how)
        level, waiter = self._priority(priority), self._waiter(timeout)
        source = path_or_bytes if isinstance(path_or_bytes, ModelSource) else ModelSource(path_or_bytes)
        return Model(ModelHandle.load(self._connection, source, request, waiter), level)

    def model(self, name: str, *, priority: str | None = None) -> Model:
        """Opens a named model. When another takes the name, this follows it."""
        if not isinstance(name, str):
            raise InvalidArgument(f"a model's name is text, not {name!r}")
        level = self._priority(priority)
        return Model(ModelHandle.load(self._connection, None, pb.LoadRequest(name=name), self._waiter(None)), level)

    def unload(self, name: str) -> None:
        """Removes a name. Clients that hold the model keep it."""
        finish(self._unload(name, FOREVER))

    def rollback(self, name: str) -> dict[str, str]:
        """Swaps a name's model with the one that it replaced, and returns that one's label, digest and device."""
        return finish(self._rollback(name, FOREVER))

    def build(
        self, source: str | bytes, options: str | Sequence[str] = "", headers: Mapping[str, str] | None = None
    ) -> Program:
        """Builds OpenCL C, or takes SPIR-V.

        `options` are the compiler's, such as "-DTILE=16". `headers` has the text of each file that may be included.
        """
        request = pb.LoadRequest(program=True, options=build_options(options, headers))
        if headers:
            self._worker().require_protocol(2, "headers")
        return Program(ModelHandle.load(self._connection, program_source(source), request, self._waiter(None)))

    def compile(
        self,
        model: PathOrBytes | Sequence[PathOrBytes],
        output: StrPath,
        targets: str | Sequence[str] | None = None,
        *,
        dims: Mapping[str, int] | Sequence[Mapping[str, int]] | None = None,
        progress: Callable[[str], object] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> CompileResult:
        """Compiles for the client's device, or for `targets`, into the folder `output`.

        Several targets make a package. Several models, or several sets of `dims`, share their weights in
        one context. `progress` gets each stage's name. A time-out, Ctrl-C or an exception from `progress` cancels.
        """
        models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        specs = [targets] if isinstance(targets, str) else list(targets or [self._connection.device])
        sizes: Any = [dims or {}] if isinstance(dims, Mapping) or not dims else dims
        folder = Path(output)
        return compile_to(self._connection, models, folder, specs, sizes, options, progress, self._waiter(timeout))

    def alloc(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Buffer:
        """Allocates device memory, zeroed."""
        return finish(self._alloc(Buffer, shape, dtype, FOREVER))

    def open_buffer(self, name: str, timeout: float | None = None) -> Buffer:
        """Opens a buffer that a client of this user and tile has shared. It waits until there is one of that name."""
        return finish(self._open_buffer(Buffer, name, timeout, FOREVER))

    def command_list(self) -> CommandList:
        """Makes an empty command list, for `Queue.submit`."""
        return finish(self._command_list(FOREVER))

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> NDArray[Any]:
        """Makes an ordinary array that lies in shared memory, so that `Model.run` need not copy it."""
        return finish(self._empty(shape, dtype, FOREVER))

    def queue(self, in_order: bool = True, batched: bool = False, priority: str | None = None) -> Queue:
        """Makes a queue. A batched one gathers its work, and releases it at a flush, a wait or 64 submissions."""
        return finish(self._queue(Queue, in_order, batched, priority, FOREVER))

    def status(self) -> dict[str, Any]:
        """What `cotile status --json` prints."""
        return finish(self._status(FOREVER))

    def devices(self) -> list[dict[str, Any]]:
        """What `cotile devices --json` prints."""
        return finish(self._devices(FOREVER))

    def policy(self, *, sync_each_submission: bool | None = None) -> dict[str, bool]:
        """The daemon's safety policies. An administrator can switch `sync_each_submission` for all."""
        return finish(self._policy(sync_each_submission, FOREVER))

    def close(self) -> None:
        """Cancels the client's work, and gives back all that it holds."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _link(self) -> Link:
        return finish(self._connection.retrying(lambda: self._connection.link(FOREVER), FOREVER))

    def _worker(self) -> WorkerConnection:
        return finish(self._open_worker(FOREVER))

    def _ask(self, request: Request) -> Reply:
        return finish(self._connection.ask(request, FOREVER))
