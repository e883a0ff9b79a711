"""A client's handle to a model or a program, which loads it again by itself on each new worker."""

import weakref
from collections.abc import Callable
from contextlib import suppress

from cotile._api import keeping
from cotile._api.progress import Display
from cotile._api.upload import negotiate
from cotile._discovery.exec_settings import clear_mark
from cotile._transport.connection import Connection, ProcessLock
from cotile._transport.link import Link
from cotile._transport.waiting import Waiter, finish
from cotile._transport.worker import ModelInfo, WorkerConnection
from cotile._warnings import warn
from cotile_proto.errors import InvalidArgument
from cotile_proto.model_source import ModelSource
from cotile_proto.retry import LOSSES
from cotile_proto.tensors.shapes import Contract
from cotile_proto.v1.model_pb2 import Signature
from cotile_proto.v1.service_pb2 import Loaded, LoadRequest, PolicyRequest, Release, Request


class ModelHandle:
    """A loaded model or program, pinned to its source's digests. With no source, it follows the name in `request`."""

    def __init__(
        self, connection: Connection, source: ModelSource | None, request: LoadRequest, loaded: Loaded
    ) -> None:
        self.connection, self.source, self.request = connection, source, request
        self.number = request.handle = next(connection.numbers)
        #: The worker that has it now.
        self.worker: WorkerConnection | None = None
        #: Called when it has been loaded on another worker, before anything runs there.
        self.on_load: Callable[[WorkerConnection, Waiter], object] | None = None
        self._closed = False
        self._lock = ProcessLock()
        #: The link that it was loaded through, in a list that the finalizer can hold without holding this.
        self._links: list[Link] = []
        self._release = weakref.finalize(self, _release, self._links, self.number)
        self._release.atexit = False
        self.loaded, request.serve_first = loaded, True
        self.replaced(loaded)
        connection.followers[self.number] = self

    @classmethod
    def load(
        cls, connection: Connection, source: ModelSource | None, request: LoadRequest, waiter: Waiter
    ) -> "ModelHandle":
        """Loads it for the first time, blocking the thread."""
        handle = cls(connection, source, request, Loaded())
        try:
            finish(handle.restore(waiter))
        except BaseException:
            handle.close()  # The load may have ended all the same, and a traceback can live long.
            raise
        if source:
            request.name = ""  # Loading it again must not take the name back from a successor.
        for warning in handle.loaded.record.warnings:
            warn(warning)
        clear_mark()
        return handle

    @property
    def pending(self) -> bool:
        """Whether the model's analysis has yet to arrive."""
        return self.loaded.record.signature.analysis == Signature.PENDING

    def replaced(self, loaded: Loaded) -> None:
        if self.source and self.loaded.digest and not self.pending:  # A notice may overtake the reply to a load.
            loaded.record.signature.CopyFrom(self.loaded.record.signature)
        self.loaded = loaded
        self.info = ModelInfo(self.number, Contract(loaded.record.signature, loaded.record.options.bounds))

    async def restore(self, waiter: Waiter) -> WorkerConnection:
        """Returns the present worker, once it has this loaded."""

        def load(own: Waiter) -> WorkerConnection:
            return own.holding(self._lock.get(), lambda: self._load(own))

        return await self.connection.retrying(lambda: waiter.blocking(self, load), waiter)

    async def catch_up(self, waiter: Waiter) -> None:
        """Returns once this has heard of every replacement so far. Any reply from the front follows its notices."""
        if self.worker and not self.worker.calls.lost:
            with suppress(*LOSSES):
                await self._links[0].calls.start(Request(policy=PolicyRequest())).result(waiter)
                return
        await self.restore(waiter)

    def _load(self, waiter: Waiter) -> WorkerConnection:
        if self._closed:
            raise InvalidArgument("the model is closed")
        source, name = self.source, self.request.name
        link, worker = finish(self.connection.worker(waiter, "" if source else name))
        if worker is not self.worker:
            self._links[:], random = [link], self.loaded.record.random
            if self.loaded.record.HasField("random") and (random.seeded or self.request.serving.HasField("seed")):
                warn("the model is loaded again, after a fork or a lost worker, so its seeded sequence starts again")

            def release_if_closed() -> None:
                """The release from another thread, or after Ctrl-C, may have come before the load ended."""
                if self._closed:
                    _release([link], self.number)

            with Display(source.source.label if source else name) as display:
                sources = [source] if source else []
                reply = negotiate(link, sources, self._load_request, waiter, display, answered=release_if_closed)
                self.replaced(reply.loaded)
            if self._closed:
                raise InvalidArgument("the model is closed")
            if self.on_load:
                self.on_load(worker, waiter)
            worker.calls.check()
            self.worker = worker
        return worker

    def _load_request(self) -> Request:
        request = Request(load=self.request)
        if self.source:
            request.load.source.CopyFrom(self.source.source)
        return request

    def close(self) -> None:
        self._closed, self.worker = True, None
        if self._release.alive and keeping.postpone(self, _release, self._links, self.number):
            self._release.detach()
        self._release()


def _release(links: list[Link], handle: int) -> None:
    for link in links:
        link.calls.post(Request(release=Release(handle=handle)))
