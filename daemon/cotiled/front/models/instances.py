"""Model instances: one for each model and device, shared by all who hold it."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from cotile_proto.errors import DeviceLost, Error, LimitExceeded, to_failure
from cotile_proto.v1.internal_pb2 import Command, EngineWanted, Inspection, LoadEngine, Response, SetSignature
from cotile_proto.v1.model_pb2 import CompileOptions, Record, Signature, Source
from cotile_proto.v1.service_pb2 import CompileRequest
from cotile_proto.v1.values_pb2 import Empty
from cotiled import host
from cotiled.config.settings import LiveSettings
from cotiled.front.models import usage
from cotiled.front.models.caveats import caveats
from cotiled.front.models.compiler import Compiler, Recipe
from cotiled.front.models.quarantine import Quarantine
from cotiled.front.models.restores import Restores
from cotiled.front.models.sources import Sources
from cotiled.front.supervisor.process import ChildProcess
from cotiled.front.supervisor.worker import Loss, Worker
from cotiled.front.tasks import Once, Progress, spawn
from cotiled.logs import log
from cotiled.store.cache import Entry

#: Beyond this many instances that nobody holds, the oldest go at once.
_MOST_IDLE = 64
_RESTORES = 3
_UNLOAD_SECONDS = 10.0
#: Work that nobody waits for leaves the cores to a model's first runs for this long.
BACKGROUND_DELAY = 1.0


class ModelInstance:
    def __init__(self, instance_id: int, key: str, worker: Worker, recipe: Recipe, owner: str) -> None:
        self.id, self.key, self.worker, self.recipe = instance_id, key, worker, recipe
        self.source: Source = recipe.units[0].source
        #: Those who have shown that they have the model. Its jobs run in the first one's process.
        self.owners = [owner]
        self.references: set[Reference] = set()
        #: How many of the references count against each user.
        self.users: Counter[str] = Counter()
        self.size = 0
        self.idle_since = 0.0
        self.record: Record | None = None
        self.spirv = b""
        #: The worker process that has it loaded.
        self.process: ChildProcess | None = None
        self.loading = 0
        #: Why it did not come back after the loss of its worker, until it has.
        self.failure = ""
        #: The source's files, and the cache entry of each engine: neither may be evicted.
        self.files = ExitStack()
        self.entries: dict[bytes, Entry] = {}
        self.fetching: set[asyncio.Task[None]] = set()
        self.analysis: asyncio.Task[None] | None = None
        self.analysis_is_urgent = False
        #: What an analysis has found, if it succeeded.
        self.analysed: Signature | None = None

    @property
    def pending(self) -> bool:
        """Whether it is loaded, and its analysis has not ended."""
        return bool(self.record and self.record.signature.analysis == Signature.PENDING)

    async def store_analysis(self) -> None:
        if self.analysed and (entry := self.entries.get(_engine_key(None))):
            with suppress(OSError):  # It is then made again at the next load.
                await asyncio.to_thread(entry.store_analysis, self.analysed)

    def stop_analysis(self) -> None:
        if self.analysis:
            self.analysis.cancel()

    def fetch(self, work: Coroutine[Any, Any, None]) -> None:
        """Starts work on one of its engines, which ends if those are dropped."""
        self.fetching.add(task := spawn(work))
        task.add_done_callback(self.fetching.discard)

    def drop_engines(self) -> None:
        self.process = None
        for task in self.fetching:
            task.cancel()
        while self.entries:
            self.entries.popitem()[1].close()


class Reference:
    """Keeps an instance from being unloaded, until it is closed. It counts against `user`, if there is one."""

    def __init__(self, instance: ModelInstance, on_idle: Callable[[ModelInstance], None], user: str = "") -> None:
        self.instance, self._on_idle, self._user = instance, on_idle, user
        self._charge = Counter([user] if user else [])
        instance.users += self._charge
        #: Called when the instance's analysis has ended.
        self.on_analysed: Callable[[], object] = lambda: None
        instance.references.add(self)

    def copy(self) -> "Reference":
        return Reference(self.instance, self._on_idle, self._user)

    def close(self) -> None:
        self.instance.references.remove(self)
        self.instance.users -= self._charge
        if not self.instance.references:
            self._on_idle(self.instance)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _engine_key(wanted: EngineWanted | None) -> bytes:
    return CompileOptions(shapes=wanted.shapes if wanted else {}).SerializeToString(deterministic=True)


class Instances:
    def __init__(self, settings: LiveSettings, compiler: Compiler, sources: Sources) -> None:
        self._settings, self._compiler, self._sources = settings, compiler, sources
        self.all: dict[int, ModelInstance] = {}
        self.quarantine = Quarantine()
        self._by_key: dict[tuple[str, str], ModelInstance] = {}
        #: Those that have become idle, oldest first. Some may be held again by now.
        self._were_idle: dict[ModelInstance, None] = {}
        self._ids = itertools.count(1)
        self._loading: Once[ChildProcess] = Once()
        self._restores: defaultdict[Worker, Restores] = defaultdict(Restores)

    async def hold(
        self,
        worker: Worker,
        source: Source,
        options: CompileOptions,
        owner: str,
        *,
        user: str = "",
        program: bool = False,
    ) -> Reference:
        """Finds or makes a model's instance on a worker, within `user`'s limits. It may have yet to be loaded."""
        recipe = Recipe([CompileRequest.Unit(source=source)], [worker.device], options, program)
        key = recipe.key(self._settings.now)
        where = worker.device.name, key
        with ExitStack() as files:
            size = await self._sources.hold(source, None, files)
            instance = self._by_key.get(where) or ModelInstance(next(self._ids), key, worker, recipe, owner)
            if user and user not in instance.users:
                usage.check_limits(self.all.values(), user, size, self._settings.now)
            instance.files.close()  # A file may have been dropped as damaged, and uploaded again.
            instance.files, instance.size = files.pop_all(), size
        self.all[instance.id] = self._by_key[where] = instance
        if owner not in instance.owners:
            instance.owners.append(owner)
        return Reference(instance, self._became_idle, user)

    def share(self, instance: ModelInstance) -> Reference:
        """A further reference to an instance, which counts against nobody."""
        return Reference(instance, self._became_idle)

    def _became_idle(self, instance: ModelInstance) -> None:
        instance.idle_since = time.monotonic()
        self._were_idle.pop(instance, None)
        self._were_idle[instance] = None
        for unwanted in self._idle()[:-_MOST_IDLE] if instance.process else [instance]:
            self.unload(unwanted)

    async def load(self, instance: ModelInstance, progress: Progress = lambda _: None) -> ChildProcess:
        """Makes sure that the worker has it, and returns that worker process."""
        with self._restores[instance.worker].asked_for() if instance.record else nullcontext():
            return await self._load_once(instance, progress)

    async def _load_once(self, instance: ModelInstance, progress: Progress = lambda _: None) -> ChildProcess:
        self.quarantine.check(instance.key, instance.source.label)
        return instance.process or await self._loading.do(
            instance.id, lambda tell: self._load(instance, tell), progress
        )

    async def _load(self, instance: ModelInstance, progress: Progress) -> ChildProcess:
        worker = instance.worker
        starting = asyncio.ensure_future(worker.ready())  # While the entry is checked or compiled.
        starting.add_done_callback(lambda done: done.cancelled() or done.exception())
        load = partial(self._load_engine, instance, None, progress)
        process = await (self._restores[worker].in_turn(load) if instance.record else load())
        if process is not worker.process:
            raise DeviceLost(f"the worker for {worker.device.name} was replaced")
        instance.process, instance.failure = process, ""
        log.info("loaded", model=instance.source.label, id=instance.id, device=worker.device.name)
        if instance.entries[_engine_key(None)].record.provisional:
            instance.fetch(self._finalise(instance))
        return process

    async def _finalise(self, instance: ModelInstance) -> None:
        """Replaces a provisional entry and its engine."""
        await asyncio.sleep(BACKGROUND_DELAY)
        try:
            await self._compiler.finalise(instance.recipe, instance.owners[0], urgent=instance.analysis_is_urgent)
            if instance.record and not instance.pending and not instance.analysis:  # It came with the provisional one.
                instance.analysed = instance.record.signature
            await self._load_engine(instance, EngineWanted(model=instance.id), lambda _: None)
            await instance.store_analysis()
        except Error as error:
            log.warning("a provisional cache entry stays", model=instance.source.label, error=str(error))

    async def _load_engine(
        self, instance: ModelInstance, wanted: EngineWanted | None, progress: Progress
    ) -> ChildProcess:
        recipe, worker, rebuild = instance.recipe, instance.worker, bool(wanted and wanted.rebuild)
        if wanted:
            options = CompileOptions(shapes=wanted.shapes)
            options.MergeFrom(recipe.options)
            recipe = recipe._replace(options=options)
        found = Inspection() if recipe.program else await self._sources.inspect(instance.source, instance.owners[0])
        random = found.random if found.HasField("random") else None
        warnings = [] if wanted else caveats(found, worker.device)
        while True:
            entry, cached = await self._compiler.entry(recipe, instance.owners[0], progress, rebuild=rebuild)
            entry.record.MergeFrom(Record(random=random, warnings=warnings))
            load = LoadEngine(model=instance.id, folder=str(entry.files), record=entry.record, wanted=wanted)
            load.cached = cached and not entry.rebuilt
            try:
                spirv = (
                    await asyncio.to_thread(Path.read_bytes, entry.files / entry.record.main) if recipe.program else b""
                )
                progress("loading")
                process = await worker.ready()
                entry.record.MergeFrom(await self._send(instance, process, load))
            except BaseException as error:
                entry.close()
                damaged = isinstance(error, Error) and not isinstance(error, DeviceLost | LimitExceeded)
                if damaged and not rebuild and worker.process:
                    log.warning("a cache entry does not load, and is compiled again", key=entry.key, error=str(error))
                    rebuild = True
                    continue
                if damaged and worker.process:
                    await asyncio.to_thread(self._compiler.cache.blob_dir.remove, entry.key)
                raise
            if former := instance.entries.pop(_engine_key(wanted), None):
                former.close()
            instance.entries[_engine_key(wanted)] = entry
            if not wanted:
                if instance.record and not instance.pending:  # An analysis may have ended since the entry was read.
                    signature = SetSignature(model=instance.id, signature=instance.record.signature)
                    worker.tell(Command(set_signature=signature))
                instance.record = instance.record or entry.record
                instance.spirv = spirv
            return process

    async def _send(self, instance: ModelInstance, process: ChildProcess, load: LoadEngine) -> Record:
        """Has the worker load an engine. It cannot give that up, so a cancelled load is still seen to its end."""

        def ended(done: asyncio.Future[Record]) -> None:
            instance.loading -= 1
            if not (done.cancelled() or done.exception()) and instance.id not in self.all:
                instance.worker.tell(Command(unload=instance.id))

        instance.loading += 1
        loading = asyncio.ensure_future(instance.worker.load(process, Command(load=load), first=not instance.record))
        loading.add_done_callback(ended)
        return await asyncio.shield(loading)

    def hear(self, worker: Worker, response: Response) -> None:
        """Gives a worker the room or the engine that it wants, or lets go of the entry of one that it has evicted."""
        if response.HasField("room_wanted"):
            for idle in self._idle():
                if idle.worker is worker:
                    self.unload(idle)
            worker.tell(Command(room_made=Empty()))
        elif response.HasField("wanted") and (instance := self.all.get(response.wanted.model)):
            instance.fetch(self._supply(instance, response.wanted))
        elif (instance := self.all.get(response.evicted.model)) and (
            entry := instance.entries.pop(_engine_key(response.evicted), None)
        ):
            entry.close()

    async def _supply(self, instance: ModelInstance, wanted: EngineWanted) -> None:
        try:
            await self._load_engine(instance, wanted, lambda _: None)
        except Exception as error:
            if not isinstance(error, Error):
                log.error("an engine could not be supplied", exc_info=error)
            instance.worker.tell(Command(load=LoadEngine(model=instance.id, wanted=wanted, failure=to_failure(error))))

    def worker_lost(self, worker: Worker, loss: Loss) -> None:
        """Brings the models that are held back from the cache, in a new worker."""
        for instance in self._on(worker):
            if loss.culprit.model == instance.id if loss.culprit else loss.blames_loads and instance.loading:
                self.quarantine.note_crash(instance.key, instance.source.label, loss.culprit and loss.culprit.client)
            instance.drop_engines()
            if not instance.references:
                self.unload(instance)
        held = [each for each in self._on(worker) if each.record and not self.quarantine.holds(each.key)]
        held.sort(key=lambda instance: -len(instance.references))
        self._restores[worker].begin(worker, (partial(self.restore, instance) for instance in held))

    async def restore(self, instance: ModelInstance) -> None:
        """Loads a model whose worker was lost, or else notes why it cannot."""
        if instance.id not in self.all:  # Its last holder left in the meantime.
            return
        try:
            with self.share(instance):
                for _ in range(_RESTORES):
                    with suppress(DeviceLost):  # It may have joined a load that the last worker took with it.
                        await self._load_once(instance)
                        break
        except Error as error:  # Whoever asks for it next will try again, and hear why not.
            instance.failure = str(error)
            log.warning("a model did not come back", model=instance.source.label, error=str(error))

    def are_held_on(self, worker: Worker) -> bool:
        return any(instance.references for instance in self._on(worker))

    def unload_from(self, worker: Worker) -> None:
        self._restores[worker].stop()
        for instance in self._on(worker):
            self.unload(instance)

    def _on(self, worker: Worker) -> list[ModelInstance]:
        return [instance for instance in self.all.values() if instance.worker is worker]

    def _idle(self) -> list[ModelInstance]:
        self._were_idle = dict.fromkeys(instance for instance in self._were_idle if not instance.references)
        return list(self._were_idle)

    def unload_idle(self, now: float) -> None:
        """Unloads what has been idle for long, and the oldest in each memory that is under pressure."""
        settings, relieved = self._settings.now, set[Worker | None]()
        for instance in self._idle():
            own = instance.worker.statistics.device.memory
            where = instance.worker if own.device_total_bytes else None
            if now - instance.idle_since >= settings.model_idle:
                self.unload(instance)
            elif where not in relieved:
                relieved.add(where)
                percent = 100 * own.device_used_bytes / own.device_total_bytes if where else host.memory()[1]
                if percent >= settings.memory_pressure:
                    self.unload(instance)

    async def unload_all_idle(self) -> None:
        """Unloads every model that nobody holds, and returns when the workers have closed their files."""
        idle = self._idle()
        for instance in idle:
            self.unload(instance)
        await asyncio.sleep(0)  # Those commands go first.
        for worker in {instance.worker for instance in idle}:
            with suppress(Error, TimeoutError):
                if worker.process:
                    await asyncio.wait_for(worker.call(worker.process, Command(unload=0)), _UNLOAD_SECONDS)

    def unload(self, instance: ModelInstance) -> None:
        device = instance.worker.device.name
        if instance.process:
            log.info("unloaded", model=instance.source.label, id=instance.id, device=device)
        del self.all[instance.id], self._by_key[device, instance.key]
        self._were_idle.pop(instance, None)
        instance.worker.tell(Command(unload=instance.id))
        instance.stop_analysis()
        instance.drop_engines()
        instance.files.close()
