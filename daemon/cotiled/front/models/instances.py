"""Loaded copies: one for each model and device, shared by all who hold it."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from cotile_proto.errors import DeviceLost, Error, InvalidModel, to_failure
from cotile_proto.v1.internal_pb2 import EngineWanted, LoadEngine, Order, Report
from cotile_proto.v1.model_pb2 import CompileOptions, Record, Source
from cotile_proto.v1.service_pb2 import CompileRequest
from cotiled import host
from cotiled.config.settings import Settings
from cotiled.front.models.compiler import Builder, Recipe
from cotiled.front.models.sources import Sources
from cotiled.front.supervisor.process import Child
from cotiled.front.supervisor.worker import Loss, Worker
from cotiled.front.tasks import Once, Progress, spawn
from cotiled.logs import log
from cotiled.store.cache import Entry

#: A model that has cost this many workers is set aside, for this long.
_STRIKES, _SET_ASIDE = 3, 600.0
#: Beyond this many copies that nobody holds, the oldest go at once.
_MOST_IDLE = 64
_RESTORES = 3


class Copy:
    def __init__(self, copy_id: int, key: str, worker: Worker, recipe: Recipe, owner: str) -> None:
        self.id, self.key, self.worker, self.recipe = copy_id, key, worker, recipe
        self.source: Source = recipe.units[0].source
        #: Those who have shown that they have the model. Its jobs run in the first one's process.
        self.owners = [owner]
        self.holders = 0
        self.idle_since = 0.0
        self.record: Record | None = None
        self.spirv = b""
        #: The worker process that has it loaded.
        self.child: Child | None = None
        self.loading = 0
        #: The source's files, and the cache entry of each engine: neither may be evicted.
        self.files = ExitStack()
        self.entries: dict[bytes, Entry] = {}
        self.fetching: set[asyncio.Task[None]] = set()

    def drop_engines(self) -> None:
        self.child = None
        for task in self.fetching:
            task.cancel()
        while self.entries:
            self.entries.popitem()[1].close()


def _engine_key(wanted: EngineWanted | None) -> bytes:
    return CompileOptions(shapes=wanted.shapes if wanted else {}).SerializeToString(deterministic=True)


class Copies:
    def __init__(self, settings: Callable[[], Settings], builder: Builder, sources: Sources) -> None:
        self._settings, self._builder, self._sources = settings, builder, sources
        self.all: dict[int, Copy] = {}
        self._by_key: dict[tuple[str, str], Copy] = {}
        self._ids = itertools.count(1)
        self._loading: Once[Child] = Once()
        self._strikes: dict[str, list[float]] = {}

    def hold(
        self, worker: Worker, source: Source, options: CompileOptions, owner: str, *, program: bool = False
    ) -> Copy:
        """Counts a reference, which `release` gives back. The copy may have yet to be loaded."""
        recipe = Recipe([CompileRequest.Unit(source=source)], [worker.device], options, program)
        key = recipe.key(self._settings())
        copy = self._by_key.get((worker.device.name, key)) or Copy(next(self._ids), key, worker, recipe, owner)
        with ExitStack() as files:
            self._sources.hold(source, None, files)
            copy.files.close()  # A file may have been dropped as damaged, and uploaded again.
            copy.files = files.pop_all()
        self.all[copy.id] = self._by_key[worker.device.name, key] = copy
        if owner not in copy.owners:
            copy.owners.append(owner)
        copy.holders += 1
        return copy

    def release(self, copy: Copy) -> None:
        copy.holders -= 1
        if not copy.holders:
            copy.idle_since = time.monotonic()
            idle = self._idle()
            for unwanted in idle[:-_MOST_IDLE] if copy.child else [copy]:
                self.unload(unwanted)

    async def load(self, copy: Copy, progress: Progress = lambda _: None) -> Child:
        """Makes sure that the worker has it, and returns that worker process."""
        if self.set_aside(copy):
            raise InvalidModel(
                f"{copy.source.label!r} is set aside: it crashed or hung the worker {_STRIKES} times. "
                f"It may be tried again in {_SET_ASIDE / 60:.0f} minutes, or after the daemon reloads (SIGHUP)"
            )
        return copy.child or await self._loading.do(copy.id, lambda tell: self._load(copy, tell), progress)

    async def _load(self, copy: Copy, progress: Progress) -> Child:
        starting = asyncio.ensure_future(copy.worker.ready())  # While the entry is checked or compiled.
        starting.add_done_callback(lambda done: done.cancelled() or done.exception())
        child = await self._load_engine(copy, None, progress)
        if child is not copy.worker.child:
            raise DeviceLost(f"the worker for {copy.worker.device.name} was replaced")
        copy.child = child
        log.info("loaded", model=copy.source.label, id=copy.id, device=copy.worker.device.name)
        return child

    async def _load_engine(self, copy: Copy, wanted: EngineWanted | None, progress: Progress) -> Child:
        recipe, worker, rebuild = copy.recipe, copy.worker, bool(wanted and wanted.rebuild)
        if wanted:
            options = CompileOptions(shapes=wanted.shapes)
            options.MergeFrom(recipe.options)
            recipe = recipe._replace(options=options)
        while True:
            entry, cached = await self._builder.entry(recipe, copy.owners[0], progress, rebuild=rebuild)
            load = LoadEngine(model=copy.id, folder=str(entry.files), record=entry.record, wanted=wanted)
            load.cached = cached and not entry.rebuilt
            try:
                progress("loading")
                child = await worker.ready()
                await self._send(copy, child, load)
            except BaseException as error:
                entry.close()
                if cached and isinstance(error, Error) and not isinstance(error, DeviceLost) and worker.child:
                    log.warning("a cache entry does not load, and is compiled again", key=entry.key, error=str(error))
                    rebuild = True
                    continue
                raise
            if former := copy.entries.pop(_engine_key(wanted), None):
                former.close()
            copy.entries[_engine_key(wanted)] = entry
            if not wanted:
                copy.record = entry.record
                copy.spirv = (entry.files / entry.record.main).read_bytes() if recipe.program else b""
            return child

    async def _send(self, copy: Copy, child: Child, load: LoadEngine) -> None:
        """The worker cannot give a load up, so one that is cancelled is still seen to its end."""

        def ended(done: asyncio.Future[None]) -> None:
            copy.loading -= 1
            if not (done.cancelled() or done.exception()) and copy.id not in self.all:
                copy.worker.tell(Order(unload=copy.id))

        copy.loading += 1
        loading = asyncio.ensure_future(copy.worker.load(child, Order(load=load), first=copy.record is None))
        loading.add_done_callback(ended)
        await asyncio.shield(loading)

    def hear(self, report: Report) -> None:
        """A worker wants an engine, or has evicted one."""
        if report.HasField("wanted") and (copy := self.all.get(report.wanted.model)):
            copy.fetching.add(task := spawn(self._supply(copy, report.wanted)))
            task.add_done_callback(copy.fetching.discard)
        elif (copy := self.all.get(report.evicted.model)) and (
            entry := copy.entries.pop(_engine_key(report.evicted), None)
        ):
            entry.close()

    async def _supply(self, copy: Copy, wanted: EngineWanted) -> None:
        try:
            await self._load_engine(copy, wanted, lambda _: None)
        except Exception as error:
            if not isinstance(error, Error):
                log.error("an engine could not be supplied", exc_info=error)
            copy.worker.tell(Order(load=LoadEngine(model=copy.id, wanted=wanted, failure=to_failure(error))))

    def lost(self, worker: Worker, loss: Loss) -> None:
        """The models that are held come back from the cache, in a new worker."""
        for copy in [copy for copy in self.all.values() if copy.worker is worker]:
            blamed = loss.culprit.model == copy.id if loss.culprit else loss.suspect_loads and copy.loading
            if blamed:
                self._strike(copy, loss)
            copy.drop_engines()
            if not copy.holders:
                self.unload(copy)
            elif copy.record and not self.set_aside(copy):
                spawn(self._restore(copy))

    def _strike(self, copy: Copy, loss: Loss) -> None:
        now = time.monotonic()
        self._strikes = {key: times for key, times in self._strikes.items() if now - times[-1] < _SET_ASIDE}
        self._strikes.setdefault(copy.key, []).append(now)
        who = {"client": loss.culprit.client} if loss.culprit else {}
        log.warning("a model cost a worker", model=copy.source.label, set_aside=self.set_aside(copy), **who)

    async def _restore(self, copy: Copy) -> None:
        if copy.id not in self.all:  # Its last holder left in the meantime.
            return
        copy.holders += 1
        try:
            for _ in range(_RESTORES):
                with suppress(DeviceLost):  # It may have joined a load that the last worker took with it.
                    await self.load(copy)
                    break
        except Error as error:  # Whoever asks for it next will try again, and hear why not.
            log.warning("a model did not come back", model=copy.source.label, error=str(error))
        finally:
            self.release(copy)

    def set_aside(self, copy: Copy) -> bool:
        return sum(time.monotonic() - when < _SET_ASIDE for when in self._strikes.get(copy.key, ())) >= _STRIKES

    def pardon(self) -> None:
        self._strikes.clear()

    def _idle(self) -> list[Copy]:
        return sorted((copy for copy in self.all.values() if not copy.holders), key=lambda copy: copy.idle_since)

    def unload_idle(self, now: float) -> None:
        settings = self._settings()
        if idle := self._idle():
            pressed = host.memory()[1] >= settings.memory_pressure
            for copy in idle:
                if now - copy.idle_since >= settings.model_idle or (pressed and copy is idle[0]):
                    self.unload(copy)

    def unload(self, copy: Copy) -> None:
        if copy.child:
            log.info("unloaded", model=copy.source.label, id=copy.id, device=copy.worker.device.name)
        del self.all[copy.id], self._by_key[copy.worker.device.name, copy.key]
        copy.worker.tell(Order(unload=copy.id))
        copy.drop_engines()
        copy.files.close()
