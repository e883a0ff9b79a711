"""A model or a program that a client holds, and loads again by itself on each new worker."""

import os
import threading
import warnings
import weakref
from typing import Any

from cotile._api.progress import Display
from cotile._api.upload import negotiate
from cotile._transport.calls import NEVER, Deadline
from cotile._transport.connection import Connection
from cotile._transport.link import Link, ModelInfo, WorkerConnection
from cotile_proto.errors import InvalidArgument
from cotile_proto.model_source import ModelSource
from cotile_proto.tensors.shapes import Contract
from cotile_proto.v1.service_pb2 import Loaded, LoadRequest, Release, Request


class ModelHandle:
    """Pinned to the origin's digests. With no origin, it follows the name in `request`."""

    def __init__(self, connection: Connection, origin: ModelSource | None, request: bytes, loaded: bytes = b"") -> None:
        self.connection, self._origin = connection, origin
        self._request = LoadRequest.FromString(request)
        self.handle = self._request.handle = next(connection.numbers)
        #: The tile that has it now.
        self.tile: WorkerConnection | None = None
        self.closed = False
        self._locks: dict[int, threading.RLock] = {}
        self._links: list[Link] = []
        self._release = weakref.finalize(self, _release, self._links, self.handle)
        self._release.atexit = False
        self.replaced(Loaded.FromString(loaded))
        if origin is None:
            connection.followers[self.handle] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelHandle, (
            self.connection,
            self._origin,
            self._request.SerializeToString(),
            self.loaded.SerializeToString(),
        )

    def replaced(self, loaded: Loaded) -> None:
        self.loaded = loaded
        self.form = ModelInfo(self.handle, Contract(loaded.record.signature, loaded.record.options.bounds))

    def load(self) -> None:
        """For the first time."""
        self.connection.persist(self.ready)
        if self._origin:
            self._request.name = ""  # Loading it again must not take the name back from a successor.
        for warning in self.loaded.record.warnings:
            warnings.warn(f"cotile: {warning}", RuntimeWarning, stacklevel=4)

    def ready(self, deadline: Deadline = NEVER) -> WorkerConnection:
        """The present tile, with this loaded on it. It tries once."""
        lock = self._locks.get(pid := os.getpid()) or self._locks.setdefault(pid, threading.RLock())

        def loaded_tile() -> WorkerConnection:
            if self.closed:
                raise InvalidArgument("the model is closed")
            link, tile = self.connection.tile(deadline, "" if self._origin else self._request.name)
            if tile is not self.tile:
                self._links[:] = [link]
                origins = [self._origin] if self._origin else []
                with Display(self._origin.source.label if self._origin else self._request.name) as display:
                    self.replaced(negotiate(link, origins, self._load_request, deadline, display).loaded)
                tile.calls.check()
                self.tile = tile
            return tile

        return deadline.holding(lock, loaded_tile)

    def on(self, tile: WorkerConnection) -> None:
        """Makes sure that it is loaded where a queue lives."""
        if self.tile is not tile:
            self.ready()
            tile.calls.check()

    def _load_request(self) -> Request:
        request = Request(load=self._request)
        if self._origin:
            request.load.source.CopyFrom(self._origin.source)
        return request

    def close(self) -> None:
        self.closed, self.tile = True, None
        self._release()


def _release(links: list[Link], handle: int) -> None:
    for link in links:
        link.calls.post(Request(release=Release(handle=handle)))
