"""Loaded copies: one for each model and device, shared by all who hold it."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from cotile_proto.errors import DeviceLost, Error, InvalidModel, to_failure
from cotile_proto.v1.internal_pb2 import Command, EngineWanted, LoadEngine, Response
from cotile_proto.v1.model_pb2 import CompileOptions, Record, Source
from cotile_proto.v1.service_pb2 import CompileRequest
from cotiled import host
from cotiled.config.settings import Settings
from cotiled.front.models.compiler import Compiler, Recipe
from cotiled.front.models.sources import Sources
from cotiled.front.supervisor.process import ChildProcess
from cotiled.front.supervisor.worker import Loss, Worker
from cotiled.front.tasks import Once, Progress, spawn
from cotiled.logs import log
from cotiled.store.cache import Entry

#: A model that has cost this many workers is set aside, for this long.
_CRASHES_TO_QUARANTINE, _QUARANTINE_SECONDS = 3, 600.0
#: Beyond this many copies that nobody holds, the oldest go at once.
_MOST_IDLE = 64
_RESTORES = 3


class ModelInstance:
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
        self.child: ChildProcess | None = None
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


class Instances:
    def __init__(self, settings: Callable[[], Settings], compiler: Compiler, sources: Sources) -> None:
        self._settings, self._compiler, self._sources = settings, compiler, sources
        self.all: dict[int, ModelInstance] = {}
        self._by_key: dict[tuple[str, str], ModelInstance] = {}
        self._ids = itertools.count(1)
        self._loading: Once[ChildProcess] = Once()
        self._crashes: dict[str, list[float]] = {}

    def hold(
        self, worker: Worker, source: Source, options: CompileOptions, owner: str, *, program: bool = False
    ) -> ModelInstance:
        """Counts a reference, which `release` gives back. The copy may have yet to be loaded."""
        recipe = Recipe([CompileRequest.Unit(source=source)], [worker.device], options, program)
        key = recipe.key(self._settings())
        instance = self._by_key.get((worker.device.name, key)) or ModelInstance(
            next(self._ids), key, worker, recipe, owner
        )
        with ExitStack() as files:
            self._sources.hold(source, None, files)
            instance.files.close()  # A file may have been dropped as damaged, and uploaded again.
            instance.files = files.pop_all()
        self.all[instance.id] = self._by_key[worker.device.name, key] = instance
        if owner not in instance.owners:
            instance.owners.append(owner)
        instance.holders += 1
        return instance

    def release(self, instance: ModelInstance) -> None:
        instance.holders -= 1
        if not instance.holders:
            instance.idle_since = time.monotonic()
            idle = self._idle()
            for unwanted in idle[:-_MOST_IDLE] if instance.child else [instance]:
                self.unload(unwanted)

    async def load(self, instance: ModelInstance, progress: Progress = lambda _: None) -> ChildProcess:
        """Makes sure that the worker has it, and returns that worker process."""
        if self.is_quarantined(instance):
            raise InvalidModel(
                f"{instance.source.label!r} is set aside: it crashed or hung the worker {_CRASHES_TO_QUARANTINE} times. "
                f"It may be tried again in {_QUARANTINE_SECONDS / 60:.0f} minutes, or after the daemon reloads (SIGHUP)"
            )
        return instance.child or await self._loading.do(instance.id, lambda tell: self._load(instance, tell), progress)

    async def _load(self, instance: ModelInstance, progress: Progress) -> ChildProcess:
        starting = asyncio.ensure_future(instance.worker.ready())  # While the entry is checked or compiled.
        starting.add_done_callback(lambda done: done.cancelled() or done.exception())
        child = await self._load_engine(instance, None, progress)
        if child is not instance.worker.child:
            raise DeviceLost(f"the worker for {instance.worker.device.name} was replaced")
        instance.child = child
        log.info("loaded", model=instance.source.label, id=instance.id, device=instance.worker.device.name)
        return child

    async def _load_engine(
        self, instance: ModelInstance, wanted: EngineWanted | None, progress: Progress
    ) -> ChildProcess:
        recipe, worker, rebuild = instance.recipe, instance.worker, bool(wanted and wanted.rebuild)
        if wanted:
            options = CompileOptions(shapes=wanted.shapes)
            options.MergeFrom(recipe.options)
            recipe = recipe._replace(options=options)
        while True:
            entry, cached = await self._compiler.entry(recipe, instance.owners[0], progress, rebuild=rebuild)
            load = LoadEngine(model=instance.id, folder=str(entry.files), record=entry.record, wanted=wanted)
            load.cached = cached and not entry.rebuilt
            try:
                progress("loading")
                child = await worker.ready()
                await self._send(instance, child, load)
            except BaseException as error:
                entry.close()
                if cached and isinstance(error, Error) and not isinstance(error, DeviceLost) and worker.child:
                    log.warning("a cache entry does not load, and is compiled again", key=entry.key, error=str(error))
                    rebuild = True
                    continue
                raise
            if former := instance.entries.pop(_engine_key(wanted), None):
                former.close()
            instance.entries[_engine_key(wanted)] = entry
            if not wanted:
                instance.record = entry.record
                instance.spirv = (entry.files / entry.record.main).read_bytes() if recipe.program else b""
            return child

    async def _send(self, instance: ModelInstance, child: ChildProcess, load: LoadEngine) -> None:
        """The worker cannot give a load up, so one that is cancelled is still seen to its end."""

        def ended(done: asyncio.Future[None]) -> None:
            instance.loading -= 1
            if not (done.cancelled() or done.exception()) and instance.id not in self.all:
                instance.worker.tell(Command(unload=instance.id))

        instance.loading += 1
        loading = asyncio.ensure_future(instance.worker.load(child, Command(load=load), first=instance.record is None))
        loading.add_done_callback(ended)
        await asyncio.shield(loading)

    def hear(self, report: Response) -> None:
        """A worker wants an engine, or has evicted one."""
        if report.HasField("wanted") and (instance := self.all.get(report.wanted.model)):
            instance.fetching.add(task := spawn(self._supply(instance, report.wanted)))
            task.add_done_callback(instance.fetching.discard)
        elif (instance := self.all.get(report.evicted.model)) and (
            entry := instance.entries.pop(_engine_key(report.evicted), None)
        ):
            entry.close()

    async def _supply(self, instance: ModelInstance, wanted: EngineWanted) -> None:
        try:
            await self._load_engine(instance, wanted, lambda _: None)
        except Exception as error:
            if not isinstance(error, Error):
                log.error("an engine could not be supplied", exc_info=error)
            instance.worker.tell(Command(load=LoadEngine(model=instance.id, wanted=wanted, failure=to_failure(error))))

    def lost(self, worker: Worker, loss: Loss) -> None:
        """The models that are held come back from the cache, in a new worker."""
        for instance in [instance for instance in self.all.values() if instance.worker is worker]:
            blamed = loss.culprit.model == instance.id if loss.culprit else loss.suspect_loads and instance.loading
            if blamed:
                self._record_crash(instance, loss)
            instance.drop_engines()
            if not instance.holders:
                self.unload(instance)
            elif instance.record and not self.is_quarantined(instance):
                spawn(self._restore(instance))

    def _record_crash(self, instance: ModelInstance, loss: Loss) -> None:
        now = time.monotonic()
        self._crashes = {key: times for key, times in self._crashes.items() if now - times[-1] < _QUARANTINE_SECONDS}
        self._crashes.setdefault(instance.key, []).append(now)
        who = {"client": loss.culprit.client} if loss.culprit else {}
        log.warning(
            "a model cost a worker", model=instance.source.label, set_aside=self.is_quarantined(instance), **who
        )

    async def _restore(self, instance: ModelInstance) -> None:
        if instance.id not in self.all:  # Its last holder left in the meantime.
            return
        instance.holders += 1
        try:
            for _ in range(_RESTORES):
                with suppress(DeviceLost):  # It may have joined a load that the last worker took with it.
                    await self.load(instance)
                    break
        except Error as error:  # Whoever asks for it next will try again, and hear why not.
            log.warning("a model did not come back", model=instance.source.label, error=str(error))
        finally:
            self.release(instance)

    def is_quarantined(self, instance: ModelInstance) -> bool:
        return (
            sum(time.monotonic() - when < _QUARANTINE_SECONDS for when in self._crashes.get(instance.key, ()))
            >= _CRASHES_TO_QUARANTINE
        )

    def end_quarantine(self) -> None:
        self._crashes.clear()

    def _idle(self) -> list[ModelInstance]:
        return sorted(
            (instance for instance in self.all.values() if not instance.holders),
            key=lambda instance: instance.idle_since,
        )

    def unload_idle(self, now: float) -> None:
        settings = self._settings()
        if idle := self._idle():
            pressed = host.memory()[1] >= settings.memory_pressure
            for instance in idle:
                if now - instance.idle_since >= settings.model_idle or (pressed and instance is idle[0]):
                    self.unload(instance)

    def unload(self, instance: ModelInstance) -> None:
        if instance.child:
            log.info("unloaded", model=instance.source.label, id=instance.id, device=instance.worker.device.name)
        del self.all[instance.id], self._by_key[instance.worker.device.name, instance.key]
        instance.worker.tell(Command(unload=instance.id))
        instance.drop_engines()
        instance.files.close()
