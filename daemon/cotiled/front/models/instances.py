"""The model instances: makes and shares them, brings them back after a worker is lost, and unloads the idle."""

import asyncio
import itertools
import time
from collections import defaultdict
from contextlib import ExitStack, nullcontext, suppress
from functools import partial

from cotile_proto.errors import DeviceLost, Error
from cotile_proto.v1.internal_pb2 import Command, Response
from cotile_proto.v1.model_pb2 import CompileOptions, Source
from cotile_proto.v1.service_pb2 import CompileRequest
from cotile_proto.v1.values_pb2 import Empty
from cotiled import host
from cotiled.config.settings import LiveSettings
from cotiled.front.models import usage
from cotiled.front.models.compiler import Compiler, Recipe
from cotiled.front.models.engines import EngineLoader
from cotiled.front.models.instance import ModelInstance, Reference, engine_key
from cotiled.front.models.quarantine import Quarantine
from cotiled.front.models.restores import Restores
from cotiled.front.models.sources import Sources
from cotiled.front.supervisor.process import ChildProcess
from cotiled.front.supervisor.worker import Loss, Worker
from cotiled.front.tasks import Once, Progress
from cotiled.logs import log

#: Beyond this many instances that nobody holds, the oldest go at once.
_MOST_IDLE = 64
_RESTORES = 3
_UNLOAD_SECONDS = 10.0


class Instances:
    def __init__(self, settings: LiveSettings, compiler: Compiler, sources: Sources) -> None:
        self._settings, self._sources, self._engines = settings, sources, EngineLoader(compiler, sources)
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
        load = partial(self._engines.load, instance, None, progress)
        process = await (self._restores[worker].in_slot(load) if instance.record else load())
        if process is not worker.process:
            raise DeviceLost(f"the worker for {worker.device.name} was replaced")
        instance.process, instance.failure = process, ""
        log.info("loaded", model=instance.source.label, id=instance.id, device=worker.device.name)
        if instance.entry.record.provisional:
            instance.fetch(self._engines.finalise(instance))
        return process

    def hear(self, worker: Worker, response: Response) -> None:
        """Gives a worker the room or the engine that it wants, or lets go of the entry of one that it has evicted."""
        if response.HasField("room_wanted"):
            for idle in self._idle():
                if idle.worker is worker:
                    self.unload(idle)
            worker.tell(Command(room_made=Empty()))
        elif response.HasField("wanted") and (instance := self.all.get(response.wanted.model)):
            instance.fetch(self._engines.supply(instance, response.wanted))
        elif instance := self.all.get(response.evicted.model):
            instance.drop_entry(engine_key(response.evicted))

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
        if instance.unloaded:  # Its last holder left in the meantime.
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
        instance.unloaded = True
        self._were_idle.pop(instance, None)
        instance.worker.tell(Command(unload=instance.id))
        instance.stop_analysis()
        instance.drop_engines()
        instance.files.close()
