"""Named models. They stay loaded, come back after a restart, and can be replaced while in use."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from cotile_proto import options
from cotile_proto.errors import Cancelled, DeviceLost, Error, InvalidArgument, LimitExceeded, NotFound, PermissionDenied
from cotile_proto.model_source import ModelSource
from cotile_proto.text import listed
from cotile_proto.v1.internal_pb2 import Command, SetHandle
from cotile_proto.v1.service_pb2 import Loaded, LoadRequest, OpenTile, Reply
from cotiled.config.settings import LiveSettings
from cotiled.front.identity import Identity
from cotiled.front.models.handles import HandleLoader, HandleTable, ModelHandle
from cotiled.front.models.instances import ModelInstance, Reference
from cotiled.front.models.sources import Incomplete, Sources, files_of
from cotiled.front.supervisor.devices import kind_of
from cotiled.front.supervisor.placement import Placement
from cotiled.front.tasks import Progress, spawn
from cotiled.logs import log
from cotiled.store.names import NameFiles

_MOST_NAMES = 1024
_OWN_USER = Identity(os.geteuid()).user


@dataclass(eq=False)
class NamedModel:
    request: LoadRequest
    reference: Reference

    @property
    def instance(self) -> ModelInstance:
        return self.reference.instance

    @property
    def device(self) -> str:
        return kind_of(self.instance.worker.device.name)


class Registry:
    def __init__(self, settings: LiveSettings, sources: Sources, loader: HandleLoader, placement: Placement) -> None:
        self._settings, self._sources, self._loader, self._placement = settings, sources, loader, placement
        self._instances = loader.instances
        self._files = NameFiles(Path(settings.now.names_dir))
        self.all: dict[str, NamedModel] = {}
        #: Why a name that should be there is not.
        self.failed: dict[str, str] = {}
        #: Those being loaded at a start or a reload. Whoever asks for one meanwhile waits.
        self.arriving: dict[str, asyncio.Task[None]] = {}
        self._configured: set[str] = set()
        #: The clients that have opened a name.
        self._followers: WeakSet[HandleTable] = WeakSet()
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

    async def arrived(self) -> None:
        """Waits until no name is being loaded."""
        while arriving := [task for task in self.arriving.values() if not task.done()]:
            await asyncio.wait(arriving)

    async def open(self, handles: HandleTable, request: LoadRequest, progress: Progress) -> Loaded:
        """Gives a client a handle that follows the name."""
        name, number = request.name, request.handle
        former = handles.all.get(number)
        if former and former.name == name and name not in self.all:  # Unloaded, and its holder's worker was lost.
            with former.reference.copy() as reference:
                return await handles.set(number, former._replace(reference=reference), progress)
        while True:
            named = await self.get(name)
            loaded = await self.set_handle(handles, number, named, progress, serve_first=request.serve_first)
            if self.all.get(name, named) is named:
                return loaded
            number = loaded.handle  # It was replaced meanwhile, before this client was among its followers.

    async def set_handle(
        self, handles: HandleTable, number: int, named: NamedModel, progress: Progress = lambda _: None, **how: bool
    ) -> Loaded:
        """Makes a client's handle stand for the model, on the client's own tile. `how` is for the ModelHandle."""
        request, client = named.request, handles.client
        worker = client.worker = client.worker or named.instance.worker
        if kind_of(worker.device.name) != named.device:
            raise InvalidArgument(
                f"{request.name!r} is on {named.device}, and this client on {worker.device.name}; "
                f"connect with device={named.device!r}"
            )
        try:
            reference = (
                self._instances.share(named.instance)
                if worker is named.instance.worker and named.instance.references
                else await self._instances.hold(worker, request.source, request.options, named.instance.owners[0])
            )
        except Incomplete:
            raise NotFound(f"the files of {request.name!r} have gone from the store; load it again") from None
        self._followers.add(handles)
        with reference:
            handle = ModelHandle(reference, request.options, request.serving, request.name, **how)
            return await handles.set(number, handle, progress)

    def check_may_set(
        self, identity: Identity, name: str, same: Callable[[NamedModel], bool] = lambda _: False
    ) -> None:
        options.model_name(name)
        if name in self.all and same(self.all[name]):
            return
        if name in self._configured:
            raise PermissionDenied(f"{name!r} is named in the daemon's configuration; change it there, and reload")
        if name in self.all or name in self.arriving or name in self.failed:
            identity.require_administrator(self._settings.now, "replacing or unloading a named model")
        elif identity.uid is None:
            raise PermissionDenied("a guest may open named models, and not name one")
        elif len(self.all) >= _MOST_NAMES:
            raise LimitExceeded(f"the daemon has {_MOST_NAMES} named models already; unload some")

    async def give(self, identity: Identity, request: LoadRequest, reference: Reference) -> None:
        """Names an instance that is loaded."""
        instance, name = reference.instance, request.name
        request = LoadRequest(name=name, source=instance.source, options=request.options, serving=request.serving)

        def same(named: NamedModel) -> bool:
            alike = named.request.options == request.options and named.request.serving == request.serving
            return alike and named.instance.key == instance.key

        async with self._changing(name):
            self.check_may_set(identity, name, same)
            if name in self.all and same(self.all[name]):
                return
            for blob in files_of(instance.source):
                await asyncio.to_thread(self._sources.store.make_durable, blob)
            saving = asyncio.ensure_future(asyncio.to_thread(self._files.save, instance.worker.device.name, request))
            try:
                await asyncio.shield(saving)
            finally:  # A name that is on disk is given, even if the caller has left meanwhile.
                await saving
                await self._set(request, reference)

    async def _set(self, request: LoadRequest, reference: Reference) -> None:
        """Points a name at an instance. The old one serves each client until that client's handle has moved."""
        former = self.all.get(request.name)
        self.failed.pop(request.name, None)
        if former and former.request == request and former.instance is reference.instance:
            return
        named = self.all[request.name] = NamedModel(request, reference.copy())
        log.info("named", name=request.name, model=named.instance.source.label, replaced=former is not None)
        moves = [
            self._move(handles, number, named)
            for handles in self._followers
            for number, handle in handles.all.items()
            if handle.name == request.name
        ]
        try:
            await asyncio.shield(asyncio.gather(*moves))
        finally:
            if former:
                self._let_go(former)

    async def _move(self, handles: HandleTable, number: int, named: NamedModel) -> None:
        if not (former := handles.all.get(number)):
            return
        try:
            how = {"serve_first": former.serve_first, "own_state": former.own_state}
            notice = Reply(loaded=await self.set_handle(handles, number, named, lambda _: None, **how))
        except (DeviceLost, Cancelled):  # It opens the name again on its next worker, or it has let go.
            return
        except Error as error:
            notice = Reply(warning=f"{named.request.name!r} was replaced, and this client keeps the old model: {error}")
        handles.notify(notice)

    def _let_go(self, named: NamedModel) -> None:
        named.reference.close()
        if not named.instance.references and named.instance.id in self._instances.all:
            self._instances.unload(named.instance)

    async def remove(self, identity: Identity, name: str) -> None:
        if name not in self.failed:
            await self.get(name)
        async with self._changing(name):
            self.check_may_set(identity, name)
            await asyncio.to_thread(self._files.remove, name)
            self._forget(name)
            log.info("a name was removed", name=name)

    def _forget(self, name: str) -> None:
        self.failed.pop(name, None)
        if named := self.all.pop(name, None):
            self._let_go(named)

    def restore(self) -> None:
        """Loads the names that were stored or are configured, at a start."""
        for device, request in self._files.read():
            if request.name not in self._settings.now.models:
                self._arrive(request.name, partial(self._load, device, request))
        self.configure()

    def configure(self) -> None:
        """Reads the configured models' files, at a start and at each reload."""
        models = self._settings.now.models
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
        with await self._instances.hold(worker, request.source, request.options, _OWN_USER) as reference:
            check = SetHandle(model=reference.instance.id, serving=request.serving, options=request.options)
            handle = ModelHandle(reference, request.options, request.serving)
            for attempts_left in range(3, -1, -1):
                with suppress(DeviceLost) if attempts_left else ExitStack():
                    await worker.call(await self._loader.load(handle), Command(set_handle=check))
                    break
            await self._set(request, reference)

    async def _load_configured(self, name: str, model: dict[str, Any]) -> None:
        files, device = await asyncio.to_thread(ModelSource, model.pop("path")), model.pop("device")
        compile_options, serving = options.load_options(model)
        with ExitStack() as leases:
            source = await self._sources.read_local(files, _OWN_USER, self._settings.now, leases)
            await self._load(device, LoadRequest(name=name, source=source, options=compile_options, serving=serving))
