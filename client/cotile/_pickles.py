"""How the SDK's objects are pickled.

A pickle names only public classes and the functions of this module, so this module keeps its path and those
functions their arguments. A change of arguments takes a new function, with the next version in its name.
"""

import copyreg
import dataclasses
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from cotile._api.client_base import ClientBase
from cotile._api.handle import ModelHandle
from cotile._api.model import ModelBase
from cotile._api.program import Kernel, Program
from cotile._discovery.finder import Finder, Found
from cotile._discovery.options import ConnectOptions
from cotile._transport.connection import Connection
from cotile_proto.model_source import ModelSource
from cotile_proto.v1.service_pb2 import Loaded, LoadRequest

Reduced = tuple[Callable[..., Any], tuple[Any, ...]]


def options_v2(fields: dict[str, Any]) -> ConnectOptions:
    return dataclasses.replace(ConnectOptions(**fields), token=fields["token"] or _own_token())


def _own_token() -> str:
    return os.environ.get("COTILE_TOKEN", "").strip()


def connection_v2(options: ConnectOptions, found: dict[str, Any], device: str) -> Connection:
    return Connection(Finder(options, Found(**found)), device, exclusive=options.sync_each_submission)


def source_v2(data: bytes, path: str | None, pinned: bytes) -> ModelSource:
    return ModelSource.restore(data, None if path is None else Path(path), pinned)


def handle_v2(connection: Connection, source: ModelSource | None, request: bytes, loaded: bytes) -> ModelHandle:
    return ModelHandle(connection, source, LoadRequest.FromString(request), Loaded.FromString(loaded))


def kernel_v2(handle: ModelHandle, name: str) -> Kernel:
    return Program(handle)[name]


def _reduce_options(options: ConnectOptions) -> Reduced:
    """Leaves the token out, unless the other process needs it and has no other way to get it."""
    on_tcp = options.address and not options.address.startswith("unix:")
    token = options.token if on_tcp and options.token != _own_token() else ""
    return options_v2, (dataclasses.asdict(options) | {"token": token},)


def _reduce_connection(connection: Connection) -> Reduced:
    finder = connection.dialer
    assert isinstance(finder, Finder)
    return connection_v2, (finder.options, finder.found._asdict(), connection.device)


def _reduce_source(source: ModelSource) -> Reduced:
    return source_v2, (source.data, source.path and str(source.path), source.source.SerializeToString())


def _reduce_handle(handle: ModelHandle) -> Reduced:
    messages = handle.request.SerializeToString(), handle.loaded.SerializeToString()
    return handle_v2, (handle.connection, handle.source, *messages)


def _reduce_client(client: ClientBase) -> Reduced:
    transport = [vars(client)["transport"]] if "transport" in vars(client) else []  # Only asyncio's keeps it.
    return type(client), (client._connection, client._default_priority, *transport)


def _reduce_model(model: ModelBase) -> Reduced:
    return type(model), (model._handle, model._priority)


_REDUCERS: dict[type, Callable[[Any], Reduced]] = {
    ConnectOptions: _reduce_options,
    Connection: _reduce_connection,
    ModelSource: _reduce_source,
    ModelHandle: _reduce_handle,
    ClientBase: _reduce_client,
    ModelBase: _reduce_model,
    Program: lambda program: (Program, (program._handle,)),
    Kernel: lambda kernel: (kernel_v2, (kernel._handle, kernel.name)),
}
for _kind, _reduce in _REDUCERS.items():
    copyreg.pickle(_kind, _reduce)


def publish(namespace: dict[str, Any]) -> None:
    """Sets the `__module__` of a package's exports to that package, and registers how they are pickled."""
    for value in map(namespace.get, namespace["__all__"]):
        if callable(value) and value.__module__.startswith("cotile."):
            value.__module__ = namespace["__name__"]
            if isinstance(value, type) and value.__base__ in _REDUCERS:
                copyreg.pickle(value, _REDUCERS[value.__base__])


def __getattr__(name: str) -> object:
    """Supplies the session class of `cotile exec`, which pickles name as a member of this module."""
    if name != "InferenceSession":
        raise AttributeError(name)
    return import_module("cotile._ort.patch").InferenceSession


class _Version1Finder:
    """Makes the private modules that version 1 pickles name importable. They are all `_pickles_v1`."""

    _MODULES = frozenset(
        {
            *(f"cotile._{name}" for name in ("calls", "client", "compile", "connection", "finding", "held", "model")),
            *(f"cotile._{name}" for name in ("metadata", "ort_errors", "ort_options", "program", "session", "target")),
            *("cotile._takeover", "cotile.aio._client", "cotile.aio._model", "cotile.aio._waits"),
            "cotile_proto.origins",
        }
    )

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(import_module("cotile._pickles_v1").members(module.__name__))


sys.meta_path.append(_Version1Finder())
