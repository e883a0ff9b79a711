"""`connect`, and the plain SDK's client."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from numpy.typing import DTypeLike, NDArray

from cotile._api.buffer import Buffer
from cotile._api.client_base import ClientBase
from cotile._api.command_list import CommandList
from cotile._api.compile import CompileResult, compile_to
from cotile._api.handle import ModelHandle
from cotile._api.model import Model
from cotile._api.program import Program, build_options, program_source
from cotile._api.queue import Queue
from cotile._discovery.finder import Finder
from cotile._discovery.options import ConnectOptions, resolve
from cotile._transport.connection import Connection
from cotile._transport.link import Link
from cotile._transport.waiting import FOREVER, Waiter, finish
from cotile._transport.worker import WorkerConnection
from cotile_proto.errors import InvalidArgument
from cotile_proto.model_source import ModelSource, PathOrBytes
from cotile_proto.options import load_options
from cotile_proto.v1 import service_pb2 as pb
from cotile_proto.v1.service_pb2 import Reply, Request

StrPath = str | os.PathLike[str]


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
        """Opens a buffer that a client of this user and tile has shared. It waits until there is one of that name.

        However short the time-out is, the call may take a second to reach the worker.
        """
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
