"""Supplies the variants of selective batching. Each is a graph inside its model's cache entry, beside the weights.

files/batch-KEY-SIZE.onnx       KEY stands for the rewrite's version and the graph that it was made from
files/batch-KEY-SIZE.onnx.sum   its checksum
"""

import asyncio
from pathlib import Path
from weakref import WeakKeyDictionary

from cotile_proto import blobs
from cotile_proto.errors import Error, StorageError, Unsupported, to_failure
from cotile_proto.v1.internal_pb2 import Command, EngineWanted, LoadEngine, WriteVariant
from cotile_proto.v1.model_pb2 import Record
from cotiled.front.models.instances import Instances, ModelInstance
from cotiled.front.supervisor.jobs import Jobs
from cotiled.front.tasks import close_on_thread, leased
from cotiled.logs import log
from cotiled.store.blob_dir import writing
from cotiled.store.cache import CompileCache, Entry

#: Raise it when the rewrite changes what it writes.
_VERSION = 4
_MOST_UNANSWERED = 2


class Variants:
    def __init__(self, instances: Instances, cache: CompileCache, jobs: Jobs) -> None:
        self._instances, self._cache, self._jobs = instances, cache, jobs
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
            entry, process = instance.entries.get(b""), instance.process
            if not entry or not process or entry.record.provisional or entry.record.kind != Record.OPTIMIZED_ONNX:
                raise Unsupported("its cache entry has no weights that a variant could share")
            if (unanswered := self._unanswered.get(instance, 0)) >= _MOST_UNANSWERED:
                raise Unsupported("workers were lost while they loaded its variants")
            path = _path(entry, wanted.batch.size)
            if not (cached := await asyncio.to_thread(_is_sound, path)):
                await self._write(entry, wanted.batch.size, instance.owners[0])
            load.folder = str(entry.files)
            load.record.MergeFrom(Record(kind=entry.record.kind, main=path.name, options=entry.record.options))
            load.record.batch.CopyFrom(wanted.batch)
            self._unanswered[instance] = unanswered + 1
            await instance.worker.load(process, Command(load=load))
            del self._unanswered[instance]
            log.info("loaded a variant for batching", model=label, size=wanted.batch.size, cached=cached)
        except Error as error:
            log.info("no variant for batching", model=label, size=wanted.batch.size, reason=str(error))
            load.failure.CopyFrom(to_failure(error))
            instance.worker.tell(Command(load=load))

    async def _write(self, entry: Entry, size: int, owner: str) -> None:
        scratch = await leased(self._cache.begin)
        try:
            made = scratch.folder / "variant"
            command = WriteVariant(graph=str(entry.files / entry.record.main), size=size, output=str(made))
            command.signature.CopyFrom(entry.record.signature)
            await self._jobs.run(owner, Command(write_variant=command))
            await asyncio.to_thread(_publish, made, entry, size)
        finally:
            await close_on_thread(scratch.close)


def _path(entry: Entry, size: int) -> Path:
    key = blobs.of_bytes(f"{_VERSION} {entry.record.files[entry.record.main].digest}".encode()).digest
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
