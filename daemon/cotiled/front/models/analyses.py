"""Analyses a model after it has begun to serve, and tells the worker and the model's holders what was found."""

import asyncio
from contextlib import nullcontext

from cotile_proto.errors import Error
from cotile_proto.v1.internal_pb2 import Analyse, Command, SetSignature
from cotile_proto.v1.model_pb2 import Signature
from cotiled.front.models.instance import BACKGROUND_DELAY, ModelInstance
from cotiled.front.models.sources import Sources
from cotiled.front.supervisor.jobs import Jobs
from cotiled.front.tasks import spawn
from cotiled.logs import log


class Analyses:
    def __init__(self, sources: Sources, jobs: Jobs) -> None:
        self._sources, self._jobs = sources, jobs
        self._background = asyncio.Lock()

    def start(self, instance: ModelInstance, *, urgent: bool) -> None:
        """Starts the analysis of a loaded instance if it is pending. An urgent one replaces one in the background."""
        if instance.pending and (not instance.analysis or urgent > instance.analysis_is_urgent):
            instance.stop_analysis()
            instance.analysis, instance.analysis_is_urgent = spawn(self._analyse(instance, urgent)), urgent

    async def wait(self, instance: ModelInstance) -> None:
        """Returns when the analysis has ended, well or not, or the instance has been unloaded."""
        self.start(instance, urgent=True)
        if instance.pending and instance.analysis:
            await asyncio.wait([instance.analysis])

    async def _analyse(self, instance: ModelInstance, urgent: bool) -> None:
        await asyncio.sleep(0 if urgent else BACKGROUND_DELAY)
        assert instance.record
        signature, worker = instance.record.signature, instance.worker
        try:
            async with nullcontext() if urgent else self._background, self._sources.readable(instance.source) as staged:
                command = Analyse(source=staged, signature=signature, device=worker.device)
                found = (
                    await self._jobs.run(instance.owners[0], Command(analyse=command, background=not urgent))
                ).signature
            instance.analysed = found
            await instance.store_analysis()
        except Error as error:
            log.warning("a model could not be analysed", model=instance.source.label, error=str(error))
            found = Signature()
            found.CopyFrom(signature)
            found.analysis, found.unmergeable = Signature.DONE, "its graph could not be analysed"
        instance.record.signature.CopyFrom(found)
        worker.tell(Command(set_signature=SetSignature(model=instance.id, signature=found)))
        for reference in list(instance.references):
            reference.on_analysed()
