"""A connection to the daemon, and all that starts from it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, Self, TypeVar

from numpy.typing import DTypeLike, NDArray

from cotile._api.buffer import Buffer, element_dtype, shape_of
from cotile._api.compile import CompileResult, compile_to
from cotile._api.handle import ModelHandle
from cotile._api.model import Model
from cotile._api.program import Program
from cotile._api.queue import Queue
from cotile._api.reports import plain
from cotile._discovery import options
from cotile._transport.calls import Deadline, Pending
from cotile._transport.connection import Connection
from cotile._transport.link import WorkerConnection
from cotile_proto import options as option_messages
from cotile_proto.errors import InvalidArgument
from cotile_proto.model_source import ModelSource, PathOrBytes
from cotile_proto.text import parse_bool
from cotile_proto.v1 import service_pb2 as pb
from cotile_proto.v1.service_pb2 import Reply, Request
from cotile_proto.v1.tile_pb2 import Allocate, CreateQueue

StrPath = str | os.PathLike[str]
T = TypeVar("T")
#: A request that the worker answers with a handle, and what gives that handle an owner.
Making = tuple[Request, Callable[[WorkerConnection, int], T]]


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
    return open_client(options.resolve(locals()))


def open_client(target: options.ConnectOptions) -> "Client":
    client = Client(Connection(target))
    try:
        client._connection.link()
        if target.device or target.providers:
            client._tile()
    except BaseException:
        client.close()
        raise
    return client


def start_making(tile: WorkerConnection, request: Request) -> Pending:
    """An allocation may wait its turn on the tile, and so takes a credit."""
    return tile.calls.submit(request.SerializeToString()) if request.HasField("allocate") else tile.calls.start(request)


def discard(pending: Pending, tile: WorkerConnection, adopt: Callable[[WorkerConnection, int], object]) -> None:
    """The caller has gone. Should the handle come all the same, it gets an owner that frees it at once."""
    pending.when_done(lambda: pending.error or adopt(tile, pending.reply.handle.handle))


class Client:
    """From `connect`. It is safe from many threads, across a fork, and in a pickle."""

    def __init__(self, connection: Connection, deadline: Callable[[float | None], Deadline] = Deadline) -> None:
        #: `deadline` turns a time-out into the deadline of a load or a compile.
        self._connection, self._deadline = connection, deadline

    @property
    def address(self) -> str:
        return self._connection.finder.address

    @property
    def transport(self) -> str:
        """The road in use: "direct" or "grpc"."""
        return self._connection.persist(self._connection.link).transport

    @property
    def device(self) -> str:
        """The full name of the client's tile."""
        return self._connection.device or self._tile().device.name

    def load(
        self,
        path_or_bytes: PathOrBytes,
        name: str | None = None,
        batching: bool = False,
        bounds: Mapping[str, tuple[int, int]] | None = None,
        buckets: Mapping[str, Sequence[int]] | None = None,
        *,
        pad_values: Mapping[str, float] | None = None,
        priority: str | None = None,
        **options: Any,
    ) -> Model:
        """Loads an ONNX model, a compiled result or a package. `options` are those of `compile`.

        With a `name` it stays loaded, and any client can open it with `model`.
        """
        serving = {"batching": batching, "bounds": bounds, "buckets": buckets, "pad_values": pad_values}
        request = pb.LoadRequest(name=name or "")
        compile_options, how = option_messages.load_options(options | serving)
        request.options.CopyFrom(compile_options)
        request.serving.CopyFrom(how)
        level = self._priority(priority)
        return Model(self._hold(ModelSource(path_or_bytes), request), level)

    def model(self, name: str, *, priority: str | None = None) -> Model:
        """Opens a named model. When another takes the name, this follows it."""
        if not isinstance(name, str):
            raise InvalidArgument(f"a model's name is text, not {name!r}")
        level = self._priority(priority)
        return Model(self._hold(None, pb.LoadRequest(name=name)), level)

    def unload(self, name: str) -> None:
        """Removes a name. Clients that hold the model keep it."""
        self._ask(Request(unload=pb.UnloadRequest(name=name)))

    def build(self, source: str | bytes, options: str = "") -> Program:
        """Builds OpenCL C, with compiler `options` such as "-DTILE=16", or takes SPIR-V."""
        request = pb.LoadRequest(program=True)
        request.options.build_options = options
        origin = ModelSource(source.encode(errors="replace") if isinstance(source, str) else source, "(program)")
        return Program(self._hold(origin, request))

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
        return compile_to(self._connection, models, folder, specs, sizes, options, progress, self._deadline(timeout))

    def alloc(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Buffer:
        """Device memory, zeroed."""
        return self._make(*self._allocation(shape, dtype))

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> NDArray[Any]:
        """An ordinary array that lies in shared memory, so that `Model.run` need not copy it."""
        kind = element_dtype(dtype)
        sizes = shape_of(shape, kind)
        return self._connection.persist(lambda: self._connection.tile()[1].road.empty(sizes, kind))

    def queue(self, in_order: bool = True, batched: bool = False, priority: str | None = None) -> Queue:
        """A batched queue gathers its work, and lets it go at a flush, at a wait, or at 64 submissions."""
        return self._make(*self._queue_creation(in_order, batched, priority))

    @contextmanager
    def sync_each_submission(self) -> Iterator[None]:
        """Within the block, each of this client's submissions runs with nothing else on the tile."""
        self._connection.alone.append(None)
        try:
            yield
        finally:
            self._connection.alone.pop()

    def status(self) -> dict[str, Any]:
        """What `cotile status --json` prints."""
        return plain(self._ask(Request(status=pb.StatusRequest())).status)

    def devices(self) -> list[dict[str, Any]]:
        return [plain(device) for device in self._ask(Request(devices=pb.DevicesRequest())).devices.devices]

    def policy(self, *, sync_each_submission: bool | None = None) -> dict[str, bool]:
        """The daemon's safety policies. An administrator can switch `sync_each_submission` for all."""
        change = None if sync_each_submission is None else parse_bool("sync_each_submission", sync_each_submission)
        return plain(self._ask(Request(policy=pb.PolicyRequest(sync_each_submission=change))).policy)

    def close(self) -> None:
        """Cancels the client's work, and gives back all that it holds."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cotile.Client {self.address}>"

    def _priority(self, word: str | None) -> int:
        return self._connection.target.priority if word is None else options.priority_of(word)

    def _tile(self) -> WorkerConnection:
        return self._connection.persist(self._connection.tile)[1]

    def _ask(self, request: Request) -> Reply:
        return self._connection.persist(lambda: self._connection.link().calls.call(request))

    def _allocation(self, shape: int | Sequence[int], dtype: DTypeLike) -> Making[Buffer]:
        kind = element_dtype(dtype)
        sizes = shape_of(shape, kind)
        request = Request(allocate=Allocate(size=prod(sizes) * kind.itemsize))
        return request, lambda tile, handle: Buffer._adopt(tile, handle, sizes, kind)

    def _queue_creation(self, in_order: bool, batched: bool, priority: str | None) -> Making[Queue]:
        create = CreateQueue(out_of_order=not parse_bool("in_order", in_order), batched=parse_bool("batched", batched))
        create.priority = self._priority(priority)  # type: ignore[assignment]
        return (
            Request(create_queue=create),
            lambda tile, handle: Queue(self._connection, tile, handle, batched=create.batched),
        )

    def _make(self, request: Request, adopt: Callable[[WorkerConnection, int], T]) -> T:
        def make() -> T:
            tile = self._connection.tile()[1]
            pending = start_making(tile, request)
            try:
                return adopt(tile, pending.result().handle.handle)
            except BaseException:
                discard(pending, tile, adopt)
                raise

        return self._connection.persist(make)

    def _hold(self, origin: ModelSource | None, request: pb.LoadRequest) -> ModelHandle:
        held = ModelHandle(self._connection, origin, request.SerializeToString())
        deadline = self._deadline(None)
        self._connection.persist(lambda: held.ready(deadline), deadline)
        held.load()
        return held
