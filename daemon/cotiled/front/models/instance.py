"""A model instance, which is one model on one device, and the references that keep it loaded."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from typing import Any, Self

from cotile_proto.v1.internal_pb2 import EngineWanted
from cotile_proto.v1.model_pb2 import CompileOptions, Record, Signature, Source
from cotiled.front.models.compiler import Recipe
from cotiled.front.supervisor.process import ChildProcess
from cotiled.front.supervisor.worker import Worker
from cotiled.front.tasks import spawn
from cotiled.store.cache import Entry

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
        #: How many of its engines the worker is loading.
        self.loading = 0
        #: Set for good once it has been unloaded. The model gets a new instance if it is wanted again.
        self.unloaded = False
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

    @property
    def entry(self) -> Entry:
        """The cache entry of its main engine, while it is loaded."""
        return self.entries[engine_key(None)]

    def keep_entry(self, key: bytes, entry: Entry) -> None:
        """Takes over an engine's cache entry, in place of any that it had."""
        self.drop_entry(key)
        self.entries[key] = entry

    def drop_entry(self, key: bytes) -> None:
        if entry := self.entries.pop(key, None):
            entry.close()

    async def store_analysis(self) -> None:
        if self.analysed and (entry := self.entries.get(engine_key(None))):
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


def engine_key(wanted: EngineWanted | None) -> bytes:
    """Tells apart the engines for different shapes. None stands for the main engine."""
    return CompileOptions(shapes=wanted.shapes if wanted else {}).SerializeToString(deterministic=True)
