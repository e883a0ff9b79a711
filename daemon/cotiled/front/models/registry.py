"""Named models. They stay loaded, come back after a restart, and can be replaced or rolled back while in use."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from cotile_proto import options
from cotile_proto.errors import DeviceLost, Error, LimitExceeded, NotFound, PermissionDenied
from cotile_proto.model_source import ModelSource
from cotile_proto.text import listed
from cotile_proto.v1.internal_pb2 import Command, SetHandle
from cotile_proto.v1.service_pb2 import Loaded, LoadRequest, OpenTile
from cotiled.config.settings import LiveSettings
from cotiled.front.identity import Identity
from cotiled.front.models.following import Followers, NamedModel, warning_for
from cotiled.front.models.handles import HandleLoader, HandleTable, ModelHandle
from cotiled.front.models.instance import Reference
from cotiled.front.models.sources import Incomplete, Sources, files_of
from cotiled.front.supervisor.devices import kind_of
from cotiled.front.supervisor.placement import Placement
from cotiled.front.tasks import Progress, spawn
from cotiled.logs import log
from cotiled.store.names import NameFiles, StoredModel, StoredName

_MOST_NAMES = 1024
_OWN_USER = Identity(os.geteuid()).user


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
        #: What the files hold. A configured name has none.
        self._stored: dict[str, StoredName] = {}
        self.followers = Followers(self._instances)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def _changing(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    async def get(self, name: str) -> NamedModel:
        if name not in self.all:
            await self._arrival(name)
        if name in self.all:
            return self.all[name]
        if name in self.failed:
            raise NotFound(f"the model named {name!r} could not be loaded; the daemon's log says why")
        raise self._unknown(name)

    async def _arrival(self, name: str) -> None:
        if name in self.arriving:
            await asyncio.wait([self.arriving[name]])

    def _unknown(self, name: str) -> NotFound:
        return NotFound(f"there is no model named {name[:200]!r}; the names are {listed(sorted(self.all))}")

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
            loaded = await self.followers.set_handle(handles, number, named, progress, serve_first=request.serve_first)
            if self.all.get(name, named) is named:
                return loaded
            number = loaded.handle  # It was replaced meanwhile, before this client was among its followers.

    def check_may_set(
        self, identity: Identity, name: str, same: Callable[[NamedModel], bool] = lambda _: False
    ) -> None:
        options.model_name(name)
        if name in self.all and same(self.all[name]):
            return
        if name in self._configured:
            raise PermissionDenied(f"{name!r} is named in the daemon's configuration; change it there, and reload")
        if name in self.all or name in self.arriving or name in self.failed:
            stored = self._stored.get(name)
            if not ((stored and stored.owner == identity.user) or identity.is_administrator(self._settings.now)):
                raise PermissionDenied(
                    f"changing the name {name!r} is for the user who gave it, the daemon's user, root, "
                    "and those in its setting `administrators`"
                )
        elif identity.uid is None:
            raise PermissionDenied("a guest may open named models, and not name one")
        elif len(self.all) >= _MOST_NAMES:
            raise LimitExceeded(f"the daemon has {_MOST_NAMES} named models already; unload some")

    async def give(self, identity: Identity, request: LoadRequest, reference: Reference) -> str:
        """Names an instance that is loaded. Returns a warning if it replaces one with other inputs or outputs."""
        instance, name = reference.instance, request.name
        request = LoadRequest(name=name, source=instance.source, options=request.options, serving=request.serving)
        model = StoredModel(instance.worker.device.name, request)

        def same(named: NamedModel) -> bool:
            alike = named.request.options == request.options and named.request.serving == request.serving
            return alike and named.instance.key == instance.key

        async with self._changing(name):
            self.check_may_set(identity, name, same)
            former = self._stored.get(name)
            if name in self.all and same(self.all[name]):
                if former and not await asyncio.to_thread(self._files.has, name):  # Someone has removed it.
                    await asyncio.to_thread(self._save, former)
                return ""
            if not former:
                return await self._change(StoredName(model, identity.user), reference)
            # The same model may come again because it could not be loaded.
            previous = former.previous if former.current == model else former.current
            return await self._change(StoredName(model, former.owner, previous), reference)

    async def roll_back(self, identity: Identity, name: str) -> Loaded:
        """Swaps a name's model with the one that it replaced."""
        await self._arrival(name)
        async with self._changing(name):
            if name not in self.all and name not in self.failed:
                raise self._unknown(name)
            self.check_may_set(identity, name)
            if not (stored := self._stored.get(name)) or not (model := stored.previous):
                raise NotFound(f"{name!r} has replaced no model, so there is none to bring back")
            try:
                reference = await self._load(model, identity.user)
            except Incomplete:
                raise NotFound(f"the files of the model before {name!r} have gone from the store") from None
            with reference:
                warning = await self._change(StoredName(model, stored.owner, stored.current), reference)
                handle = ModelHandle(
                    reference, model.request.options, model.request.serving, model.request.source.label
                )
                (loaded := handle.describe(0)).record.warnings[:] = [warning] if warning else []
                return loaded

    def _save(self, stored: StoredName) -> None:
        for blob in files_of(stored.current.request.source):
            self._sources.store.make_durable(blob)
        self._files.save(stored)

    async def _change(self, stored: StoredName, reference: Reference) -> str:
        saving = asyncio.ensure_future(asyncio.to_thread(self._save, stored))
        try:
            await asyncio.shield(saving)
        finally:  # A name that is on disk is given, even if the caller has left meanwhile.
            await saving
            self._stored[stored.current.request.name] = stored
            warning = await self._set(stored.current.request, reference)
        return warning

    async def _set(self, request: LoadRequest, reference: Reference) -> str:
        """Points a name at an instance. The old one serves each client until that client's handle has moved."""
        former = self.all.get(name := request.name)
        self.failed.pop(name, None)
        if former and former.request == request and former.instance is reference.instance:
            return ""
        named = self.all[name] = NamedModel(request, reference.copy())
        log.info("named", name=name, model=named.instance.source.label, replaced=former is not None)
        if warning := warning_for(name, former.signature, named.signature) if former else "":
            log.warning("a replacement has other inputs or outputs", name=name, detail=warning)
        try:
            await self.followers.move_to(named, warning)
        finally:
            if former:
                self._let_go(former)
        return warning

    def _let_go(self, named: NamedModel) -> None:
        named.reference.close()
        if not named.instance.references and not named.instance.unloaded:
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
        self._stored.pop(name, None)
        self.failed.pop(name, None)
        if named := self.all.pop(name, None):
            self._let_go(named)

    def restore(self) -> None:
        """Loads the names that were stored or are configured, at a start."""
        for name, stored in self._files.read():
            if name in self._settings.now.models:
                continue
            if isinstance(stored, str):
                self._fail(name, f"its file in names-v1 cannot be read: {stored}")
            else:
                self._stored[name] = stored
                self._arrive(name, partial(self._load_and_set, stored.current))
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

    def retry(self) -> None:
        """Tries again the stored names that could not be loaded, or did not come back after their worker was lost."""

        async def again(name: str) -> None:
            if name in self.all:
                await self._instances.restore(self.all[name].instance)
            elif name in self._stored:
                await self._load_and_set(self._stored[name].current)

        for name in self._stored.keys() - self.arriving.keys():
            if name not in self.all or self.all[name].instance.failure:
                self._arrive(name, partial(again, name))

    def _arrive(self, name: str, load: Callable[[], Awaitable[None]]) -> None:
        async def arrive() -> None:
            try:
                async with self._changing(name):
                    await load()
            except (Error, Incomplete) as error:
                self._fail(name, str(error) if isinstance(error, Error) else "its files have gone from the store")
            finally:
                if self.arriving.get(name) is asyncio.current_task():
                    del self.arriving[name]

        self.arriving[name] = spawn(arrive())

    def _fail(self, name: str, why: str) -> None:
        self.failed[name] = why
        log.error("a named model could not be loaded", name=name, error=why)

    async def _load(self, model: StoredModel, user: str = "") -> Reference:
        """Loads a model within the limits of `user`, if there is one. The caller closes the reference."""
        device, request = model
        try:
            worker = await self._placement.worker(OpenTile(device=device))
        except NotFound:  # The CPU may have been split otherwise.
            worker = await self._placement.worker(OpenTile(device=kind_of(device)))
        await self._placement.claim(worker)
        with await self._instances.hold(
            worker, request.source, request.options, user or _OWN_USER, user=user
        ) as reference:
            check = SetHandle(model=reference.instance.id, serving=request.serving, options=request.options)
            handle = ModelHandle(reference, request.options, request.serving)
            for attempts_left in range(3, -1, -1):
                with suppress(DeviceLost) if attempts_left else ExitStack():
                    await worker.call(await self._loader.load(handle), Command(set_handle=check))
                    break
            return reference.copy()

    async def _load_and_set(self, model: StoredModel) -> None:
        with await self._load(model) as reference:
            await self._set(model.request, reference)

    async def _load_configured(self, name: str, model: dict[str, Any]) -> None:
        files, device = await asyncio.to_thread(ModelSource, model.pop("path")), model.pop("device")
        compile_options, serving = options.load_options(model)
        with ExitStack() as leases:
            source = await self._sources.read_local(files, _OWN_USER, self._settings.now, leases)
            request = LoadRequest(name=name, source=source, options=compile_options, serving=serving)
            await self._load_and_set(StoredModel(device, request))
