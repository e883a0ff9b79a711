"""Named models. They stay loaded, come back after a restart, and can be replaced while in use."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from cotile_proto import options
from cotile_proto.errors import Cancelled, DeviceLost, Error, InvalidArgument, LimitExceeded, NotFound, PermissionDenied
from cotile_proto.model_source import ModelSource
from cotile_proto.text import listed
from cotile_proto.v1.internal_pb2 import Command, SetHandle
from cotile_proto.v1.service_pb2 import Loaded, LoadRequest, OpenTile, Reply
from cotiled.config.settings import Settings
from cotiled.front.identity import Identity
from cotiled.front.models.handles import Holdings
from cotiled.front.models.instances import Instances, ModelInstance
from cotiled.front.models.sources import Incomplete, Sources, files_of
from cotiled.front.sessions.table import Client, Clients, ModelHandle
from cotiled.front.supervisor.devices import kind_of
from cotiled.front.supervisor.placement import Placement
from cotiled.front.tasks import Progress, spawn
from cotiled.logs import log
from cotiled.store.models import Upload
from cotiled.store.names import NameFiles, checked

_MOST_NAMES = 1024
_OWN_USER = Identity(os.geteuid()).user


@dataclass
class NamedModel:
    request: LoadRequest
    instance: ModelInstance

    @property
    def device(self) -> str:
        return kind_of(self.instance.worker.device.name)


class Registry:
    def __init__(
        self,
        settings: Callable[[], Settings],
        sources: Sources,
        instances: Instances,
        placement: Placement,
        clients: Clients,
        holdings: Holdings,
    ) -> None:
        self._settings, self._sources, self._instances, self._placement = settings, sources, instances, placement
        self._clients, self._holdings = clients, holdings
        self._files = NameFiles(Path(settings().state_dir))
        self.all: dict[str, NamedModel] = {}
        #: Why a name that should be there is not.
        self.failed: dict[str, str] = {}
        #: Those being loaded at a start or a reload. Whoever asks for one meanwhile waits.
        self.arriving: dict[str, asyncio.Task[None]] = {}
        self._configured: set[str] = set()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def _changing(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    async def get(self, name: str) -> NamedModel:
        if name not in self.all and name in self.arriving:
            await asyncio.wait([self.arriving[name]])
        if name in self.all:
            return self.all[name]
        if name in self.failed:
            raise NotFound(f"the model named {name!r} could not be loaded; the daemon's log says why")
        raise NotFound(f"there is no model named {name[:200]!r}; the names are {listed(sorted(self.all))}")

    async def open(self, client: Client, name: str, handle: int, progress: Progress) -> Loaded:
        former = client.holdings.get(handle)
        if former and former.name == name and name not in self.all:  # Unloaded, and its holder's worker was lost.
            former.instance.holders += 1
            return await self._holdings.grant(client, handle, former, progress)
        while True:
            named = await self.get(name)
            loaded = await self._holdings.grant(client, handle, self.holding(client, named), progress)
            if self.all.get(name, named) is named:
                return loaded
            handle = loaded.handle  # It was replaced meanwhile, before this client was among its followers.

    def holding(self, client: Client, named: NamedModel) -> ModelHandle:
        """A reference to the model on the client's own tile."""
        request = named.request
        worker = client.worker = client.worker or named.instance.worker
        if kind_of(worker.device.name) != named.device:
            raise InvalidArgument(
                f"{request.name!r} is on {named.device}, and this client on {worker.device.name}; "
                f"connect with device={named.device!r}"
            )
        try:
            instance = self._instances.hold(worker, request.source, request.options, named.instance.owners[0])
        except Incomplete:
            raise NotFound(f"the files of {request.name!r} have gone from the store; load it again") from None
        return ModelHandle(instance, request.options, request.serving, request.name)

    def check_may_set(
        self, identity: Identity, name: str, same: Callable[[NamedModel], bool] = lambda _: False
    ) -> None:
        checked(name)
        if name in self.all and same(self.all[name]):
            return
        if name in self._configured:
            raise PermissionDenied(f"{name!r} is named in the daemon's configuration; change it there, and reload")
        if name in self.all or name in self.arriving or name in self.failed:
            identity.require_administrator(self._settings(), "replacing or unloading a named model")
        elif identity.uid is None:
            raise PermissionDenied("a guest may open named models, and not name one")
        elif len(self.all) >= _MOST_NAMES:
            raise LimitExceeded(f"the daemon has {_MOST_NAMES} named models already; unload some")

    async def give(self, identity: Identity, request: LoadRequest, instance: ModelInstance) -> None:
        """Names a copy that is loaded."""
        request = LoadRequest(
            name=request.name, source=instance.source, options=request.options, serving=request.serving
        )

        def same(named: NamedModel) -> bool:
            terms = named.request.options == request.options and named.request.serving == request.serving
            return terms and named.instance.key == instance.key

        async with self._changing(request.name):
            self.check_may_set(identity, request.name, same)
            if request.name in self.all and same(self.all[request.name]):
                return
            for blob in files_of(instance.source):
                await asyncio.to_thread(self._sources.store.make_durable, blob)
            await asyncio.to_thread(self._files.save, instance.worker.device.name, request)
            await self._set(request, instance)

    async def _set(self, request: LoadRequest, instance: ModelInstance) -> None:
        """The old copy serves each client until that client's handle has moved to the new one."""
        former, named = self.all.get(request.name), NamedModel(request, instance)
        self.failed.pop(request.name, None)
        if former == named:
            return
        instance.holders += 1
        self.all[request.name] = named
        log.info("named", name=request.name, model=instance.source.label, replaced=former is not None)
        followers = [
            self._move(client, handle, named)
            for client in self._clients.all()
            for handle, holding in client.holdings.items()
            if holding.name == request.name
        ]
        try:
            await asyncio.shield(asyncio.gather(*followers))
        finally:
            if former:
                self._let_go(former.instance)

    async def _move(self, client: Client, handle: int, named: NamedModel) -> None:
        if handle not in client.holdings:
            return
        try:
            notice = Reply(loaded=await self._holdings.grant(client, handle, self.holding(client, named)))
        except (DeviceLost, Cancelled):  # It opens the name again on its next worker, or it has let go.
            return
        except Error as error:
            notice = Reply(warning=f"{named.request.name!r} was replaced, and this client keeps the old model: {error}")
        spawn(_notify(client, notice))

    def _let_go(self, instance: ModelInstance) -> None:
        self._instances.release(instance)
        if not instance.holders and instance.id in self._instances.all:
            self._instances.unload(instance)

    async def remove(self, identity: Identity, name: str) -> None:
        if name not in self.failed:
            await self.get(name)
        async with self._changing(name):
            self.check_may_set(identity, name)
            self._files.remove(name)
            self._forget(name)
            log.info("a name was removed", name=name)

    def _forget(self, name: str) -> None:
        self.failed.pop(name, None)
        if named := self.all.pop(name, None):
            self._let_go(named.instance)

    def restore(self) -> None:
        """At a start."""
        for device, request in self._files.read():
            if request.name not in self._settings().models:
                self._arrive(request.name, partial(self._load, device, request))
        self.configure()

    def configure(self) -> None:
        """At a start and at each reload, when the files are read again."""
        models = self._settings().models
        for name in self._configured - models.keys():
            if arriving := self.arriving.pop(name, None):
                arriving.cancel()
            self._forget(name)
        self._configured = set(models)
        for name, model in models.items():
            self._arrive(name, partial(self._load_configured, name, dict(model)))

    def _arrive(self, name: str, load: Callable[[], Awaitable[None]]) -> None:
        async def arrive() -> None:
            try:
                async with self._changing(name):
                    await load()
            except (Error, Incomplete) as error:
                self.failed[name] = str(error) if isinstance(error, Error) else "its files have gone from the store"
                log.error("a named model could not be loaded", name=name, error=self.failed[name])
            finally:
                if self.arriving.get(name) is asyncio.current_task():
                    del self.arriving[name]

        self.arriving[name] = spawn(arrive())

    async def _load(self, device: str, request: LoadRequest) -> None:
        try:
            worker = await self._placement.worker(OpenTile(device=device))
        except NotFound:  # The CPU may have been split otherwise.
            worker = await self._placement.worker(OpenTile(device=kind_of(device)))
        await self._placement.claim(worker)
        instance = self._instances.hold(worker, request.source, request.options, _OWN_USER)
        try:
            for attempts_left in range(3, -1, -1):
                with suppress(DeviceLost) if attempts_left else ExitStack():
                    set_handle = SetHandle(model=instance.id, serving=request.serving, options=request.options)
                    await worker.call(await self._instances.load(instance), Command(set_handle=set_handle))
                    break
            await self._set(request, instance)
        finally:
            self._instances.release(instance)

    async def _load_configured(self, name: str, model: dict[str, Any]) -> None:
        origin, device = await asyncio.to_thread(ModelSource, model.pop("path")), model.pop("device")
        compile_options, serving = options.load_options(model)
        with ExitStack() as leases:
            while True:
                try:
                    whole = await self._sources.complete(origin.source, _OWN_USER, leases, program=False)
                    break
                except Incomplete as incomplete:
                    await asyncio.to_thread(origin.add, list(incomplete.need.names))
                    for digest in incomplete.need.digests:
                        await asyncio.to_thread(self._store, origin, digest, leases)
            await self._load(
                device, LoadRequest(name=name, source=whole.source, options=compile_options, serving=serving)
            )

    def _store(self, origin: ModelSource, digest: str, leases: ExitStack) -> None:
        upload = None
        for blob, offset, data in origin.pieces(digest):
            if upload is None:
                leases.callback((upload := Upload(self._sources.store, blob, _OWN_USER, self._settings())).close)
            if lease := upload.write(offset, data):
                leases.enter_context(lease)


async def _notify(client: Client, notice: Reply) -> None:
    await client.send(notice, None)
