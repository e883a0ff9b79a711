"""Gets an instance's engines into its worker: from the compile cache, or else from a compile."""

import asyncio
from pathlib import Path

from cotile_proto.errors import DeviceLost, Error, LimitExceeded, to_failure
from cotile_proto.v1.internal_pb2 import Command, EngineWanted, Inspection, LoadEngine, SetSignature
from cotile_proto.v1.model_pb2 import CompileOptions, Record
from cotiled.front.models.caveats import caveats
from cotiled.front.models.compiler import Compiler
from cotiled.front.models.instance import BACKGROUND_DELAY, ModelInstance, engine_key
from cotiled.front.models.sources import Sources
from cotiled.front.supervisor.process import ChildProcess
from cotiled.front.tasks import Progress
from cotiled.logs import log


class EngineLoader:
    def __init__(self, compiler: Compiler, sources: Sources) -> None:
        self._compiler, self._sources = compiler, sources

    async def finalise(self, instance: ModelInstance) -> None:
        """Replaces a provisional entry and its engine."""
        await asyncio.sleep(BACKGROUND_DELAY)
        try:
            await self._compiler.finalise(instance.recipe, instance.owners[0], urgent=instance.analysis_is_urgent)
            if instance.record and not instance.pending and not instance.analysis:  # It came with the provisional one.
                instance.analysed = instance.record.signature
            await self.load(instance, EngineWanted(model=instance.id), lambda _: None)
            await instance.store_analysis()
        except Error as error:
            log.warning("a provisional cache entry stays", model=instance.source.label, error=str(error))

    async def load(self, instance: ModelInstance, wanted: EngineWanted | None, progress: Progress) -> ChildProcess:
        """Loads the main engine, or one that is `wanted`. An entry that does not load is compiled again, once."""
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
            instance.keep_entry(engine_key(wanted), entry)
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
            if not (done.cancelled() or done.exception()) and instance.unloaded:
                instance.worker.tell(Command(unload=instance.id))

        instance.loading += 1
        loading = asyncio.ensure_future(instance.worker.load(process, Command(load=load), first=not instance.record))
        loading.add_done_callback(ended)
        return await asyncio.shield(loading)

    async def supply(self, instance: ModelInstance, wanted: EngineWanted) -> None:
        """Loads an engine that the worker has asked for, or tells it why there is none."""
        try:
            await self.load(instance, wanted, lambda _: None)
        except Exception as error:
            if not isinstance(error, Error):
                log.error("an engine could not be supplied", exc_info=error)
            instance.worker.tell(Command(load=LoadEngine(model=instance.id, wanted=wanted, failure=to_failure(error))))
