"""Supplies the variants of selective batching.

A driver that cannot share weights among its engines compiles each as a cache entry of its own. Otherwise a variant is a
graph inside its model's entry, beside the weights:

files/batch-KEY-SIZE.onnx       KEY stands for the rewrite's version and the graph that it was made from
files/batch-KEY-SIZE.onnx.sum   its checksum
"""

import asyncio
from pathlib import Path
from weakref import WeakKeyDictionary

from cotile_proto import blobs
from cotile_proto.errors import DeviceLost, Error, LimitExceeded, StorageError, Unsupported, to_failure
from cotile_proto.v1.internal_pb2 import Command, EngineWanted, LoadEngine, WriteVariant
from cotile_proto.v1.model_pb2 import Record
from cotiled import drivers, host
from cotiled.drivers.common.variants import CANNOT_SHARE, VERSION
from cotiled.front.models.compiler import Compiler
from cotiled.front.models.instance import ModelInstance
from cotiled.front.models.instances import Instances
from cotiled.front.supervisor.jobs import Jobs
from cotiled.front.tasks import close_on_thread, leased
from cotiled.logs import log
from cotiled.store.blob_dir import writing
from cotiled.store.cache import Entry

_MOST_UNANSWERED = 2
#: A model has at most this many variants that hold a copy of its weights.
_MOST_COMPILED = 2
#: One is compiled only while so many times the model's size is free.
_ROOM = 8


class Variants:
    def __init__(self, instances: Instances, compiler: Compiler, jobs: Jobs) -> None:
        self._instances, self._compiler, self._jobs = instances, compiler, jobs
        #: How many loads in a row a worker has not lived to answer.
        self._unanswered: WeakKeyDictionary[ModelInstance, int] = WeakKeyDictionary()

    def supply(self, wanted: EngineWanted) -> None:
        if instance := self._instances.all.get(wanted.model):
            instance.fetch(self._load(instance, wanted))

    async def _load(self, instance: ModelInstance, wanted: EngineWanted) -> None:
        """Has the worker load a variant, or tells it why there is none."""
        load, label = LoadEngine(model=instance.id, wanted=wanted), instance.source.label
        try:
            if others := instance.fetching - {asyncio.current_task()}:
                await asyncio.wait(others)  # One of them may replace the entry, with the one whose weights are shared.
            if not (process := instance.process):
                raise DeviceLost("the model's worker was lost")
            if (unanswered := self._unanswered.get(instance, 0)) >= _MOST_UNANSWERED:
                raise Unsupported("workers were lost while they loaded its variants")
            compiles = drivers.spec_of(device := instance.worker.device).compiles_variants(device)
            cached = await (self._compiled if compiles else self._shared)(instance, load)
            load.record.batch.CopyFrom(wanted.batch)
            self._unanswered[instance] = unanswered + 1
            await instance.worker.load(process, Command(load=load))
            del self._unanswered[instance]
            log.info("loaded a variant for batching", model=label, size=wanted.batch.size, cached=cached)
        except Error as error:
            log.info("no variant for batching", model=label, size=wanted.batch.size, reason=str(error))
            load.failure.CopyFrom(to_failure(error))
            instance.worker.tell(Command(load=load))

    async def _shared(self, instance: ModelInstance, load: LoadEngine) -> bool:
        """Points the load at a variant in the model's own entry, and returns whether that was there already."""
        entry, size = instance.entry, load.wanted.batch.size
        if entry.record.provisional or entry.record.kind != Record.OPTIMIZED_ONNX:
            raise Unsupported(CANNOT_SHARE)
        if not (cached := await asyncio.to_thread(_is_sound, path := _path(entry, size))):
            await self._write(entry, size, instance.owners[0])
        load.folder = str(entry.files)
        load.record.MergeFrom(Record(kind=entry.record.kind, main=path.name, options=entry.record.options))
        return cached

    async def _compiled(self, instance: ModelInstance, load: LoadEngine) -> bool:
        """Points the load at a variant's own entry, and returns whether that came from the cache."""
        if len(instance.entries) > _MOST_COMPILED:
            raise LimitExceeded(f"it has {_MOST_COMPILED} variants, each with a copy of its weights")
        total, percent = host.memory()
        if total * (100 - percent) / 100 < _ROOM * instance.size:
            raise LimitExceeded("the host has no memory to spare for a variant's copy of its weights")
        recipe = instance.recipe._replace(batch=load.wanted.batch.size)
        entry, cached = await self._compiler.entry(recipe, instance.owners[0], lambda _: None)
        instance.keep_entry(load.wanted.SerializeToString(), entry)
        load.folder = str(entry.files)
        load.record.CopyFrom(entry.record)
        return cached

    async def _write(self, entry: Entry, size: int, owner: str) -> None:
        scratch = await leased(self._compiler.cache.begin)
        try:
            made = scratch.folder / "variant"
            command = WriteVariant(graph=str(entry.files / entry.record.main), size=size, output=str(made))
            command.signature.CopyFrom(entry.record.signature)
            await self._jobs.run(owner, Command(write_variant=command))
            await asyncio.to_thread(_publish, made, entry, size)
        finally:
            await close_on_thread(scratch.close)


def _path(entry: Entry, size: int) -> Path:
    key = blobs.of_bytes(f"{VERSION} {entry.record.files[entry.record.main].digest}".encode()).digest
    return entry.files / f"batch-{key[:16]}-{size}.onnx"


def _checksum(path: Path) -> Path:
    return path.with_name(f"{path.name}.sum")


def _is_sound(path: Path) -> bool:
    try:
        return blobs.of_file(path).digest.encode() == _checksum(path).read_bytes()
    except OSError:
        return False


def _publish(made: Path, entry: Entry, size: int) -> None:
    if not entry.lease.current():
        raise StorageError("the model's cache entry has been removed; load the model again")
    with writing("compile cache"):
        _checksum(_path(entry, size)).write_text(blobs.of_file(made).digest)
        made.replace(_path(entry, size))
